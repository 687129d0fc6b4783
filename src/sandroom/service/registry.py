"""Which function handles each operation. Each family's handlers are imported on first use."""

from collections.abc import Awaitable, Callable
from importlib import import_module
from typing import Any, NamedTuple, TypeVar

from sandroom.api.operations import rooms as ops
from sandroom.api.tenants import TenantPolicy

F = TypeVar("F", bound=Callable[..., Awaitable[Any]])


class Caller(NamedTuple):
    tenant: str
    scopes: frozenset[str] | None = None  # None is all
    policy: TenantPolicy | None = None  # None for the host's own program
    token_id: str = ""


class Handler(NamedTuple):
    function: Callable[..., Awaitable[Any]]
    in_room: bool  # called as (room, op); otherwise as (engine, caller, op)
    event: str | None = None
    streams: bool = False  # takes `emit` too
    wakes: bool = True
    any_wall: bool = False  # otherwise an isolate room has its own, in isolate_handlers.py


HANDLERS: dict[type[ops.Operation[Any]], Handler] = {}


def in_room(
    operation: type[ops.OnRoom[Any]], event: str | None = None, **how: bool
) -> Callable[[F], F]:
    def register(function: F) -> F:
        HANDLERS[operation] = Handler(function, True, event, **how)
        return function

    return register


def in_engine(operation: type[ops.Operation[Any]], *, streams: bool = False) -> Callable[[F], F]:
    def register(function: F) -> F:
        HANDLERS[operation] = Handler(function, False, streams=streams)
        return function

    return register


def handler_of(operation: type[ops.Operation[Any]]) -> Handler:
    """api/operations/X.py is handled in service/handlers/X.py."""
    if operation not in HANDLERS:
        family = operation.__module__.rpartition(".")[2]
        import_module(f"sandroom.service.handlers.{family}")
    return HANDLERS[operation]

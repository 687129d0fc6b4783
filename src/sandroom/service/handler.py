"""What a handler is, and who calls it."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar

from sandroom.api.capture import Emit
from sandroom.api.operations.base import Operation
from sandroom.api.tenants import Tenant, TenantPolicy

F = TypeVar("F", bound=Callable[..., Awaitable[Any]])


class Caller(NamedTuple):
    """Who asks for an operation, and what they may do."""

    tenant: str
    scopes: frozenset[str] | None = None  # None is all
    policy: TenantPolicy | None = None  # None for the host's own program
    token_id: str = ""

    @property
    def owner(self) -> Tenant:
        """Whom the rooms that it asks for belong to."""
        return Tenant(self.tenant, self.policy)


class Handler(NamedTuple):
    function: Callable[..., Awaitable[Any]]
    # With neither of these two, it is called with (caller, op).
    in_room: bool = False  # with (OpenRoom, op). A room that sleeps on disk is started first.
    on_room: bool = False  # with (ManagedRoom, op). It needs no instance.
    streams: bool = False  # it takes `emit` too


Handlers = dict[type[Operation[Any]], Handler]
Dispatch = Callable[[Caller, Operation[Any], Emit | None], Awaitable[Any]]


def handles(
    operation: type[Operation[Any]],
    *,
    in_room: bool = False,
    on_room: bool = False,
    streams: bool = False,
) -> Callable[[F], F]:
    """Marks a function or a method as the handler of an operation, for `handlers_in`."""

    def mark(function: F) -> F:
        vars(function)["handles"] = operation, in_room, on_room, streams
        return function

    return mark


def handlers_in(*groups: object) -> Handlers:
    """Collects the marked functions of modules, and the marked methods of objects."""
    found: Handlers = {}
    for group in groups:
        members = vars(group) if inspect.ismodule(group) else vars(type(group))
        for name, member in members.items():
            if inspect.isfunction(member) and "handles" in vars(member):
                operation, *kinds = vars(member)["handles"]
                found[operation] = Handler(getattr(group, name), *kinds)
    return found

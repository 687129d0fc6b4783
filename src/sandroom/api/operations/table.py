"""The operation table: every operation of every family."""

import functools
import re
import typing
from importlib import import_module
from typing import Any

from sandroom.api.operations.base import Operation

_FAMILIES = (
    "rooms",
    "snapshots",
    "logs",
    "agents",
    "images",
    "uploads",
    "contexts",
    "functions",
    "databases",
    "transfers",
    "stacks",
    "approvals",
)


@functools.cache
def operations() -> tuple[type[Operation[Any]], ...]:
    return tuple(
        kind
        for module in (import_module(f"{__package__}.{name}") for name in _FAMILIES)
        for kind in vars(module).values()
        if isinstance(kind, type) and hasattr(kind, "route") and kind.__module__ == module.__name__
    )


@functools.cache
def name_of(kind: type) -> str:
    """Its RPC method, and its operationId."""
    return re.sub(r"(?<=.)(?=[A-Z])", "_", kind.__name__).lower()


@functools.cache
def describes_room(kind: type[Operation[Any]]) -> bool:
    """Whether its result has the `id` and `state` of a room, a database or an agent."""
    fields = getattr(result_type(kind), "__struct_fields__", ())
    return "id" in fields and "enforced" in fields


@functools.cache
def result_type(kind: type[Operation[Any]]) -> Any:
    """Inherited, where a family's base has fixed it."""
    return typing.get_args(kind.__orig_bases__[0])[0]  # type: ignore[attr-defined]

"""The operation table: every operation of every family."""

import functools
import pkgutil
import re
import typing
from importlib import import_module
from typing import Any

from sandroom import model
from sandroom.model.operations import Operation


@functools.cache
def operations() -> tuple[type[Operation[Any]], ...]:
    names = [m.name for m in pkgutil.iter_modules(model.__path__) if m.name.endswith("operations")]
    return tuple(
        kind
        for module in (import_module(f"{model.__name__}.{name}") for name in sorted(names, key=len))
        for kind in vars(module).values()
        if isinstance(kind, type) and hasattr(kind, "route") and kind.__module__ == module.__name__
    )


@functools.cache
def name_of(kind: type) -> str:
    """Its RPC method, and its operationId."""
    return re.sub(r"(?<=.)(?=[A-Z])", "_", kind.__name__).lower()


def is_paged(kind: type[Operation[Any]]) -> bool:
    return kind.__name__.startswith("List")


@functools.cache
def describes_room(kind: type[Operation[Any]]) -> bool:
    """Whether its result has the `id` and `state` of a room, a database or an agent."""
    fields = getattr(result_type(kind), "__struct_fields__", ())
    return "id" in fields and "enforced" in fields


@functools.cache
def result_type(kind: type[Operation[Any]]) -> Any:
    """Inherited, where a family's base has fixed it."""
    return typing.get_args(kind.__orig_bases__[0])[0]  # type: ignore[attr-defined]

"""The operation table: every operation of every family."""

import functools
import pkgutil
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

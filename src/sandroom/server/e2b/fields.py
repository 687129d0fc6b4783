"""Reads the JSON of E2B's requests, so that no field which asks for something is ignored."""

import difflib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from msgspec import inspect

from sandroom.api import wire
from sandroom.api.errors import UnsupportedError, suggestion

T = TypeVar("T")
_type_info: Callable[[Any], inspect.Type] = functools.cache(inspect.type_info)


def parse(value: Any, kind: type[T], *, strict: bool = True) -> T:
    parsed: T = wire.convert(value, kind, strict=strict)
    _refuse_unknown(value, _type_info(kind))
    return parsed


def _refuse_unknown(value: Any, kind: inspect.Type) -> None:
    """A newer SDK may send its new fields as null, false or empty, which asks for nothing."""
    if isinstance(kind, inspect.UnionType):
        for member in kind.types:
            _refuse_unknown(value, member)
    if not (isinstance(kind, inspect.StructType) and isinstance(value, dict)):
        return
    known = {field.encode_name: field.type for field in kind.fields}
    for name, item in value.items():
        if name in known:
            _refuse_unknown(item, known[name])
        # A false under a misspelt allow_internet_access must not leave the network open.
        elif item or (item is False and difflib.get_close_matches(name[:80], known, cutoff=0.8)):
            hint = suggestion(name[:80], known) if known else "Leave it out."
            raise UnsupportedError(f"Sandroom does not support the field {name!r:.80}.", hint)

"""Decodes JSON from a room without letting a few megabytes become gigabytes of objects."""

from typing import Any, TypeVar

import msgspec

from sandroom.api import tagged

T = TypeVar("T")
MALFORMED = (ValueError, msgspec.DecodeError, RecursionError)


class TooManyItems(ValueError):
    pass


def _bounded(raw: msgspec.Raw | bytes | bytearray, max_items: int) -> bytes:
    """The count errs high: it includes punctuation inside strings, unless all is one string."""
    data = bytes(raw)
    containers = data.count(b"[") + data.count(b"{")
    if not data.startswith(b'"') and data.count(b",") + 2 * containers > max_items:
        raise TooManyItems("it has too many items")
    return data


def decode(raw: msgspec.Raw | bytes | bytearray, kind: type[T], max_items: int) -> T:
    return msgspec.json.decode(_bounded(raw, max_items), type=kind)


def decode_value(raw: msgspec.Raw, is_tagged: bool, max_items: int) -> Any:
    """Reads a field that `tagged.encode` wrote."""
    data = _bounded(raw, max_items)
    return tagged.loads(data) if is_tagged else msgspec.json.decode(data)

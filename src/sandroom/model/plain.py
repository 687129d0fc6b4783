"""Decodes JSON from a room without letting a few megabytes become gigabytes of objects."""

from typing import TypeVar

import msgspec

T = TypeVar("T")
MALFORMED = (ValueError, msgspec.DecodeError, RecursionError)


class TooManyItems(ValueError):
    pass


def decode(raw: msgspec.Raw | bytes | bytearray, kind: type[T], max_items: int) -> T:
    """The count errs high: it includes punctuation inside strings, unless all is one string."""
    data = bytes(raw)
    containers = data.count(b"[") + data.count(b"{")
    if not data.startswith(b'"') and data.count(b",") + 2 * containers > max_items:
        raise TooManyItems
    return msgspec.json.decode(data, type=kind)

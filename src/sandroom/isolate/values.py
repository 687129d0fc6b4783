"""Plain data to and from the guest. guest/isolate/prelude/plain.js is the other end.

Every host writes the same bytes for the same value, since reading them costs the guest gas.
"""

import json
import re
from typing import Any

from sandroom.model.tagged import encode as encode
from sandroom.model.tagged import untag

_MAX_ITEMS = 4_000_000  # with the tags, four times what the prelude sends
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"', re.DOTALL)
_serialise = json.JSONEncoder(
    ensure_ascii=False, separators=(",", ":"), check_circular=False
).encode


def dumps(message: object) -> bytes:
    return _serialise(message).encode(errors="backslashreplace")


_parse = json.JSONDecoder(object_hook=untag).decode


def _count_items(data: bytes) -> int:
    return data.count(b",") + data.count(b"[") + data.count(b"{")


def loads(data: bytes) -> Any:
    """ValueError, TypeError or RecursionError if it is malformed, or would take too much memory."""
    if len(data) > _MAX_ITEMS < _count_items(data) and (
        _count_items(_STRING.sub(b"", data)) > _MAX_ITEMS
    ):
        raise ValueError("it has too many items")
    return _parse(data.decode(errors="surrogatepass"))

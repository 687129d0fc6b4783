"""Plain data to and from the guest. guest/isolate/prelude/plain.js is the other end.

Every host writes the same bytes for the same value, since reading them costs the guest gas.
"""

import base64
import json
import math
import re
import struct
from typing import Any

from sandroom.api import tagged
from sandroom.api.tagged import MAX_DEPTH, TAG, tag

_INDEX = re.compile(r"0|[1-9][0-9]{0,9}")
_NOT_AN_INDEX = 2**32 - 1
_MAX_ITEMS = 4_000_000  # with the tags, four times what the prelude sends
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)  # one with no end is read only once
_serialise = json.JSONEncoder(
    ensure_ascii=False, separators=(",", ":"), check_circular=False
).encode


def _key_order(item: tuple[str, object]) -> int:
    """Sorts keys as JavaScript does: array indexes first, and the others as they came."""
    key = item[0]
    return min(int(key), _NOT_AN_INDEX) if _INDEX.fullmatch(key) else _NOT_AN_INDEX


def encode(value: object, depth: int = 0) -> object:
    """Turns data into tagged JSON values. Raises TypeError or ValueError for what cannot cross.

    Dates and decimals become text, since a Date or a number would round them.
    """
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(value, int):
        return value if abs(value) < 2**53 else tag("bigint", f"{value:x}")
    if isinstance(value, float):
        if 1e-4 <= abs(value) < 2**53 or str(value) == "0.0":
            return int(value) if value.is_integer() else value
        return tag("number", struct.pack(">d", value).hex())
    if isinstance(value, bytes | bytearray):
        return tag("bytes", base64.b64encode(value).decode())
    if depth > MAX_DEPTH:
        raise ValueError("it is too deep")
    if isinstance(value, list | tuple | set | frozenset):
        items = [encode(item, depth + 1) for item in value]
        # A set's order differs between processes, and a seeded run must not.
        return items if isinstance(value, list | tuple) else sorted(items, key=_member_order)
    if isinstance(value, dict):
        record = {tagged.key_text(key): encode(item, depth + 1) for key, item in value.items()}
        if len(record) < len(value):
            raise ValueError("two of its keys are the same as text")
        entries = sorted(record.items(), key=_key_order)
        return tag("entries", entries) if TAG in record else dict(entries)
    if tagged.has_text(value):
        return tagged.as_text(value)
    return encode(tagged.simplify(value), depth + 1)


def _member_order(member: object) -> tuple[float, str]:
    return (member, "") if isinstance(member, int | float) else (math.inf, _serialise(member))


def dumps(message: object) -> bytes:
    return _serialise(message).encode(errors="backslashreplace")


def _count_items(data: bytes) -> int:
    return data.count(b",") + data.count(b"[") + data.count(b"{")


def loads(data: bytes) -> Any:
    """Parses a guest's message. Raises ValueError if it is malformed or has too many items."""
    # The first two tests are cheap upper bounds. Only the last leaves out what is inside strings.
    if (
        len(data) > _MAX_ITEMS
        and _count_items(data) > _MAX_ITEMS
        and _count_items(_STRING.sub(b"", data)) > _MAX_ITEMS
    ):
        raise ValueError("it has too many items")
    return tagged.loads(data)

"""Plain data that JSON has no form for: bytes, large integers, and some numbers."""

import base64
import re
import struct
from typing import Any

_TAG = "$sandroom"
_MAX_DEPTH = 100
_INDEX = re.compile(r"0|[1-9][0-9]{0,9}")


def _key_order(item: tuple[str, object]) -> int:
    """JavaScript lists the keys that are array indexes first."""
    return min(int(item[0]), 2**32 - 1) if _INDEX.fullmatch(item[0]) else 2**32 - 1


def encode(value: object, depth: int = 0) -> object:
    """TypeError or ValueError if it is not plain data."""
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(value, int):
        return value if abs(value) < 2**53 else {_TAG: ["bigint", f"{value:x}"]}
    if isinstance(value, float):
        if 1e-4 <= abs(value) < 2**53 or str(value) == "0.0":
            return int(value) if value.is_integer() else value
        return {_TAG: ["number", struct.pack(">d", value).hex()]}
    if isinstance(value, bytes | bytearray):
        return {_TAG: ["bytes", base64.b64encode(value).decode()]}
    if depth > _MAX_DEPTH:
        raise ValueError("it is too deep")
    if isinstance(value, list | tuple):
        return [encode(item, depth + 1) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str | int) for key in value):
        items = sorted(((str(k), encode(v, depth + 1)) for k, v in value.items()), key=_key_order)
        return {_TAG: ["entries", items]} if _TAG in value else dict(items)
    raise TypeError(f"{type(value).__name__} is not plain data")


def untag(record: dict[str, Any]) -> object:
    match record.get(_TAG):
        case None:
            return record
        case ["bigint", str(digits)]:
            return int(digits, 16)
        case ["number", str(bits)] if len(bits) == 16:
            return struct.unpack(">d", bytes.fromhex(bits))[0]
        case ["bytes", str(text)]:
            return base64.b64decode(text)
        case ["entries", list(entries)]:
            return dict(entries)
    raise ValueError("a tag is malformed")

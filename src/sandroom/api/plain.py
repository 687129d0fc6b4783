"""Decodes JSON from a room without letting a few megabytes become gigabytes of objects."""

from typing import Any, TypeVar

import msgspec

from sandroom.api import tagged
from sandroom.api.slices import Steps, run_in_steps
from sandroom.api.threads import in_own_thread

T = TypeVar("T")
MALFORMED = (ValueError, msgspec.DecodeError, RecursionError)
QUICK_TO_READ = 4096  # bytes


class TooManyItems(ValueError):
    pass


def _count(data: bytes) -> int:
    """The count errs high: it includes punctuation inside strings."""
    return data.count(b",") + 2 * (data.count(b"[") + data.count(b"{"))


def _bounded(raw: msgspec.Raw | bytes | bytearray, max_items: int) -> bytes:
    data = bytes(raw)
    if not data.startswith(b'"') and _count(data) > max_items:
        raise TooManyItems("it has too many items")
    return data


def decode(raw: msgspec.Raw | bytes | bytearray, kind: type[T], max_items: int) -> T:
    return msgspec.json.decode(_bounded(raw, max_items), type=kind)


def decode_value(raw: msgspec.Raw, is_tagged: bool, max_items: int) -> Any:
    """Reads a field that `tagged.encode` wrote."""
    data = _bounded(raw, max_items)
    return tagged.loads(data) if is_tagged else msgspec.json.decode(data)


def decode_in_steps(raw: msgspec.Raw, max_items: int) -> Steps[Any]:
    from sandroom.api import json_decoder

    def parse(piece: bytes, depth: int) -> Any:
        nonlocal max_items
        if piece[:1] in (b"[", b"{"):  # its outer brackets stand for a comma, or for a container
            max_items -= _count(piece) - 1
        if max_items < 0:
            raise TooManyItems("it has too many items")
        return msgspec.json.decode(piece)

    return json_decoder.decode(memoryview(raw), parse)


def untagged(value: Any) -> Any:
    """Reads the tags of parsed JSON. Being Python, it shares the GIL if it runs on a thread."""
    untag = tagged._Decoder().untag

    def read(item: Any) -> Any:
        if type(item) is list:
            return [read(each) for each in item]
        if type(item) is dict:
            return untag({key: read(each) for key, each in item.items()})
        return item

    try:
        return read(value)
    except (ArithmeticError, RecursionError):
        raise ValueError("a tag is malformed, or nested too deeply") from None


async def read_value(raw: msgspec.Raw, is_tagged: bool, max_items: int) -> Any:
    """Like `decode_value`, for the event loop."""
    if len(raw) <= QUICK_TO_READ:
        return decode_value(raw, is_tagged, max_items)
    value = await run_in_steps(decode_in_steps(raw, max_items))
    return await in_own_thread(lambda: untagged(value)) if is_tagged else value

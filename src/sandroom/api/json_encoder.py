"""Writes JSON whole, or in pieces that each take little time and memory. Does no I/O.

The standard library does the writing, since it keeps file names that are not UTF-8. It is given a
large value in runs of items, and a long string in slices.
"""

import base64
import codecs
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from msgspec import UNSET, Struct
from msgspec.structs import astuple

from sandroom.api.slices import Steps

PIECE = 32 << 10  # about the bytes of a value that one step works on
_ITEM = 32  # the bytes that an item counts as, beside those of its text
_WORTH_ATTACHING = 4096
_SCALARS = frozenset({float, bool, type(None)})
_new_decoder = codecs.getincrementaldecoder("utf-8")


class Text:
    """Bytes that are written as a string, with U+FFFD for what is not UTF-8."""

    __slots__ = ("data",)

    def __init__(self, data: bytes) -> None:
        self.data = data


def _space_left(items: Iterable[Any], space: int) -> int:
    """Takes the items' size from `space`. It stops as soon as that is negative."""
    for item in items:
        space -= _ITEM
        if (kind := type(item)) is int:
            space -= item.bit_length() >> 2
        elif kind in _SCALARS:
            pass
        elif isinstance(item, (str, bytes)):
            space -= len(item)
        elif isinstance(item, (list, tuple, set, frozenset)):
            space = _space_left(item, space)
        elif isinstance(item, dict):
            space = _space_left(item.values(), _space_left(item, space))
        elif isinstance(item, Struct):
            space = _space_left(astuple(item), space)
        elif kind is Text:
            space -= len(item.data)
        if space < 0:
            break
    return space


def is_small(value: object, piece: int = PIECE) -> bool:
    return _space_left((value,), piece) >= 0


def runs(items: Iterable[Any], piece: int = PIECE) -> Iterator[tuple[list[Any], int]]:
    """Yields runs of the items, each with its size. A run larger than `piece` has one item."""
    remaining, count = iter(items), 16
    pending: list[Any] = []
    while True:
        pending += itertools.islice(remaining, max(count - len(pending), 0))
        if not (run := pending[:count]):
            return
        size = piece - _space_left(run, piece)
        if size > piece and len(run) > 1:
            count = len(run) // 2
            continue
        del pending[:count]
        yield run, size
        if size < piece // 2:
            count *= 2


def _fields(value: Struct) -> dict[str, Any]:
    pairs = zip(value.__struct_encode_fields__, astuple(value), strict=True)
    return {name: item for name, item in pairs if item is not UNSET}


def size_of(value: object) -> Steps[int]:
    """Estimates the memory that a value holds."""
    if isinstance(value, Struct):
        value = _fields(value)
    if isinstance(value, Text):
        value = value.data
    if isinstance(value, dict):
        # A result has the same bytes as text too, and they are held only once.
        shared = [item.data for item in map(value.get, ("stdout", "stderr")) if type(item) is Text]
        value = (
            pair
            for pair in value.items()
            if not (shared and any(pair[1] is data for data in shared))
        )
    elif not isinstance(value, list | tuple):
        return _ITEM + (len(value) if isinstance(value, str | bytes) else 0)
    total = 0
    for run, size in runs(value):
        if total:
            yield
        total += size if size <= PIECE else (yield from size_of(run[0]))
    return total


def decoded(data: bytes, piece: int = PIECE, errors: str = "replace") -> Iterator[str]:
    decoder = _new_decoder(errors)
    for start in range(0, len(data), piece):
        yield decoder.decode(data[start : start + piece], start + piece >= len(data))


class Encoder:
    """Writes one message. With `attach`, long bytes are left out of it, and put in `attached`."""

    def __init__(
        self, *, attach: bool = False, sort_keys: bool = False, piece: int = PIECE
    ) -> None:
        self.attached: list[bytes] = []
        self._attached_size = 0
        self._attach = attach
        self._sort_keys = sort_keys
        self._piece = piece

    def _is_attached(self, data: bytes) -> bool:
        return self._attach and len(data) >= _WORTH_ATTACHING

    def _as_json(self, value: object) -> object:
        if isinstance(value, Text):
            return value.data.decode(errors="replace")
        if isinstance(value, Struct):
            return msgspec.to_builtins(value, builtin_types=(bytes,), str_keys=True)
        if not isinstance(value, bytes):
            raise TypeError(f"A {type(value).__name__} has no form in JSON.")
        if self._is_attached(value):
            self.attached.append(value)
            self._attached_size += len(value)
            return {"attached": [self._attached_size - len(value), self._attached_size]}
        try:
            return value.decode()
        except UnicodeError:
            return {"base64": base64.b64encode(value).decode()}

    def whole(self, value: object) -> str:
        return json.dumps(
            value,
            default=self._as_json,
            separators=(",", ":"),
            allow_nan=False,
            sort_keys=self._sort_keys,
        )

    def pieces(self, value: object) -> Iterator[bytes]:
        """Yields the JSON. An empty piece is only a chance to pause."""
        unsent, size = [], 0
        for part in self._parts(value):
            unsent.append(part)
            size += len(part)
            if size < self._piece:
                yield b""
            else:
                yield b"".join(unsent)
                unsent, size = [], 0
        yield b"".join(unsent)

    def _parts(self, value: Any) -> Iterator[bytes]:
        if is_small(value, self._piece):
            yield self.whole(value).encode()
        elif isinstance(value, str):
            yield b'"'
            for start in range(0, len(value), self._piece):
                yield json.dumps(value[start : start + self._piece])[1:-1].encode()
            yield b'"'
        elif isinstance(value, Text):
            yield from self._text(value.data)
        elif isinstance(value, bytes) and not self._is_attached(value):
            yield from self._bytes(value)
        elif isinstance(value, Struct | dict):
            yield from self._object(_fields(value) if isinstance(value, Struct) else value)
        elif isinstance(value, list | tuple):
            yield from self._array(value)
        else:
            yield self.whole(value).encode()

    def _text(self, data: bytes) -> Iterator[bytes]:
        yield b'"'
        for text in decoded(data, self._piece):
            yield msgspec.json.encode(text)[1:-1]  # quicker, and this has no lone surrogate
        yield b'"'

    def _bytes(self, data: bytes) -> Iterator[bytes]:
        try:
            yield from (b"" for _ in decoded(data, self._piece, "strict"))
        except UnicodeError:
            yield b'{"base64":"'
            step = 3 * self._piece  # so that only the last slice has padding
            for start in range(0, len(data), step):
                yield base64.b64encode(data[start : start + step])
            yield b'"}'
        else:
            yield from self._text(data)

    def _array(self, items: Iterable[Any]) -> Iterator[bytes]:
        yield b"["
        for number, (run, size) in enumerate(runs(items, self._piece)):
            yield b"," if number else b""
            if size <= self._piece:
                yield self.whole(run)[1:-1].encode()
            else:
                yield from self._parts(run[0])
        yield b"]"

    def _object(self, record: dict[Any, Any]) -> Iterator[bytes]:
        keys = sorted(record) if self._sort_keys else record
        yield b"{"
        for number, (run, size) in enumerate(runs(((k, record[k]) for k in keys), self._piece)):
            yield b"," if number else b""
            if size <= self._piece:
                yield self.whole(dict(run))[1:-1].encode()
            else:
                key, item = run[0]
                yield from self._parts(key if isinstance(key, str) else json.dumps(key))
                yield b":"
                yield from self._parts(item)
        yield b"}"

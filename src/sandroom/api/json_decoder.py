"""Reads large JSON in steps that each take little time. Does no I/O.

This only finds places at which the text can be cut. A real parser reads and checks every piece.
"""

import re
from collections.abc import Callable
from typing import Any

from sandroom.api.slices import Steps

# Gets a piece that is valid JSON if the whole is, and how many containers there are around it.
Parse = Callable[[bytes, int], Any]
PIECE = 16 << 10

# These use atomic groups, since a possessive group is faulty before Python 3.11.5.
_STRING = rb'"(?>(?:[^"\\]++|\\.)*)"'


def _nested(depth: int) -> bytes:
    inner = b"|" + _nested(depth - 1) if depth > 1 else b""
    return rb'[\[{](?>(?:[^"\[\]{}]++|%b%b)*)[\]}]' % (_STRING, inner)


# Whole items, each with its comma. One that is nested more deeply is read as a large one is.
_ITEMS = re.compile(rb'(?>(?:(?>(?:[^"\[\]{},]++|%b|%b)*),)*)' % (_STRING, _nested(8)), re.DOTALL)
# Whole escapes of a string. The two halves of a surrogate pair stay together.
_CHARACTERS = re.compile(
    rb'(?>(?:[^"\\]++|\\[^u]|\\u(?![dD][89abAB])....|\\u....(?:\\u[dD][c-fC-F]..|(?=.{6}|.{0,5}")))*)',
    re.DOTALL,
)
_SCALAR = re.compile(rb"[\w.+-]*")
_SPACE = re.compile(rb"[ \t\n\r]*")


class _Reader:
    def __init__(self, data: memoryview, parse: Parse, piece: int) -> None:
        self._data = data
        self._parse = parse
        self._piece = piece
        self._at = 0

    def _end_of(self, pattern: re.Pattern[bytes]) -> int:
        found = pattern.match(self._data, self._at, self._at + self._piece)
        assert found  # each pattern matches the empty string
        return found.end()

    def _take(self, end: int) -> bytes:
        start, self._at = self._at, min(end, len(self._data))
        return bytes(self._data[start:end])

    def _malformed(self) -> ValueError:
        return ValueError(f"it is malformed near byte {self._at}")

    def peek(self) -> Steps[bytes]:
        """Passes over spaces, and gives the next byte, if there is one."""
        while (end := self._end_of(_SPACE)) > self._at:
            self._at = end
            yield
        return bytes(self._data[end : end + 1])

    def _expect(self, *marks: bytes) -> Steps[bytes]:
        if (yield from self.peek()) not in marks:
            raise self._malformed()
        return self._take(self._at + 1)

    def value(self, depth: int) -> Steps[Any]:
        first = yield from self.peek()
        if first == b'"':
            return (yield from self._string(depth))
        if first in (b"[", b"{"):
            return (yield from self._container(depth))
        return self._parse(self._take(self._end_of(_SCALAR)), depth)

    def _string(self, depth: int) -> Steps[str]:
        yield from self._expect(b'"')
        data, parts = self._data, []
        while bytes(data[self._at : self._at + 1]) != b'"':
            end = self._end_of(_CHARACTERS)
            while self._at < end < len(data) and data[end] & 0xC0 == 0x80:  # inside a character
                end -= 1
            if end == self._at:
                raise self._malformed()
            parts.append(self._parse(b'"%b"' % self._take(end), depth))
            yield
        self._at += 1
        return "".join(parts)

    def _container(self, depth: int) -> Steps[Any]:
        opener = self._take(self._at + 1)
        closer = b"]" if opener == b"[" else b"}"
        result = self._parse(opener + closer, depth)
        add = result.extend if opener == b"[" else result.update
        if (yield from self.peek()) == closer:
            self._at += 1
            return result
        while True:
            yield
            if (end := self._end_of(_ITEMS)) > self._at:
                if not (run := self._parse(opener + self._take(end)[:-1] + closer, depth)):
                    raise self._malformed()
                add(run)
                continue
            if opener == b"[":
                result.append((yield from self.value(depth + 1)))
            else:
                key = yield from self._string(depth + 1)
                yield from self._expect(b":")
                result[key] = yield from self.value(depth + 1)
            if (yield from self._expect(b",", closer)) == closer:
                return result


def decode(data: bytes | memoryview, parse: Parse, piece: int = PIECE) -> Steps[Any]:
    """Raises ValueError, RecursionError, and whatever `parse` does."""
    if len(data) <= piece:
        return parse(bytes(data), 0)
    reader = _Reader(memoryview(data), parse, piece)
    value = yield from reader.value(0)
    if (yield from reader.peek()):
        raise ValueError("there is more after its end")
    return value

"""Takes an interpreter's messages out of its stdout. Does no I/O.

Displays travel on the same pipe as printed text, which is what keeps the two in order. A message is
JSON, in lines of the form MARKER, an id, "+" if more lines follow or else " ", and a piece. Short
lines reach a pipe whole, so several processes can send at once.
guest/python/_sandroom/output.py is the other end.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

MARKER = b"\x1e\x1bsandroom\x1f"
_HEAD = re.compile(rb"([0-9.]{1,32})([+ ])")
_MAX_UNFINISHED = 64


class Message(NamedTuple):
    json: bytes | None  # None if it was too large or malformed


class MessageReader:
    """Holds at most about `limit` bytes of messages that have not ended yet."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._held = b""  # the end of the text so far, if a marker could begin with it
        self._line: bytearray | None = None
        self._unfinished: dict[bytes, bytearray | None] = {}  # None for one that is too large
        self._unfinished_size = 0

    def feed(self, data: bytes) -> Iterator[bytes | Message]:
        """Yields the text and the messages that are complete with this data, in order."""
        data, self._held, at = self._held + data, b"", 0
        while at < len(data):
            if self._line is not None:
                end = data.find(b"\n", at)
                if len(self._line) <= self._limit:
                    self._line += data[at : end if end >= 0 else None]
                if end < 0:
                    return
                line, self._line, at = self._line, None, end + 1
                if message := self._add(line):
                    yield message
            elif (start := data.find(MARKER, at)) >= 0:
                if start > at:
                    yield data[at:start]
                self._line, at = bytearray(), start + len(MARKER)
            else:
                end = data.rfind(MARKER[:1], max(at, len(data) - len(MARKER)))
                if end < 0 or not MARKER.startswith(data[end:]):
                    end = len(data)
                self._held = data[end:]
                if end > at:
                    yield data[at:end]
                return

    def flush(self) -> bytes:
        """Returns the text that was held back in case it began a marker."""
        held, self._held = self._held, b""
        return held

    def _add(self, line: bytearray) -> Message | None:
        if not (head := _HEAD.match(line)):
            return Message(None)
        name = bytes(head[1])
        so_far = self._forget(name) if name in self._unfinished else bytearray()
        if so_far is not None and len(so_far) + len(line) <= self._limit:
            so_far += line[head.end() :]
        else:
            so_far = None
        if head[2] == b" ":
            return Message(None if so_far is None else bytes(so_far))
        self._unfinished[name] = so_far
        self._unfinished_size += len(so_far or b"")
        # The one that has been silent for longest was most likely cut off by an interrupt.
        while len(self._unfinished) > _MAX_UNFINISHED or self._unfinished_size > self._limit:
            self._forget(next(iter(self._unfinished)))
        return None

    def _forget(self, name: bytes) -> bytearray | None:
        so_far = self._unfinished.pop(name)
        self._unfinished_size -= len(so_far or b"")
        return so_far

"""A strict reader of HTTP/1.1 messages, with no I/O.

Whatever two programs could read differently is refused, and the proxy writes every head and chunk
afresh, so a server sees the request that the rules judged.
"""

import re
from typing import NamedTuple

MAX_HEAD = 64 << 10
CHUNKED, UNTIL_CLOSE = -1, -2  # in place of a body's length
Headers = list[tuple[bytes, bytes]]

_TOKEN = rb"[-!#$%&'*+.^_`|~0-9A-Za-z]++"
_TEXT = rb"[^\x00-\x08\x0a-\x1f\x7f]*+"
# Before Python 3.11.5, a possessive group can keep half of a repetition. An atomic one does not.
_FIELDS = rb"((?>(?:\r\n%b:%b)*))" % (_TOKEN, _TEXT)
_REQUEST = re.compile(rb"(%b) ([!-~]++) HTTP/1\.([01])%b" % (_TOKEN, _FIELDS))
_RESPONSE = re.compile(rb"HTTP/1\.([01]) ([1-9][0-9][0-9])(?: (%b))?%b" % (_TEXT, _FIELDS))
_LENGTH = re.compile(rb"[0-9]{1,18}")
_CHUNK_SIZE = re.compile(rb"([0-9A-Fa-f]{1,15})[ \t]*+(?:;%b)?" % _TEXT)


class Malformed(Exception):
    """The input is not strict HTTP/1.1. The message never quotes it, since it may hold a secret."""


class Request(NamedTuple):
    method: str
    target: str
    headers: Headers
    fields: dict[bytes, bytes]  # by lower-case name; repeats are joined with commas
    length: int
    is_http10: bool

    @property
    def keeps_alive(self) -> bool:
        return not self.is_http10 and b"close" not in self.fields.get(b"connection", b"").lower()


class Response(NamedTuple):
    status: int
    reason: bytes
    headers: Headers
    length: int
    keeps_alive: bool


def _take_until(buffer: bytearray, ending: bytes) -> bytes | None:
    end = buffer.find(ending, 0, MAX_HEAD)
    if end < 0:
        if len(buffer) >= MAX_HEAD:
            raise Malformed("its head is larger than 64 KiB")
        if b"\n\n" in buffer:
            raise Malformed("its lines do not end in CRLF")
        return None
    taken = bytes(buffer[:end])
    del buffer[: end + len(ending)]
    return taken


def _split_fields(block: bytes) -> tuple[Headers, dict[bytes, bytes]]:
    headers: Headers = []
    fields: dict[bytes, bytes] = {}
    for line in block.split(b"\r\n")[1:]:
        name, _, value = line.partition(b":")
        key, value = name.lower(), value.strip(b" \t")
        headers.append((name, value))
        fields[key] = fields[key] + b"," + value if key in fields else value
    return headers, fields


def _body_length(fields: dict[bytes, bytes], otherwise: int) -> int:
    coding, length = fields.get(b"transfer-encoding"), fields.get(b"content-length")
    if coding is not None:
        if coding.lower() != b"chunked" or length is not None:
            raise Malformed("its length is ambiguous")
        return CHUNKED
    if length is not None and not _LENGTH.fullmatch(length):
        raise Malformed("its Content-Length is not one number")
    return otherwise if length is None else int(length)


def take_request(buffer: bytearray) -> Request | None:
    """Removes a request's head from the buffer. Returns None until all of it has arrived."""
    if (head := _take_until(buffer, b"\r\n\r\n")) is None:
        return None
    if not (match := _REQUEST.fullmatch(head)):
        raise Malformed("its head is malformed")
    headers, fields = _split_fields(match[4])
    length = _body_length(fields, 0)
    return Request(match[1].decode(), match[2].decode(), headers, fields, length, match[3] == b"0")


def take_response(buffer: bytearray, method: str) -> Response | None:
    """Like `take_request`. The request's `method` decides whether the response has a body."""
    if (head := _take_until(buffer, b"\r\n\r\n")) is None:
        return None
    if not (match := _RESPONSE.fullmatch(head)):
        raise Malformed("its head is malformed")
    status = int(match[2])
    headers, fields = _split_fields(match[4])
    empty = method in ("HEAD", "CONNECT") or status < 200 or status in (204, 304)
    length = 0 if empty else _body_length(fields, UNTIL_CLOSE)
    closes = match[1] == b"0" or b"close" in fields.get(b"connection", b"").lower()
    return Response(status, match[3] or b"", headers, length, not closes and length != UNTIL_CLOSE)


class Body:
    """Takes a body out of a buffer, without its chunk framing. Trailers are dropped."""

    def __init__(self, length: int) -> None:
        self.done = length == 0
        self._length = length
        self._left = max(length, 0)
        self._next_line = "size"

    def take(self, buffer: bytearray) -> bytes:
        pieces = []
        while buffer and not self.done:
            if self._length == UNTIL_CLOSE:
                self._left = len(buffer)
            if self._left:
                piece = buffer[: self._left]
                pieces.append(piece)
                del buffer[: len(piece)]
                self._left -= len(piece)
                self.done = self._length > 0 and not self._left
            elif (line := _take_until(buffer, b"\r\n")) is not None:
                self._read_line(line)
            else:
                break
        return b"".join(pieces)

    def _read_line(self, line: bytes) -> None:
        if self._next_line == "trailer":
            self.done = not line
        elif self._next_line == "end of chunk" and not line:
            self._next_line = "size"
        elif self._next_line == "size" and (match := _CHUNK_SIZE.fullmatch(line)):
            self._left = int(match[1], 16)
            self._next_line = "end of chunk" if self._left else "trailer"
        else:
            raise Malformed("a chunk is malformed")


def write_head(start: bytes, headers: Headers) -> bytes:
    return b"\r\n".join([start, *(b"%b: %b" % header for header in headers), b"", b""])


def write_body(data: bytes, *, chunked: bool, last: bool) -> bytes:
    """Frames a piece of a body for sending."""
    if not chunked:
        return data
    chunk = b"%x\r\n%b\r\n" % (len(data), data) if data else b""
    return chunk + b"0\r\n\r\n" if last else chunk

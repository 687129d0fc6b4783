"""The messages of PostgreSQL's protocol, version 3, on the server's local socket."""

import select
import socket
import struct
from collections.abc import Sequence

from _sandroom.database import SOCKETS
from _sandroom.database.session import Failure

SYNC, FLUSH = b"S\0\0\0\4", b"H\0\0\0\4"
OVERSIZED_ROW = b"+"  # our own message kind, for a row that was skipped
_LOGIN = b"user\0postgres\0database\0postgres\0client_encoding\0UTF8\0\0"
_HEADER, _SIZE = struct.Struct("!cI"), struct.Struct("!i")
_MAX_PARAMETERS = 65535


def message(kind: bytes, *parts: bytes) -> bytes:
    return b"".join([kind, _SIZE.pack(4 + sum(map(len, parts))), *parts])


def execute(max_rows: int) -> bytes:
    return message(b"E", b"\0", _SIZE.pack(max_rows))


def prepare(sql: str, params: Sequence[tuple[int, str | None]]) -> bytes:
    """Parse, Bind and Describe, for the unnamed statement and portal."""
    if len(params) > _MAX_PARAMETERS:
        raise Failure("54023", "PostgreSQL takes at most 65,535 parameters.", "Send an array.")
    count = struct.pack("!H", len(params))
    types = [_SIZE.pack(oid) for oid, _ in params]
    encoded = [None if text is None else text.encode() for _, text in params]
    texts = [_SIZE.pack(-1) if data is None else _SIZE.pack(len(data)) + data for data in encoded]
    return (
        message(b"P", b"\0", sql.encode(), b"\0", count, *types)
        + message(b"B", b"\0\0\0\0", count, *texts, b"\0\0")
        + message(b"D", b"P\0")
    )


def read_columns(body: bytes) -> list[tuple[str, int]]:
    """Returns the name and the type's OID of each column."""
    columns, at = [], 2
    while at < len(body):
        end = body.index(0, at)
        columns.append((body[at:end].decode(), int.from_bytes(body[end + 7 : end + 11])))
        at = end + 19
    return columns


def read_row(body: bytes) -> list[str | None]:
    texts: list[str | None] = []
    at = 2
    while at < len(body):
        (size,) = _SIZE.unpack_from(body, at)
        at += 4 + max(size, 0)
        texts.append(None if size < 0 else body[at - size : at].decode())
    return texts


def read_failure(body: bytes) -> Failure:
    fields = {part[:1]: part[1:] for part in body.decode(errors="replace").split("\0")}
    context = fields.get("W", "") if fields.get("W", "").startswith("COPY") else ""
    text = "\n".join(filter(None, [fields.get("M"), fields.get("D"), context]))
    return Failure(fields.get("C", "XX000"), text, fields.get("H", ""))


class Connection:
    """A logged-in connection. A row of over `largest_row` bytes is read and dropped."""

    def __init__(self, largest_row: int) -> None:
        self.pid = 0
        self.status = b"I"  # or T in a transaction, or E in one that has failed
        self.is_broken = False
        self._largest_row = largest_row
        self._socket = socket.socket(socket.AF_UNIX)
        self._reader = self._socket.makefile("rb", 1 << 16)
        try:
            self._socket.connect(f"{SOCKETS}/.s.PGSQL.5432")
            self.send(message(b"", _SIZE.pack(3 << 16), _LOGIN))
            while (received := self.receive())[0] != b"Z":
                kind, body = received
                if kind == b"E":
                    raise read_failure(body)
                if kind == b"R" and any(body[:4]):
                    raise Failure("28000", "pg_hba.conf no longer trusts the local socket.")
                if kind == b"K":
                    self.pid = int.from_bytes(body[:4])
        except BaseException:
            self.close()
            raise

    def _lost(self) -> Failure:
        self.is_broken = True
        return Failure("08006", "PostgreSQL ended the connection.", "Try again.")

    def send(self, data: bytes) -> None:
        try:
            self._socket.sendall(data)
        except OSError:
            raise self._lost() from None

    def _read(self, size: int) -> bytes:
        try:
            data = self._reader.read(size)
        except OSError:
            data = b""
        if len(data) < size:
            raise self._lost()
        return data

    def receive(self) -> tuple[bytes, bytes]:
        kind, size = _HEADER.unpack(self._read(5))
        if kind in b"Dd" and size > self._largest_row:
            for left in range(size - 4, 0, -1 << 16):
                self._read(min(left, 1 << 16))
            return OVERSIZED_ROW, b""
        body = self._read(size - 4)
        if kind == b"Z":
            self.status = body
        return kind, body

    def has_hung_up(self) -> bool:
        hang_up = select.poll()
        hang_up.register(self._socket, select.POLLRDHUP)
        return self.is_broken or bool(hang_up.poll(0))

    def close(self) -> None:
        self._reader.close()
        self._socket.close()

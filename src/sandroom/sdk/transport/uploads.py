"""Uploads the caller's files to the engine, which stores them under their digests."""

import hashlib
import os
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

from sandroom.api.errors import ConflictError, SandroomError
from sandroom.api.operations.uploads import RemoveUpload, WriteUpload
from sandroom.sdk.host_paths import host_errors
from sandroom.sdk.transport.link import Link
from sandroom.sdk.transport.transfer import CHUNK

Read = Callable[[], Iterator[bytes]]  # each call reads from the start, at most CHUNK at a time
_senders: dict[tuple[int, str], object] = {}  # by process and digest
_users: dict[object, tuple[int, str]] = {}  # the same, for each block that needs an upload


def pieces(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        while piece := file.read(CHUNK):
            yield piece


class Blob(NamedTuple):
    """Content to upload, with its SHA-256 digest. `of` and `of_file` block to compute that."""

    label: str
    digest: str
    size: int
    read: Read

    @classmethod
    def of(cls, label: str, read: Read) -> "Blob":
        digest, size = hashlib.sha256(), 0
        with host_errors():
            for piece in read():
                digest.update(piece)
                size += len(piece)
        return cls(label, digest.hexdigest(), size, read)

    @classmethod
    def of_file(cls, path: Path) -> "Blob":
        return cls.of(str(path), lambda: pieces(path.open("rb")))


def _chunks(blob: Blob) -> Iterator[bytes]:
    """Joins small pieces, so that each request carries at least CHUNK bytes."""
    gathered = bytearray()
    with host_errors():
        for piece in blob.read():
            gathered += piece
            if len(gathered) >= CHUNK:
                yield bytes(gathered)
                gathered.clear()
    yield bytes(gathered)


def _next(chunks: Iterator[bytes]) -> bytes:
    return next(chunks, b"")


async def _send(link: Link, blob: Blob) -> None:
    """Uploads the content, except for the part that the engine already has."""
    chunks, offset = _chunks(blob), 0
    with suppress(ConflictError):
        state = await link.call(WriteUpload(upload=blob.digest, size=blob.size))
        while not state.complete and (data := await link.offload(_next, chunks)):
            if offset + len(data) > blob.size:
                break
            if offset + len(data) > state.received:
                state = await link.call(
                    WriteUpload(upload=blob.digest, size=blob.size, offset=offset, data=data)
                )
            offset += len(data)
            if state.received < offset:  # another sender of the same content has removed it
                chunks, offset = _chunks(blob), 0
        if state.complete:
            return
    raise ConflictError(
        f"{blob.label} is damaged, or changed while it was being read.",
        "Try again, or get a good copy.",
    )


async def _send_in_turn(link: Link, blob: Blob) -> None:
    """Waits while another thread or task sends the same content, and so sends it only once."""
    key, turn = (os.getpid(), blob.digest), object()
    try:
        while _senders.setdefault(key, turn) is not turn:
            await link.sleep(0.02)
        await _send(link, blob)
    finally:
        if _senders.get(key) is turn:
            del _senders[key]


@asynccontextmanager
async def uploaded(link: Link, blobs: Iterable[Blob]) -> AsyncIterator[None]:
    """Uploads the blobs, and removes each when the last block of this process that has it ends.

    What a killed caller had already sent is not sent again.
    """
    begun = []
    try:
        for blob in blobs:
            begun.append(user := object())
            _users[user] = os.getpid(), blob.digest
            await _send_in_turn(link, blob)
        yield
    finally:
        for key in [_users.pop(user) for user in begun]:
            if key not in _users.copy().values():
                with suppress(SandroomError):  # an upload that is not removed expires
                    await link.call(RemoveUpload(upload=key[1]))

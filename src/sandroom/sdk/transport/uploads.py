"""Sends the caller's files to the engine, by content."""

import hashlib
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

from sandroom.api.errors import ConflictError, SandroomError
from sandroom.api.operations.uploads import RemoveUpload, WriteUpload
from sandroom.sdk.host_paths import host_errors
from sandroom.sdk.transport.link import Link
from sandroom.sdk.transport.transfer import CHUNK

Read = Callable[[], Iterator[bytes]]  # gives the content anew, in pieces of at most CHUNK


def pieces(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        while piece := file.read(CHUNK):
            yield piece


class Parcel(NamedTuple):
    """Both constructors block, to hash the content."""

    label: str
    digest: str
    size: int
    read: Read

    @classmethod
    def of(cls, label: str, read: Read) -> "Parcel":
        digest, size = hashlib.sha256(), 0
        with host_errors():
            for piece in read():
                digest.update(piece)
                size += len(piece)
        return cls(label, digest.hexdigest(), size, read)

    @classmethod
    def of_file(cls, path: Path) -> "Parcel":
        return cls.of(str(path), lambda: pieces(path.open("rb")))


def _chunks(parcel: Parcel) -> Iterator[bytes]:
    gathered = bytearray()
    with host_errors():
        for piece in parcel.read():
            gathered += piece
            if len(gathered) >= CHUNK:
                yield bytes(gathered)
                gathered.clear()
    yield bytes(gathered)


def _next(chunks: Iterator[bytes]) -> bytes:
    return next(chunks, b"")


async def _send(link: Link, parcel: Parcel) -> None:
    chunks, offset = _chunks(parcel), 0
    with suppress(ConflictError):
        state = await link.call(WriteUpload(upload=parcel.digest, size=parcel.size))
        while not state.complete and (data := await link.offload(_next, chunks)):
            if offset + len(data) > parcel.size:
                break
            if offset + len(data) > state.received:
                state = await link.call(
                    WriteUpload(upload=parcel.digest, size=parcel.size, offset=offset, data=data)
                )
            offset += len(data)
            if state.received < offset:  # another sender of the same content has removed it
                chunks, offset = _chunks(parcel), 0
        if state.complete:
            return
    raise ConflictError(
        f"{parcel.label} is damaged, or changed while it was being read.",
        "Try again, or get a good copy.",
    )


@asynccontextmanager
async def uploaded(link: Link, parcels: Iterable[Parcel]) -> AsyncIterator[None]:
    """The engine has them meanwhile. What a killed caller had sent is not sent again."""
    begun = []
    try:
        for parcel in parcels:
            begun.append(parcel.digest)
            await _send(link, parcel)
        yield
    finally:
        for digest in begun:
            with suppress(SandroomError):  # then it expires
                await link.call(RemoveUpload(upload=digest))

"""Exports and imports a snapshot as a plain tar: its record, then each blob. All of it blocks."""

import io
import os
import tarfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import IO

import msgspec
from msgspec.structs import replace

from sandroom.api.errors import ImageError, SnapshotError
from sandroom.api.units import format_size
from sandroom.storage.blob_store import TOO_LARGE, BlobStore
from sandroom.storage.catalog import LOST, RecordStore, SnapshotRecord

_RECORD = "snapshot.json"
_MAX_RECORD = 4 << 20
_CHUNK = 1 << 20


def _tolerate_optional(record: SnapshotRecord, digest: str) -> AbstractContextManager[None]:
    """Lets a snapshot's files survive damage to its memory, which a restore then refuses."""
    return suppress(ImageError) if record.is_optional_blob(digest) else nullcontext()


def _parts(blob_store: BlobStore, record: SnapshotRecord) -> Iterator[tuple[bytes | Path, int]]:
    """Yields the pieces of the archive in order, each as bytes or a file, with its size."""
    text = record.encoded()
    members: list[tuple[str, bytes | Path, int]] = [(_RECORD, text, len(text))]
    members += [
        (f"blobs/{d}", blob_store.blobs / d, blob_store.size_of([d]))
        for d in dict.fromkeys(record.blobs)
    ]
    for name, content, size in members:
        entry = tarfile.TarInfo(name)
        entry.size = size
        # GNU's format gives any size in the one header, which is all that `read` takes.
        yield entry.tobuf(tarfile.GNU_FORMAT), tarfile.BLOCKSIZE
        yield content, size
        yield bytes(tarfile.BLOCKSIZE), -size % tarfile.BLOCKSIZE
    yield bytes(2 * tarfile.BLOCKSIZE), 2 * tarfile.BLOCKSIZE


def read_range(blob_store: BlobStore, record: SnapshotRecord, offset: int, length: int) -> bytes:
    """Returns part of a snapshot's archive, which is generated and never stored.

    The blobs are checked against their digests when offset 0 is read.
    """
    if offset == 0:
        for digest in record.blobs:
            with _tolerate_optional(record, digest):
                blob_store.checked(digest)
    found = bytearray()
    for content, size in _parts(blob_store, record):
        if (wanted := min(size - offset, length - len(found))) > 0:
            with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as file:
                file.seek(offset)
                found += file.read(wanted)
        offset = max(offset - size, 0)
    return bytes(found)


def _next_size(file: IO[bytes], name: str) -> int:
    """Reads the header of the member `name`, and returns its size.

    tarfile's own reader would load an extended header of any size into memory.
    """
    file.seek(-file.tell() % tarfile.BLOCKSIZE, os.SEEK_CUR)
    entry = tarfile.TarInfo.frombuf(file.read(tarfile.BLOCKSIZE), "utf-8", "replace")
    if entry.name != name or entry.size < 0:
        raise tarfile.HeaderError
    return entry.size


def _check_portable(record: SnapshotRecord) -> None:
    """A record must not gain access to another tenant's captured layer just by naming it."""
    if record.captures:
        raise tarfile.HeaderError


def read(
    blob_store: BlobStore, record_store: RecordStore[SnapshotRecord], file: IO[bytes]
) -> SnapshotRecord:
    """Adds an archive's blobs to the blob store, and returns its record."""
    imported = set()
    with file:
        try:
            text = file.read(min(_next_size(file, _RECORD), _MAX_RECORD))
            record = record_store.decode(text, "in that file")
            _check_portable(record)
            total = 0
            for digest in dict.fromkeys(record.blobs):
                size = _next_size(file, f"blobs/{digest}")
                total += size
                if total > blob_store.max_size:
                    limit = format_size(blob_store.max_size)
                    raise SnapshotError(f"The snapshot is larger than {limit}.", TOO_LARGE)
                sizes = (min(_CHUNK, size - done) for done in range(0, size, _CHUNK))
                with _tolerate_optional(record, digest):
                    imported.add(blob_store.add(map(file.read, sizes), digest))
        except tarfile.TarError:
            raise SnapshotError(
                "The file is damaged, or is not a snapshot.",
                "Pass a file that `sandroom snapshot export` wrote.",
            ) from None
    if checkpoint := record.checkpoint:
        # A record must not gain access to another tenant's blob just by naming its digest.
        parts = {name: d if d in imported else LOST for name, d in checkpoint.parts.items()}
        record = replace(record, checkpoint=replace(checkpoint, parts=parts))
    return replace(record, size=msgspec.UNSET)

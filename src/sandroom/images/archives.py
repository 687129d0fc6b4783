"""An exported snapshot: a plain tar of its record, and then of each blob. Both functions block."""

import io
import os
import tarfile
from pathlib import Path
from typing import IO

import msgspec

from sandroom.images.catalog import Shelf, SnapshotRecord
from sandroom.images.depot import TOO_LARGE, Depot
from sandroom.model.errors import SnapshotError
from sandroom.model.units import format_size

_RECORD = "snapshot.json"
_MAX_RECORD = 4 << 20
_CHUNK = 1 << 20


def _add(archive: tarfile.TarFile, name: str, size: int, file: IO[bytes]) -> None:
    entry = tarfile.TarInfo(name)
    entry.size = size
    archive.addfile(entry, file)


def write(depot: Depot, record: SnapshotRecord, path: Path) -> None:
    draft, text = path.with_name(f".{path.name}.{os.urandom(4).hex()}"), msgspec.json.encode(record)
    try:
        # GNU's format gives any size in the one header, which is all that `read` takes.
        with draft.open("xb") as file:
            with tarfile.open(fileobj=file, mode="w", format=tarfile.GNU_FORMAT) as archive:
                _add(archive, _RECORD, len(text), io.BytesIO(text))
                for blob in map(depot.checked, dict.fromkeys(record.blobs)):
                    with blob.open("rb") as content:
                        _add(archive, f"blobs/{blob.name}", blob.stat().st_size, content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def _next_size(file: IO[bytes], name: str) -> int:
    """Header by header: tarfile would read an extended one of any size into memory."""
    file.seek(-file.tell() % tarfile.BLOCKSIZE, os.SEEK_CUR)
    entry = tarfile.TarInfo.frombuf(file.read(tarfile.BLOCKSIZE), "utf-8", "replace")
    if entry.name != name or entry.size < 0:
        raise tarfile.HeaderError
    return entry.size


def read(depot: Depot, shelf: Shelf[SnapshotRecord], path: Path) -> SnapshotRecord:
    with path.open("rb") as file:
        try:
            text = file.read(min(_next_size(file, _RECORD), _MAX_RECORD))
            record, total = shelf.decode(text, f"in {path.name}"), 0
            for digest in dict.fromkeys(record.blobs):
                size = _next_size(file, f"blobs/{digest}")
                if (total := total + size) > depot.max_size:
                    limit = format_size(depot.max_size)
                    raise SnapshotError(f"{path.name} is larger than {limit}.", TOO_LARGE)
                sizes = (min(_CHUNK, size - done) for done in range(0, size, _CHUNK))
                depot.add(map(file.read, sizes), digest)
        except tarfile.TarError:
            raise SnapshotError(
                f"{path.name} is damaged, or is not a snapshot.",
                "Pass a file that `sandroom snapshot export` wrote.",
            ) from None
    return record

"""Files that callers have sent, named by their SHA-256, in a folder for each tenant."""

import hashlib
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from sandroom.api.errors import ConflictError, InvalidRequestError, NotFoundError
from sandroom.api.operations.uploads import UploadState, WriteUpload
from sandroom.api.units import format_size
from sandroom.linux import locks
from sandroom.storage import cache
from sandroom.storage.blob_store import TOO_LARGE, BlobStore

KEPT_FOR = 3600
_MAX_FILES = 1024


class UploadMissing(NotFoundError):
    default_hint = "Send it again. An upload is kept for an hour."


class Uploads:
    """Receives files in chunks, and keeps each for an hour after its last use."""

    def __init__(self, blob_store: BlobStore) -> None:
        self._folder = blob_store.folder / "uploads"
        self._max_size = blob_store.max_size

    def _path(self, tenant: str, digest: str) -> Path:
        return self._folder / cache.digest(tenant) / digest

    def has(self, tenant: str, digest: str) -> bool:
        """Whether the upload is complete. Asking restarts its hour."""
        try:
            os.utime(self._path(tenant, digest))
        except FileNotFoundError:
            return False
        return True

    def open(self, tenant: str, digest: str) -> BinaryIO:
        try:
            return self._path(tenant, digest).open("rb")
        except FileNotFoundError:
            raise UploadMissing(f"There is no upload {digest:.12}.") from None

    def remove(self, tenant: str, digest: str) -> None:
        path = self._path(tenant, digest)
        for file in (path, path.with_suffix(".part")):
            file.unlink(missing_ok=True)

    def sweep(self, tenant: str | None = None) -> None:
        """Removes the expired uploads of one tenant, or of all."""
        for path in self._folder.glob(f"{'*' if tenant is None else cache.digest(tenant)}/*"):
            with suppress(FileNotFoundError):
                if path.stat().st_mtime < time.time() - KEPT_FOR:
                    path.unlink()

    def _sizes(self, folder: Path) -> dict[Path, int]:
        sizes = {}
        for path in folder.glob("*"):
            with suppress(FileNotFoundError):
                sizes[path] = path.stat().st_size
        return sizes

    def bytes_of(self, tenant: str) -> int:
        return sum(self._sizes(self._folder / cache.digest(tenant)).values())

    def _check_space(self, part: Path, size: int) -> None:
        others = [size for path, size in self._sizes(part.parent).items() if path != part]
        if sum(others) + size > self._max_size or len(others) >= _MAX_FILES:
            raise InvalidRequestError(
                f"The upload is too large: together, uploads may take "
                f"{format_size(self._max_size)} in {_MAX_FILES} files.",
                TOO_LARGE,
            )

    def write(self, tenant: str, op: WriteUpload) -> UploadState:
        """Stores a chunk. Blocks. A lock for each tenant lets two callers send the same file."""
        if op.offset + len(op.data) > op.size:
            raise InvalidRequestError("The chunk ends past the upload's size.")
        path = self._path(tenant, op.upload)
        path.parent.mkdir(parents=True, exist_ok=True)
        if not op.offset:
            self.sweep(tenant)
        lock = locks.open(path.parent)
        try:
            locks.lock(lock)
            if self.has(tenant, op.upload):
                return UploadState(received=op.size, complete=True)
            return self._append(path, op)
        except (OSError, ConflictError):
            self.remove(tenant, op.upload)
            raise
        finally:
            locks.close(lock)

    def _append(self, path: Path, op: WriteUpload) -> UploadState:
        part = path.with_suffix(".part")
        self._check_space(part, op.size)
        with part.open("a+b") as file:
            if op.offset <= file.tell():
                file.write(op.data[file.tell() - op.offset :])
            if file.tell() < op.size:
                return UploadState(received=file.tell(), complete=False)
            file.seek(0)
            if hashlib.file_digest(file, "sha256").hexdigest() != op.upload:
                raise ConflictError(
                    f"The upload {op.upload:.12} does not have that hash.", "Send it again."
                )
            os.fsync(file.fileno())
        part.replace(path)
        return UploadState(received=op.size, complete=True)

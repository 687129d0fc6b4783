"""Where layers are kept: as archives named by their hash, and as folders unpacked from those."""

import asyncio
import errno
import fcntl
import hashlib
import os
import tempfile
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from sandroom.api.errors import DiskFullError, ImageError
from sandroom.api.settings import Settings
from sandroom.api.units import format_size
from sandroom.linux.locks import try_lock

TOO_LARGE = "Raise SANDROOM_MAX_IMAGE_SIZE."


def sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def disk_full() -> DiskFullError:
    error = DiskFullError(
        "The disk of SANDROOM_HOME is full.", "Free some space, as with `sandroom image prune`."
    )
    error.errno = errno.ENOSPC
    return error


class BlobStore:
    """The blobs and unpacked layers of a home.

    Use it only inside `in_use`. What no record names when that ends may be collected.
    """

    def __init__(self, settings: Settings) -> None:
        self.max_size = settings.image_size_limit
        self.folder = settings.folder("depot")
        self.blobs, self.trees, self.scratch = (
            settings.folder(f"depot/{name}") for name in ("blobs", "trees", "scratch")
        )

    @asynccontextmanager
    async def in_use(self) -> AsyncIterator[None]:
        """Holds off garbage collection, with a lock that can be nested and that processes share."""
        lock = os.open(self.folder, os.O_RDONLY)
        try:
            while not try_lock(lock, fcntl.LOCK_SH):
                await asyncio.sleep(0.005)
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise disk_full() from None
            raise
        finally:
            os.close(lock)

    def has(self, digest: str) -> bool:
        return (self.blobs / digest).exists()

    def size_of(self, digests: Iterable[str]) -> int:
        return sum((self.blobs / d).stat().st_size for d in set(digests) if self.has(d))

    def checked(self, digest: str) -> Path:
        """Returns a blob's path, after checking its digest. Blocks while it reads the blob."""
        path = self.blobs / digest
        if not path.exists():
            raise ImageError(f"The layer {digest[:12]} is missing.", "Import or build it again.")
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != digest:
                path.unlink()  # so that a good copy can take its place
                raise ImageError(
                    f"The layer {digest[:12]} is damaged.", "Import or build it again."
                )
        return path

    @contextmanager
    def temporary_file(self) -> Iterator[Path]:
        """Makes an empty file, which is removed afterwards unless it was renamed."""
        fd, name = tempfile.mkstemp(dir=self.scratch)
        os.close(fd)
        try:
            yield Path(name)
        finally:
            Path(name).unlink(missing_ok=True)

    def install(self, temporary: Path, target: Path, *, durable: bool = True) -> None:
        """Renames a file into place. If `durable`, blocks until that would survive a power cut."""
        if durable:
            sync(temporary)
        temporary.replace(target)
        if durable:
            sync(target.parent)

    def add(self, chunks: Iterable[bytes], expected: str | None = None) -> str:
        """Stores a blob, and returns its digest. Blocks."""
        digest = hashlib.sha256()
        with self.temporary_file() as temporary:
            with temporary.open("wb") as file:
                for chunk in chunks:
                    if file.tell() + len(chunk) > self.max_size:
                        raise ImageError(
                            f"A layer is larger than {format_size(self.max_size)}.", TOO_LARGE
                        )
                    digest.update(chunk)
                    file.write(chunk)
            if expected not in (None, digest.hexdigest()):
                raise ImageError(f"The layer {expected:.12} is damaged: its hash does not match.")
            self.install(temporary, self.blobs / digest.hexdigest())
        return digest.hexdigest()

"""Where layers are kept: archives named by their hash, their unpacked copies, and captures."""

import errno
import hashlib
import os
import tempfile
import threading
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from sandroom.api.errors import DiskFullError, ImageError
from sandroom.api.images import CAPTURE
from sandroom.api.settings import Settings
from sandroom.api.units import format_size
from sandroom.linux.programs import guest_file
from sandroom.linux.removal import tree_size
from sandroom.linux.staging import sync
from sandroom.storage import space
from sandroom.storage.changes import ChangeLog
from sandroom.storage.holds import Hold, Holds

TREE = "trees/"  # begins the name of an unpacked copy. A blob's name is its digest.
# An empty record. The first release knows neither holds nor kept rooms, but it removes no blob
# while there is a record that it cannot read.
GUARD_RECORD = "copies/ids/guard/keep-blobs.json"
TOO_LARGE = "Raise SANDROOM_MAX_IMAGE_SIZE."


def disk_full() -> DiskFullError:
    error = DiskFullError(space.FULL, space.FREE_SPACE)
    error.errno = errno.ENOSPC
    return error


@dataclass
class _Use:
    """One `in_use` block, with those that are nested in it."""

    blob_store: "BlobStore"
    depth: int = 0
    pinned: set[tuple[str | None, str]] = field(default_factory=set)
    holds: list[Hold] = field(default_factory=list)


_use: ContextVar[_Use | None] = ContextVar("use", default=None)
# The tenant against whose quota the pins of the current task count.
paying_tenant: ContextVar[str | None] = ContextVar("paying_tenant", default=None)


class BlobStore:
    """The layers of a home, and their unpacked copies.

    Use it inside `in_use`. What is looked up or added there is pinned until the block ends, and may
    then be collected, unless a record or a hold names it.
    """

    def __init__(self, settings: Settings) -> None:
        self.max_size = settings.image_size_limit
        self.folder = settings.folder("depot")
        self.blobs, self.trees, self.drafts, self.trash = (
            settings.folder(f"depot/{name}") for name in ("blobs", "trees", "drafts", "trash")
        )
        self.captures = self.folder / "captures"
        self.places = (self.blobs, self.captures, self.trees)
        self.changes = ChangeLog(self.folder)
        self.holds = Holds(self.folder / "holds", self.changes)
        self._mutex = threading.RLock()
        self._uses = 0
        if not (guard := self.folder / GUARD_RECORD).exists():
            with suppress(OSError):  # on a full disk, removing things must still work
                guard.parent.mkdir(parents=True, exist_ok=True)
                guard.touch()

    @property
    def scratch(self) -> Path:
        """This process's folder for drafts. It is removed after a crash."""
        self.holds.register()
        (folder := self.drafts / self.holds.owner).mkdir(exist_ok=True)
        return folder

    def _current_use(self) -> _Use | None:
        """A task inherits the block that started it, and can outlive that."""
        use = _use.get()
        return use if use and use.depth and use.blob_store is self else None

    @contextmanager
    def _using(self) -> Iterator[None]:
        with self._mutex:
            use = self._current_use() or _Use(self)
            use.depth += 1
            self._uses += 1
        outer = _use.get()
        _use.set(use)
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise disk_full() from None
            raise
        finally:
            _use.set(outer)
            with self._mutex:
                use.depth -= 1
                self._uses -= 1
                while use.holds and not use.depth:
                    use.holds.pop().close()
                if not self._uses:
                    with suppress(OSError):
                        (self.drafts / self.holds.owner).rmdir()

    @asynccontextmanager
    async def in_use(self) -> AsyncIterator[None]:
        """Keeps what the block pins from being collected, by any process. It can be nested."""
        with self._using():
            yield

    def pin(self, *names: str) -> None:
        """Keeps these until `in_use` ends. Call it before looking whether they exist."""
        with self._mutex:
            if not (use := self._current_use()):
                return
            tenant = paying_tenant.get()
            if new := [name for name in names if (tenant, name) not in use.pinned]:
                use.holds.append(self.holds.add(tenant, new))
                use.pinned.update((tenant, name) for name in new)

    def name_at(self, path: str) -> str | None:
        """Returns the name of the layer or tree at a path within the folder, if it is one."""
        place, _, name = path.partition("/")
        if place in (self.blobs.name, self.captures.name):
            return name
        return path if path.startswith(TREE) else None

    def path_of(self, name: str) -> Path:
        if name.startswith(TREE):
            return self.folder / name
        return (self.captures if name.startswith(CAPTURE) else self.blobs) / name

    def needs(self, name: str) -> tuple[str, ...]:
        """Returns the layers that a tree is a copy of."""
        if name.startswith(TREE):
            with suppress(FileNotFoundError, NotADirectoryError):
                return tuple((self.folder / name / "blobs").read_text(errors="replace").split())
        return ()

    def bytes_of(self, name: str) -> int:
        """Returns the space that a blob or a folder takes. It blocks, to measure a folder once."""
        if not (folder := self.path_of(name)).is_dir():
            return self.size_of([name])
        with suppress(FileNotFoundError, ValueError):
            return int((folder / "size").read_text())
        size = tree_size(folder, lambda: guest_file("launcher"))
        with suppress(OSError):
            (folder / "size").write_text(str(size))
        return size

    def has(self, digest: str) -> bool:
        self.pin(digest)
        return (self.blobs / digest).exists()

    def size_of(self, digests: Iterable[str]) -> int:
        size = 0
        for digest in set(digests):
            with suppress(FileNotFoundError):
                size += (self.blobs / digest).stat().st_size
        return size

    def checked(self, digest: str) -> Path:
        """Returns a blob's path, after checking its digest. Blocks while it reads the blob."""
        path = self.blobs / digest
        if not self.has(digest):
            raise ImageError(f"The layer {digest[:12]} is missing.", "Import or build it again.")
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != digest:
                self.unlink(path)  # so that a good copy can take its place
                raise ImageError(
                    f"The layer {digest[:12]} is damaged.", "Import or build it again."
                )
        return path

    @contextmanager
    def temporary_file(self) -> Iterator[Path]:
        """Makes an empty file, which is removed afterwards unless it was renamed."""
        with self._using():
            fd, name = tempfile.mkstemp(dir=self.scratch)
            os.close(fd)
            try:
                yield Path(name)
            finally:
                Path(name).unlink(missing_ok=True)

    def publish(self, draft: Path, place: Path) -> None:
        """Renames a layer, a tree or a record into place, and lets every collector know."""
        if name := self.name_at(place.relative_to(self.folder).as_posix()):
            self.pin(name)
        with self.changes.noting(place):
            draft.replace(place)

    def unlink(self, path: Path) -> bool:
        """Removes a record or a blob, also on a full disk. Returns whether there was one."""
        with suppress(FileNotFoundError), self.changes.noting(path):
            path.unlink()
            return True
        return False

    def install(self, temporary: Path, target: Path) -> None:
        """Publishes a file, and blocks until that would survive a power cut."""
        sync(temporary)
        self.publish(temporary, target)
        sync(target.parent)

    def add(self, chunks: Iterable[bytes], expected: str | None = None, size: int = 0) -> str:
        """Stores a blob, and returns its digest. A known `size` may pass the limit. Blocks."""
        digest = hashlib.sha256()
        with self.temporary_file() as temporary:
            with temporary.open("wb") as file:
                for chunk in chunks:
                    if file.tell() + len(chunk) > max(self.max_size, size):
                        raise ImageError(
                            f"A layer is larger than {format_size(self.max_size)}.", TOO_LARGE
                        )
                    digest.update(chunk)
                    file.write(chunk)
            if expected not in (None, digest.hexdigest()):
                raise ImageError(f"The layer {expected:.12} is damaged: its hash does not match.")
            self.install(temporary, self.blobs / digest.hexdigest())
        return digest.hexdigest()

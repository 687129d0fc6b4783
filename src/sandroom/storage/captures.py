"""Captured layers: the folders in which snapshots and forks keep what a room has changed.

Such a folder has a random name and no archive behind it. It is the only copy, so damage to it is
an error, and not a reason to make it again.
"""

import errno
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from sandroom.api.errors import ImageError
from sandroom.api.images import CAPTURE
from sandroom.linux import locks
from sandroom.linux.libc import sync_file_system
from sandroom.linux.staging import sync
from sandroom.storage import cache, manifests
from sandroom.storage.blob_store import BlobStore

FORMAT = 1
_INFO = "layer.json"
_SYNCED = "synced"  # an empty file, which is there once the layer would survive a power cut
_MOST_FSYNCS = 512  # each one flushes the disk, so for more entries one syncfs is far quicker


class Owners(msgspec.Struct, frozen=True):
    """Which ids of the host a room's files have."""

    user: tuple[int, int]
    has_range: bool


class CaptureInfo(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    tenant: str
    size: int  # the bytes that it takes on disk
    entries: int
    owners: Owners


def _files_and_folders(folder: str) -> Iterator[str]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from _files_and_folders(entry.path)
            elif entry.is_file(follow_symlinks=False):
                yield entry.path
    yield folder


def sync_tree(folder: Path, entries: int) -> None:
    """Blocks until a folder of that many entries, which nothing changes, is on the disk."""
    try:
        if entries <= _MOST_FSYNCS:
            for path in _files_and_folders(str(folder)):
                sync(Path(path))
            return
    except OSError as error:  # only the rooms' root may be able to open an entry
        if error.errno not in (errno.EACCES, errno.ENAMETOOLONG):
            raise
    with locks.opened(folder) as fd:
        sync_file_system(fd)


class Captures:
    """The captured layers of a home. Use it inside `blob_store.in_use()`."""

    def __init__(self, blob_store: BlobStore) -> None:
        self.folder = blob_store.captures
        self._blob_store = blob_store

    def add(self, draft: Path, info: CaptureInfo, folders: int) -> str:
        """Takes in a draft whose `root` has that many folders, and returns its name. Blocks."""
        name = CAPTURE + os.urandom(12).hex()
        (draft / _INFO).write_bytes(msgspec.json.encode(info))
        manifests.write(draft / "root", folders=folders)
        self.folder.mkdir(exist_ok=True)
        self._blob_store.publish(draft, self.folder / name)
        return name

    def info(self, name: str) -> CaptureInfo:
        try:
            info = msgspec.json.decode((self.folder / name / _INFO).read_bytes(), type=CaptureInfo)
        except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError, UnicodeError):
            raise self._unusable(name) from None
        if info.format > FORMAT:
            raise ImageError(f"The layer {name} has format {info.format}.", "Upgrade Sandroom.")
        return info

    def _unusable(self, name: str) -> ImageError:
        state = "damaged" if (self.folder / name).exists() else "missing"
        return ImageError(
            f"The layer {name} is {state}.",
            f"It had no other copy. Restore {self.folder / name} from a backup, or start again.",
        )

    def size_of(self, names: Iterable[str]) -> int:
        size = 0
        for name in set(names):
            with suppress(ImageError):
                size += self.info(name).size
        return size

    async def checked(self, name: str, owners: Owners) -> Path:
        """Returns a layer's root, after checking that it is whole and that rooms can use it."""
        self._blob_store.pin(name)
        made_for, root = self.info(name).owners, self.folder / name / "root"
        if made_for.user != owners.user or made_for.has_range > owners.has_range:
            raise ImageError(
                f"The files of the layer {name} have ids that this account no longer has.",
                "Export the snapshot with the account and ids that saved it, and import it here.",
            )
        if not await manifests.matches(root):
            raise self._unusable(name)
        return root

    def make_durable(self, names: Iterable[str]) -> None:
        """Blocks until these layers would survive a power cut. A fork's need not, at first."""
        new = [name for name in set(names) if not (self.folder / name / _SYNCED).exists()]
        for name in new:
            sync_tree(self.folder / name, self.info(name).entries)
        if new:
            sync(self.folder)
        for name in new:
            (self.folder / name / _SYNCED).touch()

    def _note_of(self, names: Sequence[str]) -> Path:
        return self.folder / names[-1] / f"packed-{cache.digest(names)}"

    def packed_as(self, names: Sequence[str]) -> str | None:
        """Returns the blob that these layers were packed into together, if it is still here."""
        with suppress(FileNotFoundError):
            digest = self._note_of(names).read_text(errors="replace")
            if len(digest) == 64 and digest.isalnum() and self._blob_store.has(digest):
                return digest
        return None

    def note_packed(self, names: Sequence[str], digest: str) -> None:
        self._note_of(names).write_text(digest)

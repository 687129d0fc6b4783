"""What a path held before and after a room changed it, with the contents kept in one file."""

import hashlib
import os
from collections.abc import Iterator
from typing import BinaryIO, Literal

from msgspec import Struct

CHUNK = 1 << 20
EntryType = Literal["file", "directory", "symlink", "other"]


class Entry(Struct, frozen=True, omit_defaults=True):
    """What is at one path.

    A symlink's contents are its target, and "other" is a FIFO, a socket or a device.
    """

    type: EntryType
    mode: int = 0
    size: int = 0
    id: str = ""  # git's name for the contents
    offset: int | None = None  # in the ContentFile, if it holds them

    @property
    def git_mode(self) -> str:
        if self.type == "symlink":
            return "120000"
        return "100755" if self.mode & 0o100 else "100644"


class Metadata(Struct, frozen=True, array_like=True):
    """What a copy of an entry needs as well, though no report shows it."""

    mode: int  # the whole of st_mode
    seconds: int  # of its mtime
    uid: int
    gid: int
    nanoseconds: int
    target: bytes  # a symlink's, or the earlier name of a hard link


class Written(Struct, frozen=True, array_like=True):
    """One entry of a mount's upper folder."""

    name: bytes  # "." or "./path"
    entry: Entry
    metadata: Metadata


class Change(Struct, frozen=True, omit_defaults=True):
    """One path, before and after.

    `raced` says that the host changed the path too, so `before` is not what the room saw.
    """

    path: str
    before: Entry | None = None
    after: Entry | None = None
    raced: bool = False

    @property
    def type(self) -> Literal["added", "modified", "deleted"]:
        if not self.after:
            return "deleted"
        return "modified" if self.before else "added"

    @property
    def is_folder(self) -> bool:
        return all(entry.type == "directory" for entry in (self.before, self.after) if entry)


def same(first: Entry | None, second: Entry | None) -> bool:
    """Whether two entries have equal type and contents. Modes are compared only for files."""
    if not (first and second):
        return first is second
    is_same_mode = first.type != "file" or first.mode == second.mode
    return (first.type, first.id) == (second.type, second.id) and is_same_mode


def parents(path: str) -> Iterator[str]:
    """The folders above a relative path, nearest first, without the root."""
    while path := path.rpartition("/")[0]:
        yield path


def in_tree_order(changes: list[Change]) -> list[Change]:
    return sorted(changes, key=lambda change: change.path.split("/"))


def blob_digest(size: int) -> "hashlib._Hash":
    return hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False)


class ContentFile:
    """The contents of many entries, one after the other, so that none has to fit in memory."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.end = os.fstat(file.fileno()).st_size

    def append(self, data: bytes) -> None:
        """A run of zeros becomes a hole, so a sparse file stays small."""
        fd, start = self.file.fileno(), self.end
        if len(data) >= 4096 and data.count(0) == len(data):
            os.ftruncate(fd, start + len(data))
        else:
            written = 0
            while written < len(data):
                written += os.pwrite(fd, data[written:], start + written)
        self.end += len(data)

    def add(self, kind: EntryType, data: bytes, mode: int = 0) -> Entry:
        digest, offset = blob_digest(len(data)), self.end
        digest.update(data)
        self.append(data)
        return Entry(kind, mode, len(data), digest.hexdigest(), offset)

    def clear(self) -> None:
        os.ftruncate(self.file.fileno(), 0)
        self.end = 0

    def chunks(self, entry: Entry) -> Iterator[bytes]:
        """Yields an entry's contents, and raises at the end if their hash does not match."""
        assert entry.offset is not None
        digest = blob_digest(entry.size)
        for start in range(0, entry.size, CHUNK):
            length = min(CHUNK, entry.size - start)
            digest.update(data := os.pread(self.file.fileno(), length, entry.offset + start))
            yield data
        if digest.hexdigest() != entry.id:
            raise OSError(f"The saved contents in {self.file.name} are damaged")

    def read(self, entry: Entry) -> bytes:
        return b"".join(self.chunks(entry))

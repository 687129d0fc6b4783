"""Groups the small files of a folder, so that a transfer makes one call for many of them."""

import os
import posixpath
import stat
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from sandroom.api.operations.transfers import BatchEntry
from sandroom.api.results import FileInfo
from sandroom.linux.tree import is_junction

# js/src/client/local_files.js has the same three.
SMALL_FILE = 256 << 10
BATCH_ENTRIES = 256
BATCH_BYTES = 2 << 20
_NO_SURPRISE = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)


class Batch(NamedTuple):
    entries: list[BatchEntry]
    data: bytes


class LargeFile(NamedTuple):
    """A file that is streamed by itself."""

    source: str
    target: str
    mode: int


def mode_in_room(host_mode: int) -> int:
    return 0o755 if host_mode & stat.S_IXUSR else 0o644


def open_listed(path: str, flags: int) -> int:
    """An opener for what was listed as a regular file, and may since be a symlink or a FIFO."""
    return os.open(path, flags | _NO_SURPRISE)


def _is_folder(info: os.stat_result) -> bool:
    return stat.S_ISDIR(info.st_mode) and not is_junction(info)


def _walk(source: str, target: str) -> Iterator[tuple[os.DirEntry[str], str]]:
    """Yields each entry below a folder with its path in the room, a folder before its contents."""

    def children(folder: str, path: str) -> list[tuple[os.DirEntry[str], str]]:
        with os.scandir(folder) as found:
            entries = sorted(found, key=lambda entry: entry.name, reverse=True)
        prefix = posixpath.join(path, "")
        return [(entry, prefix + entry.name) for entry in entries]

    pending = children(source, target)
    while pending:
        entry, path = pending.pop()
        yield entry, path
        if _is_folder(entry.stat(follow_symlinks=False)):
            pending += children(entry.path, path)


def _read_small(source: str, target: str, info: os.stat_result) -> Batch | LargeFile:
    mode = mode_in_room(info.st_mode)
    if info.st_size <= SMALL_FILE:
        with open(source, "rb", buffering=0, opener=open_listed) as file:
            data = file.read(info.st_size + 1)
        if data is not None and len(data) == info.st_size:  # or else it changed, or is generated
            return Batch([BatchEntry(path=target, size=len(data), mode=mode)], data)
    return LargeFile(source, target, mode)


def _one_at_a_time(source: str, target: str, left_out: list[str]) -> Iterator[Batch | LargeFile]:
    yield Batch([BatchEntry(path=target, type="directory")], b"")
    for entry, path in _walk(source, target):
        info = entry.stat(follow_symlinks=False)
        if stat.S_ISREG(info.st_mode):
            yield _read_small(entry.path, path, info)
        elif _is_folder(info):
            yield Batch([BatchEntry(path=path, type="directory")], b"")
        elif stat.S_ISLNK(info.st_mode):
            yield Batch([BatchEntry(path=path, type="symlink", target=os.readlink(entry))], b"")
        else:
            left_out.append(entry.path)


def to_upload(source: str, target: str, left_out: list[str]) -> Iterator[Batch | LargeFile]:
    """Reads a host folder, in order. It blocks. What cannot be sent is added to `left_out`.

    A symlink stays a symlink, so its target is not sent.
    """
    entries: list[BatchEntry] = []
    data = bytearray()
    for item in _one_at_a_time(source, target, left_out):
        if isinstance(item, Batch):
            entries += item.entries
            data += item.data
        is_full = len(entries) >= BATCH_ENTRIES or len(data) >= BATCH_BYTES
        if entries and (is_full or isinstance(item, LargeFile)):
            yield Batch(entries, bytes(data))
            entries, data = [], bytearray()
        if isinstance(item, LargeFile):
            yield item
    if entries:
        yield Batch(entries, bytes(data))


def is_small(entry: FileInfo) -> bool:
    return entry.type == "file" and entry.size <= SMALL_FILE


def to_download(entries: Iterable[FileInfo]) -> Iterator[list[FileInfo]]:
    """Splits a listing into runs whose small files can be read in one call."""
    run: list[FileInfo] = []
    size = 0
    for entry in entries:
        run.append(entry)
        size += entry.size if is_small(entry) else 0
        if len(run) >= BATCH_ENTRIES or size >= BATCH_BYTES:
            yield run
            run, size = [], 0
    if run:
        yield run

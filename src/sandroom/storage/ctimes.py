"""A quicker proof than its manifest that a cached folder is intact, for one that every start uses.

The kernel sets an entry's ctime at each change, and no program can set it back. A folder's ctime
covers its names, and so its symlinks, which cannot change in place. So if the folders and files
have the ctimes that they had at a full check, nothing needs to be listed. Copying a home changes
them all, which only leads to one more full check.
"""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from sandroom.storage import cache, manifests

# Two changes within one tick of a file system's clock leave the same ctime.
_SETTLED_NS = 2 * 10**9
_seen: set[Path] = set()


class _Record(msgspec.Struct):
    folder: str  # its name, which differs from the usual one once that was damaged
    paths: list[str]
    ctimes: list[int]


def path_of(place: Path) -> Path:
    return place.with_name(f"{place.name}.ctimes-v1")


def _ctimes(folder: Path, paths: list[str]) -> list[int]:
    fd = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        return [os.lstat(path, dir_fd=fd).st_ctime_ns for path in paths]
    finally:
        os.close(fd)


def _write(path: Path, folder: Path, before_ns: int) -> None:
    """Records the ctimes, if all are from before the folder was checked."""
    if folder.stat().st_ctime_ns >= before_ns or not os.access(path.parent, os.W_OK):
        return
    paths = ["."]
    for name in paths:  # which grows meanwhile
        with suppress(NotADirectoryError), os.scandir(folder / name) as entries:
            paths += [f"{name}/{entry.name}" for entry in entries if not entry.is_symlink()]
    ctimes = _ctimes(folder, paths)
    if max(ctimes) < before_ns:  # a file that is half written does not decode, so it needs no lock
        path.write_bytes(msgspec.json.encode(_Record(folder.name, paths, ctimes)))


async def build_once(place: Path, build: Callable[[Path], Awaitable[None]]) -> Path:
    """Like `cache.build_once`. A process's first check is skipped if no ctime has changed."""
    if place in _seen:  # a process that goes on using it is better off with inotify
        return await cache.build_once(place, build)
    _seen.add(place)
    path = path_of(place)
    with suppress(OSError, ValueError):
        record = msgspec.json.decode(path.read_bytes(), type=_Record)
        if _ctimes(folder := place.with_name(record.folder), record.paths) == record.ctimes:
            manifests.count_as_checked(folder)
            return folder
    started_ns = time.time_ns()
    folder = await cache.build_once(place, build)
    with suppress(OSError):  # such as a full disk: the next process does the full check again
        await asyncio.to_thread(_write, path, folder, started_ns - _SETTLED_NS)
    return folder

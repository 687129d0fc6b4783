"""Notices that a cached folder or a captured layer is no longer as it was built.

A manifest beside the folder sums up the name, mode, size and time of every entry. Checking it reads
no file, but its cost still grows with the folder. So a process that checks a folder twice has the
kernel watch it from then on.
"""

import asyncio
import errno
import hashlib
import itertools
import os
import stat
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from sandroom.api.diagnostics import logger
from sandroom.linux.inotify import Watch, Watcher
from sandroom.linux.programs import guest_file
from sandroom.linux.removal import run_as_owner

_FEW_ENTRIES = 64  # checking them is as quick as asking a thread to
_MAX_WATCHED = 4096
_MAX_ARGUMENT_BYTES = 1 << 15


class _Manifest(msgspec.Struct, frozen=True):
    format: int
    digest: str  # with times in whole seconds, which is all that a container image keeps
    newest_ns: int
    entries: int
    folders: int
    has_closed_folders: bool  # unreadable ones cannot be watched: only a full check covers them


_watcher = Watcher()
# By device and inode, least recently used first.
_checked: OrderedDict[tuple[int, int, _Manifest], Watch] = OrderedDict()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_watcher.reset_after_fork)


def path_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.manifest")


def _read(folder: Path) -> _Manifest:
    return msgspec.json.decode(path_of(folder).read_bytes(), type=_Manifest)


def _list(folder: str, before_listing: Callable[[str], None]) -> list[tuple[str, os.stat_result]]:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        before_listing(folder)
        return [(name, os.lstat(name, dir_fd=fd)) for name in sorted(os.listdir(fd))]
    finally:
        os.close(fd)


def _list_unreadable(root: Path, folders: list[str]) -> bytes:
    """Lists folders that only the rooms' root can open, such as an image's /root."""
    starts = [f".{folder.removeprefix(str(root))}" for folder in folders]
    if sum(map(len, starts)) > _MAX_ARGUMENT_BYTES:
        starts = ["."]
    arguments = [*starts, "!", "-type", "d", "-printf", r"%p %M %s %T@\0"]
    done = run_as_owner("find", arguments, lambda: guest_file("launcher"), root)
    if done.returncode not in (0, 1):  # part of a listing would make a good folder look damaged
        raise OSError(errno.EIO, f"`find` ended with status {done.returncode}", str(root))
    return b"\0".join(sorted(done.stdout.split(b"\0")))


def _scan(root: Path, before_listing: Callable[[str], None] = lambda _: None) -> _Manifest:
    """Computes the manifest of a folder as it is now."""
    digest = hashlib.sha256()
    newest = entries = folders = 0
    pending = [str(root)]
    unreadable = []
    while pending:
        folder, lines = pending.pop(), []
        try:
            listing = _list(folder, before_listing)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.ENAMETOOLONG):
                raise
            unreadable.append(folder)
            continue
        for name, info in listing:
            if stat.S_ISDIR(info.st_mode):  # whose size and time differ between file systems
                lines.append(f"{name}/{info.st_mode}")
                pending.append(f"{folder}/{name}")
            else:
                lines.append(f"{name}/{info.st_mode} {info.st_size} {info.st_mtime_ns // 10**9}")
                newest = max(newest, info.st_mtime_ns)
        digest.update(os.fsencode("\0".join(lines) + "\0\0"))
        entries += len(listing)
        folders += 1
    if unreadable:
        digest.update(_list_unreadable(root, unreadable))
    return _Manifest(1, digest.hexdigest(), newest, entries, folders, bool(unreadable))


def _remember(key: tuple[int, int, _Manifest], watch: Watch) -> None:
    _checked[key] = watch
    with suppress(KeyError):  # another thread was quicker
        _checked.move_to_end(key)
        if len(_checked) > _MAX_WATCHED:
            _checked.popitem(last=False)


def write(folder: Path, final_path: Path | None = None, *, folders: int = 0) -> int:
    """Writes a folder's manifest, and returns its number of entries. Blocks.

    Call it before the folder is moved to `final_path`.
    Given how many `folders` it has, it is watched from now on, which saves its first two checks.
    """
    watch = _watcher.new_watch(folders) if folders else Watch(has_changed=True)
    manifest = _scan(folder, lambda path: _watcher.add(watch, path))
    if folders:
        info = folder.stat()
        _remember((info.st_dev, info.st_ino, manifest), watch)
    path = path_of(final_path or folder)
    temporary = path.with_name(f"{path.name}-{os.urandom(4).hex()}")
    try:
        temporary.write_bytes(msgspec.json.encode(manifest))
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    return manifest.entries


def _is_as_written(folder: Path, manifest: _Manifest, watch: Watch) -> bool:
    found = _scan(folder, lambda path: _watcher.add(watch, path))
    return found.digest == manifest.digest and found.newest_ns <= manifest.newest_ns


async def _check(folder: Path, manifest: _Manifest) -> bool:
    info = folder.stat()
    watch = _checked.get(key := (info.st_dev, info.st_ino, manifest))
    if not watch or _watcher.has_changed(watch):
        watch = _watcher.new_watch(manifest.folders) if watch else Watch(has_changed=True)
        if manifest.entries <= _FEW_ENTRIES and not manifest.has_closed_folders:
            is_match = _is_as_written(folder, manifest, watch)
        else:
            is_match = await asyncio.to_thread(_is_as_written, folder, manifest, watch)
        if not is_match:
            return False
    _remember(key, watch)
    return True


def count_as_checked(folder: Path) -> None:
    """Makes the next check this process's second, from which on the kernel watches the folder."""
    manifest, info = _read(folder), folder.stat()
    _remember((info.st_dev, info.st_ino, manifest), Watch(has_changed=True))


async def matches(folder: Path) -> bool:
    """Checks a folder against its manifest."""
    try:
        return await _check(folder, _read(folder))
    except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError, UnicodeError):
        return False


async def is_intact(folder: Path) -> bool:
    """Like `matches`, for a cache. A failure empties the manifest, so it is permanent."""
    if await matches(folder):
        return True
    if not path_of(folder).exists() or path_of(folder).stat().st_size:
        logger.warning("%s is damaged, so it is made again.", folder)
        path_of(folder).write_bytes(b"")
    return False


def candidate_paths(path: Path) -> Iterator[Path]:
    """Yields `path`, and then the names for its replacements.

    A damaged folder is rebuilt under a new name, since open and pooled rooms may be using it.
    """
    yield path
    for number in itertools.count(2):
        yield path.with_name(f"{path.name}-r{number}")

"""Lists a project's files, apart from the ignored ones, and copies the changed ones to the store.

As in git's index, a file whose status is as it was in the last snapshot is not read again.
No symlink is followed, even while another room is changing the project.
"""

import errno
import itertools
import os
import stat
import time
from collections.abc import Callable, Container
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from sandroom.cli.undo.entries import OUTSIDE, Entry, Files, Places
from sandroom.cli.undo.ignore_rules import NO_RULES, FolderRules, Ignores, RuleReader
from sandroom.cli.undo.store import CHUNK, PackedFiles, Store
from sandroom.guards.git_hooks import OWN_COMMON_FOLDER
from sandroom.linux.libc import birth_time

_SECOND = 10**9
_TICK = _SECOND // 20  # two writes within a tick of the kernel's clock leave one ctime
_CLOCK_REALTIME_COARSE = 5
_NO_LIMIT = 1 << 63
_UNREADABLE = (errno.EACCES, errno.EPERM, errno.ENAMETOOLONG, errno.EIO, errno.ENOTCONN)
_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ESTALE)


class _Stored(Struct):
    files: PackedFiles
    ignored: dict[bytes, tuple[int, int]]
    rules: dict[bytes, FolderRules]


@dataclass
class Snapshot:
    files: Files = field(default_factory=dict)
    # The outermost paths that are ignored or cannot be listed, each with its inode and mtime.
    ignored: dict[str, tuple[int, int]] = field(default_factory=dict)
    rules: dict[str, FolderRules] = field(default_factory=dict)  # by the folder's prefix
    # At a wrap's end, the files that an ignored one was moved over. This is not stored.
    moved_over: list[str] = field(default_factory=list)

    @classmethod
    def latest(cls, store: Store) -> "Snapshot":
        if not (stored := store.load("snapshot", _Stored)):
            return cls()
        ignored = {os.fsdecode(path): mark for path, mark in stored.ignored.items()}
        rules = {os.fsdecode(prefix): rules for prefix, rules in stored.rules.items()}
        return cls(stored.files.unpack(), ignored, rules)

    def save(self, store: Store) -> None:
        ignored = {os.fsencode(path): mark for path, mark in self.ignored.items()}
        rules = {os.fsencode(prefix): rules for prefix, rules in self.rules.items()}
        store.save("snapshot", _Stored(PackedFiles.of(self.files), ignored, rules))


class Budget(NamedTuple):
    """How much may be copied. The largest files are the ones to go without a copy."""

    total: int
    new: int  # of it, in files that have changed
    announce: Callable[[int, int], None] = lambda count, size: None


class _Folder(NamedTuple):
    prefix: str
    info: os.stat_result
    above: Ignores | None = None
    in_git: bool = False
    is_ignored: bool = False
    has_new_rules: bool = False  # so that what the last snapshot had may be ignored now


def file_clock() -> int:
    """A time that no file made from now on is older than. It lags behind the precise clock."""
    return time.clock_gettime_ns(_CLOCK_REALTIME_COARSE)


def _time(nanoseconds: int) -> int:
    """A room can set an mtime that does not fit in 64 bits."""
    return max(-(1 << 63), min(nanoseconds, (1 << 63) - 1))


def _mark(info: os.stat_result) -> tuple[int, int]:
    return info.st_ino, _time(info.st_mtime_ns)


def _is_guards_file(folder: int) -> bool:
    """Whether `commondir` is the one that a guard keeps in a git folder while a room runs."""
    try:
        info = os.lstat("commondir", dir_fd=folder)
    except FileNotFoundError:
        return True
    return stat.S_ISREG(info.st_mode) and info.st_size == len(OWN_COMMON_FOLDER)


def _too_large(sizes: list[int], room: int) -> int:
    """The size from which files do not fit, when the smaller ones go first."""
    for size in sorted(sizes) if sum(sizes) > room else ():
        if (room := room - size) < 0:
            return size
    return _NO_LIMIT


class _Walk:
    def __init__(
        self, places: Places, store: Store, last: Snapshot, keep: Container[str], since: int
    ) -> None:
        self._places, self._store, self._last = places, store, last
        self._keep, self._since, self._is_end = keep, since, bool(since)
        self._reader = RuleReader(places)
        self._once_ignored = set(last.ignored.values() if since else ())
        self._started = time.time_ns()
        self._unread: list[tuple[_Folder, str, os.stat_result]] = []
        self.found = Snapshot()

    def _open(self, folder: _Folder) -> int:
        """Opens the very folder that was listed, whatever its path has come to lead to."""
        top, path = self._places.split(folder.prefix)
        fd = os.open(f"{top}/{path}".rstrip("/"), os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        if not os.path.samestat(os.fstat(fd), folder.info):
            os.close(fd)
            raise OSError(errno.ESTALE, "It was replaced", str(top / path))
        return fd

    def _rules(self, folder: _Folder, names: list[str]) -> FolderRules:
        prefix = folder.prefix
        if folder.in_git:
            return NO_RULES
        if not self._is_end:
            return self._reader.rules_of(prefix, names, folder.is_ignored)
        if not prefix or prefix[:-1] in self._last.files:
            return self._last.rules.get(prefix, NO_RULES)
        return self._reader.rules_of_new(prefix, names, folder.is_ignored)

    def _is_left_out(
        self, path: str, info: os.stat_result, ignores: Ignores, covered: bool
    ) -> bool:
        if path in self._keep:
            return False
        if self._is_end:  # what was ignored has no copy, so it stays out even if it was moved
            return covered or path in self._last.ignored or _mark(info) in self._once_ignored
        return covered and path not in ignores.tracked

    @cached_property
    def _known_inodes(self) -> set[int]:
        return {entry.inode for entry in self._last.files.values()}

    def _is_moved_in(self, folder: int, name: str, info: os.stat_result) -> bool:
        """Whether it is older than the wrap, and yet has no copy: it was ignored, or elsewhere."""
        is_linked = info.st_nlink > 1 and not stat.S_ISDIR(info.st_mode)
        if not self._is_end or is_linked or (born := birth_time(folder, name)) is None:
            return False
        born += 0 if born % _SECOND else 2 * _SECOND  # some file systems keep only seconds
        return born < self._since and info.st_ino not in self._known_inodes

    def _list(self, folder: _Folder, fd: int) -> list[_Folder]:
        """Adds one folder's entries, and gives the folders among them. It is the hot loop.

        Under the same rules, what the last snapshot had need not be matched against them again.
        """
        prefix, names, last = folder.prefix, os.listdir(fd), self._last
        if "commondir" in names and _is_guards_file(fd):
            names.remove("commondir")
        rules, ignores = self._rules(folder, names), folder.above
        if rules != NO_RULES:
            self.found.rules[prefix] = rules
        if not ignores or rules != NO_RULES:
            ignores = Ignores(self._reader, prefix, rules, ignores)
        has_new_rules = folder.has_new_rules or rules != last.rules.get(prefix, NO_RULES)
        files, known, lstat, inner = self.found.files, last.files.get, os.lstat, []
        for name in names:
            try:
                info = lstat(name, dir_fd=fd)
            except OSError as error:
                if error.errno != errno.ENOENT:  # such as a mount whose server has gone
                    self.found.ignored[prefix + name] = 0, 0
                continue
            old = known(path := prefix + name)
            is_unchanged = (
                old is not None
                and old.ctime == info.st_ctime_ns != 0
                and old.inode == info.st_ino
                and old.mtime == info.st_mtime_ns
                and old.size == info.st_size
                and old.content is not None
            )
            if old is not None and is_unchanged and not has_new_rules:
                files[path] = old
                continue
            is_folder, in_git = stat.S_ISDIR(info.st_mode), folder.in_git or name == ".git"
            if (old is None or old.inode != info.st_ino) and self._is_moved_in(fd, name, info):
                if old is None:
                    self.found.ignored[path] = _mark(info)
                    continue
                if not (is_folder and stat.S_ISDIR(old.mode)):
                    self.found.moved_over.append(path)
            if in_git:
                covered = False
            elif old is None or has_new_rules or old.mode != info.st_mode:
                covered = ignores.covers(path, is_folder)
                if self._is_left_out(path, info, ignores, covered):
                    self.found.ignored[path] = _mark(info)
                    continue
            else:
                covered = last.rules.get(f"{path}/", NO_RULES).is_ignored
            if is_folder:
                files[path] = Entry(info.st_mode, info.st_uid, info.st_gid, info.st_ino)
                inner.append(_Folder(f"{path}/", info, ignores, in_git, covered, has_new_rules))
            elif old is not None and is_unchanged:
                files[path] = old
            else:
                self._unread.append((folder, name, info))
        return inner

    def list_all(self) -> None:
        pending = [_Folder("", os.stat(self._places.project))]
        if self._places.git_folder:
            pending.append(_Folder(f"{OUTSIDE}/", os.stat(self._places.git_folder), in_git=True))
        while pending:
            folder = pending.pop()
            try:
                fd = self._open(folder)
                try:
                    pending += self._list(folder, fd)
                finally:
                    os.close(fd)
            except OSError as error:
                if not folder.above or error.errno not in (*_UNREADABLE, *_GONE):
                    raise
                del self.found.files[folder.prefix[:-1]]
                if error.errno in _UNREADABLE:
                    self.found.ignored[folder.prefix[:-1]] = _mark(folder.info)

    def _entry(self, info: os.stat_result, content: bytes | None) -> Entry:
        ctime = info.st_ctime_ns
        tick = _TICK if ctime % _SECOND else 2 * _SECOND  # some file systems keep only seconds
        ctime = ctime if ctime < self._started - tick else 0
        owner, mtime = (info.st_uid, info.st_gid), _time(info.st_mtime_ns)
        return Entry(info.st_mode, *owner, info.st_ino, info.st_size, mtime, ctime, content)

    def _copy(self, folder: int, name: str, info: os.stat_result) -> Entry:
        if stat.S_ISLNK(info.st_mode):
            return self._entry(info, self._store.add(os.readlink(os.fsencode(name), dir_fd=folder)))
        if not stat.S_ISREG(info.st_mode):
            return self._entry(info, b"")
        fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        try:
            left, ids = info.st_size, []
            if not os.path.samestat(os.fstat(fd), info):  # an editor has just saved it
                left = min((info := os.fstat(fd)).st_size, left + CHUNK)
            while stat.S_ISREG(info.st_mode) and left and (chunk := os.read(fd, min(left, CHUNK))):
                ids.append(self._store.put(chunk))
                left -= len(chunk)
            return self._entry(info, None if left else b"".join(ids))
        finally:
            os.close(fd)

    def _uncopied(self, path: str, info: os.stat_result) -> Entry:
        """A file that cannot be read keeps its copy, if only its mode has changed."""
        entry, old = self._entry(info, None), self._last.files.get(path)
        if old and (old.inode, old.size, old.mtime) == (entry.inode, entry.size, entry.mtime):
            return replace(entry, content=old.content, ctime=0)
        return entry

    def copy_changed(self, budget: Budget) -> None:
        files, sizes = self.found.files, [info.st_size for _, _, info in self._unread]
        too_large = _too_large([*sizes, *[entry.size for entry in files.values()]], budget.total)
        if too_large != _NO_LIMIT:
            files |= {p: replace(e, content=None) for p, e in files.items() if e.size >= too_large}
        too_large = min(too_large, _too_large(sizes, budget.new))
        sizes = [size for size in sizes if size < too_large]
        budget.announce(len(sizes), sum(sizes))
        for folder, unread in itertools.groupby(self._unread, lambda item: item[0]):
            with ExitStack() as opened:
                try:
                    opened.callback(os.close, fd := self._open(folder))
                except OSError as error:
                    if error.errno not in (*_UNREADABLE, *_GONE):
                        raise
                    fd = -1
                for _, name, info in unread:
                    if fd >= 0 and info.st_size < too_large:
                        self._copy_to(folder.prefix + name, fd, name, info)
                    else:
                        files[folder.prefix + name] = self._entry(info, None)

    def _copy_to(self, path: str, folder: int, name: str, info: os.stat_result) -> None:
        """A file that has gone meanwhile is left out."""
        try:
            self.found.files[path] = self._copy(folder, name, info)
        except OSError as error:
            if error.errno in _UNREADABLE:
                self.found.files[path] = self._uncopied(path, info)
            elif error.errno not in _GONE:
                error.filename = str(self._places.on_host(path))
                raise


def take_snapshot(
    places: Places,
    store: Store,
    last: Snapshot,
    budget: Budget,
    *,
    keep: Container[str] = (),
    since: int = 0,
) -> Snapshot:
    """Reads the project as it is now. The paths in `keep` are listed even if they are ignored.

    At a wrap's end, `last` is from its start, and `since` is the `file_clock` from before that.
    The rules of `last` then hold, so the command cannot change what counts as ignored.
    """
    walk = _Walk(places, store, last, last.files if since else keep, since)
    walk.list_all()
    walk.copy_changed(budget)
    return walk.found

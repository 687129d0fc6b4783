"""Writes a plan to the project. Each file appears whole or not at all, and no link is followed."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sandroom.api.errors import ConflictError
from sandroom.cli.undo.entries import Entry, is_folder, parent_of
from sandroom.cli.undo.plans import Plan
from sandroom.guards.git_files import Role, role_of
from sandroom.linux.staging import copy_metadata, staged
from sandroom.linux.tree import Tree

_MOST_SYNCED_SINGLY = 500


def _is_as_planned(info: os.stat_result | None, entry: Entry | None) -> bool:
    if not info or not entry:
        return not info and not entry
    if is_folder(entry):
        return stat.S_ISDIR(info.st_mode)
    is_same_time = info.st_mtime_ns == entry.mtime or abs(info.st_mtime_ns) >= 1 << 63
    return is_same_time and (info.st_ino, info.st_size) == (entry.inode, entry.size)


def _give(target: int | str, entry: Entry, folder: int | None = None) -> bool:
    """Gives a file its old owner. Only root can give one away, but others may keep its group."""
    try:
        for ids in ((-1, entry.gid), (entry.uid, -1)):
            os.chown(target, *ids, dir_fd=folder, follow_symlinks=folder is None)
    except OSError:
        return False
    return True


def _order(path: str) -> tuple[int, str]:
    """Objects go before what names them. packed-refs goes after the loose refs that it held."""
    return 0 if role_of(path) == Role.OBJECT else 1 + path.endswith("/packed-refs"), path


class _Writer:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._now = plan, dict(plan.now)
        self._syncs_singly = len(plan.changes) <= _MOST_SYNCED_SINGLY

    @contextmanager
    def _at(self, path: str) -> Iterator[tuple[int, str]]:
        """Yields the path's folder, made writable for the moment, and its name."""
        top, relative = self._plan.places.split(path)
        with Tree(top).parent(relative) as (folder, name):
            assert folder is not None
            info = None
            with suppress(FileNotFoundError):
                info = os.lstat(name, dir_fd=folder)
            if not _is_as_planned(info, self._now.get(path)):
                raise ConflictError(f"{top / relative} changed while it was being put back.")
            mode = stat.S_IMODE(os.fstat(folder).st_mode)
            is_read_only = not os.access(".", os.W_OK, dir_fd=folder)
            if is_read_only:
                os.fchmod(folder, mode | 0o700)
            try:
                yield folder, name
            finally:
                if is_read_only:
                    os.fchmod(folder, mode)

    def _remove(self, path: str) -> None:
        with self._at(path) as (folder, name):
            (os.rmdir if is_folder(self._now.pop(path)) else os.unlink)(name, dir_fd=folder)

    def _write_file(self, path: str, entry: Entry, folder: int, name: str) -> None:
        with staged(name, 0o600, folder) as file:
            for chunk in self._plan.store.chunks(entry):
                if chunk.strip(b"\0"):
                    file.write(chunk)
                else:  # a sparse file stays sparse
                    file.seek(len(chunk), os.SEEK_CUR)
            file.truncate()
            file.flush()
            fd, old = file.fileno(), self._now.get(path)
            if old and stat.S_ISREG(old.mode):  # for its access list and attributes
                old_path = f"/proc/self/fd/{folder}/{name}"
                copy_metadata(fd, os.lstat(name, dir_fd=folder), old_path, 0o600)
            os.fchmod(fd, entry.mode & (0o7777 if _give(fd, entry) else 0o777))
            # Other files are new to a build tool. Git trusts no entry that is as new as its index.
            if role_of(path) == Role.INDEX:
                os.utime(fd, ns=(entry.mtime, entry.mtime))
            if self._syncs_singly:
                os.fsync(fd)

    def _write(self, path: str, entry: Entry) -> None:
        with self._at(path) as (folder, name):
            if stat.S_ISREG(entry.mode):
                self._write_file(path, entry, folder, name)
            elif is_folder(entry):
                os.mkdir(name, entry.mode & 0o777 | 0o700, dir_fd=folder)
                _give(name, entry, folder)
                self._now[path] = entry
            else:
                partial = f".sandroom-partial-{os.urandom(6).hex()}"
                if stat.S_ISLNK(entry.mode):
                    os.symlink(self._plan.store.read(entry), partial, dir_fd=folder)
                else:
                    os.mkfifo(partial, entry.mode & 0o777, dir_fd=folder)
                _give(partial, entry, folder)
                os.rename(partial, name, src_dir_fd=folder, dst_dir_fd=folder)

    @contextmanager
    def _folder(self, path: str) -> Iterator[int]:
        top, relative = self._plan.places.split(path)
        with Tree(top).parent(os.path.join(relative, "-")) as (folder, _):
            assert folder is not None
            yield folder

    def write(self) -> None:
        changes, now = self._plan.changes, self._now
        folders = {path: entry for path, entry in changes.items() if entry and is_folder(entry)}
        # Only what is in the way goes first. A loose ref stays until packed-refs has its value.
        in_the_way: set[str] = set()
        for path in sorted(changes.keys() & now.keys()):
            is_other_kind = changes[path] and is_folder(now[path]) != (path in folders)
            if is_other_kind or parent_of(path) in in_the_way:
                in_the_way.add(path)
        for path in sorted(in_the_way, reverse=True):
            self._remove(path)
        for path in sorted(folders.keys() - now.keys()):
            self._write(path, folders[path])
        for path in sorted(changes.keys() - folders.keys(), key=_order):
            if entry := changes[path]:
                self._write(path, entry)
        for path in sorted(changes.keys() - in_the_way, reverse=True):
            if not changes[path]:
                self._remove(path)
        for path in sorted(folders, reverse=True):
            with self._folder(path) as folder:
                os.fchmod(folder, stat.S_IMODE(folders[path].mode))
        if not self._syncs_singly:
            return os.sync()
        for path in {parent_of(path) for path in changes}:
            with suppress(OSError), self._folder(path) as folder:  # it may have been removed
                os.fsync(folder)
        return None


def check_copies(plan: Plan) -> None:
    """Raises if a copy is damaged, so that this shows before anything is written."""
    for entry in filter(None, plan.changes.values()):
        for _ in plan.store.chunks(entry):
            pass


def restore(plan: Plan) -> None:
    """The changes are on disk when this returns."""
    _Writer(plan).write()

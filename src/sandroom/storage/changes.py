"""Tells the processes that share a home which of its records and layers have changed.

A writer appends the path to a log, so a reader looks again at only those. The log is a shortcut,
and never the truth: when it is long, or cannot be written, it is removed, and every reader then
scans the store. Its lock is held for moments only, and never across an `await`.
"""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sandroom.linux import locks

_MAX_LOG = 4 << 20
# The first release writes no log, but it drafts every record in this folder, which we do not use.
OLD_DRAFTS = "scratch"


def list_folder(folder: Path) -> list[str]:
    """A missing folder is empty. Unlike with `Path.glob`, one that cannot be read is an error."""
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


class ChangeLog:
    """The log of the blob store in `folder`. Each instance has its own position in it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._path = folder / "changes"
        # Holding the log open keeps a later one from getting its inode number.
        self._reading: list[int] = []
        self._old_drafts_time = 0
        weakref.finalize(self, _close_all, self._reading)

    @contextmanager
    def locked(self, *, shared: bool = False) -> Iterator[None]:
        """While the exclusive lock is held, no change is under way."""
        with locks.opened(self._folder) as lock:
            locks.lock(lock, shared=shared)
            yield

    def note(self, path: Path) -> None:
        """Logs a path that is about to change. Call it with the lock held."""
        line = os.fsencode(os.path.relpath(path, self._folder).replace(os.sep, "/")) + b"\n"
        is_logged = False
        with suppress(OSError), self._path.open("ab", buffering=0) as log:
            is_logged = log.write(line) == len(line)
            if is_logged and log.tell() < _MAX_LOG:
                return
        try:
            self._path.unlink(missing_ok=True)  # which works on a full disk too
        except PermissionError:  # Windows keeps it while a reader has it open
            if not is_logged:
                raise

    @contextmanager
    def noting(self, path: Path) -> Iterator[None]:
        """Surrounds the step that makes, replaces or removes `path`."""
        with self.locked(shared=True):
            self.note(path)
            yield

    def read(self) -> set[str] | None:
        """Returns the paths that changed since the last call, or None if any could have.

        They are relative to the folder. Call it with the exclusive lock held.
        """
        with suppress(FileNotFoundError):
            if (changed := (self._folder / OLD_DRAFTS).stat().st_mtime_ns) != self._old_drafts_time:
                self._old_drafts_time = changed
                _close_all(self._reading)
        with suppress(FileNotFoundError):
            if self._reading and os.path.samestat(os.fstat(self._reading[0]), self._path.stat()):
                with open(self._reading[0], "rb", closefd=False) as log:
                    return set(os.fsdecode(log.read()).splitlines())
        _close_all(self._reading)
        with suppress(OSError):  # the disk is full
            self._reading.append(locks.open(self._path, os.O_RDONLY | os.O_CREAT))
            os.lseek(self._reading[0], 0, os.SEEK_END)
        return None


def _close_all(descriptors: list[int]) -> None:
    while descriptors:
        locks.close(descriptors.pop())

"""A folder for each process that uses Sandroom, locked for as long as that process lives.

A run is finished if its process cleaned up after itself, and left only its journals. One whose
folder is unlocked without that is dead, and another process cleans up after it.
"""

import math
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from sandroom.linux import locks
from sandroom.linux.staging import sync
from sandroom.store import journal

MOST_WAITING = 32  # finished runs
_LONGEST_WAIT = 3600  # seconds
_FINISHED = "finished-v1"  # an empty file


class Run:
    """This process's folder. The kernel releases its lock when the process dies."""

    def __init__(self, runs: Path) -> None:
        self.id = os.urandom(6).hex()
        self.folder = runs / self.id
        self._lock: int | None = None

    def start(self) -> None:
        """Makes the folder, unless that has been done."""
        if self._lock is None:
            unlocked = self.folder.with_name(f".{self.id}")  # hidden from sweeps until it is locked
            unlocked.mkdir(mode=0o700, exist_ok=True)
            lock = locks.open(unlocked)
            try:
                locks.lock(lock)
                unlocked.rename(self.folder)
            except OSError:
                locks.close(lock)
                raise
            self._lock = lock

    def finish(self) -> None:
        """Removes all but the journals, and blocks until those would survive a power cut."""
        journals = set(journals_of(self.folder))
        if not journals:
            return shutil.rmtree(self.folder)
        for path in (*journals, self.folder, self.folder.parent):
            sync(path)
        for path in set(self.folder.iterdir()) - journals:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        (self.folder / _FINISHED).touch()

    def release(self) -> None:
        if self._lock is not None:
            locks.close(self._lock)


def journals_of(folder: Path) -> list[Path]:
    """Lists a run's journals, oldest first."""
    with suppress(FileNotFoundError):  # another process has just stored them, and removed the run
        return sorted(folder.glob(journal.PATTERN))
    return []


def is_finished(folder: Path) -> bool:
    return os.path.exists(folder / _FINISHED)


def finished_runs(runs: Path) -> list[Path]:
    """Lists the folders in which only journals are left, for the store to take in."""
    return list(filter(is_finished, runs.glob("[!.]*")))


def are_overdue(finished: Sequence[Path]) -> bool:
    """Whether so many journals wait, or for so long, that the store should take them in unasked.

    Every start lists them, and old events are deleted only while the store is open.
    """
    with suppress(FileNotFoundError):  # another process is taking them in
        oldest = min((folder.stat().st_mtime for folder in finished), default=math.inf)
        return len(finished) >= MOST_WAITING or oldest < time.time() - _LONGEST_WAIT
    return False


def dead_runs(runs: Path) -> Iterator[Path]:
    """Yields the folders of processes that died. Each is locked while the caller cleans it up."""
    for folder in sorted(runs.glob("[!.]*")):
        if is_finished(folder):
            continue
        try:
            lock = locks.open(folder)
        except OSError:
            continue
        try:
            # Its process may have finished, and released the lock, since the check above.
            if locks.try_lock(lock) and folder.is_dir() and not is_finished(folder):
                yield folder
        finally:
            locks.close(lock)

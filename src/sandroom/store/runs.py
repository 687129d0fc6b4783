"""A folder for each process that uses Sandroom, locked for as long as that process lives."""

import os
from collections.abc import Iterator
from pathlib import Path

from sandroom.linux import locks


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

    def release(self) -> None:
        if self._lock is not None:
            locks.close(self._lock)


def dead_runs(runs: Path) -> Iterator[Path]:
    """Yields the folders of dead processes. Each is locked while the caller cleans it up."""
    for folder in sorted(runs.glob("[!.]*")):
        try:
            lock = locks.open(folder)
        except OSError:
            continue
        try:
            if locks.try_lock(lock) and folder.is_dir():
                yield folder
        finally:
            locks.close(lock)

"""What a live process uses: a small file for each hold, in a folder that it keeps locked.

The collector treats a hold as it does a record, until the file is removed or the process dies.
"""

import itertools
import os
import shutil
import threading
import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from sandroom.linux import locks
from sandroom.storage.changes import ChangeLog, list_folder


class HoldRecord(msgspec.Struct, frozen=True):
    format: int
    tenant: str | None  # whom it counts against
    names: tuple[str, ...]
    # Bytes that are not in the blob store, by a name that makes them unique.
    outside: dict[str, int]


class Hold:
    """Keeps layers from being collected, and counts them against a tenant, until it is closed."""

    def __init__(self, changes: ChangeLog, path: Path) -> None:
        self._changes = changes
        self._path = path
        self._process = os.getpid()

    def close(self) -> None:
        if self._process == os.getpid():
            with suppress(FileNotFoundError), self._changes.noting(self._path):
                self._path.unlink()


def _end(folder: Path, lock: int, process: int) -> None:
    if process == os.getpid():
        shutil.rmtree(folder, ignore_errors=True)
    locks.close(lock)


class Holds:
    """Makes this process's holds. Any thread may call it."""

    def __init__(self, folder: Path, changes: ChangeLog) -> None:
        self.folder = folder
        self.owner = os.urandom(8).hex()
        self._changes = changes
        self._numbers = itertools.count()
        self._registering = threading.Lock()
        self._is_registered = False

    def register(self) -> None:
        """Makes the folder whose lock shows that `owner` lives. Removing things needs none."""
        with self._registering:
            if self._is_registered:
                return
            own = self.folder / self.owner
            with self._changes.locked(shared=True):
                own.mkdir(parents=True, exist_ok=True)
                locks.lock(lock := locks.open(own))
            # At exit, rooms are still closing. The next collection removes the folder.
            weakref.finalize(self, _end, own, lock, os.getpid()).atexit = False
            self._is_registered = True

    def add(
        self, tenant: str | None, names: Iterable[str], outside: Mapping[str, int] | None = None
    ) -> Hold:
        self.register()
        path = self.folder / self.owner / str(next(self._numbers))
        data = msgspec.json.encode(HoldRecord(1, tenant, tuple(names), dict(outside or {})))
        hold = Hold(self._changes, path)
        try:
            with self._changes.noting(path):
                path.write_bytes(data)
        except OSError:
            hold.close()
            raise
        return hold

    def owners(self) -> dict[str, bool]:
        """Says of each owner whether it lives. Call it with the log's exclusive lock held."""
        found = {}
        for owner in list_folder(self.folder):
            with suppress(FileNotFoundError), locks.opened(self.folder / owner) as lock:
                found[owner] = not locks.try_lock(lock, shared=True)
        return found

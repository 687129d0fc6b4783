"""Stands in for flock on Windows, which can neither open a folder nor lock one.

Each locked file or folder has an empty SQLite database, on which a transaction is the lock. Like
flock, that is shared or exclusive, belongs to one opening, and ends with its process. The database
is named by the inode, so the lock follows a rename. What is only locked is not kept open, since
Windows could then neither rename nor remove it.
"""

import os
import sqlite3
from contextlib import suppress
from pathlib import Path

from sandroom.api.settings import Settings

_BUSY_SECONDS = 0.5  # so that Ctrl-C is noticed during a long wait


class Lock:
    """An opening of a file or a folder. With no flags but O_RDONLY, `fd` only stands for it."""

    def __init__(self, path: str | os.PathLike[str], flags: int) -> None:
        if flags == os.O_RDONLY:
            self._target, self.fd = os.stat(path), os.open(os.devnull, flags)
        else:
            self.fd = os.open(path, flags, 0o600)
            self._target = os.fstat(self.fd)
        self._path = path
        self._database: sqlite3.Connection | None = None

    def _connect(self, timeout: float) -> sqlite3.Connection:
        name = f"{self._target.st_dev}-{self._target.st_ino}"
        self._file: Path = Settings.from_environment().folder("locks") / name
        return sqlite3.connect(self._file, timeout, isolation_level=None, check_same_thread=False)

    def take(self, *, shared: bool, wait: bool) -> None:
        """Raises BlockingIOError if another has the lock, unless it may `wait`."""
        try:
            self._database = self._database or self._connect(_BUSY_SECONDS if wait else 0)
            while not _begin(self._database, shared):
                if not wait:
                    raise BlockingIOError
        except sqlite3.Error as error:
            raise OSError(f"{self._path} cannot be locked: {error}") from None

    def release(self) -> None:
        if self._database:
            self._database.close()
            if not os.path.lexists(self._path):
                with suppress(OSError):  # Windows refuses while another has it open
                    self._file.unlink()


def _begin(database: sqlite3.Connection, shared: bool) -> bool:
    database.rollback()  # as with flock, a second call replaces the lock
    try:
        database.execute("PRAGMA journal_mode = OFF")
        database.execute("BEGIN" if shared else "BEGIN EXCLUSIVE")
        database.execute("PRAGMA user_version")  # only a read takes the shared lock
    except sqlite3.OperationalError as error:
        database.rollback()
        if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
            raise
        return False
    return True

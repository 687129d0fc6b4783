"""The store on SQLite, in a file of SANDROOM_HOME."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from sandroom.api.errors import StoreError
from sandroom.store.migrations import migrate
from sandroom.store.sql import Transaction


class _Connection(sqlite3.Connection):
    def lock(self, name: str) -> None:
        """Does nothing, because SQLite allows only one writer at a time."""


class Sqlite:
    is_shared = False

    def __init__(self, path: Path) -> None:
        self._path = path
        self._is_current = False

    @contextmanager
    def transaction(self, *, writes: bool = True, durable: bool = False) -> Iterator[Transaction]:
        try:
            with closing(_Connection(self._path, timeout=30, isolation_level=None)) as sql:
                sql.execute(f"PRAGMA synchronous = {'EXTRA' if durable else 'NORMAL'}")
                sql.execute("BEGIN IMMEDIATE" if writes or not self._is_current else "BEGIN")
                (version,) = sql.execute("PRAGMA user_version").fetchone()
                if migrated := migrate(sql, version, self._path):
                    sql.execute(f"PRAGMA user_version = {migrated}")
                yield sql
                sql.execute("COMMIT")
                self._is_current = True
                if migrated:
                    with suppress(sqlite3.OperationalError):  # busy; it works in either mode
                        sql.execute("PRAGMA journal_mode = WAL")
        except sqlite3.Error as error:
            raise self._failure(error) from None

    def _failure(self, error: sqlite3.Error) -> StoreError:
        code = getattr(error, "sqlite_errorcode", 0)
        if code & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            return StoreError(
                f"The store at {self._path} is damaged: {error}.",
                "Restore it from a backup. Or move it away, with its -wal and -shm files, to start "
                "without its tokens, tenants, audit log and usage. Snapshots and images stay.",
            )
        if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE):
            return StoreError(f"The store at {self._path} failed: its disk is full.")
        return StoreError(f"The store at {self._path} failed: {error}.")

    @contextmanager
    def kept_open(self) -> Iterator[None]:
        """Keeps SQLite's -shm file in place, without which nothing can be read on a full disk."""
        with closing(sqlite3.connect(self._path, timeout=30)) as idle:
            try:
                idle.execute("SELECT COUNT(*) FROM tokens").fetchall()
            except sqlite3.Error as error:
                raise self._failure(error) from None
            yield

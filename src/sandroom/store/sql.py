"""The store's tables, and transactions on them. The SQL is kept portable."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

from sandroom.api.errors import StoreError
from sandroom.api.settings import Settings

# Append only: a released step never changes.
MIGRATIONS = (
    """
    CREATE TABLE events (
        time DOUBLE PRECISION NOT NULL, position BIGINT NOT NULL, tenant TEXT NOT NULL,
        room TEXT NOT NULL, type TEXT NOT NULL, detail TEXT NOT NULL);
    CREATE INDEX events_by_room ON events (room, time);
    CREATE INDEX events_by_time ON events (time);
    CREATE TABLE actions (
        id TEXT PRIMARY KEY, time DOUBLE PRECISION NOT NULL, tenant TEXT NOT NULL,
        room TEXT NOT NULL, kind TEXT NOT NULL, target TEXT NOT NULL, outcome TEXT NOT NULL,
        reconciled INTEGER NOT NULL DEFAULT 0, note TEXT NOT NULL DEFAULT '', run TEXT NOT NULL);
    CREATE INDEX actions_by_outcome ON actions (outcome);
    CREATE INDEX actions_by_time ON actions (time);
    CREATE TABLE open_rooms (room TEXT PRIMARY KEY, tenant TEXT NOT NULL, run TEXT NOT NULL);
    CREATE TABLE journal_offsets (journal TEXT PRIMARY KEY, position BIGINT NOT NULL)
    """,
    """
    CREATE TABLE tenants (name TEXT PRIMARY KEY, terms TEXT NOT NULL);
    CREATE TABLE tokens (
        id TEXT PRIMARY KEY, hash TEXT NOT NULL UNIQUE, tenant TEXT NOT NULL, scopes TEXT NOT NULL,
        created DOUBLE PRECISION NOT NULL, expires DOUBLE PRECISION,
        revoked INTEGER NOT NULL DEFAULT 0, note TEXT NOT NULL);
    CREATE TABLE usage (
        tenant TEXT NOT NULL, minute BIGINT NOT NULL, wall TEXT NOT NULL, rooms BIGINT NOT NULL,
        awake_seconds DOUBLE PRECISION NOT NULL, cpu_seconds DOUBLE PRECISION NOT NULL,
        memory_seconds DOUBLE PRECISION NOT NULL, network_sent BIGINT NOT NULL,
        network_received BIGINT NOT NULL, PRIMARY KEY (tenant, minute, wall))
    """,
    """
    CREATE TABLE shelves (
        id TEXT PRIMARY KEY, shelf TEXT NOT NULL, tenant TEXT NOT NULL, name TEXT NOT NULL,
        record TEXT NOT NULL, expires DOUBLE PRECISION);
    CREATE INDEX shelves_by_tenant ON shelves (tenant, shelf);
    CREATE TABLE holds (
        holder TEXT NOT NULL, digest TEXT NOT NULL, expires DOUBLE PRECISION,
        PRIMARY KEY (holder, digest));
    CREATE INDEX holds_by_digest ON holds (digest);
    CREATE TABLE objects (
        name TEXT PRIMARY KEY, digest TEXT NOT NULL, size BIGINT NOT NULL, state TEXT NOT NULL);
    CREATE INDEX objects_by_digest ON objects (digest);
    CREATE TABLE nodes (run TEXT PRIMARY KEY, name TEXT NOT NULL, beats BIGINT NOT NULL);
    CREATE TABLE places (
        tenant TEXT NOT NULL, run TEXT NOT NULL, rooms BIGINT NOT NULL, PRIMARY KEY (tenant, run));
    CREATE TABLE pins (name TEXT PRIMARY KEY, run TEXT NOT NULL, time DOUBLE PRECISION NOT NULL)
    """,
)


class Rows(Protocol):
    @property
    def rowcount(self) -> int: ...
    def fetchone(self) -> Any: ...
    def fetchall(self) -> list[Any]: ...
    def __iter__(self) -> Iterator[Any]: ...


class Transaction(Protocol):
    def execute(self, query: str, values: Sequence[Any] = (), /) -> Rows: ...
    def executemany(self, query: str, rows: Iterable[Sequence[Any]], /) -> Rows: ...
    def lock(self, name: str) -> None:
        """Others who ask for the name wait until this transaction ends."""


class Sql(Protocol):
    """Every use blocks, and may be from any thread or process."""

    is_shared: bool  # with other homes, and then writers run side by side

    def transaction(self, *, writes: bool = True) -> AbstractContextManager[Transaction]: ...


def where(**equal: object) -> tuple[str, list[object]]:
    stated = {column: value for column, value in equal.items() if value is not None}
    return " AND ".join(f"{column} = ?" for column in stated) or "1 = 1", list(stated.values())


def migrate(sql: Transaction, version: int, place: object, text_type: str = "TEXT") -> int | None:
    """Gives the new version, if there is one."""
    if version > len(MIGRATIONS):
        raise StoreError(
            f"{place} has format {version}, from a newer Sandroom.",
            "Upgrade Sandroom, or use another SANDROOM_HOME or SANDROOM_STORE.",
        )
    for script in MIGRATIONS[version:]:
        for statement in script.replace("TEXT", text_type).split(";"):
            sql.execute(statement)
    return len(MIGRATIONS) if version < len(MIGRATIONS) else None


class _Connection(sqlite3.Connection):
    def lock(self, name: str) -> None:
        """Writers take turns already."""


class Sqlite:
    is_shared = False

    def __init__(self, path: Path) -> None:
        self._path = path
        self._is_current = False

    @contextmanager
    def transaction(self, *, writes: bool = True) -> Iterator[Transaction]:
        try:
            with closing(_Connection(self._path, timeout=30, isolation_level=None)) as sql:
                sql.execute("PRAGMA synchronous = NORMAL")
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
            raise StoreError(f"The store at {self._path} failed: {error}.") from None


def open_store(settings: Settings) -> Sql:
    if not settings.store:
        return Sqlite(settings.folder("store") / "sandroom.db")
    try:
        from sandroom.store.postgres import Postgres
    except ImportError:
        raise StoreError(
            "SANDROOM_STORE needs psycopg.", "Install the extra: pip install 'sandroom[cluster]'."
        ) from None
    return Postgres(settings.store)

"""The SQLite store. It takes in journals, and answers questions about them."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from sandroom.model.errors import ConflictError, NotFoundError, StoreError
from sandroom.model.results import Action, Event
from sandroom.store import journal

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
)
_RECORD = msgspec.json.Decoder(tuple[float, str, str, str, dict[str, Any]])
_ADD_EVENT = "INSERT INTO events VALUES (?, ?, ?, ?, ?, ?)"
_ACTION_COLUMNS = "id, time, tenant, room, kind, target, outcome, reconciled, note"


def _where(**equal: object) -> tuple[str, list[object]]:
    stated = {column: value for column, value in equal.items() if value is not None}
    return " AND ".join(f"{column} = ?" for column in stated) or "1 = 1", list(stated.values())


def _action(row: tuple[Any, ...]) -> Action:
    return msgspec.convert(
        dict(zip(_ACTION_COLUMNS.split(", "), row, strict=True)), Action, strict=False
    )


class Database:
    """Every method blocks, and may be called from any thread or process."""

    def __init__(self, path: Path, runs: Path, retention_days: float) -> None:
        self._path = path
        self._runs = runs
        self._retention = retention_days * 86400

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self._path, timeout=30, isolation_level=None)) as sql:
                sql.execute("PRAGMA synchronous = NORMAL")
                sql.execute("BEGIN IMMEDIATE")
                migrated = self._migrate(sql)
                yield sql
                sql.execute("COMMIT")
                if migrated:
                    with suppress(sqlite3.OperationalError):  # busy; it works in either mode
                        sql.execute("PRAGMA journal_mode = WAL")
        except sqlite3.Error as error:
            raise StoreError(f"The store at {self._path} failed: {error}.") from None

    def _migrate(self, sql: sqlite3.Connection) -> bool:
        (version,) = sql.execute("PRAGMA user_version").fetchone()
        if version > len(MIGRATIONS):
            raise StoreError(
                f"{self._path} has format {version}, from a newer Sandroom.",
                "Upgrade Sandroom, or use another SANDROOM_HOME.",
            )
        for number, script in enumerate(MIGRATIONS[version:], start=version + 1):
            for statement in script.split(";"):
                sql.execute(statement)
            sql.execute(f"PRAGMA user_version = {number}")
        return bool(version < len(MIGRATIONS))

    def _take_in(self, sql: sqlite3.Connection, path: Path) -> None:
        run, name = path.parent.name, f"{path.parent.name}/{path.name}"
        query = "SELECT position FROM journal_offsets WHERE journal = ?"
        (position,) = sql.execute(query, [name]).fetchone() or (0,)
        try:
            lines = path.read_bytes()[position:].split(b"\n")[:-1]
        except FileNotFoundError:
            return
        events, actions = [], []
        for line in lines:
            position += len(line) + 1
            try:
                at, tenant, room, kind, detail = _RECORD.decode(line)
            except msgspec.DecodeError:  # torn by a power cut
                at, tenant, room, kind, detail = time.time(), "local", "", "audit.damaged", {}
            events.append((at, position, tenant, room, kind, msgspec.json.encode(detail).decode()))
            if "action" in detail:
                described = (detail["kind"], detail["target"], detail["outcome"])
                actions.append((detail["action"], at, tenant, room, *described, run))
            elif kind == "room.created":
                sql.execute("INSERT INTO open_rooms VALUES (?, ?, ?)", [room, tenant, run])
            elif kind == "room.closed":
                sql.execute("DELETE FROM open_rooms WHERE room = ?", [room])
        sql.executemany(_ADD_EVENT, events)
        sql.executemany(
            "INSERT INTO actions (id, time, tenant, room, kind, target, outcome, run) "
            "VALUES (?, ?, ?, ?, ?, ?, ?, ?) "
            "ON CONFLICT (id) DO UPDATE SET outcome = excluded.outcome",
            actions,
        )
        sql.execute(
            "INSERT INTO journal_offsets VALUES (?, ?) "
            "ON CONFLICT (journal) DO UPDATE SET position = excluded.position",
            [name, position],
        )

    def _end_run(self, sql: sqlite3.Connection, run: str) -> None:
        sql.execute(
            "UPDATE actions SET outcome = 'unknown' WHERE outcome = 'pending' AND run = ?", [run]
        )
        lost = sql.execute("SELECT tenant, room FROM open_rooms WHERE run = ?", [run]).fetchall()
        sql.executemany(_ADD_EVENT, [(time.time(), 0, *room, "room.lost", "{}") for room in lost])
        sql.execute("DELETE FROM open_rooms WHERE run = ?", [run])

    def catch_up(self, ended_run: Path | None = None) -> None:
        """Takes in the journals of every run, or closes the books of one that has ended."""
        finished: list[Path] = []
        with self._transaction() as sql:
            for (name,) in sql.execute("SELECT journal FROM journal_offsets").fetchall():
                if not (self._runs / name).exists():
                    sql.execute("DELETE FROM journal_offsets WHERE journal = ?", [name])
            for run in [ended_run] if ended_run else sorted(self._runs.glob("[!.]*")):
                paths = sorted(run.glob(journal.PATTERN))
                for path in paths:
                    self._take_in(sql, path)
                finished += paths if ended_run else paths[:-1]
            if ended_run:
                self._end_run(sql, ended_run.name)
            expired = [time.time() - self._retention]
            sql.execute("DELETE FROM events WHERE time < ?", expired)
            sql.execute(
                "DELETE FROM actions WHERE time < ? "
                "AND (outcome IN ('completed', 'refused') OR reconciled = 1)",
                expired,
            )
        for path in finished:
            path.unlink(missing_ok=True)

    def events(
        self, tenant: str, room: str | None, kind: str | None, limit: int | None
    ) -> list[Event]:
        where, values = _where(tenant=tenant, room=room)
        if kind:  # "network" stands for "network.denied" and the rest too
            where += " AND substr(type || '.', 1, ?) = ?"
            values += [len(kind) + 1, kind + "."]
        with self._transaction() as sql:
            rows = sql.execute(
                f"SELECT time, tenant, room, type, detail FROM events WHERE {where} "
                "ORDER BY time DESC, position DESC LIMIT ?",
                [*values, 2**62 if limit is None else limit],
            ).fetchall()
        return [Event(*row[:4], msgspec.json.decode(row[4])) for row in reversed(rows)]  # type: ignore[call-arg]

    def actions(self, **equal: object) -> list[Action]:
        where, values = _where(**equal)
        with self._transaction() as sql:
            query = f"SELECT {_ACTION_COLUMNS} FROM actions WHERE {where} ORDER BY time"
            return [_action(row) for row in sql.execute(query, values)]

    def reconcile(self, tenant: str, action_id: str, note: str) -> Action:
        if not (found := self.actions(tenant=tenant, id=action_id)):
            raise NotFoundError(f"The ledger has no action {action_id!r}.")
        if found[0].outcome != "unknown":
            raise ConflictError(
                f"Action {action_id} is {found[0].outcome}.",
                "Only an action whose outcome is unknown can be reconciled.",
            )
        with self._transaction() as sql:
            sql.execute(
                "UPDATE actions SET reconciled = 1, note = ? WHERE id = ?", [note, action_id]
            )
            detail = msgspec.json.encode({"id": action_id, "note": note}).decode()
            sql.execute(
                _ADD_EVENT, [time.time(), 0, tenant, found[0].room, "action.reconciled", detail]
            )
        return msgspec.structs.replace(found[0], reconciled=True, note=note)

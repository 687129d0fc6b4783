"""Ingests journals into the store, prunes it, and queries the ledger and the open rooms."""

import shutil
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from sandroom.api.audit import LABELS, MAX_ROOM_NAME
from sandroom.api.errors import ConflictError, NotFoundError
from sandroom.api.results import Action, Event
from sandroom.linux.staging import sync
from sandroom.store import journal, retention, usage
from sandroom.store.runs import is_finished, journals_of
from sandroom.store.sql import Sql, Transaction, where

_RECORD = msgspec.json.Decoder(tuple[float, str, str, str, dict[str, Any]])
_ADD_EVENT = "INSERT INTO events VALUES (?, ?, ?, ?, ?, ?)"
_FORGET_OFFSET = "DELETE FROM journal_offsets WHERE journal = ?"
_SET_LABELS = (
    "INSERT INTO room_labels VALUES (?, ?, ?, ?, ?) ON CONFLICT (room) DO UPDATE "
    "SET name = excluded.name, labels = excluded.labels, time = excluded.time "
    "WHERE excluded.time >= room_labels.time"
)
_NAMING_LABELS = ("name", "service", "engine", "agent")  # the first that a room has is its name
_PRUNE_EVERY = 600  # seconds
_PRUNE_STEPS = 8  # short transactions in a row
# How a process's part in a room ends, the most final first. A kept room is not lost with it.
_ENDINGS = ("room.closed", "room.lost", "room.kept")
_ACTION_COLUMNS = "id, time, tenant, room, kind, target, outcome, reconciled, note"


def _event(row: tuple[Any, ...]) -> Event:
    at, _, tenant, room, kind, detail = row
    return Event(at, tenant, room, kind, msgspec.json.decode(detail))


def _action(row: tuple[Any, ...]) -> Action:
    return msgspec.convert(
        dict(zip(_ACTION_COLUMNS.split(", "), row, strict=True)), Action, strict=False
    )


def _journal_name(path: Path) -> str:
    return f"{path.parent.name}/{path.name}"


def _ingest(sql: Transaction, path: Path) -> int:
    """Stores a journal's new lines. Returns the offset up to which the store now has it."""
    run = path.parent.name
    sql.lock(f"run {run}")
    query = "SELECT position FROM journal_offsets WHERE journal = ?"
    (position,) = sql.execute(query, [_journal_name(path)]).fetchone() or (0,)
    try:
        with path.open("rb") as file:
            file.seek(position)
            lines = file.read().split(b"\n")[:-1]
    except FileNotFoundError:
        return 0
    events, actions, used, labelled = [], [], [], []
    opened: dict[str, str | None] = {}  # by room: its tenant, or None if it is not open any more
    for line in lines:
        position += len(line) + 1
        try:
            at, tenant, room, kind, detail = _RECORD.decode(line)
        except (msgspec.DecodeError, UnicodeError):  # torn by a power cut
            at, tenant, room, kind, detail = time.time(), "local", "", "audit.damaged", {}
        if kind == journal.USAGE:
            used.append((tenant, at, detail))
            continue
        if kind == LABELS:
            name = next(filter(None, map(detail.get, _NAMING_LABELS)), "")[:MAX_ROOM_NAME]
            labelled.append((room, tenant, name, msgspec.json.encode(detail).decode(), at))
            continue
        events.append((at, position, tenant, room, kind, msgspec.json.encode(detail).decode()))
        if "action" in detail:
            described = (detail["kind"], detail["target"], detail["outcome"])
            note = detail.get("note", "")
            actions.append((detail["action"], at, tenant, room, *described, run, note))
        elif kind in ("room.created", "room.resumed"):
            opened[room] = tenant
        elif kind in _ENDINGS:
            opened[room] = None
    sql.executemany(
        "INSERT INTO open_rooms VALUES (?, ?, ?) "
        "ON CONFLICT (room) DO UPDATE SET run = excluded.run",
        [(room, tenant, run) for room, tenant in opened.items() if tenant is not None],
    )
    sql.executemany(
        "DELETE FROM open_rooms WHERE room = ? AND run = ?",
        [(room, run) for room, tenant in opened.items() if tenant is None],
    )
    sql.executemany(_ADD_EVENT, events)
    sql.executemany(_SET_LABELS, labelled)
    sql.executemany(
        "INSERT INTO actions (id, time, tenant, room, kind, target, outcome, run, note) "
        "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) "
        "ON CONFLICT (id) DO UPDATE SET outcome = excluded.outcome",
        actions,
    )
    sql.execute(
        "INSERT INTO journal_offsets VALUES (?, ?) "
        "ON CONFLICT (journal) DO UPDATE SET position = excluded.position",
        [_journal_name(path), position],
    )
    usage.add(sql, used)  # last, since other nodes wait for these rows
    return int(position)


def end_event(sql: Transaction, room: str, tenant: str | None = None) -> str | None:
    """Returns the most final of a room's `_ENDINGS`, while the audit log still has it."""
    clause, values = where(room=room, tenant=tenant)
    query = f"SELECT DISTINCT type FROM events WHERE {clause} AND type IN (?, ?, ?)"
    found = {kind for (kind,) in sql.execute(query, [*values, *_ENDINGS])}
    return next((kind for kind in _ENDINGS if kind in found), None)


def end_run(sql: Transaction, run: str) -> None:
    """Marks a run's open rooms as lost, and its pending actions as unknown.

    The rest of the run's journal may still be ingested afterwards.
    """
    sql.lock(f"run {run}")
    sql.execute(
        "UPDATE actions SET outcome = 'unknown' WHERE outcome = 'pending' AND run = ?", [run]
    )
    lost = sql.execute("SELECT tenant, room FROM open_rooms WHERE run = ?", [run]).fetchall()
    sql.executemany(_ADD_EVENT, [(time.time(), 0, *room, "room.lost", "{}") for room in lost])
    sql.execute("DELETE FROM open_rooms WHERE run = ?", [run])


class AuditDatabase:
    """The audit log and the ledger. Every method blocks, and is safe in any thread or process."""

    PRUNE_PAUSE = 0.2  # seconds that other writers get to themselves during a long pass

    def __init__(self, sql: Sql, runs: Path, retention_days: float) -> None:
        self._sql = sql
        self._transaction = sql.transaction
        self._is_shared = sql.is_shared
        self._runs = runs
        self._retention = retention_days * 86400
        self._next_pruning = 0.0
        self._pruning: Iterator[bool] | None = None  # a pass that is under way
        self._pruning_lock = threading.Lock()
        self._ingested: dict[Path, int] = {}  # how much of each run's last journal is stored

    @property
    def kept_since(self) -> float:
        """The time before which events have expired, whether or not they are deleted yet."""
        return max(time.time() - self._retention, 0)

    @property
    def is_pruning(self) -> bool:
        """Whether `prune` has more to do after PRUNE_PAUSE."""
        return self._pruning is not None

    def prune(self) -> None:
        """Deletes some of what is past retention, if that is due and no other thread is at it."""
        if time.monotonic() < self._next_pruning or not self._pruning_lock.acquire(blocking=False):
            return
        try:
            steps = self._pruning or retention.prune(self._sql, self.kept_since)
            self._pruning = None  # after a failure, the next pass starts afresh
            if all(next(steps, False) for _ in range(_PRUNE_STEPS)):
                self._pruning = steps
        finally:
            pause = self.PRUNE_PAUSE if self._pruning else _PRUNE_EVERY
            self._next_pruning = time.monotonic() + pause
            self._pruning_lock.release()

    def _remove_journal(self, path: Path) -> None:
        """Deletes a journal, and then its offset once no power cut could bring the file back."""
        self._ingested.pop(path, None)
        with suppress(FileNotFoundError):
            path.unlink()
            sync(path.parent)
            with self._transaction() as sql:
                sql.execute(_FORGET_OFFSET, [_journal_name(path)])

    def flush(self, run: Path, *, has_ended: bool = False) -> None:
        """Ingests one run's new lines, a file at a time. It touches no other run's rows."""
        paths = journals_of(run)
        for path in paths:
            with suppress(FileNotFoundError):
                if path.stat().st_size > self._ingested.get(path, 0):
                    with self._transaction() as sql:
                        position = _ingest(sql, path)
                    self._ingested[path] = position
            if has_ended or path != paths[-1]:
                self._remove_journal(path)
        if has_ended:
            with self._transaction() as sql:
                end_run(sql, run.name)
        self.prune()

    def catch_up(self, ended_run: Path | None = None) -> None:
        """Ingests the journals of all this home's runs, or those of `ended_run`, which it ends.

        SQLite also ends the finished runs, and removes them. Several readers may do that at once.
        """
        runs = [ended_run] if ended_run else sorted(self._runs.glob("[!.]*"))
        finished = set(filter(is_finished, runs))
        if self._is_shared:
            for run in runs:
                if run not in finished:  # whose events belong in this home's SQLite
                    self.flush(run, has_ended=bool(ended_run))
        else:
            self._ingest_together(runs, ended={ended_run} if ended_run else finished)
            for run in finished:
                shutil.rmtree(run, ignore_errors=True)
            self.prune()

    def _ingest_together(self, runs: Sequence[Path], ended: set[Path]) -> None:
        """Ingests the runs in one transaction, and removes the journals that are complete."""
        complete: list[Path] = []
        with self._transaction() as sql:
            for (name,) in sql.execute("SELECT journal FROM journal_offsets").fetchall():
                if not (self._runs / name).exists():
                    sql.execute(_FORGET_OFFSET, [name])
            for run in runs:
                paths = journals_of(run)
                for path in paths:
                    _ingest(sql, path)
                complete += paths if run in ended else paths[:-1]
                if run in ended:
                    end_run(sql, run.name)
        for path in complete:
            with suppress(PermissionError):  # Windows keeps it while another process reads it
                path.unlink(missing_ok=True)

    def actions(
        self, since: float = 0, until: float = 1e12, first: int = 2**62, **equal: object
    ) -> list[Action]:
        clause, values = where(**equal)
        query = f"SELECT {_ACTION_COLUMNS} FROM actions WHERE {clause} AND time >= ? AND time < ?"
        with self._transaction(writes=False) as sql:
            rows = sql.execute(f"{query} ORDER BY time, id LIMIT ?", [*values, since, until, first])
            return [_action(row) for row in rows]

    def end_event(self, tenant: str, room: str) -> str | None:
        with self._transaction(writes=False) as sql:
            return end_event(sql, room, tenant)

    def open_rooms(self) -> list[Event]:
        """Returns the `room.created` event of each room that is open in any process."""
        with self._transaction(writes=False) as sql:
            rows = sql.execute(
                "SELECT e.* FROM open_rooms AS o JOIN events AS e "
                "ON e.room = o.room AND e.tenant = o.tenant AND type = 'room.created' ORDER BY time"
            )
            return [*map(_event, rows)]

    def reconcile(self, tenant: str, action_id: str, note: str) -> Action:
        """Records that someone has looked into an action whose outcome is unknown."""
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

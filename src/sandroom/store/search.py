"""Searches the audit log for events and for closed rooms.

A search is an iterator. Each step reads one slice in a transaction of its own, and gives what it
found there, so the caller can let other work run between steps, or give up.
"""

import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, TypeVar

import msgspec

from sandroom.api.audit import MAX_ROOM_NAME
from sandroom.api.operations.logs import ListClosedRooms, ListEvents
from sandroom.api.results import ClosedRoom, Event, Usage
from sandroom.store.slices import Slices
from sandroom.store.sql import Sql

T = TypeVar("T")
_NAME = "COALESCE((SELECT name FROM room_labels WHERE room = e.room), '')"
_LABELS = "COALESCE((SELECT labels FROM room_labels WHERE room = e.room), '{}')"
_OF_SAME_ROOM = "FROM events AS other WHERE other.room = e.room AND other.tenant = e.tenant"
_START = f"{_OF_SAME_ROOM} AND other.type = 'room.created' LIMIT 1"
_ENDS = ("room.closed", "room.lost")
# A room is reported as lost when its node goes silent, and that node may still close it.
_IS_LAST_WORD = (
    f"(type = 'room.closed' OR NOT EXISTS (SELECT 1 {_OF_SAME_ROOM} "
    "AND other.type IN ('room.closed', 'room.lost') "
    "AND (other.type = 'room.closed' OR other.time > e.time)))"
)
_LOST = "The room was lost: the process that held it ended."
# Runs of characters that stand for themselves both in JSON and in a LIKE pattern.
_PLAIN = re.compile(r"[A-Za-z0-9!#$&-/:-@]+")


def _as_text(value: object) -> str:
    if isinstance(value, list):  # so that "git push" is found in ["git", "push"]
        return " ".join(map(_as_text, value))
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _contains(text: str, *values: object) -> bool:
    return not text or any(text.lower() in _as_text(value).lower() for value in values)


def _may_contain(text: str, columns: Sequence[str]) -> tuple[str, list[object]]:
    """Gives a condition by which the database drops most rows that `_contains` would.

    It cannot decide alone: `detail` has keys and escapes, and SQL folds only ASCII's case.
    """
    if not (runs := _PLAIN.findall(text)):
        return "1 = 1", []
    condition = " OR ".join(f"lower({column}) LIKE ?" for column in columns)
    return f"({condition})", [f"%{'%'.join(runs).lower()}%"] * len(columns)


def _is_among(wanted: Sequence[str], kind: str) -> bool:
    """Whether the type is wanted. "network" stands for "network.denied" and the rest too."""
    return not wanted or any(f"{kind}.".startswith(f"{each}.") for each in wanted)


def _scan(
    store: Sql,
    slices: Slices,
    columns: str,
    condition: tuple[str, list[object]],
    read: Callable[..., T | None],
) -> Iterator[list[T]]:
    """Yields each slice's items in order. `read` makes one from a row, or rejects the row."""
    while not slices.is_done:
        with store.transaction(writes=False) as sql:
            clause, values = slices.take(sql)
            rows = sql.execute(
                f"SELECT time, position, room, type, {columns} FROM events AS e "
                f"WHERE {clause} AND {condition[0]}",
                [*values, *condition[1]],
            )
            found = [(row[:4], item) for row in rows if (item := read(row[0], *row[2:]))]
        found.sort(key=itemgetter(0), reverse=slices.newest_first)
        yield [item for _, item in found]


def _first(count: int, steps: Iterator[list[T]]) -> Iterator[list[T]]:
    while count > 0 and (found := next(steps, None)) is not None:
        yield found[:count]
        count -= len(found)


def _two_rooms_named(store: Sql, tenant: str, name: str) -> list[str]:
    with store.transaction(writes=False) as sql:
        query = "SELECT room FROM room_labels WHERE tenant = ? AND name = ? LIMIT 2"
        return [room for (room,) in sql.execute(query, [tenant, name])]


def events(store: Sql, tenant: str, op: ListEvents) -> Iterator[list[Event]]:
    def read(time: float, room: str, kind: str, encoded: str, name: str) -> Event | None:
        detail = msgspec.json.decode(encoded)
        is_found = _contains(op.text, kind, room, name, *detail.values())
        return Event(time, tenant, room, kind, detail, name) if is_found else None

    room = op.room
    condition, values = _may_contain(op.text, ["detail", "type", "room", _NAME])
    if name := (op.room_name or "")[:MAX_ROOM_NAME]:
        condition, values = f"{condition} AND {_NAME} = ?", [*values, name]
        if not (named := _two_rooms_named(store, tenant, name)):
            return
        if room is None and len(named) == 1:  # so that room's index can serve the search
            room = named[0]
    wanted = op.first if op.limit is None else op.limit
    slices = Slices(
        tenant,
        room,
        wants_type=partial(_is_among, (op.type or "").replace(",", " ").split()),
        since=op.since,
        until=op.until,
        newest_first=op.newest_first or op.limit is not None,
        wanted=wanted,
    )
    steps = _first(wanted, _scan(store, slices, f"detail, {_NAME}", (condition, values), read))
    if op.limit is None:
        yield from steps
        return
    oldest: deque[Event] = deque(maxlen=min(op.first, op.limit))
    for found in steps:
        oldest.extendleft(found)
        yield []
    yield list(oldest)


def closed_rooms(store: Sql, tenant: str, op: ListClosedRooms) -> Iterator[list[ClosedRoom]]:
    def read(time: float, room: str, kind: str, *described: Any) -> ClosedRoom | None:
        detail, name, labels, created, start = described
        if not _contains(op.text, room, name):
            return None
        end, doors = msgspec.json.decode(detail), msgspec.json.decode(start or "{}")
        has_usage = end.keys() >= set(Usage.__struct_fields__)
        return ClosedRoom(
            id=room,
            name=name,
            labels=msgspec.json.decode(labels),
            wall=doors.pop("wall", None),
            doors=doors,
            created=created,
            closed=time,
            reason=end.get("reason", _LOST),
            lost=kind == "room.lost",
            usage=msgspec.convert(end, Usage) if has_usage else None,
        )

    slices = Slices(
        tenant,
        op.room,
        wants_type=_ENDS.__contains__,
        since=op.since,
        until=op.until,
        newest_first=True,
        wanted=op.first,
    )
    columns = f"detail, {_NAME}, {_LABELS}, (SELECT time {_START}), (SELECT detail {_START})"
    condition, values = _may_contain(op.text, ["room", _NAME])
    steps = _scan(store, slices, columns, (f"{condition} AND {_IS_LAST_WORD}", values), read)
    return _first(op.first, steps)

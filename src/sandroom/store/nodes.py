"""What the nodes of a cluster share: which are alive, and how many rooms each holds."""

import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from sandroom.store.database import end_event, end_run
from sandroom.store.sql import Sql, Transaction

_PIN_LIFETIME = 86400
_SET_ROOM_COUNT = (
    "INSERT INTO places VALUES (?, ?, ?) "
    "ON CONFLICT (tenant, run) DO UPDATE SET rooms = excluded.rooms"
)


_SET_PIN = (
    "INSERT INTO pins VALUES (?, ?, ?) "
    "ON CONFLICT (name) DO UPDATE SET run = excluded.run, time = excluded.time"
)
_PINNED_RUN = "SELECT run FROM pins JOIN nodes USING (run) WHERE pins.name = ?"
_NEVER_OLD = 1e12  # a room's pin goes with the room, or with its node
IN_BUCKET = "rooms/"  # with a room's id, that of its row in `shelves` while no node has it


class Place(NamedTuple):
    """What the store knows of a room that may have left the node which made it."""

    run: str | None  # of the live node that has taken it over
    is_in_bucket: bool
    ending: str | None

    @property
    def has_ended(self) -> bool:
        return self.ending in ("room.closed", "room.lost") and not (self.run or self.is_in_bucket)

    @property
    def outlived_its_node(self) -> bool:
        return bool(self.run or self.is_in_bucket or self.ending == "room.kept")


def pin_room(sql: Transaction, room: str, run: str | None) -> None:
    """Routes a room to a node other than the one that its id names. None ends that."""
    if run:
        sql.execute(_SET_PIN, [f"room {room}", run, _NEVER_OLD])
    else:
        sql.execute("DELETE FROM pins WHERE name = ?", [f"room {room}"])


class NodeRegistry:
    """A cluster's nodes, each known by the id of its run. Every method blocks."""

    def __init__(self, store: Sql) -> None:
        self._transaction = store.transaction

    def join(self, run: str, name: str) -> None:
        with self._transaction() as sql:
            sql.execute("INSERT INTO nodes VALUES (?, ?, 0)", [run, name])

    def heartbeat(self, run: str, changed: Mapping[str, int]) -> bool:
        """Counts a heartbeat, and stores the tenants' room counts that have `changed`.

        Returns False if the node has been declared lost.
        """
        with self._transaction() as sql:
            if not sql.execute("UPDATE nodes SET beats = beats + 1 WHERE run = ?", [run]).rowcount:
                return False
            sql.executemany(_SET_ROOM_COUNT, [(tenant, run, n) for tenant, n in changed.items()])
        return True

    def claim(self, run: str, tenant: str, rooms: int, cap: int) -> bool:
        """Raises the node's room count to `rooms`, unless that puts the tenant over its cap."""
        with self._transaction() as sql:
            sql.lock(f"places {tenant}")
            (others,) = sql.execute(
                "SELECT COALESCE(SUM(rooms), 0) FROM places JOIN nodes USING (run) "
                "WHERE tenant = ? AND run != ?",
                [tenant, run],
            ).fetchone()
            fits: bool = others + rooms <= cap
            if fits:
                sql.execute(_SET_ROOM_COUNT, [tenant, run, rooms])
        return fits

    def heartbeats(self) -> dict[str, int]:
        """Returns each node's count of heartbeats. Unlike times, counts need no common clock."""
        with self._transaction(writes=False) as sql:
            return dict(sql.execute("SELECT run, beats FROM nodes").fetchall())

    def end(self, run: str, beats: int | None = None) -> bool:
        """Removes a node, whose rooms are then lost. Returns whether it did.

        With `beats`, it does so only if the node's count of heartbeats has not passed that.
        """
        with self._transaction() as sql:
            query = "DELETE FROM nodes WHERE run = ? AND beats <= ?"
            if not sql.execute(query, [run, 2**62 if beats is None else beats]).rowcount:
                return False
            for table in ("places", "pins"):
                sql.execute(f"DELETE FROM {table} WHERE run = ?", [run])
            end_run(sql, run)
        return True

    def pin(self, name: str, run: str | None) -> tuple[str | None, bool]:
        """Routes a name to the node `run`, unless it is pinned to a live node already.

        Returns the name's node, and whether the pin is new.
        """
        with self._transaction() as sql:
            sql.lock(f"pin {name}")
            known = sql.execute(_PINNED_RUN, [name]).fetchone()
            run = known[0] if known else run
            if run:
                sql.execute(_SET_PIN, [name, run, time.time()])
        return run, not known

    def move_pin(self, name: str, run: str) -> None:
        with self._transaction() as sql:
            sql.execute(_SET_PIN, [name, run, time.time()])

    def unpin_rooms(self, rooms: Iterable[str], run: str) -> None:
        with self._transaction() as sql:
            rows = [(f"room {room}", run) for room in rooms]
            sql.executemany("DELETE FROM pins WHERE name = ? AND run = ?", rows)

    def locate(self, room: str) -> Place:
        """The bucket is asked first, since a room goes from there to its pin in one step."""
        with self._transaction(writes=False) as sql:
            row = sql.execute("SELECT 1 FROM shelves WHERE id = ?", [IN_BUCKET + room]).fetchone()
            (run,) = sql.execute(_PINNED_RUN, [f"room {room}"]).fetchone() or (None,)
            return Place(run, bool(row), end_event(sql, room))

    def unpin(self, name: str) -> None:
        with self._transaction() as sql:
            sql.execute("DELETE FROM pins WHERE name = ?", [name])

    def forget_old_pins(self) -> None:
        with self._transaction() as sql:
            sql.execute("DELETE FROM pins WHERE time < ?", [time.time() - _PIN_LIFETIME])

"""What the nodes of a cluster share: which are alive, and how many rooms each holds."""

import time
from collections.abc import Mapping

from sandroom.store.database import end_run
from sandroom.store.sql import Sql

_PIN_LIFETIME = 86400
_SET_ROOM_COUNT = (
    "INSERT INTO places VALUES (?, ?, ?) "
    "ON CONFLICT (tenant, run) DO UPDATE SET rooms = excluded.rooms"
)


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
            query = "SELECT run FROM pins JOIN nodes USING (run) WHERE pins.name = ?"
            known = sql.execute(query, [name]).fetchone()
            run = known[0] if known else run
            if run:
                sql.execute(
                    "INSERT INTO pins VALUES (?, ?, ?) "
                    "ON CONFLICT (name) DO UPDATE SET run = excluded.run, time = excluded.time",
                    [name, run, time.time()],
                )
        return run, not known

    def unpin(self, name: str) -> None:
        with self._transaction() as sql:
            sql.execute("DELETE FROM pins WHERE name = ?", [name])

    def forget_old_pins(self) -> None:
        with self._transaction() as sql:
            sql.execute("DELETE FROM pins WHERE time < ?", [time.time() - _PIN_LIFETIME])

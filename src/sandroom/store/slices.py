"""Cuts a range of the audit log into slices, so that no statement's cost grows with the log."""

import math
from collections.abc import Callable

from sandroom.store.sql import Transaction, distinct, where

_LEAST_ROWS, MOST_ROWS = 8, 2000  # of one type, in a slice


class Slices:
    """Consecutive stretches of time that cover a tenant's events, or a room's, in [since, until).

    Both indexes of `events` end in (type, time). So each type has a next edge, some rows further
    on in its own part of the index, and a slice ends at the nearest of those edges. Events with
    equal times always fall in one slice. Slices start near `wanted` rows, and grow.
    """

    def __init__(
        self,
        tenant: str,
        room: str | None = None,
        *,
        wants_type: Callable[[str], bool] = bool,
        since: float = 0,
        until: float,
        newest_first: bool = False,
        wanted: int = 2**62,
    ) -> None:
        self._owner = {"tenant": tenant, "room": room}
        self._wants_type = wants_type
        self._since, self._until = since, until  # what is left of the range
        self.newest_first = newest_first
        self._rows = wanted
        self._edges: dict[str, float] = {}  # by type

    @property
    def is_done(self) -> bool:
        return self._since >= self._until

    def _next_edge(self, sql: Transaction, kind: str) -> float:
        clause, values = where(**self._owner, type=kind)
        found = sql.execute(
            f"SELECT time FROM events WHERE {clause} AND time >= ? AND time < ? "
            f"ORDER BY time {'DESC' if self.newest_first else 'ASC'} LIMIT 1 OFFSET ?",
            [*values, self._since, self._until, self._rows - 1],
        ).fetchone()
        if self.newest_first:
            return float(found[0]) if found else self._since
        return math.nextafter(found[0], math.inf) if found else self._until

    def _update_edges(self, sql: Transaction) -> None:
        if self._edges:
            reached = self._until if self.newest_first else self._since
            kinds = [kind for kind, edge in self._edges.items() if edge == reached]
            rows = 2 * self._rows
        else:
            kinds = [*filter(self._wants_type, distinct(sql, "events", "type", **self._owner))]
            rows = self._rows // max(len(kinds), 1)
        self._rows = min(max(rows, _LEAST_ROWS), MOST_ROWS)
        self._edges |= {kind: self._next_edge(sql, kind) for kind in kinds}

    def take(self, sql: Transaction) -> tuple[str, list[object]]:
        """Returns the WHERE clause that selects the next slice from `events`, and its values."""
        self._update_edges(sql)
        if not self._edges:
            self._since = self._until
            return "1 = 0", []
        start, end = self._since, self._until
        if self.newest_first:
            start = self._until = max(self._edges.values())
        else:
            end = self._since = min(self._edges.values())
        clause, values = where(**self._owner)
        marks = ", ".join("?" * len(self._edges))
        clause += f" AND type IN ({marks}) AND time >= ? AND time < ?"
        return clause, [*values, *self._edges, start, end]

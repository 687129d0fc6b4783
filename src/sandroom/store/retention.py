"""Deletes what is past retention in short transactions, between which others can write."""

from collections.abc import Iterator

from sandroom.store.slices import MOST_ROWS, Slices
from sandroom.store.sql import Sql, distinct

# Actions whose outcome is still in doubt stay.
_DELETE_ACTIONS = (
    "DELETE FROM actions WHERE id IN (SELECT id FROM actions WHERE time < ? "
    "AND (outcome IN ('completed', 'refused') OR reconciled = 1) LIMIT ?)"
)


def prune(store: Sql, before: float) -> Iterator[bool]:
    """Yields True after each transaction. A room's labels go with the event of its end."""
    deleted = MOST_ROWS
    while deleted == MOST_ROWS:
        with store.transaction() as sql:
            sql.lock("retention")
            deleted = sql.execute(_DELETE_ACTIONS, [before, MOST_ROWS]).rowcount
            tenants = distinct(sql, "events", "tenant")
        yield True
    for tenant in tenants:
        slices = Slices(tenant, until=before)
        while not slices.is_done:
            with store.transaction() as sql:
                sql.lock("retention")
                clause, values = slices.take(sql)
                sql.execute(
                    "DELETE FROM room_labels WHERE room IN (SELECT room FROM events "
                    f"WHERE {clause} AND type IN ('room.closed', 'room.lost'))",
                    values,
                )
                sql.execute(f"DELETE FROM events WHERE {clause}", values)
            yield True

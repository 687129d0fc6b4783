"""The approved calls of saved cells that have run, for every process and node of one store."""

import time

from sandroom.api.approvals import SPENT_KEPT_SECONDS
from sandroom.store.sql import Sql


class SpentInStore:
    """Each call is a row of the ledger's table that belongs to no tenant, so no list shows it.

    Retention leaves the row alone, because a snapshot can outlive the audit log. It goes once
    its call is too old to be approved.
    """

    def __init__(self, sql: Sql, tenant: str) -> None:
        self._sql = sql
        self._prefix = f"spent/{tenant}/"

    def spend(self, call: str) -> bool:
        with self._sql.transaction(durable=True) as sql:
            sql.execute(
                "DELETE FROM actions WHERE room = '' AND time < ? AND outcome = 'spent'",
                [time.time() - SPENT_KEPT_SECONDS],
            )
            added = sql.execute(
                "INSERT INTO actions (id, time, tenant, room, kind, target, outcome, run) "
                "VALUES (?, ?, '', '', 'approval', '', 'spent', '') ON CONFLICT (id) DO NOTHING",
                [self._prefix + call, time.time()],
            )
            return added.rowcount == 1

    def is_spent(self, call: str) -> bool:
        with self._sql.transaction(writes=False) as sql:
            found = sql.execute("SELECT 1 FROM actions WHERE id = ?", [self._prefix + call])
            return found.fetchone() is not None

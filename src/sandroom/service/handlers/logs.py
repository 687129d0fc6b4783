"""Handlers that read the audit log, the ledger and usage."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from sandroom.api.metering import RateCard, StorageUsage, UsageRow
from sandroom.api.operations import logs as ops
from sandroom.api.results import Action, ClosedRoom, Event
from sandroom.rooms.run_store import RunStore
from sandroom.rooms.usage_counter import UsageCounter
from sandroom.service.handler import Caller, handles

if TYPE_CHECKING:
    from sandroom.storage.accounting import Accounting


class LogHandlers:
    def __init__(
        self,
        store: RunStore,
        usage: UsageCounter,
        rates: RateCard | None,
        accounting: "Callable[[], Accounting]",
    ) -> None:
        self._accounting = accounting
        self._store = store
        self._usage = usage
        self._rates = rates

    @handles(ops.ListUsage)
    async def usage(self, caller: Caller, op: ops.ListUsage) -> list[UsageRow]:
        from sandroom.store import usage

        self._usage.write()
        tenant = None if op.all_tenants else caller.tenant
        rows = await self._store.query(
            caller.tenant, lambda _: usage.report(self._store.sql, tenant, op)
        )
        return self._rates.priced(rows) if self._rates else rows

    @handles(ops.ListStorage)
    async def storage(self, caller: Caller, op: ops.ListStorage) -> list[StorageUsage]:
        tenants = {caller.tenant: caller.policy}
        if op.all_tenants:
            from sandroom.store.access import Access

            tenants |= await self._store.in_turn(caller.tenant, Access(self._store.sql).tenants)
        return await self._store.in_turn(caller.tenant, partial(self._accounting().report, tenants))

    @handles(ops.ListEvents)
    async def events(self, caller: Caller, op: ops.ListEvents) -> list[Event]:
        return await self._store.events(caller.tenant, op)

    @handles(ops.ListClosedRooms)
    async def closed_rooms(self, caller: Caller, op: ops.ListClosedRooms) -> list[ClosedRoom]:
        return await self._store.closed_rooms(caller.tenant, op)

    @handles(ops.ListActions)
    async def actions(self, caller: Caller, op: ops.ListActions) -> list[Action]:
        return await self._store.query(
            caller.tenant,
            lambda db: db.actions(
                op.since,
                op.until,
                op.first,
                tenant=caller.tenant,
                room=op.room,
                outcome=op.outcome,
                reconciled=op.reconciled,
            ),
        )

    @handles(ops.Reconcile)
    async def reconcile(self, caller: Caller, op: ops.Reconcile) -> Action:
        return await self._store.query(
            caller.tenant, lambda db: db.reconcile(caller.tenant, op.action, op.note)
        )

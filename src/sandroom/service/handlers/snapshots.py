"""Handlers for snapshots."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from sandroom.api.operations import snapshots as ops
from sandroom.api.results import Snapshot
from sandroom.rooms.registry import Registry
from sandroom.rooms.snapshots.manager import Snapshots
from sandroom.service.handler import Caller, handles


class SnapshotHandlers:
    def __init__(self, registry: Registry, snapshots: Snapshots) -> None:
        self._registry = registry
        self._snapshots = snapshots
        self._under_way: Counter[str] = Counter()  # by tenant

    @asynccontextmanager
    async def _counted_against_cap(self, caller: Caller) -> AsyncIterator[None]:
        """Checks the tenant's cap on snapshots, against which those under way count too."""
        others = self._under_way[caller.tenant]
        self._under_way[caller.tenant] += 1
        try:
            if caller.policy:
                held = await asyncio.to_thread(self._snapshots.list, caller.tenant)
                caller.policy.check_count("snapshot", len(held) + others)
            yield
        finally:
            self._under_way[caller.tenant] -= 1

    @handles(ops.TakeSnapshot)
    async def take(self, caller: Caller, op: ops.TakeSnapshot) -> Snapshot:
        opened = await self._registry.get(caller.tenant, op.room)
        async with self._counted_against_cap(caller):
            return await self._snapshots.take(opened, op.expires_in, op.files_only)

    @handles(ops.ImportSnapshot)
    async def import_file(self, caller: Caller, op: ops.ImportSnapshot) -> Snapshot:
        async with self._counted_against_cap(caller):
            return await self._snapshots.import_upload(caller.tenant, op.upload, op.expires_in)

    @handles(ops.ListSnapshots)
    async def list_stored(self, caller: Caller, op: ops.ListSnapshots) -> list[Snapshot]:
        return await asyncio.to_thread(self._snapshots.list, caller.tenant)

    @handles(ops.ReadSnapshot)
    async def read(self, caller: Caller, op: ops.ReadSnapshot) -> bytes:
        return await self._snapshots.read(caller.tenant, op.snapshot, op.offset, op.length)

    @handles(ops.RemoveSnapshot)
    async def remove(self, caller: Caller, op: ops.RemoveSnapshot) -> None:
        await self._snapshots.remove(caller.tenant, op.snapshot)

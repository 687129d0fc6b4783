"""Handlers for snapshots."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial

from sandroom.api.errors import ForbiddenError
from sandroom.api.operations import snapshots as ops
from sandroom.api.results import RoomInfo, Snapshot
from sandroom.rooms.managed_room import ManagedRoom
from sandroom.rooms.registry import Registry
from sandroom.rooms.restore import Restorer
from sandroom.rooms.snapshots.manager import Snapshots
from sandroom.rooms.snapshots.quota import StorageQuota
from sandroom.service.handler import Caller, handles


class SnapshotHandlers:
    def __init__(
        self, registry: Registry, snapshots: Snapshots, quota: StorageQuota, restorer: Restorer
    ) -> None:
        self._restorer = restorer
        self._quota = quota
        self._registry = registry
        self._snapshots = snapshots
        self._under_way: Counter[str] = Counter()  # by tenant

    async def _within_caps(
        self, caller: Caller, estimate: int, save: Callable[[], Awaitable[Snapshot]]
    ) -> Snapshot:
        """Saves within the tenant's quota and its cap on snapshots, with those under way."""
        others, saved = self._under_way[caller.tenant], None
        self._under_way[caller.tenant] += 1
        try:
            if caller.policy:
                held = await asyncio.to_thread(self._quota.accounting.snapshot_count, caller.tenant)
                caller.policy.check_count("snapshot", held + others)
            async with self._quota.adding(caller.owner, estimate):
                saved = await save()
        except (ForbiddenError, asyncio.CancelledError):
            if saved:
                await self._snapshots.remove(caller.tenant, saved.id)
            raise
        finally:
            self._under_way[caller.tenant] -= 1
        return saved

    @handles(ops.TakeSnapshot)
    async def take(self, caller: Caller, op: ops.TakeSnapshot) -> Snapshot:
        room = await self._registry.use(caller.owner, op.room)

        async def take() -> Snapshot:
            async with room.call(wakes=False, pins=True) as opened:
                return await self._snapshots.take(opened, op.expires_in, op.files_only, op.name)

        return await self._within_caps(caller, self._quota.estimate(room), take)

    @handles(ops.RestoreRoom, on_room=True)
    async def restore(self, room: ManagedRoom, op: ops.RestoreRoom) -> RoomInfo:
        await self._restorer.restore(room, op)
        return room.info

    @handles(ops.ImportSnapshot)
    async def import_file(self, caller: Caller, op: ops.ImportSnapshot) -> Snapshot:
        take_in = partial(self._snapshots.import_upload, caller.tenant, op.upload, op.expires_in)
        return await self._within_caps(caller, self._quota.largest_image, take_in)

    @handles(ops.ListSnapshots)
    async def list_stored(self, caller: Caller, op: ops.ListSnapshots) -> list[Snapshot]:
        return await asyncio.to_thread(self._snapshots.list, caller.tenant)

    @handles(ops.ReadSnapshot)
    async def read(self, caller: Caller, op: ops.ReadSnapshot) -> bytes:
        return await self._snapshots.read(caller.tenant, op.snapshot, op.offset, op.length)

    @handles(ops.RemoveSnapshot)
    async def remove(self, caller: Caller, op: ops.RemoveSnapshot) -> None:
        await self._snapshots.remove(caller.tenant, op.snapshot)

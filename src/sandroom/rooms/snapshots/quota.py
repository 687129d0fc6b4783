"""Keeps each tenant within `max_storage`."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from sandroom.api.errors import ForbiddenError
from sandroom.api.images import is_image_id
from sandroom.api.metering import FREED_BY, StorageKind, StorageUsage
from sandroom.api.settings import Settings
from sandroom.api.tenants import ASK_OPERATOR, Tenant
from sandroom.api.units import format_size
from sandroom.rooms.disk_ceilings import DiskCeilings
from sandroom.rooms.managed_room import ManagedRoom
from sandroom.rooms.snapshots.layers import Layers
from sandroom.storage import cache, garbage
from sandroom.storage.accounting import Accounting
from sandroom.storage.blob_store import paying_tenant
from sandroom.storage.catalog import Record
from sandroom.storage.uploads import Uploads

_NAMELESS_IMAGES_STAY = 3600  # after their last use, since a caller may be about to use the id


def _refusal(usage: StorageUsage, more: int) -> ForbiddenError:
    largest = sorted(usage.kinds, key=usage.kinds.__getitem__, reverse=True)
    held = ", ".join(f"{kind} {format_size(usage.kinds[kind])}" for kind in largest)
    # The idle ones of these caches have just been evicted, so rooms are using the rest.
    holders: dict[StorageKind, None] = {
        "rooms" if kind in ("unpacked", "packages") else kind: None for kind in largest
    }
    remedies = " ".join(f"For {kind}: {FREED_BY[kind]}." for kind in list(holders)[:3])
    return ForbiddenError(
        f"This tenant may store {format_size(usage.quota or 0)}, and this would take it to "
        f"{format_size(usage.bytes + more)}. It holds: {held or 'nothing else'}.",
        f"{remedies} {ASK_OPERATOR}".strip(),
    )


def _quota_of(tenant: Tenant) -> int | None:
    return tenant.policy.storage_quota if tenant.policy else None


class StorageQuota:
    """Admits what adds to a tenant's stored bytes. A check costs as much as has changed."""

    def __init__(self, settings: Settings, layers: Layers) -> None:
        self.accounting = Accounting(settings, layers.collector.index, layers.shared_catalog)
        self.largest_image = layers.blob_store.max_size
        self._settings = settings
        self._layers = layers
        self._blob_store = layers.blob_store
        self._under_way: Counter[str] = Counter()  # the estimates of `turn`, by tenant
        self._ended: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self._taking_turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._admitting: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.disk_ceilings = DiskCeilings(self.accounting, self._evict_down_to)

    def _evict_steps(self, tenant: str) -> None:
        for path, record in self._layers.catalog.steps.scan(tenant):
            with suppress(FileNotFoundError):
                is_recent = path.stat().st_mtime > time.time() - _NAMELESS_IMAGES_STAY
                if isinstance(record, Record) and not (is_recent and is_image_id(record.name)):
                    self._blob_store.unlink(path)

    async def _evictions(self, tenant: str) -> AsyncIterator[None]:
        """Frees what can be made again, cheapest first, and yields after each kind."""
        collector = self._layers.collector
        await asyncio.to_thread(Uploads(self._blob_store).sweep)
        await collector.collect()
        yield
        await collector.collect(lambda index: index.trees_counted_for(cache.digest(tenant)))
        yield
        await collector.drop_package_spares(tenant)
        packages = self._settings.folder("layers")
        await asyncio.to_thread(
            garbage.collect_package_layers, self._blob_store, packages, tenant, system=False
        )
        yield
        await asyncio.to_thread(self._evict_steps, tenant)
        await collector.collect()
        yield
        await self._layers.drop_last_captures(tenant)
        await collector.collect()
        yield

    async def _evict_down_to(self, tenant: str, most: int) -> bool:
        """Evicts caches until the tenant stores no more than that. Says whether it got there."""
        async for _ in self._evictions(tenant):
            if await asyncio.to_thread(self.accounting.stored_bytes, tenant, exact=True) <= most:
                return True
        return False

    async def check(self, tenant: Tenant, more: int = 0) -> None:
        """Raises unless `more` bytes fit, after evicting caches."""
        if (quota := _quota_of(tenant)) is None:
            return
        stored = await asyncio.to_thread(self.accounting.stored_bytes, tenant.name)
        if stored + more <= quota or await self._evict_down_to(tenant.name, quota - more):
            return
        (usage,) = await asyncio.to_thread(self.accounting.report, {tenant.name: tenant.policy})
        raise _refusal(usage, more)

    def estimate(self, room: ManagedRoom) -> int:
        """About the most that saving the room could store."""
        room.meter.sample()
        usage = room.meter.usage
        return usage.disk_bytes + (usage.peak_memory if len(room.record.wall.captures) > 1 else 0)

    @asynccontextmanager
    async def turn(self, tenant: Tenant, estimate: int) -> AsyncIterator[None]:
        """Surrounds work that stores up to about `estimate` bytes. Raises if no space is left.

        An estimate refuses nothing. Calls whose estimates do not fit together take turns, so only
        one of them can be past the quota.
        """
        name, estimate = tenant.name, max(estimate, 1)
        if (quota := _quota_of(tenant)) is None:
            yield
            return
        async with self._taking_turns[name]:
            while True:
                self._ended[name].clear()
                others = self._under_way[name]  # read first, since one may end meanwhile
                if not others:
                    await self.check(tenant, 1)
                    break
                stored = await asyncio.to_thread(self.accounting.stored_bytes, name)
                if stored + others + estimate <= quota:
                    break
                await self._ended[name].wait()
            self._under_way[name] += estimate
        try:
            yield
        finally:
            self._under_way[name] -= estimate
            self._ended[name].set()

    @asynccontextmanager
    async def adding(self, tenant: Tenant, estimate: int) -> AsyncIterator[None]:
        """A `turn` after which all that the block added must fit.

        If that check raises, the caller has to undo what the block recorded.
        """
        if _quota_of(tenant) is None:
            yield
            return
        async with self.turn(tenant, estimate):
            paying = paying_tenant.set(tenant.name)
            try:
                async with self._blob_store.in_use():
                    yield
                    await self.check(tenant)
            finally:
                paying_tenant.reset(paying)
                self._layers.schedule_gc()

    async def admit(self, tenant: Tenant, room: ManagedRoom) -> None:
        """Closes a new room unless all that it added fits."""
        try:
            async with self._admitting[tenant.name]:  # or rooms made together would all be refused
                try:
                    await self.check(tenant)
                except ForbiddenError:
                    await room.close()
                    raise
        except BaseException:
            await room.close()
            raise

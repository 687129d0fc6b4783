"""Keeps each tenant within `max_storage`."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, suppress

from sandroom.api.errors import ForbiddenError
from sandroom.api.images import is_image_id
from sandroom.api.metering import FREED_BY, StorageUsage
from sandroom.api.settings import Settings
from sandroom.api.tenants import ASK_OPERATOR, Tenant
from sandroom.api.units import format_size
from sandroom.rooms.room import LiveRoom
from sandroom.rooms.snapshots.layers import Layers
from sandroom.storage import cache, garbage
from sandroom.storage.accounting import Accounting
from sandroom.storage.blob_store import paying_tenant
from sandroom.storage.catalog import Record
from sandroom.storage.holds import Hold
from sandroom.storage.uploads import Uploads

_NAMELESS_IMAGES_STAY = 3600  # after their last use, since a caller may be about to use the id


def _refusal(usage: StorageUsage, more: int) -> ForbiddenError:
    largest = sorted(usage.kinds, key=usage.kinds.__getitem__, reverse=True)
    held = ", ".join(f"{kind} {format_size(usage.kinds[kind])}" for kind in largest)
    remedies = " ".join(f"For {kind}: {FREED_BY[kind]}." for kind in largest[:2])
    return ForbiddenError(
        f"This tenant may store {format_size(usage.quota or 0)}, and this would take it to "
        f"{format_size(usage.bytes + more)}. It holds: {held or 'nothing else'}.",
        f"{remedies} {ASK_OPERATOR}".strip(),
    )


def size_estimate(room: LiveRoom) -> int:
    """About the most that saving the room could store."""
    room.meter.sample()
    usage = room.meter.usage
    return usage.disk_bytes + (usage.peak_memory if len(room.record.wall.captures) > 1 else 0)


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
        self._under_way: Counter[str] = Counter()  # the estimates of `adding`, by tenant
        self._ended: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self._admitting: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._holding: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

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
        await asyncio.to_thread(garbage.collect_package_layers, self._blob_store, packages, tenant)
        yield
        await asyncio.to_thread(self._evict_steps, tenant)
        await collector.collect()
        yield

    async def check(self, tenant: Tenant, more: int = 0) -> int:
        """Raises unless `more` bytes fit, after evicting caches. Returns the bytes stored."""
        if (quota := _quota_of(tenant)) is None:
            return 0
        stored = await asyncio.to_thread(self.accounting.stored_bytes, tenant.name)
        if stored + more <= quota:
            return stored
        async for _ in self._evictions(tenant.name):
            stored = await asyncio.to_thread(self.accounting.stored_bytes, tenant.name, exact=True)
            if stored + more <= quota:
                return stored
        (usage,) = await asyncio.to_thread(self.accounting.report, {tenant.name: tenant.policy})
        raise _refusal(usage, more)

    @asynccontextmanager
    async def adding(self, tenant: Tenant, estimate: int) -> AsyncIterator[None]:
        """Surrounds work that stores up to about `estimate` bytes, and then checks the quota.

        An estimate refuses nothing. Calls whose estimates do not fit together take turns, so only
        one of them can be past the quota. If the last check raises, undo what the block recorded.
        """
        name, estimate = tenant.name, max(estimate, 1)
        if (quota := _quota_of(tenant)) is None:
            yield
            return
        async with self._admitting[name]:
            while True:
                self._ended[name].clear()
                others = self._under_way[name]  # read first, since one may end during the check
                stored = await self.check(tenant, 0 if others else 1)
                if not others or stored + others + estimate <= quota:
                    break
                await self._ended[name].wait()
            self._under_way[name] += estimate
        paying = paying_tenant.set(name)
        try:
            async with self._blob_store.in_use():
                yield
                await self.check(tenant)
        except BaseException:
            self._layers.schedule_gc()
            raise
        finally:
            paying_tenant.reset(paying)
            self._under_way[name] -= estimate
            self._ended[name].set()

    async def hold(self, tenant: Tenant, names: Iterable[str], outside: Mapping[str, int]) -> Hold:
        """Counts a room's layers and its disk against the tenant, or raises if they do not fit."""
        async with self._holding[tenant.name]:  # or rooms that ask together would all be refused
            held = self._blob_store.holds.add(tenant.name, names, outside)
            try:
                await self.check(tenant)
            except BaseException:
                held.close()
                raise
        return held

"""Holds rooms' disks within their tenant's `max_storage`.

A disk counts at what it holds, so a tenant's disks together may be larger than its quota. Each
therefore gets a ceiling: the quota, less all else that the tenant stores. That holds by itself for
one room. Several rooms share the same space, so their ceilings are renewed every second.
"""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Protocol

from sandroom.api.diagnostics import logging_failure
from sandroom.api.tenants import TenantPolicy
from sandroom.storage.accounting import Accounting

if TYPE_CHECKING:
    from sandroom.storage.disk import Disk

_INTERVAL = 1
_HEADROOM = 10  # caches give way while less than one in so many of the quota's bytes is free


class DiskOwner(Protocol):
    """A room, or the volumes of a stack."""

    policy: TenantPolicy | None

    @property
    def tenant(self) -> str: ...


def _quota_of(room: DiskOwner) -> int | None:
    return room.policy.storage_quota if room.policy else None


class DiskCeilings:
    """`evict` frees a tenant's caches until it stores at most so many bytes, or none is left."""

    def __init__(
        self, accounting: Accounting, evict: Callable[[str, int], Awaitable[object]]
    ) -> None:
        self._accounting = accounting
        self._evict = evict
        self._rooms: dict[str, dict[Disk, DiskOwner]] = {}  # by tenant
        self._after_eviction: dict[str, int] = {}  # what each tenant stored then
        self._renewing: asyncio.Task[None] | None = None

    async def add(self, room: DiskOwner, disk: "Disk", when_gone: Callable[..., object]) -> None:
        """Gives an instance's disk its ceiling, and renews that until `when_gone` calls back."""
        self._rooms.setdefault(room.tenant, {})[disk] = room
        if not self._renewing:  # in a context of its own, since it outlasts this call
            context = contextvars.Context()
            self._renewing = asyncio.create_task(self._renew_regularly(), context=context)
        when_gone(partial(self._remove, room.tenant, disk))
        await self._renew(room.tenant, only=disk)

    def _remove(self, tenant: str, disk: "Disk") -> None:
        self._rooms.get(tenant, {}).pop(disk, None)
        if not self._rooms.get(tenant):
            self._rooms.pop(tenant, None)
            self._after_eviction.pop(tenant, None)
        if not self._rooms and self._renewing:
            self._renewing.cancel()
            self._renewing = None

    async def _renew_regularly(self) -> None:
        while True:
            await asyncio.sleep(_INTERVAL)
            for tenant in list(self._rooms):
                await self._renew(tenant)

    async def _make_space(self, tenant: str, quota: int) -> None:
        """Evicts caches ahead of the rooms' writes, which cannot wait for that."""
        stored = await asyncio.to_thread(self._accounting.stored_bytes, tenant)
        sizes = sum(disk.size for disk in self._rooms.get(tenant, ()))
        most = quota - min(quota // _HEADROOM, sizes)
        if stored > max(most, self._after_eviction.get(tenant, 0)):
            await self._evict(tenant, most)
            stored = await asyncio.to_thread(self._accounting.stored_bytes, tenant)
            self._after_eviction[tenant] = stored
        elif stored < self._after_eviction.get(tenant, 0):
            self._after_eviction[tenant] = stored

    async def _renew(self, tenant: str, only: "Disk | None" = None) -> None:
        """After a failure the ceilings stay as they were, since a room must be able to wake."""
        with logging_failure(f"Counting the disks of tenant {tenant}"):
            quotas = map(_quota_of, self._rooms.get(tenant, {}).values())
            if (least := min((each for each in quotas if each is not None), default=None)) is None:
                for disk in self._rooms.get(tenant, ()):
                    disk.set_ceiling(disk.size)
                return
            await self._make_space(tenant, least)
            sizes = await asyncio.to_thread(self._accounting.disks_of, tenant)
            others = await asyncio.to_thread(self._accounting.bytes_besides_disks, tenant)
            stored = others + sizes.total()
            for disk, room in self._rooms.get(tenant, {}).items():
                if only in (None, disk):
                    quota = _quota_of(room)
                    ceiling = disk.size if quota is None else quota - stored + sizes[disk.name]
                    disk.set_ceiling(ceiling)

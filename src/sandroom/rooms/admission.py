"""Keeps the number of rooms under the caps. A request that does not fit may wait in a queue."""

import asyncio
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from sandroom.api.errors import TooManyRoomsError
from sandroom.api.tenants import TenantPolicy


class _Waiter(NamedTuple):
    tenant: str
    policy: TenantPolicy
    admitted: asyncio.Future[None]


def tenant_cap_error(policy: TenantPolicy) -> TooManyRoomsError:
    return TooManyRoomsError(
        f"This tenant has its {policy.max_rooms} rooms.", "Close one, or ask the operator for more."
    )


class Admission:
    """Counts slots, in total and for each tenant. A room holds one until it is gone."""

    def __init__(self, max_rooms: int) -> None:
        self.max_rooms = max_rooms
        self.by_tenant: Counter[str] = Counter()  # from the request until the room is gone
        self.total = 0
        self.waiting: list[_Waiter] = []

    def _cap_error(self, tenant: str, policy: TenantPolicy | None) -> TooManyRoomsError | None:
        if policy and self.by_tenant[tenant] >= policy.max_rooms:
            return tenant_cap_error(policy)
        if self.total >= self.max_rooms:
            return TooManyRoomsError(f"{self.max_rooms} rooms are open, which is the cap.")
        return None

    def _count(self, tenant: str, change: int) -> None:
        self.by_tenant[tenant] += change
        self.total += change

    async def enter(self, tenant: str, policy: TenantPolicy | None) -> bool:
        """Takes a slot, waiting in the tenant's queue if need be. Returns whether it waited."""
        if not (refusal := self._cap_error(tenant, policy)):
            self._count(tenant, 1)
            return False
        if not policy or sum(waiter.tenant == tenant for waiter in self.waiting) >= policy.queue:
            raise refusal
        waiter = _Waiter(tenant, policy, asyncio.get_running_loop().create_future())
        self.waiting.append(waiter)
        try:
            await asyncio.wait([waiter.admitted], timeout=policy.queue_seconds)
        except asyncio.CancelledError:
            if waiter.admitted.done():
                self._release_slot(tenant)
            raise
        finally:
            with suppress(ValueError):
                self.waiting.remove(waiter)
        if not waiter.admitted.done():
            raise refusal
        return True

    def leave(self, tenant: str) -> None:
        """Releases a slot, and admits the waiting requests that now fit."""
        self._release_slot(tenant)

    def _release_slot(self, tenant: str) -> None:
        self._count(tenant, -1)
        for waiter in list(self.waiting):
            if not self._cap_error(waiter.tenant, waiter.policy):
                self.waiting.remove(waiter)
                self._count(waiter.tenant, 1)
                waiter.admitted.set_result(None)

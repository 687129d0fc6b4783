"""Keeps the number of rooms under the caps. A request that does not fit may wait in a queue."""

import asyncio
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from sandroom.api.errors import ForbiddenError, InvalidRequestError, TooManyRoomsError
from sandroom.api.tenants import ASK_OPERATOR, TenantPolicy


class _Waiter(NamedTuple):
    tenant: str
    policy: TenantPolicy
    rooms: int
    admitted: asyncio.Future[None]


def tenant_cap_error(policy: TenantPolicy, rooms: int = 1) -> TooManyRoomsError:
    message = f"This tenant has its {policy.max_rooms} rooms."
    if rooms > 1:
        message = f"{rooms} more rooms do not fit under this tenant's cap of {policy.max_rooms}."
    return TooManyRoomsError(message, "Close one, or ask the operator for more.")


class Admission:
    """Counts slots, in total and for each tenant. A room holds one until it is gone.

    Rooms that are of no use without each other enter together. Otherwise several such groups could
    each hold some slots, and wait for the rest for ever.
    """

    def __init__(self, max_rooms: int) -> None:
        self.max_rooms = max_rooms
        self.by_tenant: Counter[str] = Counter()  # from the request until the room is gone
        self.total = 0
        self.waiting: list[_Waiter] = []

    def queued(self) -> Counter[str]:
        """Counts the requests that wait, by tenant."""
        return Counter(waiter.tenant for waiter in self.waiting)

    def _cap_error(
        self, tenant: str, policy: TenantPolicy | None, rooms: int
    ) -> TooManyRoomsError | None:
        if policy and self.by_tenant[tenant] + rooms > policy.max_rooms:
            return tenant_cap_error(policy, rooms)
        if self.total + rooms <= self.max_rooms:
            return None
        if rooms > 1:
            return TooManyRoomsError(
                f"{rooms} more rooms do not fit under the cap of {self.max_rooms}."
            )
        return TooManyRoomsError(f"{self.max_rooms} rooms are open, which is the cap.")

    def _check_could_fit(self, policy: TenantPolicy | None, rooms: int) -> None:
        """A group that can never fit gets an error that does not invite another try."""
        if policy and rooms > policy.max_rooms:
            raise ForbiddenError(
                f"This needs {rooms} rooms at once, and the tenant may have {policy.max_rooms}.",
                ASK_OPERATOR,
            )
        if rooms > self.max_rooms:
            raise InvalidRequestError(
                f"This needs {rooms} rooms at once, and the cap is {self.max_rooms}.",
                "Raise SANDROOM_MAX_ROOMS.",
            )

    def _count(self, tenant: str, change: int) -> None:
        self.by_tenant[tenant] += change
        self.total += change

    async def enter(self, tenant: str, policy: TenantPolicy | None, rooms: int = 1) -> bool:
        """Takes a slot for each of the rooms, or none. Returns whether it waited in the queue."""
        if not (refusal := self._cap_error(tenant, policy, rooms)):
            self._count(tenant, rooms)
            return False
        if rooms > 1:
            self._check_could_fit(policy, rooms)
        if not policy or sum(waiter.tenant == tenant for waiter in self.waiting) >= policy.queue:
            raise refusal
        waiter = _Waiter(tenant, policy, rooms, asyncio.get_running_loop().create_future())
        self.waiting.append(waiter)
        try:
            await asyncio.wait([waiter.admitted], timeout=policy.queue_seconds)
        except asyncio.CancelledError:
            if waiter.admitted.done():
                self._release_slots(tenant, rooms)
            raise
        finally:
            with suppress(ValueError):
                self.waiting.remove(waiter)
        if not waiter.admitted.done():
            raise refusal
        return True

    def leave(self, tenant: str) -> None:
        """Releases a slot, and admits the waiting requests that now fit."""
        self._release_slots(tenant, 1)

    def _release_slots(self, tenant: str, rooms: int) -> None:
        self._count(tenant, -rooms)
        for waiter in list(self.waiting):
            if not self._cap_error(waiter.tenant, waiter.policy, waiter.rooms):
                self.waiting.remove(waiter)
                self._count(waiter.tenant, waiter.rooms)
                waiter.admitted.set_result(None)

"""Keeps rooms under the caps, and within the host's memory. One that does not fit may wait."""

import asyncio
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import cached_property, partial
from pathlib import PurePath
from typing import TYPE_CHECKING, NamedTuple

from sandroom.api.errors import ForbiddenError, InvalidRequestError, TooManyRoomsError
from sandroom.api.tenants import ASK_OPERATOR, TenantPolicy
from sandroom.api.units import format_size
from sandroom.linux.cgroups import Location, MemoryGauge, MemoryReading, own_memory_cgroup

if TYPE_CHECKING:
    from sandroom.rooms.identity import RoomIdentity
    from sandroom.rooms.memory_arbiter import MemoryArbiter
    from sandroom.rooms.pool import Pools
    from sandroom.rooms.room import LiveRoom
    from sandroom.walls.drivers import Drivers

_MEMORY_POLL_INTERVAL = 0.05
_EMBEDDED_QUEUE = TenantPolicy(queue=10**9)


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


class MemoryAdmission:
    """Lets an instance start only while the host has the memory for it.

    It goes by what is really in use. Limits would add up to far more than idle rooms ever take.
    """

    def __init__(self, drivers: "Drivers", pools: "Pools") -> None:
        self.rooms: set[LiveRoom] = set()
        self.queued: Counter[str] = Counter()  # the starts that wait, by tenant
        self.wanted: Counter[str] = Counter()  # the bytes that those and isolates wait for
        self.reclaimed: Counter[str] = Counter()  # the processes and rooms that were ended
        self.in_rooms = 0  # the bytes that tenants hold, as the arbiter last measured
        self._drivers = drivers
        self._pools = pools
        self._starting = 0  # bytes that were granted, and may not show in a reading yet
        self._rooms_gauge: MemoryGauge | None = None
        self._arbiter: MemoryArbiter | None = None

    @cached_property
    def _own_gauge(self) -> MemoryGauge:
        return MemoryGauge(own_memory_cgroup())

    @property
    def gauge(self) -> MemoryGauge:
        """On cgroup v2, rooms can be beside this process's cgroup, and so under other limits."""
        driver = self._drivers.base_if_prepared()
        if not self._rooms_gauge and driver and (parent := driver.memory_cgroup):
            above = Location(str(PurePath(parent.folder).parent), parent.version)
            self._rooms_gauge = MemoryGauge(above)
        return self._rooms_gauge or self._own_gauge

    def read(self) -> MemoryReading:
        return self.gauge.recent(len(self.rooms), self.in_rooms)

    @staticmethod
    def _floor(room: "RoomIdentity", reading: MemoryReading) -> int:
        """The headroom that nothing may take. A server's arbiter acts before it is reached."""
        return reading.reserve // 2 if room.policy else reading.reserve

    def is_process_short(self, room: "RoomIdentity", size: int) -> bool:
        """Whether this process itself must not grow that much for the room. For any thread."""
        reading = self._own_gauge.recent(len(self.rooms), self.in_rooms)
        return reading.headroom - size < self._floor(room, reading)

    def count_wanted(self, tenant: str, change: int) -> None:
        self.wanted += {tenant: change}  # which drops a count of zero

    def _fits(self, room: "RoomIdentity", size: int, reading: MemoryReading) -> bool:
        left = reading.headroom - self._starting - size
        if left >= 2 * reading.reserve:
            return True
        if room.policy and self._arbiter and self._arbiter.is_among_largest(room.tenant, size):
            return False
        return left >= self._floor(room, reading)

    async def drop_spares(self) -> None:
        await self._pools.drop(lambda _: True)

    async def wait_for(self, room: "RoomIdentity", size: int) -> None:
        """Waits until the host can spare so many bytes, or raises TooManyRoomsError."""
        reading = self.read()
        if reading.headroom - self._starting - size >= 2 * reading.reserve:
            return
        await self.drop_spares()  # which also keeps the pool from filling again
        policy, tenant = room.policy or _EMBEDDED_QUEUE, room.tenant
        may_wait = self.queued[tenant] < policy.queue
        give_up_at = time.monotonic() + (policy.queue_seconds if may_wait else 0)
        self.queued += {tenant: 1}
        self.count_wanted(tenant, size)
        try:
            while not self._fits(room, size, reading := self.read()):
                if time.monotonic() >= give_up_at:
                    raise _no_memory_error(room, reading)
                await asyncio.sleep(_MEMORY_POLL_INTERVAL)
        finally:
            self.queued -= {tenant: 1}
            self.count_wanted(tenant, -size)

    @asynccontextmanager
    async def admit(self, room: "RoomIdentity", size: int) -> AsyncIterator[None]:
        """Sets memory aside for the block, which starts an instance of about that size."""
        await self.wait_for(room, size)
        self._starting += size
        try:
            yield
        finally:
            self._starting -= size

    def add(self, room: "LiveRoom") -> None:
        """Counts a new instance until it is gone. A server's first one starts the arbiter."""
        room.host_memory = self
        self.rooms.add(room)
        room.when_gone(partial(self.rooms.discard, room))
        if room.identity.policy and sys.platform == "linux":
            if not self._arbiter:
                from sandroom.rooms.memory_arbiter import MemoryArbiter

                self._arbiter = MemoryArbiter(self, self._drivers)
            self._arbiter.wake()

    async def close(self) -> None:
        if self._arbiter:
            await self._arbiter.close()


def _no_memory_error(room: "RoomIdentity", reading: MemoryReading) -> TooManyRoomsError:
    message = "The host has too little free memory to start or wake a room"
    if room.policy:  # the figures would show a tenant what others use
        return TooManyRoomsError(f"{message}.", "Close a room, or try again shortly.")
    left, total = format_size(max(reading.headroom, 0)), format_size(reading.total)
    return TooManyRoomsError(
        f"{message}: {left} of {total}.",
        "Close a room, or raise the memory limit of this process's container or cgroup.",
    )

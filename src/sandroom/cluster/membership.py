"""What a node keeps in the shared store: its heartbeat, its share of the caps, and its records."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from sandroom.api.errors import StoreError, UnavailableError
from sandroom.api.tenants import TenantPolicy
from sandroom.rooms.admission import Admission, tenant_cap_error
from sandroom.rooms.run_store import RunStore
from sandroom.rooms.usage_counter import UsageCounter
from sandroom.server.logs import log
from sandroom.store.nodes import NodeRegistry

T = TypeVar("T")
_HEARTBEAT_INTERVAL = 1
_RETRY_INTERVAL = 0.1
NO_DATABASE = "The cluster's database cannot be reached, so no room can start. Open rooms go on."


class Membership(Admission):
    """Admission in a cluster: a room must fit on this node, and then within its tenant's cap."""

    def __init__(self, max_rooms: int, store: RunStore, usage: UsageCounter) -> None:
        super().__init__(max_rooms)
        self.run = store.run.id
        self.is_down = False
        self.is_member = True  # until it hears that the gateways have declared it lost
        self._store = store
        self._usage = usage
        self._node_registry = NodeRegistry(store.sql)
        self._thread = ThreadPoolExecutor(1, "sandroom-store")  # no build may delay a heartbeat
        self._lock = asyncio.Lock()  # counts reach the store in the order that they were taken
        self._claimed: Counter[str] = Counter()
        self._changed: set[str] = set()
        self._queued: Counter[str] = Counter()
        self._due = asyncio.Event()
        self._next: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def _in_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    async def join(self, name: str) -> None:
        await self._in_thread(lambda: self._node_registry.join(self.run, name))

    async def _claim(self, tenant: str, policy: TenantPolicy, rooms: int) -> bool:
        async with self._lock:
            if not self.is_down:
                total, cap = self._claimed[tenant] + rooms, policy.max_rooms
                self._changed.add(tenant)  # if this is cut short, the next beat puts it right
                with suppress(StoreError):
                    fits = await self._in_thread(
                        lambda: self._node_registry.claim(self.run, tenant, total, cap)
                    )
                    if fits:
                        self._claimed[tenant] += rooms
                    return fits
                self.is_down = True
        raise UnavailableError(NO_DATABASE)

    async def _try(self, tenant: str, policy: TenantPolicy, rooms: int) -> tuple[bool, bool]:
        """Tries once to admit the rooms. If they are not admitted, they hold nothing.

        Gives whether they were admitted, and whether they waited for places on this node.
        """
        waited = await super().enter(tenant, policy, rooms)
        is_in = False
        try:
            is_in = await self._claim(tenant, policy, rooms)
        finally:
            if not is_in:
                self._release_slots(tenant, rooms)
        return is_in, waited

    async def enter(self, tenant: str, policy: TenantPolicy | None, rooms: int = 1) -> bool:
        if not policy:  # the node's own probe, or a room that was admitted before it moved
            await super().enter(tenant, policy, rooms)
            self._claimed[tenant] += rooms
            self._changed.add(tenant)
            return False
        deadline = time.monotonic() + policy.queue_seconds
        is_in, waited = await self._try(tenant, policy, rooms)
        if is_in:
            return waited
        self._queued[tenant] += 1
        try:
            fits_in_queue = self._queued[tenant] <= policy.queue
            while fits_in_queue and time.monotonic() < deadline:
                await asyncio.sleep(_RETRY_INTERVAL)
                if (await self._try(tenant, policy, rooms))[0]:
                    return True
            raise tenant_cap_error(policy, rooms)
        finally:
            self._queued[tenant] -= 1

    def queued(self) -> Counter[str]:
        """Includes the requests that wait for a place which another node holds."""
        return super().queued() | self._queued

    def leave(self, tenant: str) -> None:
        super().leave(tenant)
        self._claimed[tenant] -= 1
        self._changed.add(tenant)
        self._due.set()

    async def flush(self) -> None:
        """Returns when all that has happened here is in the store, unless that is down."""
        if not self.is_down:
            self._due.set()
            await asyncio.shield(self._next)

    async def _sync(self) -> bool:
        """Writes a heartbeat with the counts and records. Says whether the node is a member."""
        self._usage.write()
        async with self._lock:
            counts = {tenant: self._claimed[tenant] for tenant in self._changed}
            self._changed = set()
            try:
                is_member = await self._in_thread(
                    lambda: self._node_registry.heartbeat(self.run, counts)
                )
            except StoreError:
                self._changed |= counts.keys()
                raise
        await self._in_thread(self._store.flush)
        return is_member

    async def send_heartbeats(self) -> None:
        """Runs until the gateways declare this node lost."""
        try:
            while self.is_member:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_HEARTBEAT_INTERVAL):
                        await self._due.wait()
                self._due.clear()
                flushed = self._next
                self._next = flushed.get_loop().create_future()
                try:
                    self.is_member = await self._sync()
                    self.is_down = False
                except StoreError as error:
                    if not self.is_down:
                        log("store.down", "error", message=error.message)
                    self.is_down = True
                finally:
                    flushed.set_result(None)
        finally:
            self.is_down = True
            self._next.set_result(None)

    async def deregister(self) -> None:
        """Leaves the cluster. Call it once the node's rooms are gone."""
        with suppress(StoreError):
            await self._sync()
            await self._in_thread(lambda: self._node_registry.end(self.run))
        self._thread.shutdown()

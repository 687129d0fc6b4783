"""Takes in the rooms that other nodes have handed over, or that this home had before a restart."""

import asyncio
import os
import random
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

from msgspec.structs import replace

from sandroom.api.audit import Audit
from sandroom.api.diagnostics import logging_failure
from sandroom.api.errors import ConflictError, ImageError, StoreError
from sandroom.api.stored_rooms import DatabaseState, KeptRoom
from sandroom.api.tenants import Tenant, TenantPolicy
from sandroom.api.threads import in_own_thread
from sandroom.cluster.membership import Membership
from sandroom.cluster.status import workbench_pin
from sandroom.images.tools.postgres import find_postgres
from sandroom.linux.staging import sync
from sandroom.server.logs import log
from sandroom.server.mcp.workbench import LABEL
from sandroom.service.wiring import Wiring
from sandroom.storage import handovers
from sandroom.storage.catalog import StoredRoom
from sandroom.storage.handovers import Handovers, Parcel, Waiting
from sandroom.storage.room_folders import RoomFolder
from sandroom.store.access import Access
from sandroom.store.nodes import NodeRegistry

_POLL_INTERVAL = 0.5
_RETRY_INTERVAL = 15
_AT_ONCE = 4


class Arrivals:
    """`can_hold` says whether the node is ready for rooms behind these walls."""

    def __init__(
        self,
        wiring: Wiring,
        membership: Membership,
        shelf: Handovers | None,
        can_hold: Callable[[list[str]], bool],
    ) -> None:
        self.under_way: dict[str, asyncio.Task[None]] = {}  # by group
        self._wiring = wiring
        self._run = membership.run
        self._membership = membership
        self._shelf = shelf
        self._can_hold = can_hold
        self._nodes = NodeRegistry(wiring.store.sql)
        self._pinned: set[str] = set()  # rooms
        self._expected = 0  # rooms that are being fetched, and have no slot yet
        self._retry_at: dict[str, float] = {}  # by group

    async def claim(self, tenant: str, record: StoredRoom) -> bool:
        """Has the gateways send a stored room's calls here, unless it has moved on since."""
        assert record.kept
        room, store = record.name, self._wiring.store.sql
        if not await asyncio.to_thread(handovers.claim, store, room, record.kept.move, self._run):
            return False
        self._pinned.add(room)
        if label := record.kept.spec.labels.get(LABEL):
            await asyncio.to_thread(self._nodes.move_pin, workbench_pin(tenant, label), self._run)
        return True

    async def watch(self) -> None:
        try:
            while True:
                await asyncio.sleep(_POLL_INTERVAL)
                with logging_failure("Looking for rooms to take in"), suppress(StoreError):
                    await self._unpin_closed()
                    if self._shelf and self._can_hold([]):
                        await self._take_waiting(self._shelf)
        finally:
            for task in self.under_way.values():
                task.cancel()

    async def _unpin_closed(self) -> None:
        here = {room.id for room in self._wiring.registry.rooms(None)}
        settings = self._wiring.settings
        if gone := {it for it in self._pinned - here if not RoomFolder(settings, it).kept_for}:
            await asyncio.to_thread(self._nodes.unpin_rooms, gone, self._run)
            self._pinned -= gone

    async def _take_waiting(self, shelf: Handovers) -> None:
        groups = list((await asyncio.to_thread(shelf.waiting)).items())
        self._retry_at = {name: at for name, at in self._retry_at.items() if at > time.monotonic()}
        random.shuffle(groups)  # so that nodes seldom ask for the same one
        for name, group in groups:
            while len(self.under_way) >= _AT_ONCE:
                await asyncio.wait(self.under_way.values(), return_when=asyncio.FIRST_COMPLETED)
            free = self._membership.max_rooms - self._membership.total - self._expected
            if name in self.under_way or name in self._retry_at or len(group) > free:
                continue
            with logging_failure(f"Reading the record of room {name}"):
                if self._can_hold([waiting.envelope.wall for waiting in group]):
                    self._expected += len(group)
                    self.under_way[name] = asyncio.create_task(self._try(shelf, name, group))

    async def _try(self, shelf: Handovers, name: str, group: Sequence[Waiting]) -> None:
        """The pin only spares other nodes the download. `receive` decides who gets the rooms."""
        self._retry_at[name] = time.monotonic() + _RETRY_INTERVAL
        try:
            with logging_failure(f"Taking in room {name}"):
                run, _ = await asyncio.to_thread(self._nodes.pin, f"fetch {name}", self._run)
                try:
                    if run == self._run:
                        await self._take_in(shelf, group)
                    self._retry_at.pop(name, None)
                finally:
                    if run == self._run:
                        await asyncio.to_thread(self._nodes.unpin, f"fetch {name}")
        finally:
            self._expected -= len(group)
            del self.under_way[name]

    async def _take_in(self, shelf: Handovers, group: Sequence[Waiting]) -> None:
        wiring, move = self._wiring, handovers.new_move()
        still_waiting = [*(await asyncio.to_thread(shelf.waiting)).values()]
        if not any(group[0] in others for others in still_waiting):
            return
        parcels = [handovers.open_parcel(shelf.cipher, waiting) for waiting in group]
        damaged: dict[str, ImageError] = {}
        async with wiring.layers.blob_store.in_use():
            with ExitStack() as locked:
                for parcel in parcels:
                    try:
                        await self._unpack(parcel, move, locked)
                    except ImageError as error:
                        damaged[parcel.record.name] = error
                await in_own_thread(
                    lambda: shelf.receive([*zip(group, parcels, strict=True)], move)
                )
        wiring.layers.schedule_gc()
        self._pinned.update(damaged)
        policies = await asyncio.to_thread(Access(wiring.store.sql).tenants)
        for parcel in parcels:
            room, policy = parcel.record.name, policies.get(parcel.tenant, TenantPolicy())
            if why := damaged.get(room):
                audit = Audit(wiring.store.journal.append, parcel.tenant, room)
                audit.record_end("room.lost", reason=why.message)
                continue
            with logging_failure(f"Taking over room {room}"):  # its first use tries again
                await wiring.keeper.take(Tenant(parcel.tenant, policy), room)
                log("room.arrived", room=room)

    async def _unpack(self, parcel: Parcel, move: str, locked: ExitStack) -> None:
        """Stores a room in this home as if a server had saved it here. Its folder stays locked."""
        layers, record = self._wiring.layers, parcel.record
        shared = layers.shared_catalog
        assert record.kept and shared
        layers.blob_store.pin(*parcel.digests)
        await layers.fetch(layers.catalog.rooms, parcel.tenant, record)
        if changes := parcel.changes:
            await in_own_thread(lambda: shared.blobs.fetch(changes))
        kept = replace(await self._with_own_postgres(record.kept), move=move)
        if (earlier := RoomFolder(self._wiring.settings, record.name)).path.exists():
            if not earlier.try_lock():
                raise ConflictError(f"An earlier copy of room {record.name} is in use.")
            self._wiring.keeper.remove(earlier, None)
        folder = RoomFolder.create(self._wiring.settings, parcel.tenant, record.name)
        locked.callback(folder.unlock)

        def write() -> None:
            if changes:
                shutil.copyfile(layers.blob_store.checked(changes), folder.changes)
                sync(folder.changes)
            layers.catalog.rooms.put(parcel.tenant, replace(record, kept=kept))
            folder.keep()

        await asyncio.to_thread(write)

    async def _with_own_postgres(self, kept: KeptRoom) -> KeptRoom:
        """A PostgreSQL from conda-forge is mounted from the home, which differs between nodes."""
        if not (isinstance(kept.workload, DatabaseState) and kept.spec.mounts):
            return kept
        postgres = await find_postgres(self._wiring.settings)
        return replace(
            kept,
            spec=replace(kept.spec, mounts=postgres.mounts),
            mount_sources={it.source: os.path.realpath(it.source) for it in postgres.mounts},
            workload=replace(kept.workload, arguments=(postgres.programs,)),
        )

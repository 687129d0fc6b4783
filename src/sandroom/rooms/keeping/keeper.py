"""Puts rooms to disk, keeps them, and takes over those that other processes have kept."""

import asyncio
import copy
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Container, Iterator
from contextlib import asynccontextmanager, suppress
from weakref import WeakValueDictionary

from msgspec.structs import asdict, replace

from sandroom.api.audit import Append, Audit
from sandroom.api.diagnostics import logging_failure
from sandroom.api.errors import (
    ConflictError,
    RoomClosedError,
    SandroomError,
    StoreError,
)
from sandroom.api.results import RoomInfo, Usage
from sandroom.api.settings import Settings
from sandroom.api.tenants import Tenant
from sandroom.api.threads import run_to_completion
from sandroom.rooms.factory import RoomFactory
from sandroom.rooms.identity import expired
from sandroom.rooms.keeping import identities
from sandroom.rooms.keeping.stored_files import Parts, Saving, StoredFiles
from sandroom.rooms.managed_room import ManagedRoom, interrupted
from sandroom.rooms.open_room import OpenLinuxRoom
from sandroom.rooms.registry import Registry
from sandroom.rooms.resolve import resolve
from sandroom.rooms.restore import refuse_workload
from sandroom.rooms.snapshots.layers import Layers
from sandroom.rooms.snapshots.manager import Snapshots
from sandroom.storage.catalog import StoredRoom
from sandroom.storage.room_folders import RoomFolder
from sandroom.walls import catalog

# A listing takes a room's lock for a moment, and a process that was just killed may still have it.
_LOCK_TIMEOUT = 0.5


def _has_expired(record: StoredRoom) -> bool:
    return bool(record.kept and record.kept.expires and record.kept.expires <= time.time())


async def _is_only_copy(tenant: str, record: StoredRoom) -> bool:
    return True


class Keeper:
    """`on_taken` opens the ports of a room that has been taken over, and counts its disk.

    A node replaces `claim`, which says whether this home's copy of a room is still the one to run.
    """

    def __init__(
        self,
        settings: Settings,
        registry: Registry,
        factory: RoomFactory,
        snapshots: Snapshots,
        layers: Layers,
        journal: Append,
        on_taken: Callable[[ManagedRoom], Awaitable[None]],
    ) -> None:
        self._settings = settings
        self._registry = registry
        self._parts = Parts(factory, snapshots, layers, layers.catalog.rooms)
        self._journal = journal
        self._on_taken = on_taken
        self.claim: Callable[[str, StoredRoom], Awaitable[bool]] = _is_only_copy
        self.leaving: dict[str, SandroomError] = {}  # rooms that it must not take back, and why
        self._taking: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._expiries: dict[str, asyncio.TimerHandle] = {}  # of rooms that it does not hold

    # Rooms that this process holds

    def _files_of(self, room: ManagedRoom) -> StoredFiles:
        if not room.stored:
            folder = RoomFolder.create(self._settings, room.tenant, room.id)
            room.stored = StoredFiles(self._parts, folder)
        assert isinstance(room.stored, StoredFiles)
        return room.stored

    async def keep(self, room: ManagedRoom) -> None:
        """Makes a new room, which is on a disk, outlive this process."""

        async def work() -> None:
            assert room.opened
            files = self._files_of(room)
            await files.commit(room, room.opened)
            await files.keep(room)

        identities.refuse_secrets_in(room.spec)
        await room.change(work)

    async def sleep(self, room: ManagedRoom, *, with_memory: bool = True) -> None:
        """Saves the room and ends its instance. Its next use starts another."""

        async def work() -> None:
            if not with_memory and room.stored and room.stored.has_processes:
                await room.wake()  # to be stored again, without them
            await self._files_of(room).store(room, Saving(with_memory, within_limit=True))

        refuse_workload(room, "sleep on disk on this wall")
        await room.change(work)

    async def release(
        self, room: ManagedRoom, how: Saving | None = None, deadline: float | None = None
    ) -> None:
        """Puts the room to disk, and leaves it to whichever process takes it next.

        A room without keep=True is kept until it wakes. If that one cannot be saved, it runs on.
        `deadline`, on the loop's clock, ends any copying. A room's disk needs none.
        """
        how = how or Saving()

        async def store() -> None:
            if how.is_portable and self._files_of(room).is_on_a_disk:
                await room.wake()  # a disk is read through an instance
            try:
                async with asyncio.timeout_at(deadline):
                    await self._files_of(room).store(room, how)
            except TimeoutError:
                opened = room.opened
                if opened and not (isinstance(opened, OpenLinuxRoom) and opened.room.disk):
                    raise
                await self._files_of(room).store(room, Saving(with_memory=False))

        async def work() -> None:
            if room.spec.keep:
                with logging_failure(f"Saving room {room.id}"):  # its record and disk are enough
                    await store()
                room.retire(interrupted("was put to sleep on disk"))
            else:
                identities.refuse_secrets_in(room.spec)
                await store()
                if not room.is_kept:
                    await self._files_of(room).keep(room)
            await self._files_of(room).let_go(room)

        await room.change(work)
        self._sweep_at(room.id, room.expires)

    # Kept rooms that it does not hold

    def _find(self, tenant: str, room_id: str) -> RoomFolder | None:
        """Another tenant's room does not exist."""
        folder = RoomFolder(self._settings, room_id)
        return folder if folder.kept_for == tenant else None

    def _refuse_if_leaving(self, tenant: str, room_id: str) -> None:
        if (why := self.leaving.get(room_id)) and self._find(tenant, room_id):
            raise copy.copy(why)

    def exists(self, tenant: str, room_id: str) -> bool:
        return bool(self._find(tenant, room_id))

    def _read(self, tenant: str, folder: RoomFolder) -> StoredRoom:
        record = self._parts.records.get(tenant, folder.id)
        if not (record and record.kept):
            raise StoreError(f"The record of the kept room {folder.id} is gone.", "Close the room.")
        return record

    def _living(self, tenant: str, room_id: str) -> tuple[RoomFolder, StoredRoom] | None:
        if (folder := self._find(tenant, room_id)) and not self._sweep_one(folder):
            return folder, self._read(tenant, folder)
        return None

    def describe(self, tenant: str, room_id: str) -> RoomInfo | None:
        found = self._living(tenant, room_id)
        return found and identities.describe(found[1], is_held=found[0].is_held())

    def usage(self, tenant: str, room_id: str) -> Usage | None:
        found = self._living(tenant, room_id)
        return found[1].kept.usage if found and found[1].kept else None

    def describe_all(self, tenant: str, but: Container[str]) -> Iterator[RoomInfo | None]:
        """Yields None for another tenant's room, so that the caller can pause there too."""
        for folder in RoomFolder.all(self._settings):
            held = self._registry.find(tenant, folder.id)
            if folder.id not in but and not (held and held.why_closed):
                try:
                    yield self.describe(tenant, folder.id)
                except SandroomError as error:
                    self._settings.say(f"warning: {error.message}")

    def left_by_servers(self) -> Iterator[tuple[str, str]]:
        """Yields the tenant and id of each room that a server held last, and none holds now."""
        for folder in RoomFolder.all(self._settings):
            with logging_failure(f"Reading the record of room {folder.id}"):
                if (tenant := folder.kept_for) and not folder.is_held():
                    kept = self._read(tenant, folder).kept
                    if kept and kept.is_served:
                        yield tenant, folder.id

    @asynccontextmanager
    async def _locked(self, tenant: str, room_id: str) -> AsyncIterator[RoomFolder | None]:
        """Yields a kept room's folder, locked, or None if it is gone or this process holds it."""
        async with self._taking.setdefault(room_id, asyncio.Lock()):
            deadline, folder = time.monotonic() + _LOCK_TIMEOUT, None
            while not self._registry.find(tenant, room_id):
                if not (found := self._find(tenant, room_id)):
                    break
                if found.try_lock():
                    if found.kept_for == tenant:
                        folder = found
                        break
                    found.unlock()
                elif time.monotonic() > deadline:
                    raise ConflictError(
                        f"Another process is using the kept room {room_id}.",
                        "It lets go when it exits, or leaves the room's `with` block. To share a "
                        "room between processes, use `sandroom serve`.",
                    )
                await asyncio.sleep(0.01)
            try:
                yield folder
            except BaseException:
                if folder and not self._registry.find(tenant, room_id):
                    folder.unlock()
                raise

    async def take(self, owner: Tenant, room_id: str) -> None:
        """Enters a kept room in the registry, if there is one. It starts on its first use."""
        self._refuse_if_leaving(owner.name, room_id)
        if not self._living(owner.name, room_id):
            return
        async with self._locked(owner.name, room_id) as folder:
            if folder:
                await run_to_completion(self._take(owner, folder))

    async def _take(self, owner: Tenant, folder: RoomFolder) -> None:
        stored, factory = self._read(owner.name, folder), self._parts.factory
        kept = stored.kept
        assert kept
        if not await self.claim(owner.name, stored):
            return self.remove(folder, None)
        folder.discard_disks(but=stored.disk)  # a process died in the middle of a restore
        spec, wall = identities.spec_of(kept), catalog.capabilities(stored.wall)
        record = replace(resolve(folder.id, Tenant(owner.name), spec, wall), quota=kept.quota)
        room = await factory.admit_again(owner, record, kept.generation + 1)
        identities.take_on(room, stored)
        room.stored = files = StoredFiles(self._parts, folder, stored)
        factory.register(room)
        self._sweep_at(room.id, None)

        async def open_doors() -> None:
            try:
                await self._on_taken(room)
                await files.save(room)  # before anything is named after the new generation
            except BaseException:
                await room.let_go(folder.unlock)
                raise

        await room.change(open_doors)
        room.audit.record_end("room.connected")

    async def close(self, tenant: str, room_id: str) -> bool:
        """Removes a kept room without starting it. Says whether there was one."""
        self._refuse_if_leaving(tenant, room_id)
        async with self._locked(tenant, room_id) as folder:
            if folder:
                self.remove(folder, RoomClosedError("The room is closed."))
        return bool(folder)

    def remove(self, folder: RoomFolder, why: SandroomError | None) -> None:
        """Removes a locked folder's room. With `why`, the audit log is told that it closed."""
        tenant, used = folder.tenant, {}
        if tenant:
            with suppress(SandroomError):
                if kept := self._read(tenant, folder).kept:
                    used = asdict(kept.usage)
            folder.stop_keeping()
            self._parts.records.remove(tenant, folder.id)
        folder.remove()
        self._sweep_at(folder.id, None)
        if tenant and why:
            audit = Audit(self._journal, tenant, folder.id)
            audit.record_end("room.closed", reason=why.message, **used)
        self._parts.layers.schedule_gc()

    def _sweep_one(self, folder: RoomFolder) -> bool:
        """Removes a room that no process holds, if it has expired or was not kept."""

        def verdict() -> tuple[bool, SandroomError | None]:
            if not (tenant := folder.kept_for):
                return True, None
            record = self._read(tenant, folder)
            assert record.kept
            if not _has_expired(record):
                self._sweep_at(folder.id, record.kept.expires)
            return _has_expired(record), expired(record.kept.lifetime or 0)

        if not (verdict()[0] and folder.try_lock()):
            return False
        try:
            is_over, why = verdict()  # its holder may have changed that before letting go
            if is_over:
                self.remove(folder, why)
        finally:
            folder.unlock()
        return is_over

    def sweep(self) -> None:
        """Removes expired rooms, and what dead processes left of rooms that were not kept."""
        for folder in RoomFolder.all(self._settings):
            self._sweep_room(folder.id)

    def _sweep_room(self, room_id: str) -> None:
        self._sweep_at(room_id, None)
        with logging_failure(f"Cleaning up room {room_id}"):
            self._sweep_one(RoomFolder(self._settings, room_id))

    def _sweep_at(self, room_id: str, expires: float | None) -> None:
        """Replaces a room's timer. Each has its own, so that an expiry reads no other record."""
        if timer := self._expiries.pop(room_id, None):
            timer.cancel()
        if expires:
            delay, loop = max(expires - time.time(), 0) + 1, asyncio.get_running_loop()
            self._expiries[room_id] = loop.call_later(delay, self._sweep_room, room_id)

    def stop_sweeping(self) -> None:
        while self._expiries:
            self._expiries.popitem()[1].cancel()

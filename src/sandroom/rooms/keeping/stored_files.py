"""One room's files under SANDROOM_HOME: saves an instance to them, and starts another on them."""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from sandroom.api.diagnostics import logging_failure
from sandroom.api.errors import ConflictError, SandroomError, SnapshotError
from sandroom.api.images import Contents
from sandroom.api.operations.contexts import ContextInfo
from sandroom.api.stored_rooms import InstanceState
from sandroom.api.threads import run_to_completion
from sandroom.api.units import format_size
from sandroom.linux.staging import sync
from sandroom.rooms import entrypoint
from sandroom.rooms.factory import RoomFactory
from sandroom.rooms.features.changes.entries import ContentFile
from sandroom.rooms.features.changes.tracker import SavedMount
from sandroom.rooms.keeping.identities import identity_of
from sandroom.rooms.linux_room import LinuxRoom
from sandroom.rooms.managed_room import ManagedRoom, interrupted
from sandroom.rooms.open_room import OpenLinuxRoom, OpenRoom
from sandroom.rooms.restore import next_record
from sandroom.rooms.snapshots.capturing import search_for_secrets
from sandroom.rooms.snapshots.layers import Layers
from sandroom.rooms.snapshots.manager import Snapshots
from sandroom.storage.catalog import RecordStore, StoredRoom
from sandroom.storage.disk import Disk
from sandroom.storage.room_folders import RoomFolder

_SAVE_INTERVAL = 10  # seconds; after SIGKILL, usage and network budgets are at most so old


class Parts(NamedTuple):
    factory: RoomFactory
    snapshots: Snapshots
    layers: Layers
    records: RecordStore[StoredRoom]


class Saving(NamedTuple):
    """How a room is put to disk."""

    with_memory: bool = True  # if its wall can
    is_portable: bool = False  # into layers, which another machine can be sent, even from a disk
    within_limit: bool = False  # it is refused if that would let it store more than limits.disk


def _disk_of(opened: OpenRoom | None) -> Disk | None:
    return opened.room.disk if isinstance(opened, OpenLinuxRoom) else None


def _state_of(opened: OpenLinuxRoom, mounts: dict[str, SavedMount] | None = None) -> InstanceState:
    room = opened.room
    return InstanceState(
        started_ns=room.started_ns,
        most_stored=room.most_stored,
        contexts=opened.contexts.describe(),
        mounts=msgspec.Raw(msgspec.json.encode(mounts or opened.changes.saved_state())),
        writable_usr=bool(room.config.system_layer),
        injected_files=sorted(room.injected_files),
        outputs=opened.processes.saved_outputs,
    )


def _on_its_disk(room: ManagedRoom, opened: OpenRoom, disk: Disk, below: Contents) -> StoredRoom:
    """The record of a room whose files stay where they are, which is true while it runs too."""
    assert isinstance(opened, OpenLinuxRoom)
    return StoredRoom(
        name=room.id,
        room=room.id,
        wall=room.enforced.wall,
        created=room.created,
        contents=below,
        disk=disk.name,
        instance=_state_of(opened),
    )


class StoredFiles:
    """Implements `Stored`. The folder is locked, and `record` is what it last wrote."""

    def __init__(self, parts: Parts, folder: RoomFolder, record: StoredRoom | None = None) -> None:
        self._parts = parts
        self._folder = folder
        self._record = record
        self._held_disk: Disk | None = None  # of a room that is not kept, while it sleeps
        self._writing = asyncio.Lock()
        self._saving: asyncio.Task[None] | None = None

    @property
    def contexts(self) -> list[ContextInfo]:
        return self._record.instance.contexts if self._record else []

    @property
    def has_processes(self) -> bool:
        return bool(self._record and self._record.checkpoint)

    @property
    def is_on_a_disk(self) -> bool:
        return bool(self._record and self._record.disk)

    async def _write(self, room: ManagedRoom, record: StoredRoom, *, kept: bool) -> None:
        """Replaces the record, whole or not at all. Call it with `_writing` held."""
        record = replace(record, kept=identity_of(room) if kept else None)

        async def write() -> None:
            layers = self._parts.layers
            async with layers.blob_store.in_use():
                if kept and record.captures:  # any other room ends with this process anyway
                    await asyncio.to_thread(layers.captures.make_durable, record.captures)
                await asyncio.to_thread(self._parts.records.put, room.tenant, record)
            self._record = record

        if record != self._record:
            await run_to_completion(write())

    async def save(self, room: ManagedRoom) -> None:
        async with self._writing:
            if self._record and room.is_kept and not room.why_closed:
                record, disk = self._record, _disk_of(room.opened)
                if room.opened and disk and disk.name == record.disk and not record.checkpoint:
                    record = _on_its_disk(room, room.opened, disk, record.contents)
                await self._write(room, record, kept=True)

    def _save_regularly(self, room: ManagedRoom) -> None:
        """Writes what changes too often to be written each time: usage, and budgets spent."""

        async def save() -> None:
            with logging_failure(f"Writing the record of room {room.id}"):
                await self.save(room)
            if room.opened:
                self._save_regularly(room)

        def start() -> None:
            self._saving = asyncio.create_task(save())

        room.set_timer("save", _SAVE_INTERVAL, start)

    async def _below_disk(self, opened: OpenRoom) -> Contents:
        """Returns the layers that the disk's changes lie on. Call it inside `in_use`.

        Packages are stored as one of them, since their folder is only a cache, and another install
        could give other versions, or fail.
        """
        assert isinstance(opened, OpenLinuxRoom)
        if opened.room.config.layers:
            return await self._parts.layers.lower(opened.room)
        return opened.room.exec_defaults.contents

    async def commit(self, room: ManagedRoom, opened: OpenRoom) -> None:
        if not room.spec.keep:  # its instance has all that it needs
            if room.is_kept:  # from now on a crash loses it, and must not bring this state back
                await asyncio.to_thread(self._folder.stop_keeping, durably=True)
                room.audit.record_end("room.resumed")
            room.is_kept, room.stored = False, None
            with logging_failure(f"Removing the stored files of room {room.id}"):
                await self.discard(room)
            return
        disk = _disk_of(opened)
        assert disk
        async with self._parts.snapshots.in_use(), self._writing:
            record = _on_its_disk(room, opened, disk, await self._below_disk(opened))
            try:
                await asyncio.to_thread(self._folder.keep_disk, disk)
                await self._write(room, record, kept=True)
            finally:
                with logging_failure(f"Removing an earlier disk of room {room.id}"):
                    self._folder.discard_disks(but=self._record.disk if self._record else None)
        self._save_regularly(room)

    async def keep(self, room: ManagedRoom) -> None:
        """Makes the room outlive this process. It has been committed, or is stored."""
        assert self._record
        if self._held_disk:
            await asyncio.to_thread(self._folder.keep_disk, self._held_disk)
            await self._release_disk()
        async with self._writing:
            await self._write(room, self._record, kept=True)
        await asyncio.to_thread(self._folder.keep)
        room.is_kept = True
        room.audit.record_end("room.kept")

    async def store(self, room: ManagedRoom, how: Saving) -> None:
        """Saves the room's instance, and retires it. After a failure the room runs on."""
        if not (opened := room.opened):
            return
        await room.cut_calls()
        async with self._parts.snapshots.in_use(), AsyncExitStack() as meanwhile:
            opened.room.is_being_stored = True
            meanwhile.callback(setattr, opened.room, "is_being_stored", False)
            if opened.workload:
                await meanwhile.enter_async_context(opened.workload.stopped())
                how = how._replace(with_memory=how.with_memory and opened.workload.saves_memory)
            if isinstance(opened, OpenLinuxRoom):
                if not (how.with_memory and "processes" in room.record.wall.captures):
                    config = opened.room.exec_defaults.contents.config
                    await meanwhile.enter_async_context(entrypoint.stopped(opened, config))
                await meanwhile.enter_async_context(opened.room.frozen())
                await opened.room.update_usage()  # its disk counts at this reading while it sleeps
            if disk := None if how.is_portable else _disk_of(opened):
                record = _on_its_disk(room, opened, disk, await self._below_disk(opened))
            else:
                record = await self._capture(room, opened, how)
            async with self._writing:
                await self._write(room, record, kept=room.is_kept)
            if disk and not (room.is_kept or room.why_closed or self._held_disk):
                disk.hold()
                self._held_disk = disk
            retire = partial(room.retire, interrupted("was put to sleep on disk"))
            if disk and how.with_memory and "processes" in room.record.wall.captures:
                await self._add_memory(room, opened, record, retire)
            retire()
        await room.until_retired()
        room.audit.record_end("room.shelved")

    async def _add_memory(
        self, room: ManagedRoom, opened: OpenRoom, record: StoredRoom, retire: Callable[[], None]
    ) -> None:
        """If the memory cannot be saved, as when it holds a secret's value, the files remain."""
        assert isinstance(opened, OpenLinuxRoom)
        try:
            checkpoint = await self._parts.snapshots.checkpoints.capture_last(opened, retire)
            await room.until_retired()
            state = replace(record.instance, outputs=opened.processes.saved_outputs)
            record = replace(record, checkpoint=checkpoint, instance=state)
            async with self._writing:
                await self._write(room, record, kept=room.is_kept)
        except (SandroomError, OSError) as error:
            room.audit.record_end("room.memory_lost", reason=str(error))

    async def _capture(self, room: ManagedRoom, opened: OpenRoom, how: Saving) -> StoredRoom:
        """Copies a room's files out into layers, and its memory if that can be saved."""
        state, capture = InstanceState(), self._parts.snapshots.capture
        try:
            saved = await capture(opened, with_memory=how.with_memory)
        except (SandroomError, OSError) as error:
            if not (how.with_memory and "processes" in room.record.wall.captures):
                raise
            saved = await capture(opened)
            room.audit.record_end("room.memory_lost", reason=str(error))
        if isinstance(opened, OpenLinuxRoom):
            if not saved.checkpoint:
                contents = await self._trimmed(opened.room, saved.contents, how.within_limit)
                saved = replace(saved, contents=contents)
            state = _state_of(opened, await self._save_mounts(opened))
        fields: dict[str, Any] = msgspec.structs.asdict(saved) | {
            "name": room.id,
            "created": room.created,
        }
        return StoredRoom(**fields, instance=state)

    async def _trimmed(self, room: LinuxRoom, contents: Contents, must_fit: bool) -> Contents:
        """Keeps what a room has stored by sleeping within its disk limit.

        It wakes with an empty tmpfs on top of these layers, so each sleep could add as much again.
        """
        if not (limit := room.quota.disk):
            return contents
        layers = self._parts.layers
        size = layers.captures.size_of(contents.captures)
        if room.most_stored is None:  # a folder takes space on a disk, and none in a tmpfs
            given = layers.captures.size_of(room.exec_defaults.contents.captures)
            room.most_stored = max(given + limit, size)
        if size > room.most_stored:
            try:
                contents = await layers.squashed(room.tenant, contents)
            except (SandroomError, OSError):
                if must_fit:  # at a shutdown, a copy that only saves space must not lose the room
                    raise
        if must_fit and layers.captures.size_of(contents.captures) > room.most_stored:
            raise ConflictError(
                f"The room's files have grown past its limits.disk of {format_size(limit)}, so it "
                "cannot sleep on disk again.",
                "Remove some files.",
            )
        return contents

    async def _save_mounts(self, opened: OpenLinuxRoom) -> dict[str, SavedMount] | None:
        if not any(mount.copy_on_write for mount in opened.room.spec.mounts):
            return None
        try:
            with self._folder.changes.open("w+b", buffering=0) as file:
                saved = await opened.changes.save(ContentFile(file))
                secrets = opened.room.unsavable_values
                await asyncio.to_thread(search_for_secrets, file.fileno(), secrets)
        except BaseException:
            self._folder.changes.unlink(missing_ok=True)  # it may hold a secret's value
            raise
        await asyncio.to_thread(sync, self._folder.changes)
        return saved

    async def wake(self, room: ManagedRoom) -> None:
        """Memory that cannot be restored any more, as after an upgrade, leaves the files."""
        assert self._record
        async with self._parts.snapshots.in_use():
            try:
                await self._start(room, self._record)
            except SnapshotError as error:
                if not self._record.checkpoint:
                    raise
                room.audit.record_end("room.memory_lost", reason=error.message)
                await self._start(room, replace(self._record, checkpoint=None))

    async def _start(self, room: ManagedRoom, stored: StoredRoom) -> None:
        if stored.disk:
            record = next_record(room, None)
            record = replace(
                record,
                origin=stored if stored.checkpoint else None,
                contents=None if stored.contents == Contents() else stored.contents,
                on_disk=True,
                disk_name=stored.disk,
                writable_usr=stored.instance.writable_usr,
            )
        else:
            record = next_record(room, stored)
        finish = partial(self._carry_over, stored)
        await self._parts.factory.start_again(room, record, finish, is_waking=True)

    async def _carry_over(self, stored: StoredRoom, opened: OpenRoom) -> None:
        if not isinstance(opened, OpenLinuxRoom):
            return
        state = stored.instance
        opened.room.started_ns, opened.room.most_stored = state.started_ns, state.most_stored
        opened.room.injected_files.update(state.injected_files)
        mounts = msgspec.json.decode(state.mounts, type=dict[str, SavedMount])
        opened.changes.adopt(mounts)
        if stored.checkpoint:  # the variables and the changes are in the room's memory
            opened.processes.continue_outputs(state.outputs)
            return
        opened.contexts.start_afresh(state.contexts)
        if any(mount.changes or mount.written for mount in mounts.values()):
            with self._folder.changes.open("rb", buffering=0) as file:
                await opened.changes.repeat(mounts, ContentFile(file))

    async def let_go(self, room: ManagedRoom) -> None:
        """Writes a stored room's record a last time, and unlocks it."""
        assert self._record
        async with self._writing:
            with logging_failure(f"Writing the record of room {room.id}"):
                await self._write(room, self._record, kept=True)
            await room.let_go(self._folder.unlock)

    async def _release_disk(self) -> None:
        if disk := self._held_disk:
            self._held_disk = None
            await disk.release()

    async def discard(self, room: ManagedRoom) -> None:
        async with self._writing:
            self._folder.stop_keeping()
            self._parts.records.remove(room.tenant, room.id)
            self._record = None
            self._folder.remove()
            await self._release_disk()
        self._parts.layers.schedule_gc()

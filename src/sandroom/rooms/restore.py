"""Rolls a room back to a snapshot: it keeps its identity, and gets another instance."""

from contextlib import AsyncExitStack
from functools import partial

from msgspec.structs import replace

from sandroom.api.checkpoints import FIXED_LIMITS, cannot_restore
from sandroom.api.diagnostics import logging_failure
from sandroom.api.errors import ConflictError, UnsupportedError
from sandroom.api.operations.contexts import ContextInfo
from sandroom.api.operations.snapshots import RestoreRoom
from sandroom.api.tenants import Tenant
from sandroom.rooms.factory import RoomFactory
from sandroom.rooms.managed_room import ManagedRoom
from sandroom.rooms.open_room import OpenLinuxRoom, OpenRoom
from sandroom.rooms.record import RoomRecord
from sandroom.rooms.resolve import resolve
from sandroom.rooms.snapshots.layers import Layers
from sandroom.rooms.snapshots.manager import Snapshots
from sandroom.storage.catalog import SnapshotRecord


def next_record(
    room: ManagedRoom, origin: SnapshotRecord | None, *, files_only: bool = False
) -> RoomRecord:
    """Gives the record of a room's next instance, with the limits that the room was granted."""
    # A snapshot has its image and its packages.
    spec = replace(room.spec, image=None, snapshot=None, packages=(), files_only=files_only)
    record = resolve(room.id, Tenant(room.tenant), spec, room.record.wall, origin)
    for name in FIXED_LIMITS:
        if getattr(record.spec.limits, name) != getattr(spec.limits, name):
            raise cannot_restore(f"it had another limits.{name}")
    record = replace(record, quota=room.quota, options=room.record.options)
    if record.origin and record.origin.checkpoint and not record.can_save_processes:
        raise cannot_restore("the room has a service's mounts or settings")
    return record


def refuse_workload(room: ManagedRoom, action: str) -> None:
    if room.workload:
        raise UnsupportedError(
            f"The room of a database or an agent cannot {action}.", "A database can be forked."
        )


async def _finish(contexts: list[ContextInfo], opened: OpenRoom) -> None:
    origin = opened.room.record.origin
    if origin and origin.checkpoint:
        if egress := opened.room.identity.egress:  # the snapshot may be another room's
            egress.vault.accept(origin.checkpoint.host_state.placeholders)
        if isinstance(opened, OpenLinuxRoom):
            opened.contexts.reopen(contexts)
    elif isinstance(opened, OpenLinuxRoom):
        opened.contexts.start_afresh(contexts)


class Restorer:
    def __init__(self, factory: RoomFactory, snapshots: Snapshots, layers: Layers) -> None:
        self._factory = factory
        self._snapshots = snapshots
        self._layers = layers

    async def restore(self, room: ManagedRoom, op: RestoreRoom) -> None:
        refuse_workload(room, "be restored")
        await room.change(partial(self._restore, room, op))
        if room.service:
            await room.service.until_ready()

    async def _restore(self, room: ManagedRoom, op: RestoreRoom) -> None:
        async with self._snapshots.in_use(), AsyncExitStack() as meanwhile:
            origin = await self._snapshots.find(room.tenant, op.snapshot, op.files_only)
            record = next_record(room, origin, files_only=op.files_only)
            may_lose_changes = not op.drop_changes and any(
                mount.copy_on_write for mount in room.spec.mounts
            )
            if may_lose_changes:
                await room.wake()
            contexts = room.stored.contexts if room.stored else []
            if isinstance(old := room.opened, OpenLinuxRoom):
                contexts = old.contexts.describe()
                if room.spec.mounts:  # no process may change them between a check and the start
                    await meanwhile.enter_async_context(old.room.frozen())
                if may_lose_changes and (target := await old.changes.first_unapplied()):
                    raise ConflictError(
                        f"The copy-on-write mount at {target} has changes that are not applied.",
                        "Apply them with changes().apply(), or pass drop_changes=True.",
                    )
            assert record.origin
            described = self._snapshots.describe(room.tenant, record.origin)
            await self._factory.start_again(room, record, partial(_finish, contexts))
            if room.service and room.opened:  # before it can notice that its instance has gone
                room.service.move_to(room.opened)
        room.origin = described
        if old:  # its layers may have been the last use of a removed snapshot
            old.room.when_gone(self._layers.schedule_gc)
        with logging_failure(f"Writing the record of room {room.id}"):  # only its origin is new
            await room.save()

"""Starts a room as a copy of one that is open, with the same limits and doors."""

from functools import partial

from msgspec.structs import replace

from sandroom.api.errors import ForbiddenError, UnsupportedError
from sandroom.api.specs import RoomSpec
from sandroom.api.tenants import Tenant
from sandroom.rooms.factory import RoomFactory
from sandroom.rooms.open_room import OpenLinuxRoom, OpenRoom
from sandroom.rooms.snapshots.layers import Layers
from sandroom.rooms.snapshots.manager import Snapshots


def _spec_of(parent: OpenRoom) -> RoomSpec:
    """A fork of a kept room has its files on disk too, but ends with its process."""
    spec = parent.room.spec
    return replace(spec, keep=False, storage="disk") if spec.keep else spec


class Forks:
    def __init__(self, factory: RoomFactory, snapshots: Snapshots, layers: Layers) -> None:
        self._factory = factory
        self._snapshots = snapshots
        self._layers = layers

    async def fork(self, tenant: Tenant, parent: OpenRoom) -> OpenRoom:
        """Copies the parent's memory if its wall can, and otherwise only what a snapshot holds."""
        fork: OpenRoom
        if (options := parent.room.record.options) and (options.volumes or options.binds):
            raise UnsupportedError(
                "A room with volumes or binds cannot be forked, since they are its stack's alone.",
                "Take a snapshot, which has the room's other files.",
            )
        revisions = parent.room.identity.revisions.copy()
        if isinstance(parent, OpenLinuxRoom) and parent.room.record.can_save_processes:
            fork = await self._factory.admit(tenant, lambda: self._with_memory(tenant, parent))
        else:
            fork = await self._from_snapshot(tenant, parent)
        if isinstance(parent, OpenLinuxRoom) and isinstance(fork, OpenLinuxRoom):
            # What the host changed since the parent started conflicts with the fork's changes too.
            fork.room.started_ns = parent.room.started_ns
        fork.room.identity.revisions = revisions
        parent.room.audit.record_end("room.forked", fork=fork.room.id)
        return fork

    async def _with_memory(self, tenant: Tenant, parent: OpenLinuxRoom) -> OpenRoom:
        room = parent.room
        spec = _spec_of(parent)
        spec = replace(spec, packages=()) if room.config.on_disk else spec
        record = self._factory.resolve(tenant, spec)
        if record.spec.limits != room.spec.limits:
            raise ForbiddenError("The room is above this tenant's ceilings, as they are now.")
        async with self._snapshots.in_use():
            contents, restore_source = await self._snapshots.checkpoints.save_for_fork(parent)
            record = replace(record, contents=contents)
            fork = await self._factory.start(tenant, record, restore_source)
            # Nothing is awaited before this, so no connection of the fork has been served yet.
            if (theirs := room.identity.egress) and (own := fork.room.identity.egress):
                own.addresses.adopt(theirs.addresses.names)
        if room.config.on_disk:
            fork.room.when_gone(self._layers.schedule_gc)
        unsaved = self._snapshots.new_record(room)
        fork.room.identity.origin = self._snapshots.describe(tenant.name, unsaved, with_memory=True)
        return fork

    async def _from_snapshot(self, tenant: Tenant, parent: OpenRoom) -> OpenRoom:
        """Forks through an unrecorded snapshot, whose layers go with the last room to use them."""
        spec = replace(_spec_of(parent), image=None, snapshot=None, files_only=False, packages=())
        async with self._snapshots.in_use():
            origin = await self._snapshots.capture(parent)
            finish = partial(_copy_mount_changes, parent)
            fork = await self._factory.create(tenant, spec, origin, finish=finish)
        fork.room.when_gone(self._layers.schedule_gc)
        return fork


async def _copy_mount_changes(parent: OpenRoom, fork: OpenRoom) -> None:
    """Copies the changes in copy-on-write mounts, which a snapshot leaves out."""
    if not any(mount.copy_on_write for mount in fork.room.spec.mounts):
        return
    assert isinstance(parent, OpenLinuxRoom) and isinstance(fork, OpenLinuxRoom)
    fork.room.started_ns = parent.room.started_ns  # before its tracker is made, which reads that
    parent.room.hold()
    try:
        await parent.changes.copy_to(fork.changes)
    finally:
        parent.room.release()

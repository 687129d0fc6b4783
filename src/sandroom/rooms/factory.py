"""Makes rooms: admit the request, resolve it, launch it, register it, and open its doors."""

import os
import signal
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from msgspec.structs import replace

from sandroom.api.audit import Audit
from sandroom.api.diagnostics import logger
from sandroom.api.errors import ConflictError, RoomClosedError, SandroomError, UnsupportedError
from sandroom.api.images import Contents
from sandroom.api.results import State
from sandroom.api.specs import PRIVATE_FOLDER, Network, RoomSpec
from sandroom.api.tenants import Tenant
from sandroom.rooms.admission import Admission
from sandroom.rooms.identity import Reporting, RoomIdentity
from sandroom.rooms.launch import Launcher
from sandroom.rooms.managed_room import ManagedRoom
from sandroom.rooms.open_room import OpenLinuxRoom, OpenRoom
from sandroom.rooms.provision import apply_image_defaults
from sandroom.rooms.record import RoomRecord
from sandroom.rooms.registry import Registry
from sandroom.rooms.resolve import Defaults, choose_wall, resolve
from sandroom.rooms.run_store import RunStore
from sandroom.rooms.usage_counter import UsageCounter
from sandroom.walls import catalog
from sandroom.walls.capabilities import Capabilities

if TYPE_CHECKING:
    from sandroom.rooms.disk_ceilings import DiskCeilings
    from sandroom.rooms.snapshots.checkpoints import RestoreSource
    from sandroom.rooms.snapshots.layers import Layers
    from sandroom.rooms.snapshots.manager import Snapshots
    from sandroom.storage.catalog import SnapshotRecord
    from sandroom.walls.options import RuntimeOptions

Opened = TypeVar("Opened", bound=OpenRoom)
Finish = Callable[[OpenRoom], Awaitable[None]]  # completes a new instance's files and state


class RoomFactory:
    """Creates rooms. `snapshots` and `layers` are functions, since a plain room loads neither."""

    def __init__(
        self,
        *,
        default_wall: Capabilities,
        id_prefix: str,
        admission: Admission,
        launcher: Launcher,
        registry: Registry,
        store: RunStore,
        usage: UsageCounter,
        snapshots: "Callable[[], Snapshots]",
        layers: "Callable[[], Layers]",
        open_databases: Callable[[OpenLinuxRoom], Awaitable[None]],
        disk_ceilings: "Callable[[], DiskCeilings]",
        keep: Callable[[ManagedRoom], Awaitable[None]],
        on_state: Callable[[str, State], None],
    ) -> None:
        self._default_wall = default_wall
        self._id_prefix = id_prefix
        self._admission = admission
        self._launcher = launcher
        self._registry = registry
        self._store = store
        self._usage = usage
        self._snapshots = snapshots
        self._layers = layers
        self._open_databases = open_databases
        self._disk_ceilings = disk_ceilings
        self._keep = keep
        self._on_state = on_state

    def resolve(
        self,
        tenant: Tenant,
        spec: RoomSpec,
        origin: "SnapshotRecord | None" = None,
        defaults: Defaults | None = None,
    ) -> RoomRecord:
        room_id = self._id_prefix + os.urandom(8).hex()
        return resolve(room_id, tenant, spec, self._default_wall, origin, defaults)

    def linux_wall(self, tenant: Tenant, asked: str | None, purpose: str) -> str:
        """Names the wall for work that runs programs. `purpose` completes "cannot ..."."""
        if asked is not None and not catalog.capabilities(asked).runs_programs:
            raise UnsupportedError(f"The {asked} wall cannot {purpose}.", "Leave wall= out.")
        return choose_wall(asked, self._default_wall, tenant.policy).name

    async def create(
        self,
        tenant: Tenant,
        spec: RoomSpec,
        origin: "SnapshotRecord | None" = None,
        defaults: Defaults | None = None,
        finish: Finish | None = None,
    ) -> OpenRoom:
        """Admits and starts a room.

        `origin` takes the place of spec.snapshot, and the caller must keep its layers from being
        collected meanwhile.
        """
        start = partial(self._create, tenant, spec, origin, defaults, finish)
        return await self.admit(tenant, start)

    async def create_internal(
        self,
        tenant: Tenant,
        spec: RoomSpec,
        defaults: Defaults | None = None,
        contents: Contents | None = None,
        options: "RuntimeOptions | None" = None,
    ) -> OpenLinuxRoom:
        """Opens a room for Sandroom's own work, such as a build. The cap on rooms leaves it out."""
        self._store.sweep_once()
        record = self.resolve(tenant, spec, None, defaults)
        record = replace(record, contents=contents, is_internal=True, options=options)
        opened = await self.start(tenant, record)
        assert isinstance(opened, OpenLinuxRoom)
        return opened

    async def admit(self, tenant: Tenant, start: Callable[[], Awaitable[Opened]]) -> Opened:
        """Takes a slot under the caps, and holds it until the room that `start` gives is gone."""
        asked = time.perf_counter()
        waited = await self._admission.enter(tenant.name, tenant.policy)
        seconds = round(time.perf_counter() - asked, 6)
        try:
            opened = await start()
        except BaseException:
            self._admission.leave(tenant.name)
            raise
        opened.room.identity.when_gone(partial(self._admission.leave, tenant.name))
        if waited:
            logger.debug("Room %s waited %.3f s for its place", opened.room.id, seconds)
            opened.room.audit.record_end("room.queued", seconds=seconds)
        return opened

    async def _create(
        self,
        tenant: Tenant,
        spec: RoomSpec,
        origin: "SnapshotRecord | None",
        defaults: Defaults | None,
        finish: Finish | None,
    ) -> OpenRoom:
        self._store.sweep_once()
        # The collector must leave the layers alone until the room holds them.
        async with AsyncExitStack() as layers_in_use:
            if spec.snapshot is not None and not origin:
                await layers_in_use.enter_async_context(self._snapshots().in_use())
                origin = await self._snapshots().find(tenant.name, spec.snapshot, spec.files_only)
            record = self.resolve(tenant, spec, origin, defaults)
            if spec.image is not None:
                image = self._launcher.open_image(tenant.name, spec.image)
                record = replace(record, contents=await layers_in_use.enter_async_context(image))
            return await self.start(tenant, record, finish=finish)

    def _new_room(self, tenant: Tenant, record: RoomRecord, generation: int = 0) -> ManagedRoom:
        """Makes a room that has no instance yet, and is not registered."""
        logger.debug("Room %s was granted %r", record.id, record)
        reporting = Reporting(
            audit=Audit(self._store.journal.append, record.tenant, record.id, generation),
            on_usage=partial(self._usage.add, record.tenant, record.wall.name),
            on_state=self._on_state,
        )
        return ManagedRoom(record, reporting, tenant.policy, generation)

    async def admit_again(self, tenant: Tenant, record: RoomRecord, generation: int) -> ManagedRoom:
        """Gives a slot to a room that another process has kept.

        The tenant's cap counts it but cannot refuse it, since it was admitted under that once.
        """
        self._store.sweep_once()
        await self._admission.enter(tenant.name, None)
        room = self._new_room(tenant, record, generation)
        room.when_gone(partial(self._admission.leave, tenant.name))
        return room

    def register(self, room: ManagedRoom) -> None:
        room.when_gone(self._usage.write)
        self._registry.add(room)

    async def start(
        self,
        tenant: Tenant,
        record: RoomRecord,
        memory: "RestoreSource | None" = None,
        finish: Finish | None = None,
    ) -> OpenRoom:
        """Starts a new room, and gets it ready. After a failure it is closed.

        `memory` is that of a room which is being forked.
        """
        room = self._new_room(tenant, record)
        room.mount_sources = {m.source: os.path.realpath(m.source) for m in record.spec.mounts}
        opened, memory = await self._launch(room, record, memory)
        room.install(opened)
        self.register(room)
        room.hold()
        try:
            if record.origin:
                room.origin = self._snapshots().describe(room.tenant, record.origin)
            for secret in record.spec.secrets.values():
                if secret.value:  # a fork of a kept room may still lack it
                    room.audit.hide(secret.value)
            room.audit.record("room.created", wall=room.enforced.wall, **record.spec.doors())
            if record.spec.labels:
                room.audit.record_labels(record.spec.labels)
            await self._set_up(room, opened, memory)
            if finish:
                await finish(opened)
            await _run_entrypoint(opened, memory)
            if record.spec.keep:
                await self._keep(room)
        except BaseException:
            await room.close()
            raise
        room.release()
        _continue_processes(opened, memory)
        return opened

    async def start_again(
        self, room: ManagedRoom, record: RoomRecord, finish: Finish, *, is_waking: bool = False
    ) -> None:
        """Gives a room a new instance. After a failure, the room is as it was.

        Call it inside `room.change`. `finish` gets the instance once its doors are open.
        """
        _check_again(room)
        opened, memory = await self._launch(room, record)
        try:
            await self._set_up(room, opened, memory)
            await finish(opened)
            try:
                await _run_entrypoint(opened, memory)
            except SandroomError as error:
                if not is_waking or opened.room.why_closed:
                    raise
                # Otherwise its files could never be reached again, to be saved or put right.
                room.audit.record_end("entrypoint.failed", reason=error.message)
            if room.stored:
                await room.stored.commit(room, opened)
        except BaseException:
            room.abandon(opened, RoomClosedError("The room did not start."))
            raise
        room.install(opened)
        _continue_processes(opened, memory)

    async def _launch(
        self, room: ManagedRoom, record: RoomRecord, memory: "RestoreSource | None" = None
    ) -> "tuple[OpenRoom, RestoreSource | None]":
        """Starts an instance. If that is from saved memory, its processes are still frozen."""
        with ExitStack() as held:
            if record.contents:  # so that they count even after their snapshot is removed
                held.push(self._layers().count(room.tenant, record.contents.blobs))
            opened, memory = await self._start_instance(room, record, memory)
            opened.room.when_gone(held.pop_all().close)
        if room.policy:
            tenant, name = room.tenant, f"memory {room.id}"
            opened.room.count_memory = lambda size: self._layers().count(tenant, (), {name: size})
        return opened, memory

    async def _start_instance(
        self, room: ManagedRoom, record: RoomRecord, memory: "RestoreSource | None"
    ) -> "tuple[OpenRoom, RestoreSource | None]":
        def open_installer(spec: RoomSpec, defaults: Defaults) -> Awaitable[OpenLinuxRoom]:
            """Installing a package runs its code, which gets no weaker a wall than the room's."""
            tenant = Tenant(room.tenant, room.policy)
            return self.create_internal(tenant, replace(spec, wall=record.wall.name), defaults)

        if not record.wall.runs_programs:
            return await self._launcher.start_isolate(record, room), None
        if not memory:
            config = await self._launcher.configure(record, open_installer)
            if not (record.origin and record.origin.checkpoint):
                opened = await self._launcher.start(record, config, room)
                opened.room.lost_variables = bool(record.origin and record.origin.had_variables)
                return opened, None
            memory = await self._launcher.load_checkpoint(record, config)
        return await self._launcher.restore(record, memory, room), memory

    async def _set_up(
        self, managed: ManagedRoom, opened: OpenRoom, memory: "RestoreSource | None"
    ) -> None:
        """Gets a new instance ready, with the room's doors as they are now."""
        room, record = opened.room, opened.room.record
        if isinstance(opened, OpenLinuxRoom):
            if opened.room.disk and managed.policy:
                await self._disk_ceilings().add(managed, opened.room.disk, room.when_gone)
            opened.room.instance.connection.on_lookup = partial(_look_up, room.identity)
            if record.origin and record.origin.addresses:
                from sandroom.rooms.doors.network import egress_of

                egress_of(room.identity).addresses.adopt(record.origin.addresses)
            if memory:
                await memory.adopt_processes(opened)
            is_new = not (memory or record.disk_name)
            has_mounts = opened.room.config.mounts or (
                record.options and record.options.changes_mounts
            )
            opened.room.has_only_image_files = is_new and not has_mounts
            if record.options:
                from sandroom.rooms import runtime_options

                await runtime_options.set_up(opened.room, record.options)
            if record.contents:
                await apply_image_defaults(opened.room, record.spec.env, is_new)
            # The host's system has a sudo that refuses already.
            if room.spec.sudo or (opened.room.config.own_system and not record.is_internal):
                from sandroom.rooms.features import sudo

                await sudo.set_up_for_spec(opened.room, managed.policy)
        await self._open_doors(opened, room.spec)
        if isinstance(opened, OpenLinuxRoom):
            opened.room.has_only_image_files = False
            if record.options and record.options.read_only:
                await runtime_options.make_root_read_only(opened)
        if room.why_closed:
            raise room.why_closed
        logger.debug("Room %s is ready, with its doors open", room.id)

    async def _open_doors(self, opened: OpenRoom, spec: RoomSpec) -> None:
        if spec.network or spec.secrets:
            for name, secret in spec.secrets.items():
                opened.network.set_secret(name, secret)
            await opened.network.set_network(spec.network or Network())
        if isinstance(opened, OpenLinuxRoom):  # an isolate gets its functions as it starts
            if spec.functions:
                from sandroom.rooms.doors.functions import FunctionDoor

                await FunctionDoor(opened.room).open()
            if spec.databases:
                await self._open_databases(opened)


def _look_up(room: RoomIdentity, name: bytes, answer: Callable[[bytes], None]) -> None:
    from sandroom.rooms.doors.network import look_up  # which most rooms never need

    look_up(room, name, answer)


def _check_again(room: ManagedRoom) -> None:
    """Checks a room's grants against the host and its tenant's policy, as they are now."""
    choose_wall(room.record.wall.name, room.record.wall, room.policy)
    if room.policy and room.spec.sudo is True:
        room.policy.check_sudo()
    for mount in room.spec.mounts:
        # A database's only mount is PostgreSQL, which Sandroom has installed.
        is_own = room.workload or mount.target.startswith(f"{PRIVATE_FOLDER}/")
        if room.policy and not is_own:
            room.policy.check_host_path(mount.source, writable=mount.writable)
        # The room itself can have put a symlink there, through a writable mount further up.
        granted = room.mount_sources[mount.source]
        if os.path.realpath(mount.source) != granted:
            raise ConflictError(
                f"The mount source {mount.source} no longer leads to {granted}.",
                "Put it back, or close the room.",
            )


async def _run_entrypoint(opened: OpenRoom, memory: "RestoreSource | None") -> None:
    """Runs the image's entrypoint, if that was asked for and did not come with saved memory."""
    if not opened.room.spec.entrypoint:
        return
    assert isinstance(opened, OpenLinuxRoom)
    if not opened.processes.ran_entrypoint:
        from sandroom.rooms import entrypoint

        _continue_processes(opened, memory)
        await entrypoint.run(opened, opened.room.exec_defaults.contents.config)


def _continue_processes(opened: OpenRoom, memory: "RestoreSource | None") -> None:
    """Lets restored processes go on, now that the room's doors are open."""
    if memory:
        assert isinstance(opened, OpenLinuxRoom)
        opened.room.instance.connection.signal_room(signal.SIGCONT)

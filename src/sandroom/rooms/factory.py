"""Makes rooms: admit the request, resolve it, launch it, register it, and open its doors."""

import os
import signal
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from msgspec.structs import replace

from sandroom.api.audit import Audit
from sandroom.api.diagnostics import logger
from sandroom.api.errors import UnsupportedError
from sandroom.api.images import Contents
from sandroom.api.results import State
from sandroom.api.specs import Network, RoomSpec
from sandroom.api.tenants import Tenant
from sandroom.rooms.admission import Admission
from sandroom.rooms.launch import Launcher
from sandroom.rooms.open_room import OpenLinuxRoom, OpenRoom
from sandroom.rooms.provision import apply_image_defaults
from sandroom.rooms.record import RoomRecord
from sandroom.rooms.registry import Registry
from sandroom.rooms.resolve import Defaults, choose_wall, resolve
from sandroom.rooms.room import Reporting
from sandroom.rooms.run_store import RunStore
from sandroom.rooms.usage_counter import UsageCounter
from sandroom.walls import catalog
from sandroom.walls.capabilities import Capabilities

if TYPE_CHECKING:
    from sandroom.rooms.snapshots.checkpoints import RestoreSource
    from sandroom.rooms.snapshots.manager import Snapshots
    from sandroom.storage.catalog import SnapshotRecord

Opened = TypeVar("Opened", bound=OpenRoom)


class RoomFactory:
    """Creates rooms. `snapshots` is a function, since a plain room never loads that module."""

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
        open_databases: Callable[[OpenLinuxRoom], Awaitable[None]],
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
        self._open_databases = open_databases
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
    ) -> OpenRoom:
        """Admits and starts a room.

        `origin` takes the place of spec.snapshot, and the caller must keep its layers from being
        collected meanwhile.
        """
        return await self.admit(tenant, partial(self._create, tenant, spec, origin, defaults))

    async def create_internal(
        self,
        tenant: Tenant,
        spec: RoomSpec,
        defaults: Defaults | None = None,
        contents: Contents | None = None,
    ) -> OpenLinuxRoom:
        """Opens a room for Sandroom's own work, such as a build. The cap on rooms leaves it out."""
        self._store.sweep_once()
        record = replace(self.resolve(tenant, spec, None, defaults), contents=contents)
        return await self._start_linux(tenant, record)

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
        opened.room.when_gone(partial(self._admission.leave, tenant.name))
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
    ) -> OpenRoom:
        self._store.sweep_once()
        # The collector must leave the layers alone until the room holds them.
        async with AsyncExitStack() as layers_in_use:
            if spec.snapshot is not None and not origin:
                await layers_in_use.enter_async_context(self._snapshots().in_use())
                origin = await self._snapshots().find(tenant.name, spec.snapshot, spec.files_only)
            record = self.resolve(tenant, spec, origin, defaults)
            if not record.wall.runs_programs:
                opened = await self._launcher.start_isolate(record, self._reporting(record))
                return await self._set_up(opened)
            if spec.image is not None:
                image = self._launcher.open_image(tenant.name, spec.image)
                record = replace(record, contents=await layers_in_use.enter_async_context(image))
            return await self._start_linux(tenant, record)

    def _reporting(self, record: RoomRecord) -> Reporting:
        logger.debug("Room %s was granted %r", record.id, record)
        return Reporting(
            audit=Audit(self._store.journal.append, record.tenant, record.id),
            on_usage=partial(self._usage.add, record.tenant, record.wall.name),
            on_state=self._on_state,
        )

    async def _start_linux(self, tenant: Tenant, record: RoomRecord) -> OpenLinuxRoom:
        def open_installer(spec: RoomSpec, defaults: Defaults) -> Awaitable[OpenLinuxRoom]:
            """Installing a package runs its code, which gets no weaker a wall than the room's."""
            return self.create_internal(tenant, replace(spec, wall=record.wall.name), defaults)

        config = await self._launcher.configure(record, open_installer)
        if record.origin and record.origin.checkpoint:
            return await self.restore(record, await self._launcher.load_checkpoint(record, config))
        opened = await self._launcher.start(record, config, self._reporting(record))
        opened.room.lost_variables = bool(record.origin and record.origin.had_variables)
        return await self._set_up(opened)

    async def restore(self, record: RoomRecord, restore_source: "RestoreSource") -> OpenLinuxRoom:
        """Starts a room from saved memory. Its processes go on only once its doors are open."""
        opened = await self._launcher.restore(record, restore_source, self._reporting(record))
        await self._set_up(opened, restore_source)
        opened.room.instance.connection.signal_room(signal.SIGCONT)
        return opened

    async def _set_up(
        self, opened: Opened, restore_source: "RestoreSource | None" = None
    ) -> Opened:
        """Registers a room that has started, and gets it ready. After a failure it is closed."""
        room, record = opened.room, opened.room.record
        room.when_gone(self._usage.write)
        self._registry.add(opened)
        room.hold()
        try:
            if record.origin:
                room.origin = self._snapshots().describe(room.tenant, record.origin)
            if isinstance(opened, OpenLinuxRoom):
                if restore_source:
                    await restore_source.adopt_processes(opened)
                if record.contents:
                    await apply_image_defaults(opened.room, record.spec.env, not restore_source)
            await self._open_doors(opened, record.spec)
            if room.why_closed:
                raise room.why_closed
        except BaseException:
            await room.close()
            raise
        room.release()
        logger.debug("Room %s is ready, with its doors open", room.id)
        return opened

    async def _open_doors(self, opened: OpenRoom, spec: RoomSpec) -> None:
        room = opened.room
        for secret in spec.secrets.values():
            room.audit.hide(secret.value)
        room.audit.record("room.created", wall=room.enforced.wall, **spec.doors())
        if spec.network or spec.secrets:
            for name, secret in spec.secrets.items():
                opened.network.set_secret(name, secret)
            await opened.network.set_network(spec.network or Network())
        if isinstance(opened, OpenLinuxRoom):  # an isolate gets its functions as it starts
            if spec.functions:
                from sandroom.rooms.doors.functions import FunctionDoor

                await FunctionDoor(opened.room, spec.functions).open()
            if spec.databases:
                await self._open_databases(opened)

"""Creates rooms, knows whose they are, and ends them."""

import asyncio
import os
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from functools import cached_property, partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from msgspec.structs import asdict, replace

from sandroom.api.audit import Audit
from sandroom.api.errors import (
    ForbiddenError,
    InvalidRequestError,
    NotFoundError,
    RoomClosedError,
    RoomLostError,
    SandroomError,
    UnsupportedError,
    WallUnavailableError,
)
from sandroom.api.failures import logging_failure
from sandroom.api.images import Contents
from sandroom.api.isolate_specs import isolate_quota
from sandroom.api.limits import Quota
from sandroom.api.metering import RateCard
from sandroom.api.results import Enforced, RoomInfo, Snapshot, State, Usage
from sandroom.api.settings import Settings
from sandroom.api.specs import Network, RoomSpec
from sandroom.api.tenants import TenantPolicy, choose_wall
from sandroom.rooms.admission import Admission
from sandroom.rooms.linux_room import LinuxRoom
from sandroom.rooms.provision import launch_config, settle_in, shortcomings
from sandroom.rooms.records import Records
from sandroom.rooms.room import Deed, LiveRoom
from sandroom.rooms.usage_counter import UsageCounter
from sandroom.rooms.walls import GUEST_WALLS, LinuxWalls, check_wall_options
from sandroom.storage import package_users
from sandroom.walls.driver import LaunchConfig, LinuxDriver

if TYPE_CHECKING:
    from sandroom.api.checkpoints import Checkpoint
    from sandroom.rooms.snapshots.checkpoints import Resumption
    from sandroom.rooms.snapshots.layers import Layers
    from sandroom.rooms.snapshots.manager import Snapshots
    from sandroom.storage.catalog import SnapshotRecord

Room = TypeVar("Room", bound=LiveRoom)
Part = TypeVar("Part")
_REMEMBERED_CLOSED = 1024
_HOST = Contents()


class _Remains(NamedTuple):
    info: RoomInfo
    usage: Usage
    why_closed: SandroomError


def _enforced(name: str, wall: LinuxDriver, quota: Quota, contents: Contents) -> Enforced:
    guarantees = wall.guarantees
    limits = {key: value for key, value in asdict(quota).items() if key not in ("gas", "explicit")}
    return Enforced(
        wall=name,
        **limits,
        mechanisms=dict(guarantees.mechanisms),
        root_user=guarantees.root_user,
        warnings=(*guarantees.warnings, *shortcomings(wall, contents)),
    )


class Engine:
    """Lives on one event loop, whose thread must outlast its rooms."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.records = Records(settings)
        self.walls = LinuxWalls(settings, self.records.run.folder)
        self.id_prefix = "rm-"
        self._swept = False
        self._parts: dict[Any, Any] = {}
        self.on_close: list[Callable[[], Awaitable[None]]] = []  # run once the rooms are gone
        # Doors that a layer above provides. They open before a restored room's processes go on.
        self.door_openers: list[Callable[[LiveRoom], Awaitable[None]]] = []
        self.on_state_change: Callable[[str, State], None] = lambda room, state: None
        self._rooms: dict[str, LiveRoom] = {}
        # By tenant, so that a busy one cannot push out what another may still ask about.
        self._closed: defaultdict[str, dict[str, _Remains]] = defaultdict(dict)
        self.admission = Admission(settings.max_rooms)
        self.policy: dict[str, TenantPolicy] = {}  # a tenant with none may do anything
        self.usage_counter = UsageCounter(self.records.journal.append)
        self.rates: RateCard | None = None

    @cached_property
    def layers(self) -> "Layers":
        from sandroom.rooms.snapshots.layers import Layers

        return Layers(self.settings, self.walls)

    @cached_property
    def snapshots(self) -> "Snapshots":
        from sandroom.rooms.snapshots.manager import Snapshots

        return Snapshots(self.settings, self.layers)

    def part(self, kind: Callable[["Engine"], Part]) -> Part:
        """What a layer above keeps for each engine, made on first use."""
        if kind not in self._parts:
            self._parts[kind] = kind(self)
        part: Part = self._parts[kind]
        return part

    async def create(
        self, tenant: str, spec: RoomSpec, origin: "SnapshotRecord | None" = None
    ) -> LiveRoom:
        """`origin` takes the place of spec.snapshot. Something must keep its layers meanwhile."""
        return await self._admit(tenant, lambda: self._open(tenant, spec, origin))

    async def _admit(self, tenant: str, start: Callable[[], Awaitable[LiveRoom]]) -> LiveRoom:
        asked = time.perf_counter()
        waited = await self.admission.enter(tenant, self.policy.get(tenant))
        seconds = round(time.perf_counter() - asked, 6)
        try:
            room = await start()
        except BaseException:
            self.admission.leave(tenant)
            raise
        room.when_gone(partial(self.admission.leave, tenant))
        if waited:
            room.audit.record_end("room.queued", seconds=seconds)
        return room

    async def fork(self, room: LiveRoom) -> LiveRoom:
        if isinstance(room, LinuxRoom) and room.enforced.wall in GUEST_WALLS:
            fork = await self._admit(room.tenant, lambda: self._fork_with_memory(room))
        else:
            spec = replace(room.spec, image=None, snapshot=None, files_only=False, packages=())
            async with self.snapshots.at_work():
                origin = await self.snapshots.capture(room, durable=False)
                fork = await self.create(room.tenant, spec, origin)
            fork.when_gone(self.layers.tidy_soon)
            await self._copy_mount_changes(room, fork)
        # What the host changed since the first room started conflicts with the fork's changes too.
        fork.started_ns = room.started_ns
        room.audit.record_end("room.forked", fork=fork.id)
        return fork

    async def _copy_mount_changes(self, room: LiveRoom, fork: LiveRoom) -> None:
        if any(mount.copy_on_write for mount in room.spec.mounts):
            from sandroom.rooms.features.changes.tracker import Changes

            assert isinstance(room, LinuxRoom) and isinstance(fork, LinuxRoom)
            room.hold()
            try:
                await room.part(Changes).copy_to(fork)
            except BaseException:
                await fork.close()
                raise
            finally:
                room.release()

    async def _fork_with_memory(self, room: LinuxRoom) -> LiveRoom:
        from sandroom.rooms.snapshots.checkpoints import freeze

        spec = self.granted(room.tenant, room.spec)
        if spec.limits != room.spec.limits:
            raise ForbiddenError("The room is above this tenant's ceilings, as they are now.")
        async with room.paused():
            resumption = await freeze(room)
        origin = self.snapshots.describe(room.tenant, self.snapshots.blank(room), with_memory=True)
        return await self._move_in(
            room.tenant, spec, room.quota, room.exec_defaults.contents, origin, resumption
        )

    def _deed(
        self,
        tenant: str,
        spec: RoomSpec,
        quota: Quota,
        enforced: Enforced,
        origin: Snapshot | None,
    ) -> Deed:
        room_id = self.id_prefix + os.urandom(8).hex()
        audit = Audit(self.records.journal.append, tenant, room_id)
        report = partial(self.usage_counter.add, tenant, enforced.wall)
        return Deed(room_id, tenant, quota, enforced, audit, spec.env, spec, origin, report)

    def sweep_once(self) -> None:
        if not self._swept:
            self._swept = True
            self.records.sweep()

    def wall_for(
        self, tenant: str, asked: str | None, origin: "SnapshotRecord | None" = None
    ) -> str:
        """A snapshot keeps its wall, except that a container's moves to the default one."""
        default = origin.wall if origin and origin.wall != "container" else self.settings.wall
        return choose_wall(asked, default, self.policy.get(tenant))

    def linux_wall_for(self, tenant: str, asked: str | None, purpose: str) -> str:
        if asked == "isolate":
            raise UnsupportedError(f"The isolate wall cannot {purpose}.", "Leave wall= out.")
        return self.wall_for(tenant, asked)

    def granted(self, tenant: str, spec: RoomSpec) -> RoomSpec:
        """Gives the spec with its wall chosen, and its limits under the tenant's ceilings."""
        spec = replace(spec, wall=self.wall_for(tenant, spec.wall))
        if not (policy := self.policy.get(tenant)):
            return spec
        assert spec.wall
        quota = isolate_quota(spec.limits) if spec.wall == "isolate" else spec.limits.resolve()
        return replace(spec, limits=policy.fit_limits(spec.limits, quota, spec.wall))

    async def _open(self, tenant: str, spec: RoomSpec, origin: "SnapshotRecord | None") -> LiveRoom:
        self.sweep_once()
        if spec.snapshot is not None and not origin:
            async with self.snapshots.at_work():
                origin = await self.snapshots.find(tenant, spec.snapshot, spec.files_only)
                return await self._open(tenant, spec, origin)
        wall = self.wall_for(tenant, spec.wall, origin)
        check_wall_options(wall, spec)
        if origin and (wall == "isolate") != bool(origin.memory):
            raise InvalidRequestError(
                f"A snapshot from the {origin.wall} wall cannot start on the {wall} wall.",
                "Leave wall= out.",
            )
        if origin and origin.checkpoint and (spec.files_only or wall != origin.wall):
            origin = replace(origin, checkpoint=None)
        elif origin and origin.checkpoint:
            from sandroom.rooms.snapshots.checkpoints import shaped

            spec = shaped(spec, origin.checkpoint.shape)
        spec = self.granted(tenant, replace(spec, wall=wall))
        if wall == "isolate":
            return await self._open_isolate(tenant, spec, origin)
        if spec.image is not None:
            from sandroom.rooms.snapshots.images import open_image

            async with self.layers.blob_store.in_use():
                contents = await open_image(self.layers, tenant, spec.image)
                return await self._open_linux(tenant, spec, {}, contents)
        contents = origin.contents if origin else _HOST
        return await self._open_linux(tenant, spec, {}, contents, origin)

    async def _open_isolate(
        self, tenant: str, spec: RoomSpec, origin: "SnapshotRecord | None"
    ) -> LiveRoom:
        await asyncio.to_thread(import_module, "sandroom.walls.isolate.runtime")  # it is slow
        from sandroom.rooms.isolate_room import IsolateRoom, enforced

        quota, blob = isolate_quota(spec.limits), origin and origin.memory
        deed = self._deed(
            tenant,
            spec,
            quota,
            enforced(quota),
            self.snapshots.describe(tenant, origin) if origin else None,
        )
        read = (lambda: self.layers.blob_store.checked(blob).read_bytes()) if blob else None
        return await self._provision(await IsolateRoom.start(deed, read), spec)

    async def open_for_work(
        self,
        tenant: str,
        spec: RoomSpec,
        defaults: Mapping[str, object],
        contents: Contents = _HOST,
    ) -> LinuxRoom:
        """Opens a room for Sandroom's own work, such as a build. The cap on rooms leaves it out.

        `defaults` are fields of the quota, for the limits that the spec does not state.
        """
        unstated = {name: most for name, most in defaults.items() if not getattr(spec.limits, name)}
        if policy := self.policy.get(tenant):
            unstated = policy.under_ceilings(unstated)
        return await self._open_linux(tenant, self.granted(tenant, spec), unstated, contents)

    async def _open_linux(
        self,
        tenant: str,
        spec: RoomSpec,
        limits: Mapping[str, object],
        contents: Contents,
        origin: "SnapshotRecord | None" = None,
    ) -> LinuxRoom:
        assert spec.wall
        wall, _ = await self.walls.get(spec.wall)
        quota, checkpoint = replace(spec.limits.resolve(), **limits), origin and origin.checkpoint
        contents = checkpoint.base if checkpoint else contents

        def open_room(own: RoomSpec, own_limits: Mapping[str, object]) -> Awaitable[LinuxRoom]:
            """Installing a package runs its code, which gets no weaker a wall than the room's."""
            return self.open_for_work(tenant, replace(own, wall=spec.wall), own_limits)

        writable_usr = checkpoint.shape.writable_usr if checkpoint else None
        config = await launch_config(
            self.settings, wall, spec, quota, contents, open_room, writable_usr
        )
        for layer in filter(None, (*config.layers, config.system_layer)):
            package_users.add(layer, tenant)
        if config.preload or spec.wall in GUEST_WALLS:
            config = replace(config, tenant=tenant)
        if contents is not _HOST:
            config = replace(config, trees=await self.layers.trees(contents))
        described = self.snapshots.describe(tenant, origin) if origin else None
        if checkpoint:
            return await self._restore(tenant, spec, quota, described, checkpoint, config)
        room = await self._move_in(tenant, spec, quota, contents, described, config)
        room.lost_variables = bool(origin and origin.had_variables)
        return room

    async def _restore(
        self,
        tenant: str,
        spec: RoomSpec,
        quota: Quota,
        origin: Snapshot | None,
        checkpoint: "Checkpoint",
        config: LaunchConfig,
    ) -> LinuxRoom:
        from sandroom.rooms.snapshots.checkpoints import refusal
        from sandroom.walls.jail.driver import JailDriver

        assert spec.wall
        wall, _ = await self.walls.get(spec.wall)
        if not isinstance(wall, JailDriver):
            raise refusal("its wall has no memory to restore")
        resumption = await self.snapshots.checkpoints.resumption(checkpoint, wall, config)
        try:
            return await self._move_in(tenant, spec, quota, checkpoint.base, origin, resumption)
        except WallUnavailableError as error:
            raise refusal(error.message.removesuffix(".")) from None

    async def _move_in(
        self,
        tenant: str,
        spec: RoomSpec,
        quota: Quota,
        contents: Contents,
        origin: Snapshot | None,
        source: "LaunchConfig | Resumption",
    ) -> LinuxRoom:
        assert spec.wall
        wall, pool = await self.walls.get(name := spec.wall)
        config = source if isinstance(source, LaunchConfig) else source.config
        deed = self._deed(tenant, spec, quota, _enforced(name, wall, quota, contents), origin)
        deed, asked_ns = (
            deed._replace(env={**wall.environment(config), **spec.env}),
            time.time_ns(),
        )
        provision = partial(self._provision, spec=spec, is_new=source is config)
        if name not in GUEST_WALLS:
            room = LinuxRoom(deed, await pool.take(config), config, contents)
            room.started_ns = asked_ns
            return await provision(room)
        from sandroom.rooms.guest_room import open_guest

        return await open_guest(self.settings, deed, (wall, pool), contents, source, provision)

    async def _provision(self, room: Room, spec: RoomSpec, is_new: bool = True) -> Room:
        self._rooms[room.id] = room
        room.when_gone(lambda: self._forget(room))
        room.on_state_change = self.on_state_change
        try:
            if isinstance(room, LinuxRoom) and room.exec_defaults.contents is not _HOST:
                await settle_in(room, spec.env, is_new)
            await self._open_doors(room, spec)
            if room.why_closed:
                raise room.why_closed
        except BaseException:
            await room.close()
            raise
        return room

    async def _open_doors(self, room: LiveRoom, spec: RoomSpec) -> None:
        for secret in spec.secrets.values():
            room.audit.hide(secret.value)
        room.audit.record("room.created", wall=room.enforced.wall, **spec.doors())
        if spec.network or spec.secrets:
            for name, secret in spec.secrets.items():
                room.network.set_secret(name, secret)
            await room.network.set_network(spec.network or Network())
        if spec.functions and isinstance(room, LinuxRoom):
            from sandroom.rooms.doors.functions import FunctionDoor

            await FunctionDoor(room, spec.functions).open()
        for open_doors in self.door_openers:
            await open_doors(room)

    def _forget(self, room: LiveRoom) -> None:
        assert room.why_closed
        del self._rooms[room.id]
        self.usage_counter.write()
        closed = self._closed[room.tenant]
        closed[room.id] = _Remains(
            room.info,
            room.meter.usage,
            type(room.why_closed)(room.why_closed.message, room.why_closed.hint),
        )
        if len(closed) > _REMEMBERED_CLOSED:
            del closed[next(iter(closed))]

    def find(self, tenant: str, room_id: str) -> LiveRoom | None:
        """The one place where ownership is checked. Another tenant's room does not exist."""
        room = self._rooms.get(room_id)
        return room if room and room.tenant == tenant else None

    def rooms(self, tenant: str | None) -> list[LiveRoom]:
        """Of every tenant, for None."""
        return [r for r in self._rooms.values() if tenant in (None, r.tenant) and not r.why_closed]

    async def why_gone(self, tenant: str, room_id: str) -> SandroomError:
        closed = self.find(tenant, room_id) or self._closed[tenant].get(room_id)
        if closed and (why := closed.why_closed):
            return type(why)(why.message, why.hint)
        ending = await self.records.query(lambda db: db.ending(tenant, room_id))
        if ending == "room.lost":
            return RoomLostError("The room was lost: the process that held it ended.")
        if ending:
            return RoomClosedError("The room is closed.")
        return NotFoundError(f"There is no room {room_id!r:.80}.")

    async def describe(self, tenant: str, room_id: str) -> RoomInfo:
        if room := self.find(tenant, room_id) or self._closed[tenant].get(room_id):
            return room.info
        raise await self.why_gone(tenant, room_id)

    async def usage(self, tenant: str, room_id: str) -> Usage:
        if room := self.find(tenant, room_id):
            room.meter.sample()
            return room.meter.usage
        if closed := self._closed[tenant].get(room_id):
            return closed.usage
        raise await self.why_gone(tenant, room_id)

    async def open_room(self, tenant: str, room_id: str) -> LiveRoom:
        room = self.find(tenant, room_id)
        if room and not room.why_closed:
            return room
        raise await self.why_gone(tenant, room_id)

    async def close_rooms(self) -> None:
        await asyncio.gather(*(room.close() for room in self._rooms.values()))

    async def close(self) -> None:
        await self.close_rooms()
        while self.on_close:
            with logging_failure("Shutting down"):
                await self.on_close.pop()()
        await self.walls.close()
        if "layers" in vars(self):
            with logging_failure("Tidying the layers"):
                self.layers.close()
        self.records.close()

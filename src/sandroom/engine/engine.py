"""Creates rooms, knows whose they are, and ends them."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import cached_property, partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from msgspec.structs import asdict, replace

from sandroom.engine.admission import Admission
from sandroom.engine.interior import draw_blueprint, settle_in, shortcomings
from sandroom.engine.linux_room import LinuxRoom
from sandroom.engine.records import Records
from sandroom.engine.room import Deed, LiveRoom
from sandroom.engine.tally import Tally
from sandroom.engine.walls import LinuxWalls, check_wall_options
from sandroom.model.audit import Audit
from sandroom.model.errors import (
    InvalidRequestError,
    NotFoundError,
    RoomClosedError,
    RoomLostError,
    SandroomError,
)
from sandroom.model.images import Contents
from sandroom.model.isolate_specs import isolate_quota
from sandroom.model.limits import Quota
from sandroom.model.metering import RateCard
from sandroom.model.results import Enforced, RoomInfo, Usage
from sandroom.model.settings import Settings
from sandroom.model.specs import Network, RoomSpec
from sandroom.model.tenants import Terms
from sandroom.walls.base import Wall

if TYPE_CHECKING:
    from sandroom.engine.layers import Layers
    from sandroom.engine.snapshots import Snapshots
    from sandroom.images.catalog import SnapshotRecord

Room = TypeVar("Room", bound=LiveRoom)
Part = TypeVar("Part")
_REMEMBERED_CLOSED = 1024
_HOST = Contents()


class _Remains(NamedTuple):
    info: RoomInfo
    usage: Usage
    why_closed: SandroomError


def _enforced(name: str, wall: Wall, quota: Quota, contents: Contents) -> Enforced:
    guarantees = wall.guarantees
    limits = {key: value for key, value in asdict(quota).items() if key not in ("gas", "explicit")}
    lacking = {limit: why for limit, why in guarantees.lacking.items() if limits[limit]}
    warnings = [" ".join([*lacking.values(), guarantees.remedy])] if lacking else []
    return Enforced(
        wall=name,
        **(limits | dict.fromkeys(lacking)),
        mechanisms=dict(guarantees.mechanisms),
        root_user=guarantees.root_user,
        warnings=(*warnings, *shortcomings(wall, contents)),
    )


class Engine:
    """Lives on one event loop, whose thread must outlast its rooms."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.records = Records(settings)
        self._walls = LinuxWalls(settings, self.records.run.folder)
        self._swept = False
        self._parts: dict[Any, Any] = {}
        self.on_close: list[Callable[[], Awaitable[None]]] = []  # run once the rooms are gone
        self._rooms: dict[str, LiveRoom] = {}
        self._closed: dict[tuple[str, str], _Remains] = {}
        self.admission = Admission(settings.max_rooms)
        self.terms: dict[str, Terms] = {}  # a tenant with none may do anything
        self.tally = Tally(self.records.journal.append)
        self.rates: RateCard | None = None

    @cached_property
    def layers(self) -> "Layers":
        from sandroom.engine.layers import Layers

        return Layers(self.settings, self._walls)

    @cached_property
    def snapshots(self) -> "Snapshots":
        from sandroom.engine.snapshots import Snapshots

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
        await self.admission.enter(tenant, self.terms.get(tenant))
        try:
            room = await self._open(tenant, spec, origin)
        except BaseException:
            self.admission.leave(tenant)
            raise
        room.on_gone.append(partial(self.admission.leave, tenant))
        return room

    async def fork(self, room: LiveRoom) -> LiveRoom:
        spec = replace(room.spec, image=None, snapshot=None, packages=())
        async with self.snapshots.at_work():
            origin = await self.snapshots.capture(room, durable=False)
            fork = await self.create(room.tenant, spec, origin)
        fork.on_gone.append(self.layers.tidy_soon)
        room.audit.record_end("room.forked", fork=fork.id)
        return fork

    def _deed(
        self,
        tenant: str,
        spec: RoomSpec,
        quota: Quota,
        enforced: Enforced,
        origin: "SnapshotRecord | None",
    ) -> Deed:
        room_id = f"rm-{os.urandom(8).hex()}"
        audit = Audit(self.records.journal.append, tenant, room_id)
        snapshot = self.snapshots.describe(tenant, origin) if origin else None
        report = partial(self.tally.add, tenant, enforced.wall)
        return Deed(room_id, tenant, quota, enforced, audit, spec.env, spec, snapshot, report)

    def sweep_once(self) -> None:
        if not self._swept:
            self._swept = True
            self.records.sweep()

    async def _open(self, tenant: str, spec: RoomSpec, origin: "SnapshotRecord | None") -> LiveRoom:
        self.sweep_once()
        if spec.snapshot is not None and not origin:
            async with self.snapshots.at_work():
                return await self._open(tenant, spec, self.snapshots.find(tenant, spec.snapshot))
        wall = spec.wall if spec.wall is not None else origin.wall if origin else "container"
        check_wall_options(wall, spec)
        if origin and (wall == "isolate") != bool(origin.memory):
            raise InvalidRequestError(
                f"A snapshot from the {origin.wall} wall cannot start on the {wall} wall.",
                "Leave wall= out.",
            )
        spec = replace(spec, wall=wall)
        if terms := self.terms.get(tenant):
            terms.check_wall(wall)
            quota = isolate_quota(spec.limits) if wall == "isolate" else spec.limits.resolve()
            spec = replace(spec, limits=terms.fit_limits(spec.limits, quota, wall))
        if wall == "isolate":
            return await self._open_isolate(tenant, spec, origin)
        if spec.image is not None:
            from sandroom.engine.images import find_image

            async with self.layers.depot.in_use():
                contents = find_image(self.layers.catalog, tenant, spec.image).contents
                return await self.open_linux(tenant, spec, {}, contents)
        contents = origin.contents if origin else _HOST
        return await self.open_linux(tenant, spec, {}, contents, origin)

    async def _open_isolate(
        self, tenant: str, spec: RoomSpec, origin: "SnapshotRecord | None"
    ) -> LiveRoom:
        await asyncio.to_thread(import_module, "sandroom.isolate.runtime")  # it is slow
        from sandroom.engine.isolate_room import IsolateRoom, enforced

        quota, blob = isolate_quota(spec.limits), origin and origin.memory
        deed = self._deed(tenant, spec, quota, enforced(quota), origin)
        read = (lambda: self.layers.depot.checked(blob).read_bytes()) if blob else None
        return await self._furnish(await IsolateRoom.start(deed, read), spec)

    async def open_linux(
        self,
        tenant: str,
        spec: RoomSpec,
        limits: Mapping[str, object],
        contents: Contents = _HOST,
        origin: "SnapshotRecord | None" = None,
    ) -> LinuxRoom:
        """Also for Sandroom's own work, which the cap on rooms does not count.

        `limits` are fields of the quota, which hold where the machine can enforce them.
        """
        name = spec.wall or "container"
        wall, pool = await self._walls.get(name)
        quota = replace(spec.limits.resolve(), **limits)
        blueprint = await draw_blueprint(
            self.settings, wall, spec, quota, contents, partial(self.open_linux, tenant)
        )
        if blueprint.preload:
            blueprint = replace(blueprint, tenant=tenant)
        if contents is not _HOST:
            blueprint = replace(blueprint, trees=await self.layers.trees(contents))
        deed = self._deed(tenant, spec, quota, _enforced(name, wall, quota, contents), origin)
        deed = deed._replace(env={**wall.environment(blueprint), **spec.env})
        asked_ns = time.time_ns()
        room = LinuxRoom(deed, await pool.take(blueprint), blueprint, contents)
        room.started_ns, room.lost_variables = asked_ns, bool(origin and origin.had_variables)
        return await self._furnish(room, spec)

    async def _furnish(self, room: Room, spec: RoomSpec) -> Room:
        self._rooms[room.id] = room
        room.on_gone.append(lambda: self._forget(room))
        try:
            if isinstance(room, LinuxRoom) and room.interior.contents is not _HOST:
                await settle_in(room, spec.env)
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
            from sandroom.engine.functions import FunctionDoor

            await FunctionDoor(room, spec.functions).open()

    def _forget(self, room: LiveRoom) -> None:
        assert room.why_closed
        del self._rooms[room.id]
        self.tally.write()
        self._closed[room.tenant, room.id] = _Remains(
            room.info,
            room.meter.usage,
            type(room.why_closed)(room.why_closed.message, room.why_closed.hint),
        )
        if len(self._closed) > _REMEMBERED_CLOSED:
            del self._closed[next(iter(self._closed))]

    def find(self, tenant: str, room_id: str) -> LiveRoom | None:
        """The one place where ownership is checked. Another tenant's room does not exist."""
        room = self._rooms.get(room_id)
        return room if room and room.tenant == tenant else None

    def rooms(self, tenant: str | None) -> list[LiveRoom]:
        """Of every tenant, for None."""
        return [r for r in self._rooms.values() if tenant in (None, r.tenant) and not r.why_closed]

    async def why_gone(self, tenant: str, room_id: str) -> SandroomError:
        closed = self.find(tenant, room_id) or self._closed.get((tenant, room_id))
        if closed and (why := closed.why_closed):
            return type(why)(why.message, why.hint)
        ending = await self.records.query(lambda db: db.ending(tenant, room_id))
        if ending == "room.lost":
            return RoomLostError("The room was lost: the process that held it ended.")
        if ending:
            return RoomClosedError("The room is closed.")
        return NotFoundError(f"There is no room {room_id!r:.80}.")

    async def describe(self, tenant: str, room_id: str) -> RoomInfo:
        if room := self.find(tenant, room_id) or self._closed.get((tenant, room_id)):
            return room.info
        raise await self.why_gone(tenant, room_id)

    async def usage(self, tenant: str, room_id: str) -> Usage:
        if room := self.find(tenant, room_id):
            room.meter.sample()
            return room.meter.usage
        if closed := self._closed.get((tenant, room_id)):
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
            await self.on_close.pop()()
        await self._walls.close()
        if "layers" in vars(self):
            self.layers.close()
        self.records.close()

"""Creates rooms, knows whose they are, and ends them."""

import asyncio
import os
import time
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from typing import TypeVar

from msgspec.structs import asdict, replace

from sandroom.engine.linux_room import LinuxRoom
from sandroom.engine.records import Records
from sandroom.engine.room import Deed, LiveRoom
from sandroom.engine.walls import LinuxWalls, check_wall_options, draw_blueprint
from sandroom.model.audit import Audit
from sandroom.model.errors import (
    NotFoundError,
    RoomClosedError,
    SandroomError,
    TooManyRoomsError,
)
from sandroom.model.isolate_specs import isolate_quota
from sandroom.model.limits import Quota
from sandroom.model.results import Enforced, RoomInfo
from sandroom.model.settings import Settings
from sandroom.model.specs import Network, RoomSpec
from sandroom.walls.base import Wall

Room = TypeVar("Room", bound=LiveRoom)
_REMEMBERED_CLOSED = 1024


def _enforced(name: str, wall: Wall, quota: Quota) -> Enforced:
    guarantees = wall.guarantees
    limits = {key: value for key, value in asdict(quota).items() if key not in ("gas", "explicit")}
    lacking = {limit: why for limit, why in guarantees.lacking.items() if limits[limit]}
    return Enforced(
        wall=name,
        **(limits | dict.fromkeys(lacking)),
        mechanisms=dict(guarantees.mechanisms),
        root_user=guarantees.root_user,
        warnings=(" ".join([*lacking.values(), guarantees.remedy]),) if lacking else (),
    )


def _doors(spec: RoomSpec) -> dict[str, object]:
    modes = {(False, False): "ro", (True, False): "rw", (False, True): "cow"}
    doors = {
        "packages": spec.packages,
        "preload": spec.preload,
        "mounts": [
            f"{m.source}:{m.target}:{modes[m.writable, m.copy_on_write]}" for m in spec.mounts
        ],
        "allow": spec.network and spec.network.allow,
        "registries": spec.network and spec.network.registries,
        "secrets": list(spec.secrets),
        "functions": list(spec.functions),
        "modules": list(spec.modules),
    }
    return {name: value for name, value in doors.items() if value}


class Engine:
    """Lives on one event loop, whose thread must outlast its rooms."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.records = Records(settings)
        self._walls = LinuxWalls(settings, self.records.run.folder)
        self._swept = False
        self._rooms: dict[str, LiveRoom] = {}
        self._closed: dict[tuple[str, str], tuple[RoomInfo, SandroomError]] = {}
        self._admitted = 0  # callers' rooms, from the request until they are gone

    async def create(self, tenant: str, spec: RoomSpec) -> LiveRoom:
        if self._admitted >= self.settings.max_rooms:
            raise TooManyRoomsError(f"{self.settings.max_rooms} rooms are open, which is the cap.")
        self._admitted += 1
        try:
            room = await self._open(tenant, spec)
        except BaseException:
            self._leave()
            raise
        room.on_gone.append(self._leave)
        return room

    def _leave(self) -> None:
        self._admitted -= 1

    def _deed(self, tenant: str, quota: Quota, enforced: Enforced, env: Mapping[str, str]) -> Deed:
        room_id = f"rm-{os.urandom(8).hex()}"
        audit = Audit(self.records.journal.append, tenant, room_id)
        return Deed(room_id, tenant, quota, enforced, audit, env)

    async def _open(self, tenant: str, spec: RoomSpec) -> LiveRoom:
        check_wall_options(spec)
        if not self._swept:
            self._swept = True
            self.records.sweep()
        if spec.wall == "isolate":
            return await self._open_isolate(tenant, spec)
        return await self._open_linux(tenant, spec, {})

    async def _open_isolate(self, tenant: str, spec: RoomSpec) -> LiveRoom:
        await asyncio.to_thread(import_module, "sandroom.isolate.runtime")  # it is slow
        from sandroom.engine.isolate_room import IsolateRoom, enforced

        quota = isolate_quota(spec.limits)
        deed = self._deed(tenant, quota, enforced(quota), spec.env)
        return await self._furnish(await IsolateRoom.start(deed, spec), spec)

    async def _open_linux(
        self, tenant: str, spec: RoomSpec, defaults: Mapping[str, object]
    ) -> LinuxRoom:
        wall, pool = await self._walls.get(spec.wall)
        quota = replace(spec.limits.resolve(), **defaults)
        blueprint = await draw_blueprint(
            self.settings, wall, spec, quota, partial(self._open_linux, tenant)
        )
        env, asked_ns = {**wall.environment(blueprint), **spec.env}, time.time_ns()
        deed = self._deed(tenant, quota, _enforced(spec.wall, wall, quota), env)
        room = LinuxRoom(deed, await pool.take(blueprint), blueprint)
        room.started_ns = asked_ns
        return await self._furnish(room, spec)

    async def _furnish(self, room: Room, spec: RoomSpec) -> Room:
        self._rooms[room.id] = room
        room.on_gone.append(lambda: self._forget(room))
        try:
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
        room.audit.record("room.created", wall=spec.wall, **_doors(spec))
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
        self._closed[room.tenant, room.id] = (
            room.info,
            type(room.why_closed)(room.why_closed.message, room.why_closed.hint),
        )
        if len(self._closed) > _REMEMBERED_CLOSED:
            del self._closed[next(iter(self._closed))]

    def find(self, tenant: str, room_id: str) -> LiveRoom | None:
        """The one place where ownership is checked. Another tenant's room does not exist."""
        room = self._rooms.get(room_id)
        return room if room and room.tenant == tenant else None

    def describe(self, tenant: str, room_id: str) -> RoomInfo:
        if room := self.find(tenant, room_id):
            return room.info
        if closed := self._closed.get((tenant, room_id)):
            return closed[0]
        raise NotFoundError(f"There is no room {room_id!r}.")

    def open_room(self, tenant: str, room_id: str) -> LiveRoom:
        room = self.find(tenant, room_id)
        if room and not room.why_closed:
            return room
        why = room.why_closed if room else self._closed.get((tenant, room_id), (None, None))[1]
        raise type(why)(why.message, why.hint) if why else RoomClosedError("The room is closed.")

    async def close(self) -> None:
        await asyncio.gather(*(room.close() for room in self._rooms.values()))
        await self._walls.close()
        self.records.close()

"""Creates rooms, knows whose they are, and ends them."""

import asyncio
import os
import time
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import asdict, replace

from sandroom.engine.pool import Pool
from sandroom.engine.records import Records
from sandroom.engine.room import LiveRoom
from sandroom.images.apt_layer import apt_layer
from sandroom.model.audit import Audit
from sandroom.model.errors import (
    InvalidRequestError,
    LimitUnenforceableError,
    NotFoundError,
    RoomClosedError,
    SandroomError,
    TooManyRoomsError,
    UnsupportedError,
    suggestion,
)
from sandroom.model.limits import Quota
from sandroom.model.results import Enforced, RoomInfo
from sandroom.model.settings import Settings
from sandroom.model.specs import Network, RoomSpec
from sandroom.walls.base import Blueprint, Wall
from sandroom.walls.container.wall import ContainerWall

_WALLS_NOT_BUILT = ("isolate", "gvisor", "microvm")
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
    }
    return {name: value for name, value in doors.items() if value}


class Engine:
    """Lives on one event loop, whose thread must outlast its rooms."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.records = Records(settings)
        self._preparing = asyncio.Lock()
        self._container: tuple[Wall, Pool] | None = None
        self._rooms: dict[str, LiveRoom] = {}
        self._closed: dict[tuple[str, str], tuple[RoomInfo, SandroomError]] = {}
        self._admitted = 0  # callers' rooms, from the request until they are gone

    async def _wall(self, name: str) -> tuple[Wall, Pool]:
        if name in _WALLS_NOT_BUILT:
            raise UnsupportedError(f"This version has no {name} wall.", 'Use wall="container".')
        if name != "container":
            raise InvalidRequestError(
                f"There is no wall {name!r}.", suggestion(name, ["container"])
            )
        async with self._preparing:
            if not self._container:
                self.records.sweep()
                wall = await ContainerWall.prepare(self.settings, self.records.run.folder)
                self._container = wall, Pool(wall, self.settings.pool)
        return self._container

    async def create(self, tenant: str, spec: RoomSpec) -> LiveRoom:
        if self._admitted >= self.settings.max_rooms:
            raise TooManyRoomsError(f"{self.settings.max_rooms} rooms are open, which is the cap.")
        self._admitted += 1
        try:
            room = await self._open(tenant, spec, {})
        except BaseException:
            self._leave()
            raise
        room.on_gone.append(self._leave)
        return room

    def _leave(self) -> None:
        self._admitted -= 1

    async def _open(self, tenant: str, spec: RoomSpec, defaults: Mapping[str, object]) -> LiveRoom:
        wall, pool = await self._wall(spec.wall)
        quota = replace(spec.limits.resolve(), **defaults)
        if quota.gas:
            raise LimitUnenforceableError("A container cannot count gas.", "Use limits.timeout.")
        layers: tuple[Path, ...] = ()
        if spec.packages:
            from sandroom.engine.packages import package_layer

            layers = (
                await package_layer(
                    self.settings, wall, spec.packages, lambda *build: self._open(tenant, *build)
                ),
            )
        for_apt = spec.network and spec.network.registries and wall.guarantees.root_user
        blueprint = Blueprint(
            memory=quota.memory,
            cpus=quota.cpus,
            processes=quota.processes,
            disk=quota.disk,
            required=quota.explicit & frozenset(wall.guarantees.lacking),
            layers=layers,
            system_layer=await apt_layer(self.settings, wall.system_owner) if for_apt else None,
            preload=spec.preload,
            mounts=spec.mounts,
        )
        room_id, asked_ns = f"rm-{os.urandom(8).hex()}", time.time_ns()
        room = self._rooms[room_id] = LiveRoom(
            room_id,
            tenant,
            await pool.take(blueprint),
            blueprint,
            quota,
            _enforced(spec.wall, wall, quota),
            Audit(self.records.journal.append, tenant, room_id),
            {**wall.environment(blueprint), **spec.env},
        )
        room.started_ns = asked_ns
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
            from sandroom.engine.network import NetworkDoor

            for name, secret in spec.secrets.items():
                room.part(NetworkDoor).set_secret(name, secret)
            await room.part(NetworkDoor).set_network(spec.network or Network())
        if spec.functions:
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
        if self._container:
            wall, pool = self._container
            await pool.close()
            await wall.close()
        self.records.close()

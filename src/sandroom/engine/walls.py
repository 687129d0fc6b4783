"""Which walls there are, what each takes, and those that this process has prepared."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

from sandroom.engine.linux_room import LinuxRoom
from sandroom.engine.pool import Pool
from sandroom.model.errors import (
    InvalidRequestError,
    LimitUnenforceableError,
    UnsupportedError,
    suggestion,
)
from sandroom.model.limits import Quota
from sandroom.model.settings import Settings, need_linux
from sandroom.model.specs import RoomSpec
from sandroom.walls.base import Blueprint, Wall

OpenRoom = Callable[[RoomSpec, Mapping[str, object]], Awaitable[LinuxRoom]]
_NOT_BUILT = ("gvisor", "microvm")
# The options that each wall lacks, and a wall that has them.
_LACKS = {
    "container": (("modules", "seed", "clock"), "isolate"),
    "isolate": (("packages", "preload", "mounts"), "container"),
}


def check_wall_options(spec: RoomSpec) -> None:
    if spec.wall in _NOT_BUILT:
        raise UnsupportedError(f"This version has no {spec.wall} wall.", 'Use wall="container".')
    if spec.wall not in _LACKS:
        raise InvalidRequestError(f"There is no wall {spec.wall!r}.", suggestion(spec.wall, _LACKS))
    lacking, other = _LACKS[spec.wall]
    for option in lacking:
        if getattr(spec, option) not in (None, (), {}):
            raise UnsupportedError(
                f"The {spec.wall} wall has no {option}.", f"Use the {other} wall for that."
            )


async def draw_blueprint(
    settings: Settings, wall: Wall, spec: RoomSpec, quota: Quota, open_room: OpenRoom
) -> Blueprint:
    """Builds the layers that the room needs, in rooms of their own."""
    from sandroom.images.apt_layer import apt_layer

    if quota.gas:
        raise LimitUnenforceableError("A container cannot count gas.", "Use limits.timeout.")
    layers: tuple[Path, ...] = ()
    if spec.packages:
        from sandroom.engine.packages import package_layer

        layers = (await package_layer(settings, wall, spec.packages, open_room),)
    for_apt = spec.network and spec.network.registries and wall.guarantees.root_user
    return Blueprint(
        memory=quota.memory,
        cpus=quota.cpus,
        processes=quota.processes,
        disk=quota.disk,
        required=quota.explicit & frozenset(wall.guarantees.lacking),
        layers=layers,
        system_layer=await apt_layer(settings, wall.system_owner) if for_apt else None,
        preload=spec.preload,
        mounts=spec.mounts,
    )


class LinuxWalls:
    def __init__(self, settings: Settings, run_folder: Path) -> None:
        self._settings = settings
        self._run_folder = run_folder
        self._preparing = asyncio.Lock()
        self._prepared: dict[str, tuple[Wall, Pool]] = {}

    async def get(self, name: str) -> tuple[Wall, Pool]:
        need_linux(f"The {name} wall")
        async with self._preparing:
            if name not in self._prepared:
                from sandroom.walls.container.wall import ContainerWall

                wall = await ContainerWall.prepare(self._settings, self._run_folder)
                self._prepared[name] = wall, Pool(wall, self._settings.pool)
        return self._prepared[name]

    async def close(self) -> None:
        for wall, pool in self._prepared.values():
            await pool.close()
            await wall.close()

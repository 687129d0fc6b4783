"""Which walls there are, what each takes, and those that this process has prepared."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from sandroom.engine.pool import Pool
from sandroom.model.errors import (
    InvalidRequestError,
    UnsupportedError,
    suggestion,
)
from sandroom.model.settings import Settings, need_linux
from sandroom.model.specs import RoomSpec
from sandroom.walls.base import Blueprint, Wall

_NOT_BUILT = ("gvisor", "microvm")
# The options that each wall lacks, and a wall that has them.
_LACKS = {
    "container": (("modules", "seed", "clock"), "isolate"),
    "isolate": (("packages", "preload", "mounts", "image", "databases"), "container"),
}
BUILT = tuple(_LACKS)


def check_wall_options(wall: str, spec: RoomSpec) -> None:
    if wall in _NOT_BUILT:
        raise UnsupportedError(f"This version has no {wall} wall.", 'Use wall="container".')
    if wall not in _LACKS:
        raise InvalidRequestError(f"There is no wall {wall!r}.", suggestion(wall, _LACKS))
    lacking, other = _LACKS[wall]
    for option in lacking:
        if getattr(spec, option) not in (None, (), {}):
            raise UnsupportedError(
                f"The {wall} wall has no {option}.", f"Use the {other} wall for that."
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

    async def drop_spare_rooms(self, which: Callable[[Blueprint], bool]) -> None:
        for wall, pool in list(self._prepared.values()):
            await pool.drop(which)
            await wall.drop_spares()

    async def close(self) -> None:
        for wall, pool in self._prepared.values():
            await pool.drop(lambda _: True)
            await wall.close()

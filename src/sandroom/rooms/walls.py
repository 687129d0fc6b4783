"""Which walls there are, what each takes, and those that this process has prepared."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from sandroom.api.errors import UnsupportedError
from sandroom.api.failures import logging_failure
from sandroom.api.settings import Settings, need_linux
from sandroom.api.specs import RoomSpec
from sandroom.rooms.pool import Pool
from sandroom.walls.driver import LaunchConfig, LinuxDriver

GUEST_WALLS = ("gvisor", "microvm")  # whose rooms have a kernel of their own
# The options that each wall lacks, and a wall that has them.
_LACKS = {
    **dict.fromkeys(("container", *GUEST_WALLS), (("modules", "seed", "clock"), "isolate")),
    "isolate": (("packages", "preload", "mounts", "image", "databases", "files_only"), "container"),
}


def check_wall_options(wall: str, spec: RoomSpec) -> None:
    lacking, other = _LACKS[wall]
    for option in lacking:
        if getattr(spec, option) not in (None, (), {}) and getattr(spec, option) is not False:
            raise UnsupportedError(
                f"The {wall} wall has no {option}.", f"Use the {other} wall for that."
            )


class LinuxWalls:
    def __init__(self, settings: Settings, run_folder: Path) -> None:
        self._settings = settings
        self._run_folder = run_folder
        self._preparing: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._prepared: dict[str, tuple[LinuxDriver, Pool]] = {}

    async def get(self, name: str) -> tuple[LinuxDriver, Pool]:
        need_linux(f"The {name} wall")
        async with self._preparing[name]:
            if name not in self._prepared:
                wall = await self._prepare(name)
                self._prepared[name] = wall, Pool(wall, self._settings.pool)
        return self._prepared[name]

    async def _prepare(self, name: str) -> LinuxDriver:
        from sandroom.walls.container.driver import ContainerDriver

        if name == "container":
            return await ContainerDriver.prepare(self._settings, self._run_folder)
        container = (await self.get("container"))[0]
        assert isinstance(container, ContainerDriver)
        if name == "microvm":
            from sandroom.walls.microvm.driver import microvm_wall

            return await microvm_wall(self._settings, container, self._run_folder)
        from sandroom.walls.gvisor.driver import gvisor_wall

        return await gvisor_wall(self._settings, container, self._run_folder)

    async def drop_spare_rooms(self, which: Callable[[LaunchConfig], bool]) -> None:
        for wall, pool in list(self._prepared.values()):
            await pool.drop(which)
            await wall.drop_spares(which)

    async def close(self) -> None:
        for wall, pool in reversed(self._prepared.values()):
            await pool.drop(lambda _: True)
            with logging_failure("Closing a wall"):
                await wall.close()

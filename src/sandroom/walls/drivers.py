"""The drivers of this process. Each is prepared when the first room needs it."""

import asyncio
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from sandroom.api.diagnostics import logger, logging_failure
from sandroom.api.settings import Settings, need_linux
from sandroom.walls import catalog
from sandroom.walls.driver import Driver, Host, LinuxDriver

if TYPE_CHECKING:
    from sandroom.storage.disks import Disks
    from sandroom.walls.container.driver import ContainerDriver


class Drivers:
    def __init__(self, settings: Settings, run_folder: Path) -> None:
        self._settings = settings
        self._run_folder = run_folder
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._prepared: dict[str, Driver[Any]] = {}

    async def get(self, wall: str) -> Driver[Any]:
        if wall not in self._prepared:
            if catalog.WALLS[wall].runs_programs:
                need_linux(f"The {wall} wall")
            async with self._locks[wall]:
                if wall not in self._prepared:
                    logger.debug("Preparing the %s wall", wall)
                    host = Host(self._settings, self._run_folder, self.base)
                    self._prepared[wall] = await catalog.PREPARE[wall](host)
        return self._prepared[wall]

    async def linux(self, wall: str) -> LinuxDriver:
        """For a wall that runs programs."""
        return cast(LinuxDriver, await self.get(wall))

    async def base(self) -> LinuxDriver:
        """The driver for containers that Sandroom starts for itself, such as the layer packer."""
        return await self.linux(catalog.BASE.name)

    def base_if_prepared(self) -> "ContainerDriver | None":
        return cast("ContainerDriver | None", self._prepared.get(catalog.BASE.name))

    async def disks(self) -> "Disks":
        """The disks of this process's rooms, on all walls."""
        return cast("ContainerDriver", await self.base()).disks

    async def close(self) -> None:
        for wall, driver in reversed(self._prepared.items()):
            with logging_failure(f"Closing the {wall} wall"):
                await driver.close()

"""Shares templates between rooms, and retires those that no room uses."""

import asyncio
from collections.abc import Awaitable, Callable

from sandroom.walls.container.template import Template
from sandroom.walls.driver import LaunchConfig

_SPARE = 4
_MIN_MEMORY = 2 << 30
_MIN_PROCESSES = 64


def _config_for(room: LaunchConfig) -> LaunchConfig:
    """Returns the template's config: no mounts, and limits that a forked child can lower.

    Preloaded code could keep a child from loading its room's filter. So the guards of a writable
    mount have to be in the template's own.
    """
    return LaunchConfig(
        memory=room.memory and max(room.memory, _MIN_MEMORY),
        cpus=room.cpus,
        processes=room.processes and max(room.processes, _MIN_PROCESSES),
        disk=64 << 20,
        trees=room.trees,
        layers=room.layers,
        system_layer=room.system_layer if room.trees else None,
        preload=room.preload,
        tenant=room.tenant,
        cgroup_tenant=room.cgroup_tenant,
        enters_writable_mounts=room.writes_to_host,
    )


class Templates:
    def __init__(self, start: Callable[[LaunchConfig], Awaitable[Template]]) -> None:
        self._start = start
        self._current: dict[LaunchConfig, Template] = {}
        self._all: list[Template] = []  # least recently used first
        self._locks: dict[LaunchConfig, asyncio.Lock] = {}

    async def acquire(self, room: LaunchConfig) -> Template:
        config = _config_for(room)
        async with self._locks.setdefault(config, asyncio.Lock()):
            template = self._current.get(config)
            if template and template.alive:
                self._all.remove(template)
            else:
                await self._retire(keep=_SPARE - 1)
                template = self._current[config] = await self._start(config)
            self._all.append(template)
            template.rooms += 1
            return template

    def release(self, template: Template) -> None:
        template.rooms -= 1

    async def _retire(self, keep: int) -> None:
        while len(unused := [template for template in self._all if not template.rooms]) > keep:
            self._all.remove(unused[0])
            await unused[0].close()

    async def retire_unused(self, which: Callable[[LaunchConfig], bool]) -> None:
        for template in list(self._all):
            if template in self._all and not template.rooms and which(template.instance.config):
                self._all.remove(template)
                await template.close()

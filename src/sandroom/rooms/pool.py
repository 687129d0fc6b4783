"""Rooms that were started ahead of a request. None that was handed out ever comes back."""

import asyncio
from collections import deque
from collections.abc import Callable

from msgspec import Struct, field

from sandroom.api.diagnostics import logging_failure
from sandroom.walls.driver import LaunchConfig, LinuxDriver, LinuxInstance

_MAX_CONFIGS, _MAX_CONFIGS_OF_TENANT = 32, 8
_SPARE_TTL = 120


class _Spares(Struct):
    """The ready instances of one launch config."""

    ready: deque[LinuxInstance] = field(default_factory=deque)
    filling: asyncio.Task[None] | None = None
    timers: list[asyncio.TimerHandle] = field(default_factory=list)


class Pool:
    """Keeps one driver's spare instances.

    A launch config gets spares from its second request on, so a one-off costs nothing extra.
    """

    def __init__(self, driver: LinuxDriver, size: int) -> None:
        self._driver = driver
        self._size = size
        self._by_config: dict[LaunchConfig, _Spares] = {}  # least recently used first
        self._tasks: set[asyncio.Task[None]] = set()

    async def take(self, config: LaunchConfig) -> LinuxInstance:
        """Returns a spare instance, or starts one, and schedules a refill."""
        # A mount shows the host as it is at the request, and a disk has one instance at a time.
        # A spare would keep a stack's volumes from being removed.
        if not self._size or config.mounts or config.disk_name or config.volumes:
            return await self._driver.start(config)
        known = self._by_config.pop(config, None)
        spares = self._by_config[config] = known or _Spares()
        if not known:
            own = [each for each in self._by_config if each.cgroup_tenant == config.cgroup_tenant]
            if len(own) > _MAX_CONFIGS_OF_TENANT:
                self._clear(own[0])
            elif len(self._by_config) > _MAX_CONFIGS:
                self._clear(next(iter(self._by_config)))
        loop = asyncio.get_running_loop()
        for timer in spares.timers:
            timer.cancel()
        spares.timers = [loop.call_later(_SPARE_TTL, self._clear, config)]
        instance = self._next_ready(spares)
        if known and (not instance or not spares.ready):
            self._refill(config, spares)
        elif known:
            # A short command can finish before the next room competes with it.
            delay = self._driver.short_command_seconds
            spares.timers.append(loop.call_later(delay, self._refill, config, spares))
        return instance or await self._driver.start(config)

    def _next_ready(self, spares: _Spares) -> LinuxInstance | None:
        while spares.ready:
            if not (instance := spares.ready.popleft()).connection.failure:
                return instance
            self._discard(instance)
        return None

    def _refill(self, config: LaunchConfig, spares: _Spares) -> None:
        if not spares.filling or spares.filling.done():
            spares.filling = asyncio.create_task(self._fill(config, spares))
            self._track(spares.filling)

    async def _fill(self, config: LaunchConfig, spares: _Spares) -> None:
        with logging_failure("Starting a spare room"):
            while len(spares.ready) < self._size and self._by_config.get(config) is spares:
                instance = await self._driver.start(config)
                try:
                    await instance.wait_in_pool()
                except BaseException:
                    await self._destroy(instance)
                    raise
                if self._by_config.get(config) is spares:
                    spares.ready.append(instance)
                else:
                    await self._destroy(instance)

    def _track(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _destroy(self, instance: LinuxInstance) -> None:
        with logging_failure("Tearing down a spare room"):
            await instance.destroy()

    def _discard(self, instance: LinuxInstance) -> None:
        self._track(asyncio.create_task(self._destroy(instance)))

    def _clear(self, config: LaunchConfig) -> None:
        spares = self._by_config.pop(config)
        for timer in spares.timers:
            timer.cancel()
        while spares.ready:
            self._discard(spares.ready.pop())

    async def drop(self, which: Callable[[LaunchConfig], bool]) -> None:
        """Destroys the spares of the matching configs, and waits until they are gone."""
        for config in list(filter(which, self._by_config)):
            self._clear(config)
        # Unlike gather, wait leaves the tasks running if the caller is cancelled.
        if self._tasks:
            await asyncio.wait(self._tasks)


class Pools:
    """A pool for each driver that has started a room."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._pools: dict[LinuxDriver, Pool] = {}

    async def take(self, driver: LinuxDriver, config: LaunchConfig) -> LinuxInstance:
        if driver not in self._pools:
            self._pools[driver] = Pool(driver, self._size)
        return await self._pools[driver].take(config)

    async def drop(self, which: Callable[[LaunchConfig], bool]) -> None:
        """Destroys the spare rooms of those configs, and what the drivers keep to start them."""
        for driver, pool in list(self._pools.items()):
            await pool.drop(which)
            await driver.drop_spares(which)

    async def close(self) -> None:
        for pool in reversed(self._pools.values()):
            await pool.drop(lambda _: True)

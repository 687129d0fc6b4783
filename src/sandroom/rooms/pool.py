"""Rooms that were started ahead of a request. None that was handed out ever comes back."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from sandroom.api.diagnostics import logging_failure
from sandroom.walls.driver import LaunchConfig, LinuxDriver, LinuxInstance

_KINDS = 8
_SHELF_LIFE = 120


@dataclass
class _Shelf:
    ready: deque[LinuxInstance] = field(default_factory=deque)
    filling: asyncio.Task[None] | None = None
    timers: list[asyncio.TimerHandle] = field(default_factory=list)


class Pool:
    """A launch config is stocked from its second request on, so a one-off costs nothing extra."""

    def __init__(self, driver: LinuxDriver, size: int) -> None:
        self._driver = driver
        self._size = size
        self._shelves: dict[LaunchConfig, _Shelf] = {}  # least recently used first
        self._chores: set[asyncio.Task[None]] = set()

    async def take(self, config: LaunchConfig) -> LinuxInstance:
        if not self._size or config.mounts:  # a mount shows the host as it is at the request
            return await self._driver.start(config)
        known = self._shelves.pop(config, None)
        shelf = self._shelves[config] = known or _Shelf()
        if len(self._shelves) > _KINDS:
            self._clear(next(iter(self._shelves)))
        loop = asyncio.get_running_loop()
        for timer in shelf.timers:
            timer.cancel()
        shelf.timers = [loop.call_later(_SHELF_LIFE, self._clear, config)]
        instance = self._next_ready(shelf)
        if known and (not instance or not shelf.ready):
            self._refill(config, shelf)
        elif known:
            # A short command can finish before the next room competes with it.
            delay = self._driver.short_command_seconds
            shelf.timers.append(loop.call_later(delay, self._refill, config, shelf))
        return instance or await self._driver.start(config)

    def _next_ready(self, shelf: _Shelf) -> LinuxInstance | None:
        while shelf.ready:
            if not (instance := shelf.ready.popleft()).connection.failure:
                return instance
            self._discard(instance)
        return None

    def _refill(self, config: LaunchConfig, shelf: _Shelf) -> None:
        if not shelf.filling or shelf.filling.done():
            shelf.filling = asyncio.create_task(self._fill(config, shelf))
            self._track(shelf.filling)

    async def _fill(self, config: LaunchConfig, shelf: _Shelf) -> None:
        with logging_failure("Starting a spare room"):
            while len(shelf.ready) < self._size and self._shelves.get(config) is shelf:
                instance = await self._driver.start(config)
                try:
                    await instance.wait_in_pool()
                except BaseException:
                    await self._destroy(instance)
                    raise
                if self._shelves.get(config) is shelf:
                    shelf.ready.append(instance)
                else:
                    await self._destroy(instance)

    def _track(self, task: asyncio.Task[None]) -> None:
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)

    async def _destroy(self, instance: LinuxInstance) -> None:
        with logging_failure("Tearing down a spare room"):
            await instance.destroy()

    def _discard(self, instance: LinuxInstance) -> None:
        self._track(asyncio.create_task(self._destroy(instance)))

    def _clear(self, config: LaunchConfig) -> None:
        shelf = self._shelves.pop(config)
        for timer in shelf.timers:
            timer.cancel()
        while shelf.ready:
            self._discard(shelf.ready.pop())

    async def drop(self, which: Callable[[LaunchConfig], bool]) -> None:
        for config in list(filter(which, self._shelves)):
            self._clear(config)
        # Unlike gather, wait leaves the tasks running if the caller is cancelled.
        if self._chores:
            await asyncio.wait(self._chores)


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

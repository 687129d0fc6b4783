"""Rooms that were started ahead of a request. None that was handed out ever comes back."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from sandroom.model.failures import logging_failure
from sandroom.walls.base import Blueprint, Chamber, Wall

_KINDS = 8
_SHELF_LIFE = 120


@dataclass
class _Shelf:
    ready: deque[Chamber] = field(default_factory=deque)
    filling: asyncio.Task[None] | None = None
    timers: list[asyncio.TimerHandle] = field(default_factory=list)


class Pool:
    """A blueprint is stocked from its second request on, so a one-off costs nothing extra."""

    def __init__(self, wall: Wall, size: int) -> None:
        self._wall = wall
        self._size = size
        self._shelves: dict[Blueprint, _Shelf] = {}  # least recently used first
        self._chores: set[asyncio.Task[None]] = set()

    async def take(self, blueprint: Blueprint) -> Chamber:
        if not self._size or blueprint.mounts:  # a mount shows the host as it is at the request
            return await self._wall.start(blueprint)
        known = self._shelves.pop(blueprint, None)
        shelf = self._shelves[blueprint] = known or _Shelf()
        if len(self._shelves) > _KINDS:
            self._clear(next(iter(self._shelves)))
        loop = asyncio.get_running_loop()
        for timer in shelf.timers:
            timer.cancel()
        shelf.timers = [loop.call_later(_SHELF_LIFE, self._clear, blueprint)]
        chamber = self._next_ready(shelf)
        if known and (not chamber or not shelf.ready):
            self._refill(blueprint, shelf)
        elif known:
            # A short command can finish before the next room competes with it.
            delay = self._wall.short_command_seconds
            shelf.timers.append(loop.call_later(delay, self._refill, blueprint, shelf))
        return chamber or await self._wall.start(blueprint)

    def _next_ready(self, shelf: _Shelf) -> Chamber | None:
        while shelf.ready:
            if not (chamber := shelf.ready.popleft()).connection.failure:
                return chamber
            self._discard(chamber)
        return None

    def _refill(self, blueprint: Blueprint, shelf: _Shelf) -> None:
        if not shelf.filling or shelf.filling.done():
            shelf.filling = asyncio.create_task(self._fill(blueprint, shelf))
            self._track(shelf.filling)

    async def _fill(self, blueprint: Blueprint, shelf: _Shelf) -> None:
        with logging_failure("Starting a spare room"):
            while len(shelf.ready) < self._size and self._shelves.get(blueprint) is shelf:
                chamber = await self._wall.start(blueprint)
                try:
                    await chamber.wait_in_pool()
                except BaseException:
                    await self._destroy(chamber)
                    raise
                if self._shelves.get(blueprint) is shelf:
                    shelf.ready.append(chamber)
                else:
                    await self._destroy(chamber)

    def _track(self, task: asyncio.Task[None]) -> None:
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)

    async def _destroy(self, chamber: Chamber) -> None:
        with logging_failure("Tearing down a spare room"):
            await chamber.destroy()

    def _discard(self, chamber: Chamber) -> None:
        self._track(asyncio.create_task(self._destroy(chamber)))

    def _clear(self, blueprint: Blueprint) -> None:
        shelf = self._shelves.pop(blueprint)
        for timer in shelf.timers:
            timer.cancel()
        while shelf.ready:
            self._discard(shelf.ready.pop())

    async def drop(self, which: Callable[[Blueprint], bool]) -> None:
        for blueprint in list(filter(which, self._shelves)):
            self._clear(blueprint)
        # Unlike gather, wait leaves the tasks running if the caller is cancelled.
        if self._chores:
            await asyncio.wait(self._chores)

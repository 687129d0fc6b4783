"""One live room: its state, its clocks, and who may run as whom."""

import asyncio
import signal
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

from sandroom.model.audit import Audit
from sandroom.model.errors import RoomClosedError, SandroomError
from sandroom.model.limits import Quota
from sandroom.model.results import Enforced, RoomInfo, State
from sandroom.walls.base import Blueprint, Chamber

Part = TypeVar("Part")


class LiveRoom:
    def __init__(
        self,
        room_id: str,
        tenant: str,
        chamber: Chamber,
        blueprint: Blueprint,
        quota: Quota,
        enforced: Enforced,
        audit: Audit,
        env: Mapping[str, str],
    ) -> None:
        self.id = room_id
        self.tenant = tenant
        self.chamber = chamber
        self.blueprint = blueprint
        self.quota = quota
        self.enforced = enforced
        self.audit = audit
        self.env = dict(env)
        self.state: State = "running"
        self.started_ns = time.time_ns()
        self.why_closed: SandroomError | None = None
        self._doors: list[Callable[[], Awaitable[None]]] = []
        self.on_gone: list[Callable[[], None]] = []
        self._loop = asyncio.get_running_loop()
        self._parts: dict[Any, Any] = {}
        self._holds = 0
        self._last_used = self._loop.time()
        self._closing: asyncio.Task[None] | None = None
        self._timers: dict[str, asyncio.TimerHandle] = {}
        chamber.connection.on_lost = self._begin_closing
        if quota.lifetime:
            self._timers["lifetime"] = self._loop.call_later(quota.lifetime, self._expire)
        self._check_idle()

    @property
    def info(self) -> RoomInfo:
        return RoomInfo(self.id, self.state, self.enforced)

    def part(self, kind: Callable[["LiveRoom"], Part]) -> Part:
        """The room's interpreter, processes, ports and so on, each made on first use."""
        if kind not in self._parts:
            self._parts[kind] = kind(self)
        part: Part = self._parts[kind]
        return part

    async def own(self, close_door: Callable[[], Awaitable[None]]) -> None:
        """The door is closed with the room, at once if that has happened meanwhile."""
        if self.why_closed:
            await close_door()
            raise self.why_closed
        self._doors.append(close_door)

    def touch(self) -> None:
        self._last_used = self._loop.time()
        self.chamber.expect_activity()
        if self.state == "sleeping":
            self.state = "running"
            self.chamber.connection.signal_room(signal.SIGCONT)
            self.audit.record_end("room.woke")
            self._check_idle()

    def hold(self) -> None:
        """Keeps the room awake until `release`."""
        self._holds += 1
        self.touch()

    def release(self) -> None:
        self._holds -= 1
        self._last_used = self._loop.time()

    def sleep(self) -> None:
        if self.state == "running":
            self.state = "sleeping"
            self.chamber.connection.signal_room(signal.SIGSTOP)
            self.audit.record_end("room.slept")

    def _check_idle(self) -> None:
        if previous := self._timers.pop("idle", None):
            previous.cancel()
        if self.quota.idle:
            left = self.quota.idle - (0 if self._holds else self._loop.time() - self._last_used)
            if left > 0:
                self._timers["idle"] = self._loop.call_later(left, self._check_idle)
            else:
                self.sleep()

    def _expire(self) -> None:
        message = f"The room reached its lifetime of {self.quota.lifetime:g} s."
        self._begin_closing(RoomClosedError(message, "Create one with a longer limits.lifetime."))

    def _begin_closing(self, why: SandroomError) -> asyncio.Task[None]:
        if not self._closing:
            self.state, self.why_closed = "closed", why
            for timer in self._timers.values():
                timer.cancel()
            self.chamber.connection.close(why)
            self._closing = self._loop.create_task(self._destroy(why))
        return self._closing

    async def _destroy(self, why: SandroomError) -> None:
        try:
            for close_door in self._doors:
                await close_door()
        finally:
            await self.chamber.destroy()
            self.audit.record_end("room.closed", reason=why.message)
            self._parts.clear()
            self._doors.clear()
            while self.on_gone:
                self.on_gone.pop()()

    async def close(self) -> None:
        await asyncio.shield(self._begin_closing(RoomClosedError("The room is closed.")))

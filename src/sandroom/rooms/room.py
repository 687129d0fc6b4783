"""One live room: its state, its clocks and its doors, whatever its wall."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

from msgspec.structs import asdict

from sandroom.api.audit import Audit
from sandroom.api.errors import RoomClosedError, SandroomError, UnsupportedError
from sandroom.api.failures import logging_failure
from sandroom.api.limits import Quota
from sandroom.api.results import Enforced, RoomInfo, Snapshot, State
from sandroom.api.specs import RoomSpec
from sandroom.rooms.usage import UsageMeter
from sandroom.walls.driver import Reading

if TYPE_CHECKING:
    from sandroom.rooms.doors.network import NetworkDoor

Part = TypeVar("Part")


class Deed(NamedTuple):
    """Whose a room is, and on what terms."""

    id: str
    tenant: str
    quota: Quota
    enforced: Enforced
    audit: Audit
    env: Mapping[str, str]
    spec: RoomSpec
    origin: Snapshot | None
    report_usage: Callable[[Sequence[float]], None]


class LiveRoom(ABC):
    def __init__(self, deed: Deed) -> None:
        self.id = deed.id
        self.tenant = deed.tenant
        self.quota = deed.quota
        self.enforced = deed.enforced
        self.audit = deed.audit
        self.env = dict(deed.env)
        self.spec = deed.spec  # with its doors as they are now
        self.origin = deed.origin
        self.meter = UsageMeter(self._measure, deed.report_usage)
        self.state: State = "running"
        self.ports: set[int] = set()  # those that are exposed
        self.started_ns = time.time_ns()
        self.why_closed: SandroomError | None = None
        self._doors: list[Callable[[], Awaitable[None]]] = []
        self._on_gone: list[Callable[[], None]] | None = []  # None once it is gone
        self.on_state_change: Callable[[str, State], None] = lambda room, state: None
        self._loop = asyncio.get_running_loop()
        self._parts: dict[Any, Any] = {}
        self._holds = 0
        self._last_used = self._loop.time()
        self._closing: asyncio.Task[None] | None = None
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self.created = time.time()
        self.set_lifetime(self.quota.lifetime)
        self._check_idle()

    @property
    def info(self) -> RoomInfo:
        return RoomInfo(
            id=self.id,
            state=self.state,
            enforced=self.enforced,
            origin=self.origin,
            created=self.created,
            expires=self.expires,
            labels=self.spec.labels,
            doors=self.spec.doors() | ({"ports": sorted(self.ports)} if self.ports else {}),
        )

    def set_lifetime(self, seconds: float | None) -> None:
        """From now."""
        if previous := self._timers.pop("lifetime", None):
            previous.cancel()
        self.expires = seconds and time.time() + seconds
        if seconds:
            self._timers["lifetime"] = self._loop.call_later(seconds, self._expire, seconds)

    @property
    @abstractmethod
    def network(self) -> "NetworkDoor": ...

    @abstractmethod
    def _measure(self) -> Reading: ...

    @abstractmethod
    def _pause(self) -> None: ...

    @abstractmethod
    def _resume(self) -> None: ...

    @abstractmethod
    def _cut_off(self, why: SandroomError) -> None:
        """Fails the calls that are under way."""

    @abstractmethod
    async def _demolish(self) -> None:
        """Returns when nothing of the inside is left."""

    def part(self, kind: Callable[[Self], Part]) -> Part:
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

    def when_gone(self, callback: Callable[[], None]) -> None:
        """Calls back after the teardown, at once if that has happened meanwhile."""
        if self._on_gone is None:
            callback()
        else:
            self._on_gone.append(callback)

    def _enter(self, state: State) -> None:
        self.state = state
        self.on_state_change(self.id, state)

    def touch(self) -> None:
        self._last_used = self._loop.time()
        if self.state == "sleeping":
            self._enter("running")
            self._resume()
            self.meter.start()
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
            self._enter("sleeping")
            self._pause()
            self.meter.stop()
            self.audit.record_end("room.slept")

    async def sleep_on_disk(self) -> None:
        raise UnsupportedError(
            f"A room on the {self.enforced.wall} wall cannot sleep on disk.",
            "Use the gvisor or microvm wall, or take a snapshot and close it.",
        )

    def _fall_asleep(self) -> None:
        self.sleep()

    def _check_idle(self) -> None:
        if previous := self._timers.pop("idle", None):
            previous.cancel()
        if self.quota.idle:
            left = self.quota.idle - (0 if self._holds else self._loop.time() - self._last_used)
            if left > 0:
                self._timers["idle"] = self._loop.call_later(left, self._check_idle)
            else:
                self._fall_asleep()

    def _expire(self, seconds: float) -> None:
        message = f"The room reached its lifetime of {seconds:g} s."
        self._begin_closing(RoomClosedError(message, "Create one with a longer limits.lifetime."))

    def _begin_closing(self, why: SandroomError) -> asyncio.Task[None]:
        if not self._closing:
            self.why_closed = why
            self._enter("closed")
            for timer in self._timers.values():
                timer.cancel()
            with logging_failure(f"Metering room {self.id}"):
                self.meter.finish()
            with logging_failure(f"Ending the calls of room {self.id}"):
                self._cut_off(why)
            self._closing = self._loop.create_task(self._destroy(why))
        return self._closing

    async def _destroy(self, why: SandroomError) -> None:
        """Every step runs, whichever of the others fail."""
        for step in (*self._doors, self._demolish):
            with logging_failure(f"Tearing down room {self.id}"):
                await step()
        self.audit.record_end("room.closed", reason=why.message, **asdict(self.meter.usage))
        self._parts.clear()
        self._doors.clear()
        callbacks, self._on_gone = self._on_gone or [], None
        for callback in reversed(callbacks):
            with logging_failure(f"Cleaning up after room {self.id}"):
                callback()

    async def close(self) -> None:
        await asyncio.shield(self._begin_closing(RoomClosedError("The room is closed.")))

"""One live room, on any wall: it acts on the transitions of `lifecycle`, and keeps its timers."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from msgspec.structs import asdict

from sandroom.api.audit import Audit
from sandroom.api.diagnostics import logger, logging_failure
from sandroom.api.errors import RoomClosedError, SandroomError, UnsupportedError
from sandroom.api.results import Enforced, RoomInfo, Snapshot, State
from sandroom.rooms.lifecycle import Event, Lifecycle, Phase
from sandroom.rooms.record import RoomRecord
from sandroom.rooms.transfers import Transfers
from sandroom.rooms.usage import UsageMeter
from sandroom.walls.driver import Guarantees, Instance


class Reporting(NamedTuple):
    """Where a room says what happens to it."""

    audit: Audit
    on_usage: Callable[[Sequence[float]], None]
    on_state: Callable[[str, State], None]


class LiveRoom(ABC):
    """Belongs to one event loop. Its features and doors are in an `OpenRoom`."""

    def __init__(
        self, record: RoomRecord, instance: Instance, guarantees: Guarantees, reporting: Reporting
    ) -> None:
        self.record = record
        self.id = record.id
        self.tenant = record.tenant
        self.quota = record.quota
        self.spec = record.spec  # with its doors and labels as they are now
        self.env = dict(record.spec.env)
        self.instance = instance
        self.enforced = Enforced(
            wall=record.wall.name,
            **record.limits,
            mechanisms=dict(guarantees.mechanisms),
            root_user=guarantees.root_user,
            warnings=guarantees.warnings,
        )
        self.origin: Snapshot | None = None
        self.audit = reporting.audit
        self.meter = UsageMeter(instance.measure, reporting.on_usage)
        self.transfers = Transfers()
        self.ports: set[int] = set()  # those that are exposed
        self.created = time.time()
        self.why_closed: SandroomError | None = None
        self._on_state = reporting.on_state
        self._lifecycle = Lifecycle()
        self._loop = asyncio.get_running_loop()
        self._doors: list[Callable[[], Awaitable[None]]] = []
        self._on_gone: list[Callable[[], None]] = [self.transfers.close_all]
        self._holds = 0
        self._last_used = self._loop.time()
        self._teardown: asyncio.Task[None] | None = None
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self.set_lifetime(self.quota.lifetime)
        self._check_idle()

    @property
    def state(self) -> State:
        return self._lifecycle.state

    @property
    def info(self) -> RoomInfo:
        doors = self.spec.doors()
        if self.ports:
            doors["ports"] = sorted(self.ports)
        return RoomInfo(
            id=self.id,
            state=self.state,
            enforced=self.enforced,
            origin=self.origin,
            created=self.created,
            expires=self.expires,
            labels=self.spec.labels,
            doors=doors,
        )

    def _apply(self, event: Event) -> bool:
        before = self.state
        if not self._lifecycle.apply(event):
            return False
        logger.debug("Room %s is %s", self.id, self._lifecycle.phase.name.lower())
        if self.state != before:
            with logging_failure(f"Reporting the state of room {self.id}"):
                self._on_state(self.id, self.state)
        return True

    def _set_timer(self, name: str, seconds: float | None, action: Callable[[], object]) -> None:
        """Replaces the timer of that name. With no time, it only cancels it."""
        if previous := self._timers.pop(name, None):
            previous.cancel()
        if seconds:
            self._timers[name] = self._loop.call_later(seconds, action)

    def touch(self) -> None:
        """Notes a use of the room, which wakes it."""
        self.instance.expect_activity()
        self._last_used = self._loop.time()
        if self._lifecycle.phase is Phase.SLEEPING and self._apply(Event.WAKE):
            self.instance.resume()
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
        if self._apply(Event.SLEEP):
            self.instance.pause()
            self.meter.stop()
            self.audit.record_end("room.slept")

    def sleep_after(self, seconds: float | None) -> None:
        """Puts the room to sleep so long from now, however busy it is. None is never."""
        self._set_timer("sleep", seconds, self.sleep)

    async def sleep_on_disk(self) -> None:
        raise UnsupportedError(
            f"A room on the {self.enforced.wall} wall cannot sleep on disk.",
            "Use the gvisor or microvm wall, or take a snapshot and close it.",
        )

    def _on_idle(self) -> None:
        self.sleep()

    def _check_idle(self) -> None:
        if not self.quota.idle:
            return
        idle_for = 0 if self._holds else self._loop.time() - self._last_used
        if idle_for < self.quota.idle:
            self._set_timer("idle", self.quota.idle - idle_for, self._check_idle)
        else:
            self._on_idle()

    def set_lifetime(self, seconds: float | None) -> None:
        """Closes the room so long from now. None is never."""
        self.expires = time.time() + seconds if seconds else None
        self._set_timer("lifetime", seconds, lambda: self._expire(seconds))

    def _expire(self, seconds: float | None) -> None:
        message = f"The room reached its lifetime of {seconds:g} s."
        self._begin_closing(RoomClosedError(message, "Create one with a longer limits.lifetime."))

    async def close_with_room(self, close_door: Callable[[], Awaitable[None]]) -> None:
        """Has a door closed in the teardown. If the room has closed, does so now and raises."""
        if self.why_closed:
            await close_door()
            raise self.why_closed
        self._doors.append(close_door)

    def when_gone(self, callback: Callable[[], None]) -> None:
        """Calls back after the teardown, at once if that has happened already."""
        if self._lifecycle.phase is Phase.GONE:
            callback()
        else:
            self._on_gone.append(callback)

    async def close(self) -> None:
        """Closes the room and waits for the teardown, which cancelling the caller does not stop."""
        await asyncio.shield(self._begin_closing(RoomClosedError("The room is closed.")))

    @abstractmethod
    def _fail_calls(self, why: SandroomError) -> None:
        """Ends the calls that are under way."""

    def _begin_closing(self, why: SandroomError) -> asyncio.Task[None]:
        self.why_closed = self.why_closed or why  # a state listener must find it already set
        if self._apply(Event.CLOSE):
            logger.debug("Room %s closes because: %s", self.id, self.audit.redact(why.message))
            while self._timers:
                self._timers.popitem()[1].cancel()
            with logging_failure(f"Metering room {self.id}"):
                self.meter.finish()
            with logging_failure(f"Ending the calls of room {self.id}"):
                self._fail_calls(why)
            self._teardown = self._loop.create_task(self._tear_down(why))
        assert self._teardown
        return self._teardown

    async def _tear_down(self, why: SandroomError) -> None:
        """Closes the doors and destroys the instance. Every step runs, whichever others fail."""
        for step in (*self._doors, self.instance.destroy):
            with logging_failure(f"Tearing down room {self.id}"):
                await step()
        self._doors.clear()
        self.audit.record_end("room.closed", reason=why.message, **asdict(self.meter.usage))
        self._apply(Event.TORN_DOWN)
        while self._on_gone:
            with logging_failure(f"Cleaning up after room {self.id}"):
                self._on_gone.pop()()

"""What a room is apart from any one instance: its id, state, timers, usage and doors."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import asdict

from sandroom.api.audit import Audit
from sandroom.api.diagnostics import logger, logging_failure
from sandroom.api.errors import RoomClosedError, SandroomError
from sandroom.api.results import Enforced, RoomInfo, Snapshot, State
from sandroom.rooms.lifecycle import Event, Lifecycle, Phase
from sandroom.rooms.record import RoomRecord
from sandroom.rooms.usage import UsageMeter
from sandroom.walls.driver import Instance

if TYPE_CHECKING:
    from sandroom.api.retries import UnknownCalls
    from sandroom.api.stored_rooms import AgentState, DatabaseState
    from sandroom.api.tenants import TenantPolicy
    from sandroom.network.egress import Egress
    from sandroom.rooms.approvals import Approvals

_NUMBERS_PER_GENERATION = 1_000_000


class Reporting(NamedTuple):
    """Where a room says what happens to it."""

    audit: Audit
    on_usage: Callable[[Sequence[float]], None]
    on_state: Callable[[str, State], None]


def first_number(generation: int) -> int:
    """Where a process starts to count a room's things, above all that earlier ones have used."""
    return generation * _NUMBERS_PER_GENERATION


def expired(seconds: float | None) -> RoomClosedError:
    message = f"The room reached its lifetime of {seconds:g} s."
    return RoomClosedError(message, "Create one with a longer limits.lifetime.")


class RoomIdentity(ABC):
    """Acts on the transitions of `lifecycle`. It belongs to one event loop.

    This is the part that features and doors may use. `ManagedRoom` adds the instances.
    """

    enforced: Enforced  # from when its first instance has started
    policy: "TenantPolicy | None"  # on a server

    def __init__(self, record: RoomRecord, reporting: Reporting, generation: int = 0) -> None:
        """`generation` counts the processes that have held the room before this one."""
        self.record = record  # as it was granted. Each instance has a record of its own.
        self.id = record.id
        self.tenant = record.tenant
        self.quota = record.quota
        self.spec = record.spec  # with its doors and labels as they are now
        self.generation = generation
        self.is_kept = False
        self.origin: Snapshot | None = None
        self.audit = reporting.audit
        self.meter = UsageMeter(reporting.on_usage)
        self.exposed: dict[int, int] = {}  # each port's port on the host, or 0 for a preview
        self.previews: dict[int, tuple[str, int]] = {}  # each one's key, and its port on the host
        self.workload: DatabaseState | AgentState | None = None
        self.revisions: Counter[str] = Counter()  # as in RoomInfo
        self.move = ""  # as in KeptRoom
        self.sleeps_at: float | None = None
        self.egress: Egress | None = None  # its network rules, secrets and budgets
        self.function_calls: Counter[str] = Counter()
        self.created = time.time()
        self.expires: float | None = None
        self.lifetime: float | None = None  # as it was last set
        self.why_closed: SandroomError | None = None
        self._on_state = reporting.on_state
        self._lifecycle = Lifecycle(Phase.STORED if generation else Phase.NEW)
        self._loop = asyncio.get_running_loop()
        self._instance: Instance | None = None
        self._numbers: dict[str, int] = {}
        self._doors: list[Callable[[], Awaitable[None]]] = []
        self._on_gone: list[Callable[[], None]] = []
        self._holds = 0
        self._last_used = self._loop.time()
        self._teardown: asyncio.Task[None] | None = None
        self._timers: dict[str, asyncio.TimerHandle] = {}

    @property
    def state(self) -> State:
        return self._lifecycle.state

    @property
    def is_released(self) -> bool:
        return self._lifecycle.phase is Phase.RELEASED

    @property
    def info(self) -> RoomInfo:
        doors = self.spec.doors()
        if self.exposed:
            doors["ports"] = sorted(self.exposed)
        return RoomInfo(
            id=self.id,
            state=self.state,
            enforced=self.enforced,
            origin=self.origin,
            created=self.created,
            expires=self.expires,
            labels=self.spec.labels,
            doors=doors,
            kept=self.spec.keep,
            lease=self.spec.lease_seconds,
            revisions=dict(self.revisions),
        )

    @cached_property
    def approvals(self) -> "Approvals":
        from sandroom.rooms.approvals import Approvals

        return Approvals(self.audit)

    @property
    def has_approvals(self) -> bool:
        """Whether `approvals` has been made. Most rooms never need it."""
        return "approvals" in vars(self)

    def seconds_for_approval(self) -> float:
        return self.approvals.seconds_waited() if self.has_approvals else 0

    @cached_property
    def unknown_calls(self) -> "UnknownCalls":
        from sandroom.api.retries import UnknownCalls

        return UnknownCalls()

    def new_name(self, prefix: str) -> str:
        """Names a process, a watch or a report.

        No name is used twice, so a handle from before a restore cannot reach something newer.
        """
        self.reserve_name(prefix, first_number(self.generation))
        self._numbers[prefix] += 1
        return f"{prefix}{self._numbers[prefix]}"

    def reserve_name(self, prefix: str, number: int) -> None:
        """Keeps `new_name` above a number that is in use."""
        self._numbers[prefix] = max(self._numbers.get(prefix, 0), number)

    def _apply(self, event: Event) -> bool:
        before = self.state
        if not self._lifecycle.apply(event):
            return False
        logger.debug("Room %s is %s", self.id, self._lifecycle.phase.name.lower())
        if self.state != before:
            with logging_failure(f"Reporting the state of room {self.id}"):
                self._on_state(self.id, self.state)
        return True

    def set_timer(self, name: str, seconds: float | None, action: Callable[[], object]) -> None:
        """Replaces the timer of that name. With no time, it only cancels it."""
        if previous := self._timers.pop(name, None):
            previous.cancel()
        if seconds and not self.why_closed:
            self._timers[name] = self._loop.call_later(seconds, action)

    def _cancel_timers(self) -> None:
        while self._timers:
            self._timers.popitem()[1].cancel()

    def touch(self) -> None:
        """Notes a use of the room, which wakes it if it sleeps in memory."""
        self._last_used = self._loop.time()
        if not self._instance:
            return
        self._instance.expect_activity()
        if self._lifecycle.phase is Phase.SLEEPING and self._apply(Event.WAKE):
            self._instance.resume()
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
        if self._instance and self._apply(Event.SLEEP):
            self._instance.pause()
            self.meter.stop()
            self.audit.record_end("room.slept")

    def sleep_after(self, seconds: float | None) -> None:
        """Puts the room to sleep so long from now, however busy it is. None is never."""

        def sleep() -> None:
            self.sleeps_at = None
            self.sleep()

        self.sleeps_at = time.time() + seconds if seconds else None
        self.set_timer("sleep", seconds, sleep)

    @abstractmethod
    def _on_idle(self) -> None: ...

    def _check_idle(self) -> None:
        if not self.quota.idle:
            return
        idle_for = 0 if self._holds else self._loop.time() - self._last_used
        if idle_for < self.quota.idle:
            self.set_timer("idle", self.quota.idle - idle_for, self._check_idle)
        else:
            self._on_idle()

    def set_lifetime(self, seconds: float | None, expires: float | None = None) -> None:
        """Closes the room so long from now. None is never.

        `expires` is the end of a lifetime that began earlier.
        """
        now = time.time()
        self.lifetime, self.expires = seconds, expires or (now + seconds if seconds else None)
        self.set_timer("lifetime", self.expires and max(self.expires - now, 1e-9), self._expire)

    def _expire(self) -> None:
        self._begin_closing(expired(self.lifetime))

    def renew_lease(self) -> None:
        """Closes the room unless this is called again within its lease, if it has one."""
        self.set_timer("lease", self.spec.lease_seconds, self._lapse)

    def _lapse(self) -> None:
        message = f"The room's lease was not renewed for {self.spec.lease_seconds:g} s."
        hint = "Its client was stopped, or could not reach the server. A longer lease allows more."
        self._begin_closing(RoomClosedError(message, hint))

    async def close_with_room(self, close_door: Callable[[], Awaitable[None]]) -> None:
        """Has a door closed in the teardown. If the room has closed, does so now and raises."""
        if self.why_closed:
            await close_door()
            raise self.why_closed
        self._doors.append(close_door)

    async def _close_doors(self) -> None:
        doors, self._doors = self._doors, []
        for close_door in doors:
            with logging_failure(f"Tearing down room {self.id}"):
                await close_door()

    def when_gone(self, callback: Callable[[], None]) -> None:
        """Calls back after the teardown or the release, at once if that has happened already."""
        if self._lifecycle.phase in (Phase.GONE, Phase.RELEASED):
            callback()
        else:
            self._on_gone.append(callback)

    def _report_gone(self) -> None:
        self.egress = None  # it refers to the room
        while self._on_gone:
            with logging_failure(f"Cleaning up after room {self.id}"):
                self._on_gone.pop()()

    async def close(self) -> None:
        """Closes the room and waits for the teardown, which cancelling the caller does not stop."""
        self._begin_closing(RoomClosedError("The room is closed."))
        if self._teardown:
            await asyncio.shield(self._teardown)

    async def lose(self, why: SandroomError) -> None:
        """Closes the room in such a way that later processes report it as lost."""
        self._begin_closing(why, "room.lost")
        await self.close()

    @abstractmethod
    async def save(self) -> None:
        """Writes a kept room's record, if what it holds has changed."""

    @abstractmethod
    def instance_lost(self, instance: Instance, why: SandroomError) -> None:
        """Called when an instance has died, or has broken the protocol."""

    @abstractmethod
    def _fail_calls(self, why: SandroomError) -> None:
        """Ends the calls that are under way."""

    @abstractmethod
    async def _destroy(self, why: SandroomError) -> None:
        """Destroys the room's instances and files."""

    def _begin_closing(self, why: SandroomError, event: str = "room.closed") -> None:
        self.why_closed = self.why_closed or why  # a state listener must find it already set
        if self._apply(Event.CLOSE):
            logger.debug("Room %s closes because: %s", self.id, self.audit.redact(why.message))
            self._cancel_timers()
            with logging_failure(f"Metering room {self.id}"):
                self.meter.follow(None)
            with logging_failure(f"Ending the calls of room {self.id}"):
                self._fail_calls(why)
            self._teardown = self._loop.create_task(self._tear_down(why, event))

    async def _tear_down(self, why: SandroomError, event: str) -> None:
        """Closes the doors and destroys the rest. Every step runs, whichever others fail."""
        await self._close_doors()
        with logging_failure(f"Tearing down room {self.id}"):
            await self._destroy(why)
        self.audit.record_end(event, reason=why.message, **asdict(self.meter.usage))
        self._apply(Event.TORN_DOWN)
        self._report_gone()

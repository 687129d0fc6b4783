"""Keeps a server's reserve of memory free, at the cost of the tenant that holds the most.

Each round measures the tenants, and prepares the kernel for growth that is faster than the next
round: with the limits of their cgroups, if there are any, and with their oom_score_adj. If memory
is short already, it drops the spares, then kills a process, and last of all ends a room.
memory_shares.py makes the decisions.

A limit that is out of date has the kernel kill for no reason. So a thread measures and moves the
limits, and waits neither for the event loop nor for a kill to take effect.
"""

import asyncio
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple, Protocol

from sandroom.api.diagnostics import logging_failure
from sandroom.api.errors import RoomLostError
from sandroom.api.threads import in_own_thread, start_thread
from sandroom.linux.cgroups import FASTEST_GROWTH, MemoryGauge, MemoryReading
from sandroom.rooms.linux_room import LinuxRoom
from sandroom.rooms.memory_shares import FIRST_SCORE, Shares
from sandroom.rooms.room import LiveRoom
from sandroom.walls.driver import HeldMemory
from sandroom.walls.drivers import Drivers

if TYPE_CHECKING:
    from sandroom.walls.container.tenant_cgroups import TenantCgroups

_Rooms = Mapping[str, Sequence[LiveRoom]]  # by tenant
_SHORTEST_WAIT, _LONGEST_WAIT = 0.01, 1
_INTERVAL = 0.25
_IDLE_RATIO = 10  # of waiting to measuring, so that many rooms do not keep a core busy
_REFRESH = 5  # seconds, after which scores are set again, in case a room has changed its own
_GRACE = 0.1  # seconds, in which the kernel deals with a fast allocation. One kill is enough.
_TO_FREE = 2  # seconds that a kill gets to show an effect
_LEAST_PROCESS = 1 << 20
_LOST = "The room was lost: the host ran out of memory, and this tenant held the most."
_LOST_HINT = 'Files in memory count too: keep large ones with storage="disk".'


class _Admission(Protocol):
    """What the arbiter needs of `admission.MemoryAdmission`, which starts it."""

    rooms: set[LiveRoom]
    wanted: Counter[str]
    in_rooms: int

    @property
    def gauge(self) -> MemoryGauge: ...
    def read(self) -> MemoryReading: ...
    async def drop_spares(self) -> None: ...


class _Score(NamedTuple):
    value: int
    held: int  # by the tenant, when it was set
    at: float


def _held_by(room: LiveRoom) -> HeldMemory:
    with suppress(OSError):  # the room has died
        return room.instance.held_memory()
    return HeldMemory(0, 0)


class MemoryArbiter:
    def __init__(self, admission: _Admission, drivers: Drivers) -> None:
        self._admission = admission
        self._drivers = drivers
        self._cgroups: TenantCgroups | None = None
        self._latest: tuple[Shares, _Rooms] = Shares(), {}
        self._scores: dict[LinuxRoom, _Score] = {}
        self._unrelieved: set[LiveRoom] = set()  # a kill there has freed nothing
        self._short_since: float | None = None
        self._blamed = ""  # since then
        self._next_round = 0.0
        self._has_rooms, self._is_closed = threading.Event(), threading.Event()
        self._has_measured = asyncio.Event()
        self._dropping: asyncio.Task[None] | None = None
        self._loop = asyncio.get_running_loop()
        self._task = asyncio.create_task(self._act())
        self._watching = start_thread(self._watch)

    def is_among_largest(self, tenant: str, more: int) -> bool:
        return self._latest[0].is_among_largest(tenant, more)

    def wake(self) -> None:
        if (driver := self._drivers.base_if_prepared()) and driver.memory_cgroup:
            self._cgroups = driver.tenant_cgroups
        self._has_rooms.set()

    async def close(self) -> None:
        self._is_closed.set()
        self._has_rooms.set()
        self._task.cancel()
        await asyncio.wait(filter(None, (self._task, self._dropping)))
        await asyncio.wrap_future(self._watching)

    # On the thread

    def _watch(self) -> None:
        wait: float = 0
        while not self._is_closed.wait(min(wait, _LONGEST_WAIT)):
            self._has_rooms.wait()
            wait = _LONGEST_WAIT
            with logging_failure("Measuring the host's memory"):
                reading, rest = self._admission.read(), 0.0
                if not self._is_steady(reading):
                    reading, rest = self._measure()
                    self._loop.call_soon_threadsafe(self._has_measured.set)
                to_run_short = (reading.headroom - reading.reserve) / FASTEST_GROWTH
                wait = max(to_run_short, rest, _SHORTEST_WAIT)

    def _is_steady(self, now: MemoryReading) -> bool:
        """Whether the last round still holds. One reading costs far less than a round."""
        last = self._latest[0].reading
        has_moved = abs(now.headroom - last.headroom) > last.headroom / 16
        has_work = self._short_since or self._admission.wanted
        return not (has_moved or has_work or time.monotonic() >= self._next_round)

    def _rooms_by_tenant(self) -> _Rooms:
        self._has_rooms.clear()  # first, or a room that comes just now would be missed
        rooms: defaultdict[str, list[LiveRoom]] = defaultdict(list)
        if self._admission.rooms:
            self._has_rooms.set()
        for room in self._admission.rooms.copy():
            if room.identity.policy and not room.why_closed:
                rooms[room.tenant].append(room)
        return rooms

    def _measure(self) -> tuple[MemoryReading, float]:
        """Updates the shares and limits. Returns the lower reading, and the seconds to rest."""
        started, admission, cgroups = time.thread_time(), self._admission, self._cgroups
        rooms, count = self._rooms_by_tenant(), len(admission.rooms)
        first, held = admission.gauge.read(count, admission.in_rooms), dict.fromkeys(rooms, 0)
        for tenant, own in rooms.items():
            outside = [room for room in own if not (cgroups and isinstance(room, LinuxRoom))]
            held[tenant] += sum(_held_by(room).total for room in outside)
        in_cgroups: dict[str, int] = {}
        if cgroups and rooms:
            in_cgroups[""] = cgroups.held("", count)
            for tenant, own in rooms.items():
                in_cgroups[tenant] = cgroups.held(tenant, len(own))
                held[tenant] += in_cgroups[tenant]
        admission.in_rooms = sum(held.values())
        last = admission.gauge.read(count, admission.in_rooms)
        # With the lower headroom, a tenant that has grown since it was measured would look small,
        # and another would be blamed.
        lower, higher = sorted((first, last), key=lambda each: each.headroom)
        shares = self._latest[0].after(held, higher, time.monotonic())
        self._latest = shares, rooms
        # A limit is a sum of two readings, and is wrong by whatever changed between them.
        moved = higher.headroom - lower.headroom
        if cgroups:
            cgroups.limit_memory(shares.limits(in_cgroups), moved)
        rest = (time.thread_time() - started) * _IDLE_RATIO
        # One tenant's growth can hide behind what another frees, so rounds also come at intervals.
        interval = 0 if moved > higher.headroom / 16 else max(_INTERVAL, rest * _IDLE_RATIO)
        self._next_round = time.monotonic() + interval
        return lower, rest

    # On the event loop

    async def _act(self) -> None:
        while await self._has_measured.wait():
            self._has_measured.clear()
            with logging_failure("Sharing out the host's memory"):
                self._set_scores(*self._latest)
                await self._relieve(*self._latest)

    def _set_scores(self, shares: Shares, rooms: _Rooms) -> None:
        now = time.monotonic()
        scores, reading = shares.scores(), shares.reading
        earlier, self._scores = self._scores, {}
        step = max(reading.total // 200, reading.headroom // 8)
        for tenant, score in scores.items():
            for room in rooms[tenant]:
                if not isinstance(room, LinuxRoom):
                    continue
                last, held = earlier.pop(room, None), shares.held[tenant]
                is_tight = reading.headroom < 2 * reading.reserve
                is_old = last and is_tight and now > last.at + _REFRESH
                if not last or is_old or last.value != score or abs(held - last.held) > step:
                    room.instance.set_oom_score(score, reading.total // 1000)
                    last = _Score(score, held, now)
                self._scores[room] = last
        for room in earlier:
            room.instance.set_oom_score(FIRST_SCORE, 0)  # as a new room has it

    async def _relieve(self, shares: Shares, rooms: _Rooms) -> None:
        now = time.monotonic()
        reserve, wanted = shares.reading.reserve, self._admission.wanted
        owed = sum(size for name, size in wanted.items() if not shares.is_among_largest(name, size))
        headroom = shares.reading.headroom - shares.expected - owed
        if headroom < 2 * reserve and (not self._dropping or self._dropping.done()):
            self._dropping = asyncio.create_task(self._admission.drop_spares())
        if headroom >= reserve or not (tenant := shares.first_to_give_way()):
            self._short_since = None
            self._unrelieved.clear()
            return
        if not self._short_since or tenant != self._blamed:
            self._short_since, self._blamed = now, tenant
        if now < self._short_since + _GRACE and not shares.expected:
            return
        sizes = await in_own_thread(lambda: {room: _held_by(room) for room in rooms[tenant]})
        # The kernel may have killed something since the round began.
        headroom += max(self._admission.read().headroom - shares.reading.headroom, 0)
        sizes = {room: size for room, size in sizes.items() if not room.why_closed}
        killable = {
            room: size.in_processes
            for room, size in sizes.items()
            if size.in_processes >= _LEAST_PROCESS and room not in self._unrelieved
        }
        if sizes and headroom + sum(killable.values()) < reserve // 2:
            await self._end_room(max(sizes, key=lambda room: sizes[room].total))
        elif killable and headroom < reserve:
            room = max(killable, key=killable.__getitem__)
            await self._kill_process(room, sizes[room].total)
        # Otherwise only files are left, and nobody needs their memory yet.
        self._short_since = None

    async def _kill_process(self, room: LiveRoom, held: int) -> None:
        """Returns once the room has shrunk, and has stopped shrinking."""
        room.reclaim_process()
        give_up_at, has_shrunk = time.monotonic() + _TO_FREE, False
        while time.monotonic() < give_up_at:
            await asyncio.sleep(2 * _SHORTEST_WAIT)
            before, held = held, (await in_own_thread(lambda: _held_by(room))).total
            if held < before - _LEAST_PROCESS // 2:
                has_shrunk = True
            elif has_shrunk:
                return
        if not has_shrunk:  # a VM, for one, keeps what its processes have freed
            self._unrelieved.add(room)

    async def _end_room(self, room: LiveRoom) -> None:
        room.report_reclaimed("room")
        room.when_gone((gone := asyncio.Event()).set)
        room.lose(RoomLostError(_LOST, _LOST_HINT))
        with suppress(TimeoutError):
            async with asyncio.timeout(_TO_FREE):
                await gone.wait()

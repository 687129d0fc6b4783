"""Keeps a server's reserve of memory free, at the cost of the tenant that holds the most.

Each round measures the tenants, and prepares the kernel for growth that is faster than the next
round: with the limits of their cgroups, if there are any, and with their oom_score_adj. If memory
is short already, it drops the spares, then kills a process, and last of all ends a room.
memory_shares.py makes the decisions.
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

from sandroom.api.diagnostics import logging_failure
from sandroom.api.errors import RoomLostError
from sandroom.linux.cgroups import FASTEST_GROWTH, MemoryGauge, MemoryReading
from sandroom.rooms.linux_room import LinuxRoom
from sandroom.rooms.memory_shares import FIRST_SCORE, Shares
from sandroom.rooms.room import LiveRoom
from sandroom.walls.driver import HeldMemory
from sandroom.walls.drivers import Drivers

if TYPE_CHECKING:
    from sandroom.walls.container.tenant_cgroups import TenantCgroups

T = TypeVar("T")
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
        self._shares = Shares()
        self.is_among_largest = self._shares.is_among_largest
        self._scores: dict[LinuxRoom, _Score] = {}
        self._unrelieved: set[LiveRoom] = set()  # a kill there has freed nothing
        self._short_since: float | None = None
        self._blamed = ""  # since then
        self._next_round = 0.0
        self._rest = 0.0  # the least seconds between two rounds
        self._has_rooms = asyncio.Event()
        self._dropping: asyncio.Task[None] | None = None
        self._thread = ThreadPoolExecutor(1, "sandroom-memory")  # other work must not delay it
        self._task = asyncio.create_task(self._run())

    def wake(self) -> None:
        self._has_rooms.set()

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait(filter(None, (self._task, self._dropping)))
        await asyncio.to_thread(self._thread.shutdown)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    async def _run(self) -> None:
        while await self._has_rooms.wait():
            wait: float = _LONGEST_WAIT
            with logging_failure("Sharing out the host's memory"):
                reading, least = self._admission.read(), _SHORTEST_WAIT
                if not self._is_steady(reading):
                    await self._round()
                    reading, least = self._shares.reading, max(least, self._rest)
                wait = max((reading.headroom - reading.reserve) / FASTEST_GROWTH, least)
            await asyncio.sleep(min(wait, _LONGEST_WAIT))

    def _is_steady(self, now: MemoryReading) -> bool:
        """Whether the last round still holds. One reading costs far less than a round."""
        last = self._shares.reading
        has_moved = abs(now.headroom - last.headroom) > last.headroom / 16
        has_work = self._short_since or self._admission.wanted
        return not (has_moved or has_work or time.monotonic() >= self._next_round)

    async def _round(self) -> None:
        rooms: defaultdict[str, list[LiveRoom]] = defaultdict(list)
        for room in self._admission.rooms:
            if room.identity.policy and not room.why_closed:
                rooms[room.tenant].append(room)
        if not self._admission.rooms:
            self._has_rooms.clear()  # after this round, which lifts the limits
        driver = self._drivers.base_if_prepared()
        cgroups = driver.tenant_cgroups if driver and driver.memory_cgroup else None
        self._rest = await self._in_thread(lambda: self._measure(rooms, cgroups)) * _IDLE_RATIO
        # One tenant's growth can hide behind what another frees, so rounds also come at intervals.
        self._next_round = time.monotonic() + max(_INTERVAL, self._rest * _IDLE_RATIO)
        self._set_scores(rooms)
        await self._relieve(rooms)

    def _measure(
        self, rooms: Mapping[str, Sequence[LiveRoom]], cgroups: "TenantCgroups | None"
    ) -> float:
        """Updates the shares and the cgroups' limits. Returns the CPU time that it took."""
        started, count = time.thread_time(), len(self._admission.rooms)
        first, held = self._admission.gauge.read(count), dict.fromkeys(rooms, 0)
        for tenant, own in rooms.items():
            outside = [room for room in own if not (cgroups and isinstance(room, LinuxRoom))]
            held[tenant] += sum(_held_by(room).total for room in outside)
        in_cgroups: dict[str, int] = {}
        if cgroups and rooms:
            in_cgroups[""] = cgroups.held("", count)
            for tenant, own in rooms.items():
                in_cgroups[tenant] = cgroups.held(tenant, len(own))
                held[tenant] += in_cgroups[tenant]
        last = self._admission.gauge.read(count)
        # With the lower headroom, a tenant that has grown since it was measured would look small,
        # and another would be blamed.
        reading = max(first, last, key=lambda each: each.headroom)
        self._shares.update(held, reading, time.monotonic())
        # A limit is a sum of two readings, and is wrong by whatever changed between them.
        moved = abs(first.headroom - last.headroom)
        if cgroups and (not rooms or moved < max(reading.reserve, reading.headroom // 4) // 8):
            cgroups.limit_memory(self._shares.limits(in_cgroups))
        return time.thread_time() - started

    def _set_scores(self, rooms: Mapping[str, Sequence[LiveRoom]]) -> None:
        shares, now = self._shares, time.monotonic()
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

    async def _relieve(self, rooms: Mapping[str, Sequence[LiveRoom]]) -> None:
        shares, now = self._shares, time.monotonic()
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
        sizes = await self._in_thread(lambda: {room: _held_by(room) for room in rooms[tenant]})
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
            before, held = held, (await self._in_thread(lambda: _held_by(room))).total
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
            await asyncio.wait_for(gone.wait(), _TO_FREE)

"""Decides when each room is checked.

No room can gain more memory than the whole machine does. So the loop reads one figure, the
machine's, and checks a room when that has grown by as much as the room had to spare. Idle rooms
therefore cost little, however many there are. Memory that is freed elsewhere can hide a room's
growth, so each room is also checked at intervals. disk.py does the like with free space.
"""

import math
import os
import select
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from sandroom.linux import libc
from sandroom.linux.watcher import (
    EXPECT_ACTIVITY,
    MEASURE_DISK,
    MEMORY_KILLED,
    READY,
    REPORT,
    REQUEST,
    SET_QUOTA,
    WATCH,
    WATCH_GVISOR,
)
from sandroom.linux.watcher.cpu import CpuLimit
from sandroom.linux.watcher.disk import DiskLimit, HostSpace
from sandroom.linux.watcher.memory import MemoryLimit
from sandroom.linux.watcher.processes import ProcessTable, pid_namespace, read, sum_of_sizes

_FASTEST_GROWTH = 8e9  # bytes a second
_FASTEST_WRITER = 4e9
_SHORTEST_WAIT, _LONGEST_WAIT = 0.004, 0.05
_LEAST_GROWTH = 2 << 20  # less is noise in the machine's figure
_BUSY_INTERVAL, _IDLE_INTERVAL = 0.25, 8.0
_FRACTION_INTERVALS = (0.01, 0.5)
_NEW_USER, _NEW_IPC = 0x10000000, 0x08000000


def _machine_memory() -> int:
    """Returns the bytes that the whole machine uses for anything that a room's limit counts."""
    names = (b"AnonPages", b"Shmem", b"PageTables", b"SUnreclaim")
    text = read("/proc/meminfo")
    return sum_of_sizes(text, *names, b"SwapTotal") - sum_of_sizes(text, b"SwapFree")


def _is_alive(pid: int) -> bool:
    """A process loses its memory first of all when it ends, and with that its command line."""
    return bool(read(f"/proc/{pid}/cmdline"))


class _Check:
    """Work that is repeated, ever more seldom while it finds the room idle.

    Each run has a thread of its own, so that a room which is slow to inspect delays no other.
    """

    def __init__(
        self, work: Callable[[], bool], busy: float, idle: float, ended: threading.Event
    ) -> None:
        self.due = time.monotonic() + busy
        self.is_running = False
        self._work = work
        self._interval = self._busy = busy
        self._idle = idle
        self._ended = ended

    @property
    def is_idle(self) -> bool:
        return self._interval >= 1

    def expect_activity(self) -> None:
        self._interval = self._busy
        self.due = min(self.due, time.monotonic() + self._busy)

    def start(self) -> None:
        if not self.is_running:
            self.is_running = True
            threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        with suppress(FileNotFoundError, ProcessLookupError):  # the room has ended
            self._interval = self._busy if self._work() else min(self._interval * 1.5, self._idle)
        due = time.monotonic() + self._interval
        self.due = math.ceil(due) if self.is_idle else due  # so that idle rooms share a listing
        self.is_running = False
        self._ended.set()


class _Room:
    """One watched room, with a check for each of its limits."""

    def __init__(self, watcher: "_Watcher", number: int, pid: int) -> None:
        self.number = number
        self.pidfd = libc.pidfd_open(pid)
        self.namespace = pid_namespace(pid)
        if not self.namespace and _is_alive(pid):
            raise PermissionError("The room's processes cannot be inspected.")
        self.checks: list[_Check] = []
        self.disk_name = ""
        self._watcher = watcher
        self._pid = pid
        self._memory: tuple[MemoryLimit, _Check] | None = None
        self._disk: tuple[DiskLimit, _Check] | None = None
        self._growth_at_check = watcher.growth
        self._lowest = watcher.memory  # the machine's figure, since the last check

    def _report(self, event: int) -> None:
        _report(event, self.number)

    def _unless_ending(self, work: Callable[[], bool]) -> bool:
        try:
            return work()
        except PermissionError:  # the kernel's answer about a process that is half gone
            if _is_alive(self._pid):
                raise
            return False

    def limit_memory(self, size: int, is_on_disk: bool) -> None:
        limit = MemoryLimit(size, self._pid, lambda: self._report(MEMORY_KILLED), is_on_disk)

        def work() -> bool:
            since = time.monotonic() - _BUSY_INTERVAL
            if self.spare_memory <= 0:  # a process that an older listing lacks may have grown
                self._growth_at_check, self._lowest = self._watcher.growth, self._watcher.memory
                since = self._watcher.polled_at if limit.headroom < 0 else self._watcher.grown_at
            pids = self._watcher.table.members(self.namespace, since)
            libc.enter_namespace(self.pidfd, _NEW_IPC)
            return limit.check(pids)

        self._memory = limit, self._add_check(work)

    def _add_check(self, work: Callable[[], bool]) -> _Check:
        guarded = partial(self._unless_ending, work)
        self.checks.append(_Check(guarded, _BUSY_INTERVAL, _IDLE_INTERVAL, self._watcher.changed))
        return self.checks[-1]

    def limit_disk(self, name: str, size: int, reserve: int, action: int) -> None:
        def members(since: float | None = None) -> list[int]:
            return self._watcher.table.members(self.namespace, since or time.monotonic())

        def sharers() -> list[int]:
            others = [room for room in self._watcher.on_disk.get(name, ()) if room is not self]
            table, now = self._watcher.table, time.monotonic()
            return [p for r in others for p in table.members(r.namespace, now) if p != r._pid]

        self.disk_name = name
        self._watcher.on_disk[name] = (*self._watcher.on_disk.get(name, ()), self)
        space, kind = self._watcher.space, (action == WATCH_GVISOR, action != WATCH)
        limit = DiskLimit(
            name, size, reserve, space, self._pid, members, self._report, *kind, sharers
        )
        # The checks that one poll starts share a listing, so idle rooms do not each need their own.
        self._disk = limit, self._add_check(lambda: limit.check(members(self._watcher.polled_at)))

    def measure_disk(self) -> None:
        if self._disk:
            self._disk[0].requests += 1
            self._disk[1].start()

    def set_quota(self, size: int) -> None:
        if self._disk:
            self._disk[0].new_limit = size

    def disk_due_at(self, *, if_busy: bool = False) -> float:
        """How much of the host's space must have been taken for the room's next check."""
        if not self._disk or (if_busy and self._disk[1].is_idle):
            return math.inf
        return self._disk[0].due_at

    def limit_cpus(self, cpus: float, is_gvisor: bool) -> None:
        def members() -> list[int]:
            max_age = _FRACTION_INTERVALS[0] if limit.is_fraction else _BUSY_INTERVAL
            return self._watcher.table.members(self.namespace, time.monotonic() - max_age)

        limit = CpuLimit(cpus, self._pid, members, is_gvisor)
        intervals = _FRACTION_INTERVALS if limit.is_fraction else (_BUSY_INTERVAL, _IDLE_INTERVAL)
        self.checks.append(_Check(limit.check, *intervals, self._watcher.changed))

    @property
    def spare_memory(self) -> float:
        """The least that the room can have left. Below zero, it is due for a check."""
        if not self._memory:
            return float("inf")
        limit, check = self._memory
        headroom = limit.headroom
        if check.is_idle:  # other programs that take memory and free it do not add up
            grown = self._watcher.memory - self._lowest
        else:
            grown = self._watcher.growth - self._growth_at_check
        # Half, because memory that is freed elsewhere hides some growth.
        return headroom if headroom < 0 else max(headroom // 2, _LEAST_GROWTH) - grown

    def start_due_checks(self, now: float, lowest: int) -> None:
        self._lowest = min(self._lowest, lowest)
        if self._memory and self.spare_memory <= 0:
            self._memory[1].start()
        if self._disk and self._disk[0].is_due:
            self._disk[1].start()
        for check in self.checks:
            if check.due <= now:
                check.start()


def _report(event: int, number: int = 0) -> None:
    with suppress(BlockingIOError):  # the owner is not reading, and a kill must not wait for it
        os.write(sys.stdout.fileno(), REPORT.pack(event, number))


class _Watcher:
    def __init__(self, owner: int) -> None:
        self.table = ProcessTable()
        self.space = HostSpace()
        self.on_disk: dict[str, tuple[_Room, ...]] = {}  # rooms share the disk of their volumes
        self.growth = 0  # the sum of all rises in the machine's memory
        self.grown_at = self.polled_at = 0.0  # when the figure last rose, and was last read
        self._owner = owner
        self.memory = self._lowest = _machine_memory()
        # The rooms are looked at again at this time or this growth, or after a change.
        self._next_due = self._next_growth = 0.0
        self._next_taken = self._next_taken_if_busy = math.inf  # the same, for the disk's space
        self.changed = threading.Event()
        self._wait = _LONGEST_WAIT
        self._rooms: dict[int, _Room] = {}
        self._by_pidfd: dict[int, _Room] = {}
        self._ended: list[_Room] = []
        self._events = select.epoll()
        for fd in (owner, sys.stdin.fileno()):
            self._events.register(fd, select.EPOLLIN)

    def run(self) -> None:
        """Serves requests until the owner ends, or closes its end of the pipe."""
        next_poll = 0.0
        while True:
            wait = max(next_poll - time.monotonic(), 0) if self._rooms or self._ended else None
            for fd, _ in self._events.poll(wait):
                if fd in self._by_pidfd:
                    self._forget(self._by_pidfd[fd])
                elif fd == self._owner or not (data := os.read(fd, REQUEST.size * 256)):
                    return
                else:
                    for request in REQUEST.iter_unpack(data):
                        self._handle(*request)
            if (now := time.monotonic()) >= next_poll:
                next_poll = now + min(self._poll_space(), self._poll_memory(now))

    def _handle(
        self,
        action: int,
        number: int,
        pid: int,
        memory: int,
        cpus: float,
        disk: bytes,
        quota: int,
        reserve: int,
    ) -> None:
        self.changed.set()
        if action == MEASURE_DISK:
            if number in self._rooms:
                self._rooms[number].measure_disk()
            return
        if action == SET_QUOTA:
            if number in self._rooms:
                self._rooms[number].set_quota(quota)
            return
        if action == EXPECT_ACTIVITY:
            for check in self._rooms[number].checks if number in self._rooms else ():
                check.expect_activity()
            return
        if not self._rooms:  # the machine's figure was not read while there were none
            self.memory = self._lowest = _machine_memory()
        with suppress(ProcessLookupError):  # it has ended already
            room = self._rooms[number] = _Room(self, number, pid)
            self._by_pidfd[room.pidfd] = room
            self._events.register(room.pidfd, select.EPOLLIN)
            self.table.rooms.add(room.namespace)
            if memory:
                room.limit_memory(memory, bool(disk))
            if quota:
                self.space.poll()
                room.limit_disk(disk.decode(), quota, reserve, action)
                self._next_taken = self._next_taken_if_busy = 0
            if cpus:
                room.limit_cpus(cpus, action == WATCH_GVISOR)

    def _forget(self, room: _Room) -> None:
        self._events.unregister(room.pidfd)
        del self._rooms[room.number], self._by_pidfd[room.pidfd]
        if left := tuple(r for r in self.on_disk.get(room.disk_name, ()) if r is not room):
            self.on_disk[room.disk_name] = left
        else:
            self.on_disk.pop(room.disk_name, None)
        # The kernel may already have given the namespace's number to a newer room.
        if all(other.namespace != room.namespace for other in self._rooms.values()):
            self.table.rooms.discard(room.namespace)
        self._ended.append(room)
        self.changed.set()

    def _poll_space(self) -> float:
        """Reads the host's free space if any room has a soft quota. Returns the seconds to wait."""
        if self._next_taken < math.inf:
            self.space.poll()
        if self.space.taken >= self._next_taken:
            self.changed.set()
        return max((self._next_taken_if_busy - self.space.taken) / _FASTEST_WRITER, _SHORTEST_WAIT)

    def _poll_memory(self, now: float) -> float:
        """Reads the machine's figure, starts due checks, and returns the seconds to wait."""
        self.polled_at, memory = now, _machine_memory()
        is_steady = abs(memory - self.memory) < _LEAST_GROWTH
        if not is_steady:
            if memory > self.memory:
                self.grown_at = now
                self.growth += memory - self.memory
            self.memory, self._lowest = memory, min(self._lowest, memory)
        if self.changed.is_set() or now >= self._next_due or self.growth >= self._next_growth:
            self._start_due_checks(now)
        if is_steady:
            wait = self._wait * 1.25
        else:  # the least time in which a room could use up its spare memory
            wait = (self._next_growth - self.growth) / _FASTEST_GROWTH
        self._wait = min(max(wait, _SHORTEST_WAIT), _LONGEST_WAIT)
        return max(min(self._wait, self._next_due - now), _SHORTEST_WAIT)

    def _start_due_checks(self, now: float) -> None:
        self.changed.clear()
        spare = due = math.inf
        for room in self._rooms.values():
            room.start_due_checks(now, self._lowest)
            spare = min(spare, room.spare_memory)
            due = min([due, *(check.due for check in room.checks if not check.is_running)])
        self._lowest, self._next_due, self._next_growth = self.memory, due, self.growth + spare
        rooms = self._rooms.values()
        self._next_taken = min((room.disk_due_at() for room in rooms), default=math.inf)
        busy = (room.disk_due_at(if_busy=True) for room in rooms)
        self._next_taken_if_busy = min(busy, default=math.inf)
        for room in [room for room in self._ended if not any(c.is_running for c in room.checks)]:
            self._ended.remove(room)
            os.close(room.pidfd)


def _fail(failure: threading.ExceptHookArgs) -> None:
    """The owner ends all rooms when the watcher ends, so none goes on without its limit."""
    threading.__excepthook__(failure)
    os._exit(1)


def main(user_namespace: int, owner: int) -> None:
    threading.excepthook = _fail
    libc.enter_namespace(user_namespace, _NEW_USER)
    os.set_blocking(sys.stdout.fileno(), False)
    watcher = _Watcher(owner)
    _report(READY)
    watcher.run()

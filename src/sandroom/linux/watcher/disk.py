"""A soft quota: measures a room's folder, and stops the processes that write past its limit.

A room cannot grow by more than the host's free space shrinks. So it is measured when that has
shrunk by half of what the room had left, and only if the room has run since. Its running threads
are paused for such a measurement, so that it can neither outrun the walk nor move files past it.
"""

import itertools
import math
import os
import resource
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Literal, NamedTuple

from sandroom.linux.watcher import DISK_LOST, DISK_MEASURED, DISK_STOPPED, shared_memory
from sandroom.linux.watcher.cpu import stop_running_threads
from sandroom.linux.watcher.disk_usage import (
    INODE_COST,
    DeletedFiles,
    MovedError,
    folder_size,
    spare_space,
)
from sandroom.linux.watcher.processes import Stat, kill, read

_MIB = 1 << 20
_LEAST_STEP = 8 * _MIB
_SLACK = _MIB  # what a full room may add before it is stopped, since deleting writes too
_UNTIL_READ_ONLY = 32 * _MIB
_UNTIL_CLOSED = 64 * _MIB
_REST = 20  # an unhurried walk waits this many times as long as the last one took
_PAUSE_INTERVAL = 0.01
_ATTEMPTS = 5

Action = Literal["none", "stop writers", "stop all", "close"]


class HostSpace:
    """The free space of the file system that holds the disks, which is the working folder's."""

    def __init__(self) -> None:
        self.now = os.statvfs(".")
        self.taken = 0  # the sum of all its falls, with inodes at their cost
        self.changes = 0

    @property
    def free(self) -> int:
        return self.now.f_bavail * self.now.f_frsize

    def poll(self) -> None:
        before, self.now = self.now, os.statvfs(".")
        self.changes += before != self.now
        self.taken += max(before.f_bavail - self.now.f_bavail, 0) * self.now.f_frsize
        self.taken += max(before.f_favail - self.now.f_favail, 0) * INODE_COST


class Escalation:
    """Decides what happens to a room that grows while it is full. Does no I/O.

    Its writers are stopped, and it goes on. Each new command could add a little before it is
    stopped too, so after a while files become read-only. A room that gets around that is closed.

    In a jail, the only writer is the room's whole kernel. So its files become read-only at once.
    """

    def __init__(self, limit: int, used: int, is_jail: bool = False) -> None:
        self._is_jail = is_jail
        self.is_full = False
        self.limit = limit
        self._mark = used  # growth is counted from here
        self._was_growing = False
        self._first_stop = self._read_only_from = math.inf

    @property
    def is_read_only(self) -> bool:
        return self._read_only_from < math.inf

    def rest(self) -> None:
        """Notes that the room has not run since the last decision."""
        self._was_growing = False

    def count_from(self, used: int) -> None:
        """Notes what the room holds once its writers have been stopped."""
        self._mark = used

    def decide(self, used: int, spare: int) -> Action:
        self.is_full = used > self.limit or spare < 0
        was_growing, self._was_growing = self._was_growing, False
        if not self.is_full:
            self._mark, self._first_stop, self._read_only_from = used, math.inf, math.inf
            return "none"
        if used <= self._mark + _SLACK:
            self._mark = min(self._mark, used)
            return "none"
        self._mark, self._was_growing = used, True
        self._first_stop = min(self._first_stop, used)
        if used > self._read_only_from + _UNTIL_CLOSED:
            return "close"
        if self._is_jail or used > self._first_stop + _UNTIL_READ_ONLY:
            self._read_only_from = min(self._read_only_from, used)
        if self._is_jail:
            return "none"
        return "stop all" if was_growing else "stop writers"


class _Activity(NamedTuple):
    """What a process has done so far, with the children that it has waited for."""

    started: int
    work: int
    written: int | None  # None if the kernel does not say


def _activity(pid: int) -> _Activity:
    stat = Stat(f"/proc/{pid}")
    written = read(f"/proc/{pid}/io").partition(b"\nwrite_bytes:")[2].split()
    work = stat.cpu_ticks + stat.page_faults
    return _Activity(stat.started, work, int(written[0]) if written else None)


def _written(before: dict[int, _Activity], after: dict[int, _Activity]) -> dict[int, int | None]:
    """Returns the bytes that each process wrote in between, for those that ran at all."""
    found = {}
    for pid, now in after.items():
        if (then := before.get(pid)) != now:
            earlier = then.written if then and then.started == now.started else 0
            found[pid] = now.written and now.written - (earlier or 0)
    return found


def choose_writers(written: dict[int, int | None]) -> list[int]:
    """Picks the processes that may have filled the disk, and spares one that added a log line."""
    least = max(max(filter(None, written.values()), default=0) // 16, 1)
    return [pid for pid, size in written.items() if size is None or size >= least]


class DiskLimit:
    """One room's soft quota. It needs a check once the host's `taken` has reached `due_at`."""

    def __init__(
        self,
        name: str,
        limit: int,
        reserve: int,
        host: HostSpace,
        first_process: int,
        members: Callable[[], list[int]],
        report: Callable[[int], None],
        is_gvisor: bool,
        is_jail: bool,
        sharers: Callable[[], list[int]],
    ) -> None:
        """`sharers` lists the processes of other rooms that can write to the same disk."""
        self.requests = 0  # for a new reading, which the owner waits for
        self._answered = 0
        self._folder = f"disks/{name}"
        self.new_limit = self._limit = limit  # the next check applies a new one
        self._reserve = reserve
        self._host = host
        self._first_process = first_process
        self._members = members
        self._sharers = sharers
        self._report = report
        self._is_gvisor = is_gvisor
        self._used = self._seen = int(read(f"{self._folder}/used") or 0)
        self._unseen = 0  # an estimate of the deleted files that /proc gives no size for
        self._free = host.free
        self._escalation = Escalation(limit, self._used, is_jail)
        self._walked: dict[int, _Activity] = {}  # as of the last walk
        self._paused: dict[int, _Activity] = {}  # as of the last one that paused the room
        self._before: dict[int, _Activity] = {}  # as of the last decision
        self._checked: dict[int, _Activity] = {}
        self._changes = -1  # the host's count, at the last walk
        self._next_walk = 0.0
        self._plan(host.taken)

    @property
    def is_due(self) -> bool:
        is_asked = self.requests > self._answered or self.new_limit != self._limit
        return is_asked or self._host.taken >= self.due_at

    def _spare(self) -> int:
        return spare_space(os.statvfs("."), self._reserve)

    def _plan(self, since: int) -> None:
        """`since` is what the host had given out when the room was last measured in a pause."""
        self._headroom = max(min(self._limit - self._used, self._spare()), 0)
        self._step = max(self._headroom // 2, _LEAST_STEP) if self._headroom else _SLACK
        self.due_at: int = since + self._step

    def _apply_new_limit(self) -> None:
        """A lower limit brings the next walk forward. For a full room, any change does."""
        before, self._limit = self._limit, self.new_limit
        self._escalation.limit = self._limit
        if self._limit != before and self._escalation.is_full:
            self.due_at = self._host.taken
        elif self._limit < before:
            self._plan(since=self.due_at - self._step)

    def _activities(self) -> dict[int, _Activity]:
        return {pid: _activity(pid) for pid in self._members()}

    def check(self, pids: list[int]) -> bool:
        """Returns whether the room has run since the last check.

        Call it on a thread that then ends, since that is what ends a pause.
        """
        self._apply_new_limit()
        requests, is_urgent = self.requests, self._host.taken >= self.due_at
        is_stale = time.monotonic() >= self._next_walk and self._host.changes != self._changes
        is_wanted = is_stale or requests > self._answered
        now = {pid: _activity(pid) for pid in pids}
        has_run, is_active, self._checked = now != self._walked, now != self._checked, now
        if has_run and is_wanted and not is_urgent:
            is_urgent = self._escalation.is_full or not self._walk_unpaused(now)
        if is_urgent and now != self._paused:
            self._walk_paused()
        elif is_urgent or (self._escalation.is_full and not has_run):
            self._escalation.rest()
            self._enforce(now)  # the host may have space again
        while self._answered < requests:
            self._answered += 1
            self._report(DISK_MEASURED)
        return is_active

    def _walk_unpaused(self, now: dict[int, _Activity]) -> bool:
        """Keeps the room's usage current. Returns False if it needs a closer look."""
        try:
            used = self._measure(now, lambda: None)
        except MovedError:
            return True
        if used > self._limit or self._spare() < 0:
            return False
        self._escalation.decide(used, 0)
        self._before = now
        # Such a walk can miss files, so it only ever brings the next paused one forward.
        self.due_at = min(self.due_at, self._host.taken + max(self._limit - used, _LEAST_STEP))
        return True

    def _walk_paused(self) -> None:
        start, taken, paused_at = self._activities(), self._host.taken, 0.0
        allowed = max(self._headroom - self._step, 0) + _UNTIL_CLOSED

        def keep_paused() -> None:
            nonlocal paused_at
            if time.monotonic() - paused_at < _PAUSE_INTERVAL:
                return
            stop_running_threads([*self._others(), *self._sharers()], self._is_gvisor, b"RD")
            # A write that is under way goes on through a pause, and can be 2 GiB long.
            if self._host.taken - taken > allowed:
                written = _written(start, now := self._activities())
                if sum(filter(None, written.values())) > allowed:
                    self._stop(choose_writers(written), now)
            paused_at = time.monotonic()

        for attempt in itertools.count():
            if attempt >= _ATTEMPTS:  # it cannot be paused, and must not go on unmeasured
                now = self._activities()
                self._stop(list(_written(start, now)), now)
            paused_at = 0.0
            keep_paused()
            with suppress(MovedError):  # by a thread that woke meanwhile, and is paused next
                self._used = self._measure(now := self._activities(), keep_paused)
                break
        self._paused = now
        if self._enforce(self._activities()) != "none":
            # The writers added more behind the walk, which must not be blamed on the next command.
            with suppress(MovedError):
                self._used = self._measure(self._activities(), keep_paused)
                self._escalation.count_from(self._used)

    def _others(self) -> list[int]:
        return [pid for pid in self._members() if pid != self._first_process]

    def _measure(self, now: dict[int, _Activity], between: Callable[[], None]) -> int:
        started, space, self._changes = time.monotonic(), os.statvfs("."), self._host.changes
        seen = folder_size(f"{self._folder}/files", between)
        shm = os.stat(f"/proc/{self._first_process}/root/dev/shm").st_dev
        deleted = DeletedFiles(self._others(), space.f_blocks, {shm, shared_memory.DEVICE})
        seen += deleted.size
        # A room with files of unknown size is charged for the space that went missing, as far as
        # its own writes could explain that. Within the reserve, it is charged for all of it.
        free = space.f_bavail * space.f_frsize
        taken = self._free - free
        if self._spare() >= 0:
            taken = min(taken, sum(filter(None, _written(self._walked, now).values())))
        self._unseen = max(self._unseen + taken - (seen - self._seen), 0) * deleted.may_be_more
        self._seen, self._free, self._walked = seen, free, now
        self._next_walk = time.monotonic() + (time.monotonic() - started) * _REST
        with suppress(OSError), open(f"{self._folder}/used", "r+b", buffering=0) as file:
            file.write(b"%-20d" % (seen + self._unseen))  # in place, so a full disk takes it too
        return seen + self._unseen

    def _enforce(self, now: dict[int, _Activity]) -> Action:
        was_read_only = self._escalation.is_read_only
        action = self._escalation.decide(self._used, self._spare())
        written, self._before = _written(self._before, now), now
        if self._escalation.is_read_only != was_read_only:
            self._set_read_only(not was_read_only)
        if action == "close" and (first := now.get(self._first_process)):
            kill(self._first_process, first.started, lambda: self._report(DISK_LOST))
        elif action != "none":
            self._stop(list(written) if action == "stop all" else choose_writers(written), now)
        self._plan(self._host.taken)
        return action

    def _stop(self, pids: list[int], now: dict[int, _Activity]) -> None:
        for pid in pids:
            if pid != self._first_process:
                kill(pid, now[pid].started, lambda: self._report(DISK_STOPPED))

    def _set_read_only(self, is_read_only: bool) -> None:
        """Sets the largest file to nothing, or back. New commands inherit that from roomd."""
        for pid in (self._first_process, *self._others()):
            with suppress(ProcessLookupError, PermissionError):
                hard = resource.prlimit(pid, resource.RLIMIT_FSIZE)[1]
                resource.prlimit(pid, resource.RLIMIT_FSIZE, (0 if is_read_only else hard, hard))

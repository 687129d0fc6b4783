"""Keeps a room within its CPUs.

The owner pins a room to whole cores, and the room's seccomp filter keeps it there. The watcher
moves it when those cores are crowded, and pauses it if its limit is a fraction of them.
"""

import math
import os
import signal
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from sandroom.linux import libc
from sandroom.linux.watcher.processes import Stat, numbers_in, read, status_field

_TICKS = os.sysconf("SC_CLK_TCK")
_BURST = 0.02  # seconds of CPU time that a room can save up
_LONGEST_PAUSE = 0.25
_PAUSE_STEP = 0.02
_MOVE_INTERVAL = 0.2
_QUIET_SIGNALS = (signal.SIGURG, signal.SIGWINCH, signal.SIGCHLD)


def _idle_seconds() -> dict[int, float]:
    """Returns the time that each core has been idle."""
    rows = [line.split() for line in read("/proc/stat").splitlines()[1:] if line.startswith(b"cpu")]
    return {int(row[0][3:]): (int(row[4]) + int(row[5])) / _TICKS for row in rows}


def _threads(pids: list[int]) -> list[int]:
    return [thread for pid in pids for thread in numbers_in(f"/proc/{pid}/task")]


def _stop_debugged(thread: int, pids: set[int]) -> None:
    """Stops a thread that has a tracer in the room, and so cannot be traced from here.

    It waits for that tracer at any signal. So the tracer is stopped, and if the thread still runs
    at the next call, it gets a signal that has no effect, and that gdb passes on in silence.
    """
    chain = [thread]
    while (tracer := status_field(chain[-1], b"TracerPid")) not in chain:
        if status_field(tracer, b"Tgid") not in pids:
            break
        chain.append(tracer)
    if len(chain) == 1 and (not tracer or status_field(tracer, b"Tgid") == os.getpid()):
        return
    with suppress(OSError):
        return libc.stop_thread(chain[-1])
    for each in chain:
        if Stat(f"/proc/{each}").state != b"t":
            blocked = status_field(each, b"SigBlk", 16)
            usable = (number for number in _QUIET_SIGNALS if not blocked >> number - 1 & 1)
            with suppress(OSError):
                libc.signal_thread(status_field(each, b"Tgid"), each, next(usable, signal.SIGSTOP))


def stop_running_threads(pids: Iterable[int], is_gvisor: bool, states: bytes = b"R") -> None:
    """Pauses processes by ptrace, which they can neither see as job control nor undo.

    Only threads in these states are stopped, so that no system call is interrupted. The kernel lets
    them go when the calling thread ends.
    """
    members = set(pids)
    for pid in members:
        for thread in numbers_in(f"/proc/{pid}/task"):
            stat = Stat(f"/proc/{pid}/task/{thread}")
            # gVisor traces each of its new threads, and fails if it finds one taken.
            if stat.state in states and (stat.cpu_ticks > 1 or not is_gvisor):
                try:
                    libc.stop_thread(thread)
                except OSError:
                    if not is_gvisor:
                        _stop_debugged(thread, members)


class CpuLimit:
    """One room's CPU limit. `members` returns the ids of its processes."""

    def __init__(
        self, cpus: float, first_process: int, members: Callable[[], list[int]], is_gvisor: bool
    ) -> None:
        self._members = members
        self.is_fraction = cpus != math.ceil(cpus)
        self._cpus = cpus
        self._first_process = first_process
        self._is_gvisor = is_gvisor
        self._cores = os.sched_getaffinity(first_process)
        self._checked_at = time.monotonic()
        self._ticks = 0
        self._ignored_a_dip = False
        self._debt = 0.0  # seconds of CPU time past the limit
        self._idle: dict[int, float] = {}
        self._idle_at = self._used_since_idle = 0.0

    def check(self) -> bool:
        """Enforces the limit, and returns whether the room has run since the last check.

        Call it on a thread that then ends, since that is what ends a pause.
        """
        pids = self._members()
        now, used = time.monotonic(), self._newly_used(pids)
        self._debt = max(self._debt + used - (now - self._checked_at) * self._cpus, -_BURST)
        self._checked_at = now
        self._used_since_idle += used
        if used and now - self._idle_at > _MOVE_INTERVAL:
            self._leave_crowded_cores(now)
            self._pin(pids)
        if self.is_fraction and self._debt > 0:
            self._pause(min(self._debt / self._cpus, _LONGEST_PAUSE))
        return used > 0 or self._debt > 0

    def _newly_used(self, pids: list[int]) -> float:
        ticks = sum(Stat(f"/proc/{pid}").cpu_ticks for pid in pids)
        used = max(ticks - self._ticks, 0)
        # The sum dips once if a process is reaped during the count. It stays down if a process's
        # time is never added to a parent's. So a lower sum is believed only the second time.
        self._ignored_a_dip = ticks < self._ticks and not self._ignored_a_dip
        if not self._ignored_a_dip:
            self._ticks = ticks
        return used / _TICKS

    def _leave_crowded_cores(self, now: float) -> None:
        """The kernel cannot balance pinned processes, and other owners choose cores too."""
        before, elapsed, used = self._idle, now - self._idle_at, self._used_since_idle
        self._idle, self._idle_at, self._used_since_idle = _idle_seconds(), now, 0
        allowed = os.sched_getaffinity(0) & self._idle.keys() & before.keys()
        idle = {core: (self._idle[core] - before[core]) / elapsed for core in allowed}
        crowded = [core for core in self._cores & allowed if idle[core] < 0.1]
        free = [core for core in allowed - self._cores if idle[core] > 0.5]
        is_waiting = used / elapsed < 0.75 * min(self._cpus, len(crowded))
        # The move is left to chance, or two rooms on one core would always move together.
        coin, choice = os.urandom(2)
        if is_waiting and free and coin % 2:
            self._cores = self._cores - {crowded[0]} | {free[choice % len(free)]}

    def _pin(self, pids: list[int]) -> None:
        """Pins every thread each time, since one forked during a move has the old cores."""
        for thread in _threads(pids):
            with suppress(OSError):
                os.sched_setaffinity(thread, self._cores)

    def _pause(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            stop_running_threads(set(self._members()) - {self._first_process}, self._is_gvisor)
            time.sleep(min(left, _PAUSE_STEP))

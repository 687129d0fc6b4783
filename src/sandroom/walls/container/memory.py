"""Keeps a room's files from counting as its memory.

Files on disk are only cached, and the kernel drops that cache at the limit. Others live in a tmpfs,
which the kernel charges to the same cgroup as processes. So the cgroup's limit follows the disk in
use. If we are late, the writer is killed: the room never gets more than its memory and disk limits
together.
"""

import asyncio
import os
from contextlib import suppress

from sandroom.linux.cgroups import Cgroup

_INODE_COST = 1024
_STEP = 1 << 20
_FASTEST_WRITER = 8e9  # bytes a second
_MIN_DELAY, _MAX_BUSY_DELAY, _MAX_IDLE_DELAY = 0.002, 0.05, 1.0


def memory_without_cache(cgroup: Cgroup) -> int:
    """Returns what the processes and /dev/shm hold, which the kernel could not drop."""
    with open(f"{cgroup.locations['memory'].folder}/memory.stat") as file:
        sizes = dict(map(str.split, file))
    return sum(int(sizes.get(name, 0)) for name in ("anon", "rss", "shmem"))  # v1 says rss


class MemoryLimitAdjuster:
    """Polls a room's disk use, and sets the cgroup's memory limit that much higher."""

    def __init__(self, cgroup: Cgroup, memory: int, roomd_pid: int) -> None:
        self._cgroup = cgroup
        self._memory = memory
        self._root = f"/proc/{roomd_pid}/root"
        self._disk = self._used = 0
        self._delay = _MAX_IDLE_DELAY
        self._timer: asyncio.TimerHandle | None = None

    def expect_activity(self) -> None:
        if self._delay > _MAX_BUSY_DELAY:
            self._schedule(min(self._memory / _FASTEST_WRITER, _MAX_BUSY_DELAY))

    def stop(self) -> None:
        self._delay = 0
        if self._timer:
            self._timer.cancel()

    def _schedule(self, delay: float) -> None:
        self.stop()
        self._delay = delay
        self._timer = asyncio.get_running_loop().call_later(delay, self._adjust)

    def _adjust(self) -> None:
        try:
            usage, used = os.statvfs(self._root), self._cgroup.memory_used()
        except OSError:  # the room has died
            return
        disk = (usage.f_blocks - usage.f_bfree) * usage.f_frsize
        disk = (disk + (usage.f_files - usage.f_ffree) * _INODE_COST) // _STEP * _STEP
        if disk != self._disk:
            with suppress(OSError):  # still in use: lowered on a later round
                self._cgroup.limit_memory(self._memory + disk)
                self._disk = disk
        if used == self._used:
            delay = min(self._delay * 1.1, _MAX_IDLE_DELAY)
        else:
            headroom = self._memory + self._disk - used
            delay = min(max(headroom / _FASTEST_WRITER, _MIN_DELAY), _MAX_BUSY_DELAY)
        self._used = used
        self._schedule(delay)

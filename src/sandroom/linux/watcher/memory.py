"""Adds up a room's memory, and kills its largest process when that passes the limit."""

import signal
from collections.abc import Callable

from sandroom.linux import libc
from sandroom.linux.watcher import shared_memory
from sandroom.linux.watcher.processes import Stat, kill, numbers_in, read, sum_of_sizes


def _is_killed(status: bytes) -> bool:
    pending = status.partition(b"\nShdPnd:")[2].split(maxsplit=1)
    return bool(pending and int(pending[0], 16) & 1 << (signal.SIGKILL - 1))


def _live_thread(pid: int, stat: Stat) -> int:
    """Once its first thread has ended, a process shows its memory only through the others."""
    threads = numbers_in(f"/proc/{pid}/task") if stat.state == b"Z" else []
    return next((thread for thread in threads if Stat(f"/proc/{thread}").state not in b"ZX"), pid)


def _proportional(pid: int, resident: int, page_tables: int) -> int:
    """A page that several processes share is divided among them. This reads page tables."""
    if not (text := read(f"/proc/{pid}/smaps_rollup")):
        return resident if Stat(f"/proc/{pid}").state not in b"ZX" else 0
    return sum_of_sizes(text, b"Pss_Anon", b"SwapPss") + page_tables


def choose_victims(sizes: dict[int, int], excess: int) -> list[int]:
    """Returns the fewest processes that could free `excess` bytes, largest first."""
    victims = []
    for pid in sorted(sizes, key=sizes.__getitem__, reverse=True):
        if excess <= 0:
            break
        victims.append(pid)
        excess -= sizes[pid]
    return victims


class MemoryLimit:
    """One room's memory limit. `headroom` is what it had left at the last check."""

    def __init__(
        self, limit: int, first_process: int, report_kill: Callable[[], None], is_on_disk: bool
    ) -> None:
        self._is_on_disk = is_on_disk  # then limits.disk does not count its /dev/shm
        self.headroom = limit
        self._limit = limit
        self._first_process = first_process
        self._report_kill = report_kill
        self._shared = shared_memory.SharedMemory(first_process, shared_memory.machine_total())
        self._activity = (0, 0)

    def check(self, pids: list[int]) -> bool:
        """Says whether the room has done anything since the last check.

        The calling thread must be in the room's IPC namespace.
        """
        stats = {pid: Stat(f"/proc/{pid}") for pid in pids}
        page_faults = sum(stat.page_faults for stat in stats.values())
        activity = (page_faults, sum(stat.cpu_ticks for stat in stats.values()))
        if activity == self._activity and self.headroom >= 0:
            return False
        self._activity = activity
        stats.pop(self._first_process, None)
        owners = {_live_thread(pid, stat): pid for pid, stat in stats.items()}
        by_thread = {thread: stats[pid] for thread, pid in owners.items()}
        # Processes come and go while they are read, so one reading can count a page twice.
        for _ in range(2):
            sizes = self._measure(by_thread, page_faults)
            if self.headroom >= 0:
                return True
        if self._shared.system_v > self._limit // 2:
            shared_memory.remove_system_v_objects()
            victims = sorted(sizes, key=sizes.__getitem__)[-1:]
        else:
            victims = choose_victims(sizes, -self.headroom)
        for thread in victims:
            kill(owners[thread], by_thread[thread].started, self._report_kill)
        return True

    def _measure(self, stats: dict[int, Stat], page_faults: int) -> dict[int, int]:
        """Sets `headroom`, and gives the most that killing each process could free.

        A process that has been killed already is left out. It frees its memory only when it next
        runs, and the others would go on growing if the watcher waited for that.
        """
        private, page_tables, mapped, is_freeing = {}, {}, {}, False
        for pid, stat in stats.items():
            status = read(f"/proc/{pid}/status")
            if _is_killed(status) and b"\nState:\tt" not in status:  # or a debugger holds it
                is_freeing |= stat.state != b"Z"
            elif tables := sum_of_sizes(status, b"VmPTE"):  # a process that has ended has none
                page_tables[pid] = tables
                private[pid] = sum_of_sizes(status, b"RssAnon", b"VmSwap") + tables
                mapped[pid] = sum_of_sizes(status, b"RssShmem")
        shared = self._shared
        shared.update(list(private), page_faults)
        system_v = shared.system_v - (shared.system_v_removed if is_freeing else 0)
        available = self._limit - system_v - shared.in_memfds
        available -= shared.in_tmpfs if self._is_on_disk else shared.in_tmpfs_mounts
        self.headroom = available - sum(private.values()) - shared.most_in_mappings
        if (largest := max(private.values(), default=0)) > available:
            self.headroom = available - largest  # however much the others share with it
        elif self.headroom < 0:  # by the quick count, which is never too low
            # After vfork, a child shows all of its parent's memory as its own.
            separate = [pid for pid in private if not libc.share_memory(pid, stats[pid].parent)]
            exact = sum(_proportional(pid, private[pid], page_tables[pid]) for pid in separate)
            self.headroom = available - exact - shared.in_mappings()
        return {pid: size + max(mapped[pid], shared.held_by(pid)) for pid, size in private.items()}

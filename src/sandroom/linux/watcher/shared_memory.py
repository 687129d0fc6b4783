"""Counts a room's memory that is in no one process: memfds, shared mappings and System V IPC.

Files in the room's tmpfs are counted apart, even while they are mapped.
"""

import errno
import os
import time
from contextlib import suppress

from sandroom.linux import libc
from sandroom.linux.watcher import TMPFS_MOUNTS
from sandroom.linux.watcher.processes import Stat, numbers_in, read, sum_of_sizes

PAGE = os.sysconf("SC_PAGE_SIZE")
_SCAN_TIME = 0.05  # for one check, so that a room full of descriptors cannot delay its checks
_REMOVED = 1000  # SHM_DEST, which the table shows in octal digits before a segment's mode
_INODE_COST = 1024  # the kernel's bytes for each file in a tmpfs
_IPC_OVERHEAD = 64  # the kernel's bytes for each message or semaphore

# The kernel keeps memfds and shared anonymous mappings in one file system of its own.
with libc.memory_file("sample") as _sample:
    DEVICE = os.fstat(_sample.fileno()).st_dev
    _MOUNT_LINE = read(f"/proc/self/fdinfo/{_sample.fileno()}").splitlines()[2]
_DEVICE_COLUMN = b" %02x:%02x " % (os.major(DEVICE), os.minor(DEVICE))


def _ipc_objects(kind: str) -> list[dict[bytes, int]]:
    """Reads a table of the calling thread's IPC namespace. Without System V, it is empty."""
    header, *rows = read(f"/proc/sysvipc/{kind}").splitlines() or [b""]
    return [dict(zip(header.split(), map(int, row.split()), strict=True)) for row in rows]


def system_v_size() -> int:
    segments = sum(row[b"rss"] + row[b"swap"] for row in _ipc_objects("shm"))
    queues = sum(row[b"cbytes"] + row[b"qnum"] * _IPC_OVERHEAD for row in _ipc_objects("msg"))
    return segments + queues + sum(row[b"nsems"] * _IPC_OVERHEAD for row in _ipc_objects("sem"))


def _removed_segments_size() -> int:
    """Adds up the segments that will be freed when their last process detaches."""
    rows = _ipc_objects("shm")
    return sum(row[b"rss"] + row[b"swap"] for row in rows if row[b"perms"] >= _REMOVED)


def remove_system_v_objects() -> None:
    """Removes them all, since they outlive their processes. An attached segment stays a while."""
    for kind, column in (("shm", b"shmid"), ("msg", b"msqid"), ("sem", b"semid")):
        for row in _ipc_objects(kind):
            with suppress(OSError):
                libc.remove_ipc_object(kind, row[column])


def _memfds_by_copy(pid: int) -> list[os.stat_result]:
    """Finds the memfds of an undumpable process, whose `fd` folder only the host's root reads."""
    found = []
    pidfd = libc.pidfd_open(pid)
    try:
        for number in numbers_in(f"/proc/{pid}/fdinfo"):
            if _MOUNT_LINE in read(f"/proc/{pid}/fdinfo/{number}").splitlines():
                with suppress(OSError), open(libc.pidfd_getfd(pidfd, number), "rb", 0) as copy:
                    found.append(os.fstat(copy.fileno()))
    finally:
        os.close(pidfd)
    return found


def _memfds(pid: int) -> dict[int, int]:
    """Returns the bytes in each memfd that the process has open, by inode."""
    found = []
    try:
        for number in numbers_in(f"/proc/{pid}/fd"):
            path = f"/proc/{pid}/fd/{number}"
            try:
                if os.readlink(path).startswith("/memfd:"):
                    found.append(os.stat(path))
            except OSError as error:  # it is closed, or its path is too long to be a memfd's
                if error.errno not in (errno.ENOENT, errno.ESRCH, errno.ENAMETOOLONG):
                    raise
    except PermissionError:
        with suppress(OSError):
            found = _memfds_by_copy(pid)
    return {file.st_ino: file.st_blocks * 512 for file in found}


def _parse_mapping(line: bytes) -> tuple[int, int] | None:
    """The inode and the least size of what a line of `maps` shows, if that is shared memory."""
    if _DEVICE_COLUMN not in line:
        return None
    addresses, _, offset, device, inode, name = line.split(maxsplit=5)
    if device != _DEVICE_COLUMN.strip() or name.startswith(b"/SYSV"):
        return None
    start, end = (int(address, 16) for address in addresses.split(b"-"))
    return int(inode), int(offset, 16) + end - start


def _mappings(pid: int) -> list[tuple[int, int]]:
    text = read(f"/proc/{pid}/maps")
    lines = text.split(b"\n") if _DEVICE_COLUMN in text else []
    return [mapping for line in lines if (mapping := _parse_mapping(line))]


def _resident(pid: int, inodes: dict[int, int]) -> int:
    """The process's share of the pages of these mappings."""
    total = 0
    for entry in read(f"/proc/{pid}/smaps").split(b"\nVmFlags:"):
        heading = entry.partition(b"\nSize:")[0].rpartition(b"\n")[2]
        if (mapping := _parse_mapping(heading)) and mapping[0] in inodes:
            # Pages that were copied on write are counted with the process's own.
            total += max(sum_of_sizes(entry, b"Pss") - sum_of_sizes(entry, b"Anonymous"), 0)
    return total


def machine_total() -> int:
    """All shared memory and tmpfs files on the machine."""
    return sum_of_sizes(read("/proc/meminfo"), b"Shmem")


def _tmpfs_mounts(first_process: int) -> list[str]:
    """Finds a room's tmpfs mounts where bubblewrap has them, since the room could move its own."""
    folder = f"/proc/{Stat(f'/proc/{first_process}').parent}/root{TMPFS_MOUNTS}"
    try:
        return [f"{folder}/{name}" for name in os.listdir(folder)]
    except FileNotFoundError:
        return []


def _tmpfs_sizes(paths: list[str], inode_cost: int = 0) -> dict[int, int]:
    """Returns the bytes in each file system, by its device."""
    sizes = {}
    for path in paths:
        space = os.statvfs(path)
        data, inodes = space.f_blocks - space.f_bfree, space.f_files - space.f_ffree
        sizes[os.stat(path).st_dev] = data * space.f_frsize + inodes * inode_cost
    return sizes


class SharedMemory:
    """What one room has, as of the last `update`."""

    def __init__(self, first_process: int, machine_total: int) -> None:
        self.system_v = self.system_v_removed = self.in_memfds = 0
        self.in_tmpfs = self.in_tmpfs_mounts = 0  # with and without the one that every room has
        self._tmpfs = f"/proc/{first_process}/root/dev/shm"
        self._first_process = first_process
        self._tmpfs_mounts: list[str] | None = None
        self._memfds: dict[int, dict[int, int]] = {}  # by process, the longest unscanned first
        self._mappings: dict[int, list[tuple[int, int]]] = {}
        self._sizes: dict[int, int] = {}  # of what is mapped but not open, by inode
        self._estimate = 0
        self._unexplained = machine_total
        self._page_faults = 0

    def held_by(self, pid: int) -> int:
        """Returns the most that ending this process could free."""
        mapped = sum(self._sizes.get(inode, 0) for inode in dict(self._mappings.get(pid, ())))
        return sum(self._memfds.get(pid, {}).values()) + min(mapped, self._estimate)

    @property
    def most_in_mappings(self) -> int:
        return sum(self._sizes.values())

    def in_mappings(self) -> int:
        """Returns the bytes in shared mappings. It reads page tables, which is slow."""
        users = [pid for pid, found in self._mappings.items() if found] if self._sizes else []
        return max(sum(_resident(pid, self._sizes) for pid in users), self._estimate)

    def update(self, pids: list[int], page_faults: int) -> None:
        self._scan(pids)
        memfds: dict[int, int] = {}
        for found in self._memfds.values():
            memfds |= found
        sizes: dict[int, int] = {}
        for mappings in self._mappings.values():
            for inode, size in mappings:
                if inode not in memfds:  # unmapping a part of it frees nothing
                    sizes[inode] = max(size, sizes.get(inode, 0), self._sizes.get(inode, 0))
        self._sizes, self.in_memfds, self.system_v = sizes, sum(memfds.values()), system_v_size()
        self.system_v_removed = _removed_segments_size() if self.system_v else 0
        self._update_estimate(page_faults)

    def _scan(self, pids: list[int]) -> None:
        for pid in self._memfds.keys() - set(pids):
            del self._memfds[pid], self._mappings[pid]
        deadline = time.monotonic() + _SCAN_TIME
        for pid in [*(set(pids) - self._memfds.keys()), *self._memfds]:
            self._memfds.pop(pid, None)
            self._memfds[pid], self._mappings[pid] = _memfds(pid), _mappings(pid)
            if time.monotonic() > deadline:
                break

    def _update_estimate(self, page_faults: int) -> None:
        """A mapping keeps the pages that a child touched, after the child has ended.

        No file in /proc shows those. So the room is charged for the growth of the machine's shared
        memory, as far as both the size of its mappings and its page faults could explain that.
        """
        if self._tmpfs_mounts is None:
            self._tmpfs_mounts = _tmpfs_mounts(self._first_process)
        mounted = _tmpfs_sizes(self._tmpfs_mounts, _INODE_COST)
        self.in_tmpfs_mounts = sum(mounted.values())
        self.in_tmpfs = sum((_tmpfs_sizes([self._tmpfs]) | mounted).values())
        unexplained = machine_total() - self.in_tmpfs - self.in_memfds - self.system_v
        touched = max(page_faults - self._page_faults, 0) * PAGE
        growth = min(unexplained - self._unexplained, touched)
        self._estimate = min(max(self._estimate + growth, 0), self.most_in_mappings)
        self._unexplained, self._page_faults = unexplained, page_faults

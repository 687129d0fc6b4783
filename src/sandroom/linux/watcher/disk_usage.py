"""Measures what a room takes of the host's disk: its folder, and deleted files that it holds."""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress

from sandroom.linux import libc
from sandroom.linux.watcher.processes import numbers_in, read

# The least that a file counts for, so that one limit bounds both bytes and inodes.
INODE_COST = 4096
_INODE_RESERVE = 50  # one in so many of the host's inodes is left to others
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_BATCH = 512


class MovedError(Exception):
    """A folder was moved while the walk was inside it."""


def spare_space(space: os.statvfs_result, reserve: int) -> int:
    """Returns the bytes above the reserve. Inodes have a reserve too, and count at their cost."""
    spare = space.f_bavail * space.f_frsize - reserve
    inodes = space.f_favail - space.f_files // _INODE_RESERVE
    return min(spare, inodes * INODE_COST) if space.f_files else spare


def _cost(info: os.stat_result) -> int:
    return max(info.st_blocks * 512, INODE_COST)


def _entries(folder: int) -> Iterator[tuple[str, os.stat_result]]:
    with os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                yield entry.name, entry.stat(follow_symlinks=False)


def folder_size(path: str, between: Callable[[], None] = lambda: None) -> int:
    """Adds up a tree of any depth, and follows no symlink. It calls `between` now and then."""
    total = count = 0
    linked: set[int] = set()
    stack: list[tuple[int, list[str]]] = []  # each ancestor's inode, and its unvisited folders
    folder = os.open(path, _FOLDER)

    def enter(name: str) -> None:
        nonlocal folder
        previous, folder = folder, os.open(name, _FOLDER, dir_fd=folder)
        os.close(previous)

    def descend() -> bool:
        """Goes to the next unvisited folder. Only one is open, so it climbs back through `..`."""
        while True:
            while stack[-1][1]:
                with suppress(FileNotFoundError, NotADirectoryError):
                    enter(stack[-1][1].pop())
                    return True
            stack.pop()
            if not stack:
                return False
            with suppress(FileNotFoundError):
                enter("..")
            if os.fstat(folder).st_ino != stack[-1][0]:
                raise MovedError

    try:
        while True:
            stack.append((os.fstat(folder).st_ino, []))
            for name, info in _entries(folder):
                if stat.S_ISDIR(info.st_mode):
                    stack[-1][1].append(name)
                if info.st_ino not in linked:
                    total += _cost(info)
                if info.st_nlink > 1 and not stat.S_ISDIR(info.st_mode):
                    linked.add(info.st_ino)
                if not (count := count + 1) % _BATCH:
                    between()
            if not descend():
                return total
    finally:
        os.close(folder)


def _look_at(pid: int, number: int) -> tuple[os.stat_result, int]:
    """Returns what a process's descriptor leads to, and the blocks of a deleted file's disk."""

    def describe(file: str | int) -> tuple[os.stat_result, int]:
        info = os.stat(file)
        return info, 0 if info.st_nlink else os.statvfs(file).f_blocks

    try:
        return describe(f"/proc/{pid}/fd/{number}")
    except PermissionError:  # it is undumpable, so only the host's root reads that folder
        pidfd = libc.pidfd_open(pid)
        try:
            copy = libc.pidfd_getfd(pidfd, number)
        finally:
            os.close(pidfd)
        try:
            return describe(copy)
        finally:
            os.close(copy)


class DeletedFiles:
    """The files that a room has deleted and still holds.

    `size` is that of the open ones. /proc gives no size for one that is only mapped, or on its way
    through a socket, or in a thread's own table, so `may_be_more` says whether there is such a one.
    """

    def __init__(self, pids: list[int], disk_blocks: int, memory_devices: set[int]) -> None:
        self.may_be_more = False
        self._sizes: dict[int, int] = {}  # by inode
        self._disk_blocks = disk_blocks
        self._in_memory = {b"%02x:%02x" % (os.major(n), os.minor(n)) for n in memory_devices}
        for scan in (self._scan_descriptors, self._scan_mappings):
            for pid in pids:
                try:
                    scan(pid)
                except PermissionError:
                    self.may_be_more = True
        self.size = sum(self._sizes.values())

    def _scan_descriptors(self, pid: int) -> None:
        for thread in numbers_in(f"/proc/{pid}/task"):
            if thread != pid and not libc.share_descriptors(pid, thread):
                self.may_be_more |= os.path.exists(f"/proc/{pid}/task/{thread}")
        for number in numbers_in(f"/proc/{pid}/fdinfo"):
            try:
                info, blocks = _look_at(pid, number)
            except OSError as error:  # most often it has been closed
                self.may_be_more |= isinstance(error, PermissionError)
                continue
            if blocks == self._disk_blocks:
                self._sizes[info.st_ino] = _cost(info)
            elif stat.S_ISSOCK(info.st_mode):
                in_flight = read(f"/proc/{pid}/fdinfo/{number}").partition(b"scm_fds:")[2].split()
                self.may_be_more |= in_flight[:1] not in ([], [b"0"])

    def _scan_mappings(self, pid: int) -> None:
        for line in read(f"/proc/{pid}/maps").split(b"\n"):
            if line.endswith(b" (deleted)"):
                device, inode = line.split(maxsplit=5)[3:5]
                self.may_be_more |= device not in self._in_memory and int(inode) not in self._sizes

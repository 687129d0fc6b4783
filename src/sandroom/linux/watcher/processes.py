"""Finds the processes of each room in the host's /proc."""

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from sandroom.linux import libc

_TO_LET_GO = 0.05  # seconds


def read(path: str) -> bytes:
    """Reads a file of /proc. It is empty if the process has ended, or may not be inspected."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""


def numbers_in(folder: str) -> list[int]:
    """Lists a process's threads or descriptors. There are none if it has ended."""
    try:
        return [int(name) for name in os.listdir(folder)]
    except (FileNotFoundError, ProcessLookupError):
        return []


def sum_of_sizes(text: bytes, *names: bytes) -> int:
    """Adds up lines such as `VmSwap:  12 kB`, in bytes."""
    total = 0
    for name in names:
        if rest := text.partition(b"\n" + name + b":")[2]:
            total += int(rest.split(maxsplit=1)[0]) << 10
    return total


class Stat:
    """The fields that the watcher uses, of a process's or a thread's `stat` file."""

    def __init__(self, folder: str) -> None:
        fields = read(f"{folder}/stat").rpartition(b")")[2].split() or [b"X", *[b"0"] * 19]
        self.state = fields[0]
        self.parent = int(fields[1])
        self.started = int(fields[19])  # with the id, it tells one process from every other
        # These two include the children that it has waited for.
        self.page_faults = sum(map(int, fields[7:11]))
        self.cpu_ticks = sum(map(int, fields[11:15]))


def status_field(thread: int, name: bytes, base: int = 10) -> int:
    """Returns a number from a thread's `status` file, or 0 if the thread has ended."""
    rest = read(f"/proc/{thread}/status").partition(b"\n" + name + b":")[2]
    return int(rest.split(maxsplit=1)[0], base) if rest else 0


def _holding_debuggers(pid: int) -> set[int]:
    """Returns the processes of the same room that a thread of this one is waiting for."""
    waiting = [t for t in numbers_in(f"/proc/{pid}/task") if Stat(f"/proc/{t}").state == b"t"]
    tracers = {status_field(status_field(thread, b"TracerPid"), b"Tgid") for thread in waiting}
    return {each for each in tracers if each and pid_namespace(each) == pid_namespace(pid)}


def _free_from_debuggers(pid: int) -> None:
    """A debugger can keep a killed process at its exit, with all that it holds."""
    deadline = time.monotonic() + _TO_LET_GO
    while (debuggers := _holding_debuggers(pid)) and time.monotonic() < deadline:
        time.sleep(0.002)
    for debugger in debuggers:
        pidfd = libc.pidfd_open(debugger)
        try:
            if debugger in _holding_debuggers(pid):  # so the id is still its own
                libc.pidfd_send_signal(pidfd, signal.SIGKILL)
        finally:
            os.close(pidfd)


def kill(pid: int, started: int, report: Callable[[], None]) -> None:
    """Kills a process, unless its id is now another's."""
    with suppress(ProcessLookupError):
        pidfd = libc.pidfd_open(pid)
        try:
            if Stat(f"/proc/{pid}").started == started:
                report()  # first, so that the owner knows before it sees the exit
                libc.pidfd_send_signal(pidfd, signal.SIGKILL)
                _free_from_debuggers(pid)
        finally:
            os.close(pidfd)


def pid_namespace(pid: int) -> str:
    """Returns the name of a process's PID namespace, or nothing if it may not be inspected."""
    with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
        return os.readlink(f"/proc/{pid}/ns/pid")
    return ""


class ProcessTable:
    """One listing of /proc serves all rooms, and only new processes are looked at."""

    def __init__(self) -> None:
        self.rooms: set[str] = set()  # their PID namespaces
        self._lock = threading.Lock()
        self._listed_at = float("-inf")
        # By id and inode, since ids are used again: a process's namespace, then its ancestors'.
        self._namespaces: dict[tuple[int, int], tuple[str, ...]] = {}
        self._members: dict[str, list[int]] = {}

    def members(self, room: str, since: float) -> list[int]:
        """Returns a room's processes, from a listing no older than the monotonic time `since`."""
        with self._lock:
            if room not in self._members or self._listed_at < since:
                self._refresh()
            return self._members.get(room, [])

    def _refresh(self) -> None:
        self._listed_at = time.monotonic()
        with os.scandir("/proc") as entries:
            inodes = {int(entry.name): entry.inode() for entry in entries if entry.name.isdecimal()}
        known = {key: self._namespaces[key] for key in inodes.items() & self._namespaces.keys()}

        def namespaces_of(pid: int) -> tuple[str, ...]:
            # Ancestors place a process that is in a nested namespace, as gVisor's are, or that has
            # run a program which it may not read, and so hides its own.
            unknown = []
            while pid in inodes and (pid, inodes[pid]) not in known and pid not in unknown:
                unknown.append(pid)
                pid = Stat(f"/proc/{pid}").parent
            found = known.get((pid, inodes.get(pid, 0)), ())
            for pid in reversed(unknown):
                if (own := pid_namespace(pid)) and own not in found:
                    found = (own, *found)
                known[pid, inodes[pid]] = found
            return found

        members: dict[str, list[int]] = {room: [] for room in self.rooms.copy()}
        for pid in inodes:
            for namespace in namespaces_of(pid):
                if namespace in members:
                    members[namespace].append(pid)
                    break
        self._namespaces, self._members = known, members

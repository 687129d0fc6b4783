"""Starts the watcher, and hands it the containers whose limits the kernel does not hold.

linux/watcher is the other end.
"""

import asyncio
import fcntl
import itertools
import math
import os
import subprocess
import sys
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from sandroom.api.errors import WallUnavailableError
from sandroom.api.settings import printable
from sandroom.linux import watcher as messages
from sandroom.linux.libc import pidfd_open

if TYPE_CHECKING:
    from sandroom.storage.disk import Disk

_TIMEOUT = 60
_ACTIVITY_INTERVAL = 1
_FIONREAD = 0x541B
_BACKLOG = 16 << 10  # bytes, which is a quarter of a pipe


def needs_pinning(cpus: float | None) -> bool:
    """Whether the limit is less than the cores that a room would inherit from this process."""
    return cpus is not None and 0 < cpus < len(os.sched_getaffinity(os.getpid()))


def can_pause_processes() -> bool:
    """The watcher needs ptrace to give a room a fraction of a core."""
    setting = Path("/proc/sys/kernel/yama/ptrace_scope")
    return not setting.exists() or setting.read_text().strip() != "3"


class Watch:
    """A container's entry with the watcher. It has one more for each disk of its volumes."""

    def __init__(self, watcher: "Watcher", number: int, cores: set[int]) -> None:
        self.number = number
        self.cores = cores
        self.kills = 0
        self._disk_stops = 0
        self.quota = 0  # of its disk, as the watcher was last told
        self._measurements: deque[asyncio.Event] = deque()
        self.on_failure: Callable[[str], None] = lambda _: None
        self.disk: Disk | None = None  # if it has a soft quota
        self._watcher = watcher
        self._active_at = time.monotonic()

    def memory_kills(self) -> int:
        self._watcher.read_reports()
        return self.kills

    def disk_stops(self) -> int:
        self._watcher.read_reports()
        return self._disk_stops

    async def measure_disk(self) -> None:
        """Returns when the watcher has renewed its reading of the disk, or the room has ended."""
        if self._watcher.is_watching(self):
            self._measurements.append(measured := asyncio.Event())
            self._watcher.send(messages.MEASURE_DISK, self.number)
            with suppress(TimeoutError):
                async with asyncio.timeout(_TIMEOUT):
                    await measured.wait()

    def set_quota(self, size: int) -> None:
        """A watcher that is behind with its requests is not told, so call this at intervals."""
        if size != self.quota and not self._watcher.is_behind:
            self.quota = size
            self._watcher.send(messages.SET_QUOTA, self.number, quota=size)

    def handle(self, event: int) -> None:
        if event == messages.MEMORY_KILLED:
            self.kills += 1
        elif event == messages.DISK_STOPPED:
            self._disk_stops += 1
        elif event == messages.DISK_MEASURED and self._measurements:
            self._measurements.popleft().set()
        elif event == messages.DISK_LOST:
            self.on_failure("it went on writing past limits.disk, or into the host's reserve")

    def expect_activity(self) -> None:
        if (now := time.monotonic()) - self._active_at > _ACTIVITY_INTERVAL:
            self._active_at = now
            self._watcher.send(messages.EXPECT_ACTIVITY, self.number)

    def end(self) -> None:
        self._watcher.forget(self)
        if self.disk:
            self.disk.on_ceiling.discard(self.set_quota)
        while self._measurements:
            self._measurements.pop().set()


class Watcher:
    """Talks to the watcher's process, which starts on first use and again if it has ended."""

    def __init__(self, python: Path, user_namespace: int, home: str) -> None:
        self._home = home
        self._python = python
        self._user_namespace = user_namespace
        self._process: subprocess.Popen[bytes] | None = None
        self._started = asyncio.Event()  # it is ready, or has failed
        self._failure = ""
        self._numbers = itertools.count(1)
        self._watches: dict[int, Watch] = {}
        self._rooms_on_core: Counter[int] = Counter()

    def start(self) -> None:
        if self._process:
            return
        fds = (self._user_namespace, pidfd_open(os.getpid()))
        try:
            self._process = subprocess.Popen(
                [self._python, "-I", "-S", messages.__path__[0], *map(str, fds)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                bufsize=0,
                pass_fds=fds,
                cwd=self._home,
                start_new_session=True,  # out of reach of Ctrl-C and Ctrl-Z
            )
        finally:
            os.close(fds[1])
        for pipe in (self._process.stdin, self._process.stdout, self._process.stderr):
            assert pipe
            os.set_blocking(pipe.fileno(), False)
        self._started = asyncio.Event()
        assert self._process.stdout
        asyncio.get_running_loop().add_reader(self._process.stdout, self.read_reports)

    async def ready(self) -> None:
        self.start()
        if not self._started.is_set():
            try:
                async with asyncio.timeout(_TIMEOUT):
                    await self._started.wait()
            except TimeoutError:
                self._fail()
        self._check_alive()

    def _check_alive(self) -> None:
        if not self._process:
            raise WallUnavailableError(
                f"The room did not start: {self._failure}.", "`sandroom doctor` tries again."
            )

    def watch(
        self, pid: int, memory: int | None, cpus: float | None, action: int, disk: "Disk | None"
    ) -> Watch:
        """Starts to watch a container. Call it after `ready`, while `pid` is its only process."""
        cores: set[int] = set()
        if cpus:
            allowed = list(os.sched_getaffinity(os.getpid()))
            # Shuffled, so that owners do not all begin with the same core.
            allowed.sort(key=lambda _: os.urandom(4))
            least_used = sorted(allowed, key=self._rooms_on_core.__getitem__)
            cores = set(least_used[: math.ceil(cpus)])
            for thread in os.listdir(f"/proc/{pid}/task"):
                os.sched_setaffinity(int(thread), cores)
        watch = Watch(self, next(self._numbers), cores)
        if disk and not disk.image:
            disk.stops, disk.update_used = watch.disk_stops, watch.measure_disk
            watch.disk, watch.quota = disk, disk.size
        self.send(action, watch.number, pid, memory or 0, cpus or 0, disk, watch.quota)
        self._check_alive()
        self._watches[watch.number] = watch
        if watch.disk:
            watch.disk.on_ceiling.add(watch.set_quota)
        self._rooms_on_core.update(cores)
        return watch

    @property
    def is_behind(self) -> bool:
        """Whether many requests wait in the pipe. If that filled up, all rooms would be ended."""
        if not (self._process and self._process.stdin):
            return False
        waiting = fcntl.ioctl(self._process.stdin, _FIONREAD, bytes(4))
        return int.from_bytes(waiting, sys.byteorder) > _BACKLOG

    def is_watching(self, watch: Watch) -> bool:
        return watch.number in self._watches

    def forget(self, watch: Watch) -> None:
        if self._watches.pop(watch.number, None):
            self._rooms_on_core.subtract(watch.cores)

    def send(
        self,
        action: int,
        number: int,
        pid: int = 0,
        memory: int = 0,
        cpus: float = 0,
        disk: "Disk | None" = None,
        quota: int = 0,
    ) -> None:
        if self._process and self._process.stdin:
            name, reserve = (disk.name.encode(), disk.reserve.size) if disk else (b"", 0)
            request = messages.REQUEST.pack(action, number, pid, memory, cpus, name, quota, reserve)
            try:
                os.write(self._process.stdin.fileno(), request)
            except OSError:
                self._fail()

    def read_reports(self) -> None:
        if not (self._process and self._process.stdout):
            return
        reports = self._process.stdout.read(messages.REPORT.size << 13)  # None if there are none
        if reports == b"":
            self._fail()
        for event, number in messages.REPORT.iter_unpack(reports or b""):
            if event == messages.READY:
                self._started.set()
            elif watch := self._watches.get(number):
                watch.handle(event)

    def _fail(self) -> None:
        """Ends every watched room, since none may go on without its limits."""
        errors = self._process and self._process.stderr and self._process.stderr.read(1 << 16)
        last_line = (errors or b"").decode(errors="replace").strip().rpartition("\n")[2]
        self._failure = "the process that watches its limits ended"
        self._failure += f" ({printable(last_line)})" if last_line else ""
        self.close()
        for watch in list(self._watches.values()):
            watch.on_failure(self._failure)

    def close(self) -> None:
        process, self._process = self._process, None
        self._started.set()
        if process and process.stdout:
            asyncio.get_running_loop().remove_reader(process.stdout)
            with process, suppress(ProcessLookupError):
                process.kill()

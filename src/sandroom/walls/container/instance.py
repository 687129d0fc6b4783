"""One running container, with its cgroup."""

import asyncio
import errno
import os
import signal
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from sandroom.api.errors import ConflictError, RoomClosedError
from sandroom.api.threads import finish_in_thread, run_to_completion
from sandroom.images.bare_root import UPPER, UPPER_USR
from sandroom.linux import locks, process_stats
from sandroom.linux.cgroups import Cgroup, Location, held_memory, kills_directly_in, remove_cgroups
from sandroom.protocol import frames
from sandroom.protocol.connection import Connection
from sandroom.protocol.stream import OnOutput, Stream
from sandroom.walls.container.launch import Container, run_launcher
from sandroom.walls.container.memory import MemoryLimitAdjuster, memory_without_cache
from sandroom.walls.container.watcher import Watch
from sandroom.walls.driver import HeldMemory, LaunchConfig, MemoryKills, ResourceSample

if TYPE_CHECKING:
    from sandroom.linux.redirect import IpVersion
    from sandroom.storage.disk import Disk
    from sandroom.walls.container.bridge_ports import Ports
    from sandroom.walls.container.volumes import VolumeDisks

Forker = Callable[["ContainerInstance", OnOutput], Awaitable[Stream]]
_STOPPED = {b"T", b"t", b"Z", b"X"}
_STOP_TIMEOUT = 10
_FEW_BYTES, _FEW_FILES = 2 << 20, 500  # which the kernel frees in about a millisecond
_COPY_UP_TIMEOUT = 300
_IDLE_MEMORY = 2 << 20  # at most, of a container in which only roomd runs
HOST_RAN_OUT = "the host ran out of memory"


async def discard(
    container: Container | None,
    cgroup: Cgroup,
    held: ExitStack,
    disk: "Disk | None",
    mounts: int | None = None,
    ports: "Ports | None" = None,
    volumes: "VolumeDisks | None" = None,
) -> None:
    """Ends the processes, removes their cgroup, closes `ports` and `held`, and releases the disks.

    Every step runs, even if an earlier one fails or the caller is cancelled.
    """
    steps = AsyncExitStack()  # last in, first out
    if volumes:
        steps.push_async_callback(volumes.release)
    if disk:
        steps.push_async_callback(disk.release, mounts)
    steps.push(held)
    if ports:
        steps.push_async_callback(ports.close)
    steps.push_async_callback(_remove, cgroup)
    if container:
        steps.push_async_callback(container.end)
    await run_to_completion(steps.aclose())


async def _remove(cgroup: Cgroup) -> None:
    for _ in range(200):  # a dead process can linger in its cgroup for a moment
        if remove_cgroups(cgroup.folders):
            return
        await asyncio.sleep(0.005)
    raise OSError(errno.EBUSY, "The cgroup could not be removed", " ".join(cgroup.folders))


def _explain_end(cgroup: Cgroup, otherwise: Callable[[], str]) -> str:
    with suppress(OSError):
        killed, limit_hits = cgroup.memory_kills()
        if killed and not limit_hits:
            return HOST_RAN_OUT
    return otherwise()


class ContainerInstance:
    """Implements `LinuxInstance` for a container."""

    def __init__(
        self,
        container: Container,
        cgroup: Cgroup,
        config: LaunchConfig,
        held: ExitStack,
        watch: Watch | None,
        disk: "Disk | None",
        user_namespace: int,
        ports: "Ports | None" = None,
        volumes: "VolumeDisks | None" = None,
    ) -> None:
        """`user_namespace` is the one above the container's own."""
        self._user_namespace = user_namespace
        self._ports = ports
        self._volumes = volumes
        self.addresses = ports.addresses if ports else []  # on private networks
        self._root = f"/proc/{container.pid}/root"
        self.proc = f"{self._root}/proc"
        self._held = held
        self._uppers: list[int] = []  # opened now, before any code could put something else there
        self._open_uppers = held.enter_context(ExitStack())
        for path in (UPPER, UPPER_USR) if config.system_layer else (UPPER,):
            upper = locks.opened(self._root + path, os.O_RDONLY | os.O_DIRECTORY)
            self._uppers.append(self._open_uppers.enter_context(upper))
        self.disk = self._unreleased_disk = disk
        # While this is open, the end of the room's last process does not wait for its unmounts.
        self._mounts = locks.open(f"/proc/{container.pid}/ns/mnt") if disk else None
        self.container = container
        self.command = container.command
        self.cgroup = cgroup
        self.config = config
        self.connection = Connection(container.channel)
        self.fork_from_template: Forker | None = None
        self.waiting_interpreter: Stream | None = None  # until the first cell
        self._counts_kills = "memory" in cgroup.locations
        if self._counts_kills:
            self.connection.explain_end = partial(_explain_end, cgroup, self.connection.explain_end)
        self.shared_cgroup: Location | None = None  # which counts its memory, if it has none
        self._watch = watch
        if watch:
            watch.on_failure = self._lose
        if disk:
            disk.on_lost.add(self._lose)
        if volumes:
            volumes.call_on_failure(self._lose)
        self._adjuster: MemoryLimitAdjuster | None = None
        if config.memory and "memory" in cgroup.locations and not disk:
            self._adjuster = MemoryLimitAdjuster(cgroup, config.memory, container.pid)

    def on_destroyed(self, callback: Callable[[], None]) -> None:
        self._held.callback(callback)

    def _lose(self, cause: str) -> None:
        self.container.kill()
        self.connection.lose(cause)

    def expect_activity(self) -> None:
        if self._watch:
            self._watch.expect_activity()
        if self._adjuster:
            self._adjuster.expect_activity()

    def kill_counts(self) -> MemoryKills:
        if self._counts_kills:
            return MemoryKills(*self.cgroup.memory_kills())
        killed = self._watch.memory_kills() if self._watch else 0
        nearby = kills_directly_in(self.shared_cgroup) if self.shared_cgroup else 0
        return MemoryKills(killed, killed, nearby=nearby)

    def _files_in_memory(self) -> int:
        space = os.statvfs(f"{self._root}/dev/shm") if self.disk else os.fstatvfs(self._uppers[0])
        return (space.f_blocks - space.f_bfree) * space.f_frsize

    def held_memory(self) -> HeldMemory:
        if self.connection.failure:
            raise ProcessLookupError
        files = self._files_in_memory()
        if location := self.cgroup.locations.get("memory"):
            total = held_memory(location, rooms=1)
        else:
            total = process_stats.cpu_and_memory(self.proc)[1] + files
        in_processes = total - files - _IDLE_MEMORY if self.may_have_processes() else 0
        return HeldMemory(total, max(in_processes, 0))

    def kill_largest_process(self) -> None:
        self.connection.transmit(frames.encode(0, frames.KILL_LARGEST), urgent=True)

    def set_oom_score(self, score: int, bytes_per_point: int) -> None:
        pages = bytes_per_point // os.sysconf("SC_PAGE_SIZE")
        payload = frames.WORD.pack(score) + frames.WORD.pack(pages)
        self.connection.transmit(frames.encode(0, frames.OOM_SCORE, payload), urgent=True)

    def may_have_processes(self) -> bool:
        waiting = self.waiting_interpreter
        ours = (1, waiting.pid) if waiting and not waiting.ended else (1,)
        try:
            return any(int(pid) not in ours for pid in process_stats.ids(self.proc))
        except OSError:  # it has died
            return False

    def measure(self) -> ResourceSample:
        if self.connection.failure:
            raise ProcessLookupError
        in_memory = self._files_in_memory()
        disk = self.disk.used() if self.disk else in_memory
        cpu = self.cgroup.cpu_seconds()
        if cpu is not None and "memory" in self.cgroup.locations:
            if self.disk:  # the cgroup's own peak would include the cache
                return ResourceSample(cpu, memory_without_cache(self.cgroup), 0, disk)
            return ResourceSample(cpu, self.cgroup.memory_used(), self.cgroup.peak_memory(), disk)
        counted, resident = process_stats.cpu_and_memory(self.proc)
        return ResourceSample(cpu or counted, resident + in_memory, 0, disk)

    def pause(self) -> None:
        self.connection.signal_room(signal.SIGSTOP)

    def resume(self) -> None:
        self.connection.signal_room(signal.SIGCONT)

    async def redirect_tcp(self, version: "IpVersion") -> None:
        """Does it from outside, so that no process of the room ever has the capability."""
        from sandroom.linux.redirect import linux_steps

        if self.connection.failure:
            raise self.connection.failure
        fds = users, roomd = self._user_namespace, self.container.pidfd
        steps = ["enter-users", users, "enter-network", roomd]
        try:
            await run_launcher(
                [self.command[0], *steps, *linux_steps(version, self.addresses)], fds
            )
        except OSError as error:
            raise OSError(f"the host's kernel must have nftables with NAT ({error})") from None

    async def change_mounts(self, steps: Sequence[object]) -> None:
        if self.connection.failure:
            raise self.connection.failure
        fds = users, roomd = self._user_namespace, self.container.pidfd
        entering = ["enter-users", users, "become-root", "find-fds", "/proc/self/fd"]
        await run_launcher([self.command[0], *entering, "enter-mounts", roomd, *steps], fds)

    def volume_stops(self) -> int:
        return self._volumes.stops() if self._volumes else 0

    async def wait_in_pool(self) -> None:
        """Does nothing, since an idle container uses no CPU."""

    @asynccontextmanager
    async def quiesced(self) -> AsyncIterator[None]:
        self.pause()
        with self.connection.holding_back():
            await self._until_stopped()
            yield

    async def _until_stopped(self) -> None:
        started = time.monotonic()
        copy_deadline = started + _COPY_UP_TIMEOUT
        while not self.connection.failure:
            # roomd finishes a copy-up that it has begun, so that no folder is left half moved.
            if time.monotonic() < copy_deadline and process_stats.is_copying_up(self.proc):
                await asyncio.sleep(0.002)
                started = time.monotonic()
                continue
            states = await asyncio.to_thread(process_stats.thread_states, self.proc)
            waited = time.monotonic() - started
            # A thread that stays in state D is a parent in vfork, whose child has stopped.
            are_stopped = states <= (_STOPPED | {b"D"} if waited > 1 else _STOPPED)
            if are_stopped and not process_stats.is_copying_up(self.proc):
                return
            if waited > _STOP_TIMEOUT:
                raise ConflictError("The room's processes do not stay paused.", "End them first.")
            await asyncio.sleep(0.001 + waited / 10)
        raise self.connection.failure

    async def open_changes(
        self, opened: ExitStack, scratch: Path, limit: int, words: Sequence[str]
    ) -> list[int]:
        if self.connection.failure:
            raise self.connection.failure
        # They are opened again, since ours close with the room.
        return [opened.enter_context(locks.opened(f"/proc/self/fd/{fd}")) for fd in self._uppers]

    async def fork_interpreter(self, on_output: OnOutput) -> Stream:
        assert self.fork_from_template
        return await self.fork_from_template(self, on_output)

    async def destroy(self) -> None:
        self._counts_kills = False
        if self._adjuster:
            self._adjuster.stop()
            self._adjuster = None
        disk, self._unreleased_disk = self._unreleased_disk, None
        if disk:
            disk.on_lost.discard(self._lose)
        try:
            self.connection.close(RoomClosedError("The room is closed."))
        finally:
            await self._discard(disk)

    def _has_many_files(self) -> bool:
        space = os.fstatvfs(self._uppers[0])
        size = (space.f_blocks - space.f_bfree) * space.f_frsize
        return size > _FEW_BYTES or space.f_files - space.f_ffree > _FEW_FILES

    async def _discard(self, disk: "Disk | None") -> None:
        """Closing the last descriptor of a tmpfs frees all its files, before the call returns."""
        async with AsyncExitStack() as afterwards:
            with suppress(OSError):  # it has been destroyed before
                if not self.disk and self._has_many_files():
                    uppers = self._open_uppers.pop_all()
                    afterwards.push_async_callback(lambda: finish_in_thread(uppers.close))
            await discard(
                self.container,
                self.cgroup,
                self._held,
                disk,
                self._mounts,
                self._ports,
                self._volumes,
            )

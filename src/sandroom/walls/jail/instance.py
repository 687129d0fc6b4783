"""One room on a kernel of its own, and the jail around it."""

import asyncio
import errno
import os
import shutil
import signal
import socket
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from sandroom.api.diagnostics import logging_failure
from sandroom.api.errors import (
    ConflictError,
    ImageError,
    PackageError,
    RoomClosedError,
    RoomLostError,
    SandroomError,
    WallUnavailableError,
)
from sandroom.api.settings import printable
from sandroom.api.specs import WORKSPACE
from sandroom.api.threads import run_to_completion
from sandroom.images.bare_root import UPPER
from sandroom.images.interpreter import VENV
from sandroom.linux.ids import USER_ID
from sandroom.linux.redirect import IpVersion
from sandroom.protocol import frames
from sandroom.protocol.guest import GuestConnection
from sandroom.protocol.stream import OnOutput, Stream
from sandroom.walls.container import plan
from sandroom.walls.container.instance import HOST_RAN_OUT, ContainerInstance
from sandroom.walls.driver import HeldMemory, LaunchConfig, MemoryKills, ResourceSample
from sandroom.walls.jail import addresses, uppers
from sandroom.walls.jail.monitor import Monitor, Run, ScratchFolder
from sandroom.walls.jail.steps import LOWER
from sandroom.walls.mount_errors import raise_for_mount

T = TypeVar("T")
_TIMEOUT = 600
_WARM_UPS = 3
_KERNEL_MEMORY = 24 << 20  # the least that a room's own kernel takes
_ENTRY_ALLOWANCE = 256 << 20  # for the names in a listing of changes
_KEPT_BY_ROOMD = ["index=3", "watcher=4", "watches=4096"]  # from one listing to the next


class SavedState(NamedTuple):
    """The files of a frozen room, and the number that its next stream takes."""

    folder: ScratchFolder
    next_stream: int


def saved_size(folder: Path) -> int:
    return sum(file.lstat().st_blocks * 512 for file in folder.iterdir())


class GuestInstance:
    """Implements `LinuxInstance` for a room under runsc or QEMU.

    `pause` and `resume` only note what is wanted while the lock is held, and whoever releases the
    lock then acts on it.
    """

    def __init__(
        self,
        monitor: Monitor,
        jail: ContainerInstance,
        config: LaunchConfig,
        scratch: ScratchFolder,
        root: int,
    ) -> None:
        """`root` is the id of the user that may read all of the room's files."""
        self.jail = jail
        self.command = jail.command
        self.disk = jail.disk
        self.config = config
        self.runner: Stream | None = None  # with the modules imported, until it is handed out
        self.restored_streams: dict[int, Stream] = {}  # the commands that a restored room had
        self._monitor = monitor
        self._scratch = scratch
        self._root = root
        self._run: Run | None = None
        self._lock = asyncio.Lock()
        self._redirected: set[IpVersion] = set()
        self._wants_to_run = True
        self._is_stopped = False
        self._is_flushed = False  # and so frozen, until the end of `quiesced`
        self._stopping: asyncio.Task[None] | None = None
        self._suspended: tuple[Path, ExitStack] | None = None  # while it is on disk
        self._waking: asyncio.Task[None] | None = None
        ours, self._first_channel = socket.socketpair()
        self.connection = GuestConnection(ours)
        self.connection.explain_end = jail.connection.explain_end = self._explain_end
        jail.connection.on_lost = self.connection.lose_with

    def _explain_end(self) -> str:
        with suppress(OSError):
            if cause := self.jail.kill_counts().cause_since(MemoryKills(), exit_code=0):
                passed = f"{self._monitor.name} was killed for passing the memory limit"
                return passed if cause == "memory" else HOST_RAN_OUT
        lines = self._run.program.printed.splitlines() if self._run else []
        diagnostics = [
            line for line in lines if "panic" in line or line.startswith(("boot:", "roomd:"))
        ]
        detail = (diagnostics or lines[-1:] or [""])[0][:300]
        return f"{self._monitor.name} ended" + (f": {detail}" if detail else "")

    async def _with_timeout(self, work: Awaitable[T]) -> T:
        try:
            async with asyncio.timeout(_TIMEOUT):
                return await work
        except TimeoutError:
            self.connection.lose(f"{self._monitor.name} stopped answering")
            raise self.connection.failure or RoomLostError("The room was lost.") from None

    async def _start_monitor(self, saved: Path | None, channel: socket.socket) -> None:
        with channel:
            starting = self._monitor.start(
                self.jail, self.config, self._scratch.path, saved, channel
            )
            self._run = run = await self._with_timeout(starting)

        def ended() -> None:
            if self._run is run and not self.jail.connection.failure:  # which says more
                self.connection.lose(self._explain_end())

        run.program.stream.on_end = ended

    async def boot(self, saved: SavedState | None) -> None:
        """Starts the monitor and waits for roomd. A restored room stays frozen."""
        try:
            if saved:
                await self._start_monitor(saved.folder.path, self._first_channel)
                self.restored_streams = await self.connection.adopt_restored(saved.next_stream)
            else:
                hello = asyncio.ensure_future(self.connection.wait_for_hello())
                hello.add_done_callback(lambda done: done.cancelled() or done.exception())
                await self._start_monitor(None, self._first_channel)
                await hello
        except RoomLostError:
            with suppress(TimeoutError, OSError, SandroomError):
                if self._run:
                    async with asyncio.timeout(1):
                        await self._run.program.stream.until()  # for its error text
            raise_for_mount(cause := self._explain_end(), self.config.mounts)
            raise WallUnavailableError(f"The room did not start: {cause}.") from None

    def expect_activity(self) -> None:
        """Does nothing, since roomd watches the room's memory itself."""

    def kill_counts(self) -> MemoryKills:
        inside, jail = self.connection.memory_kills, self.jail.kill_counts()
        return MemoryKills(inside + jail.killed, inside + jail.limit_hits)

    def held_memory(self) -> HeldMemory:
        total = self.jail.held_memory().total
        files = 0 if self.config.on_disk else self.connection.disk_used
        can_kill = self._run and not self._is_stopped
        return HeldMemory(total, max(total - files - _KERNEL_MEMORY, 0) if can_kill else 0)

    def kill_largest_process(self) -> None:
        self.connection.send(0, frames.KILL_LARGEST)

    def set_oom_score(self, score: int, bytes_per_point: int) -> None:
        self.jail.set_oom_score(score, bytes_per_point)

    def memory_to_wake(self) -> int:
        """Returns the size of the room's memory while that is on disk, and otherwise 0."""
        return saved_size(self._suspended[0]) if self._suspended else 0

    def may_have_processes(self) -> bool:
        return True

    def measure(self) -> ResourceSample:
        if self.config.on_disk:
            return self.jail.measure()
        disk = min(self.connection.disk_used, self.config.disk or 1 << 62)
        return self.jail.measure()._replace(disk=disk)

    def pause(self) -> None:
        """Stops the jail's processes from outside, which holds whatever the room's kernel does."""
        self._wants_to_run = False
        if self._run and not (self._lock.locked() or self._is_stopped or self.connection.failure):
            self._stopping = self._stopping or asyncio.create_task(self._stop())

    async def _stop(self) -> None:
        async with self._lock:
            if not self._wants_to_run:
                await self._stop_jail()
            self._stopping = None
        if self._wants_to_run:
            self.resume()

    async def _stop_jail(self) -> None:
        if self._run and not self._is_stopped:
            with suppress(OSError):
                await self._run.prepare_to_stop()
            self.jail.pause()
            self._is_stopped = True

    def _continue_jail(self) -> None:
        if self._is_stopped:  # a needless SIGCONT can end gVisor
            self._is_stopped = False
            self.jail.resume()

    async def warm_up(self, argv: list[str]) -> None:
        """Runs a command, but only among the host's own programs: an image's could do anything."""
        room = self.config
        if not (room.own_system or room.trees or room.layers):
            payload = frames.spawn_payload(argv, plan.environment(room), "/", (USER_ID, USER_ID))
            with logging_failure(f"Warming up {self._monitor.name}"):
                await self.connection.spawn(payload, lambda *_: None, end_input=True).until()

    async def redirect_tcp(self, version: IpVersion) -> None:
        async def work() -> None:
            async with self._exclusive():
                await self._resume_from_disk()
                if self.connection.failure:
                    raise self.connection.failure
                assert self._run
                await self._run.redirect_tcp(version)
                self._redirected.add(version)

        await run_to_completion(work())

    async def change_mounts(self, steps: Sequence[object]) -> None:
        async with self._exclusive():
            assert self._run
            await self._run.change_mounts(steps)

    def volume_stops(self) -> int:
        return self.jail.volume_stops()

    async def wait_in_pool(self) -> None:
        # A new kernel is slow at its first commands, until it has touched its memory.
        for _ in range(_WARM_UPS):
            await self.warm_up(["/usr/bin/true"])
        self.pause()  # an idle kernel still ticks

    def resume(self) -> None:
        self._wants_to_run = True
        if self._suspended and not self._lock.locked():
            self._waking = self._waking or asyncio.create_task(self._wake())
        elif not self._lock.locked():
            self._continue_jail()

    @asynccontextmanager
    async def _exclusive(self) -> AsyncIterator[None]:
        """Takes the lock and lets the jail run for the block, then pauses it again if wanted."""
        try:
            async with self._lock:
                self._continue_jail()
                yield
        finally:
            if self._wants_to_run:
                self.resume()
            else:
                self.pause()

    async def _wake(self) -> None:
        async with self._exclusive():
            await self._resume_from_disk()
            self._waking = None

    async def _resume_from_disk(self) -> None:
        if not self._suspended or self.connection.failure:
            self._suspended = None
            return
        folder, holding = self._suspended
        self._suspended = None
        with holding:
            try:
                ours, theirs = socket.socketpair()
                self.connection.attach(ours)
                await self._start_monitor(folder, theirs)
                await self.connection.thaw()
                assert self._run
                for version in self._redirected:
                    await self._run.redirect_tcp(version)
            except (OSError, SandroomError) as error:
                self.connection.lose(f"it could not be woken from disk ({error!s:.200})")
            finally:
                shutil.rmtree(folder, ignore_errors=True)

    async def _write_out(self, *, stays_frozen: bool = False) -> tuple[Path, int]:
        assert self._run
        made = ScratchFolder(self._scratch.path.parent)  # not yet where the monitor could swap it
        folder = made.path.rename(self._scratch.path / made.path.name)
        self._continue_jail()
        try:
            next_stream = await self.connection.freeze()
            await self._with_timeout(self._run.save(folder))
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            stays_frozen = False
            raise
        finally:
            if not (stays_frozen or self._is_flushed):
                await self.connection.thaw()
        return folder, next_stream

    async def suspend_to_disk(self, count: Callable[[int], ExitStack]) -> None:
        """Saves the room and ends its monitor, until `resume`. Calls wait meanwhile.

        `count` gets the size of what was saved, and its result is closed when that is gone.
        """

        async def work() -> None:
            async with self._exclusive():
                if self._suspended or self._wants_to_run:
                    return
                with ExitStack() as holding:
                    holding.enter_context(self.connection.holding_back())
                    if self.config.on_disk:  # or its files could change after the save
                        self.connection.signal_room_now(signal.SIGSTOP)
                        holding.callback(self.connection.signal_room_now, signal.SIGCONT)
                    folder, _ = await self._write_out(stays_frozen=True)
                    with logging_failure("Counting a room's saved memory"):
                        holding.push(count(saved_size(folder)))
                    run, self._run = self._run, None
                    self._suspended = folder, holding.pop_all()
                assert run
                self.connection.detach()
                run.close()
                self.jail.connection.signal_room(signal.SIGKILL)
                await run.program.stream.until()

        await run_to_completion(work())

    @asynccontextmanager
    async def quiesced(self) -> AsyncIterator[None]:
        async with self._exclusive():
            await run_to_completion(self._resume_from_disk())
            with self.connection.holding_back():
                self.connection.signal_room_now(signal.SIGSTOP)
                try:
                    if self.config.on_disk:
                        self._is_flushed = True
                        await run_to_completion(self.connection.flush())
                    yield
                finally:
                    await run_to_completion(self._end_quiescence())

    async def _end_quiescence(self) -> None:
        if self._is_flushed:
            self._is_flushed = False
            self._continue_jail()
            with suppress(SandroomError):  # the room is lost, and its next call says so
                await self.connection.thaw()
        self.connection.signal_room_now(signal.SIGCONT)

    async def save(self, *, with_root: bool = False) -> SavedState:
        """Saves the room's memory, and leaves it running. Call it inside `quiesced`.

        On disk, the changes in copy-on-write mounts are saved with it. Those in the root are too
        `with_root`; otherwise the room must be restored on a layer that is captured in this pause.
        """

        async def work() -> SavedState:
            written, next_stream = await self._write_out()
            kept = ScratchFolder(self._scratch.path.parent)
            written.rename(kept.path)  # which fails if the monitor has put a link in its place
            (kept.path / uppers.ARCHIVE).unlink(missing_ok=True)  # only the host may supply that
            addresses.save(self.jail.addresses, kept.path)
            if names := uppers.names(self.config, with_root):
                await uppers.pack(self.jail, names, kept.path)
            return SavedState(kept, next_stream)

        return await run_to_completion(work())

    async def open_changes(
        self, opened: ExitStack, scratch: Path, limit: int, words: Sequence[str]
    ) -> list[int]:
        if not self.config.on_disk:
            return await self._list_changes(opened, scratch, limit, words)
        await run_to_completion(self._stop_jail())
        async with self.jail.quiesced():  # so that the files hold still whatever the kernel does
            return await self.jail.open_changes(opened, scratch, limit, words)

    async def _list_changes(
        self, opened: ExitStack, scratch: Path, limit: int, words: Sequence[str]
    ) -> list[int]:
        listing = opened.enter_context(tempfile.TemporaryFile(dir=scratch))  # noqa: SIM115
        failure: Exception | None = None

        def store(number: int, data: bytes) -> None:
            nonlocal failure
            try:
                if listing.tell() > limit + _ENTRY_ALLOWANCE:
                    raise ImageError("The room's changes are larger than its disk.")
                if not failure:
                    listing.write(data if number == 1 else b"")
            except (OSError, ImageError) as error:
                failure = error

        argv = ["layer", f"source={UPPER}", f"lower={LOWER}", *_KEPT_BY_ROOMD, *words]
        payload = frames.spawn_payload(argv, {}, "/", (self._root, self._root), frames.BUILTIN)
        with self.connection.spawn_now(payload, store) as stream, suppress(TimeoutError):
            async with asyncio.timeout(_TIMEOUT):
                await stream.until(lambda: failure)
        if failure:
            raise failure
        if stream.exit_code != 0:
            cause = os.strerror(stream.exit_code or errno.ETIMEDOUT)
            raise ConflictError(
                f"The room's files could not be read: {cause}.", "End its processes first."
            )
        listing.flush()
        return [listing.fileno()]

    async def start_runner(self) -> None:
        printed, is_ready = bytearray(), False

        def on_output(number: int, data: bytes) -> None:
            nonlocal is_ready
            is_ready |= not number
            printed[:] = (printed + data)[-2000:]

        argv = [f"{VENV}/bin/python", "-P", "-m", "_sandroom.preloaded", *self.config.preload]
        env = plan.environment(self.config)
        flags = frames.DUPLEX | frames.GROUPS
        payload = frames.spawn_payload(argv, env, WORKSPACE, (USER_ID, USER_ID), flags)
        stream = self.connection.spawn(payload, on_output)
        with suppress(TimeoutError):
            async with asyncio.timeout(_TIMEOUT):
                await stream.until(lambda: is_ready)
        if not is_ready:
            stream.signal(signal.SIGKILL)
            cause = printable(printed.decode(errors="replace").strip()) or "it was stopped"
            raise PackageError(f"Preloading {', '.join(self.config.preload)} failed: {cause}")
        self.runner = stream

    async def fork_interpreter(self, on_output: OnOutput) -> Stream:
        if not self.runner or self.runner.ended:
            await self.start_runner()
        assert self.runner
        runner, self.runner = self.runner, None
        runner.on_output = on_output
        return runner

    async def destroy(self) -> None:
        steps = AsyncExitStack()  # last in, first out
        steps.callback(self._scratch.remove)
        steps.push_async_callback(self._close_monitor)
        steps.push_async_callback(self.jail.destroy)
        steps.callback(self._first_channel.close)
        if self._stopping:  # before the jail's pid can be another's
            self._stopping.cancel()
        try:
            self.connection.close(RoomClosedError("The room is closed."))
        finally:
            await run_to_completion(steps.aclose())

    async def _close_monitor(self) -> None:
        """Closes the monitor, after any wake-up that may still be starting one."""
        try:
            if self._waking:
                await self._waking
        finally:
            if self._run:
                self._run.close()
            if self._suspended:
                self._suspended[1].close()

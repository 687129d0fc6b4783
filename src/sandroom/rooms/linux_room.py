"""A room that runs Linux programs, through roomd."""

import asyncio
import signal
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Literal

from msgspec import Struct
from msgspec.structs import replace

from sandroom.api.errors import SandroomError
from sandroom.api.images import Contents
from sandroom.api.results import StoppedBy
from sandroom.api.specs import WORKSPACE, room_path
from sandroom.rooms.identity import RoomIdentity
from sandroom.rooms.record import RoomRecord
from sandroom.rooms.room import LiveRoom
from sandroom.rooms.users import DEFAULT_USER, User
from sandroom.walls.driver import LaunchConfig, LinuxDriver, LinuxInstance, MemoryKills

if TYPE_CHECKING:
    from sandroom.storage.disk import Disk

_NO_DISK = (
    "The room's files are in memory, since the file system of SANDROOM_HOME cannot hold a disk. "
    "In Docker, put it on a volume."
)
_CHANGE_TIMEOUT = 120  # seconds, which is also all that a file call gets


class ExecDefaults(Struct, frozen=True):
    """Who a command runs as, and where, unless it says otherwise."""

    contents: Contents
    user: User = User(DEFAULT_USER.ids, {})
    shell: str = "/bin/bash"
    workdir: str = WORKSPACE
    own_python: bool = False  # python3 on its PATH is not the host's


def _compatibility_warnings(driver: LinuxDriver, contents: Contents) -> list[str]:
    """Warnings about what this host cannot give an image or a snapshot."""
    found = []
    if contents.python not in ("", driver.python.name):
        found.append(
            f"Packages in this image or snapshot are for {contents.python}, and the host has "
            f"{driver.python.name}. Set SANDROOM_PYTHON to use them."
        )
    if not driver.guarantees.root_user and (contents.base is not None or contents.config.user):
        found.append(
            "This account has no range of ids, so one user owns the image's files and runs all "
            "commands. `sandroom doctor` says how to get one."
        )
    return found


class LinuxRoom(LiveRoom):
    """A live room on the container, gVisor or microVM wall."""

    instance: LinuxInstance

    def __init__(
        self,
        record: RoomRecord,
        driver: LinuxDriver,
        config: LaunchConfig,
        instance: LinuxInstance,
        identity: RoomIdentity,
    ) -> None:
        contents = record.contents or Contents()
        warnings = (*driver.guarantees.warnings, *_compatibility_warnings(driver, contents))
        lacks_disk = record.on_disk and not config.on_disk
        if lacks_disk:
            warnings += (_NO_DISK,)
        super().__init__(record, instance, replace(driver.guarantees, warnings=warnings), identity)
        self.disk: Disk | None = getattr(instance, "disk", None)
        if self.disk:
            self.enforced.mechanisms["disk"] = self.disk.mechanism
        if lacks_disk:
            self.enforced = replace(self.enforced, disk=config.disk)
        self.driver = driver
        self.config = config
        self.env = {**driver.environment(config), **self.env}
        self.exec_defaults = ExecDefaults(contents)
        # A file of a copy-on-write mount that the host changed after this time is a conflict.
        self.started_ns = time.time_ns()
        # The "SIZE:CRC32" of each file that a door wrote under /etc. Snapshots leave those out.
        self.injected_files: set[str] = set()
        self.has_only_image_files = False  # while it is set up, if it is new and has no mounts
        self.has_variables = False  # a cell has run
        self.lost_variables = False  # its snapshot dropped them, which the next cell reports
        self.most_stored: int | None = None  # that its layers may take, once it has slept on disk
        self._pausing = asyncio.Lock()
        self._is_frozen = False
        self._file_changes: set[asyncio.Future[None]] = set()
        self._kills = MemoryKills()  # as last read
        instance.connection.on_lost = self._on_lost

    def _on_lost(self, why: SandroomError) -> None:
        with suppress(OSError):
            self.memory_kills(ended="room")
        self.lose(why)

    def memory_kills(self, ended: Literal["process", "room"] = "process") -> MemoryKills:
        """Reads the counters, and reports what the kernel has killed for the host meanwhile."""
        last, now = self._kills, self.instance.kill_counts()
        if now == last:
            return now
        self._kills = now = now._replace(reclaimed=last.reclaimed)
        if now.cause_since(last, exit_code=0) == "host_memory":
            self.report_reclaimed(ended)
        return now

    def stopped_by_memory(self, exit_code: int, before: MemoryKills) -> StoppedBy | None:
        """Says whose lack of memory made a command fail, if any did."""
        now = self.memory_kills()
        cause = now.cause_since(before, exit_code)
        if cause and not now.cause_since(before, exit_code=0):  # only its exit code shows it
            self.report_reclaimed("process")
        return cause

    def reclaim_process(self) -> None:
        self._kills = self._kills._replace(reclaimed=self._kills.reclaimed + 1)
        super().reclaim_process()

    async def update_usage(self) -> None:
        if self.disk and self.disk.update_used:
            await self.disk.update_used()

    def disk_stops(self) -> int:
        """How many processes a soft quota has stopped so far."""
        return self.instance.volume_stops() + (self.disk.stops() if self.disk else 0)

    def was_stopped_by_disk(self, exit_code: int, stops_before: int) -> bool:
        """Whether a failure was a soft quota's doing. One that is kept full also limits files."""
        if not (exit_code and self.disk and not self.disk.image):
            return bool(exit_code) and self.disk_stops() > stops_before
        is_full = self.disk.used() > self.disk.ceiling
        is_past_file_limit = is_full and exit_code == 128 + signal.SIGXFSZ
        return is_past_file_limit or self.disk_stops() > stops_before

    def path(self, path: str) -> str:
        return room_path(path, self.exec_defaults.workdir)

    def pause_only_after(self, change: asyncio.Future[None]) -> None:
        """Makes `paused` wait for a file call that is under way."""
        self._file_changes.add(change)
        change.add_done_callback(self._file_changes.discard)

    @asynccontextmanager
    async def changing_files(self) -> AsyncIterator[None]:
        """Keeps a snapshot from catching a file call halfway, with its temporary name."""
        async with self._pausing:
            self.pause_only_after(change := self._loop.create_future())
        try:
            yield
        finally:
            change.set_result(None)

    async def _finish_file_changes(self) -> None:
        deadline = self._loop.time() + _CHANGE_TIMEOUT
        while self._file_changes and (left := deadline - self._loop.time()) > 0:
            self.touch()
            await asyncio.wait(self._file_changes, timeout=left)

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Freezes the room's processes for the block. Calls wait until it ends."""
        async with self._pausing:
            await self._finish_file_changes()
            try:
                async with self.instance.quiesced():
                    yield
            finally:
                if self._is_frozen:
                    self.instance.connection.signal_room(signal.SIGSTOP)
                elif self.state == "running":
                    self.instance.resume()

    @asynccontextmanager
    async def frozen(self) -> AsyncIterator[None]:
        """Stops the processes that the room has now, for the block. File calls still work."""
        async with self._pausing:
            await self._finish_file_changes()
            self._is_frozen = True
            self.instance.connection.signal_room(signal.SIGSTOP)
        try:
            yield
        finally:
            self._is_frozen = False
            self.instance.connection.signal_room(signal.SIGCONT)

    def _fail_calls(self, why: SandroomError) -> None:
        self.instance.connection.close(why)
        self.instance.connection.on_lost = None

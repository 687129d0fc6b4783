"""A room that runs Linux programs, through roomd."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from msgspec import Struct

from sandroom.api.errors import SandroomError
from sandroom.api.images import Contents
from sandroom.api.specs import WORKSPACE, room_path
from sandroom.rooms.room import Deed, LiveRoom
from sandroom.rooms.users import DEFAULT_USER, User
from sandroom.walls.driver import Instance, LaunchConfig, Reading

if TYPE_CHECKING:
    from sandroom.rooms.doors.network import NetworkDoor


_CHANGE_TIMEOUT = 120  # seconds, which is also all that a file call gets


class ExecDefaults(Struct, frozen=True):
    contents: Contents
    user: User = User(DEFAULT_USER.ids, {})
    shell: str = "/bin/bash"
    workdir: str = WORKSPACE
    own_python: bool = False  # python3 on its PATH is not the host's


class LinuxRoom(LiveRoom):
    def __init__(
        self, deed: Deed, instance: Instance, config: LaunchConfig, contents: Contents
    ) -> None:
        self.instance = instance
        self.config = config
        self.exec_defaults = ExecDefaults(contents)
        self.supplied: set[str] = set()  # SHA-256s of the files that doors wrote under /etc
        self.has_variables = False  # a cell has run
        self.lost_variables = False  # and no result has said so yet
        self._pausing = asyncio.Lock()
        self._file_changes: set[asyncio.Future[None]] = set()
        super().__init__(deed)
        instance.connection.on_lost = self._begin_closing

    @property
    def network(self) -> "NetworkDoor":
        from sandroom.rooms.doors.proxy import ProxyDoor

        return self.part(ProxyDoor)

    def touch(self) -> None:
        self.instance.expect_activity()
        super().touch()

    def path(self, path: str) -> str:
        return room_path(path, self.exec_defaults.workdir)

    def pause_only_after(self, change: asyncio.Future[None]) -> None:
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
        """Nothing runs or starts meanwhile: calls wait."""
        async with self._pausing:
            await self._finish_file_changes()
            try:
                async with self.instance.still():
                    yield
            finally:
                if self.state == "running":
                    self._resume()

    def _measure(self) -> Reading:
        return self.instance.measure()

    def _pause(self) -> None:
        self.instance.pause()

    def _resume(self) -> None:
        self.instance.resume()

    def _cut_off(self, why: SandroomError) -> None:
        self.instance.connection.close(why)
        self.instance.connection.on_lost = None

    async def _demolish(self) -> None:
        await self.instance.destroy()

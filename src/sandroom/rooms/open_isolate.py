"""The features and doors of a room behind the isolate wall. Importing it loads wasmtime."""

import asyncio
from concurrent.futures import Future
from functools import cached_property
from typing import TYPE_CHECKING, Any

from sandroom.rooms.features.isolate_files import IsolateFiles
from sandroom.rooms.features.isolate_watches import IsolateWatches
from sandroom.rooms.isolate_room import IsolateRoom
from sandroom.rooms.open_room import OpenRoom

if TYPE_CHECKING:
    from sandroom.rooms.doors.fetch import FetchDoor


class OpenIsolate(OpenRoom):
    room: IsolateRoom

    def __init__(self, room: IsolateRoom) -> None:
        super().__init__(room)
        self.files = IsolateFiles(room)
        self._loop = asyncio.get_running_loop()
        room.runtime.grants.fetch = self._fetch

    @cached_property
    def watches(self) -> IsolateWatches:
        return IsolateWatches(self.room)

    @cached_property
    def network(self) -> "FetchDoor":
        from sandroom.rooms.doors.fetch import FetchDoor

        return FetchDoor(self.room)

    def _fetch(self, *request: Any) -> Future[object]:
        """Called on the isolate's thread."""

        async def send() -> object:
            return await self.network.fetch(*request)

        return asyncio.run_coroutine_threadsafe(send(), self._loop)

    def versions(self) -> dict[str, str]:
        return dict(self.room.driver.versions(self.room.config))

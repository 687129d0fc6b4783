"""Reports changes under a folder of an isolate room."""

import asyncio
import errno
from collections import deque
from contextlib import suppress
from typing import Any

from sandroom.api.errors import NotFoundError, file_error
from sandroom.api.operations import rooms as ops
from sandroom.api.results import FileEvent
from sandroom.rooms.isolate_room import IsolateRoom

_MAX_UNREAD = 10_000


class _Watch:
    def __init__(self, folder: str, recursive: bool) -> None:
        self.prefix = folder.rstrip("/") + "/"
        self.recursive = recursive
        self.unread: deque[FileEvent] = deque()
        self.overflowed = False
        self.changed = asyncio.Event()


class IsolateWatches:
    def __init__(self, room: IsolateRoom) -> None:
        self._room = room
        self._loop = asyncio.get_running_loop()
        self._open: dict[str, _Watch] = {}
        room.runtime.files.on_change = self._on_change
        room.when_gone(self._stop_all)

    def _on_change(self, kind: Any, path: str) -> None:
        """Queues an event. It is called on the thread that made the change."""
        for watch in list(self._open.values()):
            name = path.removeprefix(watch.prefix)
            if name != path and (watch.recursive or "/" not in name):
                watch.overflowed |= len(watch.unread) >= _MAX_UNREAD
                if not watch.overflowed:
                    watch.unread.append(FileEvent(kind, name, path))
                    self._loop.call_soon_threadsafe(watch.changed.set)

    async def start(self, op: ops.StartWatch) -> str:
        folder = await self._room.in_thread(lambda: self._room.runtime.stat(op.path))
        if folder.type != "directory":
            raise file_error(errno.ENOTDIR, folder.path)
        watch_id = self._room.identity.new_name("w")
        self._open[watch_id] = _Watch(folder.path, op.recursive)
        return watch_id

    async def read(self, op: ops.ReadWatch) -> list[FileEvent]:
        if not (watch := self._open.get(op.watch)):
            raise NotFoundError(f"The room has no watch {op.watch!r}.")
        with suppress(TimeoutError):
            async with asyncio.timeout(op.timeout):
                while not (watch.unread or watch.overflowed) and op.watch in self._open:
                    watch.changed.clear()
                    await watch.changed.wait()
        if self._room.why_closed:
            raise self._room.why_closed
        if watch.overflowed and not watch.unread:
            raise file_error(errno.EOVERFLOW, watch.prefix, "Too many changes went unread")
        return [watch.unread.popleft() for _ in range(len(watch.unread))]

    def stop(self, watch_id: str) -> None:
        if watch := self._open.pop(watch_id, None):
            watch.changed.set()

    def _stop_all(self) -> None:
        for watch_id in list(self._open):
            self.stop(watch_id)

"""Reports changes under a folder of the room."""

import asyncio
import errno
import posixpath
from contextlib import suppress

from sandroom.api.errors import NotFoundError, file_error
from sandroom.api.operations import rooms as ops
from sandroom.api.results import FileEvent, FileEventType
from sandroom.rooms.features import commands
from sandroom.rooms.features.files import is_plain_name
from sandroom.rooms.linux_room import LinuxRoom

_MAX_UNREAD = 1 << 20
_TYPES: dict[str, FileEventType] = {
    "c": "created",
    "m": "modified",
    "d": "deleted",
    "v": "moved",
    "a": "attributes",
}


class _Watch:
    def __init__(self, room: LinuxRoom, payload: bytes, folder: str) -> None:
        self.folder = folder
        self.stopped = False
        self.unread = bytearray()
        self.stream = room.instance.connection.spawn(payload, self._on_output, end_input=True)

    def _on_output(self, _: int, data: bytes) -> None:
        self.unread += data
        self.stream.held = len(self.unread) > _MAX_UNREAD

    async def records(self) -> list[str]:
        await self.stream.until(lambda: self.stopped or b"\0" in self.unread)
        complete, ended, self.unread = self.unread.rpartition(b"\0")
        self.stream.held = False
        self.stream.acknowledge()
        if not ended and not self.stopped:
            commands.check_helper(self.stream.exit_code or errno.EIO, self.folder)
        return complete.decode(errors="surrogateescape").split("\0") if ended else []

    def stop(self) -> None:
        self.stopped, self.stream.held = True, False
        self.stream.acknowledge()
        self.stream.signal(9)
        self.stream.wake()


class Watches:
    def __init__(self, room: LinuxRoom) -> None:
        self._room = room
        self._open: dict[str, _Watch] = {}

    async def start(self, op: ops.StartWatch) -> str:
        folder, user = self._room.path(op.path), await commands.find_user(self._room, op.user)
        payload = commands.helper_payload(
            user, "watch", folder, int(op.recursive), int(op.detailed)
        )
        watch = _Watch(self._room, payload, folder)
        try:
            await watch.stream.until(lambda: watch.unread)  # its first record says "ready"
        except OSError as error:
            raise commands.spawn_failure(error, folder) from None
        except asyncio.CancelledError:
            watch.stop()
            raise
        commands.check_helper(watch.stream.exit_code or 0, folder)
        watch_id = self._room.identity.new_name("w")
        self._open[watch_id] = watch
        return watch_id

    async def read(self, op: ops.ReadWatch) -> list[FileEvent]:
        if not (watch := self._open.get(op.watch)):
            raise NotFoundError(f"The room has no watch {op.watch!r}.")
        records: list[str] = []
        with suppress(TimeoutError):
            async with asyncio.timeout(op.timeout):
                while not records and not watch.stopped:
                    records = [record for record in await watch.records() if record != "r"]
        if not all(record[:1] in _TYPES and is_plain_name(record[1:]) for record in records):
            raise file_error(errno.EPROTO, watch.folder, "The room sent a malformed change")
        return [
            FileEvent(_TYPES[r[0]], r[1:], posixpath.normpath(f"{watch.folder}/{r[1:]}"))
            for r in records
        ]

    def stop(self, watch_id: str) -> None:
        if watch := self._open.pop(watch_id, None):
            watch.stop()

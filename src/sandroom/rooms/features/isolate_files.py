"""A file of an isolate room that is being read or written. It is kept in the host's memory."""

import errno
from typing import Any

from sandroom.api.errors import BusyError, UnsupportedError, file_error
from sandroom.api.operations import rooms as ops
from sandroom.api.specs import room_path
from sandroom.rooms.isolate_room import IsolateRoom

_HELD_DISKS = 4  # transfers may hold this many times limits.disk between them


def check_user(op: ops.OnPath[Any]) -> None:
    if op.user not in (None, "user", "1000"):
        raise UnsupportedError("An isolate has one user.", "Leave user= out.")


class _Buffers:
    """Bounds what open transfers hold: data not yet committed, and versions since replaced."""

    def __init__(self, room: IsolateRoom) -> None:
        self._limit = room.quota.disk and room.quota.disk * _HELD_DISKS
        self.by_owner: dict[object, bytearray] = {}

    def check(self) -> None:
        sizes = {id(buffer): len(buffer) for buffer in self.by_owner.values()}
        if self._limit and sum(sizes.values()) > self._limit:
            raise BusyError("The room's transfers hold too much memory.", "Start fewer at once.")


class _Buffered:
    def __init__(self, buffers: _Buffers, data: bytearray) -> None:
        self._data = data
        self._buffers = buffers
        self._buffers.by_owner[self] = data

    def close(self) -> None:
        self._buffers.by_owner.pop(self, None)


class _Reader(_Buffered):
    def __init__(self, buffers: _Buffers, data: bytearray, op: ops.ReadFile) -> None:
        super().__init__(buffers, data)
        self._offset = op.offset
        self._end = min(len(data), op.offset + op.total)  # what is appended later is left out

    async def read(self, length: int) -> bytes:
        chunk = bytes(self._data[self._offset : min(self._offset + length, self._end)])
        self._offset += len(chunk)
        return chunk


class _Writer(_Buffered):
    def __init__(self, room: IsolateRoom, buffers: _Buffers, op: ops.WriteFile) -> None:
        super().__init__(buffers, bytearray())
        self._room = room
        self._path = room_path(op.path)
        self._append = op.append

    async def write(self, data: bytes, commit: bool) -> None:
        room = self._room
        if room.quota.disk and len(self._data) + len(data) > room.quota.disk:
            raise file_error(errno.ENOSPC, self._path)
        self._data += data
        if commit:
            await room.in_thread(
                lambda: room.runtime.write_file(self._path, self._data, self._append)
            )
        else:
            self._buffers.check()


class IsolateFiles:
    """Reads and writes an isolate's files, with the same transfers as a Linux room."""

    def __init__(self, room: IsolateRoom) -> None:
        self._room = room
        self._buffers = _Buffers(room)

    async def read(self, op: ops.ReadFile) -> bytes:
        room = self._room

        async def start() -> _Reader:
            contents = await room.in_thread(lambda: room.runtime.open_file(room_path(op.path)))
            if op.transfer:
                self._buffers.check()
            return _Reader(self._buffers, contents, op)

        check_user(op)
        return await room.transfers.read(op, start)

    async def write(self, op: ops.WriteFile) -> None:
        async def start() -> _Writer:
            return _Writer(self._room, self._buffers, op)

        check_user(op)
        await self._room.transfers.write(op, start)

"""Writes the files that a door puts into a room, and that its snapshots leave out."""

import zlib

from sandroom.api.errors import FileError
from sandroom.rooms.features import commands
from sandroom.rooms.linux_room import LinuxRoom


async def inject(room: LinuxRoom, path: str, data: bytes) -> None:
    room.injected_files.add(f"{len(data)}:{zlib.crc32(data)}")
    try:
        await commands.call_helper(room, commands.administrator(room), "write", path, 0, stdin=data)
    except FileError as error:
        if not room.record.disk_name:
            raise
        # A room that has filled its disk must still wake, so that files can be removed.
        room.audit.record_end("network.failed", reason=error.message)

"""Writes a tree into a room in one call. guest/roomd/archive.h describes the stream."""

import asyncio
import enum
import posixpath
from collections.abc import Iterator

from sandroom.api.capture import Capture
from sandroom.rooms.features import commands
from sandroom.rooms.features.watchdog import Watchdog
from sandroom.rooms.linux_room import LinuxRoom

_CHUNK = 1 << 20


class Folders(enum.IntEnum):
    """What a folder gets from its entry."""

    KEEP = 0  # nothing, if it exists
    UPDATE = 1  # its owner and mode, unless it is the top one
    EXACT = 2  # its owner, mode and time, even if it is read-only or the top one


def _gather(pieces: Iterator[bytes]) -> bytes:
    gathered = bytearray()
    while len(gathered) < _CHUNK and (piece := next(pieces, None)):
        gathered += piece
    return bytes(gathered)


async def extract(
    room: LinuxRoom,
    folder: str,
    pieces: Iterator[bytes],
    folders: Folders,
    *,
    timeout: float | None,
    owner: tuple[int, int] | None = None,
    mode: int | None = None,
) -> None:
    """Has roomd write the entries under `folder`. None keeps each one's own owner or mode."""
    (uid, gid), printed = owner or (-1, -1), Capture(4096)
    forced = f"{uid} {gid} {-1 if mode is None else mode} {folders.value}"
    payload = commands.helper_payload(commands.administrator(room), "fill", f"{folder}/", forced)
    stream = room.instance.connection.spawn(payload, printed)
    watchdog = Watchdog(room, stream, timeout)
    try:
        while not stream.ended and (data := await asyncio.to_thread(_gather, pieces)):
            await stream.write(data)
        stream.end_input()
        await stream.until()
    finally:
        watchdog.cancel()
    path = posixpath.normpath(
        posixpath.join(folder, printed.kept["stdout"].decode(errors="replace"))
    )
    commands.check_helper(stream.exit_code or 0, path)

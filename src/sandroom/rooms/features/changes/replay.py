"""Makes changes in a folder of a room, through its file calls."""

import asyncio
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress

from sandroom.api.operations import rooms as ops
from sandroom.rooms.features import archives, files
from sandroom.rooms.features.changes.entries import Change, ContentFile, Entry, Written
from sandroom.rooms.linux_room import LinuxRoom

ReadContents = Callable[[str, Entry], Iterator[bytes]]
_WRITE_TIMEOUT = 3600  # limits.timeout is for the room's own commands, and may be short


async def _write(room: LinuxRoom, path: str, mode: int, chunks: Iterator[bytes]) -> None:
    transfer, part = os.urandom(8).hex(), 0
    data = await asyncio.to_thread(next, chunks, b"")
    while True:
        following = await asyncio.to_thread(next, chunks, b"")
        op = ops.WriteFile(
            room=room.id,
            path=path,
            data=data,
            mode=mode,
            transfer=transfer,
            part=part,
            more=bool(following),
        )
        await files.write_file(room, op)
        if not following:
            return
        data, part = following, part + 1


async def replay(room: LinuxRoom, folder: str, changes: list[Change], read: ReadContents) -> None:
    """Turns each path from its `before` into its `after`. The changes are in tree order."""
    for change in reversed(changes):
        if change.before:
            with suppress(FileNotFoundError):  # the host has removed it since
                await files.remove(room, ops.Remove(room=room.id, path=f"{folder}/{change.path}"))
    for change in changes:
        path, entry = f"{folder}/{change.path}", change.after
        if entry and entry.type == "directory":
            await files.make_folder(room, ops.MakeFolder(room=room.id, path=path))
        elif entry and entry.type == "symlink":
            target = os.fsdecode(b"".join(read(change.path, entry)))
            await files.make_link(room, ops.MakeLink(room=room.id, path=path, target=target))
        elif entry and entry.type == "file":
            await _write(room, path, entry.mode, read(change.path, entry))


def _archive(written: list[Written], contents: ContentFile) -> Iterator[bytes]:
    for item in written:
        it = item.metadata
        size = item.entry.size if stat.S_ISREG(it.mode) and not it.target else 0
        numbers = it.mode, size, it.seconds, it.uid, it.gid, it.nanoseconds
        yield b"%d %d %d %d %d %d\0%s\0%s\0" % (*numbers, item.name, it.target)
        if size:
            yield from contents.chunks(item.entry)


async def write_again(
    room: LinuxRoom, folder: str, written: list[Written], contents: ContentFile
) -> None:
    """Writes entries as they were read, with their owners, modes, times and hard links."""
    pieces = _archive(written, contents)
    await archives.extract(room, folder, pieces, archives.Folders.EXACT, timeout=_WRITE_TIMEOUT)

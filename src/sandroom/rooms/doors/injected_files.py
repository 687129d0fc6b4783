"""Writes the files that a door puts into a room, and that its snapshots leave out."""

import stat
import time
import zlib
from collections.abc import Collection, Mapping
from contextlib import suppress

from sandroom.api.errors import FileError
from sandroom.api.operations.transfers import BatchEntry
from sandroom.rooms.features import commands
from sandroom.rooms.features.file_batches import encode_entry
from sandroom.rooms.linux_room import LinuxRoom


def _note(room: LinuxRoom, data: bytes) -> None:
    room.injected_files.add(f"{len(data)}:{zlib.crc32(data)}")


async def inject_together(room: LinuxRoom, folder: str, files: Mapping[str, bytes]) -> None:
    """Replaces files in one call, before any code has run. It is quicker, but is not atomic."""
    archive = b""
    for name, data in files.items():
        _note(room, data)
        head = f"{stat.S_IFREG | 0o644} {len(data)} {int(time.time())} -1 -1\0{name}\0\0"
        archive += head.encode() + data
    user = commands.administrator(room)
    await commands.call_helper(room, user, "fill", f"{folder}/", "-1 -1 -1", stdin=archive)


async def inject(
    room: LinuxRoom, files: Mapping[str, bytes], *, optional: Collection[str] = ()
) -> None:
    """Writes the files, by their paths. Those in `optional` are left out if they cannot be."""
    for data in files.values():
        _note(room, data)
    user = commands.administrator(room)
    if len(files) > 1:
        with suppress(FileError):  # it stops at a failure, so each is then tried below
            entries = (encode_entry(BatchEntry(path=path), path, files[path]) for path in files)
            stdin = b"".join(entries)
            await commands.call_helper(room, user, "write-batch", "/", len(files), stdin=stdin)
            return
    for path, data in files.items():
        try:
            await commands.call_helper(room, user, "write", path, 0, stdin=data)
        except FileError as error:
            if room.record.disk_name:
                # A room that has filled its disk must still wake, so that files can be removed.
                room.audit.record_end("network.failed", reason=error.message)
            elif path not in optional:
                raise

"""File calls. They run inside the room as its user, and what comes back is checked."""

import errno
import posixpath
import stat
from typing import Any, Literal

from sandroom.engine import commands
from sandroom.engine.linux_room import LinuxRoom
from sandroom.model import operations as ops
from sandroom.model.errors import FileError, file_error
from sandroom.model.results import FileInfo
from sandroom.model.settings import printable
from sandroom.model.specs import check_text

_MAX_LISTING = 32 << 20
_TYPES: dict[int, Literal["file", "directory", "symlink"]] = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "directory",
    stat.S_IFLNK: "symlink",
}


def is_plain_name(name: str) -> bool:
    return not {"", ".", ".."} & set(name.split("/"))


def parse_listing(data: bytes, folder: str) -> list[FileInfo]:
    """An empty name stands for `folder` itself."""
    *fields, rest = data.decode(errors="surrogateescape").split("\0")
    entries = []
    try:
        if rest:
            raise ValueError
        for numbers, name, target in zip(fields[::3], fields[1::3], fields[2::3], strict=True):
            mode, size, modified, uid, gid = numbers.split()
            if not is_plain_name(name) and (name or len(fields) > 3):
                raise ValueError
            entries.append(
                FileInfo(
                    name=name or posixpath.basename(posixpath.normpath(folder)),
                    path=posixpath.normpath(posixpath.join(folder, name)),
                    type=_TYPES.get(stat.S_IFMT(int(mode)), "other"),
                    size=max(int(size), 0),
                    mode=stat.S_IMODE(int(mode)),
                    modified=float(modified),
                    uid=int(uid),
                    gid=int(gid),
                    target=target or None,
                )
            )
    except (ValueError, OverflowError):
        raise file_error(errno.EPROTO, folder, "The room sent a malformed listing") from None
    return sorted(entries, key=lambda entry: entry.name.split("/"))


async def _call(
    room: LinuxRoom, op: ops.OnPath[Any], name: str, *words: object, **more: Any
) -> bytes:
    user = await commands.find_user(room, op.user)
    return await commands.call_helper(room, user, name, room.path(op.path), *words, **more)


async def read_file(room: LinuxRoom, op: ops.ReadFile) -> bytes:
    return await _call(room, op, "read", op.offset, op.length, limit=op.length)


async def write_file(room: LinuxRoom, op: ops.WriteFile) -> None:
    await _call(
        room, op, "write", int(op.append), "" if op.mode is None else op.mode, stdin=op.data
    )


async def list_files(room: LinuxRoom, op: ops.ListFiles) -> list[FileInfo]:
    listing = await _call(room, op, "list", int(op.recursive), limit=_MAX_LISTING)
    return parse_listing(listing, room.path(op.path))


async def stat_file(room: LinuxRoom, op: ops.Stat) -> FileInfo:
    entries = parse_listing(await _call(room, op, "stat", limit=8192), room.path(op.path))
    if len(entries) != 1:
        raise file_error(errno.EPROTO, op.path, "The room sent a malformed listing")
    return entries[0]


async def make_folder(room: LinuxRoom, op: ops.MakeFolder) -> None:
    await _call(room, op, "mkdir")


async def make_link(room: LinuxRoom, op: ops.MakeLink) -> None:
    check_text("The link's target", op.target)
    await _call(room, op, "link", op.target)


async def remove(room: LinuxRoom, op: ops.Remove) -> None:
    await _call(room, op, "remove", int(op.recursive))


async def move(room: LinuxRoom, op: ops.Move) -> None:
    source, destination = room.path(op.path), room.path(op.destination)
    try:
        await _call(room, op, "move", destination)
    except FileError as error:
        if error.errno != errno.EXDEV:
            raise
        # Across mounts, or out of a read-only layer, a move is a copy.
        argv = ["/bin/mv", "-T", "--", source, destination]
        moved = await commands.execute(room, ops.Exec(room=op.room, command=argv, user=op.user))
        if not moved.ok:
            raise file_error(errno.EXDEV, source, printable(moved.stderr.strip()[:300])) from None

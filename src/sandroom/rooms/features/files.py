"""File calls. They run inside the room as its user, and what comes back is checked."""

import errno
import posixpath
import re
import stat
from collections.abc import Iterator
from typing import Any

from sandroom.api.capture import Capture
from sandroom.api.errors import InvalidRequestError, UnsupportedError, file_error
from sandroom.api.operations import rooms as ops
from sandroom.api.results import FileInfo, FileType
from sandroom.api.settings import printable
from sandroom.api.slices import list_in_slices, sorted_in_slices
from sandroom.api.specs import check_text, tree_order
from sandroom.api.threads import run_to_completion
from sandroom.rooms.features import commands
from sandroom.rooms.features.file_streams import FileReader, FileWriter, WriteFlag
from sandroom.rooms.linux_room import LinuxRoom

MAX_LISTING = 32 << 20
_MAX_PATHS = 4 * MAX_LISTING  # each entry's path repeats the folder's, which can be long
_RECORD = re.compile(rb"[^\0]{0,128}+\0[^\0]{0,4096}+\0[^\0]{0,4096}+\0")
_NOT_NAMES = frozenset(("", ".", ".."))
_MOVE_TIMEOUT = 600
_TYPES: dict[int, FileType] = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "directory",
    stat.S_IFLNK: "symlink",
}


def type_of(mode: int) -> FileType:
    return _TYPES.get(stat.S_IFMT(mode), "other")


def is_plain_name(name: str) -> bool:
    return _NOT_NAMES.isdisjoint(name.split("/"))


def _read_listing(data: bytes, folder: str) -> Iterator[FileInfo]:
    """Parses roomd's listing, which is hostile. An empty name stands for `folder` itself."""
    top = posixpath.normpath(folder)
    prefix, position = posixpath.join(top, ""), 0
    try:
        while position < len(data):
            if not (record := _RECORD.match(data, position)):
                raise ValueError
            position = record.end()
            numbers, name, target, _ = record[0].decode(errors="surrogateescape").split("\0")
            mode, size, modified, uid, gid = numbers.split()
            if not is_plain_name(name) and (name or len(record[0]) < len(data)):
                raise ValueError
            yield FileInfo(
                name=name or posixpath.basename(top),
                path=prefix + name if name else top,
                type=type_of(int(mode)),
                size=max(int(size), 0),
                mode=stat.S_IMODE(int(mode)),
                modified=float(modified),
                uid=int(uid),
                gid=int(gid),
                target=target or None,
            )
    except (ValueError, OverflowError):
        raise file_error(errno.EPROTO, folder, "The room sent a malformed listing") from None


def _by_name(entry: FileInfo) -> str:
    return tree_order(entry.name)


def parse_listing(data: bytes, folder: str) -> list[FileInfo]:
    """Gives the entries of a short listing, sorted. `list_files` is for one that can be long."""
    return sorted(_read_listing(data, folder), key=_by_name)


async def _call(
    room: LinuxRoom, op: ops.OnPath[Any], name: str, *args: object, **more: Any
) -> bytes:
    user = await commands.find_user(room, op.user)
    return await commands.call_helper(room, user, name, room.path(op.path), *args, **more)


async def read_file(room: LinuxRoom, op: ops.ReadFile) -> bytes:
    async def start() -> FileReader:
        user = await commands.find_user(room, op.user)
        return FileReader(room, user, room.path(op.path), op.offset, op.total)

    return await room.transfers.read(op, start)


async def write_file(room: LinuxRoom, op: ops.WriteFile) -> None:
    async def start() -> FileWriter:
        user = await commands.find_user(room, op.user)
        flags = WriteFlag.APPEND if op.append else WriteFlag(0)
        if op.keep_mode:
            flags |= WriteFlag.KEEP_MODE
        attributes = (op.attribute_prefix, op.attributes) if op.attribute_prefix else ()
        return FileWriter(room, user, room.path(op.path), flags, op.mode, attributes)

    if op.attributes and not op.attribute_prefix:
        raise InvalidRequestError("`attributes` needs an `attribute_prefix`.", 'Pass "user.".')
    if op.attributes and not (wall := room.identity.record.wall).keeps_attributes:
        raise UnsupportedError(
            f"The {wall.name} wall would lose a file's extended attributes when it is stored.",
            "Use the container wall, or put them in a file.",
        )
    async with room.changing_files():
        await room.transfers.write(op, start)


async def list_files(room: LinuxRoom, op: ops.ListFiles) -> list[FileInfo]:
    listing = await _call(room, op, "list", int(op.recursive), limit=MAX_LISTING)
    folder = room.path(op.path)
    if listing.count(0) // 3 * len(posixpath.normpath(folder)) > _MAX_PATHS:
        raise file_error(errno.E2BIG, folder, "Too many entries", "Take a smaller folder.")
    return await sorted_in_slices(await list_in_slices(_read_listing(listing, folder)), _by_name)


async def stat_file(room: LinuxRoom, op: ops.Stat) -> FileInfo:
    entries = parse_listing(await _call(room, op, "stat", limit=8192), room.path(op.path))
    if len(entries) != 1:
        raise file_error(errno.EPROTO, op.path, "The room sent a malformed listing")
    return entries[0]


async def make_folder(room: LinuxRoom, op: ops.MakeFolder) -> None:
    await _call(room, op, "mkdir")


async def make_link(room: LinuxRoom, op: ops.MakeLink) -> None:
    check_text("The link's target", op.target)
    async with room.changing_files():
        await _call(room, op, "link", op.target, int(op.replace))


async def remove(room: LinuxRoom, op: ops.Remove) -> None:
    await _call(room, op, "remove", int(op.recursive))


async def _move(room: LinuxRoom, op: ops.Move) -> None:
    source, user = room.path(op.path), await commands.find_user(room, op.user)
    payload = commands.helper_payload(user, "move", source, room.path(op.destination))
    async with room.changing_files():
        moved = await commands.run_to_end(room, payload, "/", b"", Capture(4096), _MOVE_TIMEOUT)
    if moved.exit_code == errno.EXDEV:  # it had to be copied, and the copy failed
        raise file_error(errno.EXDEV, source, printable(moved.stderr.strip()[:300]))
    commands.check_helper(moved.exit_code, source)


async def move(room: LinuxRoom, op: ops.Move) -> None:
    """Moves a path. Across mounts that is a copy, which a cancel must not stop halfway."""
    await run_to_completion(_move(room, op))

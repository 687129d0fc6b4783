"""Describes files with what a listing leaves out. guest/roomd/details.c is the other half."""

import errno
import stat
from contextlib import suppress

from msgspec.structs import asdict

from sandroom.api.errors import file_error
from sandroom.api.operations import rooms as ops
from sandroom.api.results import FileDetails, LinkEnd
from sandroom.rooms.features import commands
from sandroom.rooms.features.files import MAX_LISTING, parse_listing, type_of
from sandroom.rooms.linux_room import LinuxRoom

_FIELDS = 8  # for each file, of which the first three are a listing's


def _attributes(field: str) -> dict[str, str]:
    found = {}
    for pair in field.split():
        name, value = map(bytes.fromhex, pair.split("="))
        with suppress(UnicodeDecodeError):
            found[name.decode()] = value.decode()
    return found


def _details(fields: list[bytes], paths: list[str]) -> FileDetails:
    numbers, owner, group, end, attributes = (
        field.decode(errors="surrogateescape") for field in fields[3:]
    )
    index, end_mode = map(int, numbers.split())
    if index < 0 or fields[1]:
        raise ValueError
    (info,) = parse_listing(b"\0".join([*fields[:3], b""]), paths[index])
    return FileDetails(
        **asdict(info),
        owner=owner,
        group=group,
        link_end=LinkEnd(end, type_of(end_mode), stat.S_IMODE(end_mode)) if end else None,
        attributes=_attributes(attributes),
    )


def parse_details(data: bytes, paths: list[str]) -> list[FileDetails]:
    """Parses roomd's reply, which is hostile. It can describe only the paths that were asked."""
    *fields, rest = data.split(b"\0", _FIELDS * len(paths))
    try:
        if rest:
            raise ValueError
        return [_details(fields[n : n + _FIELDS], paths) for n in range(0, len(fields), _FIELDS)]
    except (ValueError, IndexError, OverflowError):
        raise file_error(errno.EPROTO, paths[0], "The room sent a malformed listing") from None


async def describe_files(room: LinuxRoom, op: ops.DescribeFiles) -> list[FileDetails]:
    user, paths = await commands.find_user(room, op.user), [*map(room.path, op.paths)]
    asked = "".join(f"{path}\0" for path in paths).encode(errors="surrogateescape")
    reply = await commands.call_helper(
        room, user, "describe", paths[0], op.attribute_prefix, stdin=asked, limit=MAX_LISTING
    )
    return parse_details(reply, paths)

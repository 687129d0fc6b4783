"""Describes files as E2B's daemon does, and carries their metadata in extended attributes."""

import re
import stat
from collections.abc import Iterable

from starlette.requests import Request

from sandroom.api.errors import InvalidRequestError
from sandroom.api.operations import rooms as ops
from sandroom.api.results import FileDetails
from sandroom.api.slices import in_slices
from sandroom.server.e2b.connect import Message
from sandroom.server.e2b.messages import timestamp
from sandroom.server.e2b.sandbox import Sandbox

METADATA_PREFIX = "user.e2b."
_HEADER_PREFIX = "x-metadata-"
_MAX_NAME, _MAX_METADATA = 255, 4096  # with the prefix, as in E2B
_TYPES = {
    "file": "FILE_TYPE_FILE",
    "directory": "FILE_TYPE_DIRECTORY",
    "symlink": "FILE_TYPE_SYMLINK",
    "other": "FILE_TYPE_UNSPECIFIED",
}
_SPECIAL_BITS = {"u": stat.S_ISUID, "g": stat.S_ISGID, "t": stat.S_ISVTX}


def metadata_of(request: Request) -> dict[str, str]:
    """Gives the metadata that an upload's headers ask for."""
    metadata = {
        name.removeprefix(_HEADER_PREFIX): value
        for name, value in request.headers.items()
        if name.startswith(_HEADER_PREFIX) and name != _HEADER_PREFIX
    }
    names = [len(METADATA_PREFIX + name) for name in metadata]
    values = "".join(metadata.values())
    if max(names, default=0) > _MAX_NAME or sum(names) + len(values) > _MAX_METADATA:
        raise InvalidRequestError(
            f"A file's metadata takes at most {_MAX_METADATA} bytes, and a key 246."
        )
    if not re.fullmatch(r"[ -~]*", values):
        raise InvalidRequestError("A file's metadata must be printable ASCII.")
    return metadata


def as_unicode(name: str) -> str:
    """Protocol buffers take only Unicode, and one odd name must not fail a whole listing."""
    return name.encode(errors="replace").decode()


def _permissions(info: FileDetails) -> str:
    """Formats a mode as Go does, with letters for the special bits in front."""
    letters = {"directory": "d", "symlink": "L"}.get(info.type, "")
    letters += "".join(letter for letter, bit in _SPECIAL_BITS.items() if info.mode & bit)
    return (letters or "-") + stat.filemode(info.mode & 0o777)[1:]


def _entry(info: FileDetails) -> Message:
    """A symlink has the type and the mode of what it leads to."""
    end = info.link_end or info
    entry: Message = {
        "name": as_unicode(info.name),
        "path": as_unicode(info.path),
        "type": _TYPES[end.type],
        "size": str(min(info.size, 2**63 - 1)),
        "mode": end.mode & 0o777,
        "permissions": _permissions(info),
        "owner": as_unicode(info.owner),
        "group": as_unicode(info.group),
        "modifiedTime": timestamp(info.modified),
        "metadata": info.attributes,
    }
    if info.target:
        target = info.link_end.path if info.link_end else info.target
        entry |= {"symlinkTarget": as_unicode(target), "isSymlink": True}
    return entry


async def entries_of(
    sandbox: Sandbox, paths: Iterable[str], user: str | None
) -> dict[str, Message]:
    """Describes the paths, in their order. Those that have gone are left out."""
    found: dict[str, Message] = {}
    async for some in in_slices(paths):
        op = ops.DescribeFiles(
            room=sandbox.id,
            paths=list(dict.fromkeys(some)),
            user=user,
            attribute_prefix=METADATA_PREFIX,
        )
        found |= {info.path: _entry(info) for info in await sandbox.call(op)}
    return found

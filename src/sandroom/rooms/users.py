"""Who a command runs as."""

from collections.abc import Mapping
from typing import NamedTuple

from sandroom.api.errors import InvalidRequestError
from sandroom.protocol import frames

_LARGEST_ID = 65534


class User(NamedTuple):
    ids: tuple[int, int]
    env: Mapping[str, str]
    flags: int = frames.GROUPS  # for each spawn request


DEFAULT_USER = User((1000, 1000), {"HOME": "/home/user", "USER": "user", "LOGNAME": "user"})
ROOT = User((0, 0), {"HOME": "/root", "USER": "root", "LOGNAME": "root"})


def range_hint() -> str:
    """Gives the hint for an account whose rooms have no root. Only then is its module loaded."""
    from sandroom.linux.host.restrictions import range_remedy

    return range_remedy()


def _id(text: str) -> int | None:
    return int(text) if text.isdecimal() and len(text) <= 5 and int(text) <= _LARGEST_ID else None


def _row(table: bytes, name: str, width: int) -> list[str] | None:
    for line in table.decode(errors="replace").replace("\0", "").split("\n"):
        if len(fields := line.split(":")) == width and name in (fields[0], fields[2]):
            return fields
    return None


def look_up(wanted: str, passwd: bytes, groups: bytes) -> User:
    """Resolves NAME or UID, as Docker does. With a :GROUP, the user has no other groups."""
    name, _, group = wanted.partition(":")
    if row := _row(passwd, name, 7):
        uid, gid = _id(row[2]), _id(row[3])
        env = {"HOME": row[5], "USER": row[0], "LOGNAME": row[0]}
    elif name in ("root", "0"):
        uid, gid, env = 0, 0, dict(ROOT.env)
    else:
        uid, gid, env = _id(name), 0, {"HOME": "/", "USER": name, "LOGNAME": name}
    if group and (row := _row(groups, group, 4)):
        gid = _id(row[2])
    elif group:
        gid = 0 if group == "root" else _id(group)
    if uid is None or gid is None:
        raise InvalidRequestError(
            f"The room has no user {wanted!r:.100}.", 'Use "root", an id below 65535, or adduser.'
        )
    return User((uid, gid), env, 0 if group else frames.GROUPS)

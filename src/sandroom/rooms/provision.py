"""Works out who the commands of a room with an image run as, and where."""

import posixpath
import stat
from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from sandroom.api.errors import FileError, UnsupportedError
from sandroom.api.images import FILES, absolute
from sandroom.images.interpreter import VENV
from sandroom.rooms.features import commands
from sandroom.rooms.linux_room import LinuxRoom
from sandroom.rooms.users import DEFAULT_USER, User

_REMEMBERED = 256
_MAX_FOLDERS = 64


class _Defaults(NamedTuple):
    user: User
    shell: str
    own_python: bool
    lacks_workdir: bool


_defaults: dict[object, _Defaults] = {}

SCRATCH = posixpath.dirname(FILES)  # it counts against limits.disk, and is left out of every layer


async def make_scratch_folder(room: LinuxRoom) -> None:
    open_to_all = f"{stat.S_IFDIR | 0o1777} 0 0 -1 -1\0{SCRATCH}\0\0".encode()
    user = commands.administrator(room)
    await commands.call_helper(room, user, "fill", "/", "-1 -1 -1", stdin=open_to_all)


async def image_user(room: LinuxRoom, name: str) -> User:
    """Looks up one of the image's users. With no range of ids, it gets the default user's ids."""
    user = await commands.read_user(room, name)
    return user if room.enforced.root_user else User(DEFAULT_USER.ids, user.env)


async def make_owned_folder(room: LinuxRoom, path: str, owner: User) -> None:
    forced = "{} {} -1".format(*owner.ids)
    await commands.call_helper(room, commands.administrator(room), "fill", f"{path}/", forced)


async def exists(room: LinuxRoom, path: str) -> bool:
    try:
        await commands.call_helper(room, commands.administrator(room), "stat", path, limit=8192)
    except FileError:
        return False
    return True


async def _hides_hosts_python(room: LinuxRoom, search_path: str) -> bool:
    for folder in search_path.split(":")[:_MAX_FOLDERS]:
        if folder == f"{VENV}/bin":
            break
        if folder.startswith("/") and await exists(room, f"{folder}/python3"):
            return True
    return False


async def _find_defaults(room: LinuxRoom) -> _Defaults:
    config = room.exec_defaults.contents.config
    is_own = room.exec_defaults.contents.base is not None
    wanted = config.user or ("root" if is_own else "")
    has_bash = not is_own or await exists(room, room.exec_defaults.shell)
    return _Defaults(
        user=await image_user(room, wanted) if wanted else DEFAULT_USER,
        shell=room.exec_defaults.shell if has_bash else "/bin/sh",
        own_python=is_own or await _hides_hosts_python(room, config.env.get("PATH", "")),
        lacks_workdir=bool(config.workdir) and not await exists(room, absolute(config.workdir)),
    )


async def apply_image_defaults(
    room: LinuxRoom, stated_env: Mapping[str, str], is_new: bool
) -> None:
    """Gives the room the image's user, shell, working folder and variables.

    `is_new` says that no code has run in the room, so what is found there can be cached for every
    room with the same trees.
    """
    image, config = room.exec_defaults.contents.config, room.config
    key = (config.trees, image.user, image.workdir, image.env.get("PATH"))
    has_volumes = bool(config.options and config.options.changes_mounts)
    if has_volumes or not (found := _defaults.get(key)):
        found = await _find_defaults(room)
        if len(_defaults) >= _REMEMBERED:
            _defaults.clear()
        if is_new and not (config.mounts or has_volumes):  # a mount could have changed the answer
            _defaults[key] = found
    room.env = {**room.env, **found.user.env, **image.env, **stated_env}
    room.exec_defaults = replace(
        room.exec_defaults,
        user=found.user._replace(env={}),
        shell=found.shell,
        workdir=absolute(image.workdir or room.exec_defaults.workdir),
        own_python=found.own_python,
    )
    if found.lacks_workdir:
        await make_owned_folder(room, room.exec_defaults.workdir, found.user)
    if config.preload and found.user.ids != DEFAULT_USER.ids:
        raise UnsupportedError("preload= needs the default user.", "Leave USER out of the image.")
    if found.own_python and (config.preload or config.layers):
        raise UnsupportedError(
            "packages= and preload= use the host's Python, and this image has one of its own.",
            "Add packages to the image with .pip().",
        )

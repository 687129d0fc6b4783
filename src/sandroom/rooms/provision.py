"""Builds what a Linux room starts on, and works out who and where its commands are."""

from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from sandroom.api.errors import FileError, LimitUnenforceableError, UnsupportedError
from sandroom.api.images import Contents, absolute
from sandroom.api.limits import Quota
from sandroom.api.settings import Settings
from sandroom.api.specs import RoomSpec
from sandroom.images.apt_layer import apt_layer
from sandroom.images.interpreter import VENV
from sandroom.rooms.features import commands
from sandroom.rooms.linux_room import LinuxRoom
from sandroom.rooms.users import DEFAULT_USER, User
from sandroom.walls.driver import LaunchConfig, LinuxDriver

OpenRoom = Callable[[RoomSpec, Mapping[str, object]], Awaitable[LinuxRoom]]
_REMEMBERED = 256
_MOST_FOLDERS = 64


class _Defaults(NamedTuple):
    user: User
    shell: str
    own_python: bool
    lacks_workdir: bool


_defaults: dict[object, _Defaults] = {}


async def _system_layer(
    settings: Settings, wall: LinuxDriver, spec: RoomSpec, contents: Contents, stated: bool | None
) -> Path | None:
    for_apt = spec.network and spec.network.registries and wall.guarantees.root_user
    if contents.base is not None or not (
        for_apt or contents.changes_usr if stated is None else stated
    ):
        return None
    layer = await apt_layer(settings, wall.system_owner)
    if contents.changes_usr and not layer:
        raise UnsupportedError(
            "This image or snapshot changes the host's /usr, which cannot be overlaid here.",
            "That needs dpkg, and no mounts below /usr. Use an image with a system of its own.",
        )
    return layer


async def launch_config(
    settings: Settings,
    wall: LinuxDriver,
    spec: RoomSpec,
    quota: Quota,
    contents: Contents,
    open_room: OpenRoom,
    writable_usr: bool | None = None,
) -> LaunchConfig:
    """All but the contents' own trees."""
    if quota.gas:
        raise LimitUnenforceableError("Only an isolate can count gas.", "Use limits.timeout.")
    if contents.base is not None and (spec.packages or spec.preload):
        raise UnsupportedError(
            "packages= and preload= use the host's Python, and this image has a system of its own.",
            "Add packages to the image with .pip().",
        )
    layers: tuple[Path, ...] = ()
    if spec.packages:
        from sandroom.rooms.packages import package_layer

        layers = (await package_layer(settings, wall, spec.packages, open_room),)
    return LaunchConfig(
        memory=quota.memory,
        cpus=quota.cpus,
        processes=quota.processes,
        disk=quota.disk,
        own_system=contents.base is not None,
        layers=layers,
        system_layer=await _system_layer(settings, wall, spec, contents, writable_usr),
        preload=spec.preload,
        mounts=spec.mounts,
    )


def shortcomings(wall: LinuxDriver, contents: Contents) -> list[str]:
    found = []
    if contents.python not in ("", wall.python.name):
        found.append(
            f"Packages in this image or snapshot are for {contents.python}, and the host has "
            f"{wall.python.name}. Set SANDROOM_PYTHON to use them."
        )
    if not wall.guarantees.root_user and (contents.base is not None or contents.config.user):
        found.append(
            "This account has no range of ids, so one user owns the image's files and runs all "
            "commands. `sandroom doctor` says how to get one."
        )
    return found


async def image_user(room: LinuxRoom, name: str) -> User:
    """With no range of ids, the only user stands in for each."""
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
    for folder in search_path.split(":")[:_MOST_FOLDERS]:
        if folder == f"{VENV}/bin":
            break
        if folder.startswith("/") and await exists(room, f"{folder}/python3"):
            return True
    return False


async def _find_defaults(room: LinuxRoom) -> _Defaults:
    config, is_own = (
        room.exec_defaults.contents.config,
        room.exec_defaults.contents.base is not None,
    )
    wanted = config.user or "root" * is_own
    has_bash = not is_own or await exists(room, room.exec_defaults.shell)
    return _Defaults(
        user=await image_user(room, wanted) if wanted else DEFAULT_USER,
        shell=room.exec_defaults.shell if has_bash else "/bin/sh",
        own_python=is_own or await _hides_hosts_python(room, config.env.get("PATH", "")),
        lacks_workdir=bool(config.workdir) and not await exists(room, absolute(config.workdir)),
    )


async def settle_in(room: LinuxRoom, stated_env: Mapping[str, str], is_new: bool) -> None:
    """In a new room no code has run, so the answer holds for all rooms of these trees."""
    image, config = room.exec_defaults.contents.config, room.config
    key = (config.trees, image.user, image.workdir, image.env.get("PATH"))
    if not (found := _defaults.get(key)):
        found = await _find_defaults(room)
        if len(_defaults) >= _REMEMBERED:
            _defaults.clear()
        if is_new and not config.mounts:  # which could have changed the answer
            _defaults[key] = found
    room.env = {**room.env, **found.user.env, **image.env, **stated_env}
    room.exec_defaults = replace(
        room.exec_defaults,
        user=User(found.user.ids, {}),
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

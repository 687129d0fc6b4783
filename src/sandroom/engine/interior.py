"""Builds what a Linux room starts on, and works out who and where its commands are."""

import os
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

from msgspec.structs import replace

from sandroom.engine import commands
from sandroom.engine.linux_room import LinuxRoom
from sandroom.engine.users import DEFAULT_USER, User
from sandroom.images.apt_layer import apt_layer
from sandroom.model.errors import FileError, LimitUnenforceableError, UnsupportedError
from sandroom.model.images import Contents
from sandroom.model.limits import Quota
from sandroom.model.settings import Settings
from sandroom.model.specs import RoomSpec
from sandroom.walls.base import Blueprint, Wall

OpenRoom = Callable[[RoomSpec, Mapping[str, object]], Awaitable[LinuxRoom]]
_REMEMBERED = 256
_defaults: dict[tuple[tuple[Path, ...], str], tuple[User, str]] = {}


async def _system_layer(
    settings: Settings, wall: Wall, spec: RoomSpec, contents: Contents
) -> Path | None:
    for_apt = spec.network and spec.network.registries and wall.guarantees.root_user
    if contents.base is not None or not (for_apt or contents.changes_usr):
        return None
    layer = await apt_layer(settings, wall.system_owner)
    if contents.changes_usr and not layer:
        raise UnsupportedError(
            "This image or snapshot changes the host's /usr, which cannot be overlaid here.",
            "That needs dpkg, and no mounts below /usr. Use an image with a system of its own.",
        )
    return layer


async def draw_blueprint(
    settings: Settings,
    wall: Wall,
    spec: RoomSpec,
    quota: Quota,
    contents: Contents,
    open_room: OpenRoom,
) -> Blueprint:
    """All but the contents' own trees."""
    if quota.gas:
        raise LimitUnenforceableError("A container cannot count gas.", "Use limits.timeout.")
    if contents.base is not None and (spec.packages or spec.preload):
        raise UnsupportedError(
            "packages= and preload= use the host's Python, and this image has a system of its own.",
            "Add packages to the image with .pip().",
        )
    layers: tuple[Path, ...] = ()
    if spec.packages:
        from sandroom.engine.packages import package_layer

        layers = (await package_layer(settings, wall, spec.packages, open_room),)
    return Blueprint(
        memory=quota.memory,
        cpus=quota.cpus,
        processes=quota.processes,
        disk=quota.disk,
        required=quota.explicit & frozenset(wall.guarantees.lacking),
        own_system=contents.base is not None,
        layers=layers,
        system_layer=await _system_layer(settings, wall, spec, contents),
        preload=spec.preload,
        mounts=spec.mounts,
    )


def shortcomings(wall: Wall, contents: Contents) -> list[str]:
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


async def _find_defaults(room: LinuxRoom) -> tuple[User, str]:
    contents, user, shell = room.interior.contents, DEFAULT_USER, room.interior.shell
    is_own = contents.base is not None
    if wanted := contents.config.user or "root" * is_own:
        user = await commands.read_user(room, wanted)
        user = user if room.enforced.root_user else User(DEFAULT_USER.ids, user.env)
    if is_own:
        try:
            await commands.call_helper(room, commands.administrator(room), "read", shell, 0, 0)
        except FileError:
            shell = "/bin/sh"
    return user, shell


async def settle_in(room: LinuxRoom, stated_env: Mapping[str, str]) -> None:
    """Before any of the room's code runs, so the answer holds for all rooms of these trees."""
    config = room.interior.contents.config
    key = (room.blueprint.trees, config.user)
    if key not in _defaults:
        found = await _find_defaults(room)
        if len(_defaults) >= _REMEMBERED:
            _defaults.clear()
        _defaults[key] = found
    user, shell = _defaults[key]
    room.env = {**room.env, **user.env, **config.env, **stated_env}
    room.interior = replace(
        room.interior,
        user=User(user.ids, {}),
        shell=shell,
        workdir=os.path.join("/", config.workdir or room.interior.workdir),
    )
    if room.blueprint.preload and user.ids != DEFAULT_USER.ids:
        raise UnsupportedError("preload= needs the default user.", "Leave USER out of the image.")

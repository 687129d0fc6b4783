"""Has roomd put guest/sudo on a room's PATH, and start its commands if the room may have root.

This is done for each new instance, so nothing of it has to be in a snapshot, or in the pool's key.
"""

import asyncio
import posixpath
from collections.abc import Sequence
from contextlib import suppress
from enum import IntEnum

from sandroom.api.errors import ForbiddenError, SpawnError, UnsupportedError
from sandroom.api.results import FileInfo
from sandroom.api.settings import printable
from sandroom.api.tenants import TenantPolicy
from sandroom.images.interpreter import VENV
from sandroom.protocol import frames
from sandroom.protocol.stream import discard
from sandroom.rooms.features import commands, image_files
from sandroom.rooms.features.files import parse_listing
from sandroom.rooms.linux_room import LinuxRoom
from sandroom.rooms.users import range_hint

_IN_IMAGE = ("/usr/local/bin", "/usr/bin", "/bin", "/usr/local/sbin")  # REFUSING takes the first
_ON_HOST = (f"{VENV}/bin", "/usr/bin")  # which have their links, unless a layer has replaced them
_SUDOERS = "/etc/sudoers"
_MAX_FILES, _MAX_TEXT, _MAX_USERS = 64, 1 << 16, 256  # which bound a hostile image's cost
_CHOICES = "Set `sudo = true` to give every user root, or `sudo = false` to give none."


class Mode(IntEnum):
    """The argument of a SUDO frame, as in guest/roomd/wire.h."""

    REFUSING = 0  # one link, so that sudo can say which option it needs
    EVERYWHERE = 1
    IF_INSTALLED = 2  # it works, but only in place of the image's own sudo
    FOR_SOME = 3  # as EVERYWHERE, but it refuses the users who are not listed


async def set_up(room: LinuxRoom, mode: Mode, uids: Sequence[int] = ()) -> None:
    targets = [mount.target for mount in room.spec.mounts]
    targets += [volume.target for volume in room.config.volumes if volume.target]
    mounted = tuple(f"{target}/" for target in targets)
    usual = _IN_IMAGE if room.config.own_system else _ON_HOST
    folders = [folder for folder in usual if not f"{folder}/sudo/".startswith(mounted)]
    connection = room.instance.connection
    stream = connection.new_stream(discard)
    listed = "".join(f" {uid} " for uid in uids)
    connection.send(stream.number, frames.SUDO, "\0".join([listed, *folders, ""]).encode(), mode)
    if mode is Mode.REFUSING:  # it cannot fail, and roomd does it before any later call
        return
    try:
        await stream.until()
    except OSError as error:
        raise SpawnError(f"sudo could not be set up in the room: {error.strerror}.") from None


class _SudoersReader:
    """Reads the room's sudoers, with the files that it includes."""

    def __init__(self, room: LinuxRoom) -> None:
        self._room = room
        self._files = self._size = 0

    async def _call(self, name: str, path: str) -> list[FileInfo]:
        with suppress(FileNotFoundError, NotADirectoryError):
            user, limit = commands.administrator(self._room), image_files.MAX_SIZE
            listing = await commands.call_helper(self._room, user, name, path, 0, limit=limit)
            return parse_listing(listing, path)
        return []

    async def text(self, path: str) -> str:
        return (await image_files.read(self._room, path)).decode(errors="replace")

    async def lines(self, path: str, *, is_folder: bool = False) -> list[str]:
        from sandroom.rooms import sudoers

        self._files += 1
        if self._files > _MAX_FILES:
            raise UnsupportedError("The image's sudoers includes too many files.", _CHOICES)
        lines: list[str] = []
        if is_folder:
            for name in sorted(entry.name for entry in await self._call("list", path)):
                lines += await self.lines(f"{path}/{name}") if sudoers.is_included(name) else []
            return lines
        # As in sudo, a file counts only if it is root's alone. Or a user could grant itself root.
        owner = commands.administrator(self._room).ids[0]
        for info in await self._call("stat", path):
            if info.target:
                return await self.lines(posixpath.join(posixpath.dirname(path), info.target))
            is_shared = info.mode & 0o002 or (info.mode & 0o020 and info.gid)
            if info.type != "file" or info.uid != owner or is_shared:
                continue
            self._size += info.size
            for line in sudoers.lines_of((await self.text(path))[:_MAX_TEXT]):
                if isinstance(line, str):
                    lines.append(line)
                elif "\0" not in line.path:
                    included = posixpath.join(posixpath.dirname(path), line.path)
                    lines += await self.lines(included, is_folder=line.is_folder)
        if self._size > _MAX_TEXT:
            raise UnsupportedError("The image's sudoers is too large to be read.", _CHOICES)
        return lines


async def _sudoers_uids(room: LinuxRoom, policy: TenantPolicy | None) -> list[int]:
    """Lists whom the room's sudoers lets become root. Raises if the room cannot give just that."""
    reader = _SudoersReader(room)
    if not (room.config.trees and await reader.text(_SUDOERS)):
        return []
    from sandroom.rooms import sudoers

    lines = await reader.lines(_SUDOERS)
    tables = [await reader.text(f"/etc/{name}") for name in ("passwd", "group", "shadow")]
    users = sudoers.accounts(*tables)
    if len(users) > _MAX_USERS:
        raise UnsupportedError(f"The image has a sudoers, and over {_MAX_USERS} users.", _CHOICES)
    uids, partial = await asyncio.to_thread(sudoers.rights, lines, users)
    for name, line in partial.items():
        raise UnsupportedError(
            printable(
                f"The image's sudoers gives {name:.40} only some commands, or asks for a password, "
                f"and a room's sudo can do neither: {line:.200}"
            ),
            _CHOICES,
        )
    if uids and not room.enforced.root_user:
        raise UnsupportedError(
            "The image's sudoers lets a user become root, and this account's rooms have no root.",
            f"{range_hint()}\nOr set `sudo = false`.",
        )
    if uids and policy:
        policy.check_sudo()
    return uids


async def set_up_for_spec(room: LinuxRoom, policy: TenantPolicy | None) -> None:
    """Gives the room the sudo that its `sudo` option asks for."""
    if room.spec.sudo is True:
        return await set_up(room, Mode.EVERYWHERE)
    uids: list[int] = []
    if room.spec.sudo:
        try:
            uids = await _sudoers_uids(room, policy)
        except (UnsupportedError, ForbiddenError):
            if not room.record.disk_name:  # a room must wake, whatever its root has written
                raise
    if uids or room.config.own_system:  # the host's system has a sudo that refuses already
        await set_up(room, Mode.FOR_SOME if uids else Mode.REFUSING, uids)

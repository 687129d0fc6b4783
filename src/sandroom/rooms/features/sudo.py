"""Has roomd put guest/sudo on a room's PATH, and start its commands if the room may have root.

This is done for each new instance, so nothing of it has to be in a snapshot, or in the pool's key.
"""

from enum import IntEnum

from sandroom.api.errors import SpawnError
from sandroom.images.interpreter import VENV
from sandroom.protocol import frames
from sandroom.protocol.stream import discard
from sandroom.rooms.linux_room import LinuxRoom

_IN_IMAGE = ("/usr/local/bin", "/usr/bin", "/bin", "/usr/local/sbin")  # REFUSING takes the first
_ON_HOST = (f"{VENV}/bin", "/usr/bin")  # which have their links, unless a layer has replaced them


class Mode(IntEnum):
    """The argument of a SUDO frame, as in guest/roomd/wire.h."""

    REFUSING = 0  # one link, so that sudo can say which option it needs
    EVERYWHERE = 1
    IF_INSTALLED = 2  # it works, but only in place of the image's own sudo


async def set_up(room: LinuxRoom, mode: Mode) -> None:
    targets = [mount.target for mount in room.spec.mounts]
    targets += [volume.target for volume in room.config.volumes if volume.target]
    mounted = tuple(f"{target}/" for target in targets)
    usual = _IN_IMAGE if room.config.own_system else _ON_HOST
    folders = [folder for folder in usual if not f"{folder}/sudo/".startswith(mounted)]
    connection = room.instance.connection
    stream = connection.new_stream(discard)
    connection.send(stream.number, frames.SUDO, "\0".join([*folders, ""]).encode(), mode)
    if mode is Mode.REFUSING:  # it cannot fail, and roomd does it before any later call
        return
    try:
        await stream.until()
    except OSError as error:
        raise SpawnError(f"sudo could not be set up in the room: {error.strerror}.") from None

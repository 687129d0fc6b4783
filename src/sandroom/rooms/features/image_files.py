"""Reads the files that a room's start depends on, once for all rooms of the same image."""

from contextlib import suppress

from sandroom.api.errors import FileError
from sandroom.rooms.features import commands
from sandroom.rooms.linux_room import LinuxRoom

MAX_SIZE = 1 << 20
_REMEMBERED = 48
_known: dict[object, bytes] = {}


async def read(room: LinuxRoom, path: str) -> bytes:
    """Gives the first MAX_SIZE bytes of a file of the room, or nothing if it cannot be read."""
    config, is_cacheable = room.config, room.has_only_image_files
    key = config.trees, config.layers, config.system_layer, config.preload, path
    if is_cacheable and key in _known:
        return _known[key]
    data = b""
    with suppress(FileError):  # an image can have anything there
        with suppress(FileNotFoundError):  # no other failure is sure to be the same next time
            user = commands.administrator(room)
            data = await commands.call_helper(room, user, "read", path, 0, MAX_SIZE, limit=MAX_SIZE)
        if is_cacheable:
            if len(_known) >= _REMEMBERED:
                _known.clear()
            _known[key] = data
    return data

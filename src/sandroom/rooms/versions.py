"""What a room runs on, so that a finding about it can be dated."""

import asyncio
import hashlib
import platform
from importlib.metadata import version

from sandroom.api.images import HOST, Contents
from sandroom.api.results import Versions
from sandroom.linux.host import host_id
from sandroom.rooms.linux_room import LinuxRoom
from sandroom.rooms.room import LiveRoom
from sandroom.rooms.snapshots.images import image_id
from sandroom.rooms.walls import LinuxWalls


async def versions_of(room: LiveRoom, walls: LinuxWalls) -> Versions:
    parts = {
        "release": version("sandroom"),
        "host kernel": f"{platform.system()} {platform.release()} {platform.machine()}",
    }
    if isinstance(room, LinuxRoom):
        for name in dict.fromkeys(("container", room.enforced.wall)):
            wall, _ = await walls.get(name)
            parts |= await asyncio.to_thread(wall.versions, room.config)
        contents = room.exec_defaults.contents
        parts["image"] = HOST if contents == Contents() else image_id(contents)
    else:
        from sandroom.walls.isolate.guest import own_code

        parts["wasmtime"] = version("wasmtime")
        parts["guest"] = hashlib.sha256(own_code()).hexdigest()[:24]
    return Versions(parts={name: text for name, text in parts.items() if text}, host=host_id())

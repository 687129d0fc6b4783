"""What a room runs on, so that a finding about it can be dated."""

import asyncio
import hashlib
import platform
from importlib.metadata import version

from sandroom.engine.images import image_id
from sandroom.engine.linux_room import LinuxRoom
from sandroom.engine.room import LiveRoom
from sandroom.engine.walls import LinuxWalls
from sandroom.linux.host import host_id
from sandroom.model.images import HOST, Contents
from sandroom.model.results import Versions


async def versions_of(room: LiveRoom, walls: LinuxWalls) -> Versions:
    parts = {
        "release": version("sandroom"),
        "host kernel": f"{platform.system()} {platform.release()} {platform.machine()}",
    }
    if isinstance(room, LinuxRoom):
        for name in dict.fromkeys(("container", room.enforced.wall)):
            wall, _ = await walls.get(name)
            parts |= await asyncio.to_thread(wall.versions, room.blueprint)
        contents = room.interior.contents
        parts["image"] = HOST if contents == Contents() else image_id(contents)
    else:
        from sandroom.isolate.guest import own_code

        parts["wasmtime"] = version("wasmtime")
        parts["guest"] = hashlib.sha256(own_code()).hexdigest()[:24]
    return Versions(parts={name: text for name, text in parts.items() if text}, host=host_id())

"""Which walls work here, found by starting a room behind each."""

from sandroom.api.results import Enforced
from sandroom.api.specs import RoomSpec
from sandroom.rooms.engine import Engine

TENANT = "_probe"  # which no tenant can be named


async def probe(engine: Engine, wall: str) -> Enforced:
    """It takes no place from a tenant."""
    spec = RoomSpec(wall=wall)
    if wall == "isolate":
        room = await engine.create(TENANT, spec)
    else:
        room = await engine.open_for_work(TENANT, spec, {})
    await room.close()
    return room.enforced

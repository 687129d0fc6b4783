"""Which walls work here, found by starting a room behind each."""

from sandroom.engine.engine import Engine
from sandroom.model.results import Enforced
from sandroom.model.specs import RoomSpec

TENANT = "_probe"  # which no tenant can be named


async def probe(engine: Engine, wall: str) -> Enforced:
    """It takes no place from a tenant."""
    spec = RoomSpec(wall=wall)
    room = await (
        engine.create(TENANT, spec) if wall == "isolate" else engine.open_linux(TENANT, spec, {})
    )
    await room.close()
    return room.enforced

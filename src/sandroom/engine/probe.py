"""Which walls work here, found by starting a room behind each."""

from sandroom.engine.engine import Engine
from sandroom.model.errors import SandroomError
from sandroom.model.results import Enforced
from sandroom.model.specs import RoomSpec
from sandroom.model.tenants import WALLS

TENANT = "_probe"  # which no tenant can be named


async def probe_walls(engine: Engine) -> dict[str, Enforced | SandroomError]:
    found: dict[str, Enforced | SandroomError] = {}
    for wall in WALLS:
        try:
            room = await engine.create(TENANT, RoomSpec(wall=wall))
        except SandroomError as error:
            found[wall] = error
        else:
            found[wall] = room.enforced
            await room.close()
    return found

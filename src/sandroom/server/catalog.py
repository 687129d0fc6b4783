"""The catalog at GET /api: what a caller can learn without a token."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from msgspec import to_builtins

from sandroom.api import wire
from sandroom.api.errors import SandroomError
from sandroom.api.limits import Limits
from sandroom.api.results import Enforced
from sandroom.api.specs import RoomSpec
from sandroom.api.tenants import Tenant, TenantPolicy
from sandroom.rooms.factory import RoomFactory
from sandroom.server.logs import log
from sandroom.server.middleware import calls
from sandroom.server.rpc import endpoint, session
from sandroom.walls.catalog import WALLS

_LINKS = {
    "openapi": "/openapi.json",
    "health": "/health",
    "dashboard": "/",
    "rooms": "/api/rooms",
    "run": "/api/run",
    "databases": "/api/databases",
    "agents": "/api/agents",
    "snapshots": "/api/snapshots",
    "images": "/api/images",
    "events": "/api/events",
    "usage": "/api/usage",
    "rpc": "/rpc",
    "mcp": "/mcp",
    "metrics": "/metrics",
    "whoami": "/whoami",
}


async def _probe(factory: RoomFactory, wall: str) -> Enforced:
    """Starts a room behind the wall, as a tenant whose name no real one can have."""
    tenant, spec = Tenant("_probe"), RoomSpec(wall=wall)
    create = factory.create_internal if WALLS[wall].runs_programs else factory.create
    room = (await create(tenant, spec)).room
    await room.close()
    return room.enforced


async def add_walls(factory: RoomFactory, catalog: dict[str, Any], walls: Sequence[str]) -> None:
    """Starts a room behind each wall, and lists those that work in the catalog.

    The reason why a wall does not work goes only to the operator's log.
    """
    for wall in walls:
        try:
            for warning in (await _probe(factory, wall)).warnings:
                log("wall.weakened", "warning", wall=wall, message=warning)
            catalog["walls"].append(wall)
        except SandroomError as error:
            log("wall.unavailable", wall=wall, message=error.message, hint=error.hint)
        catalog["walls_being_tried"].remove(wall)


async def retry_walls(factory: RoomFactory, catalog: dict[str, Any]) -> None:
    """Tries the missing walls again, as after a full disk, on which none can start."""
    known = (*catalog["walls"], *catalog["walls_being_tried"])
    catalog["walls_being_tried"] += (missing := [wall for wall in WALLS if wall not in known])
    await add_walls(factory, catalog, missing)


def build(max_rooms: int) -> dict[str, Any]:
    defaults = to_builtins(Limits().resolve())
    return {
        "service": "sandroom",
        "version": version("sandroom"),
        "walls": [],
        "walls_being_tried": list(WALLS),
        "limits": {
            "room_defaults": {name: defaults[name] for name in Limits.__struct_fields__},
            "max_rooms": max_rooms,
            "json_bytes": wire.MAX_JSON,
            "json_depth": wire.MAX_DEPTH,
            "json_items": wire.MAX_ITEMS,
            "rpc_message_bytes": wire.MAX_MESSAGE,
            "rpc_sessions": endpoint.MAX_SESSIONS,
            "rpc_calls": session.MAX_CALLS,
            "tenant_calls": calls.MAX_CALLS,
            "default_rate": TenantPolicy().rate,
        },
        "authentication": "Authorization: Bearer TOKEN",
        "links": _LINKS,
    }

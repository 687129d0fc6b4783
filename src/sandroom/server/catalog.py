"""What a caller can learn without a token."""

from importlib.metadata import version
from typing import Any

from msgspec import to_builtins

from sandroom.engine.engine import Engine
from sandroom.engine.probe import probe_walls
from sandroom.model import wire
from sandroom.model.errors import SandroomError
from sandroom.model.limits import Limits
from sandroom.model.tenants import Terms
from sandroom.server import desk, rpc, rpc_session
from sandroom.server.logs import log

_LINKS = {
    "openapi": "/openapi.json",
    "health": "/health",
    "dashboard": "/",
    **{name: f"/api/{name}" for name in ("rooms", "run", "databases", "snapshots", "images")},
    **{name: f"/api/{name}" for name in ("events", "usage")},
    **{name: f"/{name}" for name in ("rpc", "mcp", "metrics")},
}


async def build(engine: Engine) -> dict[str, Any]:
    """It starts a room behind each wall. Why one does not work is only for the operator's log."""
    walls = await probe_walls(engine)
    for name, found in walls.items():
        if isinstance(found, SandroomError):
            log("wall.unavailable", wall=name, message=found.message, hint=found.hint)
        else:
            for warning in found.warnings:
                log("wall.weakened", "warning", wall=name, message=warning)
    defaults = to_builtins(Limits().resolve())
    return {
        "service": "sandroom",
        "version": version("sandroom"),
        "walls": [name for name, found in walls.items() if not isinstance(found, SandroomError)],
        "limits": {
            "room_defaults": {name: defaults[name] for name in Limits.__struct_fields__},
            "max_rooms": engine.admission.max_rooms,
            "json_bytes": wire.MAX_JSON,
            "json_depth": wire.MAX_DEPTH,
            "json_items": wire.MAX_ITEMS,
            "rpc_message_bytes": wire.MAX_MESSAGE,
            "rpc_sessions": rpc.MAX_SESSIONS,
            "rpc_calls": rpc_session.MAX_CALLS,
            "tenant_calls": desk.MAX_CALLS,
            "default_rate": Terms().rate,
        },
        "authentication": "Authorization: Bearer TOKEN",
        "links": _LINKS,
    }

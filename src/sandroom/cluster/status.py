"""What a node tells the gateways. During an upgrade they differ by a release: only add fields."""

import hashlib
import re

from msgspec import Struct

STATUS_PATH = "/cluster/status"
SIGNED_PATH = "/cluster/signed"  # where a node says which of its sandboxes signed a file's URL
PREVIEW_HEADER = b"sandroom-preview"  # on a visitor's request, which must never reach the API
_ROOM_ID = re.compile(r"rm-([0-9a-f]{12})[0-9a-f]{16}")


class Status(Struct, frozen=True, kw_only=True):
    run: str
    name: str
    draining: bool
    wall: str  # its default
    walls: list[str]
    max_rooms: int
    taken: int
    rooms: list[tuple[str, str, str, int]] = []  # tenant, wall, state and how many
    waiting: list[str] = []
    is_full: bool = False  # its disk: it gets no new rooms, but still deletes
    cached: frozenset[str] = frozenset()
    free_memory: float = 1  # the part of its memory that new rooms may take: 0 or less if they wait
    reclaimed: dict[str, int] = {}  # as in RoomCounts


def run_of(room: str) -> str | None:
    """A room's id names its node's run, so a call is routed with no look-up until it moves."""
    return found[1] if (found := _ROOM_ID.fullmatch(room)) else None


def pin_name(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def workbench_pin(tenant: str, label: str) -> str:
    return pin_name(f"mcp {tenant} {label}")

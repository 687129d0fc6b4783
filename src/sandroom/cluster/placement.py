"""Chooses the node for a new room. It does no I/O."""

import hashlib
import random
from collections.abc import Sequence

from sandroom.api.errors import SandroomError
from sandroom.api.tenants import TenantPolicy
from sandroom.cluster.peer import Peer
from sandroom.rooms.resolve import choose_wall
from sandroom.walls.catalog import capabilities

# A node that has the image counts as this much emptier: it is preferred, but does not get all.
_CACHED_BONUS = 0.25
_SCARCE_MEMORY = 0.25


def _has_wall(peer: Peer, asked: str | None, policy: TenantPolicy | None) -> bool:
    try:
        return choose_wall(asked, capabilities(peer.status.wall), policy).name in peer.status.walls
    except SandroomError:
        return False


def ranked(
    peers: Sequence[Peer], wall: str | None, image: str | None, policy: TenantPolicy | None = None
) -> list[Peer]:
    """Sorts nodes, best first. If none has the wall, all are given, so that one can say why."""

    def score(peer: Peer) -> tuple[bool, float, float]:
        places = 1 - (peer.status.taken + peer.placed) / peer.status.max_rooms
        # Memory counts once it is scarce. Before that, it lags too far behind a burst of starts.
        memory = peer.status.free_memory
        free = places * min(memory / _SCARCE_MEMORY, 1) if places > 0 else places
        bonus = _CACHED_BONUS if free > 0 and image in peer.status.cached else 0
        return places > 0 and memory > 0, free + bonus, random.random()

    able = [peer for peer in peers if _has_wall(peer, wall, policy)]
    return sorted(able or peers, key=score, reverse=True)


def rendezvous_order(peers: Sequence[Peer], name: str) -> list[Peer]:
    """In an order that every gateway agrees on, and that a node's coming or going hardly moves."""
    return sorted(peers, key=lambda peer: hashlib.sha256(f"{name} {peer.run}".encode()).digest())

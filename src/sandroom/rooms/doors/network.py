"""A room's network rules and secrets, whatever its wall."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from sandroom.api.specs import Network, Secret
from sandroom.network.dialer import Dialer
from sandroom.network.egress import Egress
from sandroom.network.resolver import answer_lookup
from sandroom.network.trust import host_trust
from sandroom.rooms.identity import RoomIdentity
from sandroom.rooms.room import LiveRoom


def _count_traffic(room: RoomIdentity, sent: int, received: int) -> None:
    room.touch()
    room.meter.count(sent, received)


def egress_of(room: RoomIdentity) -> Egress:
    """Gives the room's rules, secrets and budgets, which all of its instances share."""
    if not room.egress:
        room.egress = Egress(room.audit, Dialer(host_trust()), partial(_count_traffic, room))
        room.egress.operator_allow = room.record.operator_allow
        if member := room.record.member:
            room.egress.find_peer = member.find_peer
    return room.egress


def look_up(room: RoomIdentity, name: bytes, answer: Callable[[bytes], None]) -> None:
    """Answers a DNS lookup. A room with no network has no rules, so its lookups are denials."""
    answer_lookup(egress_of(room), name, answer)


def put_secret(room: RoomIdentity, name: str, secret: Secret | None) -> str:
    """Puts a secret in force, or revokes it with None. Returns its placeholder."""
    egress = egress_of(room)
    placeholder = egress.vault.set(name, secret)
    if secret and secret.value:
        room.audit.hide(secret.value)
    egress.close_disallowed()
    return placeholder


class NetworkDoor(ABC):
    """Connects a room's egress rules to one instance. Each kind of room has a subclass."""

    def __init__(self, room: LiveRoom) -> None:
        self._room = room
        self._trust = host_trust()
        self._egress = egress_of(room.identity)
        self._changing = asyncio.Lock()

    @abstractmethod
    async def set_network(self, network: Network) -> None: ...

    async def change(self, network: Network, *, extend: bool) -> None:
        async with self._changing:  # so that each of two extensions sees the other
            current = self._room.spec.network
            await self.set_network(current.extended(network) if extend and current else network)

    def _record_rules(self, network: Network) -> None:
        """Updates the room's spec. Call it once the rules are in force, so that it is true."""
        self._room.identity.spec = replace(self._room.spec, network=network)

    def set_secret(self, name: str, secret: Secret | None) -> None:
        placeholder = put_secret(self._room.identity, name, secret)
        if secret:
            self._room.env[name] = placeholder

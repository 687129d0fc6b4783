"""A room's network rules and secrets, whatever its wall."""

from abc import ABC, abstractmethod
from functools import partial

from msgspec.structs import replace

from sandroom.api.specs import Network, Secret
from sandroom.network.dialer import Dialer
from sandroom.network.egress import Egress
from sandroom.network.trust import host_trust
from sandroom.rooms.room import LiveRoom


def _count_traffic(room: LiveRoom, sent: int, received: int) -> None:
    room.touch()
    room.meter.count(sent, received)


class NetworkDoor(ABC):
    """Holds a room's egress rules and secrets. A subclass connects them to one kind of room."""

    def __init__(self, room: LiveRoom) -> None:
        self._room = room
        self._trust = host_trust()
        # A bound method would make a reference cycle, which keeps a closed room in memory.
        self._egress = Egress(room.audit, Dialer(self._trust), partial(_count_traffic, room))

    @abstractmethod
    async def set_network(self, network: Network) -> None: ...

    def _record_rules(self, network: Network) -> None:
        """Updates the room's spec. Call it once the rules are in force, so that it is true."""
        self._room.spec = replace(self._room.spec, network=network)

    def has_secret(self, name: str) -> bool:
        """Whether the room has a secret of that name, or once had one."""
        return name in self._egress.vault.placeholders

    def set_secret(self, name: str, secret: Secret | None) -> None:
        placeholder = self._egress.vault.set(name, secret)
        if secret:
            self._room.audit.hide(secret.value)
            self._room.env[name] = placeholder
        self._egress.close_disallowed()

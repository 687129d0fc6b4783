"""A room's network rules and secrets, whatever its wall."""

from abc import ABC, abstractmethod

from msgspec.structs import replace

from sandroom.api.specs import Network, Secret
from sandroom.network.dialer import Dialer
from sandroom.network.egress import Egress
from sandroom.network.trust import host_trust
from sandroom.rooms.room import LiveRoom


class NetworkDoor(ABC):
    def __init__(self, room: LiveRoom) -> None:
        self._room = room
        self._trust = host_trust()
        self._egress = Egress(room.audit, Dialer(self._trust), self._on_traffic)

    def _on_traffic(self, sent: int, received: int) -> None:
        self._room.touch()
        self._room.meter.count(sent, received)

    @abstractmethod
    async def set_network(self, network: Network) -> None: ...

    def _record_rules(self, network: Network) -> None:
        """Called once the rules are in force, so that a failure never leaves a false record."""
        self._room.spec = replace(self._room.spec, network=network)

    def has_known(self, name: str) -> bool:
        return name in self._egress.vault.placeholders

    def set_secret(self, name: str, secret: Secret | None) -> None:
        placeholder = self._egress.vault.set(name, secret)
        if secret:
            self._room.audit.hide(secret.value)
            self._room.env[name] = placeholder
        self._egress.close_disallowed()

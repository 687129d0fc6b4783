"""A room that runs Linux programs, through roomd."""

import signal
from typing import TYPE_CHECKING

from sandroom.engine.room import Deed, LiveRoom
from sandroom.model.errors import SandroomError
from sandroom.walls.base import Blueprint, Chamber

if TYPE_CHECKING:
    from sandroom.engine.network import NetworkDoor


class LinuxRoom(LiveRoom):
    def __init__(self, deed: Deed, chamber: Chamber, blueprint: Blueprint) -> None:
        self.chamber = chamber
        self.blueprint = blueprint
        super().__init__(deed)
        chamber.connection.on_lost = self._begin_closing

    @property
    def network(self) -> "NetworkDoor":
        from sandroom.engine.proxy_door import ProxyDoor

        return self.part(ProxyDoor)

    def touch(self) -> None:
        self.chamber.expect_activity()
        super().touch()

    def _pause(self) -> None:
        self.chamber.connection.signal_room(signal.SIGSTOP)

    def _resume(self) -> None:
        self.chamber.connection.signal_room(signal.SIGCONT)

    def _cut_off(self, why: SandroomError) -> None:
        self.chamber.connection.close(why)

    async def _demolish(self) -> None:
        await self.chamber.destroy()

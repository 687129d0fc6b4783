"""A Linux room on a kernel of its own, whose memory can be written to disk."""

import asyncio

from sandroom.api.diagnostics import logging_failure
from sandroom.rooms.linux_room import LinuxRoom
from sandroom.walls.jail.instance import GuestInstance


class GuestRoom(LinuxRoom):
    """A room on gVisor or in a VM. With `idles_on_disk`, it is suspended to disk when idle."""

    instance: GuestInstance
    idles_on_disk = False
    _writing_out: asyncio.Task[None] | None = None

    async def suspend_to_disk(self) -> None:
        """Gives the room's memory back but keeps its instance, so that calls under way go on.

        The room must have no mounts: it could not wake if a file that it has open were gone.
        """
        self.identity.sleep()
        await self.instance.suspend_to_disk(self.count_memory)
        self.audit.record_end("room.shelved")

    async def until_it_can_wake(self) -> None:
        if size := self.instance.memory_to_wake():
            await self.host_memory.wait_for(self.identity, size)

    def on_idle(self) -> None:
        self.identity.sleep()
        if self.idles_on_disk and not (self.config.mounts or self.config.volumes):
            self._writing_out = asyncio.create_task(self._write_out())

    async def _write_out(self) -> None:
        """Suspends the room to disk. After a failure it sleeps in memory."""
        with logging_failure(f"Writing room {self.id} to disk"):
            await self.instance.suspend_to_disk(self.count_memory)

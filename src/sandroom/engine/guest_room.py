"""A Linux room on a kernel of its own, whose memory can be saved."""

import asyncio
import signal
import time
from collections.abc import Awaitable, Callable

from sandroom.engine import continuity
from sandroom.engine.checkpoints import Resumption
from sandroom.engine.linux_room import LinuxRoom
from sandroom.engine.pool import Pool
from sandroom.engine.room import Deed
from sandroom.model.errors import UnsupportedError
from sandroom.model.failures import logging_failure
from sandroom.model.images import Contents
from sandroom.model.settings import Settings
from sandroom.walls.base import Blueprint, Wall
from sandroom.walls.guest.chamber import GuestChamber
from sandroom.walls.guest.wall import GuestWall


class GuestRoom(LinuxRoom):
    chamber: GuestChamber
    wall: GuestWall
    idles_on_disk = False
    _shelving: asyncio.Task[None] | None = None

    async def sleep_on_disk(self) -> None:
        if self.blueprint.mounts:  # it could not wake if a file that it has open were gone
            raise UnsupportedError("A room with mounts cannot sleep on disk.", "Use sleep().")
        self.sleep()
        await self.chamber.shelve()
        self.audit.record_end("room.shelved")

    def _fall_asleep(self) -> None:
        async def shelve() -> None:
            # After a failure it sleeps in memory.
            with logging_failure(f"Writing room {self.id} to disk"):
                await self.chamber.shelve()

        self.sleep()
        if self.idles_on_disk and not self.blueprint.mounts:
            self._shelving = asyncio.create_task(shelve())


async def open_guest(
    settings: Settings,
    deed: Deed,
    walls: tuple[Wall, Pool],
    contents: Contents,
    source: Blueprint | Resumption,
    furnish: Callable[[LinuxRoom], Awaitable[object]],
) -> GuestRoom:
    """A restored room's processes go on only once its doors are open."""
    (wall, pool), asked_ns = walls, time.time_ns()
    assert isinstance(wall, GuestWall)
    if isinstance(source, Blueprint):
        chamber = await pool.take(source)
        chamber.resume()
    else:
        chamber = await wall.restore(source.blueprint, source.saved)
    assert isinstance(chamber, GuestChamber)
    room = GuestRoom(deed, chamber, chamber.blueprint, contents)
    room.wall, room.started_ns, room.idles_on_disk = wall, asked_ns, settings.sleep_to_disk
    room.hold()
    if isinstance(source, Resumption):
        try:
            with chamber.connection.holding_back():
                continuity.adopt(room, chamber, source.carried)
                await chamber.connection.thaw()
        except BaseException:
            await room.close()
            raise
    await furnish(room)
    room.release()
    if isinstance(source, Resumption):
        chamber.connection.signal_room(signal.SIGCONT)
    return room

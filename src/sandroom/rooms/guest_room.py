"""A Linux room on a kernel of its own, whose memory can be saved."""

import asyncio
import signal
import time
from collections.abc import Awaitable, Callable

from sandroom.api.errors import UnsupportedError
from sandroom.api.failures import logging_failure
from sandroom.api.images import Contents
from sandroom.api.settings import Settings
from sandroom.rooms.linux_room import LinuxRoom
from sandroom.rooms.pool import Pool
from sandroom.rooms.room import Deed
from sandroom.rooms.snapshots import continuity
from sandroom.rooms.snapshots.checkpoints import Resumption
from sandroom.walls.driver import LaunchConfig, LinuxDriver
from sandroom.walls.jail.driver import JailDriver
from sandroom.walls.jail.instance import GuestInstance


class GuestRoom(LinuxRoom):
    instance: GuestInstance
    wall: JailDriver
    idles_on_disk = False
    _shelving: asyncio.Task[None] | None = None

    async def sleep_on_disk(self) -> None:
        if self.config.mounts:  # it could not wake if a file that it has open were gone
            raise UnsupportedError("A room with mounts cannot sleep on disk.", "Use sleep().")
        self.sleep()
        await self.instance.shelve()
        self.audit.record_end("room.shelved")

    def _fall_asleep(self) -> None:
        async def shelve() -> None:
            # After a failure it sleeps in memory.
            with logging_failure(f"Writing room {self.id} to disk"):
                await self.instance.shelve()

        self.sleep()
        if self.idles_on_disk and not self.config.mounts:
            self._shelving = asyncio.create_task(shelve())


async def open_guest(
    settings: Settings,
    deed: Deed,
    walls: tuple[LinuxDriver, Pool],
    contents: Contents,
    source: LaunchConfig | Resumption,
    provision: Callable[[LinuxRoom], Awaitable[object]],
) -> GuestRoom:
    """A restored room's processes go on only once its doors are open."""
    (wall, pool), asked_ns = walls, time.time_ns()
    assert isinstance(wall, JailDriver)
    if isinstance(source, LaunchConfig):
        instance = await pool.take(source)
        instance.resume()
    else:
        instance = await wall.restore(source.config, source.saved)
    assert isinstance(instance, GuestInstance)
    room = GuestRoom(deed, instance, instance.config, contents)
    room.wall, room.started_ns, room.idles_on_disk = wall, asked_ns, settings.sleep_to_disk
    room.hold()
    if isinstance(source, Resumption):
        try:
            with instance.connection.holding_back():
                continuity.adopt(room, instance, source.carried)
                await instance.connection.thaw()
        except BaseException:
            await room.close()
            raise
    await provision(room)
    room.release()
    if isinstance(source, Resumption):
        instance.connection.signal_room(signal.SIGCONT)
    return room

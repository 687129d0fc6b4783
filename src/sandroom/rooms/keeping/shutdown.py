"""Saves the rooms of a server that is stopping, and takes them over in the next one."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping

from sandroom.api.diagnostics import logger, logging_failure
from sandroom.api.errors import RoomLostError, SandroomError, unavailable
from sandroom.api.tenants import Tenant, TenantPolicy
from sandroom.rooms.keeping.keeper import Keeper
from sandroom.rooms.keeping.stored_files import Saving
from sandroom.rooms.managed_room import ManagedRoom

_AT_ONCE = 2 + 2 * (os.cpu_count() or 1)  # part of each save is spent waiting for the disk


def outlives_server(room: ManagedRoom) -> bool:
    """A room with no tenant's policy is the server's own, such as one that tries a wall.

    A service is of no use without its stack's networks and volumes, which end with this process.
    """
    is_service = room.service or room.record.member or room.record.options  # even as it starts
    return bool(room.policy) and room.spec.storage != "memory" and not is_service


def size_of(room: ManagedRoom) -> int:
    return room.meter.usage.disk_bytes if room.opened else 0


def in_turns(rooms: Iterable[ManagedRoom]) -> list[list[ManagedRoom]]:
    """Databases come after the rooms that use them. Small rooms go first, in case time runs out."""
    ordered = sorted(rooms, key=size_of)
    used = {database for room in ordered for database in room.spec.databases.values()}
    return [[room for room in ordered if (room.id in used) is later] for later in (False, True)]


async def each_in_parallel(
    work: Callable[[ManagedRoom], Awaitable[None]], rooms: Iterable[ManagedRoom]
) -> None:
    async def work_through(queue: Iterable[ManagedRoom]) -> None:
        for room in queue:
            await work(room)

    for queue in map(iter, in_turns(rooms)):
        await asyncio.gather(*(work_through(queue) for _ in range(_AT_ONCE)))


async def save_rooms(keeper: Keeper, rooms: Iterable[ManagedRoom], seconds: float) -> list[str]:
    """Puts rooms to disk, and returns the ids of those that were lost instead.

    Files matter more than memory, so the rooms that start in the second half of the time skip that.
    """
    loop, lost = asyncio.get_running_loop(), []
    deadline = loop.time() + seconds

    async def save(room: ManagedRoom) -> None:
        keeper.leaving[room.id] = unavailable("The server is shutting down.", "moved")
        how = Saving(with_memory=loop.time() < deadline - seconds / 2)
        try:
            await keeper.release(room, how, deadline)
        except Exception as error:
            if room.why_closed or room.is_kept:
                return
            cause = error.message if isinstance(error, SandroomError) else f"{error!r}."
            if isinstance(error, TimeoutError):
                cause = "The time for saving rooms ran out."
            is_bug = not isinstance(error, SandroomError | OSError)
            logger.warning("Room %s was lost: %s", room.id, cause, exc_info=is_bug)
            lost.append(room.id)
            why = f"The room was lost: its server stopped, and could not save it. {cause}"
            await room.lose(RoomLostError(why))

    await each_in_parallel(save, filter(outlives_server, rooms))
    return lost


async def take_rooms(keeper: Keeper, policies: Mapping[str, TenantPolicy]) -> None:
    """Takes over what earlier servers left, so that ports, lists and lifetimes work at once.

    No room wakes. One that fails here is tried again on its first use.
    """

    async def take_each(queue: Iterable[tuple[str, str]]) -> None:
        for tenant, room_id in queue:
            with logging_failure(f"Taking over room {room_id}"):
                await keeper.take(Tenant(tenant, policies.get(tenant, TenantPolicy())), room_id)

    queue = iter(list(keeper.left_by_servers()))
    await asyncio.gather(*(take_each(queue) for _ in range(_AT_ONCE)))

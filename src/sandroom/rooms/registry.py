"""The open rooms of this process with the workloads in them, and the rooms that just closed."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from typing import NamedTuple, Protocol, TypeVar

from sandroom.api.diagnostics import logging_failure
from sandroom.api.errors import (
    NotFoundError,
    RoomClosedError,
    RoomLostError,
    SandroomError,
    unavailable,
)
from sandroom.api.results import RoomInfo, State, Usage
from sandroom.api.slices import in_slices
from sandroom.api.tenants import Tenant
from sandroom.rooms.managed_room import ManagedRoom
from sandroom.rooms.run_store import RunStore

Workload = TypeVar("Workload")
_ELSEWHERE = (
    "The room is stored on a node that is not running. It comes back if that node starts again "
    "with the same SANDROOM_HOME."
)
_DESCRIBED_AT_ONCE = 16
_REMEMBERED_CLOSED = 1024


class _ClosedRoom(NamedTuple):
    info: RoomInfo
    usage: Usage
    why_closed: SandroomError


class KeptRooms(Protocol):
    """The kept rooms of this home. `keeping.keeper` has the details."""

    async def take(self, owner: Tenant, room_id: str) -> None: ...
    async def release(self, room: ManagedRoom) -> None: ...
    async def close(self, tenant: str, room_id: str) -> bool: ...
    def exists(self, tenant: str, room_id: str) -> bool: ...
    def describe(self, tenant: str, room_id: str) -> RoomInfo | None: ...
    def describe_all(self, tenant: str, but: Container[str]) -> Iterator[RoomInfo | None]: ...
    def usage(self, tenant: str, room_id: str) -> Usage | None: ...


def _copy(error: SandroomError) -> SandroomError:
    """Copies an error without its traceback, which would keep the room alive."""
    return type(error)(error.message, error.hint)


class Registry:
    """Finds a tenant's rooms by id, and remembers why the recently closed ones closed."""

    def __init__(self, store: RunStore, kept: Callable[[], KeptRooms | None]) -> None:
        """`kept` gives None on a home that has no such room, so that nothing more is imported."""
        self._kept = kept
        self._store = store
        self._open: dict[str, ManagedRoom] = {}
        # By tenant, so that a busy one cannot push out what another may still ask about.
        self._closed: defaultdict[str, dict[str, _ClosedRoom]] = defaultdict(dict)

    def add(self, room: ManagedRoom) -> None:
        """Registers a room until its teardown has ended."""
        self._open[room.id] = room
        room.when_gone(lambda: self._remove(room))

    def _remove(self, room: ManagedRoom) -> None:
        assert room.why_closed
        del self._open[room.id]
        if room.is_released:
            return
        closed = self._closed[room.tenant]
        closed[room.id] = _ClosedRoom(room.info, room.meter.usage, _copy(room.why_closed))
        if len(closed) > _REMEMBERED_CLOSED:
            del closed[next(iter(closed))]

    def find(self, tenant: str, room_id: str) -> ManagedRoom | None:
        """The one place where ownership is checked. Another tenant's room does not exist."""
        room = self._open.get(room_id)
        return room if room and room.tenant == tenant else None

    def find_for_visitor(self, room_id: str) -> ManagedRoom | None:
        """Finds an open room of any tenant, for a request whose credential is checked by it."""
        room = self._open.get(room_id)
        return room if room and not room.why_closed else None

    async def use(self, owner: Tenant, room_id: str) -> ManagedRoom:
        """Gives an open room once no change is under way, or raises why there is none.

        A kept room that no process holds is taken over.
        """
        while True:
            if not self.find(owner.name, room_id) and (kept := self._kept()):
                await kept.take(owner, room_id)
            if room := self.find(owner.name, room_id):
                await room.settled()
            if not (room and room.is_released):
                break
        if not room or room.why_closed:
            raise await self.why_gone(owner.name, room_id)
        room.policy = owner.policy
        return room

    def rooms(self, tenant: str | None) -> list[ManagedRoom]:
        """Lists open rooms, oldest first. None stands for every tenant."""
        rooms = self._open.values()
        return [room for room in rooms if tenant in (None, room.tenant) and not room.why_closed]

    async def workload(
        self, owner: Tenant, room_id: str, kind: type[Workload], noun: str
    ) -> tuple[ManagedRoom, Workload]:
        """Gives the room of a database or an agent, and its state. `noun` names it in the error."""
        with suppress(NotFoundError):
            room = await self.use(owner, room_id)
            if isinstance(room.workload, kind):
                return room, room.workload
        raise NotFoundError(f"There is no {noun} {room_id!r:.80}.")

    def workloads(self, tenant: str, kind: type[Workload]) -> list[tuple[ManagedRoom, Workload]]:
        rooms = sorted(self.rooms(tenant), key=lambda room: room.created)
        return [(room, room.workload) for room in rooms if isinstance(room.workload, kind)]

    def _open_or_closed(self, tenant: str, room_id: str) -> ManagedRoom | _ClosedRoom | None:
        return self.find(tenant, room_id) or self._closed[tenant].get(room_id)

    async def why_gone(self, tenant: str, room_id: str) -> SandroomError:
        """Returns the error for a room that is not open. The store is asked about older rooms."""
        known = self._open_or_closed(tenant, room_id)
        if known and known.why_closed:
            return _copy(known.why_closed)
        ending = await self._store.query(
            tenant, lambda database: database.end_event(tenant, room_id)
        )
        if ending == "room.kept" and self._store.sql.is_shared:
            return unavailable(_ELSEWHERE, "moved")
        # A saved room that is gone, and never closed, was just waking when its process died.
        if ending in ("room.lost", "room.kept"):
            return RoomLostError("The room was lost: the process that held it ended.")
        if ending:
            return RoomClosedError("The room is closed.")
        return NotFoundError(f"There is no room {room_id!r:.80}.")

    async def describe(self, tenant: str, room_id: str) -> RoomInfo:
        if known := self._open_or_closed(tenant, room_id):
            return known.info
        if (kept := self._kept()) and (info := kept.describe(tenant, room_id)):
            return info
        raise await self.why_gone(tenant, room_id)

    async def describe_all(self, tenant: str) -> list[RoomInfo]:
        """Lists the tenant's rooms, with the kept ones that this process does not hold."""
        found: list[RoomInfo] = []
        async for rooms in in_slices(self.rooms(tenant), _DESCRIBED_AT_ONCE):
            found += (room.info for room in rooms if not room.why_closed)
        if kept := self._kept():
            others = kept.describe_all(tenant, {info.id for info in found})
            async for infos in in_slices(others, _DESCRIBED_AT_ONCE):
                found += filter(None, infos)
            found.sort(key=lambda info: info.created)
        return found

    def known_state(self, tenant: str, room_id: str) -> State:
        """Any thread may call it."""
        if room := self.find(tenant, room_id):
            return room.state
        kept = self._kept()
        return "sleeping" if kept and kept.exists(tenant, room_id) else "closed"

    async def usage(self, tenant: str, room_id: str) -> Usage:
        known = self._open_or_closed(tenant, room_id)
        if isinstance(known, ManagedRoom):
            if known.opened:
                await known.opened.room.update_usage()
            known.meter.sample()
            return known.meter.usage
        if known:
            return known.usage
        if (kept := self._kept()) and (usage := kept.usage(tenant, room_id)):
            return usage
        raise await self.why_gone(tenant, room_id)

    async def close(self, tenant: str, room_id: str) -> None:
        """Ends a room for good. One that has closed already is no error."""
        kept = None if self.find(tenant, room_id) else self._kept()
        if kept and await kept.close(tenant, room_id):
            return
        if room := self.find(tenant, room_id):
            return await room.close()
        if room_id in self._closed[tenant]:
            return
        if not isinstance(why := await self.why_gone(tenant, room_id), RoomClosedError):
            raise why

    async def release(self, room: ManagedRoom) -> None:
        """Lets go of a room if it is kept, and otherwise closes it."""
        await room.settled()  # it may be about to be kept, or to be let go of
        if room.is_kept and not room.why_closed and (kept := self._kept()):
            with logging_failure(f"Putting room {room.id} to disk"):
                await kept.release(room)
        else:
            await room.close()

    async def close_all(self) -> None:
        """Ends this process's part in every room."""
        await asyncio.gather(*map(self.release, self._open.values()))

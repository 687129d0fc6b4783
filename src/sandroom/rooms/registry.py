"""The open rooms of this process with the workloads in them, and the rooms that just closed."""

import asyncio
from collections import defaultdict
from typing import NamedTuple, TypeVar

from sandroom.api.errors import NotFoundError, RoomClosedError, RoomLostError, SandroomError
from sandroom.api.results import RoomInfo, Usage
from sandroom.rooms.open_room import OpenRoom
from sandroom.rooms.room import LiveRoom
from sandroom.rooms.run_store import RunStore

Workload = TypeVar("Workload")
_REMEMBERED_CLOSED = 1024


class _ClosedRoom(NamedTuple):
    info: RoomInfo
    usage: Usage
    why_closed: SandroomError


def _copy(error: SandroomError) -> SandroomError:
    """Copies an error without its traceback, which would keep the room alive."""
    return type(error)(error.message, error.hint)


class Registry:
    """Finds a tenant's rooms by id, and remembers why the recently closed ones closed."""

    def __init__(self, store: RunStore) -> None:
        self._store = store
        self._open: dict[str, OpenRoom] = {}
        # By tenant, so that a busy one cannot push out what another may still ask about.
        self._closed: defaultdict[str, dict[str, _ClosedRoom]] = defaultdict(dict)

    def add(self, opened: OpenRoom) -> None:
        """Registers a room until its teardown has ended."""
        room = opened.room
        self._open[room.id] = opened
        room.when_gone(lambda: self._remove(room))

    def _remove(self, room: LiveRoom) -> None:
        assert room.why_closed
        del self._open[room.id]
        closed = self._closed[room.tenant]
        closed[room.id] = _ClosedRoom(room.info, room.meter.usage, _copy(room.why_closed))
        if len(closed) > _REMEMBERED_CLOSED:
            del closed[next(iter(closed))]

    def find(self, tenant: str, room_id: str) -> OpenRoom | None:
        """The one place where ownership is checked. Another tenant's room does not exist."""
        opened = self._open.get(room_id)
        return opened if opened and opened.room.tenant == tenant else None

    async def get(self, tenant: str, room_id: str) -> OpenRoom:
        """Gives a room that is still open, or raises the reason why it is not."""
        opened = self.find(tenant, room_id)
        if opened and not opened.room.why_closed:
            return opened
        raise await self.why_gone(tenant, room_id)

    def rooms(self, tenant: str | None) -> list[LiveRoom]:
        """Lists open rooms, oldest first. None stands for every tenant."""
        rooms = (opened.room for opened in self._open.values())
        return [room for room in rooms if tenant in (None, room.tenant) and not room.why_closed]

    async def workload(
        self, tenant: str, room_id: str, kind: type[Workload], noun: str
    ) -> Workload:
        """Gives the database or agent in a room. `noun` names it in the error."""
        try:
            workload = (await self.get(tenant, room_id)).workload
        except NotFoundError:
            workload = None
        if not isinstance(workload, kind):
            raise NotFoundError(f"There is no {noun} {room_id!r:.80}.")
        return workload

    def workloads(self, tenant: str, kind: type[Workload]) -> list[Workload]:
        workloads = (self._open[room.id].workload for room in self.rooms(tenant))
        return [workload for workload in workloads if isinstance(workload, kind)]

    def _open_or_closed(self, tenant: str, room_id: str) -> LiveRoom | _ClosedRoom | None:
        opened = self.find(tenant, room_id)
        return opened.room if opened else self._closed[tenant].get(room_id)

    async def why_gone(self, tenant: str, room_id: str) -> SandroomError:
        """Returns the error for a room that is not open. The store is asked about older rooms."""
        known = self._open_or_closed(tenant, room_id)
        if known and known.why_closed:
            return _copy(known.why_closed)
        ending = await self._store.query(lambda database: database.end_event(tenant, room_id))
        if ending == "room.lost":
            return RoomLostError("The room was lost: the process that held it ended.")
        if ending:
            return RoomClosedError("The room is closed.")
        return NotFoundError(f"There is no room {room_id!r:.80}.")

    async def describe(self, tenant: str, room_id: str) -> RoomInfo:
        if known := self._open_or_closed(tenant, room_id):
            return known.info
        raise await self.why_gone(tenant, room_id)

    async def usage(self, tenant: str, room_id: str) -> Usage:
        known = self._open_or_closed(tenant, room_id)
        if isinstance(known, LiveRoom):
            known.meter.sample()
            return known.meter.usage
        if known:
            return known.usage
        raise await self.why_gone(tenant, room_id)

    async def close_all(self) -> None:
        await asyncio.gather(*(opened.room.close() for opened in self._open.values()))

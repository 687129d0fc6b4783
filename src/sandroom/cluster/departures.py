"""Hands the rooms of a draining node over to the others, through the bucket."""

import asyncio
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import partial

from sandroom.api.diagnostics import logging_failure
from sandroom.api.errors import ConflictError, StoreError, unavailable
from sandroom.api.operations.rooms import ConnectRoom
from sandroom.api.tenants import Tenant
from sandroom.api.threads import in_own_thread
from sandroom.cluster.membership import Membership
from sandroom.rooms.keeping import shutdown
from sandroom.rooms.keeping.stored_files import Saving
from sandroom.rooms.managed_room import ManagedRoom
from sandroom.rooms.open_room import OpenLinuxRoom
from sandroom.server.logs import log
from sandroom.server.mcp.workbench import LABEL
from sandroom.server.middleware.calls import Middleware
from sandroom.service.handlers import on_room
from sandroom.service.wiring import Wiring
from sandroom.storage.catalog import StoredRoom
from sandroom.storage.handovers import Handovers, Parcel
from sandroom.storage.room_folders import RoomFolder
from sandroom.store.nodes import NodeRegistry

Group = Sequence[ManagedRoom]
_AT_ONCE = 4
_POLL_INTERVAL = 0.2
_ARRIVAL_WAIT = 3  # seconds
_CHUNK = 1 << 20


def groups_of(rooms: Iterable[ManagedRoom]) -> list[Group]:
    """A room stays on one node with its databases, and with the rest of its MCP workbench."""
    groups: dict[tuple[str, str], list[ManagedRoom]] = {}  # by each thing that ties rooms together
    ties: dict[str, list[tuple[str, str]]] = {}
    for room in rooms:
        label = room.spec.labels.get(LABEL)
        names = [room.id, *room.spec.databases.values(), *([f"mcp {label}"] if label else [])]
        ties[room.id] = [(room.tenant, name) for name in names]
        joined = {it.id: it for tie in ties[room.id] for it in groups.get(tie, ())}
        group = [*joined.values(), room]
        groups |= {tie: group for member in group for tie in ties[member.id]}
    return list({id(group): group for group in groups.values()}.values())


def moves_whole(room: ManagedRoom) -> bool:
    """Whether a room could move now with no loss: of a call, a transaction or a process."""
    if not (shutdown.outlives_server(room) and room.is_quiet):
        return False
    if not (opened := room.opened):
        return True
    if opened.room.transfers.are_open or (opened.workload and opened.workload.is_busy):
        return False
    if not isinstance(opened, OpenLinuxRoom) or "processes" in room.record.wall.captures:
        return True
    starts_its_own = opened.workload and not opened.workload.saves_memory
    return bool(starts_its_own) or not opened.room.instance.may_have_processes()


class Departures:
    def __init__(
        self, wiring: Wiring, membership: Membership, middleware: Middleware, shelf: Handovers
    ) -> None:
        self.under_way: set[asyncio.Task[None]] = set()
        self._wiring = wiring
        self._keeper = wiring.keeper
        self._membership = membership
        self._middleware = middleware
        self._shelf = shelf
        self._nodes = NodeRegistry(wiring.store.sql)
        self._tried: set[str] = set()

    async def _has_other_nodes(self) -> bool:
        with suppress(StoreError):
            return len(await asyncio.to_thread(self._nodes.heartbeats)) > 1
        return False

    def _shut_out(self, group: Group) -> None:
        """Makes calls on these rooms wait at their gateway, until the rooms are somewhere."""
        for room in group:
            self._tried.add(room.id)
            self._keeper.leaving[room.id] = unavailable("The room is moving.", "moved")

    async def move_when_whole(self, seconds: float) -> None:
        """Until it is cancelled, moves each room as soon as that loses nothing, in `seconds`."""
        while True:
            if await self._has_other_nodes():
                in_use = {call.op.room_id for call in self._middleware.under_way.values()}
                for group in groups_of(self._wiring.registry.rooms(None)):
                    if len(self.under_way) >= _AT_ONCE:
                        break
                    if any(room.id in in_use or room.id in self._tried for room in group):
                        continue
                    if all(map(moves_whole, group)):
                        self._shut_out(group)
                        self.under_way.add(task := asyncio.create_task(self._move(group, seconds)))
                        task.add_done_callback(self.under_way.discard)
            await asyncio.sleep(_POLL_INTERVAL / (4 if self.under_way else 1))

    async def _move(self, group: Group, seconds: float) -> None:
        """After a failure the rooms go on here, until the draining ends."""
        deadline = asyncio.get_running_loop().time() + seconds
        with logging_failure(f"Handing over room {group[0].id}"):
            for turn in shutdown.in_turns(group):
                for room in turn:
                    if not room.why_closed:
                        await self._keeper.release(room, Saving(is_portable=True), deadline)
            return await self._send(group, deadline, all_or_none=True)
        for room in group:
            del self._keeper.leaving[room.id]
            if room.is_released:
                with logging_failure(f"Taking back room {room.id}"):
                    await self._take_back(room)

    async def _take_back(self, old: ManagedRoom) -> None:
        room = await self._wiring.registry.use(Tenant(old.tenant, old.policy), old.id)
        secrets = {name: secret for name, secret in old.spec.secrets.items() if secret.value}
        given = partial(ConnectRoom, room=old.id, if_revisions=dict(old.revisions))
        await on_room.connect(room, given(secrets=secrets, functions=old.spec.functions))

    async def move_the_rest(self, seconds: float) -> None:
        """Moves what is left, whatever runs in it. A room that fails stays for the caller."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + seconds

        async def move_each(queue: Iterable[Group]) -> None:
            for group in queue:
                how = Saving(with_memory=loop.time() < deadline - seconds / 2, is_portable=True)
                for turn in shutdown.in_turns(group):
                    for room in turn:
                        with logging_failure(f"Saving room {room.id}"):
                            await self._keeper.release(room, how, deadline)
                with logging_failure(f"Handing over room {group[0].id}"):
                    await self._send(group, deadline, all_or_none=False)

        if self.under_way:
            await asyncio.wait(self.under_way)
        rooms = [*filter(shutdown.outlives_server, self._wiring.registry.rooms(None))]
        self._shut_out(rooms)
        queue = iter(sorted(groups_of(rooms), key=lambda group: sum(map(shutdown.size_of, group))))
        await asyncio.gather(*(move_each(queue) for _ in range(_AT_ONCE)))
        await self._until_taken()

    async def _until_taken(self) -> None:
        """Waits a moment for its rooms to arrive, so that their workbenches are never unrouted."""
        deadline = time.monotonic() + _ARRIVAL_WAIT
        with suppress(StoreError):
            while self._tried and time.monotonic() < deadline and await self._has_other_nodes():
                if not self._tried & (await asyncio.to_thread(self._shelf.waiting)).keys():
                    return
                await asyncio.sleep(_POLL_INTERVAL)

    async def _send(self, group: Group, deadline: float, *, all_or_none: bool) -> None:
        """Uploads the rooms that have been put to disk, and then removes them from this home."""
        sent: list[tuple[Parcel, RoomFolder]] = []
        async with self._wiring.layers.blob_store.in_use():
            with ExitStack() as locked:
                for room in (room for room in group if room.is_released):
                    with ExitStack() if all_or_none else logging_failure(f"Sending {room.id}"):
                        folder = RoomFolder(self._wiring.settings, room.id)
                        if not folder.try_lock():
                            raise ConflictError(f"The room {room.id} has expired, or is in use.")
                        locked.callback(folder.unlock)
                        async with asyncio.timeout_at(deadline):
                            sent.append((await self._upload(room.tenant, folder), folder))
                await self._membership.flush()  # so that this node's end does not count them lost
                await in_own_thread(partial(self._shelf.publish, [parcel for parcel, _ in sent]))
                for _, folder in sent:
                    log("room.handed_over", room=folder.id)
                    with logging_failure(f"Removing room {folder.id}"):
                        self._keeper.remove(folder, None)

    async def _upload(self, tenant: str, folder: RoomFolder) -> Parcel:
        layers, changes = self._wiring.layers, None
        record = layers.catalog.rooms.get(tenant, folder.id)
        if not record or record.disk:
            raise StoreError(f"The files of room {folder.id} could not be copied from its disk.")
        packed = await self._wiring.snapshots.packed(record, merged=True)
        assert isinstance(packed, StoredRoom)
        if folder.changes.exists():
            with folder.changes.open("rb") as file:
                chunks = iter(partial(file.read, _CHUNK), b"")
                changes = await asyncio.to_thread(layers.blob_store.add, chunks)
        parcel = Parcel(tenant, packed, changes)
        await in_own_thread(partial(self._shelf.upload, parcel))
        return parcel

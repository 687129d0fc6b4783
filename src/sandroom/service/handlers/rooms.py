"""Handlers that make, find and close rooms."""

import asyncio
import platform
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from msgspec.structs import asdict, replace

from sandroom.api.capture import Emit
from sandroom.api.errors import InvalidRequestError, UnsupportedError
from sandroom.api.operations import rooms as ops
from sandroom.api.operations.base import Operation
from sandroom.api.results import Cell, RoomInfo, Usage, Versions
from sandroom.api.units import parse_seconds
from sandroom.rooms.factory import RoomFactory
from sandroom.rooms.managed_room import ManagedRoom
from sandroom.rooms.registry import Registry
from sandroom.service.authority import check_on_room
from sandroom.service.handler import Caller, Dispatch, handles
from sandroom.walls.catalog import wall_for_language

if TYPE_CHECKING:
    from sandroom.rooms.forks import Forks
    from sandroom.rooms.keeping.keeper import Keeper


class RoomHandlers:
    def __init__(
        self,
        registry: Registry,
        factory: RoomFactory,
        forks: "Callable[[], Forks]",
        keeper: "Callable[[], Keeper]",
        dispatch: Dispatch,
    ) -> None:
        self._registry = registry
        self._factory = factory
        self._forks = forks
        self._keeper = keeper
        self._dispatch = dispatch

    @handles(ops.CreateRoom)
    async def create(self, caller: Caller, op: ops.CreateRoom) -> RoomInfo:
        return (await self._factory.create(caller.owner, op.spec)).room.info

    @handles(ops.ForkRoom)
    async def fork(self, caller: Caller, op: ops.ForkRoom) -> RoomInfo:
        room = await self._registry.use(caller.owner, op.room)
        check_on_room(caller, op, room.spec)
        async with room.call(wakes=False, pins=True) as parent:
            return (await self._forks().fork(caller.owner, parent)).room.info

    @handles(ops.SleepRoom, on_room=True)
    async def sleep(self, room: ManagedRoom, op: ops.SleepRoom) -> None:
        if op.to_disk and op.after is not None:
            raise InvalidRequestError("Pass either after or to_disk.")
        if op.files_only and not (op.to_disk and room.record.wall.runs_programs):
            raise InvalidRequestError("files_only needs to_disk, and a Linux room.")
        if op.to_disk and room.service:
            raise UnsupportedError("The room of a service cannot sleep on disk.", "Use sleep().")
        # Suspending keeps the instance, so that its calls, watches and output are not disturbed.
        can_suspend = room.opened and room.record.wall.sleeps_on_disk and not room.spec.mounts
        if op.to_disk and can_suspend and not op.files_only:
            from sandroom.rooms.guest_room import GuestRoom

            assert room.opened and isinstance(room.opened.room, GuestRoom)
            await room.opened.room.suspend_to_disk()
        elif op.to_disk:
            await self._keeper().sleep(room, with_memory=not op.files_only)
        elif op.after is None:
            room.sleep()
        else:
            room.sleep_after(parse_seconds("after", op.after))

    @handles(ops.RenewLease)
    async def renew_lease(self, caller: Caller, op: ops.RenewLease) -> None:
        room = self._registry.find(caller.tenant, op.room)
        if not room or room.why_closed:  # `use` waits for a restore, which may outlast the lease
            room = await self._registry.use(caller.owner, op.room)
        if caller.policy:  # a shared room ends with its own process, and not with a visitor
            room.renew_lease()

    @handles(ops.GetRoom)
    async def describe(self, caller: Caller, op: ops.GetRoom) -> RoomInfo:
        return await self._registry.describe(caller.tenant, op.room)

    @handles(ops.ListRooms)
    async def list_open(self, caller: Caller, op: ops.ListRooms) -> list[RoomInfo]:
        return await self._registry.describe_all(caller.tenant)

    @handles(ops.GetUsage)
    async def usage(self, caller: Caller, op: ops.GetUsage) -> Usage:
        return await self._registry.usage(caller.tenant, op.room)

    @handles(ops.GetVersions)
    async def versions(self, caller: Caller, op: ops.GetVersions) -> Versions:
        from importlib.metadata import version

        from sandroom.linux.host import host_id

        opened = await (await self._registry.use(caller.owner, op.room)).started()
        parts = {
            "release": version("sandroom"),
            "host kernel": f"{platform.system()} {platform.release()} {platform.machine()}",
            **await asyncio.to_thread(opened.versions),
        }
        return Versions(parts={name: text for name, text in parts.items() if text}, host=host_id())

    @handles(ops.CloseRoom)
    async def close(self, caller: Caller, op: ops.CloseRoom) -> None:
        await self._registry.close(caller.tenant, op.room)

    @handles(ops.ReleaseRoom)
    async def release(self, caller: Caller, op: ops.ReleaseRoom) -> None:
        if (room := self._registry.find(caller.tenant, op.room)) and room.is_kept:
            await self._registry.release(room)

    @handles(ops.RunOnce, streams=True)
    async def run_once(self, caller: Caller, op: ops.RunOnce, emit: Emit | None) -> Cell:
        """Dispatches create, write, run and close. Its own scope is enough for all of them."""
        if (op.code is None) == (op.command is None):
            raise InvalidRequestError("Pass either code or command.", 'Try {"code": "6 * 7"}.')
        if op.stdin and op.command is None:
            raise InvalidRequestError("Only a command takes stdin.", "Pass it among the files.")
        if op.inputs and op.code is None:
            raise InvalidRequestError("Only code takes inputs.", 'Use code with language "bash".')
        spec, caller = op.spec, caller._replace(scopes=None)
        if spec.wall is None and (op.language or "").lower() in ("javascript", "js"):
            spec = replace(spec, wall=wall_for_language("javascript").name)
        room = (await self._dispatch(caller, ops.CreateRoom(spec=spec), None)).id
        try:
            for path, data in op.files.items():
                await self._dispatch(caller, ops.WriteFile(room=room, path=path, data=data), None)
            return Cell(**asdict(await self._dispatch(caller, _work_of(op, room), emit)))
        finally:
            await self._dispatch(caller, ops.CloseRoom(room=room), None)


def _work_of(op: ops.RunOnce, room: str) -> Operation[Any]:
    if op.command is not None:
        return ops.Exec(room=room, command=op.command, stdin=op.stdin, timeout=op.timeout)
    return ops.RunCell(
        room=room,
        code=op.code or "",
        language=op.language,
        timeout=op.timeout,
        inputs=op.inputs,
        is_tagged=op.is_tagged,
    )

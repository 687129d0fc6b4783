"""The room and the databases in which one MCP client's tools work."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from sandroom.api.errors import (
    BusyError,
    ForbiddenError,
    NotFoundError,
    RoomClosedError,
    RoomLostError,
    SandroomError,
)
from sandroom.api.operations import databases as sql_ops
from sandroom.api.operations import rooms as ops
from sandroom.api.operations.approvals import ResumeCell
from sandroom.api.operations.base import OnRoom, Operation
from sandroom.api.results import Cell
from sandroom.api.specs import RoomSpec
from sandroom.api.threads import run_to_completion
from sandroom.walls.capabilities import Capabilities
from sandroom.walls.catalog import BASE, WALLS

if TYPE_CHECKING:
    from sandroom.server.mcp.history import History

Call = Callable[[Operation[Any]], Awaitable[Any]]
LABEL, _PART = "mcp:workbench", "mcp:part"
_STARTS_ANEW = "The next call gets a new, empty one."


def label_of(token_id: str, name: str) -> str:
    return f"{token_id} {name}"


def wall_of(spec: RoomSpec) -> Capabilities:
    """Every wall that can be the default offers the same tools as the base wall."""
    return WALLS.get(spec.wall or "", BASE)


class Workbench:
    """One client's room and databases, each started on first use."""

    def __init__(
        self, spec: RoomSpec, call: Call, label: str | None = None, history: "History | None" = None
    ) -> None:
        """The next server finds its rooms by their `label`, and misses any other in `history`."""
        self._history = history
        self._lost: set[str] | None = None  # parts whose end the client has yet to be told of
        self._label = label
        self._has_looked = not label
        self.call = call
        self._spec = spec
        asks = any(granted.approval for granted in spec.functions.values())
        self._stops_for_approval = asks and not wall_of(spec).runs_programs
        self._open: dict[str, Any] = {}  # "room", or an engine's name
        self._starting = asyncio.Lock()
        self.querying = asyncio.Lock()  # so that no query sees a file's table half loaded

    async def _find_earlier(self) -> None:
        """Call it with `_starting` held. The oldest of a kind counts, as forks copy labels."""
        if not self._has_looked:
            with suppress(ForbiddenError):  # the token may have only the scope for databases
                for info in await self.call(ops.ListRooms()):
                    if info.labels.get(LABEL) == self._label:
                        self._open.setdefault(info.labels.get(_PART, ""), info)
            self._has_looked = True

    def _record(self) -> None:
        if self._history:
            self._history.record({*self._open, *(self._lost or ())})

    async def _report_if_lost(self, name: str) -> None:
        """Raises once for a part that ended before this server knew of the workbench."""
        if self._lost is None:
            had = await self._history.last_parts() if self._history else set()
            self._lost = had - self._open.keys()
        if name in self._lost:
            self._lost.remove(name)
            self._record()
            what = "sandbox" if name == "room" else f"{name} database"
            message = f"The {what} was lost, with its data: it expired, or its server went down."
            raise RoomLostError(message, _STARTS_ANEW)

    async def _started(self, name: str, start: Operation[Any]) -> Any:
        async with self._starting:
            await self._find_earlier()
            await self._report_if_lost(name)
            if name not in self._open:
                self._open[name] = info = await self.call(start)
                self._record()
                if self._label:
                    labels: dict[str, str | None] = {LABEL: self._label, _PART: name}
                    with suppress(ForbiddenError, BusyError):
                        await self.call(ops.SetLabels(room=info.id, labels=labels))
            return self._open[name]

    async def _use(
        self, name: str, start: Operation[Any], work: Callable[[Any], Operation[Any]]
    ) -> Any:
        info = await self._started(name, start)
        try:
            return await self.call(work(info))
        except (RoomClosedError, NotFoundError) as error:
            if self._open.get(name) is info:
                del self._open[name]
                self._record()
            raise RoomClosedError(error.message, _STARTS_ANEW) from None

    async def in_room(self, kind: type[OnRoom[Any]], **fields: Any) -> Any:
        def work(info: Any) -> Operation[Any]:
            if (wanted := fields.get("timeout")) and info.enforced.timeout:
                fields["timeout"] = min(wanted, info.enforced.timeout)
            return kind(room=info.id, **fields)

        try:
            result = await self._use("room", ops.CreateRoom(spec=self._spec), work)
        except asyncio.CancelledError:
            if kind is ops.RunCell and self._stops_for_approval and "room" in self._open:
                await run_to_completion(self._drop_cell(self._open["room"].id))
            raise
        while getattr(result, "pending", None):
            result = await self._once_answered(result)
        return result

    async def _once_answered(self, cell: Cell) -> Cell:
        """Goes on with an isolate's cell once a person has answered, which no model can do."""
        room = cell.pending[0].room
        try:
            rest: Cell = await self.call(ResumeCell(room=room, wait=True))
        except BaseException:
            await run_to_completion(self._drop_cell(room))
            raise
        return replace(
            rest,
            stdout_bytes=cell.stdout_bytes + rest.stdout_bytes,
            stderr_bytes=cell.stderr_bytes + rest.stderr_bytes,
            truncated=cell.truncated or rest.truncated,
        )

    async def _drop_cell(self, room: str) -> None:
        """Drops a cell that stopped for approval, or the room would refuse every later one.

        It needs a task of its own, since the MCP library cancels each await of a request.
        """
        with suppress(SandroomError):
            await self.call(ops.InterruptCell(room=room))

    async def in_database(self, engine: str, op: sql_ops.OnDatabase[Any]) -> Any:
        """Runs the operation in the engine's database, whose id is filled in here."""
        start = sql_ops.CreateDatabase(engine=engine)
        if wall_of(self._spec).runs_programs:  # otherwise it cannot hold a database
            start = replace(start, wall=self._spec.wall, limits=self._spec.limits)
        return await self._use(engine, start, lambda info: replace(op, database=info.id))

    async def drop_upload(self, engine: str, upload: str) -> None:
        if info := self._open.get(engine):
            with suppress(RoomClosedError, NotFoundError):
                await self.call(sql_ops.DropUpload(database=info.id, upload=upload))

    async def clear(self) -> None:
        async with self._starting:
            await self._find_earlier()
            self._lost = set()
        while self._open:
            with suppress(NotFoundError):
                await self.call(ops.CloseRoom(room=self._open.popitem()[1].id))
        self._record()

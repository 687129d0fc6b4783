"""Handlers for databases."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from sandroom.api.databases import DatabaseInfo
from sandroom.api.errors import RoomClosedError
from sandroom.api.operations import databases as ops
from sandroom.api.stored_rooms import DatabaseState
from sandroom.rooms.managed_room import ManagedRoom
from sandroom.rooms.registry import Registry
from sandroom.service.handler import Caller, Handler, Handlers, handlers_in, handles
from sandroom.workloads.databases.database import LiveDatabase, database_in, describe
from sandroom.workloads.databases.databases import Databases, open_dsn

# The operations that are one call of a method of the database.
_CALLS: dict[type[ops.OnDatabase[Any]], Callable[[LiveDatabase, Any], Awaitable[Any]]] = {
    ops.QueryDatabase: lambda db, op: db.run(op, "stream" if op.stream else "query"),
    ops.ExecuteSql: lambda db, op: db.run(op, "execute"),
    ops.FetchRows: LiveDatabase.fetch,
    ops.CloseCursor: lambda db, op: db.close_cursor(op.cursor),
    ops.OpenConnection: lambda db, op: db.connect(),
    ops.CloseConnection: lambda db, op: db.disconnect(op.connection),
    ops.BeginTransaction: lambda db, op: db.begin(op.connection),
    ops.CommitTransaction: lambda db, op: db.end(op.connection, commit=True),
    ops.RollBackTransaction: lambda db, op: db.end(op.connection, commit=False),
    ops.UploadSeed: lambda db, op: db.upload(op.upload, op.data),
    ops.DropUpload: lambda db, op: db.drop_upload(op.upload),
    ops.SeedDatabase: LiveDatabase.seed,
}


class DatabaseHandlers:
    def __init__(self, registry: Registry, databases: Databases) -> None:
        self._registry = registry
        self._databases = databases

    def table(self) -> Handlers:
        return handlers_in(self) | dict.fromkeys(_CALLS, Handler(self._call))

    async def _find(
        self, caller: Caller, op: ops.OnDatabase[Any]
    ) -> tuple[ManagedRoom, DatabaseState]:
        return await self._registry.workload(caller.owner, op.database, DatabaseState, "database")

    async def _get(self, caller: Caller, op: ops.OnDatabase[Any]) -> LiveDatabase:
        room, _ = await self._find(caller, op)
        return database_in(await room.started())

    async def _call(self, caller: Caller, op: ops.OnDatabase[Any]) -> Any:
        return await _CALLS[type(op)](await self._get(caller, op), op)

    @handles(ops.CreateDatabase)
    async def create(self, caller: Caller, op: ops.CreateDatabase) -> DatabaseInfo:
        return await self._databases.create(caller.owner, op)

    @handles(ops.ForkDatabase)
    async def fork(self, caller: Caller, op: ops.ForkDatabase) -> DatabaseInfo:
        return await self._databases.fork(caller.owner, await self._get(caller, op))

    @handles(ops.ListDatabases)
    async def list_open(self, caller: Caller, op: ops.ListDatabases) -> list[DatabaseInfo]:
        return [describe(*it) for it in self._registry.workloads(caller.tenant, DatabaseState)]

    @handles(ops.GetDatabase)
    async def describe(self, caller: Caller, op: ops.GetDatabase) -> DatabaseInfo:
        return describe(*await self._find(caller, op))

    @handles(ops.ExposeDatabase)
    async def expose(self, caller: Caller, op: ops.ExposeDatabase) -> str:
        from sandroom.workloads.databases.door import url_of

        room, state = await self._find(caller, op)
        await database_in(await room.started()).door()
        if not state.port:
            room.audit.record("database.expose")
            await open_dsn(room, state)
        return url_of(state.password, state.port)

    @handles(ops.CancelSql)
    async def cancel(self, caller: Caller, op: ops.CancelSql) -> None:
        (await self._get(caller, op)).cancel(op.connection)

    @handles(ops.CloseDatabase)
    async def close(self, caller: Caller, op: ops.CloseDatabase) -> None:
        with suppress(RoomClosedError):
            room, _ = await self._find(caller, op)
            await room.close()

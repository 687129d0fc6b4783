"""One handler for each operation on databases."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from sandroom.api.databases import DatabaseInfo
from sandroom.api.errors import RoomClosedError
from sandroom.api.operations import databases as ops
from sandroom.rooms.engine import Engine
from sandroom.service.registry import Caller, in_engine
from sandroom.workloads.databases.database import LiveDatabase
from sandroom.workloads.databases.registry import Databases


def _in_database(
    operation: type[ops.OnDatabase[Any]], work: Callable[[LiveDatabase, Any], Awaitable[Any]]
) -> None:
    @in_engine(operation)
    async def handle(engine: Engine, caller: Caller, op: ops.OnDatabase[Any]) -> Any:
        return await work(await engine.part(Databases).get(caller.tenant, op.database), op)


@in_engine(ops.CreateDatabase)
async def _create(engine: Engine, caller: Caller, op: ops.CreateDatabase) -> DatabaseInfo:
    return await engine.part(Databases).create(caller.tenant, op)


@in_engine(ops.ListDatabases)
async def _list(engine: Engine, caller: Caller, op: ops.ListDatabases) -> list[DatabaseInfo]:
    return engine.part(Databases).describe(caller.tenant)


@in_engine(ops.ForkDatabase)
async def _fork(engine: Engine, caller: Caller, op: ops.ForkDatabase) -> DatabaseInfo:
    databases = engine.part(Databases)
    return await databases.fork(await databases.get(caller.tenant, op.database))


@in_engine(ops.CloseDatabase)
async def _close(engine: Engine, caller: Caller, op: ops.CloseDatabase) -> None:
    with suppress(RoomClosedError):
        await (await engine.part(Databases).get(caller.tenant, op.database)).room.close()


async def _describe(database: LiveDatabase, op: ops.GetDatabase) -> DatabaseInfo:
    return database.info


async def _expose(database: LiveDatabase, op: ops.ExposeDatabase) -> str:
    from sandroom.workloads.databases.door import Door

    return await (await Door.of(database)).open_on_host()


async def _cancel(database: LiveDatabase, op: ops.CancelSql) -> None:
    database.cancel(op.connection)


_in_database(ops.GetDatabase, _describe)
_in_database(ops.ExposeDatabase, _expose)
_in_database(ops.CancelSql, _cancel)
_in_database(ops.QueryDatabase, lambda db, op: db.run(op, "stream" if op.stream else "query"))
_in_database(ops.ExecuteSql, lambda db, op: db.run(op, "execute"))
_in_database(ops.FetchRows, LiveDatabase.fetch)
_in_database(ops.CloseCursor, lambda db, op: db.close_cursor(op.cursor))
_in_database(ops.OpenConnection, lambda db, op: db.connect())
_in_database(ops.CloseConnection, lambda db, op: db.disconnect(op.connection))
_in_database(ops.BeginTransaction, lambda db, op: db.begin(op.connection))
_in_database(ops.CommitTransaction, lambda db, op: db.end(op.connection, commit=True))
_in_database(ops.RollBackTransaction, lambda db, op: db.end(op.connection, commit=False))
_in_database(ops.UploadSeed, lambda db, op: db.upload(op.upload, op.data))
_in_database(ops.DropUpload, lambda db, op: db.drop_upload(op.upload))
_in_database(ops.SeedDatabase, LiveDatabase.seed)

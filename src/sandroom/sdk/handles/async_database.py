"""The database handle. `Database` is derived from it."""

from typing import Any, Self, Unpack

from sandroom.api.databases import DatabaseInfo, SeedOptions, engine_name
from sandroom.api.limits import Limits, Seconds
from sandroom.api.operations import databases as ops
from sandroom.api.operations import logs as log_ops
from sandroom.api.operations import rooms as room_ops
from sandroom.api.results import Event, Usage
from sandroom.api.specs import RoomSpec, Storage, checked
from sandroom.sdk.handles.async_connection import AsyncConnection, AsyncStatements, AsyncTransaction
from sandroom.sdk.handles.handle import AsyncHandle, warn
from sandroom.sdk.host_paths import StrPath
from sandroom.sdk.transport.link import Link, finish
from sandroom.sdk.transport.routing import link_for
from sandroom.sdk.transport.seeds import SeedFile, Seeds, seed_files


class AsyncDatabase(AsyncHandle[DatabaseInfo], AsyncStatements):
    """A `Database` for async code. It starts with `async with`, `await`, or its first call."""

    _noun = "database"

    def __init__(
        self,
        engine: str = "postgres",
        *,
        seed: Seeds = (),
        limits: Limits | None = None,
        storage: Storage | None = None,
        wall: str | None = None,
        client: object = None,
        **options: Unpack[SeedOptions],
    ) -> None:
        self.engine = engine_name(checked("engine", engine, str))
        self._seeds = seed_files(seed, options)
        self._request = ops.CreateDatabase(
            engine=self.engine,
            limits=Limits() if limits is None else limits,
            storage=checked("option", {"storage": storage}, RoomSpec).storage,
            wall=wall,
        )
        super().__init__(link_for(client, blocks=False))
        self._dsn = ""

    def _lookup(self) -> ops.GetDatabase:
        return ops.GetDatabase(database=self.id)

    async def _create(self, link: Link) -> DatabaseInfo:
        info = await link.call(self._request)
        try:
            for file in self._seeds:
                await file.load(link, info.id)
        except BaseException:
            await link.call(ops.CloseDatabase(database=info.id))
            raise
        return info

    async def _ready_id(self, link: Link) -> str:
        self._check_open()
        info = self._info or await self._start_once(lambda: self._create(link))
        self._check_open()  # it may have been closed meanwhile
        return info.id

    async def _id(self) -> str:
        return await self._ready_id(self._link)

    async def _address(self) -> dict[str, Any]:
        return {"database": await self._id(), "connection": None}

    async def start(self) -> Self:
        """Starts the database unless it has started, and returns this handle."""
        return await self._start()

    @property
    def version(self) -> str:
        """The version of the database engine."""
        return self._started().version

    @property
    def dsn(self) -> str:
        """The URL for PostgreSQL's clients, as in `Database.dsn`."""
        if not self._dsn:
            self._dsn = finish(self._link.sync.call(ops.ExposeDatabase(database=self.id)))
        return self._dsn

    def connect(self) -> AsyncConnection:
        """Returns another connection, for `async with` or `await`."""
        return AsyncConnection(self)

    def transaction(self) -> AsyncTransaction:
        """Returns a transaction on a connection of its own, for `async with` or `await`."""
        return AsyncTransaction(self)

    async def seed(
        self,
        path: StrPath,
        *,
        table: str | None = None,
        format: str | None = None,
        timeout: Seconds = None,
        **options: Unpack[SeedOptions],
    ) -> int:
        """Loads a SQL, CSV or Parquet file, and returns the number of rows loaded into `table`.

        Args:
            path: The file on the host.
            table: The table for a CSV or Parquet file, which is created if it is new. The default
                is the file's name.
            format: `"sql"`, `"csv"` or `"parquet"`, which only DuckDB reads. By default the file's
                extension decides.
            timeout: How long it may run, in seconds or as text such as `"5m"`. The default is
                `limits.timeout`.
            options: How to read the file, with the keyword arguments that `Database` has for that.

        Raises:
            DatabaseError: The file cannot be loaded, or could be read in two ways.
        """
        file = SeedFile.of(path, {"table": table, "format": format, "timeout": timeout, **options})
        return await file.load(self._link, await self._id())

    async def fork(self) -> Self:
        """Returns a new database that starts as a copy of this one, as `Database.fork` does."""
        fork = type(self)(self.engine)
        fork._link = self._link
        fork._info = await self._link.call(ops.ForkDatabase(database=await self._id()))
        warn(fork._info.warnings)
        return fork

    async def events(
        self,
        *,
        type: str | None = None,
        text: str = "",
        since: float = 0,
        until: float = log_ops.END_OF_TIME,
        limit: int | None = None,
    ) -> list[Event]:
        """Returns the database's audit log, oldest first. It can still be read after `close`.

        Args:
            type, text, since, until, limit: As for `Room.events`.
        """
        room = self._info.id if self._info else await self._id()
        return await self._link.call(
            log_ops.ListEvents(
                room=room, type=type, text=text, since=since, until=until, limit=limit
            )
        )

    async def usage(self) -> Usage:
        """Returns the `Usage` of the database's room."""
        room = self._info.id if self._info else await self._id()
        return await self._link.call(room_ops.GetUsage(room=room))

    async def close(self) -> None:
        """Destroys the database, with its data. Closing it again does nothing."""
        if info := await self._mark_closed():
            await self._close_resource(ops.CloseDatabase(database=info.id))

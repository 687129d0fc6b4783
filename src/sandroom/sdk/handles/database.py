"""The sync database handles, derived from the async ones method by method."""

from collections.abc import Iterator
from typing import Any, Self, Unpack

from sandroom.api.databases import EngineName, SeedOptions
from sandroom.api.limits import Limits, Seconds
from sandroom.api.specs import Storage
from sandroom.sdk.handles.async_connection import (
    AsyncConnection,
    AsyncStatements,
    AsyncTransaction,
    Params,
)
from sandroom.sdk.handles.async_database import AsyncDatabase
from sandroom.sdk.handles.handle import Handle
from sandroom.sdk.transport.link import Link, blocking, finish, iterate
from sandroom.sdk.transport.seeds import Seeds


class _Statements:
    _inner: AsyncStatements

    def __enter__(self) -> Self:
        return self

    def stream(
        self, sql: str, params: Params = None, *, timeout: Seconds = None
    ) -> Iterator[tuple[Any, ...]]:
        """Yields every row of one statement as a tuple, fetching a page of rows at a time.

        Args:
            sql, params: As for `Database.query`.
            timeout: How long each page may take. The default is `limits.timeout`.
        """
        rows = self._inner.stream(sql, params, timeout=timeout)
        try:
            yield from iterate(rows)
        finally:
            finish(rows.aclose())

    query = blocking(AsyncStatements.query)
    execute = blocking(AsyncStatements.execute)
    cancel = blocking(AsyncStatements.cancel)


class Transaction(_Statements):
    """A database transaction, which `Database.transaction` returns.

    In a `with` block, it commits when the block ends, and rolls back if the block raises.
    """

    _inner: AsyncTransaction

    def __init__(self, inner: AsyncTransaction) -> None:
        self._inner = finish(inner._start())

    def __exit__(self, kind: object, *_: object) -> None:
        finish(self._inner.__aexit__(kind))

    commit = blocking(AsyncTransaction.commit)
    rollback = blocking(AsyncTransaction.rollback)
    close = blocking(AsyncTransaction.close)


class Connection(_Statements):
    """A connection with its own settings and temporary tables, which `Database.connect` returns.

    Use it in a `with` block, or call `close`.
    """

    _inner: AsyncConnection

    def __init__(self, inner: AsyncConnection) -> None:
        self._inner = finish(inner._start())

    def __exit__(self, *_: object) -> None:
        self.close()

    def transaction(self) -> Transaction:
        """Begins a `Transaction` on this connection, and returns it."""
        return Transaction(self._inner.transaction())

    close = blocking(AsyncConnection.close)


class Database(Handle, _Statements):
    """A disposable SQL database in a room of its own, with no network.

    It is ready when the constructor returns. Use it in a `with` block, or call `close`, to destroy
    it. Threads can share one `Database`.

    Args:
        engine: `"postgres"`, `"sqlite"` or `"duckdb"`.
        seed: A SQL, CSV or Parquet file on the host to load first, or a list of them.
        limits, storage, wall, client: As for `Room`, with the same defaults. So the database closes
            after an hour, and its data counts against `limits.disk`.
    """

    _inner: AsyncDatabase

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
        self._inner = AsyncDatabase(
            engine, seed=seed, limits=limits, storage=storage, wall=wall, client=client, **options
        )
        self._inner._link = self._inner._link.sync
        finish(self._inner.start())

    def __repr__(self) -> str:
        return f"<Database {self.engine} {self.id}>"

    async def _ready_id(self, link: Link) -> str:
        return await self._inner._ready_id(link)

    @property
    def engine(self) -> EngineName:
        """Which database engine this is."""
        return self._inner.engine

    @property
    def version(self) -> str:
        """The version of the database engine."""
        return self._inner.version

    @property
    def dsn(self) -> str:
        """A URL with the password, for psql and any other PostgreSQL client.

        Reading it opens a port on the loopback of the machine that runs the room. SQLite and DuckDB
        have none.
        """
        return self._inner.dsn

    def connect(self) -> Connection:
        """Opens another `Connection`, with its own settings and temporary tables."""
        return Connection(self._inner.connect())

    def transaction(self) -> Transaction:
        """Begins a `Transaction` on a connection of its own, and returns it."""
        return Transaction(self._inner.transaction())

    def fork(self) -> Self:
        """Returns a new `Database` with the same limits, and a copy of all that is committed."""
        fork = object.__new__(type(self))
        fork._inner = finish(self._inner.fork())
        return fork

    seed = blocking(AsyncDatabase.seed)
    events = blocking(AsyncDatabase.events)
    usage = blocking(AsyncDatabase.usage)
    close = blocking(AsyncDatabase.close)

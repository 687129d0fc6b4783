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
        """Every row of one statement, a page at a time. `timeout` is for each page."""
        rows = self._inner.stream(sql, params, timeout=timeout)
        try:
            yield from iterate(rows)
        finally:
            finish(rows.aclose())

    query = blocking(AsyncStatements.query)
    execute = blocking(AsyncStatements.execute)
    cancel = blocking(AsyncStatements.cancel)


class Transaction(_Statements):
    """Commits when its block ends, and rolls back if the block raises."""

    _inner: AsyncTransaction

    def __init__(self, inner: AsyncTransaction) -> None:
        self._inner = finish(inner._start())

    def __exit__(self, kind: object, *_: object) -> None:
        finish(self._inner.__aexit__(kind))

    commit = blocking(AsyncTransaction.commit)
    rollback = blocking(AsyncTransaction.rollback)
    close = blocking(AsyncTransaction.close)


class Connection(_Statements):
    """A connection with settings and temporary tables of its own."""

    _inner: AsyncConnection

    def __init__(self, inner: AsyncConnection) -> None:
        self._inner = finish(inner._start())

    def __exit__(self, *_: object) -> None:
        self.close()

    def transaction(self) -> Transaction:
        """A transaction on this connection."""
        return Transaction(self._inner.transaction())

    close = blocking(AsyncConnection.close)


class Database(Handle, _Statements):
    """A disposable database in a room, ready when the constructor returns. Safe across threads."""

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
        return self._inner.engine

    @property
    def version(self) -> str:
        """The version of the database engine."""
        return self._inner.version

    @property
    def dsn(self) -> str:
        """A URL for PostgreSQL's clients, with the password. Its port opens on first use."""
        return self._inner.dsn

    def connect(self) -> Connection:
        """Opens another connection, with settings and temporary tables of its own."""
        return Connection(self._inner.connect())

    def transaction(self) -> Transaction:
        """Begins a transaction on a connection of its own."""
        return Transaction(self._inner.transaction())

    def fork(self) -> Self:
        """A new database with the same limits, and all that has been committed."""
        fork = object.__new__(type(self))
        fork._inner = finish(self._inner.fork())
        return fork

    seed = blocking(AsyncDatabase.seed)
    events = blocking(AsyncDatabase.events)
    usage = blocking(AsyncDatabase.usage)
    close = blocking(AsyncDatabase.close)

"""Where statements run: a database's own connection, another one, or a transaction."""

import asyncio
import sys
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

from sandroom.api.database_values import from_form, to_form
from sandroom.api.databases import DatabaseError, Page, Rows
from sandroom.api.errors import InvalidRequestError, NotFoundError, RoomClosedError
from sandroom.api.operations import databases as ops
from sandroom.api.operations.rooms import Operation
from sandroom.api.threads import start_thread
from sandroom.sdk.handles.handle import Seconds
from sandroom.sdk.transport.link import Link, finish

Params = Sequence[Any] | Mapping[str, Any] | None
_STREAMED_ROWS = 2000


def _params(params: Params) -> list[Any] | dict[str, Any]:
    if isinstance(params, str | bytes) or not isinstance(params, Sequence | Mapping | None):
        raise InvalidRequestError("params takes a list or a dict.", "For one value, pass [value].")
    try:
        if isinstance(params, Mapping):
            return {name: to_form(value) for name, value in params.items()}
        return [to_form(value) for value in params or ()]
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"A parameter cannot be sent: {error}.") from None


def _read(page: Page) -> Rows:
    try:
        rows = [tuple(map(from_form, row)) for row in page.rows]
    except ValueError as error:
        raise DatabaseError(f"The engine sent a malformed value: {error}.", "", "08P01") from None
    return Rows(
        columns=page.columns,
        types=page.types,
        rows=rows,
        rowcount=page.rowcount,
        truncated=page.truncated,
    )


class AsyncStatements(ABC):
    _link: Link
    _closed = False

    @abstractmethod
    async def _where(self) -> dict[str, Any]:
        """The fields `database` and `connection` of an operation. It opens what is not open."""

    def _is_open(self) -> bool:
        return not self._closed

    async def _start(self) -> Self:
        await self._where()
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self._start().__await__()

    async def __aenter__(self) -> Self:
        return await self._start()

    async def _tidy(self, op: Operation[None]) -> None:
        """What went with its database needs no tidying."""
        with suppress(RoomClosedError, NotFoundError):
            await self._link.call(op)

    async def _page(self, kind: type[ops.Statement[Page]], params: Params, **fields: Any) -> Page:
        return await self._link.call(kind(params=_params(params), **fields, **await self._where()))

    async def query(
        self,
        sql: str,
        params: Params = None,
        *,
        max_rows: int = ops.MAX_ROWS,
        timeout: Seconds = None,
    ) -> Rows:
        """Runs a statement, or a script if there are no params, and stops reading at `max_rows`."""
        return _read(
            await self._page(ops.QueryDatabase, params, sql=sql, max_rows=max_rows, timeout=timeout)
        )

    async def execute(self, sql: str, params: Params = None, *, timeout: Seconds = None) -> Rows:
        """Like `query`, but always runs to the end, so `rowcount` counts every row."""
        return _read(await self._page(ops.ExecuteSql, params, sql=sql, timeout=timeout))

    async def stream(
        self, sql: str, params: Params = None, *, timeout: Seconds = None
    ) -> AsyncGenerator[tuple[Any, ...]]:
        """Every row of one statement, a page at a time. `timeout` is for each page."""
        each: dict[str, Any] = {"max_rows": _STREAMED_ROWS, "timeout": timeout}
        page = await self._page(ops.QueryDatabase, params, sql=sql, stream=True, **each)
        database = (await self._where())["database"]
        try:
            while True:
                for row in _read(page).rows:
                    yield row
                if not page.cursor:
                    return
                await self._where()
                fetch = ops.FetchRows(database=database, cursor=page.cursor, **each)
                page = await self._link.call(fetch)
        finally:
            if page.cursor and self._is_open() and not sys.is_finalizing():
                closing = self._tidy(ops.CloseCursor(database=database, cursor=page.cursor))
                if self._link.blocks:  # the collector can get here on the engine's own thread
                    start_thread(lambda: finish(closing))
                else:
                    await closing

    async def cancel(self) -> None:
        """Stops what is running, which then fails with SQLSTATE 57014."""
        await self._link.call(ops.CancelSql(**await self._where()))


class _Pinned(AsyncStatements):
    """Has a connection from its first use on."""

    def __init__(self, parent: AsyncStatements) -> None:
        self._parent = parent
        self._link = parent._link
        self._opened: dict[str, Any] | None = None
        self._opening = asyncio.Lock()

    @abstractmethod
    def _opener(self, parent: dict[str, Any]) -> Operation[str]: ...

    @abstractmethod
    def _why_closed(self) -> DatabaseError: ...

    def _is_open(self) -> bool:
        return not self._closed and self._parent._is_open()

    async def _where(self) -> dict[str, Any]:
        if self._closed:
            raise self._why_closed()
        parent = await self._parent._where()
        if not self._opened:
            async with self._opening:
                if not self._opened:
                    connection = await self._link.call(self._opener(parent))
                    self._opened = parent | {"connection": connection}
        return self._opened

    async def _end(self, kind: type[ops.CloseConnection | ops.RollBackTransaction]) -> None:
        was_open, self._closed = self._is_open(), True
        if was_open and self._opened:
            await self._tidy(kind(**self._opened))


class AsyncTransaction(_Pinned):
    """Commits when its block ends, and rolls back if the block raises."""

    def _opener(self, parent: dict[str, Any]) -> Operation[str]:
        return ops.BeginTransaction(**parent)

    def _why_closed(self) -> DatabaseError:
        return DatabaseError("The transaction has ended.", "Begin another.", "25P01")

    async def __aexit__(self, kind: object, *_: object) -> None:
        if not self._closed:
            await (self.rollback() if kind else self.commit())

    async def commit(self) -> None:
        """Raises DatabaseError if the engine rolled back instead."""
        where = await self._where()
        self._closed = True
        await self._link.call(ops.CommitTransaction(**where))

    async def rollback(self) -> None:
        """Harmless once the transaction has ended."""
        await self._end(ops.RollBackTransaction)

    async def close(self) -> None:
        """Rolls back, unless it was committed."""
        await self.rollback()


class AsyncConnection(_Pinned):
    """A connection with settings and temporary tables of its own."""

    def _opener(self, parent: dict[str, Any]) -> Operation[str]:
        return ops.OpenConnection(database=parent["database"])

    def _why_closed(self) -> DatabaseError:
        return DatabaseError("The connection is closed.", "Open another.", "08003")

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def transaction(self) -> AsyncTransaction:
        """A transaction on this connection."""
        return AsyncTransaction(self)

    async def close(self) -> None:
        """Stops its statement, and rolls its transaction back."""
        await self._end(ops.CloseConnection)

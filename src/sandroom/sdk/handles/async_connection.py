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
from sandroom.api.limits import Seconds
from sandroom.api.operations import databases as ops
from sandroom.api.operations.base import Operation
from sandroom.api.threads import start_thread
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


def _decode_page(page: Page) -> Rows:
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
    """The methods that databases, connections and transactions share."""

    _link: Link
    _closed = False

    @abstractmethod
    async def _address(self) -> dict[str, Any]:
        """Returns an operation's `database` and `connection` fields, and opens both if need be."""

    def _is_open(self) -> bool:
        return not self._closed

    async def _start(self) -> Self:
        await self._address()
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self._start().__await__()

    async def __aenter__(self) -> Self:
        return await self._start()

    async def _close_resource(self, op: Operation[None]) -> None:
        """Closes something in the database. It is no error if the database is already gone."""
        with suppress(RoomClosedError, NotFoundError):
            await self._link.call(op)

    async def _page(self, kind: type[ops.Statement[Page]], params: Params, **fields: Any) -> Page:
        return await self._link.call(
            kind(params=_params(params), **fields, **await self._address())
        )

    async def query(
        self,
        sql: str,
        params: Params = None,
        *,
        max_rows: int = ops.MAX_ROWS,
        timeout: Seconds = None,
    ) -> Rows:
        """Runs a statement, and returns its `Rows`.

        Without `params`, `sql` can be a script of several statements, whose last result is
        returned.

        Args:
            sql: The statement, with the engine's own placeholders, such as `$1` or `?`.
            params: The placeholders' values, as a list or a dict. They are sent apart from the SQL.
            max_rows: The most rows to read. If there are more, the result has `truncated`.
            timeout: How long it may run, in seconds or as text such as `"5m"`. The default is
                `limits.timeout`.

        Raises:
            DatabaseError: The statement failed, or timed out.
        """
        return _decode_page(
            await self._page(ops.QueryDatabase, params, sql=sql, max_rows=max_rows, timeout=timeout)
        )

    async def execute(self, sql: str, params: Params = None, *, timeout: Seconds = None) -> Rows:
        """Runs a statement to its end, and returns `Rows` whose `rowcount` counts every row.

        Args:
            sql, params, timeout: As for `Database.query`.

        Raises:
            DatabaseError: The statement failed, or timed out.
        """
        return _decode_page(await self._page(ops.ExecuteSql, params, sql=sql, timeout=timeout))

    async def stream(
        self, sql: str, params: Params = None, *, timeout: Seconds = None
    ) -> AsyncGenerator[tuple[Any, ...]]:
        """Yields every row of one statement, as `Database.stream` does."""
        paging: dict[str, Any] = {"max_rows": _STREAMED_ROWS, "timeout": timeout}
        page = await self._page(ops.QueryDatabase, params, sql=sql, stream=True, **paging)
        database = (await self._address())["database"]
        try:
            while True:
                for row in _decode_page(page).rows:
                    yield row
                if not page.cursor:
                    return
                await self._address()
                fetch = ops.FetchRows(database=database, cursor=page.cursor, **paging)
                page = await self._link.call(fetch)
        finally:
            if page.cursor and self._is_open() and not sys.is_finalizing():
                closing = self._close_resource(
                    ops.CloseCursor(database=database, cursor=page.cursor)
                )
                # The garbage collector can run this on the engine's thread, which must not block.
                if self._link.blocks:
                    start_thread(lambda: finish(closing))
                else:
                    await closing

    async def cancel(self) -> None:
        """Stops the statements that are running, which then fail with SQLSTATE 57014.

        Call it from another thread or task.
        """
        await self._link.call(ops.CancelSql(**await self._address()))


class _OnOneConnection(AsyncStatements):
    """Opens a connection on first use, and runs every statement on it."""

    def __init__(self, parent: AsyncStatements) -> None:
        self._parent = parent
        self._link = parent._link
        self._opened: dict[str, Any] | None = None
        self._opening = asyncio.Lock()

    @abstractmethod
    def _open_operation(self, parent: dict[str, Any]) -> Operation[str]: ...

    @abstractmethod
    def _closed_error(self) -> DatabaseError: ...

    def _is_open(self) -> bool:
        return not self._closed and self._parent._is_open()

    async def _address(self) -> dict[str, Any]:
        if self._closed:
            raise self._closed_error()
        parent = await self._parent._address()
        if not self._opened:
            async with self._opening:
                if not self._opened:
                    connection = await self._link.call(self._open_operation(parent))
                    self._opened = parent | {"connection": connection}
        return self._opened

    async def _end(self, kind: type[ops.CloseConnection | ops.RollBackTransaction]) -> None:
        was_open, self._closed = self._is_open(), True
        if was_open and self._opened:
            await self._close_resource(kind(**self._opened))


class AsyncTransaction(_OnOneConnection):
    """A `Transaction` for async code. It begins with `async with` or `await`."""

    def _open_operation(self, parent: dict[str, Any]) -> Operation[str]:
        return ops.BeginTransaction(**parent)

    def _closed_error(self) -> DatabaseError:
        return DatabaseError("The transaction has ended.", "Begin another.", "25P01")

    async def __aexit__(self, kind: object, *_: object) -> None:
        if not self._closed:
            await (self.rollback() if kind else self.commit())

    async def commit(self) -> None:
        """Commits the transaction.

        Raises:
            DatabaseError: The transaction has ended, or the engine rolled it back instead.
        """
        where = await self._address()
        self._closed = True
        await self._link.call(ops.CommitTransaction(**where))

    async def rollback(self) -> None:
        """Rolls the transaction back. It does nothing if the transaction has already ended."""
        await self._end(ops.RollBackTransaction)

    async def close(self) -> None:
        """Rolls the transaction back, unless it was committed."""
        await self.rollback()


class AsyncConnection(_OnOneConnection):
    """A `Connection` for async code. It opens with `async with` or `await`."""

    def _open_operation(self, parent: dict[str, Any]) -> Operation[str]:
        return ops.OpenConnection(database=parent["database"])

    def _closed_error(self) -> DatabaseError:
        return DatabaseError("The connection is closed.", "Open another.", "08003")

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def transaction(self) -> AsyncTransaction:
        """Returns a transaction on this connection, for `async with` or `await`."""
        return AsyncTransaction(self)

    async def close(self) -> None:
        """Closes the connection, which stops its statement and rolls its transaction back."""
        await self._end(ops.CloseConnection)

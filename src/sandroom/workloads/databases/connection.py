"""One connection to a database: its lock, deadline, cursor and transaction."""

import asyncio
import os
import re
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, Literal, TypeVar

from msgspec.structs import replace

from sandroom.api.databases import DatabaseError, Page
from sandroom.api.errors import SandroomError
from sandroom.api.settings import printable
from sandroom.rooms.linux_room import LinuxRoom
from sandroom.walls.driver import MemoryKills
from sandroom.workloads.databases.driver import Driver, Request
from sandroom.workloads.databases.replies import Failure, Malformed, read_large_result

T = TypeVar("T")
Mode = Literal["query", "execute", "stream"]
OWN_TIMEOUT = 120  # for the statements that Sandroom itself sends
_ENDS_IN_COMMIT = re.compile(r"(?i)(^|;)\s*(commit|end)(\s+(work|transaction))?[\s;]*\Z")
_HINTS = {
    "23": "Change the data, or the constraint.",
    "25P02": "Roll the transaction back.",
    "40": "Run the whole transaction again.",
    "53100": "Delete some data, or raise limits.disk.",
    "53200": "Raise limits.memory.",
    "55P03": "End the other transaction, and try again.",
    "57014": "Run it again, if it is still needed.",
}


def _error(failure: Failure) -> DatabaseError:
    code = failure.sqlstate
    hint = printable(failure.hint) or _HINTS.get(code) or _HINTS.get(code[:2], "")
    return DatabaseError(printable(failure.message), hint, code)


def lost_connection() -> DatabaseError:
    return DatabaseError(
        "The connection was lost, with any transaction that it had.", "Open another.", "08006"
    )


class Connection:
    """Runs statements one at a time.

    With `reconnects`, a lost connection is opened again, unless it had a transaction.
    """

    def __init__(
        self, room: LinuxRoom, get_driver: Callable[[], Awaitable[Driver]], *, reconnects: bool
    ) -> None:
        self.id = f"cn-{os.urandom(8).hex()}"
        self.cursor: str | None = None
        self.made_for: Literal["cursor", "transaction"] | None = None  # and closed with it
        self._room = room
        self._get_driver = get_driver
        self._reconnects = reconnects
        self._driver: Driver | None = None  # the one that it was opened on
        self._lock = asyncio.Lock()
        self._request: Request | None = None
        self._is_cancelled = self._is_closed = False
        self._in_transaction = False  # as the database last reported
        self._has_begun = False  # through `begin`, until `commit` or `roll_back`
        self._was_committed = False  # by a statement of the caller's

    @property
    def in_transaction(self) -> bool:
        return self._in_transaction

    async def _run_locked(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Runs `work` under the lock, in a task of its own.

        If the caller is cancelled, the statement is stopped, and the lock is held until it has
        ended.
        """

        def unlock(task: asyncio.Task[T]) -> None:
            self._room.release()
            self._lock.release()
            if not task.cancelled():
                task.exception()  # a caller that gave up never reads it

        await self._lock.acquire()
        self._room.hold()
        self._is_cancelled = False
        self._running = running = asyncio.create_task(work())
        running.add_done_callback(unlock)
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            if not running.done():
                self.cancel()
            raise

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._driver and self._request:
            self._driver.stop(self._request)

    async def _send(
        self, action: str, kind: type[T], timeout: float | None, **arguments: object
    ) -> T:
        if self._is_closed and action != "close":
            raise DatabaseError("The connection is closed.", "Open another.", "08003")
        may_connect = not self._driver or (self._reconnects and not self._in_transaction)
        if self._driver and self._driver.failure and not may_connect:
            self._in_transaction, self.cursor = False, None
            raise self._room.why_closed or lost_connection()
        self._driver = driver = await self._get_driver()
        if self._is_cancelled and action != "close":
            raise _error(Failure("57014", "The statement was cancelled.", ""))
        self._request = request = driver.new_request(self.id)
        kills, loop = self._room.memory_kills(), asyncio.get_running_loop()
        disk_stops = self._room.disk_stops()
        timer = loop.call_later(timeout, driver.stop, request) if timeout else None
        try:
            message = {"do": action, "with": arguments, "may_connect": may_connect}
            reply = await driver.send(request, message)
            self._in_transaction = reply.in_transaction
            self.cursor = f"{self.id}.{request.number}" if reply.has_more else None
            if reply.error:
                raise _error(reply.error)
            try:
                return await read_large_result(reply, kind)
            except Malformed:
                raise driver.kill("sent a malformed result, and was stopped") from None
        except DatabaseError as error:
            if driver.failure:
                self._in_transaction, self.cursor = False, None
            raise self._explained(error, request, timeout, kills, disk_stops) from None
        finally:
            self._request = None
            if timer:
                timer.cancel()

    def _explained(
        self,
        error: DatabaseError,
        request: Request,
        timeout: float | None,
        kills: MemoryKills,
        disk_stops: int,
    ) -> DatabaseError:
        """Rewrites an error whose real cause was a timeout, a cancel or a limit."""
        was_cut = error.sqlstate[:2] in ("08", "57")
        suffix = "" if error.sqlstate == "57014" else " Its connection was lost."
        if was_cut and request.is_stopping and not self._is_cancelled:
            message = f"The statement was stopped after {timeout:g} s.{suffix}"
            return DatabaseError(message, "Raise timeout= or limits.timeout.", "57014", "timeout")
        if was_cut and request.is_stopping:
            return _error(Failure("57014", f"The statement was cancelled.{suffix}", ""))
        was_killed = was_cut and not self._room.why_closed
        cause = self._room.stopped_by_memory(128 + 9, kills) if was_killed else None
        if cause == "host_memory":
            message = f"The host ran out of memory, and stopped the database.{suffix}"
            return DatabaseError(message, "Try again, or close other rooms.", "53200", cause)
        if cause:
            message = f"The database ran out of memory.{suffix}"
            return DatabaseError(message, _HINTS["53200"], "53200", "memory")
        if was_cut and not self._room.why_closed and self._room.disk_stops() > disk_stops:
            message = f"The database's disk is full.{suffix}"
            return DatabaseError(message, _HINTS["53100"], "53100", "disk")
        stopped_by: Literal["memory"] | None = "memory" if error.sqlstate == "53200" else None
        return DatabaseError(error.message, error.hint, error.sqlstate, stopped_by)

    async def call(
        self, action: str, kind: type[T], timeout: float | None, **arguments: object
    ) -> T:
        """Calls a method of the Session in the room's driver."""
        return await self._run_locked(lambda: self._send(action, kind, timeout, **arguments))

    async def _control(self, sql: str) -> None:
        timeout = self._room.quota.timeout and max(self._room.quota.timeout, OWN_TIMEOUT)
        await self._send("run", Page, timeout, sql=sql, params=[], max_rows=1, mode="execute")

    async def run(
        self, sql: str, params: object, max_rows: int, mode: Mode, timeout: float | None
    ) -> Page:
        async def work() -> Page:
            if self._has_begun and not self._in_transaction:  # it would commit by itself
                raise DatabaseError("The transaction has ended.", "Begin another.", "25P01")
            page = await self._send(
                "run", Page, timeout, sql=sql, params=params, max_rows=max_rows, mode=mode
            )
            self._was_committed = self._has_begun and bool(_ENDS_IN_COMMIT.search(sql[-60:]))
            return replace(page, cursor=self.cursor)

        return await self._run_locked(work)

    async def fetch(self, cursor: str, max_rows: int, timeout: float | None) -> Page:
        async def work() -> Page:
            if cursor != self.cursor:
                raise DatabaseError(
                    "The stream has ended, or another statement on its connection ended it.",
                    "Read it to its end first, or use another connection.",
                    "24000",
                )
            if self._driver and self._driver.failure:
                raise lost_connection()
            page = await self._send("fetch", Page, timeout, max_rows=max_rows)
            return replace(page, cursor=self.cursor)

        return await self._run_locked(work)

    async def drop_cursor(self, cursor: str) -> None:
        async def work() -> None:
            if cursor == self.cursor:
                await self._send("drop_cursor", object, OWN_TIMEOUT)

        with suppress(DatabaseError):
            await self._run_locked(work)

    async def begin(self) -> None:
        async def work() -> None:
            if self._has_begun or self._in_transaction:
                hint = "End it first, or use SAVEPOINT."
                raise DatabaseError("The connection has a transaction already.", hint, "25001")
            await self._control("BEGIN")
            self._has_begun, self._was_committed = True, False

        await self._run_locked(work)

    async def commit(self) -> None:
        async def work() -> None:
            had_begun, self._has_begun = self._has_begun, False
            if self._in_transaction:
                try:
                    await self._control("COMMIT")
                finally:
                    await (
                        self._roll_back_if_open()
                    )  # SQLite keeps it open after a COMMIT that failed
            elif not had_begun:
                raise DatabaseError("The connection has no transaction.", "Begin one.", "25P01")
            elif not self._was_committed:
                raise _error(Failure("40000", "The transaction had ended before COMMIT.", ""))

        await self._run_locked(work)

    async def _roll_back_if_open(self) -> None:
        self._has_begun = self._is_cancelled = False
        if self._in_transaction:
            with suppress(DatabaseError):  # then the connection is lost, which rolls back too
                await self._control("ROLLBACK")

    async def roll_back(self) -> None:
        self.cancel()
        await self._run_locked(self._roll_back_if_open)

    async def close(self) -> None:
        async def work() -> None:
            if self._driver and not self._driver.failure:
                await self._send("close", object, OWN_TIMEOUT)

        if not self._is_closed:
            self._is_closed = True
            self.cancel()
            with suppress(SandroomError):
                await self._run_locked(work)

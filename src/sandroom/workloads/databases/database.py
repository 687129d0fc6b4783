"""One live database: its driver, connections and seeds."""

import asyncio
import os
import re
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from sandroom.api.database_values import check_parameters
from sandroom.api.databases import DatabaseError, DatabaseInfo, Page, seed_options_for
from sandroom.api.errors import (
    InvalidRequestError,
    NotFoundError,
    SandroomError,
    UnsupportedError,
)
from sandroom.api.limits import deadline
from sandroom.api.operations import databases as ops
from sandroom.api.operations.rooms import Exec
from sandroom.api.stored_rooms import DatabaseState
from sandroom.rooms.features import commands
from sandroom.rooms.identity import RoomIdentity
from sandroom.rooms.linux_room import LinuxRoom
from sandroom.rooms.open_room import OpenLinuxRoom, OpenRoom
from sandroom.rooms.provision import SCRATCH, make_scratch_folder
from sandroom.storage.catalog import SnapshotRecord
from sandroom.workloads.databases.connection import OWN_TIMEOUT, Connection, Mode, lost_connection
from sandroom.workloads.databases.driver import Driver
from sandroom.workloads.databases.template import CLUSTER

MAX_CONNECTIONS = 32
_MAX_UPLOADS = 32
_FAST_SHUTDOWN = f"read pid <{CLUSTER}/postmaster.pid && kill -INT $pid"
_SHUTDOWN_TIMEOUT = 10
_AUDITED_SQL = 4000  # more than the log keeps, so that a password at its edge is still seen
_PASSWORD = re.compile(r"(?is)(\b(?:password|secret)\s*)(e?'(?:[^'\\]|\\.|'')*'?|\$\w*\$.*)")


def _checked_params(params: list[Any] | dict[str, Any] | None) -> list[Any] | dict[str, Any]:
    values = list(params.values()) if isinstance(params, dict) else params or []
    try:
        check_parameters(values)
    except ValueError as error:
        raise InvalidRequestError(f"A parameter is malformed: {error}.") from None
    return params or []


if TYPE_CHECKING:
    from sandroom.workloads.databases.door import Door


class LastCapture:
    """The files that the last fork started from. Forks share them until the data changes."""

    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self.stamp: str | None = None
        self.record: SnapshotRecord | None = None
        self.held = ExitStack()


def describe(room: RoomIdentity, state: DatabaseState) -> DatabaseInfo:
    return DatabaseInfo(
        id=room.id,
        engine=state.engine,
        version=state.version,
        state=room.state,
        enforced=room.enforced,
    )


def database_in(opened: OpenRoom) -> "LiveDatabase":
    """Gives the database of an instance. One that has woken from disk gets it on first use."""
    state = opened.room.identity.workload
    assert isinstance(opened, OpenLinuxRoom) and isinstance(state, DatabaseState)
    opened.workload = opened.workload or LiveDatabase(opened.room, state)
    assert isinstance(opened.workload, LiveDatabase)
    return opened.workload


class LiveDatabase:
    """A database in one instance of its room. It starts the driver again if that has died."""

    saves_memory = False

    def __init__(self, room: LinuxRoom, state: DatabaseState) -> None:
        self.room = room
        self.state = state
        self.engine = state.engine
        self.password = state.password
        self.admin = Connection(room, self.driver, reconnects=True)
        self._own = Connection(room, self.driver, reconnects=True)
        self._connections: dict[str, Connection] = {}
        self._uploads: set[str] = set()
        self._driver: Driver | None = None
        self._is_stopped = False
        self._starting = asyncio.Lock()
        self._door: Door | None = None
        self._opening_door = asyncio.Lock()
        self.last_capture = LastCapture()

    async def door(self) -> "Door":
        """Gives the way in for PostgreSQL's own clients."""
        from sandroom.workloads.databases.door import Door

        if self.engine != "postgres":
            raise UnsupportedError(
                f"{self.engine} has no server, so it has no dsn and no room can connect to it.",
                'Use Database("postgres"), or give the room a host function that calls query().',
            )
        async with self._opening_door:
            if not self._door:
                door = Door(self.room, self.admin, self.driver, self.password)
                await door.prepare()
                self._door = door
        return self._door

    @property
    def info(self) -> DatabaseInfo:
        return describe(self.room.identity, self.state)

    @property
    def is_busy(self) -> bool:
        has_clients = bool(self._door and self._door.connections)
        return bool(self._connections or self._uploads or self._own.in_transaction or has_clients)

    @asynccontextmanager
    async def stopped(self) -> AsyncIterator[None]:
        """Ends the engine. PostgreSQL shuts down cleanly, since a crash empties unlogged tables."""
        self._is_stopped = True
        try:
            async with self._starting:
                driver = self._driver
            if driver and not driver.failure:
                self.state.lost_transaction |= self._own.in_transaction
                if self.engine == "postgres":
                    with suppress(SandroomError, TimeoutError):
                        async with asyncio.timeout(_SHUTDOWN_TIMEOUT):
                            stop = Exec(room=self.room.id, command=_FAST_SHUTDOWN)
                            await commands.execute(self.room, stop)
                            await driver.until_gone()
                driver.kill("was stopped, for its room to be saved")
                await driver.until_gone()
            yield
        finally:
            self._is_stopped = False

    async def driver(self) -> Driver:
        """Returns the driver, and starts one first if there is none or it has died."""
        async with self._starting:
            if self._is_stopped:
                raise lost_connection()
            if self._driver and self._driver.failure:
                await self._driver.until_gone()
                self.room.audit.record_end(
                    "database.restarted", reason=self._driver.failure.message
                )
                self._driver = None
            self._driver = self._driver or Driver(self.room, [self.engine, *self.state.arguments])
            if not self._driver.version:
                await self._driver.until_ready()
                self.state.version = self._driver.version
            return self._driver

    @contextmanager
    def _audited(self, event: str, **detail: object) -> Iterator[dict[str, object]]:
        """Audits the block.

        An error's message can quote a parameter, so only its SQLSTATE is kept.
        """
        audit, started, outcome = self.room.audit, time.perf_counter(), dict[str, object]()
        audit.record(event, **detail)
        try:
            yield outcome
        except BaseException as error:
            code, sqlstate = getattr(error, "code", "interrupted"), getattr(error, "sqlstate", None)
            audit.record_end(f"{event}.failed", error=code, sqlstate=sqlstate)
            raise
        audit.record_end(
            f"{event}.done", **outcome, seconds=round(time.perf_counter() - started, 6)
        )

    def connection(self, name: str | None) -> Connection:
        if name is None:
            if self.state.lost_transaction:  # or its remaining statements would each commit
                self.state.lost_transaction = False
                raise lost_connection()
            return self._own
        if name not in self._connections:
            raise self._missing(f"connection {name!r:.80}")
        return self._connections[name]

    def _missing(self, what: str) -> SandroomError:
        if self.room.identity.generation:
            return lost_connection()  # most likely, with the server that had opened it
        return NotFoundError(f"The database has no {what}.")

    @asynccontextmanager
    async def _new_connection(self) -> AsyncIterator[Connection]:
        """Adds a connection, and closes it again if the block fails."""
        if len(self._connections) >= MAX_CONNECTIONS:
            message = f"{MAX_CONNECTIONS} connections, transactions and streams are open."
            raise DatabaseError(message, "Close one.", "53300")
        connection = Connection(self.room, self.driver, reconnects=False)
        self._connections[connection.id] = connection
        try:
            yield connection
        except BaseException:
            await self.disconnect(connection.id)
            raise

    async def connect(self) -> str:
        async with self._new_connection() as connection:
            await connection.call("is_lost", bool, OWN_TIMEOUT)
        return connection.id

    async def disconnect(self, name: str) -> None:
        if connection := self._connections.pop(name, None):
            await asyncio.shield(connection.close())

    def cancel(self, name: str | None) -> None:
        every = [self._own, *self._connections.values()]
        for connection in every if name is None else [self.connection(name)]:
            connection.cancel()
        self.room.audit.record_end("database.cancel", connection=name)

    async def run(self, op: ops.Statement[Page], mode: Mode) -> Page:
        if "\0" in op.sql:
            raise InvalidRequestError("The SQL contains a NUL character.", "Send bytes as params.")
        timeout = deadline(op.timeout, self.room.quota.timeout)
        arguments = (op.sql, _checked_params(op.params), op.max_rows, mode, timeout)
        shown = _PASSWORD.sub(r"\1[redacted]", op.sql[:_AUDITED_SQL])
        shown = shown.replace(self.password, "[redacted]")
        with self._audited("database.query", sql=shown, connection=op.connection) as outcome:
            if mode == "stream" and op.connection is None:
                async with self._new_connection() as connection:
                    connection.made_for = "cursor"
                    page = await connection.run(*arguments)
                await self._close_if_exhausted(connection)
            else:
                page = await self.connection(op.connection).run(*arguments)
            outcome["rowcount"] = page.rowcount
        return page

    async def _close_if_exhausted(self, connection: Connection) -> None:
        if connection.made_for == "cursor" and not connection.cursor:
            await self.disconnect(connection.id)

    def _connection_of(self, cursor: str) -> Connection:
        if connection := self._connections.get(cursor.partition(".")[0]):
            return connection
        raise self._missing(f"cursor {cursor!r:.80}")

    async def fetch(self, op: ops.FetchRows) -> Page:
        connection = self._connection_of(op.cursor)
        try:
            timeout = deadline(op.timeout, self.room.quota.timeout)
            return await connection.fetch(op.cursor, op.max_rows, timeout)
        except asyncio.CancelledError:
            if connection.made_for == "cursor":  # its caller will never learn of the next cursor
                await self.disconnect(connection.id)
            raise
        finally:
            await self._close_if_exhausted(connection)

    async def close_cursor(self, cursor: str) -> None:
        connection = self._connection_of(cursor)
        await connection.drop_cursor(cursor)
        await self._close_if_exhausted(connection)

    async def begin(self, name: str | None) -> str:
        if name is None:
            async with self._new_connection() as connection:
                connection.made_for = "transaction"
                await connection.begin()
        else:
            connection = self.connection(name)
            await connection.begin()
        self.room.audit.record_end("database.begin", connection=connection.id)
        return connection.id

    async def end(self, name: str, *, commit: bool) -> None:
        connection = self.connection(name)
        try:
            with self._audited(f"database.{'commit' if commit else 'rollback'}", connection=name):
                await (connection.commit() if commit else connection.roll_back())
        finally:
            if connection.made_for == "transaction":
                await self.disconnect(name)

    def _upload_path(self, upload: str) -> str:
        if upload not in self._uploads:
            raise NotFoundError(f"The database has no upload {upload!r:.80}.")
        return f"{SCRATCH}/{upload}"

    async def _file_call(self, name: str, path: str, flag: int, data: bytes = b"") -> None:
        self.room.hold()
        try:
            user = self.room.exec_defaults.user
            await commands.call_helper(self.room, user, name, path, flag, stdin=data)
        finally:
            self.room.release()

    async def upload(self, upload: str | None, data: bytes) -> str:
        if upload is None and len(self._uploads) >= _MAX_UPLOADS:
            raise InvalidRequestError(f"{_MAX_UPLOADS} uploads are waiting.", "Seed or drop one.")
        is_new = upload is None
        if upload is None:
            upload = f"up-{os.urandom(8).hex()}"
            self._uploads.add(upload)
        try:
            if is_new:
                self.room.touch()
                await make_scratch_folder(self.room)
            await self._file_call("write", self._upload_path(upload), 1, data)
        except (SandroomError, asyncio.CancelledError):
            await self.drop_upload(upload)
            raise
        return upload

    async def drop_upload(self, upload: str) -> None:
        path = self._upload_path(upload)
        self._uploads.remove(upload)
        with suppress(SandroomError):
            await self._file_call("remove", path, 0)

    async def seed(self, op: ops.SeedDatabase) -> int:
        path = self._upload_path(op.upload)
        try:
            if op.format == "parquet" and self.engine != "duckdb":
                hint = 'Use CSV, or Database("duckdb").'
                raise UnsupportedError(f"{self.engine} has no loader for Parquet.", hint)
            if (op.table is None) != (op.format == "sql") or "\0" in (op.table or ""):
                raise InvalidRequestError(
                    "CSV and Parquet need a table's name, and SQL takes none."
                )
            options = op.stated_options()
            if unused := [name for name in options if name not in seed_options_for(op.format)]:
                raise InvalidRequestError(
                    f"{unused[0]}= does not apply to a {op.format} file.", "Leave it out."
                )
            timeout = deadline(op.timeout, self.room.quota.timeout)
            arguments = options | {"path": path} | ({"table": op.table} if op.table else {})
            with self._audited("database.seed", format=op.format, table=op.table) as outcome:
                async with self._new_connection() as connection:
                    count = await connection.call(f"load_{op.format}", int, timeout, **arguments)
                await self.disconnect(connection.id)
                outcome["rowcount"] = count
            return count
        finally:
            with suppress(NotFoundError):
                await self.drop_upload(op.upload)

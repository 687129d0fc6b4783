"""The store on PostgreSQL, which a cluster shares. It gives the answers that SQLite would."""

import itertools
import logging
import re
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import psycopg
from psycopg.abc import Buffer
from psycopg.adapt import Loader
from psycopg.conninfo import conninfo_to_dict
from psycopg.errors import ConnectionTimeout
from psycopg_pool import ConnectionPool, PoolClosed, PoolTimeout

from sandroom.api.errors import StoreError
from sandroom.store.migrations import migrate
from sandroom.store.sql import Rows, Transaction

_ANSWER_TIMEOUT = 2
_STATEMENT_TIMEOUT = 30
_MIGRATION_TIMEOUT = 3600  # since it may index the whole audit log
_POOL_NAME = "sandroom-postgres"
_POOL_SIZE = 4
_POOL_TIMEOUT = 0.2
_OPTIONS = {"connect_timeout": _ANSWER_TIMEOUT, "application_name": "sandroom"}
# A node that freezes in a transaction must not keep its locks from the others.
_BEGIN = (
    "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '10s'; "
    f"SET LOCAL statement_timeout = '{_STATEMENT_TIMEOUT}s'"
)
# Every other value waits for the disk already, and some wait for more.
_WAIT_FOR_DISK = (
    "SELECT set_config('synchronous_commit', 'on', true) "
    "WHERE current_setting('synchronous_commit') = 'off'"
)


class _PlainNumber(Loader):
    """Loads the result of SUM as an int or a float, as SQLite does, and not as a Decimal."""

    def load(self, data: Buffer) -> float:
        text = bytes(data)
        return float(text) if b"." in text else int(text)


class _Connection(psycopg.Connection[tuple[Any, ...]]):
    """A connection that raises ConnectionTimeout when the server goes silent.

    psycopg has no client-side timeout for a statement, so this extends its `wait`. A watchdog
    thread could not be started at exit, when the journal is stored.
    """

    probe: Callable[[], None] | None = None  # tells a slow statement from a silent server
    statement_timeout = _STATEMENT_TIMEOUT

    def wait(self, gen: Any, *args: Any, **options: Any) -> Any:
        return super().wait(self._watched(gen), *args, **options)

    def _watched(self, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        last_heard = probed = time.monotonic()
        patience = (self.statement_timeout if self.probe else 0) + _ANSWER_TIMEOUT
        try:
            wanted = next(steps)
            while True:
                is_ready = yield wanted
                now = time.monotonic()
                if is_ready:
                    last_heard = probed = now
                elif now - last_heard > patience:
                    raise ConnectionTimeout("it does not answer")
                elif self.probe and now - probed > 0.5:
                    self.probe()
                    probed = time.monotonic() + _ANSWER_TIMEOUT
                wanted = steps.send(is_ready)
        except StopIteration as done:
            return done.value


def _number_parameters(query: str) -> bytes:
    """Rewrites SQLite's ? placeholders as PostgreSQL's $1, $2 and so on."""
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", query).encode()


def _adapt(value: object) -> object:
    if isinstance(value, str):
        return value.replace("\0", "\ufffd")  # which PostgreSQL's text cannot hold
    return int(value) if isinstance(value, bool) else value


class _Transaction:
    def __init__(self, connection: _Connection) -> None:
        self._connection = connection

    def execute(self, query: str, values: Sequence[Any] = (), /) -> Rows:
        return self._connection.execute(_number_parameters(query), [*map(_adapt, values)])

    def executemany(self, query: str, rows: Iterable[Sequence[Any]], /) -> Rows:
        cursor = self._connection.cursor()
        adapted = [list(map(_adapt, row)) for row in rows]
        if adapted:
            cursor.executemany(_number_parameters(query), adapted)
        return cursor

    def lock(self, name: str) -> None:
        self.execute("SELECT pg_advisory_xact_lock(hashtextextended(?, 0))", [f"sandroom {name}"])


def _parse_url(url: str) -> dict[str, Any]:
    """Returns the connection options of a URL, with errors that never show its password.

    libpq's own errors quote the URL, and it takes what follows an @ in a password for the host.
    """
    with suppress(psycopg.Error, UnicodeError):
        parts = conninfo_to_dict(url)
        place = "".join(str(parts.get(name)) for name in ("host", "port", "dbname"))
        if url.startswith(("postgresql://", "postgres://")) and "@" not in place:
            return _OPTIONS | parts | {"client_encoding": "utf8"}
    raise StoreError(
        "SANDROOM_STORE is not a PostgreSQL URL.",
        "Write postgresql://USER:PASSWORD@HOST/DATABASE, with the password percent-encoded.",
    )


def _probe(options: dict[str, Any]) -> None:
    """Raises ConnectionTimeout if the server ignores a new connection. A refusal is an answer."""
    try:
        psycopg.connect(**options).close()
    except ConnectionTimeout:
        raise
    except psycopg.Error:
        pass


@contextmanager
def _committing(connection: _Connection, options: dict[str, Any]) -> Iterator[Transaction]:
    """Runs a transaction that has begun. An error closes the connection, which rolls it back."""
    connection.probe = partial(_probe, options)
    try:
        yield _Transaction(connection)
        if connection.execute("COMMIT").statusmessage != "COMMIT":
            raise psycopg.OperationalError("the transaction was rolled back")
    except BaseException:
        connection.close()
        raise
    finally:
        connection.probe = None


def _configure(connection: _Connection, options: dict[str, Any]) -> None:
    """Prepares a new connection, and creates or migrates the tables."""
    connection.adapters.register_loader("numeric", _PlainNumber)
    connection.execute(_BEGIN)
    with _committing(connection, options) as sql:
        sql.execute(f"SET LOCAL statement_timeout = '{_MIGRATION_TIMEOUT}s'")
        connection.statement_timeout = _MIGRATION_TIMEOUT
        sql.lock("format")
        if not sql.execute("SELECT to_regclass('store_format')").fetchone()[0]:
            sql.execute("CREATE TABLE store_format AS SELECT 0 AS version")
        (version,) = sql.execute("SELECT version FROM store_format").fetchone()
        if newest := migrate(sql, version, "SANDROOM_STORE", 'TEXT COLLATE "C"'):
            sql.execute("UPDATE store_format SET version = ?", [newest])
    connection.statement_timeout = _STATEMENT_TIMEOUT


def _is_about_another_pool(record: logging.LogRecord) -> bool:
    """Drops our pool's warnings. Callers get each failure as a StoreError, with no password."""
    return not any(
        isinstance(value, _Connection) or str(value).startswith(_POOL_NAME)
        for value in record.args or ()
    )


logging.getLogger("psycopg.pool").addFilter(_is_about_another_pool)


class Postgres:
    """Runs transactions on a small pool of connections, and on overflow connections beyond it."""

    is_shared = True

    def __init__(self, url: str) -> None:
        self._options: dict[str, Any] = _parse_url(url) | {
            "autocommit": True,
            "prepare_threshold": None,
            "cursor_factory": psycopg.RawCursor,
        }
        self._pool = ConnectionPool(
            name=_POOL_NAME,
            connection_class=_Connection,
            kwargs=self._options,
            configure=partial(_configure, options=self._options),
            min_size=0,
            max_size=_POOL_SIZE,
            timeout=_POOL_TIMEOUT,
            reconnect_timeout=0,  # the next transaction tries again, so none waits for a backoff
            num_workers=1,
            # The store may first be used at exit, when Python 3.12 cannot start the pool's threads.
            open=threading.main_thread().is_alive(),
        )
        weakref.finalize(self, self._pool.close, timeout=0)

    def _begin(self, cleanup: ExitStack) -> _Connection:
        """Begins a transaction on a pooled connection, or else on one opened just for it.

        Overflow keeps transactions that wait for a lock from starving a node's heartbeat. It also
        raises the real cause when connecting fails, where the pool would only time out.
        """
        with suppress(PoolTimeout, PoolClosed):
            connection = self._pool.getconn()
            cleanup.callback(self._pool.putconn, connection)
            try:
                connection.execute(_BEGIN)
                return connection
            except psycopg.Error as error:  # after a restart, all the pool's connections are dead
                connection.close()
                self._pool.drain()
                if isinstance(error, ConnectionTimeout):
                    raise
        connection = _Connection.connect(**self._options)
        cleanup.callback(connection.close)
        _configure(connection, self._options)
        connection.execute(_BEGIN)
        return connection

    @contextmanager
    def transaction(self, *, writes: bool = True, durable: bool = False) -> Iterator[Transaction]:
        try:
            with ExitStack() as cleanup, _committing(self._begin(cleanup), self._options) as sql:
                if durable:
                    sql.execute(_WAIT_FOR_DISK)
                yield sql
        except psycopg.Error as error:
            cause = str(error)
            if password := self._options.get("password"):
                cause = cause.replace(password, "***")
            cause = cause.partition("\n")[0].removesuffix(".")
            raise StoreError(
                f"The cluster's database failed: {cause:.300}.",
                "Try again. If it lasts, check PostgreSQL and SANDROOM_STORE.",
            ) from None

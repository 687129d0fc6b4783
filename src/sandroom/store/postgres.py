"""The store on PostgreSQL, which a cluster shares. It gives the answers that SQLite would."""

import itertools
import re
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from psycopg.abc import Buffer
from psycopg.adapt import Loader
from psycopg.conninfo import conninfo_to_dict
from psycopg.errors import ConnectionTimeout

from sandroom.api.errors import StoreError
from sandroom.store.migrations import migrate
from sandroom.store.sql import Rows, Transaction

_ANSWER_WITHIN = 2
_LONGEST_STATEMENT = 30
_SPARE_CONNECTIONS = 4
_OPTIONS = {"connect_timeout": _ANSWER_WITHIN, "application_name": "sandroom"}
# A node that freezes in a transaction must not keep its locks from the others.
_BEGIN = (
    "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '10s'; "
    f"SET LOCAL statement_timeout = '{_LONGEST_STATEMENT}s'"
)


class _PlainNumber(Loader):
    """For SUM, which would give a Decimal."""

    def load(self, data: Buffer) -> float:
        text = bytes(data)
        return float(text) if b"." in text else int(text)


class _Connection(psycopg.Connection[tuple[Any, ...]]):
    """psycopg would wait for ever on a server that has gone silent."""

    probe: Callable[[], None] | None = None  # tells a slow statement from a silent server

    def wait(self, gen: Any, *args: Any, **options: Any) -> Any:
        return super().wait(self._watched(gen), *args, **options)

    def _watched(self, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        heard = probed = time.monotonic()
        try:
            wanted = next(steps)
            while True:
                is_ready, now = (yield wanted), time.monotonic()
                if is_ready:
                    heard = probed = now
                elif now - heard > (_LONGEST_STATEMENT if self.probe else 0) + _ANSWER_WITHIN:
                    raise ConnectionTimeout("it does not answer")
                elif self.probe and now - probed > 0.5:
                    self.probe()
                    probed = time.monotonic() + _ANSWER_WITHIN
                wanted = steps.send(is_ready)
        except StopIteration as done:
            return done.value


def _numbered(query: str) -> bytes:
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", query).encode()


def _plain(value: object) -> object:
    if isinstance(value, str):
        return value.replace("\0", "\ufffd")  # which PostgreSQL's text cannot hold
    return int(value) if isinstance(value, bool) else value


class _Transaction:
    def __init__(self, connection: _Connection) -> None:
        self._connection = connection

    def execute(self, query: str, values: Sequence[Any] = (), /) -> Rows:
        return self._connection.execute(_numbered(query), [*map(_plain, values)])

    def executemany(self, query: str, rows: Iterable[Sequence[Any]], /) -> Rows:
        cursor = self._connection.cursor()
        if plain := [[*map(_plain, row)] for row in rows]:
            cursor.executemany(_numbered(query), plain)
        return cursor

    def lock(self, name: str) -> None:
        self.execute("SELECT pg_advisory_xact_lock(hashtextextended(?, 0))", [f"sandroom {name}"])


def _parsed(url: str) -> dict[str, Any]:
    """libpq's own complaints quote the URL, and it takes a password's rest for a host."""
    with suppress(psycopg.Error, UnicodeError):
        parts = conninfo_to_dict(url)
        place = "".join(str(parts.get(name)) for name in ("host", "port", "dbname"))
        if url.startswith(("postgresql://", "postgres://")) and "@" not in place:
            return _OPTIONS | parts | {"client_encoding": "utf8"}
    raise StoreError(
        "SANDROOM_STORE is not a PostgreSQL URL.",
        "Write postgresql://USER:PASSWORD@HOST/DATABASE, with the password percent-encoded.",
    )


def _close_all(connections: list[_Connection]) -> None:
    with suppress(IndexError):
        while True:
            connections.pop().close()


class Postgres:
    is_shared = True

    def __init__(self, url: str) -> None:
        self._options = _parsed(url)
        self._spare: list[_Connection] = []
        weakref.finalize(self, _close_all, self._spare)

    def _probe(self) -> None:
        try:
            psycopg.connect(**self._options).close()
        except ConnectionTimeout:
            raise
        except psycopg.Error:  # a refusal is an answer
            pass

    @contextmanager
    def _begun(self, connection: _Connection) -> Iterator[Transaction]:
        try:
            connection.probe = None
            connection.execute(_BEGIN)
            connection.probe = self._probe
            yield _Transaction(connection)
            if connection.execute("COMMIT").statusmessage != "COMMIT":
                raise psycopg.OperationalError("the transaction was rolled back")
        except BaseException:
            connection.close()
            raise
        finally:
            connection.probe = None

    def _connect(self) -> _Connection:
        connection = _Connection.connect(
            **self._options,
            autocommit=True,
            prepare_threshold=None,
            cursor_factory=psycopg.RawCursor,
        )
        connection.adapters.register_loader("numeric", _PlainNumber)
        with self._begun(connection) as sql:
            sql.lock("format")
            if not sql.execute("SELECT to_regclass('store_format')").fetchone()[0]:
                sql.execute("CREATE TABLE store_format AS SELECT 0 AS version")
            (version,) = sql.execute("SELECT version FROM store_format").fetchone()
            if newest := migrate(sql, version, "SANDROOM_STORE", 'TEXT COLLATE "C"'):
                sql.execute("UPDATE store_format SET version = ?", [newest])
        return connection

    def _take(self) -> _Connection:
        """A spare connection may be from before a restart of the server."""
        try:
            (connection := self._spare.pop()).execute("")
        except IndexError:
            return self._connect()
        except psycopg.Error as error:
            connection.close()
            _close_all(self._spare)
            if isinstance(error, ConnectionTimeout):
                raise
            return self._connect()
        return connection

    @contextmanager
    def transaction(self, *, writes: bool = True) -> Iterator[Transaction]:
        try:
            with self._begun(connection := self._take()) as sql:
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
        if len(self._spare) < _SPARE_CONNECTIONS:
            self._spare.append(connection)
        else:
            connection.close()

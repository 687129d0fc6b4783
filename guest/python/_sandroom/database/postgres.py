"""PostgreSQL, as a child of the driver."""

import os
import re
import signal
import threading
import time
from contextlib import closing, suppress
from typing import Any

from _sandroom.database import CLUSTER, postgres_values
from _sandroom.database import postgres_wire as protocol
from _sandroom.database.session import (
    Engine,
    Events,
    Failure,
    Params,
    ResultHeader,
    Session,
    first_word,
    rolled_back,
)
from _sandroom.database.values import Convert

_RECOVERY_SECONDS = 20
_REAP_SECONDS = 2
_NOT_CODE = (
    r"""(?s)\b[eE]'(?:[^'\\]++|\\.|'')*+'|'[^']*+'|"[^"]*+"|--[^\n]*+|/\*.*?\*/"""
    r"|(?<![\w$])(\$\w*\$).*?\1"
)
_WRITES = ("insert", "update", "delete", "merge")
_TYPE = """SELECT typname, typbasetype, CASE WHEN typinput = 'array_in'::regproc AND typdelim = ','
THEN typelem END FROM pg_catalog.pg_type WHERE oid = $1"""
_POSITIONS = """SELECT pg_catalog.pg_current_wal_insert_lsn(), pg_catalog.pg_current_wal_lsn(),
(pg_catalog.pg_current_wal_lsn() - redo_lsn)::pg_catalog.int8
FROM pg_catalog.pg_control_checkpoint()"""
_SHORT_LOG = 16 << 10  # bytes, which a fork replays in a few milliseconds
_UNLOGGED = """SELECT relname FROM pg_catalog.pg_class
WHERE relpersistence = 'u' AND relkind = 'r' ORDER BY 1 LIMIT 10"""
_SEQUENCES = "SELECT 1 FROM pg_catalog.pg_sequence LIMIT 1"
# Between two statements of a pipeline a backend is "idle", but does not wait for its client.
_BUSY = """SELECT 1 FROM pg_catalog.pg_stat_activity
WHERE (state IN ('active', 'fastpath function call') OR wait_event IS DISTINCT FROM 'ClientRead')
AND client_addr IS NOT NULL LIMIT 1"""


def is_script(sql: str) -> bool:
    if ";" not in sql.rstrip("; \t\r\n"):
        return False
    return ";" in re.sub(_NOT_CODE, " ", sql).rstrip("; \t\r\n")


def _is_ready() -> bool:
    with suppress(FileNotFoundError), open(f"{CLUSTER}/postmaster.pid", "rb") as file:
        return b"\nready" in file.read()
    return False


def _wait_until_reaped(backend: int) -> None:
    """PostgreSQL learns of a crash as it reaps the backend, and then ends every connection.

    So a connection that was opened before that would be lost too.
    """
    deadline = time.monotonic() + _REAP_SECONDS
    while os.path.exists(f"/proc/{backend}") and time.monotonic() < deadline:
        time.sleep(0.002)


def _exit_with(postmaster: int) -> None:
    """Ends this process when PostgreSQL ends, so that the host starts both again."""
    os.waitpid(postmaster, 0)
    os._exit(1)


class Postgres(Engine):
    def __init__(self, programs: str, postmaster: int, page_size: int) -> None:
        self.programs = programs
        self.largest_row = 2 * page_size + 65536  # bytea comes as hex
        self._types = postgres_values.built_in_types()
        threading.Thread(target=_exit_with, args=[postmaster]).start()
        while not _is_ready():
            time.sleep(0.001)
        self._first = [self._connect()]
        self.version = self._first[0].rows("SHOW server_version")[0][0].split()[0]

    def _connect(self) -> "PostgresSession":
        deadline = time.monotonic() + _RECOVERY_SECONDS
        while True:
            try:
                return PostgresSession(self)
            except Failure as failure:  # after one backend has crashed, all start again
                if failure.sqlstate not in ("57P03", "08006") or time.monotonic() > deadline:
                    raise
            time.sleep(0.02)

    def connect(self) -> "PostgresSession":
        with suppress(IndexError):
            if not (session := self._first.pop()).is_lost():
                return session
        return self._connect()

    def type_of(self, oid: int) -> tuple[str, Convert]:
        """Returns a type's name and converter. One that is not yet committed is read as text."""
        if oid not in self._types:
            with suppress(Failure), closing(PostgresSession(self)) as session:
                for name, base, element in session.rows(_TYPE, str(oid)):
                    if element:
                        self._types[oid] = postgres_values.array_of(self.type_of(element))
                    else:
                        self._types[oid] = name, self.type_of(base)[1] if base else str
        return self._types.get(oid, ("", str))


class PostgresSession(Session):
    def __init__(self, engine: Postgres) -> None:
        self.engine = engine
        self._connection = protocol.Connection(engine.largest_row)
        self._awaits_sync = False
        self._settled_at = ""
        self._unlogged: list[str] = []

    @property
    def in_transaction(self) -> bool:
        return self._connection.status != b"I"

    def is_lost(self) -> bool:
        return self._connection.has_hung_up()

    def interrupt(self, by_force: bool) -> None:
        os.kill(
            self.child_pid or self._connection.pid, signal.SIGTERM if by_force else signal.SIGINT
        )

    def close(self) -> None:
        """Returns when the server has let go of its locks."""
        was_lost = self.is_lost()
        with suppress(Failure):
            self._connection.send(protocol.message(b"X"))
            while True:
                self._connection.receive()
        self._connection.close()
        if was_lost:
            _wait_until_reaped(self._connection.pid)

    def run(self, sql: str, params: Params, row_limit: int = 0, streams: bool = False) -> Events:
        if isinstance(params, dict) and params:
            raise Failure("42P02", "PostgreSQL has no named parameters.", "Use $1, and a list.")
        word = first_word(sql)
        if self._connection.status == b"E" and word in ("commit", "end", "prepare"):
            self.rows("ROLLBACK")
            raise rolled_back()
        is_simple = not (params or streams) and is_script(sql)
        must_finish = is_simple or not row_limit or (word in _WRITES and not streams)
        self._awaits_sync = not is_simple
        if is_simple:
            self._connection.send(protocol.message(b"Q", sql.encode(), b"\0"))
        else:
            request = protocol.prepare(sql, list(map(postgres_values.parameter, params)))
            self._connection.send(
                request + protocol.execute(0 if must_finish else row_limit) + protocol.FLUSH
            )
        try:
            yield from self._results(must_finish, row_limit if streams else 0)
        except Failure as failure:
            with suppress(Failure):
                self._finish()
            if failure.sqlstate == "42601" and params and "$1" not in sql:
                failure.hint = "PostgreSQL's placeholders are $1, $2 and so on."
            raise
        except BaseException:
            self._finish()
            raise

    def _sync(self) -> None:
        if self._awaits_sync:
            self._awaits_sync = False
            self._connection.send(protocol.SYNC)

    def _finish(self) -> None:
        """Skips to the end of the statement, whose commit can still fail."""
        self._sync()
        failures = []
        while (received := self._connection.receive())[0] != b"Z":
            if received[0] == b"E":
                failures.append(protocol.read_failure(received[1]))
        if failures:
            raise failures[0]

    def _results(self, must_finish: bool, rows_a_page: int) -> Events:
        readers: list[Convert] | None = None
        while (received := self._connection.receive())[0] != b"Z":
            kind, body = received
            if kind == b"D" and readers is not None:  # DataRow
                texts = zip(readers, protocol.read_row(body), strict=True)
                yield [None if text is None else read(text) for read, text in texts]
            elif kind == protocol.OVERSIZED_ROW:
                yield None
            elif kind == b"T":  # RowDescription
                columns = protocol.read_columns(body)
                types = [self.engine.type_of(oid) for _, oid in columns]
                readers = [read for _, read in types]
                yield ResultHeader(
                    [name for name, _ in columns], [name for name, _ in types], must_finish
                )
            elif kind == b"C":  # CommandComplete
                self._sync()
                if readers is None:
                    count = body[:-1].rpartition(b" ")[2]
                    yield ResultHeader([], [], must_finish)
                    yield int(count) if count.isdigit() else 0
                readers = None
            elif kind == b"s" and rows_a_page:  # PortalSuspended
                self._connection.send(protocol.execute(rows_a_page) + protocol.FLUSH)
            elif kind in b"sI":  # PortalSuspended or EmptyQueryResponse
                self._sync()
            elif kind == b"E":
                raise protocol.read_failure(body)
            elif kind == b"G":  # COPY FROM STDIN
                self._connection.send(protocol.message(b"f", b"load a file with seed()\0"))
            elif kind == b"H":  # COPY TO STDOUT
                readers = [str]
                yield ResultHeader(["line"], ["text"], True)
            elif kind == b"d":  # CopyData
                yield [body.decode().removesuffix("\n")]

    def load_sql(self, path: str, encoding: str | None = None) -> int:
        from _sandroom.database.postgres_seeds import load_sql

        load_sql(self, self.engine.programs, path, encoding)
        return 0

    def load_csv(self, path: str, table: str, **options: Any) -> int:
        from _sandroom.database.postgres_seeds import load_csv

        return load_csv(self, path, table, options)

    def settle(self) -> dict[str, Any]:
        """Leaves a fork little log to replay.

        A short log stays, since a checkpoint would change whole tables' files for a few rows.
        But a sequence is logged 32 values ahead, so a fork that replayed it would skip those.
        """
        inserted, written, to_replay = self.rows(_POSITIONS)[0]
        if inserted != self._settled_at:
            self._unlogged = [name for (name,) in self.rows(_UNLOGGED)]
            if inserted != written or to_replay > _SHORT_LOG or self.rows(_SEQUENCES):
                self.rows("CHECKPOINT")
                inserted, written, _ = self.rows(_POSITIONS)[0]
            self._settled_at = inserted
        settings = os.stat(f"{CLUSTER}/postgresql.auto.conf")
        stamp = f"{inserted} {settings.st_ino} {settings.st_mtime_ns}"
        # A commit that is still only in memory could reach the files without moving the stamp.
        return {"stamp": stamp if inserted == written else None, "unlogged": self._unlogged}

    def set_password(self, verifier: str) -> None:
        self.rows(f"BEGIN READ WRITE; ALTER ROLE postgres PASSWORD '{verifier}'; COMMIT")

    def is_busy(self) -> bool:
        """Whether a statement of an outside client is running."""
        return bool(self.rows(_BUSY))

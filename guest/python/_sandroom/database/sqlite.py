"""SQLite, in the driver's own process."""

import math
import re
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from _sandroom.database import FOLDER, values
from _sandroom.database.session import (
    Engine,
    Events,
    Failure,
    Params,
    ResultHeader,
    Session,
    first_word,
    quoted,
)

_LOCK_SECONDS = 5
_TOKEN = re.compile(r"""(?s)'[^']*'?|"[^"]*"?|`[^`]*`?|\[[^\]]*\]?|--[^\n]*|/\*.*?(?:\*/|\Z)|;""")
_WRITES = ("insert", "update", "delete", "replace")
# The first key that is in the error's name or message decides.
_SQLSTATES = {
    "SQLITE_CONSTRAINT_UNIQUE": "23505",
    "SQLITE_CONSTRAINT_PRIMARYKEY": "23505",
    "SQLITE_CONSTRAINT_NOTNULL": "23502",
    "SQLITE_CONSTRAINT_FOREIGNKEY": "23503",
    "SQLITE_CONSTRAINT_CHECK": "23514",
    "SQLITE_CONSTRAINT": "23000",
    "SQLITE_BUSY_SNAPSHOT": "40001",
    "SQLITE_BUSY": "55P03",
    "SQLITE_LOCKED": "55P03",
    "SQLITE_INTERRUPT": "57014",
    "SQLITE_FULL": "53100",
    "SQLITE_TOOBIG": "54000",
    "SQLITE_MISMATCH": "42804",
    "SQLITE_READONLY": "25006",
    "SQLITE_CANTOPEN": "58P01",
    "SQLITE_IOERR": "58030",
    "no such table": "42P01",
    "no such column": "42703",
    "has no column": "42703",
    "no such function": "42883",
    "already exists": "42P07",
    "syntax error": "42601",
    "incomplete input": "42601",
    "unrecognized token": "42601",
    "one statement at a time": "42601",
    "binding": "42P02",
    "overflow": "22003",
    "malformed JSON": "22P02",
    "no transaction is active": "25P01",
    "within a transaction": "25001",
}


def split(script: str) -> Iterator[str]:
    start = 0
    for token in _TOKEN.finditer(script):
        if token[0] == ";" and sqlite3.complete_statement(part := script[start : token.end()]):
            start = token.end()
            if first_word(part):
                yield part
    if first_word(script[start:]):
        yield script[start:]


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        described = f"{getattr(error, 'sqlite_errorname', '')} {error}"
        sqlstate = next((code for key, code in _SQLSTATES.items() if key in described), "42000")
        raise Failure(sqlstate, str(error)) from None
    except OverflowError:
        raise Failure("22003", "SQLite's integers have 64 bits.", "Store it as text.") from None


def _text(data: bytes) -> str | bytes:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def _read(value: Any) -> Any:
    if isinstance(value, int):
        return values.integer(value)
    if isinstance(value, float):
        return values.real(value)
    return values.binary(value) if isinstance(value, bytes) else value


def _parameter(value: Any) -> Any:
    tag, inner = values.untag(value) if isinstance(value, dict) else ("", value)
    if isinstance(inner, list | dict):
        raise Failure("0A000", "SQLite has no arrays or structs.", "Pass JSON text.")
    if tag == "float":
        inner = float(inner)
        if math.isnan(inner):
            raise Failure("22003", "SQLite would turn NaN into NULL.", "Pass None, or text.")
    if tag == "bigint":
        inner = int(inner) if len(inner) < 21 else 2**63
    if isinstance(inner, int) and not -(2**63) <= inner < 2**63:
        raise Failure("22003", "SQLite's integers have 64 bits.", "Pass it as text.")
    return inner.replace("T", " ") if tag == "timestamp" else inner  # as datetime() writes it


class Sqlite(Engine):
    version = sqlite3.sqlite_version

    def __init__(self) -> None:
        # One connection stays open, since the last to close would rewrite the files.
        self._idle = self.connect()
        self._idle.rows("PRAGMA journal_mode = WAL")
        self._idle.rows("PRAGMA schema_version")

    def connect(self) -> "SqliteSession":
        return SqliteSession()


class SqliteSession(Session):
    def __init__(self) -> None:
        with _translated():
            self._db = sqlite3.connect(f"{FOLDER}/main.sqlite", 0.05, isolation_level=None)
        self._db.text_factory = _text
        self.rows("PRAGMA synchronous = OFF")

    @property
    def in_transaction(self) -> bool:
        return self._db.in_transaction

    def interrupt(self, by_force: bool) -> None:
        self._db.interrupt()

    def close(self) -> None:
        self._db.close()

    def _execute(self, sql: str, params: Params) -> sqlite3.Cursor:
        """Waits for a lock in short steps, since SQLite's own wait cannot be interrupted."""
        deadline = time.monotonic() + _LOCK_SECONDS
        while True:
            self.check_stopping()
            try:
                return self._db.execute(sql, params)
            except sqlite3.OperationalError as error:
                is_busy = getattr(error, "sqlite_errorname", "") == "SQLITE_BUSY"
                if not is_busy or time.monotonic() > deadline:
                    raise
            time.sleep(0.005)

    def run(self, sql: str, params: Params, row_limit: int = 0, streams: bool = False) -> Events:
        if isinstance(params, dict):
            params = {name: _parameter(value) for name, value in params.items()}
        else:
            params = list(map(_parameter, params))
        statements = [sql] if params else list(split(sql))
        *earlier, last = statements or [""]
        with _translated():
            for statement in earlier:
                for _ in self._execute(statement, []):
                    pass
            changes = self._db.total_changes
            with closing(self._execute(last, params)) as cursor:
                columns = [column[0] for column in cursor.description or ()]
                yield ResultHeader(columns, [""] * len(columns), first_word(last) in _WRITES)
                for row in cursor:
                    yield list(map(_read, row))
            if not columns and self._db.total_changes != changes:
                yield self._db.execute("SELECT changes()").fetchone()[0]

    def settle(self) -> dict[str, Any]:
        if self._has_log():
            self.rows("PRAGMA wal_checkpoint(TRUNCATE)")
        return super().settle()

    def _has_log(self) -> bool:
        return bool(self.rows("PRAGMA wal_checkpoint(PASSIVE)")[0][1] > 0)

    def load_sql(self, path: str, encoding: str | None = None) -> int:
        from _sandroom.database.seed_files import read_script

        self.run_file(text := read_script(path, encoding), split(text))
        return 0

    def load_csv(self, path: str, table: str, **options: Any) -> int:
        from _sandroom.database import sqlite_seeds
        from _sandroom.database.csv_file import CsvFile

        self.rows("BEGIN IMMEDIATE")
        types = self.rows("SELECT name, type FROM pragma_table_info(?)", table.rpartition(".")[2])
        existing = {column: sqlite_seeds.declared(type) for column, type in types}
        file = CsvFile(path, options, table, existing, self.check_stopping)
        name = quoted(*table.split("."))
        if not existing:
            self.rows(f"CREATE TABLE {name} ({file.definition(sqlite_seeds.type_of)})")
        columns = ", ".join(map(quoted, file.names))
        insert = f"INSERT INTO {name} ({columns}) VALUES ({', '.join('?' * len(file.names))})"
        with _translated():
            count = self._db.executemany(insert, sqlite_seeds.typed_rows(file)).rowcount
        self.rows("COMMIT")
        return count

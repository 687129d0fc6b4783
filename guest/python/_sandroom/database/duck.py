"""DuckDB, in the driver's own process."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import duckdb

from _sandroom.database import FOLDER, duck_values
from _sandroom.database.seed_files import read_script
from _sandroom.database.session import (
    Engine,
    Events,
    Failure,
    Params,
    ResultHeader,
    Session,
    first_word,
    quoted,
    rolled_back,
)

_BATCH = 256
_COUNTING = {"INSERT", "UPDATE", "DELETE", "MERGE_INTO", "COPY", "CREATE", "EXECUTE"}
# The first pattern that matches the error's message decides.
_SQLSTATES = {
    r"^Constraint.*(?i:duplicate key|unique constraint)": "23505",
    r"^Constraint.*NOT NULL": "23502",
    r"^Constraint.*foreign key": "23503",
    r"^Constraint.*CHECK": "23514",
    r"^Constraint": "23000",
    r"^(Parser|Syntax)": "42601",
    r"^Catalog.*(Table|View) with name .* does not exist": "42P01",
    r"^Catalog.*Function with name|^Binder.*No function matches": "42883",
    r"^Catalog.*already exists": "42P07",
    r"^Binder.*(Referenced column|does not have a column)": "42703",
    r"^(Catalog|Binder)": "42000",
    r"^Transaction.*is aborted": "25P02",
    r"^Transaction.*no transaction is active": "25P01",
    r"^Transaction.*within a transaction": "25001",
    r"No space left": "53100",
    r"^Transaction.*(?i:conflict|constraint)": "40001",
    r"^Out of Memory": "53200",
    r"(?i:division by zero)": "22012",
    r"^Out of Range": "22003",
    r"^Conversion": "22P02",
    r"^Invalid Input.*(?i:parameter)": "42P02",
    r"^Invalid Input": "22000",
    r"^(?i:interrupt)": "57014",
    r"^IO.*No files found": "58P01",
    r"^IO": "58030",
    r"^Not implemented": "0A000",
    r"^Dependency": "2BP01",
}


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except duckdb.FatalException:
        os._exit(1)  # it refuses all work until the host has started it again
    except duckdb.Error as error:
        text = str(error).partition("\n\nLINE ")[0]
        found = (code for pattern, code in _SQLSTATES.items() if re.search(pattern, text))
        raise Failure(next(found, "XX000"), text) from None


def _without_semicolon(sql: str) -> str:
    """Lets a statement be a subquery, even if a comment follows its semicolon."""
    data = sql.encode()
    tokens = duckdb.tokenize(sql) if ";" in sql.rstrip().removesuffix(";") else []
    ends = [start for start, _ in tokens if data[start : start + 1] == b";"]
    return data[: ends[-1]].decode() if ends else sql


class Duck(Engine):
    version = duckdb.__version__

    def __init__(self, memory: int) -> None:
        config: dict[str, Any] = {
            "threads": os.environ.get("OMP_NUM_THREADS", "1"),
            "autoinstall_known_extensions": False,  # the room has no network
            "python_enable_replacements": False,
        }
        if memory:
            config["memory_limit"] = f"{memory // 2}B"
        self._db = duckdb.connect(f"{FOLDER}/sandroom.duckdb", config=config)
        self._db.execute("SET GLOBAL TimeZone = 'UTC'")

    def connect(self) -> "DuckSession":
        return DuckSession(self._db.cursor())


class DuckSession(Session):
    def __init__(self, connection: Any) -> None:
        self._db = connection
        self._has_begun = False

    @property
    def in_transaction(self) -> bool:
        return self._has_begun

    def interrupt(self, by_force: bool) -> None:
        self._db.interrupt()

    def close(self) -> None:
        self._db.close()

    def _control_transaction(self, sql: str) -> None:
        word = first_word(sql)
        if word in ("commit", "end") and self._has_begun:
            try:
                self._db.execute("SELECT 1").fetchall()
            except duckdb.TransactionException:  # COMMIT would roll back and say nothing
                self._control_transaction("ROLLBACK")
                raise rolled_back() from None
        self._has_begun = word in ("begin", "start")
        self._db.execute(sql).fetchall()

    def run(self, sql: str, params: Params, row_limit: int = 0, streams: bool = False) -> Events:
        with _translated():
            if isinstance(params, dict):
                params = {name: duck_values.parameter(value) for name, value in params.items()}
            else:
                params = list(map(duck_values.parameter, params))
            statements = self._db.extract_statements(sql)
            if len(statements) > 1 and params:
                raise Failure("42601", "A script cannot have parameters.", "Send one statement.")
            for statement in statements:
                self.check_stopping()
                if statement.type.name == "TRANSACTION":
                    self._control_transaction(statement.query)
                elif statement is not statements[-1]:
                    self._db.execute(statement.query).complete()
                else:
                    yield from self._result(statement, params)

    def _result(self, statement: Any, params: Params) -> Events:
        """A relation of a SELECT has not run yet. Any other holds what its statement returned."""
        relation = self._db.sql(_without_semicolon(statement.query), params=params or None)
        is_lazy, may_count = statement.type.name == "SELECT", statement.type.name in _COUNTING
        if relation is None or (relation.columns == ["Success"] and not (is_lazy or may_count)):
            return
        if relation.columns == ["Count"] and may_count:
            yield sum(count for (count,) in relation.fetchall())
            return
        casts, readers = zip(*map(duck_values.plan, relation.types), strict=True)
        yield ResultHeader(relation.columns, list(map(str, relation.types)), may_count)
        cast = relation.project(", ".join(f"CAST(#{n} AS {to})" for n, to in enumerate(casts, 1)))
        rows = self._fetched(cast.sql_query(), params) if is_lazy else cast.iter_rows()
        try:
            for row in rows:
                self.check_stopping()
                yield [read(value) for read, value in zip(readers, row, strict=True)]
        finally:
            self._db.abort()

    def _fetched(self, sql: str, params: Params) -> Iterator[tuple[Any, ...]]:
        """A relation's own iterator would compute every row first."""
        self._db.execute(sql, params or None)
        while rows := self._db.fetchmany(_BATCH):
            yield from rows

    def settle(self) -> dict[str, Any]:
        if os.path.exists(f"{FOLDER}/sandroom.duckdb.wal"):
            with suppress(Failure):  # while others write; the fork then replays the log
                self.rows("CHECKPOINT")
        return super().settle()

    def load_sql(self, path: str, encoding: str | None = None) -> int:
        with _translated():
            statements = self._db.extract_statements(text := read_script(path, encoding))
        self.run_file(text, (statement.query for statement in statements))
        return 0

    def _columns_of(self, name: str) -> dict[str, str]:
        """Gives each column's type, or nothing if there is no such table."""
        with suppress(duckdb.CatalogException):
            relation = self._db.sql(f"FROM {name}")
            return dict(zip(relation.columns, map(str, relation.types), strict=True))
        return {}

    def _count(self, sql: str) -> int:
        return int(self._db.execute(sql).fetchall()[0][0])

    def load_csv(self, path: str, table: str, **options: Any) -> int:
        from _sandroom.database import duck_seeds
        from _sandroom.database.csv_file import CsvFile

        name = quoted(*table.split("."))
        with _translated():
            types = self._columns_of(name)
            existing = {column: duck_seeds.declared(type) for column, type in types.items()}
            file = CsvFile(path, options, table, existing, self.check_stopping)
            self.rows("BEGIN")
            if not existing:
                self.rows(f"CREATE TABLE {name} ({file.definition(duck_seeds.type_of)})")
            columns = ", ".join(map(quoted, file.names))
            how = "FORMAT csv, HEADER, AUTO_DETECT false, DELIMITER ',', QUOTE '\"', ESCAPE '\"'"
            count = self._count(f"COPY {name} ({columns}) FROM '{file.rewritten()}' ({how})")
            self.rows("COMMIT")
            return count

    def load_parquet(self, path: str, table: str) -> int:
        name = quoted(*table.split("."))
        with _translated():
            start = (
                f"INSERT INTO {name} BY NAME"
                if self._columns_of(name)
                else f"CREATE TABLE {name} AS"
            )
            return self._count(f"{start} FROM read_parquet('{path}')")

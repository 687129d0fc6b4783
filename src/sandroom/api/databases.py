"""What a database room takes and gives back."""

from pathlib import PurePath
from typing import Any, Literal, TypedDict

from msgspec import Struct

from sandroom.api.errors import InvalidRequestError, SandroomError, suggestion
from sandroom.api.results import Enforced, State, StoppedBy
from sandroom.api.specs import checked

EngineName = Literal["postgres", "sqlite", "duckdb"]
SeedFormat = Literal["sql", "csv", "parquet"]
DecimalMark = Literal[".", ","]
DateOrder = Literal["dmy", "mdy", "ymd"]
ColumnType = Literal["text", "integer", "number", "boolean", "date", "timestamp"]
_ENGINES: dict[str, EngineName] = {"postgres": "postgres", "sqlite": "sqlite", "duckdb": "duckdb"}
_FORMATS: dict[str, SeedFormat] = {"sql": "sql", "csv": "csv", "tsv": "csv", "parquet": "parquet"}
_OTHER_NAMES = {"postgresql": "postgres", "sqlite3": "sqlite"}


def engine_name(stated: str) -> EngineName:
    if name := _ENGINES.get(_OTHER_NAMES.get(stated.lower(), stated.lower())):
        return name
    raise InvalidRequestError(
        f"There is no database engine {stated!r:.80}.", suggestion(stated, _ENGINES)
    )


class SeedOptions(TypedDict, total=False):
    """How to read a seed file. SQL takes only `encoding`, and Parquet takes none.

    What is left out is detected from the file.

    Attributes:
        encoding: The encoding of a CSV or SQL seed, such as `"cp1252"`. The default is UTF-8.
        delimiter: The character between a CSV seed's fields.
        skip: The number of lines to skip above its header.
        skip_footer: The number of rows to skip at its end.
        header: Whether its first row names the columns.
        columns: Names for its columns. An empty name leaves that column out.
        fill: Whether to fill its short rows with NULLs.
        trim: Whether to drop the spaces around its unquoted fields, which is the default.
        decimal: The decimal mark of its numbers.
        date_order: The order of day, month and year in its dates.
        null: More values that mean NULL.
        types: The types of its columns, by name. Among several seeds, write a name as
            `"table.column"`.
    """

    encoding: str | None
    delimiter: str | None
    skip: int | None
    skip_footer: int | None
    header: bool | None
    columns: list[str] | None
    fill: bool | None
    trim: bool | None
    decimal: DecimalMark | None
    date_order: DateOrder | None
    null: list[str] | None
    types: dict[str, ColumnType] | None


def seed_format(path: PurePath, stated: object) -> SeedFormat:
    name = path.suffix[1:] if stated is None else checked("format", stated, str)
    if name.lower() not in _FORMATS:
        raise InvalidRequestError(
            f"{path.name} is not SQL, CSV or Parquet by its {'format' if stated else 'name'}.",
            'Pass format="sql", "csv" or "parquet".',
        )
    return _FORMATS[name.lower()]


def seed_options_for(format: SeedFormat) -> list[str]:
    return {"csv": list(SeedOptions.__annotations__), "sql": ["encoding"], "parquet": []}[format]


class DatabaseError(SandroomError):
    """A SQL statement failed.

    Attributes:
        sqlstate: The error's SQLSTATE. It uses PostgreSQL's codes, whatever the engine.
        stopped_by: The limit that stopped the statement, such as `"timeout"`, or `None`.
    """

    code = "database_error"
    default_hint = "Correct the statement and try again."

    def __init__(
        self,
        message: str,
        hint: str = "",
        sqlstate: str = "XX000",
        stopped_by: StoppedBy | None = None,
    ) -> None:
        super().__init__(message, hint)
        self.sqlstate = sqlstate
        self.stopped_by = stopped_by

    def __str__(self) -> str:
        return f"{self.message} (SQLSTATE {self.sqlstate})\nHint: {self.hint}"


class Interval(Struct, frozen=True):
    """A SQL interval that a `timedelta` cannot hold, since a month has no fixed length.

    Attributes:
        months, days, microseconds: Its three parts, which add up to the whole interval.
    """

    months: int = 0
    days: int = 0
    microseconds: int = 0


class DatabaseInfo(Struct, frozen=True, kw_only=True):
    id: str  # also that of its room
    engine: EngineName
    version: str
    state: State
    enforced: Enforced
    warnings: tuple[str, ...] = ()  # what did not carry over into a fork


class Page(Struct, frozen=True, kw_only=True):
    """Rows, with values in the JSON form of api/database_values.py."""

    columns: list[str] = []
    types: list[str] = []
    rows: list[list[Any]] = []
    rowcount: int = 0
    truncated: bool = False
    cursor: str | None = None  # where to fetch the rest of a stream


class Rows(Struct, frozen=True, kw_only=True):
    """The result of a SQL statement, or of the last one in a script.

    Attributes:
        columns: The columns' names.
        types: The columns' types as the engine names them. In SQLite they are empty strings.
        rows: The rows, each as a tuple of Python values.
        rowcount: The number of rows that were changed, or else that were read.
        truncated: Whether rows were left out, past `max_rows` or `limits.output`.
    """

    columns: list[str]
    types: list[str]
    rows: list[tuple[Any, ...]]
    rowcount: int
    truncated: bool

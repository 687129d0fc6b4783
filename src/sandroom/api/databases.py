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
    """How to read a seed file. SQL takes only `encoding`, and Parquet takes none."""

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
    """A statement failed. `sqlstate` has PostgreSQL's codes, whatever the engine."""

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
    """An interval that a timedelta cannot hold, since a month has no fixed length."""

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
    """The result of a statement, or of the last one in a script."""

    columns: list[str]
    types: list[str]  # as the engine names them; empty strings in SQLite
    rows: list[tuple[Any, ...]]
    rowcount: int  # rows changed, or else rows read
    truncated: bool  # there were more than max_rows, or than fit in limits.output

"""Operations on database rooms. Values are in the JSON form of api/database_values.py."""

import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Annotated, Any, Self

from msgspec import Meta

from sandroom.api.databases import (
    ColumnType,
    DatabaseInfo,
    DateOrder,
    DecimalMark,
    Page,
    SeedFormat,
    SeedOptions,
    seed_format,
)
from sandroom.api.limits import Limits
from sandroom.api.operations.base import Operation, R
from sandroom.api.specs import Storage

MAX_ROWS = 10_000  # by default
RowCap = Annotated[int, Meta(ge=1, le=1_000_000)]
Name = Annotated[str, Meta(min_length=1, max_length=255)]
LineCount = Annotated[int, Meta(ge=0, le=100_000)]


class OnDatabase(Operation[R], frozen=True, kw_only=True):
    scope = "databases"
    database: str

    @property
    def room_id(self) -> str:
        return self.database


class Statement(OnDatabase[R], frozen=True, kw_only=True):
    sql: str
    params: list[Any] | dict[str, Any] | None = None
    connection: str | None = None  # otherwise the database's own
    max_rows: RowCap = MAX_ROWS
    timeout: float | str | None = None


class CreateDatabase(Operation[DatabaseInfo], frozen=True, kw_only=True):
    """Start an empty database in a room of its own: postgres, sqlite or duckdb."""

    scope, route = "databases", "POST /api/databases"
    status = 201
    starts_room = True
    placement = "best_node"
    retries_on_node_loss = True
    engine: str = "postgres"
    limits: Limits = Limits()
    storage: Storage | None = None
    wall: str | None = None

    def undo(self, result: DatabaseInfo) -> "CloseDatabase":
        return CloseDatabase(database=result.id)


class ListDatabases(Operation[list[DatabaseInfo]], frozen=True, kw_only=True):
    """List open databases, oldest first."""

    scope, route = "databases", "GET /api/databases"
    placement = "every_node"
    is_paged = True


class GetDatabase(OnDatabase[DatabaseInfo], frozen=True, kw_only=True):
    """Describe a database, without waking it."""

    route = "GET /api/databases/{database}"


class ForkDatabase(OnDatabase[DatabaseInfo], frozen=True, kw_only=True):
    """Start a database with this one's limits and all that has been committed to it."""

    route = "POST /api/databases/{database}/fork"
    status = 201
    starts_room = True

    def undo(self, result: DatabaseInfo) -> "CloseDatabase":
        return CloseDatabase(database=result.id)


class CloseDatabase(OnDatabase[None], frozen=True, kw_only=True):
    """Destroy a database with its data."""

    route = "DELETE /api/databases/{database}"
    can_be_cancelled = False


class ExposeDatabase(OnDatabase[str], frozen=True, kw_only=True):
    """Open PostgreSQL on the host's loopback, and give its URL, which holds the password."""

    route = "PUT /api/databases/{database}/dsn"


class QueryDatabase(Statement[Page], frozen=True, kw_only=True):
    """Run SQL, and stop reading at `max_rows`. With `stream`, a cursor leads to the rest."""

    route = "POST /api/databases/{database}/query"
    stream: bool = False

    def undo(self, result: Page) -> "CloseCursor | None":
        return CloseCursor(database=self.database, cursor=result.cursor) if result.cursor else None


class ExecuteSql(Statement[Page], frozen=True, kw_only=True):
    """Run SQL to its end. Rows past `max_rows` are counted and dropped."""

    route = "POST /api/databases/{database}/execute"


class CancelSql(OnDatabase[None], frozen=True, kw_only=True):
    """Stop the statement that is running on one connection, or on every one."""

    route = "POST /api/databases/{database}/cancel"
    connection: str | None = None


class FetchRows(OnDatabase[Page], frozen=True, kw_only=True):
    """Read the next rows of a stream. The last page has no cursor."""

    route = "POST /api/databases/{database}/cursors/{cursor}"
    cursor: str
    max_rows: RowCap = MAX_ROWS
    timeout: float | str | None = None


class CloseCursor(OnDatabase[None], frozen=True, kw_only=True):
    """Drop the rest of a stream."""

    route = "DELETE /api/databases/{database}/cursors/{cursor}"
    can_be_cancelled = False
    cursor: str


class OpenConnection(OnDatabase[str], frozen=True, kw_only=True):
    """Open a connection with settings and temporary tables of its own, and give its id."""

    route = "POST /api/databases/{database}/connections"

    def undo(self, result: str) -> "CloseConnection":
        return CloseConnection(database=self.database, connection=result)


class CloseConnection(OnDatabase[None], frozen=True, kw_only=True):
    """Close a connection, which stops its statement and rolls its transaction back."""

    route = "DELETE /api/databases/{database}/connections/{connection}"
    can_be_cancelled = False
    connection: str


class BeginTransaction(OnDatabase[str], frozen=True, kw_only=True):
    """Begin a transaction, and give the id of its connection: by default a new one, just for it."""

    route = "POST /api/databases/{database}/transactions"
    connection: str | None = None

    def undo(self, result: str) -> "RollBackTransaction":
        return RollBackTransaction(database=self.database, connection=result)


class CommitTransaction(OnDatabase[None], frozen=True, kw_only=True):
    """Commit. It is an error if the engine rolled the transaction back instead."""

    route = "POST /api/databases/{database}/connections/{connection}/commit"
    can_be_cancelled = False
    connection: str


class RollBackTransaction(OnDatabase[None], frozen=True, kw_only=True):
    """Roll back, after stopping the statement that is running."""

    route = "POST /api/databases/{database}/connections/{connection}/rollback"
    can_be_cancelled = False
    connection: str


class UploadSeed(OnDatabase[str], frozen=True, kw_only=True):
    """Send the start of a file to load, or add to `upload`. Gives the upload's id."""

    route = "POST /api/databases/{database}/uploads"
    data: bytes
    upload: str | None = None

    def undo(self, result: str) -> "DropUpload":
        return DropUpload(database=self.database, upload=result)


class DropUpload(OnDatabase[None], frozen=True, kw_only=True):
    """Remove an upload without loading it."""

    route = "DELETE /api/databases/{database}/uploads/{upload}"
    can_be_cancelled = False
    upload: str


class SeedDatabase(OnDatabase[int], frozen=True, kw_only=True):
    """Load an upload and remove it. Gives the number of rows from CSV or Parquet."""

    route = "POST /api/databases/{database}/uploads/{upload}/seed"
    upload: str
    format: SeedFormat
    table: Name | None = None  # for CSV and Parquet; it is created if it is missing
    timeout: float | str | None = None
    encoding: Name | None = None  # by default, UTF-8; the options after it are for CSV alone
    delimiter: Annotated[str, Meta(pattern=r'^[^"\r\n]$', max_length=1)] | None = None
    skip: LineCount | None = None  # lines above the header
    skip_footer: LineCount | None = None  # rows below the data
    header: bool | None = None
    columns: list[str] | None = None  # names instead of the header's; "" leaves a column out
    fill: bool | None = None  # whether a short row gets NULLs
    trim: bool | None = None  # whether spaces around a field that has no quotes are dropped
    decimal: DecimalMark | None = None
    date_order: DateOrder | None = None
    null: list[str] | None = None  # values that mean NULL in any column
    types: dict[str, ColumnType] | None = None

    @classmethod
    def for_file(cls, path: PurePath, options: Mapping[str, Any]) -> Self:
        """The file's name gives the format and the table. The caller adds the two ids."""
        fields = {**options, "format": seed_format(path, options.get("format"))}
        if fields.get("table") is None and fields["format"] != "sql":
            fields["table"] = re.sub(r"\W+", "_", path.stem)
        if isinstance(fields.get("null"), str):
            fields["null"] = [fields["null"]]
        return cls(database="", upload="", **fields).validated()

    def stated_options(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in SeedOptions.__annotations__}
        return {name: value for name, value in options.items() if value is not None}

"""The interface that the store's SQLite and PostgreSQL backends share."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol


class Rows(Protocol):
    @property
    def rowcount(self) -> int: ...
    def fetchone(self) -> Any: ...
    def fetchall(self) -> list[Any]: ...
    def __iter__(self) -> Iterator[Any]: ...


class Transaction(Protocol):
    def execute(self, query: str, values: Sequence[Any] = (), /) -> Rows: ...
    def executemany(self, query: str, rows: Iterable[Sequence[Any]], /) -> Rows: ...
    def lock(self, name: str) -> None:
        """Takes a named lock, which is held until this transaction ends."""


class Sql(Protocol):
    """A database. Every use blocks, and is safe in any thread or process."""

    is_shared: bool  # whether other homes use it too, with concurrent writers

    def transaction(
        self, *, writes: bool = True, durable: bool = False
    ) -> AbstractContextManager[Transaction]:
        """With `durable`, the commit waits for the disk, so that a power cut cannot undo it."""


def where(**equal: object) -> tuple[str, list[object]]:
    """Builds a WHERE clause and its values, from the columns whose value is not None."""
    stated = {column: value for column, value in equal.items() if value is not None}
    return " AND ".join(f"{column} = ?" for column in stated) or "1 = 1", list(stated.values())


def distinct(sql: Transaction, table: str, column: str, **equal: object) -> list[str]:
    """Lists a column's values in order, with one look into an index for each.

    SELECT DISTINCT would read every row. The index must have `equal`'s columns, and then this one.
    """
    clause, values = where(**equal)
    least = f"SELECT MIN({column}) FROM {table} WHERE {clause}"
    query = (
        f"WITH RECURSIVE found (value) AS (SELECT ({least}) UNION ALL "
        f"SELECT ({least} AND {column} > value) FROM found WHERE value IS NOT NULL) "
        "SELECT value FROM found WHERE value IS NOT NULL"
    )
    return [value for (value,) in sql.execute(query, values * 2)]

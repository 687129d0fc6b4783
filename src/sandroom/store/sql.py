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
        """Others who ask for the name wait until this transaction ends."""


class Sql(Protocol):
    """Every use blocks, and may be from any thread or process."""

    is_shared: bool  # with other homes, and then writers run side by side

    def transaction(self, *, writes: bool = True) -> AbstractContextManager[Transaction]: ...


def where(**equal: object) -> tuple[str, list[object]]:
    stated = {column: value for column, value in equal.items() if value is not None}
    return " AND ".join(f"{column} = ?" for column in stated) or "1 = 1", list(stated.values())

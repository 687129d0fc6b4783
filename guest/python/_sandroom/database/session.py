"""The interface that every database engine implements, and what the engines share."""

import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from _sandroom.database import FOLDER

Params = list[Any] | dict[str, Any]
_FIRST_WORD = r"(?s)(?>(?:[\s;\ufeff]|--[^\n]*|/\*.*?\*/)*)(\w+|.?)"
_CLOCK_TICK = 0.02


class Failure(Exception):
    """An error to report to the host, with PostgreSQL's SQLSTATE code whatever the engine."""

    def __init__(self, sqlstate: str, message: str, hint: str = "") -> None:
        self.sqlstate, self.message, self.hint = sqlstate, message, hint

    def at_line(self, number: int) -> "Failure":
        return Failure(self.sqlstate, f"line {number}: {self.message}", self.hint)


class ResultHeader(NamedTuple):
    """The first event of a result."""

    columns: list[str]
    types: list[str]
    must_finish: bool  # stopping early would leave work undone, or uncounted


# A ResultHeader, its rows (None for one that is too large), and perhaps the number of rows changed.
Events = Generator[ResultHeader | list[Any] | int | None, None, None]


def first_word(sql: str) -> str:
    match = re.match(_FIRST_WORD, sql)
    return match[1].lower() if match else ""


def quoted(*names: str) -> str:
    return ".".join('"' + name.replace('"', '""') + '"' for name in names)


def rolled_back() -> Failure:
    return Failure(
        "40000",
        "The transaction was rolled back, not committed, because a statement in it had failed.",
        "Run the whole transaction again.",
    )


class Session(ABC):
    """One connection. Only `interrupt` is called from another thread."""

    stopping = False
    child_pid = 0  # of a program that runs a file for this session, which `interrupt` must signal

    @property
    @abstractmethod
    def in_transaction(self) -> bool: ...

    @abstractmethod
    def run(self, sql: str, params: Params, row_limit: int = 0, streams: bool = False) -> Events:
        """The caller wants `row_limit` rows, or that many a page if it streams; 0 is all."""

    @abstractmethod
    def interrupt(self, by_force: bool) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def load_sql(self, path: str, encoding: str | None = None) -> int: ...

    @abstractmethod
    def load_csv(self, path: str, table: str, **options: Any) -> int: ...

    def load_parquet(self, path: str, table: str) -> int:
        raise NotImplementedError

    def is_lost(self) -> bool:
        return False

    def check_stopping(self) -> None:
        if self.stopping:
            raise Failure("57014", "The statement was cancelled.")

    def rows(self, sql: str, *params: Any) -> list[list[Any]]:
        return [event for event in self.run(sql, list(params)) if isinstance(event, list)]

    def settle(self) -> dict[str, Any]:
        """Flushes the data before a fork. The returned stamp changes whenever the data does."""
        files = []
        for folder, _, names in os.walk(FOLDER):
            for path in sorted(f"{folder}/{name}" for name in names if not name.endswith("-shm")):
                with suppress(FileNotFoundError):
                    info = os.lstat(path)
                    files.append((path, info.st_size, info.st_mtime_ns))
        # A write in the same tick of the clock would leave a file's time as it is.
        if any(time.time() - modified / 1e9 < _CLOCK_TICK for _, _, modified in files):
            time.sleep(_CLOCK_TICK)
        return {"stamp": repr(files) if len(files) < 100 else None}

    def run_file(self, text: str, statements: Iterable[str]) -> None:
        """Runs a script as one transaction, unless it has its own. A failure closes the session."""
        statements, position = list(statements), 0
        unwrappable = {"begin", "start", "vacuum", "checkpoint", "attach"}
        is_wrapped = unwrappable.isdisjoint(map(first_word, statements))
        if is_wrapped:
            self.rows("BEGIN")
        for statement in statements:
            position = max(text.find(statement.strip(), position), position)
            try:
                for _ in self.run(statement, []):
                    pass
            except Failure as failure:
                raise failure.at_line(text.count("\n", 0, position) + 1) from None
            position += len(statement.strip())
        if self.in_transaction and not is_wrapped:
            raise Failure("25001", "The file ends inside a transaction.", "End it with COMMIT.")
        if self.in_transaction:
            self.rows("COMMIT")


class Engine(ABC):
    version: str

    @abstractmethod
    def connect(self) -> Session: ...

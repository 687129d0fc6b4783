"""A CSV seed, read the same way for every engine."""

import csv
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from _sandroom.database.csv_columns import Column, Declared
from _sandroom.database.csv_layout import BAD_CSV, COLUMNS_HINT, Layout, Options, Record
from _sandroom.database.seed_files import rewriting
from _sandroom.database.session import Failure, quoted

_BATCH_CHARACTERS = 1 << 18


def _normalised(name: str) -> str:
    """Lets the heading "Unit Price" name the column unit_price."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())


def _find(name: str, known: list[str]) -> str | None:
    for spelling in (str, str.lower, _normalised):
        found = [other for other in known if spelling(other) == spelling(name)]
        if len(found) == 1:
            return found[0]
    return None


class CsvFile:
    """Reads the file once to infer each column's type, and again to give its rows."""

    def __init__(
        self,
        path: str,
        options: Mapping[str, Any],
        table: str,
        existing: Mapping[str, Declared],
        check_stopping: Callable[[], None],
    ) -> None:
        """`existing` has the table's columns, and is empty if the table is still to be made."""
        self._path, self._check_stopping = path, check_stopping
        stated = Options(**options)
        self._layout = Layout(path, stated, list(existing))
        self._positions = [index for index, name in enumerate(self._layout.names) if name]
        headings = [self._layout.names[index] for index in self._positions]
        if not headings:
            raise Failure(BAD_CSV, "The file has no column with a name.", COLUMNS_HINT)
        self.names = [_table_column(table, list(existing), name) for name in headings]
        _check_are_distinct(self.names if existing else [name.lower() for name in self.names])
        kinds = _stated_kinds(stated.types, headings)
        self.columns = []
        for heading, name in zip(headings, self.names, strict=True):
            declared = existing.get(name, Declared())
            declared = declared._replace(kind=kinds.get(heading, declared.kind))
            self.columns.append(Column(heading, declared, stated))
        for lines, by_column in self._batches():
            for column, fields in zip(self.columns, by_column, strict=True):
                column.scan(fields, lines)
        for column in self.columns:
            column.infer_type(self.columns, self._layout.delimiter)

    def _batches(self) -> Iterator[tuple[list[int], list[tuple[str, ...]]]]:
        """Yields some rows at a time: their line numbers, and their fields by column."""
        rows = self._layout.rows()
        while batch := _take_batch(rows):
            self._check_stopping()
            by_column = list(zip(*(row.fields for row in batch), strict=True))
            yield [row.line for row in batch], [by_column[index] for index in self._positions]

    def rows(self) -> Iterator[tuple[str, ...]]:
        """Yields values as SQL writes them, with 1 and 0 for booleans. An empty one is NULL."""
        for lines, by_column in self._batches():
            pairs = zip(self.columns, by_column, strict=True)
            yield from zip(
                *(column.convert(fields, lines) for column, fields in pairs), strict=True
            )

    def definition(self, type_of: Callable[[Column], str], fold: Callable[[str], str] = str) -> str:
        """Gives the columns of a new table, for CREATE TABLE."""
        return ", ".join(f"{quoted(fold(c.name))} {type_of(c)}" for c in self.columns)

    def rewritten(self) -> str:
        """Replaces the file with its `rows` as plain CSV under a header, and gives its path."""
        with rewriting(self._path) as copy:
            # With no quotes, PostgreSQL would take a row of \. for the end of the file.
            writer = csv.writer(copy, quoting=csv.QUOTE_ALL, lineterminator="\n")
            writer.writerow(self.names)
            writer.writerows(self.rows())
        return self._path


def _take_batch(rows: Iterator[Record]) -> list[Record]:
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += len(row.text) + len(row.fields)
        if size > _BATCH_CHARACTERS:
            break
    return batch


def _table_column(table: str, existing: list[str], heading: str) -> str:
    if not existing:
        return heading
    if name := _find(heading, existing):
        return name
    hint = (
        f"It has: {', '.join(existing)}. {COLUMNS_HINT} "
        "If the header is on another line, or there is none, pass skip= or header=False."
    )
    raise Failure("42703", f"The table {table} has no column {heading!r:.80}.", hint)


def _check_are_distinct(names: list[str]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            message = f"Two columns of the file have the same name, {name!r:.80}."
            raise Failure("42701", message, COLUMNS_HINT)
        seen.add(name)


def _stated_kinds(types: Mapping[str, str], headings: list[str]) -> dict[str, str]:
    kinds = {}
    for name, kind in types.items():
        if not (heading := _find(name, headings)):
            message = f"types= names {name!r:.80}, but the file has no such column."
            hint = f'It has: {", ".join(headings)}. Among several seeds, write "table.column".'
            raise Failure("42703", message, hint)
        kinds[heading] = kind
    return kinds

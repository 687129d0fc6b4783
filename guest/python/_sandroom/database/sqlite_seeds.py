"""The types of a CSV seed's columns in SQLite, which by itself would store text in any column."""

import re
from collections.abc import Callable, Iterator

from _sandroom.database.csv_columns import Column, Declared
from _sandroom.database.csv_file import CsvFile

# The first whose pattern is in a column's declared type. SQLite's own rules look for words too.
_DECLARED = {
    "CHAR|CLOB|TEXT|BLOB|INTERVAL|POINT": Declared("text"),
    "BOOL": Declared("boolean"),
    # SQLite's date functions also take Unix times and Julian days.
    "TIMESTAMPTZ|WITH TIME ZONE": Declared("timestamptz", native=r"\d{7,}(\.\d+)?"),
    "DATETIME|TIMESTAMP": Declared("timestamp", native=r"\d{7,}(\.\d+)?|\d{4}-.*\.\d{7,}Z?"),
    "DATE": Declared("date", native=r"\d{9,}|\d{7}\.\d+"),
    "INT|NUM|DEC|MONEY": Declared("number", has_64_bits=True),
    "REAL|FLOA|DOUB": Declared("number"),
    "^$|^ANY$": Declared(),
}


def declared(type: str) -> Declared:
    found = (kind for pattern, kind in _DECLARED.items() if re.search(pattern, type.upper()))
    return next(found, Declared("text"))


def type_of(column: Column) -> str:
    return {"integer": "integer", "real": "real", "boolean": "boolean"}.get(column.type, "text")


def _number(text: str) -> int | float:
    return int(text) if text.lstrip("-").isdigit() else float(text)


def typed_rows(file: CsvFile) -> Iterator[list[object]]:
    known: dict[str, Callable[[str], object]] = {"real": float, "number": _number}
    known |= {"integer": int, "boolean": int}
    casts = [known.get(column.type, str) for column in file.columns]
    for row in file.rows():
        yield [cast(text) if text else None for cast, text in zip(casts, row, strict=True)]

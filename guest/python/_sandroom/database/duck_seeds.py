"""The types of a CSV seed's columns in DuckDB."""

import re

from _sandroom.database.csv_columns import FLOAT, TIMES, Column, Declared

_DECIMAL_DIGITS = 38
_DECLARED = {
    "U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|BIGNUM": Declared("integer"),
    r"DECIMAL\([\d, ]+\)": Declared("number"),
    "FLOAT|DOUBLE": FLOAT,
    "BOOLEAN": Declared("boolean"),
    "DATE": TIMES["date"],
    "TIMESTAMP(_S|_MS|_NS)?": TIMES["timestamp"],
    "TIMESTAMP WITH TIME ZONE|TIMESTAMPTZ(_NS)?": TIMES["timestamptz"],
}


def declared(type: str) -> Declared:
    found = (kind for pattern, kind in _DECLARED.items() if re.fullmatch(pattern, type.upper()))
    return next(found, Declared("text"))


def type_of(column: Column) -> str:
    if column.type != "long":
        return {"integer": "bigint", "real": "double"}.get(column.type, column.type)
    size = column.size
    fits = size.whole_digits + size.scale <= _DECIMAL_DIGITS
    return f"decimal({_DECIMAL_DIGITS}, {size.scale})" if fits else "text"

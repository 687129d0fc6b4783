"""DuckDB's values, to and from the JSON form.

Its Python module turns a month into 30 days and infinity into the year 9999, so such types are
cast to text in the engine first.
"""

from decimal import Decimal
from typing import Any

import duckdb

from _sandroom.database import values
from _sandroom.database.session import Failure, quoted
from _sandroom.database.values import Convert

_PLAIN = {"boolean", "varchar", "null", "tinyint", "smallint", "integer"}
_PLAIN |= {"utinyint", "usmallint", "uinteger"}
_AS_THEY_ARE: dict[str, Convert] = {
    **dict.fromkeys(_PLAIN, lambda value: value),
    **dict.fromkeys(("bigint", "ubigint", "hugeint", "uhugeint"), values.integer),
    "double": values.real,
    "blob": values.binary,
}
_FROM_TEXT: dict[str, Convert] = {
    "float": values.real,
    "bignum": values.integer,
    "interval": values.interval,
    **{name: values.tagged(name) for name in ("decimal", "date", "uuid")},
}
_MAX_DIGITS = 38


def _or_null(convert: Convert) -> Convert:
    return lambda value: None if value is None else convert(value)


def _nested(kind: Any) -> tuple[str, Convert]:
    names, casts, readers = [], [], []
    for name, child in kind.children:
        if not (kind.id == "array" and name == "size"):
            cast, read = plan(child)
            names.append(name)
            casts.append(cast)
            readers.append(read)
    if kind.id in ("list", "array"):
        return f"{casts[0]}[]", lambda items: list(map(readers[0], items))
    if kind.id == "map":
        return f"MAP({', '.join(casts)})", lambda pairs: {
            "map": [[readers[0](key), readers[1](value)] for key, value in pairs.items()]
        }
    if kind.id == "tuple":
        return f"TUPLE({', '.join(casts)})", lambda items: [
            read(item) for read, item in zip(readers, items, strict=True)
        ]
    fields = ", ".join(f"{quoted(name)} {cast}" for name, cast in zip(names, casts, strict=True))
    return f"STRUCT({fields})", lambda struct: {
        "struct": {name: read(struct[name]) for name, read in zip(names, readers, strict=True)}
    }


def plan(kind: Any) -> tuple[str, Convert]:
    """Returns the type to cast a column to, and the function that converts the cast values."""
    nested = ("list", "array", "map", "struct", "tuple")
    if kind.id in nested and not (kind.id == "map" and kind.children[0][1].id in nested):
        cast, read = _nested(kind)
    elif str(kind) == "JSON":
        cast, read = "VARCHAR", values.tagged("json")
    elif kind.id in _AS_THEY_ARE:
        cast, read = "INTEGER" if kind.id == "null" else str(kind), _AS_THEY_ARE[kind.id]
    elif kind.id.startswith("time"):
        cast, read = "VARCHAR", values.timestamp if "stamp" in kind.id else values.clock_time
    else:
        cast, read = "VARCHAR", _FROM_TEXT.get(kind.id, str)
    return cast, _or_null(read)


def _decimal(text: str) -> Decimal:
    number = Decimal(text)
    _, digits, exponent = number.as_tuple()
    if isinstance(exponent, str) or max(len(digits) + max(exponent, 0), -exponent) > _MAX_DIGITS:
        raise Failure("22003", f"DuckDB's DECIMAL cannot hold {text:.60}.", "Pass a float or text.")
    return number


def parameter(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(parameter, value))
    if not isinstance(value, dict):
        return value
    tag, inner = values.untag(value)
    if tag == "struct":
        return {name: parameter(item) for name, item in inner.items()}
    if tag == "map":
        keys, items = [key for key, _ in inner], [item for _, item in inner]
        return {"key": parameter(keys), "value": parameter(items)}
    if tag == "bytes":
        return inner
    if tag in ("float", "decimal"):
        return float(inner) if tag == "float" else _decimal(inner)
    if tag == "bigint" and len(inner) < 41 and abs(int(inner)) < 2**127:
        return int(inner)
    if tag in ("time", "timestamp") and values.has_zone(inner):
        tag += "tz"
    elif tag in ("time", "timestamp") and len(inner.partition(".")[2]) > 6:
        tag += "_ns"
    text = values.sql_interval(inner) if tag == "interval" else inner
    return duckdb.Value(text, duckdb.sqltype("bignum" if tag == "bigint" else tag))

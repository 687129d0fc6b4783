"""PostgreSQL's text formats, to and from the JSON form."""

import codecs
import re
from typing import Any

from _sandroom.database import values
from _sandroom.database.session import Failure
from _sandroom.database.values import Convert

# The OIDs of each common type and of its array type. Other types are looked up.
_BUILT_IN = {
    "bool": (16, 1000),
    "bytea": (17, 1001),
    "char": (18, 1002),
    "name": (19, 1003),
    "int8": (20, 1016),
    "int2": (21, 1005),
    "int4": (23, 1007),
    "text": (25, 1009),
    "oid": (26, 1028),
    "json": (114, 199),
    "float4": (700, 1021),
    "float8": (701, 1022),
    "bpchar": (1042, 1014),
    "varchar": (1043, 1015),
    "date": (1082, 1182),
    "time": (1083, 1183),
    "timestamp": (1114, 1115),
    "timestamptz": (1184, 1185),
    "interval": (1186, 1187),
    "timetz": (1266, 1270),
    "numeric": (1700, 1231),
    "uuid": (2950, 2951),
    "jsonb": (3802, 3807),
}
_TYPE_OF_TAG = {"decimal": "numeric", "float": "float8", "json": "jsonb"}
_NUMBERS = ["int4", "int8", "numeric", "float8"]  # a mixed list takes the widest of these
_ARRAY_TOKEN = r'(?s)[{}]|"(?:[^"\\]++|\\.)*+"|[^{},"]+'


def _bytea(text: str) -> Any:
    is_hex = text.startswith("\\x")
    data = bytes.fromhex(text[2:]) if is_hex else codecs.escape_decode(text.encode())[0]
    return values.binary(data)  # type: ignore[arg-type, unused-ignore]


_READERS: dict[str, Convert] = {
    "bool": lambda text: text == "t",
    "bytea": _bytea,
    **dict.fromkeys(("int2", "int4", "oid"), int),
    "int8": values.integer,
    **dict.fromkeys(("float4", "float8"), values.real),
    "numeric": values.tagged("decimal"),
    **dict.fromkeys(("json", "jsonb"), values.tagged("json")),
    "date": values.tagged("date"),
    **dict.fromkeys(("time", "timetz"), values.clock_time),
    **dict.fromkeys(("timestamp", "timestamptz"), values.timestamp),
    "interval": values.interval,
    "uuid": values.tagged("uuid"),
}


def read_array(text: str, element: Convert) -> Any:
    """Parses an array. One that does not start at index 1 stays text, which keeps its bounds."""
    if not text.startswith("{"):
        return text
    open_lists: list[list[Any]] = [[]]
    for token in re.findall(_ARRAY_TOKEN, text):
        if token == "{":
            open_lists.append([])
        elif token == "}":
            open_lists[-2].append(open_lists.pop())
        elif token.startswith('"'):
            open_lists[-1].append(element(re.sub(r"(?s)\\(.)", r"\1", token[1:-1])))
        else:
            open_lists[-1].append(None if token == "NULL" else element(token))
    return open_lists[0][0]


def array_of(element: tuple[str, Convert]) -> tuple[str, Convert]:
    return f"{element[0]}[]", lambda text: read_array(text, element[1])


def built_in_types() -> dict[int, tuple[str, Convert]]:
    types = {}
    for name, (own, array) in _BUILT_IN.items():
        types[own] = (name, _READERS.get(name, str))
        types[array] = array_of(types[own])
    return types


def _scalar(value: Any) -> tuple[str, str]:
    """Returns a parameter's type name and its text."""
    if isinstance(value, bool):
        return "bool", str(value)
    if isinstance(value, int):
        if abs(value) < 2**31:
            return "int4", str(value)
        return "int8" if abs(value) < 2**63 else "numeric", str(value)
    if not isinstance(value, dict):
        return "text" if isinstance(value, str) else "float8", str(value)
    tag, inner = values.untag(value)
    if tag == "bytes":
        return "bytea", "\\x" + inner.hex()
    if tag == "bigint":
        return "int8" if len(inner) < 21 and -(2**63) <= int(inner) < 2**63 else "numeric", inner
    if tag == "interval":
        return tag, values.sql_interval(inner, "+")
    if tag in ("struct", "map"):
        raise Failure("0A000", f"PostgreSQL has no {tag} parameters.", "Send JSON.")
    zone = "tz" if tag in ("time", "timestamp") and values.has_zone(inner) else ""
    return _TYPE_OF_TAG.get(tag, tag) + zone, inner


def _array(items: list[Any], types: set[str]) -> str:
    written = []
    for item in items:
        if item is None or isinstance(item, list):
            written.append("NULL" if item is None else _array(item, types))
        else:
            kind, text = _scalar(item)
            types.add(kind)
            written.append('"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"')
    return "{" + ",".join(written) + "}"


def parameter(value: Any) -> tuple[int, str | None]:
    """Returns a parameter's type OID and text. With 0, the server infers the type."""
    if value is None or isinstance(value, str):
        return 0, value
    if not isinstance(value, list):
        kind, text = _scalar(value)
        return _BUILT_IN[kind][0], text
    types: set[str] = set()
    text = _array(value, types)
    if len(types) > 1 and not types.issubset(_NUMBERS):
        hint = "A list is sent as an array. For JSON, pass its text."
        raise Failure("42804", f"A list mixes {' and '.join(sorted(types))}.", hint)
    widest = max(types, key=_NUMBERS.index) if len(types) > 1 else min(types, default="")
    return _BUILT_IN[widest][1] if widest else 0, text

"""Converts engines' values to JSON. src/sandroom/api/database_values.py is the other end."""

import binascii
import math
import re
from collections.abc import Callable
from typing import Any

Convert = Callable[[Any], Any]
_LARGEST_EXACT = 2**53 - 1
# Compiled on first use, since most databases start sooner without them.
_SQL_INTERVAL = (
    r"(?:([+-]?\d+) years? ?)?(?:([+-]?\d+) mon(?:th)?s? ?)?(?:([+-]?\d+) days? ?)?"
    r"(?:([+-]?)(\d+):(\d\d):(\d\d)(\.\d+)?)?"
)
_ISO_INTERVAL = r"P(?:(-?\d+)M)?(?:(-?\d+)D)?(?:T(-?)(\d+)(\.\d+)?S)?"


def integer(value: int | str) -> Any:
    if isinstance(value, str) and len(value) > 20:
        return {"bigint": value}
    number = int(value)
    return number if abs(number) <= _LARGEST_EXACT else {"bigint": str(number)}


def real(value: float | str) -> Any:
    if math.isfinite(number := float(value)):
        return number
    if math.isnan(number):
        return {"float": "NaN"}
    return {"float": "Infinity" if number > 0 else "-Infinity"}


def binary(data: bytes) -> Any:
    return {"bytes": binascii.b2a_base64(data, newline=False).decode()}


def tagged(tag: str) -> Convert:
    return lambda value: {tag: str(value)}


def _with_whole_offset(text: str) -> str:
    return text + ":00" if text[-3:-2] in ("+", "-") and ":" in text else text


def clock_time(text: str) -> Any:
    return {"time": _with_whole_offset(text)}


def timestamp(text: str) -> Any:
    """Writes a timestamp as ISO 8601, unless it is one such as infinity or a year BC."""
    is_ordinary = text.count(" ") == 1 and text[4:5] == "-"
    return {"timestamp": _with_whole_offset(text.replace(" ", "T")) if is_ordinary else text}


def interval(text: str) -> Any:
    """Converts an interval as PostgreSQL and DuckDB print it. Any other form stays text."""
    if not (match := re.fullmatch(_SQL_INTERVAL, text)):
        return text
    years, months, days, sign, hours, minutes, seconds, fraction = match.groups("")
    whole = int(hours or 0) * 3600 + int(minutes or 0) * 60 + int(seconds or 0)
    calendar = f"{int(years or 0) * 12 + int(months or 0)}M{int(days or 0)}D"
    return {"interval": f"P{calendar}T{sign.strip('+')}{whole}{fraction}S"}


def sql_interval(iso: str, plus: str = "") -> str:
    """Turns an ISO 8601 duration into SQL's form. With plus="+", every part has a sign."""
    match = re.fullmatch(_ISO_INTERVAL, iso)
    assert match, "the host has checked it"
    months, days, sign, seconds, fraction = match.groups("")
    minutes, rest = divmod(int(seconds or 0), 60)
    clock = f"{sign or plus}{minutes // 60}:{minutes % 60:02}:{rest:02}{fraction}"
    return f"{int(months or 0):{plus}} months {int(days or 0):{plus}} days {clock}"


def has_zone(text: str) -> bool:
    return bool(re.search(r":[\d.]+ ?(Z|[+-]\d[\d:]*)( BC)?$", text))


def untag(value: dict[str, Any]) -> tuple[str, Any]:
    ((tag, inner),) = value.items()
    return tag, binascii.a2b_base64(inner) if tag == "bytes" else inner

"""The JSON form of a database's values, for results and for parameters.

What JavaScript reads exactly stays plain. Anything else is an object with one key, its type.
guest/python/_sandroom/database/values.py is the other end.
"""

import base64
import json
import math
import re
from collections.abc import Callable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from sandroom.api.databases import Interval

MAX_DEPTH = 64
_LARGEST_EXACT = 2**53 - 1
_NESTED = (list, dict)
_INTERVAL = re.compile(
    r"P(?:(-?\d+)M)?(?:(-?\d+)D)?(?:T(-?)(\d+)(?:\.(\d{1,6}))?S)?(?<!P)", re.ASCII
)
_PAST_MICROSECONDS = re.compile(r"\.\d{6}\d*[1-9]|^24")  # or 24:00, which would become 00:00


def _digits(text: str) -> str:
    if not re.fullmatch(r"-?[0-9]{1,131072}", text):
        raise ValueError(f"{text!r:.40} is not an integer")
    return text


def _integer(text: str) -> int:
    """Parses by way of Decimal, as int() refuses long numbers. It takes quadratic time."""
    return int(Decimal(_digits(text)))


def _json_fraction(text: str) -> float | Decimal:
    exact, number = Decimal(text), float(text)
    return number if Decimal(repr(number)) == exact else exact


def _read_json(text: str) -> Any:
    try:
        return json.loads(text, parse_float=_json_fraction, parse_int=_integer)
    except (ValueError, ArithmeticError, RecursionError):
        return text


def _write_json(value: object, depth: int = 0) -> str:
    """json.dumps cannot write a Decimal as a number."""
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested over {MAX_DEPTH} deep")
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            raise ValueError("a dict is sent as JSON, whose keys are text")
        pairs = (f"{json.dumps(k)}:{_write_json(v, depth + 1)}" for k, v in value.items())
        return f"{{{','.join(pairs)}}}"
    if isinstance(value, list | tuple):
        return f"[{','.join(_write_json(item, depth + 1) for item in value)}]"
    if isinstance(value, Decimal) and value.is_finite():
        return str(value)
    return json.dumps(value, allow_nan=False, ensure_ascii=False)


def _read_interval(text: str) -> timedelta | Interval:
    if not (match := _INTERVAL.fullmatch(text)):
        raise ValueError(f"{text!r:.40} is not like P1M2DT3.5S")
    months, days, sign, seconds, fraction = match.groups("")
    microseconds = int(f"{sign}{seconds}{fraction:0<6}")
    interval = Interval(int(months or 0), int(days or 0), microseconds)
    if interval.months or abs(interval.days) > 500_000_000:
        return interval
    return timedelta(days=interval.days, microseconds=microseconds)


def _write_interval(value: timedelta | Interval) -> str:
    if isinstance(value, timedelta):
        sign, size = -1 if value.days < 0 else 1, abs(value)
        value = Interval(0, sign * size.days, sign * (size.seconds * 10**6 + size.microseconds))
    seconds, fraction = divmod(abs(value.microseconds), 10**6)
    minus = "-" if value.microseconds < 0 else ""
    clock = f"{minus}{seconds}.{fraction:06}".rstrip("0").rstrip(".")
    return f"P{value.months}M{value.days}DT{clock}S"


def _exactly(kind: type[date] | type[time]) -> Callable[[str], object]:
    """Makes a parser that keeps as text what Python cannot hold, such as nanoseconds."""

    def read(text: str) -> object:
        try:
            is_lossy = _PAST_MICROSECONDS.search(text, 0 if kind is time else 1)
            return text if is_lossy else kind.fromisoformat(text)
        except ValueError:
            return text

    return read


_READERS: dict[str, Callable[[str], object]] = {
    "bigint": _integer,
    "decimal": Decimal,
    "float": float,
    "bytes": lambda text: base64.b64decode(text, validate=True),
    "date": _exactly(date),
    "time": _exactly(time),
    "timestamp": _exactly(datetime),
    "interval": _read_interval,
    "uuid": UUID,
    "json": _read_json,
}
_QUICK_READERS = {**_READERS, "bigint": _digits, "json": str}


def _is_pair(value: object) -> bool:
    return type(value) is list and len(value) == 2


def check_form(values: list[Any], depth: int = 0) -> None:
    """Raises ValueError unless each has the shape of a value. The text inside is not read."""
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested over {MAX_DEPTH} deep")
    for value in values:
        if type(value) is list:
            check_form(value, depth + 1)
        elif type(value) is dict:
            tag, inner = next(iter(value.items())) if len(value) == 1 else (None, None)
            if tag == "struct" and type(inner) is dict:
                check_form(list(inner.values()), depth + 1)
            elif tag == "map" and type(inner) is list and all(map(_is_pair, inner)):
                check_form(inner, depth + 1)
            elif tag not in _READERS or type(inner) is not str:
                raise ValueError('an object names one type, as in {"decimal": "1.10"}')


def from_form(value: Any, readers: Mapping[str, Callable[[str], object]] = _READERS) -> Any:
    """Decodes a value that `check_form` passed. Raises ValueError if its text is malformed."""
    if type(value) not in _NESTED:
        return value
    if type(value) is list:
        return [from_form(item, readers) for item in value]
    ((tag, inner),) = value.items()
    if tag == "struct":
        return {name: from_form(item, readers) for name, item in inner.items()}
    try:
        return dict(from_form(inner, readers)) if tag == "map" else readers[tag](inner)
    except (ArithmeticError, TypeError):
        raise ValueError(f"{inner!r:.40} is not a {tag}") from None


def check_parameters(values: list[Any]) -> None:
    """Raises ValueError if one is malformed. It takes linear time, as a server needs."""
    check_form(values)
    from_form(values, _QUICK_READERS)


def to_form(value: object, depth: int = 0) -> Any:
    """Encodes a value. Raises ValueError or TypeError for one that has no JSON form."""
    match value:
        case None | bool():
            return value
        case str():
            return str.__str__(value)
        case int():
            return int(value) if abs(value) <= _LARGEST_EXACT else {"bigint": str(Decimal(value))}
        case float():
            return float(value) if math.isfinite(value) else {"float": json.dumps(float(value))}
        case Decimal():
            return {"decimal": str(value)}
        case bytes() | bytearray() | memoryview():
            return {"bytes": base64.b64encode(value).decode()}
        case datetime():
            return {"timestamp": value.isoformat()}
        case date():
            return {"date": value.isoformat()}
        case time():
            return {"time": value.isoformat()}
        case timedelta() | Interval():
            return {"interval": _write_interval(value)}
        case UUID():
            return {"uuid": str(value)}
        case Mapping():
            return {"json": _write_json(value)}
        case list() | tuple() if depth < MAX_DEPTH:
            return [to_form(item, depth + 1) for item in value]
        case list() | tuple():
            raise ValueError(f"it is nested over {MAX_DEPTH} deep")
    raise TypeError(f"a database has no type for a {type(value).__name__}")

"""Writes Python values as JSON, with {"$sandroom": [kind, content]} where JSON has no form.

Rooms run this same file, through a link in guest/python. It therefore uses only the standard
library, and knows a type by its name, so that a cell does not wait for modules to be imported.
docs/reference/protocols.md lists the kinds.
"""

import binascii
import functools
import json
import math
import re
import struct
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

TAG = "$sandroom"
MAX_DEPTH = 100
_LONG_INTEGER = 4096  # bits; reading decimal digits takes quadratic time
_DECODING_SECONDS = 3
_DURATION = r"(-?)P([0-9]{1,10})DT([0-9]{1,5})\.([0-9]{6})S"


class TooLarge(ValueError):
    pass


def tag(kind: str, content: object) -> dict[str, Any]:
    return {TAG: [kind, content]}


def _is_unicode(text: str) -> bool:
    """Whether it has no surrogates, which some JSON parsers refuse or replace."""
    return text.isascii() or not re.search("[\ud800-\udfff]", text)


def _write_moment(value: Any) -> str:
    """As in RFC 9557: the zone's name follows the offset."""
    name = getattr(value.tzinfo, "key", None)
    return f"{value.isoformat()}[{name}]" if name else str(value.isoformat())


def _write_duration(value: Any) -> str:
    sign, size = "-" if value.days < 0 else "", abs(value)
    return f"{sign}P{size.days}DT{size.seconds}.{size.microseconds:06}S"


def _write_bytes(value: Any) -> str:
    return binascii.b2a_base64(bytes(value), newline=False).decode()


# By package and class: the kind, and what gives the content.
_WRITERS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "builtins.bytes": ("bytes", _write_bytes),
    "builtins.bytearray": ("bytes", _write_bytes),
    "builtins.memoryview": ("bytes", _write_bytes),
    "builtins.complex": ("complex", complex.__repr__),
    "datetime.date": ("date", lambda value: str(value.isoformat())),
    "datetime.time": ("time", _write_moment),
    "datetime.datetime": ("datetime", _write_moment),
    "datetime.timedelta": ("timedelta", _write_duration),
    "decimal.Decimal": ("decimal", str),
    "fractions.Fraction": ("fraction", str),
    "uuid.UUID": ("uuid", str),
}


@functools.lru_cache(256)
def _class_names(kind: type) -> tuple[str, ...]:
    return tuple(f"{str(c.__module__).partition('.')[0]}.{c.__name__}" for c in kind.__mro__)


def _from_numpy(value: Any) -> object:
    """`tolist` alone would turn some times into bare integers."""
    if value.dtype.kind not in "mM" and not value.dtype.names:
        return value.tolist()
    if value.ndim:
        return list(value)
    if value.dtype.names:
        return [value[name] for name in value.dtype.names]
    item = value.item()
    if isinstance(item, int) and value.dtype.name.endswith("s]"):
        coarse = value.astype(f"{value.dtype.kind}8[us]")
        item = coarse.item() if coarse == value else item
    if isinstance(item, int):
        raise TypeError(f"it holds a {value.dtype.name} that Python's datetime cannot")
    return item


def has_text(value: Any) -> bool:
    return not _WRITERS.keys().isdisjoint(_class_names(value.__class__))


def as_text(value: Any) -> str:
    """Spells a date, a decimal or the like as other languages read it, with no zone's name."""
    for name in _class_names(value.__class__):
        if name in _WRITERS:
            return _write(name, value).partition("[")[0]
    raise _not_data(value)


def key_text(key: Any) -> str:
    """Spells a key as JSON does. `str` would give an enum's name, and True with a capital."""
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, int):
        return json.dumps(key)
    return key_text(key.value) if "enum.Enum" in _class_names(key.__class__) else as_text(key)


def _write(name: str, value: Any) -> str:
    if getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0):
        raise TypeError("it holds nanoseconds, which Python's datetime cannot")
    return _WRITERS[name][1](value)


def _not_data(value: object) -> TypeError:
    return TypeError(f"it holds an object of type {type(value).__name__}")


# Classes whose `str` is their value. That of a Pydantic secret is a row of stars.
_TEXTS = re.compile(
    r"pathlib\.PurePath|ipaddress\._IPAddressBase"
    r"|pydantic(_core)?\.(\w*Url|NameEmail|Secret(Str|Bytes)?)"
)


def simplify(value: Any) -> object:
    """Takes an enum or a record one step towards plain data, and otherwise raises TypeError.

    Only a class that declares its fields is a record, so no other object's attributes can leak.
    """
    kind = value.__class__
    names = _class_names(kind)
    if "enum.Enum" in names:
        return value.value
    if hasattr(kind, "__pydantic_fields__") or "pydantic.BaseModel" in names:
        try:
            return kind.__pydantic_serializer__.to_python(value, by_alias=True, warnings=False)
        except Exception as error:  # the model's own code runs here
            raise TypeError(f"its {kind.__name__} raised {type(error).__name__}") from None
    if any(map(_TEXTS.fullmatch, names)):
        return str(value)
    if hasattr(kind, "__dataclass_fields__"):
        import dataclasses

        fields = (field.name for field in dataclasses.fields(value))
        return {name: getattr(value, name) for name in fields if hasattr(value, name)}
    if "msgspec.Struct" in names:
        import datetime
        import decimal
        import uuid

        import msgspec

        times = (datetime.datetime, datetime.date, datetime.time, datetime.timedelta)
        kept = (*times, bytes, bytearray, decimal.Decimal, uuid.UUID)
        return msgspec.to_builtins(value, builtin_types=kept, enc_hook=simplify)
    if "collections.deque" in names:
        return list(value)
    if "builtins.mappingproxy" in names:
        return dict(value)
    if "numpy.ndarray" in names or "numpy.generic" in names:
        native = _from_numpy(value)
        if type(native) is not kind:
            return native
    raise _not_data(value)


class _Encoder:
    """`budget` bounds the work on huge values, and on those that hold one part many times."""

    def __init__(self, budget: float, takes_records: bool) -> None:
        self.budget = budget
        self._takes_records = takes_records
        self.has_tags = False
        self.lookalikes: list[dict[str, Any]] = []  # the user's dicts that have our key
        self._parents: list[int] = []

    def _tag(self, kind: str, content: object) -> dict[str, Any]:
        self.has_tags = True
        self.budget -= len(content) if isinstance(content, str) else 0
        return tag(kind, content)

    def convert(self, value: Any) -> Any:
        self.budget -= 1 + (len(value) if isinstance(value, str) else 0)
        if self.budget < 0:
            raise TooLarge("it is too large")
        if isinstance(value, str):
            return value if _is_unicode(value) else self._tag("text", json.dumps(value))
        if value is None:
            return None
        if isinstance(value, int):
            is_long = value.bit_length() >= _LONG_INTEGER
            return self._tag("bigint", f"{int(value):x}") if is_long else value
        if isinstance(value, float):
            is_finite = math.isfinite(value)
            return value if is_finite else self._tag("number", struct.pack(">d", value).hex())
        if id(value) in self._parents:
            raise TypeError("it holds itself")
        if len(self._parents) > MAX_DEPTH:
            raise TooLarge("it is too deep")
        self._parents.append(id(value))
        converted = self._object(value)
        self._parents.pop()
        return converted

    def _object(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self.convert(item) for item in value]
        if isinstance(value, dict):
            return self._dict(value)
        if isinstance(value, set | frozenset):
            kind = "set" if isinstance(value, set) else "frozenset"
            return self._tag(kind, [self.convert(item) for item in value])
        names = _class_names(value.__class__)
        if "numpy.ndarray" in names or "numpy.generic" in names:
            if value.size > self.budget:
                raise TooLarge("it is too large")
            if type(native := _from_numpy(value)) is not type(value):  # a long double stays one
                return self.convert(native)
        if names[0] in ("pandas.NAType", "pandas.NaTType"):
            return None
        for name in names:
            if name in _WRITERS:
                return self._tag(_WRITERS[name][0], _write(name, value))
        if self._takes_records:
            return self.convert(simplify(value))
        raise _not_data(value)

    def _dict(self, value: dict[Any, Any]) -> dict[str, Any]:
        if not all(isinstance(key, str) and _is_unicode(key) for key in value):
            return self._tag("map", [[self.convert(k), self.convert(v)] for k, v in value.items()])
        self.budget -= sum(map(len, value))
        record = {key: self.convert(item) for key, item in value.items()}
        if TAG in record:
            self.lookalikes.append(record)
        return record


def encode(
    fields: dict[str, Any], budget: float = math.inf, *, takes_records: bool = False
) -> dict[str, Any]:
    """Gives the fields as JSON data, with `is_tagged` beside them if any of them needed a tag.

    Raises TypeError for what cannot cross, and TooLarge. A tuple is written as a list.
    With `takes_records`, whatever `simplify` knows can cross too.
    """
    encoder = _Encoder(budget, takes_records)
    encoded = {name: encoder.convert(value) for name, value in fields.items()}
    if not encoder.has_tags:
        return encoded
    for record in encoder.lookalikes:
        entries = [[key, item] for key, item in record.items()]
        record.clear()
        record.update(tag("entries", entries))
    return {**encoded, "is_tagged": True}


@functools.cache
def _zone_names() -> set[str]:
    import zoneinfo

    return zoneinfo.available_timezones()


def _read_moment(kind: Any, text: str) -> object:
    """Where this machine does not know the zone, or has other rules for it, the offset is kept."""
    stamp, _, name = text.removesuffix("]").partition("[")
    moment = kind.fromisoformat(stamp)
    if name and name in _zone_names():  # no other name may reach the file system
        import zoneinfo

        for fold in (0, 1):
            zoned = moment.replace(tzinfo=zoneinfo.ZoneInfo(name), fold=fold)
            if zoned.utcoffset() == moment.utcoffset():
                return zoned
    if name and not moment.tzinfo:
        raise ValueError("its time zone is unknown")
    return moment


def _read_time(kind: str, text: str) -> object:
    import datetime

    if kind == "date":
        return datetime.date.fromisoformat(text)
    if kind != "timedelta":
        return _read_moment(getattr(datetime, kind), text)
    if not (parts := re.fullmatch(_DURATION, text)):
        raise ValueError("a duration is malformed")
    return datetime.timedelta(*(int(parts[1] + number) for number in parts.groups()[1:]))


def _read_scalar(kind: object, text: str) -> object:
    match kind:
        case "bigint":
            return int(text, 16)
        case "number" if re.fullmatch("[0-9a-f]{16}", text):
            return struct.unpack(">d", bytes.fromhex(text))[0]
        case "bytes":
            return binascii.a2b_base64(text)
        case "text" if text.startswith('"'):
            return json.loads(text)
        case "complex":
            return complex(text)
        case "date" | "time" | "datetime" | "timedelta":
            return _read_time(str(kind), text)
        case "decimal":
            import decimal

            return decimal.Decimal(text)
        case "fraction" if re.fullmatch("-?[0-9]{1,4300}(/[0-9]{1,4300})?", text):
            import fractions

            return fractions.Fraction(text)
        case "uuid":
            import uuid

            return uuid.UUID(text)
    raise ValueError("a tag is malformed")


def _as_key(value: object) -> object:
    if isinstance(value, list):
        return tuple(map(_as_key, value))
    if isinstance(value, int) and value.bit_length() > 4 * _LONG_INTEGER:
        raise TypeError("it is too long")  # to compare it with a Decimal takes quadratic time
    return value


class _Decoder:
    def __init__(self) -> None:
        self._deadline = math.inf

    def _in_time(self, items: list[Any]) -> Iterator[Any]:
        """Keys that were chosen to collide would make a set or dict take quadratic time."""
        for start in range(0, len(items), 16):
            now = time.thread_time()
            self._deadline = min(self._deadline, now + _DECODING_SECONDS)
            if now > self._deadline:
                raise TooLarge("its keys take too long to read")
            yield from items[start : start + 16]

    def _collect(self, kind: Callable[[Iterable[Any]], Any], items: list[Any], key: Any) -> Any:
        """JavaScript can have objects as keys, or both 1 and true. Those stay a whole list."""
        try:
            collected = kind(map(key, self._in_time(items)))
        except TypeError:
            return items
        return collected if len(collected) == len(items) else items

    def untag(self, record: dict[str, Any]) -> object:
        if TAG not in record:
            return record
        match record[TAG]:
            case ["set" | "frozenset" as kind, list(items)]:
                return self._collect(set if kind == "set" else frozenset, items, _as_key)
            case ["map" | "entries", list(pairs)] if all(map(_is_pair, pairs)):
                return self._collect(dict, pairs, lambda pair: (_as_key(pair[0]), pair[1]))
            case [kind, str(text)]:
                return _read_scalar(kind, text)
        raise ValueError("a tag is malformed")


def _is_pair(value: object) -> bool:
    return isinstance(value, list) and len(value) == 2


def loads(text: str | bytes) -> Any:
    """Reads tagged JSON, whose size the caller has bounded. Raises only ValueError."""
    if isinstance(text, bytes):
        text = text.decode(errors="surrogatepass")
    try:
        return json.loads(text, object_hook=_Decoder().untag) if "{" in text else json.loads(text)
    except (ArithmeticError, RecursionError):
        raise ValueError("a tag is malformed, or nested too deeply") from None


def decode(fields: dict[str, Any]) -> dict[str, Any]:
    """The reverse of `encode`, for a message that has been parsed already."""
    return dict(loads(json.dumps(fields))) if fields.get("is_tagged") else fields

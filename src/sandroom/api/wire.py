"""Operations, results and errors as JSON, for the server and its clients alike.

Bytes are a string where they are UTF-8, and otherwise {"base64": ...}. In a binary WebSocket
message, which is a 32-bit length, the JSON and then data, they can be {"attached": [start, end]}.
"""

import base64
import errno
import functools
import itertools
import json
import math
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import inspect

from sandroom.api import tagged
from sandroom.api.errors import (
    FileError,
    InvalidRequestError,
    SandroomError,
    TooLargeError,
    invalid,
)
from sandroom.api.operations import table
from sandroom.api.operations.base import Operation
from sandroom.api.results import Cell, Result
from sandroom.api.units import UNLIMITED

MAX_JSON = 16 << 20
MAX_MESSAGE = 64 << 20
MAX_DEPTH = 64
MAX_ITEMS = 500_000
_WORTH_ATTACHING = 4096
_LENGTH = struct.Struct(">I")
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_FILE_FIELDS = ("errno", "strerror", "filename")
# A server sends Linux's errno. macOS and Windows have other numbers for these errors of files.
_LINUX_ERRNOS = {
    11: errno.EAGAIN,
    36: errno.ENAMETOOLONG,
    38: errno.ENOSYS,
    39: errno.ENOTEMPTY,
    40: errno.ELOOP,
    84: errno.EILSEQ,
    95: errno.EOPNOTSUPP,
    110: errno.ETIMEDOUT,
    116: errno.ESTALE,
    122: errno.EDQUOT,
}

R = TypeVar("R")


class Attached:
    """The data after a message's JSON. No more can be taken from it than there is."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._left = data, len(data)

    def __len__(self) -> int:
        return len(self._data)

    def take(self, start: int, end: int) -> bytes:
        if not (0 <= start <= end <= len(self._data) and end - start <= self._left):
            raise ValueError
        self._left -= end - start
        return bytes(self._data[start:end])


Restore = Callable[[Any, Attached], Any]
NOTHING = Attached(memoryview(b""))


class Message(NamedTuple):
    value: Any
    attached: Attached = NOTHING


def dumps(value: object, *, attach: bool = False) -> str | bytes:
    """Encodes with the standard library, which keeps file names that are not UTF-8."""
    parts: list[bytes] = []

    def encode_bytes(data: bytes) -> object:
        if attach and len(data) >= _WORTH_ATTACHING:
            start = sum(map(len, parts))
            parts.append(data)
            return {"attached": [start, start + len(data)]}
        try:
            return data.decode()
        except UnicodeError:
            return {"base64": base64.b64encode(data).decode()}

    text = json.dumps(value, default=encode_bytes, separators=(",", ":"), allow_nan=False)
    return b"".join([_LENGTH.pack(len(text)), text.encode(), *parts]) if parts else text


def _check_bounds(data: bytes) -> None:
    if len(data) > MAX_JSON:
        raise TooLargeError(f"The JSON is larger than {MAX_JSON >> 20} MiB.")
    if len(data) <= MAX_ITEMS and data.count(b"[") + data.count(b"{") <= MAX_DEPTH:
        return
    bare, strings = _STRING.subn(b"", data, MAX_ITEMS)
    brackets = bare.translate(None, _NOT_BRACKETS)
    if strings == MAX_ITEMS or bare.count(b",") + len(brackets) > MAX_ITEMS:
        raise TooLargeError(f"The JSON has over {MAX_ITEMS:,} items.")
    if max(itertools.accumulate(1 if b in b"[{" else -1 for b in brackets), default=0) > MAX_DEPTH:
        raise InvalidRequestError(f"The JSON is nested over {MAX_DEPTH} deep.")


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a number")


_DECODER = json.JSONDecoder(parse_constant=_refuse_constant)


def loads(data: bytes, *, bounded: bool = True) -> Any:
    if bounded:
        _check_bounds(data)
    try:
        return _DECODER.decode(data.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"That is not JSON: {error}.") from None


def _split(frame: str | bytes) -> tuple[bytes, Attached]:
    if isinstance(frame, str):
        return frame.encode(), NOTHING
    end = _LENGTH.size + int.from_bytes(frame[: _LENGTH.size])
    return frame[_LENGTH.size : end], Attached(memoryview(frame)[end:])


def read_message(frame: str | bytes, *, bounded: bool = True) -> Message:
    text, attached = _split(frame)
    return Message(loads(text, bounded=bounded), attached)


def check_message(frame: str | bytes) -> None:
    """Checks a request before it is sent, as the server could not say which one it refused."""
    if len(frame) > MAX_MESSAGE:
        raise TooLargeError(f"The request is larger than {MAX_MESSAGE >> 20} MiB.")
    _check_bounds(_split(frame)[0])


def to_bytes(value: Any, attached: Attached) -> Any:
    """Decodes one of the JSON forms of bytes. Anything else is left for validation to refuse."""
    with suppress(ValueError, TypeError):
        match value:
            case str():
                return value.encode(errors="surrogateescape")
            case {"base64": str(text)}:
                return base64.b64decode(text, validate=True)
            case {"attached": [int(start), int(end)]}:
                return attached.take(start, end)
    return value


def _each(restorers: dict[Any, Restore | None], kind: type) -> Restore | None:
    """Applies restorers to a dict's keys or a list's positions. The key None stands for all."""
    if not any(restorers.values()):
        return None

    def restore(value: Any, attached: Attached) -> Any:
        if isinstance(value, kind):
            for key in range(len(value)) if isinstance(value, list) else list(value):  # type: ignore[call-overload]
                if inner := restorers.get(key) or restorers.get(None):
                    value[key] = inner(value[key], attached)  # type: ignore[index]
        return value

    return restore


def _in_sequence(restorers: list[Restore | None]) -> Restore | None:
    """Combines the restorers of a union's members. Each leaves alone what is not its own."""
    found = [restorer for restorer in restorers if restorer]

    def restore(value: Any, attached: Attached) -> Any:
        for restorer in found:
            value = restorer(value, attached)
        return value

    return restore if found else None


def _restorer(info: inspect.Type, within: tuple[type, ...] = ()) -> Restore | None:
    """Returns a function that decodes the bytes in a value of this type, if it has any."""
    match info:
        case inspect.BytesType():
            return to_bytes
        case inspect.Metadata():
            return _restorer(info.type, within)
        case inspect.StructType() if info.cls not in within:
            inner = (*within, info.cls)
            return _each({f.encode_name: _restorer(f.type, inner) for f in info.fields}, dict)
        case inspect.DictType():
            return _each({None: _restorer(info.value_type, within)}, dict)
        case inspect.CollectionType():
            return _each({None: _restorer(info.item_type, within)}, list)
        case inspect.TupleType():
            return _each({n: _restorer(t, within) for n, t in enumerate(info.item_types)}, list)
        case inspect.UnionType():
            return _in_sequence([_restorer(member, within) for member in info.types])
    return None


@functools.cache
def _restorer_for(kind: Any) -> Restore | None:
    return _restorer(inspect.type_info(kind))


def convert(value: Any, kind: Any, attached: Attached = NOTHING, *, strict: bool = True) -> Any:
    restore = _restorer_for(kind)
    try:
        value = restore(value, attached) if restore else value
        return msgspec.convert(value, kind, strict=strict, builtin_types=(bytes,), str_keys=True)
    except msgspec.ValidationError as error:
        raise invalid(error) from None
    except UnicodeError as error:
        raise InvalidRequestError(f"Some text is not valid Unicode: {error}.") from None


def _is_json(value: object) -> bool:
    """Whether JSON holds it whole. This is far quicker than looking at each item in Python."""
    try:
        return bool(msgspec.json.decode(msgspec.json.encode(value)) == value)
    except (TypeError, ValueError, ArithmeticError, RecursionError):
        return False


def _value_fields(value: object) -> dict[str, Any]:
    try:
        return {"value": value} if _is_json(value) else tagged.encode({"value": value})
    except tagged.TooLarge as error:
        return {"truncated": True, "value_omitted": str(error)}


def plain(value: object, name_function: Callable[[Any], str] | None = None) -> Any:
    """Converts a value for `dumps`. Output is text, with its bytes too where text loses some."""
    bare = msgspec.structs.replace(value, value=None) if isinstance(value, Cell) else value
    found = msgspec.to_builtins(bare, builtin_types=(bytes,), str_keys=True, enc_hook=name_function)
    if isinstance(value, Result):
        for name in ("stdout", "stderr"):
            found[name] = getattr(value, name)
            if "\ufffd" not in found[name]:
                del found[f"{name}_bytes"]
    if isinstance(value, Cell):
        found |= _value_fields(value.value)
    return found


def _finite(value: Any) -> Any:
    """Turns infinity and NaN, which JSON lacks, into text that the server accepts or refuses."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return UNLIMITED if value > 0 else str(value)
    return value


@functools.cache
def _defaults(kind: Any) -> dict[str, object]:
    return {
        field.name: field.default_factory() if field.default is msgspec.NODEFAULT else field.default
        for field in msgspec.structs.fields(kind)
        if not field.required
    }


def params_of(op: Operation[Any], name_function: Callable[[Any], str] | None = None) -> Any:
    """The fields of a `spec` stand beside the operation's own.

    Defaults are left out, so that an older server takes every call that uses nothing new.
    """
    params = _finite(plain(op, name_function))
    params = params.pop("spec", {}) | params
    for part in filter(None, (op, getattr(op, "spec", None))):
        for name, default in _defaults(part.__class__).items():
            if type(value := getattr(part, name)) is type(default) and value == default:
                del params[name]
    return params


def operation_from(
    kind: type[Operation[R]], params: Any, attached: Attached = NOTHING, *, strict: bool = True
) -> Operation[R]:
    if not isinstance(params, dict):
        raise InvalidRequestError("The request must be a JSON object.")
    if "spec" in (own := kind.__struct_fields__):
        spec = {key: value for key, value in params.items() if key not in own or key == "spec"}
        params = {key: value for key, value in params.items() if key not in spec} | {"spec": spec}
    op: Operation[R] = convert(params, kind, attached, strict=strict)
    return op


def result_from(kind: Any, value: Any, attached: Attached) -> Any:
    if isinstance(kind, type) and issubclass(kind, Result):
        for name in ("stdout", "stderr"):
            value.setdefault(f"{name}_bytes", value[name])
        if value.get("is_tagged"):
            value["value"] = tagged.loads(json.dumps(value["value"]))
    return convert(value, kind, attached)


def error_to_json(error: SandroomError) -> dict[str, Any]:
    extra = {name: value for name, value in vars(error).items() if not name.startswith("_")}
    if isinstance(error, FileError):
        extra |= {name: getattr(error, name) for name in _FILE_FIELDS}
    elif error.status in (429, 503):
        extra["retry_after"] = getattr(error, "retry_after", 1)
    return {"code": error.code, **extra}


def _error_kinds(kind: type[SandroomError] = SandroomError) -> Iterator[type[SandroomError]]:
    yield kind
    for child in kind.__subclasses__():
        yield from _error_kinds(child)


def error_from_json(data: dict[str, Any]) -> SandroomError:
    table.operations()  # whose modules define the errors of their families
    kind = next((kind for kind in _error_kinds() if kind.code == data["code"]), SandroomError)
    error = kind(data["message"], data["hint"])
    for name, value in data.items():
        if not name.startswith("_") and not callable(getattr(kind, name, None)):
            setattr(error, name, value)
    if isinstance(error, FileError) and error.errno:
        error.errno = _LINUX_ERRNOS.get(error.errno, error.errno)
    return error

"""Operations, results and errors as JSON, for the server and its clients alike.

Bytes are a string where they are UTF-8, and otherwise {"base64": ...}. In a binary WebSocket
message, which is a 32-bit length, the JSON and then data, they can be {"attached": [start, end]}.
"""

import base64
import codecs
import errno
import functools
import io
import itertools
import json
import math
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar, get_origin

import msgspec
from msgspec import inspect

from sandroom.api import json_decoder, tagged
from sandroom.api.errors import (
    FileError,
    InvalidRequestError,
    SandroomError,
    TooLargeError,
    invalid,
)
from sandroom.api.json_encoder import PIECE, Encoder, Text, decoded, is_small, runs
from sandroom.api.operations import table
from sandroom.api.operations.base import Operation
from sandroom.api.plain import untagged
from sandroom.api.results import Cell, Result
from sandroom.api.slices import Steps, run_in_steps
from sandroom.api.threads import in_own_thread
from sandroom.api.units import UNLIMITED

MAX_JSON = 16 << 20
MAX_MESSAGE = 64 << 20
MAX_DEPTH = 64
MAX_ITEMS = 500_000
LENGTH = struct.Struct(">I")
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

    def view(self, start: int, end: int) -> memoryview:
        if not (0 <= start <= end <= len(self._data) and end - start <= self._left):
            raise ValueError
        self._left -= end - start
        return self._data[start:end]


Restore = Callable[[Any, Attached], Any]
NOTHING = Attached(memoryview(b""))


class Message(NamedTuple):
    value: Any
    attached: Attached = NOTHING


def dumps(value: object, *, attach: bool = False) -> str | bytes:
    """Encodes a value at once. On a server, that is only for one that is known to be small."""
    encoder = Encoder(attach=attach)
    text, parts = encoder.whole(value), encoder.attached
    return b"".join([LENGTH.pack(len(text)), text.encode(), *parts]) if parts else text


def _check_size(data: bytes) -> None:
    if len(data) > MAX_JSON:
        raise TooLargeError(f"The JSON is larger than {MAX_JSON >> 20} MiB.")


def _count_items(data: bytes, items: int = 0, depth: int = 0) -> int:
    """Adds to a count of items, and raises if there are too many or they are nested too deeply."""
    bare, strings = _STRING.subn(b"", data, MAX_ITEMS)
    brackets = bare.translate(None, _NOT_BRACKETS)
    items += bare.count(b",") + len(brackets)
    if strings == MAX_ITEMS or items > MAX_ITEMS:
        raise TooLargeError(f"The JSON has over {MAX_ITEMS:,} items.")
    levels = itertools.accumulate(1 if b in b"[{" else -1 for b in brackets)
    if depth + max(levels, default=0) > MAX_DEPTH:
        raise InvalidRequestError(f"The JSON is nested over {MAX_DEPTH} deep.")
    return items


def _check_bounds(data: bytes) -> None:
    _check_size(data)
    if len(data) > MAX_ITEMS or data.count(b"[") + data.count(b"{") > MAX_DEPTH:
        _count_items(data)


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


async def load(data: bytes, *, bounded: bool = True) -> Any:
    """Like `loads`, but it lets the event loop run meanwhile."""
    if len(data) <= json_decoder.PIECE:
        return loads(data, bounded=bounded)
    items = 0

    def parse(piece: bytes, depth: int) -> Any:
        nonlocal items
        if bounded and piece[:1] in (
            b"[",
            b"{",
        ):  # its outer brackets count as the comma that was cut
            items = _count_items(piece, items - 1, depth)
        return _DECODER.decode(piece.decode())

    if bounded:
        _check_size(data)
    start = len(codecs.BOM_UTF8) if data.startswith(codecs.BOM_UTF8) else 0
    try:
        return await run_in_steps(json_decoder.decode(memoryview(data)[start:], parse))
    except SandroomError:
        raise
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"That is not JSON: {error}.") from None


def _split(frame: str | bytes) -> tuple[bytes, Attached]:
    if isinstance(frame, str):
        return frame.encode(), NOTHING
    end = LENGTH.size + int.from_bytes(frame[: LENGTH.size])
    return frame[LENGTH.size : end], Attached(memoryview(frame)[end:])


def read_message(frame: str | bytes, *, bounded: bool = True) -> Message:
    text, attached = _split(frame)
    return Message(loads(text, bounded=bounded), attached)


async def load_message(frame: str | bytes, *, bounded: bool = True) -> Message:
    text, attached = _split(frame)
    return Message(await load(text, bounded=bounded), attached)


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
                return bytes(attached.view(start, end))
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


def convert_in_steps(value: Any, kind: Any, attached: Attached = NOTHING) -> Steps[Any]:
    """Like `convert`. The long lists of a struct are converted a run at a time."""
    is_struct = isinstance(kind, type) and issubclass(kind, msgspec.Struct)
    if not (is_struct and isinstance(value, dict)):
        return convert(value, kind, attached)
    lists: dict[str, list[Any]] = {}
    for field in msgspec.structs.fields(kind):
        items = value.get(field.name)
        if get_origin(field.type) is list and isinstance(items, list) and not is_small(items):
            lists[field.name] = []
            for run, _ in runs(items):
                lists[field.name] += convert(run, field.type, attached)
                yield
    rest = convert(value | {name: [] for name in lists}, kind, attached)
    return msgspec.structs.replace(rest, **lists)


def is_json(value: object) -> Steps[bool]:
    """Whether JSON holds it whole. This is far quicker than looking at each item in Python."""
    if isinstance(value, str) and len(value) > PIECE:
        for start in range(0, len(value), PIECE):
            if not (yield from is_json(value[start : start + PIECE])):
                return False
            yield
        return True
    if isinstance(value, list | dict) and not is_small(value):
        is_list = isinstance(value, list)
        for run, size in runs(value if isinstance(value, list) else value.items()):
            if size <= PIECE:
                is_whole = _survives_json(run if is_list else dict(run))
            elif is_list:
                is_whole = yield from is_json(run[0])
            else:
                key, item = run[0]
                is_whole = _survives_json({key: 0}) and (yield from is_json(item))
            if not is_whole:
                return False
            yield
        return True
    return _survives_json(value)


def _survives_json(value: object) -> bool:
    if isinstance(value, set | frozenset | bytes):  # which may be large
        return False
    try:
        return bool(msgspec.json.decode(msgspec.json.encode(value)) == value)
    except (TypeError, ValueError, ArithmeticError, RecursionError):
        return False


async def _value_fields(value: object) -> dict[str, Any]:
    try:
        if await run_in_steps(is_json(value)):
            return {"value": value}
        encode = functools.partial(tagged.encode, {"value": value})
        return encode() if is_small(value) else await in_own_thread(encode)
    except tagged.TooLarge as error:
        return {"truncated": True, "value_omitted": str(error)}
    except RecursionError:
        return {"truncated": True, "value_omitted": "it is too deep"}


def _is_text(data: bytes) -> Steps[bool]:
    for number, text in enumerate(decoded(data)):
        if "\ufffd" in text:
            return False
        if number:
            yield
    return True


async def reply_of(result: object) -> Any:
    """Prepares a result for an encoder. Output is text, and bytes too where text loses some."""
    if not isinstance(result, Result):
        return result
    fields = msgspec.structs.asdict(result)
    for name in ("stdout", "stderr"):
        fields[name] = Text(data := fields[f"{name}_bytes"])
        if not data or await run_in_steps(_is_text(data)):
            del fields[f"{name}_bytes"]
    if isinstance(result, Cell):
        fields["value"] = None
        fields |= await _value_fields(result.value)
    return fields


def without_text(reply: Any) -> Any:
    """Gives a reply's output as bytes alone, for a client that makes the text itself."""
    if not (isinstance(reply, dict) and isinstance(reply.get("stdout"), Text)):
        return reply
    fields = dict(reply)
    for name in ("stdout", "stderr"):
        fields[f"{name}_bytes"] = fields.pop(name).data
    return fields


def plain(value: object, name_function: Callable[[Any], str] | None = None) -> Any:
    return msgspec.to_builtins(value, builtin_types=(bytes,), str_keys=True, enc_hook=name_function)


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


def _copied(data: memoryview) -> Steps[bytes]:
    copy = io.BytesIO()
    for start in range(0, len(data), 8 * PIECE):
        copy.write(data[start : start + 8 * PIECE])
        yield
    return copy.getvalue()


async def load_result(kind: Any, value: Any, attached: Attached) -> Any:
    """Like `result_from`, but it lets the event loop run meanwhile."""
    if isinstance(kind, type) and issubclass(kind, Result):
        for name in ("stdout", "stderr"):
            match value.setdefault(f"{name}_bytes", value.get(name)):
                case {"attached": [int(start), int(end)]}:
                    value[f"{name}_bytes"] = await run_in_steps(_copied(attached.view(start, end)))
        if value.get("is_tagged"):
            value["value"] = await in_own_thread(functools.partial(untagged, value["value"]))
    return await run_in_steps(convert_in_steps(value, kind, attached))


def result_from(kind: Any, value: Any, attached: Attached) -> Any:
    if isinstance(value, msgspec.Struct):  # from `load_result`
        return value
    if isinstance(kind, type) and issubclass(kind, Result):
        for name in ("stdout", "stderr"):
            value.setdefault(f"{name}_bytes", value.get(name))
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

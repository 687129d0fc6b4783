"""What every wall does alike for a call that needs approval. Does no I/O."""

import base64
import dataclasses
import datetime
import enum
import inspect
import json
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from sandroom.api.calls import BadArguments
from sandroom.api.errors import InvalidRequestError, NotFoundError
from sandroom.api.specs import Function, checked

MAX_HELD_BYTES = 1 << 20  # of the arguments of all the calls that wait in one room
TOO_MANY = "Too many calls are waiting for approval, or their arguments exceed 1 MiB."
# A saved call can be approved for a year. So the record that it ran can go after that, and a margin
# for clocks that differ. js/src/isolate/approvals.js has the same two.
APPROVABLE_SECONDS = 365 * 86400
SPENT_KEPT_SECONDS = 400 * 86400
_MAX_DEPTH = 24
_MAX_REASON = 1000
_LONG_INTEGER = 1024  # bits

Denials = Sequence[str] | Mapping[str, str]


class Answer(NamedTuple):
    is_approved: bool
    reason: str = ""  # of a denial


def read_answers(approve: Sequence[str], deny: Denials) -> dict[str, Answer]:
    """Validates the arguments of `resume`, and gives the answer for each id."""
    if isinstance(deny, Mapping):
        reasons = checked("deny", dict(deny), dict[str, str])
    else:
        reasons = dict.fromkeys(checked("deny", deny, list[str]), "")
    answers = dict.fromkeys(checked("approve", approve, list[str]), Answer(True))
    for both in answers.keys() & reasons.keys():
        raise InvalidRequestError(f"Call {both!r:.80} is both approved and denied.", "Choose one.")
    if any(len(reason) > _MAX_REASON for reason in reasons.values()):
        raise InvalidRequestError("A reason takes at most 1,000 characters.")
    return answers | {name: Answer(False, reason) for name, reason in reasons.items()}


def check_waiting(answered: Collection[str], waiting: Collection[str]) -> None:
    for name in answered:
        if name not in waiting:
            raise NotFoundError(
                f"No call {name!r:.80} is waiting for approval.",
                "It was answered, or its code has ended. pending() lists those that wait.",
            )


def denial(name: str, reason: str) -> str:
    """Returns the message for the code. js/src/isolate/approvals.js words it the same."""
    return f"{name} was denied: {reason}" if reason else f"{name} was denied."


def _text(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _fields(value: Any) -> dict[Any, Any] | None:
    """Reads an object's own fields, since its serialiser may leave some out or change them."""
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    return dict(value) if hasattr(value, "model_validate") else None


def _as_json(value: Any, depth: int = 0) -> Any:
    """Turns an argument into JSON data. What JSON has no form for becomes text."""
    if depth > _MAX_DEPTH:
        raise BadArguments("the arguments are nested too deeply to be shown for approval.")
    if isinstance(value, enum.Enum):
        return _as_json(value.value, depth + 1)
    if isinstance(value, int):
        return value if value.bit_length() < _LONG_INTEGER else hex(value)
    if value is None or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, bytes | bytearray):
        return base64.b64encode(value).decode()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, list | tuple | set | frozenset):
        return [_as_json(item, depth + 1) for item in value]
    if (fields := _fields(value)) is None:
        return _text(str(value))
    if all(type(key) is str and _text(key) == key for key in fields):
        return {key: _as_json(item, depth + 1) for key, item in fields.items()}
    return _as_json(list(fields.items()), depth)  # as text, two keys could be the same


def by_position(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Shows the arguments of a function whose parameters have no known names.

    Keywords count as one more object, and a lone object is shown as it is.
    """
    values = _as_json([*args, kwargs] if kwargs else args)
    match values:
        case [dict(fields)] if fields and "0" not in fields:
            return fields
    return {str(position): value for position, value in enumerate(values)}


def by_name(
    signature: inspect.Signature | None, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Shows the arguments with which a function would be called, by its parameters' names."""
    if not signature:
        return by_position(args, kwargs)
    try:
        bound = signature.bind(*args, **kwargs).arguments
    except TypeError:
        return by_position(args, kwargs)
    if args and all(each.kind is each.VAR_POSITIONAL for each in signature.parameters.values()):
        return by_position(args, kwargs)
    shown = _as_json(bound if args else kwargs)
    return shown if isinstance(shown, dict) else by_position(args, kwargs)


def show(granted: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Checks a call without running it, and gives its arguments as the approver sees them.

    The check is the callable's `show_arguments`, since only the process that granted a function
    knows its annotations. It blocks, and raises BadArguments.
    """
    check = getattr(granted.function, "show_arguments", by_position)
    shown = check(args, kwargs)
    if not isinstance(shown, dict) or size_of(shown) > MAX_HELD_BYTES:
        raise BadArguments("the arguments are too large to be shown for approval.")
    return shown


def size_of(shown: dict[str, Any]) -> int:
    return len(json.dumps(shown, ensure_ascii=False, allow_nan=False).encode())

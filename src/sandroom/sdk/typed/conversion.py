"""Converts what a room sent to an annotated type, by msgspec's rules.

Where those are missing or too loose, a hint's part is replaced with a `_Custom` type, for which
msgspec calls our function.
"""

import datetime
import enum
import functools
import re
import typing
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from pathlib import PurePath
from types import GenericAlias
from typing import Any

import msgspec

from sandroom.api.diagnostics import logger
from sandroom.sdk.typed import annotations
from sandroom.sdk.typed.annotations import Field, Names

Convert = Callable[[Any], Any]
_MIDNIGHT = "T00:00:00.000Z"  # how JavaScript ends `new Date("2024-02-29")`
_TWO_PLACES = re.compile(r" - at `\$([^`]*)` - at `\$([^`]*)`")
_FROM_TEXT = ("fractions", "ipaddress")  # modules whose classes are made from their text
_outcomes: ContextVar[dict[tuple[int, int], Any]] = ContextVar("outcomes")


class _Custom(type):
    """A type whose values come from its function, which raises ValueError for a wrong one."""

    convert: Convert

    def __instancecheck__(cls, instance: object) -> bool:
        return True  # msgspec only asks about values that `convert` has given


def _custom(function: Convert) -> _Custom:
    return _Custom("Custom", (), {"convert": staticmethod(function)})


def _convert_other(kind: Any, value: Any) -> Any:
    """Converts to a type that msgspec does not know. msgspec then checks the result's type."""
    try:
        if isinstance(kind, _Custom):
            return kind.convert(value)
        if annotations.needs_pydantic(kind):  # in a msgspec Struct, whose hints are not replaced
            return _by_pydantic(kind)(value)
    except msgspec.ValidationError as error:  # msgspec adds the place only to other errors
        raise ValueError(str(error)) from None
    if kind is complex and type(value) in (int, float, str):
        return complex(value)
    if isinstance(kind, type) and isinstance(value, str):
        if kind.__module__ == "fractions" and not re.fullmatch(r"-?\d+([/.]\d*[1-9]\d*)?", value):
            raise ValueError("Invalid fraction")  # an exponent could take hours to expand
        if issubclass(kind, PurePath) or kind.__module__ in _FROM_TEXT:
            return kind(value)
    return value


def convert(value: object, kind: Any) -> Any:
    """Converts a value to a type from `Types.of`, or raises msgspec.ValidationError.

    Text is never read as base64. A text key may become another type, because JavaScript has only
    text keys.
    """
    return msgspec.convert(
        value, kind, str_keys=True, builtin_types=(bytes, bytearray), dec_hook=_convert_other
    )


def explain(error: Exception) -> str:
    """Joins the places that each level of a nested value has added to the message."""
    text, count = f"{error!s:.2000}", 1
    while count:
        text, count = _TWO_PLACES.subn(r" - at `$\2\1`", text)
    return text[:500]


def _by_pydantic(hint: Any) -> Convert:
    from sandroom.sdk.typed import pydantic_types

    return pydantic_types.converter(hint)


def _date(value: Any) -> Any:
    return convert(
        value.removesuffix(_MIDNIGHT) if isinstance(value, str) else value, datetime.date
    )


def _first_fit(members: tuple[Any, ...], value: Any) -> tuple[Any, list[str]]:
    """Gives the converted value, or else why each member refused it."""
    problems = []
    # A value that is one of the members already is not turned into another.
    for member in sorted(members, key=lambda member: member is not type(value)):
        try:
            return convert(value, member), []
        except msgspec.ValidationError as error:
            problems.append(explain(error))
    return None, problems


def _any_of(members: tuple[Any, ...], value: Any) -> Any:
    """Outcomes are remembered, or a union that holds itself would take exponential time."""
    outcomes = _outcomes.get({})
    token = _outcomes.set(outcomes)
    try:
        key = id(members), id(value)
        if key not in outcomes:
            outcomes[key] = value, _first_fit(members, value)  # the value keeps its id taken
    finally:
        _outcomes.reset(token)
    converted, problems = outcomes[key][1]
    if problems:
        raise ValueError(f"It fits no member of the union ({'; '.join(problems)})")
    return converted


def _one_of(choices: Iterable[Any], value: Any) -> Any:
    """Finds the choice that crosses as `value`, from Python or from JavaScript."""
    from sandroom.api.inputs import as_json

    for choice in choices:
        plain = choice.value if isinstance(choice, enum.Enum) else choice
        with suppress(TypeError):
            if isinstance(plain, bool) == isinstance(value, bool) and value in (
                plain,
                as_json(plain),
            ):
                return choice
    raise ValueError(f"Invalid enum value {value!r:.80}")


def _whole_dict(kind: Any, value: Any) -> Any:
    converted = convert(value, kind)
    if len(converted) < len(value):
        raise ValueError("Two of its keys are the same")
    return converted


def _is_supported(hint: Any) -> bool:
    try:
        msgspec.json.Decoder(hint)
    except (TypeError, NameError):
        return False
    return True


class Types:
    """Gives the types that `convert` takes, for the hints of one function."""

    def __init__(self, names: Names) -> None:
        self._names = names
        self._named: dict[Any, _Custom] = {}

    def of(self, hint: Any) -> Any:
        """The hint, with Any in place of each part that cannot be checked."""
        hint = annotations.bare(hint)
        origin, parts = typing.get_origin(hint), typing.get_args(hint)
        if annotations.needs_pydantic(hint):
            return _custom(_by_pydantic(hint))
        if getattr(origin or hint, "_is_protocol", False):
            return Any
        if hint is datetime.date:
            return _custom(_date)
        if origin is typing.Literal or isinstance(hint, enum.EnumType):
            return (
                hint if _is_supported(hint) else _custom(functools.partial(_one_of, parts or hint))
            )
        if origin in annotations.UNIONS:
            members = tuple(map(self.of, parts))
            union: Any = typing.Union[members]  # noqa: UP007 (the members are known only now)
            return union if _is_supported(union) else _custom(functools.partial(_any_of, members))
        if origin is typing.Annotated:
            inner = self.of(parts[0])
            for annotated in (typing.Annotated[(inner, *parts[1:])], hint):
                if _is_supported(annotated):
                    return annotated
            logger.warning("A host function's annotation %r cannot be checked in full.", hint)
            return inner
        if value := annotations.alias_value(hint):
            return self._later(hint, lambda: functools.partial(convert, kind=self.of(value)))
        if (fields := annotations.record_fields(hint, self._names)) is not None:
            return self._later(hint, lambda: self._record(origin or hint, fields))
        return self._generic(hint, origin, parts)

    def _generic(self, hint: Any, origin: Any, parts: tuple[Any, ...]) -> Any:
        if origin is Iterable:  # msgspec would not check the items of an Iterable
            origin = Collection
        if origin and parts:
            with suppress(TypeError):
                hint = origin[tuple(part if part is ... else self.of(part) for part in parts)]
        if not _is_supported(hint):
            logger.warning("A host function's annotation %r cannot be checked in full.", hint)
            return Any
        is_mapping = isinstance(origin, type) and issubclass(origin, Mapping)
        if is_mapping and parts and parts[0] is not str:
            return _custom(functools.partial(_whole_dict, hint))
        return hint

    def _later(self, hint: Any, make: Callable[[], Convert]) -> _Custom:
        """Looks into a type only when a value needs it, since it may hold itself."""
        made = functools.cache(make)
        return self._named.setdefault(hint, _custom(lambda value: made()(value)))

    def _record(self, kind: Any, fields: list[Field]) -> Convert:
        types = {field.name: self.of(field.hint) for field in fields}
        if annotations.is_named_tuple(kind):
            in_order = tuple(types.values())

            def named_tuple(value: Any) -> Any:
                given = in_order[: len(convert(value, list))]
                return kind(*convert(value, GenericAlias(tuple, given)))

            return named_tuple
        for field in fields:
            if not field.is_required:
                types[field.name] = typing.NotRequired[types[field.name]]
        shape = typing.TypedDict("shape", types)  # type: ignore[misc]
        computed = [field.name for field in fields if not field.is_read]
        has_own_init = not annotations.is_typed_dict(kind) and not kind.__dataclass_params__.init

        def record(value: Any) -> Any:
            given = convert(value, shape)
            if len(given) < len(value):  # msgspec would drop the key in silence
                unknown = next(key for key in value if key not in given)
                raise ValueError(f"Object contains unknown field `{unknown!s:.80}`")
            if has_own_init:
                return convert(value, kind)
            for name in computed:  # a result has them, so code may well send them back
                given.pop(name, None)
            return kind(**given)

        return record

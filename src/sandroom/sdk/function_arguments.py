"""Checks the arguments of a host function against its signature, by msgspec's rules."""

import dataclasses
import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from pathlib import PurePath
from typing import Any

import msgspec

from sandroom.api.calls import BadArguments
from sandroom.api.diagnostics import logger


class _AnyOf(type):
    """Stands for a union that msgspec does not take, such as `str | bytes`."""

    members: tuple[Any, ...]

    def __instancecheck__(cls, instance: object) -> bool:
        return True  # msgspec only asks about values that `_convert_other` has checked


def _convert_other(kind: Any, value: Any) -> Any:
    """Converts to a type that msgspec does not know. msgspec then checks the result's type."""
    if isinstance(kind, _AnyOf):
        # A value that is one of the members already is not turned into another.
        for member in sorted(kind.members, key=lambda member: member is not type(value)):
            with suppress(msgspec.ValidationError):
                return _convert(value, member)
        raise TypeError(f"Got `{type(value).__name__}`")
    if hasattr(kind, "model_validate"):  # a Pydantic model
        return kind.model_validate(value)
    if isinstance(kind, type) and issubclass(kind, PurePath) and isinstance(value, str):
        return kind(value)
    if kind is complex and type(value) in (int, float):
        return complex(value)
    return value


def _check_nothing_is_dropped(given: object, converted: object) -> None:
    """Refuses keys that a TypedDict or a dataclass does not declare, which msgspec would drop."""
    if given is converted:
        return
    if isinstance(given, list) and isinstance(converted, list | tuple):
        for pair in zip(given, converted, strict=False):
            _check_nothing_is_dropped(*pair)
    if not isinstance(given, dict):
        return
    if dataclasses.is_dataclass(converted):
        kept = {name: getattr(converted, name, None) for name in converted.__dataclass_fields__}
    elif isinstance(converted, dict):
        kept = converted
        if len(kept) == len(given) and kept.keys() != given.keys():  # the keys were converted
            kept = dict(zip(given, kept.values(), strict=True))
    else:
        return
    for key, item in given.items():
        if key not in kept:
            raise msgspec.ValidationError(f"Object contains unknown field `{key}`")
        _check_nothing_is_dropped(item, kept[key])


def _convert(value: object, kind: Any) -> Any:
    """Converts a value to an annotated type, or raises msgspec.ValidationError.

    Text is never read as base64. A text key may become another type, because JavaScript has only
    text keys.
    """
    converted = msgspec.convert(
        value, kind, str_keys=True, builtin_types=(bytes, bytearray), dec_hook=_convert_other
    )
    _check_nothing_is_dropped(value, converted)
    return converted


def _checkable(hint: Any) -> Any:
    """The hint, with Any in place of each part that cannot be checked."""
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if getattr(origin or hint, "_is_protocol", False):
        return Any
    if origin is typing.Literal:
        return hint if _is_supported(hint) else Any
    if origin is typing.Annotated:
        return typing.Annotated[(_checkable(parts[0]), *parts[1:])]
    if origin in (typing.Union, types.UnionType):
        members = tuple(map(_checkable, parts))
        union: Any = typing.Union[members]  # noqa: UP007 (the members are known only now)
        return union if _is_supported(union) else _AnyOf("AnyOf", (), {"members": members})
    if origin is Iterable:  # msgspec would not check the items of an Iterable
        origin = Collection
    if origin and parts:
        with suppress(TypeError):
            hint = origin[tuple(part if part is ... else _checkable(part) for part in parts)]
    if _is_supported(hint):
        return hint
    logger.warning("A host function's annotation %r cannot be checked in full.", hint)
    return dict if typing.is_typeddict(hint) else Any


def _is_supported(hint: Any) -> bool:
    try:
        msgspec.json.Decoder(hint)
    except (TypeError, NameError):
        return False
    return True


def _namespace(function: Any) -> dict[str, Any]:
    """The names that the function's annotations can use."""
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return _namespace(function.func)
    module = sys.modules.get(getattr(function, "__module__", ""))
    names = dict(getattr(function, "__globals__", None) or getattr(module, "__dict__", {}))
    with suppress(TypeError, ValueError):
        names |= inspect.getclosurevars(function).nonlocals
    return names


def _resolve(annotation: object, names: dict[str, Any]) -> Any:
    """Evaluates an annotation.

    A name that exists only for a type checker becomes Any, so that the rest can still be checked.
    """
    holder = types.SimpleNamespace(__annotations__={"hint": annotation})
    try:
        return typing.get_type_hints(holder, names, {}, include_extras=True)["hint"]
    except Exception as error:  # an annotation is any expression
        logger.warning("A host function's annotation %r cannot be checked: %s", annotation, error)
        if isinstance(error, NameError) and error.name and error.name not in names:
            return _resolve(annotation, names | {error.name: Any})
        return Any


class _Parameter:
    """One annotated parameter of a host function."""

    def __init__(self, parameter: inspect.Parameter, names: dict[str, Any]) -> None:
        hint = _resolve(parameter.annotation, names)
        written = parameter.annotation
        self._label = written if isinstance(written, str) else inspect.formatannotation(written)
        self._name = parameter.name
        self._takes_none = parameter.default is None  # as in `limit: int = None`
        is_keywords = parameter.kind is parameter.VAR_KEYWORD
        self.is_unpacked = is_keywords and typing.get_origin(hint) is typing.Unpack
        self._kind = _checkable(typing.get_args(hint)[0] if self.is_unpacked else hint)

    def convert(self, value: object, word: str | None = None) -> Any:
        """Returns the value as the parameter's type, or raises BadArguments.

        A call from a shell also has the argument's original text, `word`. That is tried if the
        value that was parsed from it as JSON does not fit.
        """
        if value is None and self._takes_none:
            return None
        try:
            converted = _convert(value, self._kind)
        except (msgspec.ValidationError, RecursionError) as error:
            if word is not None:
                with suppress(msgspec.ValidationError):
                    return _convert(word, self._kind)
            problem = f"argument {self._name!r} must be {self._label}. {error!s:.500}."
            raise BadArguments(problem) from None
        is_rounded = word and isinstance(value, float) and isinstance(converted, Decimal)
        return _convert(word, self._kind) if is_rounded else converted


def _signature(function: Callable[..., Any], follow_wrapped: bool) -> inspect.Signature | None:
    options: dict[str, Any] = {"follow_wrapped": follow_wrapped}
    if sys.version_info >= (3, 14):  # where a name that is not defined would raise
        import annotationlib

        options["annotation_format"] = annotationlib.Format.FORWARDREF
    try:
        return inspect.signature(function, **options)
    except (TypeError, ValueError):  # a built-in with no signature
        return None


def _passes_arguments_on(signature: inspect.Signature) -> bool:
    parameters = signature.parameters.values()
    return any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters)


class Checker:
    """Checks calls to one function. It looks through decorators that take *args or **kwargs."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._signature = own = _signature(function, follow_wrapped=False)
        if not own or _passes_arguments_on(own):
            self._signature = _signature(function, follow_wrapped=True)
        self._is_decorated = self._signature != own
        parameters = self._signature.parameters.values() if self._signature else ()
        annotated = [each for each in parameters if each.annotation is not each.empty]
        names = _namespace(function) if annotated else {}
        self._parameters = {each.name: _Parameter(each, names) for each in annotated}
        self._bound_by_count: dict[int, Mapping[str, Any]] = {}

    def _bind(
        self, signature: inspect.Signature, count: int, keywords: Collection[str]
    ) -> Mapping[str, Any]:
        """Gives each parameter its position or keyword, so that the call can keep its shape.

        Binding is slow, so short positional calls are remembered. Keywords can be of any size.
        """
        if not keywords and count in self._bound_by_count:
            return self._bound_by_count[count]
        bound = signature.bind(*range(count), **{name: name for name in keywords}).arguments
        if not keywords and count <= len(signature.parameters):
            self._bound_by_count[count] = bound
        return bound

    def check(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], words: Mapping[str, str]
    ) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """Gives the arguments as their annotated types, or raises BadArguments."""
        if not self._signature:
            return args, kwargs
        try:
            bound = self._bind(self._signature, len(args), kwargs)
        except TypeError as mismatch:
            if self._is_decorated:  # the decorator may supply or take some of them
                return args, kwargs
            raise BadArguments(f"{mismatch!s:.500}") from None
        if not self._parameters:
            return args, kwargs
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        for name, parameter in self._parameters.items():
            found = bound.get(name, ())
            places = found if isinstance(found, tuple | dict) else [found]
            if parameter.is_unpacked:
                given |= parameter.convert({place: given[place] for place in places})
                continue
            for place in places:
                given[place] = parameter.convert(given[place], words.get(str(place)))
        return [given.pop(position) for position in range(len(args))], given

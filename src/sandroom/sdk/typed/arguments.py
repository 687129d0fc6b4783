"""Checks the arguments of a call against the host function's signature."""

import functools
import inspect
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import msgspec

from sandroom.api.calls import BadArguments
from sandroom.sdk.typed.annotations import Contract
from sandroom.sdk.typed.conversion import Types, convert, explain

if typing.TYPE_CHECKING:
    from sandroom.api.declarations.schemas import Parameters


class _Parameter:
    """One annotated parameter of a host function."""

    def __init__(self, parameter: inspect.Parameter, hint: Any, types: Types) -> None:
        written = parameter.annotation
        self._label = written if isinstance(written, str) else inspect.formatannotation(written)
        self._name = parameter.name
        self._takes_none = parameter.default is None  # as in `limit: int = None`
        is_keywords = parameter.kind is parameter.VAR_KEYWORD
        self.is_unpacked = is_keywords and typing.get_origin(hint) is typing.Unpack
        self._kind = types.of(typing.get_args(hint)[0] if self.is_unpacked else hint)

    def convert(self, value: object, word: str | None = None) -> Any:
        """Returns the value as the parameter's type, or raises BadArguments.

        A call from a shell also has the argument's original text, `word`. That is tried if the
        value that was parsed from it as JSON does not fit.
        """
        if value is None and self._takes_none:
            return None
        try:
            converted = convert(value, self._kind)
        except (msgspec.ValidationError, RecursionError) as error:
            if word is not None:
                with suppress(msgspec.ValidationError):
                    return convert(word, self._kind)
            problem = f"argument {self._name!r} must be {self._label}. {explain(error)}."
            raise BadArguments(problem) from None
        is_rounded = word and isinstance(value, float) and isinstance(converted, Decimal)
        return convert(word, self._kind) if is_rounded else converted


class Checker:
    """Checks calls to one function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._contract = contract = Contract(function)
        self.signature = contract.signature
        self._parameters = {}
        if contract.hints:
            types = Types(contract.names)
            for each in contract.parameters:
                if each.name in contract.hints:
                    self._parameters[each.name] = _Parameter(each, contract.hints[each.name], types)
        self._keywords_by_position: dict[int, bool] = {}
        self._bound_by_count: dict[int, Mapping[str, Any]] = {}

    @functools.cached_property
    def _declared(self) -> "Parameters":
        from sandroom.api.declarations.schemas import Parameters
        from sandroom.sdk.typed.schemas import input_schema

        return Parameters(input_schema(self._contract))

    def _ends_in_keywords(self, args: Sequence[Any]) -> bool:
        """Whether the last argument stands for keywords, which JavaScript has no other way to pass.

        The rule is the one by which `describe` declares the function.
        """
        if not (args and type(args[-1]) is dict):
            return False
        position = min(len(args) - 1, len(self._contract.parameters))
        if position not in self._keywords_by_position:
            self._keywords_by_position[position] = self._declared.fills_keywords(position)
        is_object = self._keywords_by_position[position]
        return is_object and all(isinstance(key, str) for key in args[-1])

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
        as_given = args, kwargs
        # In a shell, a word that looks like an object may be meant as text.
        is_object = self.signature and not (kwargs or words) and self._ends_in_keywords(args)
        if is_object:
            args, kwargs = args[:-1], args[-1]
        if kwargs and (fixed := self._contract.fixed.intersection(kwargs)):
            raise BadArguments(f"got an unexpected keyword argument {min(fixed)!r}")
        if not self.signature:
            return as_given
        try:
            bound = self._bind(self.signature, len(args), kwargs)
        except TypeError as mismatch:
            if self._contract.is_decorated:  # the decorator may supply or take some of them
                return as_given
            keys = f" (the object's keys are {list(kwargs)!r:.200})" if is_object else ""
            raise BadArguments(f"{mismatch!s:.500}{keys}") from None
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

"""Reads the annotations of a host function, and of the classes that those name."""

import dataclasses
import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from sandroom.api.diagnostics import logger

Names = Mapping[str, Any]
NO_DEFAULT: Any = inspect.Parameter.empty
UNIONS = (typing.Union, types.UnionType)


class Field(NamedTuple):
    name: str
    hint: Any
    is_required: bool
    default: Any = NO_DEFAULT
    is_read: bool = True  # its class is made from it
    is_written: bool = True  # an instance has it


def _unwrap(function: Any) -> Any:
    """Takes off decorators, but not a partial that `update_wrapper` has made look like one."""
    return inspect.unwrap(function, stop=lambda layer: isinstance(layer, functools.partial))


def _with_plain_partials(function: Any) -> Any:
    """`inspect` would look through such a partial, and show the parameters that it has bound."""
    if not isinstance(inner := _unwrap(function), functools.partial):
        return function
    return functools.partial(_with_plain_partials(inner.func), *inner.args, **inner.keywords)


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


def _hints(owner: Any, scope: dict[str, Any] | None, fallback: Names) -> dict[str, Any]:
    """Evaluates annotations.

    A name that exists only for a type checker becomes Any, so that the rest can still be checked.
    """
    added: dict[str, Any] = {}
    while True:
        try:
            # Locals keep `typing` from reusing another module's answer. A class has its own.
            local = None if scope is None and not added else added
            return typing.get_type_hints(owner, scope, local, include_extras=True)
        except Exception as error:  # an annotation is any expression
            name = error.name if isinstance(error, NameError) else None
            if name not in fallback:
                logger.warning("A host function's annotation cannot be checked: %s", error)
            if not name or name in added:
                return {}
            added[name] = fallback.get(name, Any)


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


def _fixed_keywords(function: Any) -> set[str]:
    function = _unwrap(function)
    if not isinstance(function, functools.partial):
        return set()
    return {*function.keywords, *_fixed_keywords(function.func)}


class Contract:
    """What a function takes and gives. It looks through decorators that take *args or **kwargs."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.signature = own = _signature(function, follow_wrapped=False)
        if not own or _passes_arguments_on(own):
            self.signature = _signature(_with_plain_partials(function), follow_wrapped=True)
        self.is_decorated = self.signature != own
        # What `partial` has bound is the host's choice, such as a token or the user's id.
        self.fixed = _fixed_keywords(function)
        parameters = self.signature.parameters.values() if self.signature else ()
        self.parameters = [each for each in parameters if each.name not in self.fixed]
        annotated = [each for each in self.parameters if each.annotation is not each.empty]
        self.hints = {each.name: self.resolve(each.annotation) for each in annotated}

    @functools.cached_property
    def names(self) -> dict[str, Any]:
        return _namespace(self._function)

    def resolve(self, annotation: object) -> Any:
        holder = types.SimpleNamespace(__annotations__={"hint": annotation})
        return _hints(holder, self.names, {}).get("hint", Any)


def docstring(function: Any) -> str | None:
    if isinstance(function, functools.partial) and "__doc__" not in vars(function):
        return docstring(function.func)
    call = type(function).__call__  # of an object that is called, whose class may say less
    return (inspect.isfunction(call) and call.__doc__ and inspect.getdoc(call)) or inspect.getdoc(
        function
    )


def _substitute(hint: Any, generic: Any) -> Any:
    """Fills in the type variables of `generic`, such as `Page[Order]`, where `hint` has them."""
    variables = getattr(typing.get_origin(generic), "__parameters__", ())
    given = dict(zip(variables, typing.get_args(generic), strict=False))
    if isinstance(hint, typing.TypeVar):
        return given.get(hint, hint)
    if given and typing.get_origin(hint) and (own := getattr(hint, "__parameters__", ())):
        return hint[tuple(given.get(variable, variable) for variable in own)]
    return hint


def alias_value(hint: Any) -> Any:
    """Gives what a `type` statement's alias stands for, or None for any other hint."""
    alias = typing.get_origin(hint) or hint
    if type(alias).__name__ != "TypeAliasType":
        return None
    return _substitute(alias.__value__, hint) or types.NoneType


def bare(hint: Any) -> Any:
    """Takes off the wrappers that say nothing about a value at run time."""
    if typing.get_origin(hint) in (typing.Required, typing.NotRequired, typing.Final):
        return bare(typing.get_args(hint)[0])
    if getattr(typing.get_origin(hint), "_name", None) == "ReadOnly":
        return bare(typing.get_args(hint)[0])
    if isinstance(hint, typing.NewType):
        return bare(hint.__supertype__)
    if isinstance(hint, typing.TypeVar):
        return Any
    return types.NoneType if hint is None else hint


def is_typed_dict(kind: Any) -> bool:
    """`typing.is_typeddict` does not know those of typing_extensions."""
    return isinstance(kind, type) and issubclass(kind, dict) and hasattr(kind, "__required_keys__")


def is_named_tuple(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, tuple) and hasattr(kind, "_fields")


def _typed_dict_field(kind: Any, name: str, hint: Any) -> Field:
    # `__required_keys__` misses these two markers where annotations are strings.
    marked = typing.get_args(hint)[0] if typing.get_origin(hint) is typing.Annotated else hint
    marker = typing.get_origin(marked)
    if marked is not hint:
        hint = typing.Annotated[(bare(marked), *hint.__metadata__)]
    is_required = name in kind.__required_keys__ and marker is not typing.NotRequired
    return Field(name, hint, is_required or marker is typing.Required)


def _dataclass_field(field: dataclasses.Field[Any], hint: Any) -> Field:
    has_default = field.default is not dataclasses.MISSING
    is_required = field.init and not has_default and field.default_factory is dataclasses.MISSING
    default = field.default if has_default else NO_DEFAULT
    if isinstance(hint, dataclasses.InitVar):
        return Field(field.name, hint.type, is_required, default, is_written=False)
    return Field(field.name, hint, is_required, default, is_read=field.init)


def record_fields(hint: Any, names: Names) -> list[Field] | None:
    """Lists the fields of a dataclass, TypedDict or NamedTuple. Gives None for any other hint."""
    kind: Any = typing.get_origin(hint) or hint
    is_dataclass = isinstance(kind, type) and hasattr(kind, "__dataclass_fields__")
    if not (is_dataclass or is_typed_dict(kind) or is_named_tuple(kind)):
        return None
    hints = _hints(kind, None, {**names, kind.__name__: kind})
    if is_dataclass:
        fields = [
            _dataclass_field(field, hints.get(name, Any))
            for name, field in kind.__dataclass_fields__.items()
            if typing.ClassVar not in (hints.get(name), typing.get_origin(hints.get(name)))
        ]
    elif is_typed_dict(kind):
        keys = hints or sorted(kind.__required_keys__ | kind.__optional_keys__)
        fields = [_typed_dict_field(kind, name, hints.get(name, Any)) for name in keys]
    else:
        defaults = kind._field_defaults
        fields = [Field(name, hints.get(name, Any), name not in defaults) for name in kind._fields]
    return [field._replace(hint=_substitute(field.hint, hint)) for field in fields]


def struct_fields(hint: Any) -> list[Field]:
    """Lists the fields of a msgspec Struct, its tag first, under the names that cross."""
    config = (typing.get_origin(hint) or hint).__struct_config__
    fields = [Field(config.tag_field, typing.Literal[config.tag], True)] if config.tag_field else []
    for field in msgspec.structs.fields(hint):
        default = NO_DEFAULT if field.default is msgspec.NODEFAULT else field.default
        fields.append(Field(field.encode_name, field.type, field.required, default))
    return fields


def _is_pydantic_rule(note: Any) -> bool:
    """Whether a part of an `Annotated` makes Pydantic check something. A description does not."""
    if type(note).__name__ == "FieldInfo":
        return bool(note.metadata or note.discriminator)
    package = type(note).__module__.partition(".")[0]
    return package in ("pydantic", "annotated_types") or hasattr(
        note, "__get_pydantic_core_schema__"
    )


def needs_pydantic(hint: Any) -> bool:
    """Whether Pydantic has rules of its own for this hint. It is never imported to find out."""
    if "pydantic" not in sys.modules:
        return False
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Annotated:
        return any(map(_is_pydantic_rule, parts[1:]))
    if origin in UNIONS:  # of models, among which Pydantic picks the one that fits best
        members = [part for part in parts if part is not types.NoneType]
        return len(members) > 1 and all(map(needs_pydantic, members))
    marks = ("__get_pydantic_core_schema__", "__pydantic_validator__")
    return isinstance(kind := origin or hint, type) and any(hasattr(kind, mark) for mark in marks)

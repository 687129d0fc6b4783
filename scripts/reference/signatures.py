"""Writes types and signatures as a user would, and alike on every version of Python."""

import inspect
import types
import typing
from typing import get_args, get_origin

_WIDTH = 80
_STARS = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}


def _value_text(value):
    if isinstance(value, float):
        return f"{value:g}"
    return f'"{value}"' if isinstance(value, str) else repr(value)


def type_text(annotation):
    """Writes a type with its aliases expanded, and without the names of modules."""
    origin, args = get_origin(annotation), get_args(annotation)
    if isinstance(annotation, typing.ForwardRef):
        return annotation.__forward_arg__
    if isinstance(annotation, str):
        return annotation
    if isinstance(annotation, list):
        return f"[{', '.join(map(type_text, annotation))}]"
    if annotation is None or annotation is types.NoneType:
        return "None"
    if annotation is ...:
        return "..."
    if origin in (typing.Annotated, typing.ClassVar):
        return type_text(args[0])
    if origin is typing.Literal:
        return " | ".join(map(_value_text, args))
    if origin in (typing.Union, types.UnionType):
        return " | ".join(dict.fromkeys(map(type_text, args)))
    if origin:
        return f"{origin.__name__}[{', '.join(map(type_text, args))}]"
    return annotation.__name__


def parameters_of(function):
    found = inspect.signature(function).parameters
    return {name: parameter for name, parameter in found.items() if name not in ("self", "cls")}


def options_of(parameter):
    """Returns the TypedDict of a parameter `**options: Unpack[...]`, or else None."""
    is_unpacked = get_origin(parameter.annotation) is typing.Unpack
    return get_args(parameter.annotation)[0] if is_unpacked else None


def call_text(name, parameters, returns=None):
    """Writes a call with its defaults. The types are in the list of arguments below it."""
    parts, has_star = [], False
    for parameter in parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not has_star:
            parts.append("*")
        has_star |= parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_POSITIONAL)
        has_default = parameter.default is not parameter.empty
        default = f"={_value_text(parameter.default)}" if has_default else ""
        parts.append(_STARS.get(parameter.kind, "") + parameter.name + default)
        if parameter.kind is parameter.POSITIONAL_ONLY:
            parts.append("/")
    result = f" -> {returns}" if returns else ""
    if len(line := f"{name}({', '.join(parts)}){result}") <= _WIDTH:
        return line
    lines = [""]
    for part in parts:
        if len(lines[-1]) + len(part) > _WIDTH - 6:
            lines.append("")
        lines[-1] += f" {part},"
    return "\n".join([f"{name}(", *(f"   {line}" for line in lines), f"){result}"])

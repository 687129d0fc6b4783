"""Writes what a host function takes and gives as JSON Schema, from which it is declared.

api/declarations/schemas.py lists the keywords that this adds to the standard ones.
"""

import collections.abc as abc
import enum
import inspect
import json
import re
import types
import typing
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import msgspec

from sandroom.api import inputs, tagged
from sandroom.api.declarations.schemas import TEXT_TYPES, Schema, choices, properties
from sandroom.api.diagnostics import logger
from sandroom.sdk.typed import annotations
from sandroom.sdk.typed.annotations import NO_DEFAULT, Contract, Field

_PLAIN = {bool: "boolean", int: "integer", float: "number", str: "string", types.NoneType: "null"}
_TEXT_PACKAGES = ("builtins", "datetime", "decimal", "fractions", "uuid")
_FROM_META = {
    "description": "description",
    "gt": "exclusiveMinimum",
    "ge": "minimum",
    "lt": "exclusiveMaximum",
    "le": "maximum",
    "multiple_of": "multipleOf",
    "pattern": "pattern",
    "min_length": "minLength",
    "max_length": "maxLength",
}
_SECRET_NAME = re.compile("(?i)^_|key|token|secret|passw|auth|credential|cookie|header|dsn")
_PLAIN_TEXT = re.compile(r"[A-Za-z_ -]{0,20}|-?\d{1,9}(\.\d+)?|\d{4}-\d\d-\d\d")
_AWAITED = (abc.Awaitable, abc.Coroutine)


def _as_json(value: object) -> Any:
    """Raises TypeError or ValueError for a value that JSON cannot show."""
    crossed = tagged.decode(tagged.encode({"value": value}, 10_000, takes_records=True))
    return json.loads(json.dumps(inputs.as_json(crossed["value"]), allow_nan=False))


def _may_be_private(name: str, value: Any) -> bool:
    if isinstance(value, str):
        return bool(_SECRET_NAME.search(name)) or not _PLAIN_TEXT.fullmatch(value)
    if isinstance(value, list):
        return any(_may_be_private(name, item) for item in value)
    return isinstance(value, dict) and bool(value)


def _drop_private_defaults(record: Schema) -> None:
    """As in `def search(text, server=URL, settings=SETTINGS)`, which must not reach a prompt."""
    for name, schema, _ in properties(record):
        default = schema.get("default") if isinstance(schema, dict) else None
        if _may_be_private(name, default) and default not in choices(schema):
            del schema["default"]


def _own_docstring(kind: Any) -> Schema:
    text = vars(kind).get("__doc__") if isinstance(kind, type) else None
    is_generated = not text or text.startswith(f"{kind.__name__}(")
    return {} if is_generated else {"description": inspect.cleandoc(str(text))}


def _notes(note: object) -> Schema:
    if isinstance(note, str):
        return {"description": note}
    if isinstance(note, msgspec.Meta):
        found = {keyword: getattr(note, name) for name, keyword in _FROM_META.items()}
        return {keyword: value for keyword, value in found.items() if value is not None}
    text = getattr(note, "description", None) or getattr(note, "documentation", None)
    return {"description": text} if isinstance(text, str) else {}


class _Builder:
    """Builds one schema: of a function's arguments, or else of its result."""

    def __init__(self, contract: Contract, is_input: bool) -> None:
        self._contract = contract
        self._is_input = is_input
        self._definitions: dict[str, Schema] = {}
        self._references: dict[Any, str] = {}

    def finish(self, schema: Schema) -> Schema:
        return schema | {"$defs": self._definitions} if self._definitions else schema

    def of(self, hint: Any) -> Schema:
        hint = annotations.bare(hint)
        try:
            return self._of(hint, typing.get_origin(hint) or hint, typing.get_args(hint))
        except Exception as error:  # a class's own code runs here, and Pydantic's
            logger.warning("A host function's annotation %r cannot be described: %s", hint, error)
            return {}

    def _of(self, hint: Any, kind: Any, parts: tuple[Any, ...]) -> Schema:
        if annotations.needs_pydantic(hint):
            from sandroom.sdk.typed import pydantic_types

            schema, found = pydantic_types.schema(
                hint, self._is_input, f"{len(self._definitions)}."
            )
            for record in found.values():
                _drop_private_defaults(record)
            self._definitions |= found
            return schema
        if kind is typing.Annotated:
            schema = self.of(parts[0])
            for note in parts[1:]:
                schema |= _notes(note)
            return schema
        if kind is typing.Literal:
            return self._choices(parts)
        if kind in annotations.UNIONS:
            return {"anyOf": [self.of(part) for part in parts if part is not msgspec.UnsetType]}
        if value := annotations.alias_value(hint):
            return self._named(hint, kind, lambda: self.of(value))
        return self._class(hint, kind, parts) if isinstance(kind, type) else {}

    def _class(self, hint: Any, kind: Any, parts: tuple[Any, ...]) -> Schema:
        if kind in _PLAIN:
            return {"type": _PLAIN[kind]}
        if issubclass(kind, enum.Flag):
            return {"type": "integer"}
        if issubclass(kind, enum.Enum):
            return self._named(hint, kind, lambda: self._choices([each.value for each in kind]))
        if kind.__module__ in _TEXT_PACKAGES:
            name = kind.__name__.lower().replace("bytearray", "bytes")
            if name in TEXT_TYPES:
                return dict(TEXT_TYPES[name])
        if issubclass(kind, PurePath | str) or kind.__module__ == "ipaddress":
            return {"type": "string"}
        if issubclass(kind, msgspec.Struct):
            as_list = kind.__struct_config__.array_like
            return self._named(
                hint, kind, lambda: self._record(annotations.struct_fields(hint), as_list)
            )
        if (fields := annotations.record_fields(hint, self._contract.names)) is not None:
            if not (self._is_input or annotations.is_typed_dict(kind)):
                fields = [field._replace(is_required=True) for field in fields]
            return self._named(hint, kind, lambda: self._record(fields, issubclass(kind, tuple)))
        return self._container(kind, parts)

    def _container(self, kind: Any, parts: tuple[Any, ...]) -> Schema:
        if issubclass(kind, abc.Mapping):
            keys, values = parts if len(parts) == 2 else (str, Any)
            schema = {"type": "object", "additionalProperties": self.of(values)}
            return schema if keys is str else schema | {"x-keys": self.of(keys)}
        if kind is tuple and parts and parts[-1] is not ...:
            return self._tuple([self.of(part) for part in parts])
        if not issubclass(kind, abc.Collection) and kind is not abc.Iterable:
            return {}
        schema = {"type": "array", "items": self.of(parts[0] if parts else Any)}
        if issubclass(kind, abc.Set):
            schema["x-type"] = "frozenset" if kind is frozenset else "set"
        return schema

    def _tuple(self, items: list[Schema]) -> Schema:
        schema = {"type": "array", "prefixItems": items, "items": False}
        return schema | {"x-type": "tuple"} if self._is_input else schema  # a result's is a list

    def _choices(self, members: abc.Sequence[Any]) -> Schema:
        values = [each.value if isinstance(each, enum.Enum) else each for each in members]
        if all(type(value) in _PLAIN for value in values):
            return {"enum": _as_json(values)}
        return {"anyOf": [self.of(type(value)) for value in values]}

    def _named(self, hint: Any, kind: Any, build: abc.Callable[[], Schema]) -> Schema:
        if hint not in self._references:
            self._references[hint] = key = f"{len(self._definitions)}.{kind.__name__}"
            self._definitions[key] = {}  # for a type that holds itself
            self._definitions[key] = {"title": kind.__name__, **_own_docstring(kind), **build()}
        return {"$ref": f"#/$defs/{self._references[hint]}"}

    def _record(self, fields: list[Field], as_list: bool) -> Schema:
        return (
            self._tuple([self.of(field.hint) for field in fields])
            if as_list
            else self.object(fields)
        )

    def object(self, fields: list[Field]) -> Schema:
        declared, required = {}, []
        for field in fields:
            if not (field.is_read if self._is_input else field.is_written):
                continue
            declared[field.name] = schema = self.of(field.hint)
            if field.is_required:
                required.append(field.name)
            elif field.default is not NO_DEFAULT:
                with suppress(TypeError, ValueError):
                    schema["default"] = _as_json(field.default)
        schema = {"type": "object", "properties": declared, "required": required}
        _drop_private_defaults(schema)
        return schema | {"additionalProperties": False}


def input_schema(contract: Contract) -> Schema | None:
    if not contract.signature:
        return None
    builder = _Builder(contract, is_input=True)
    fields, positional = [], []
    more: Schema = {"x-positional-only": 0}
    for each in contract.parameters:
        hint = contract.hints.get(each.name, Any)
        if each.kind is each.VAR_POSITIONAL:
            more["x-rest"] = builder.of(hint)
        elif each.kind is each.VAR_KEYWORD and typing.get_origin(hint) is typing.Unpack:
            fields += annotations.record_fields(typing.get_args(hint)[0], contract.names) or []
        elif each.kind is each.VAR_KEYWORD:
            more["additionalProperties"] = builder.of(hint)
        else:
            if each.default is None and typing.get_origin(hint) is not typing.Annotated:
                hint = typing.Optional[hint]  # noqa: UP045 (as in `limit: int = None`)
            fields.append(Field(each.name, hint, each.default is each.empty, each.default))
            if each.kind is not each.KEYWORD_ONLY:
                positional.append(each.name)
                more["x-positional-only"] += each.kind is each.POSITIONAL_ONLY
    return builder.finish(builder.object(fields) | {"x-positional": positional} | more)


def output_schema(contract: Contract) -> Schema | None:
    if not contract.signature or contract.signature.return_annotation is NO_DEFAULT:
        return None
    hint = contract.resolve(contract.signature.return_annotation)
    if typing.get_origin(hint) in _AWAITED:
        hint = (typing.get_args(hint) or (Any,))[-1]
    builder = _Builder(contract, is_input=False)
    return builder.finish(builder.of(hint))

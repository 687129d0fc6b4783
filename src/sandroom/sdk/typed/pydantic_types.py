"""Checks and describes the types that are Pydantic's. It is imported only where one is used."""

import functools
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from sandroom.api.declarations.schemas import TEXT_TYPES, Schema

_MOST_PROBLEMS = 5


def _problems(error: pydantic.ValidationError) -> str:
    """Words the problems as msgspec would, without the values, which may be large."""
    problems = []
    for found in error.errors()[:_MOST_PROBLEMS]:
        path = "".join(
            f"[{step}]" if isinstance(step, int) else f".{step}" for step in found["loc"]
        )
        problems.append(found["msg"] + (f" - at `${path}`" if path else ""))
    return "; ".join(problems)


def converter(hint: Any) -> Callable[[Any], Any]:
    adapter = functools.cache(lambda: pydantic.TypeAdapter(hint))

    def convert(value: Any) -> Any:
        try:
            return adapter().validate_python(value)
        except pydantic.ValidationError as error:
            # A strict model takes a date's text, an enum's value or a tuple's list only from JSON.
            kinds = [found["type"] for found in error.errors()]
            if all(kind.endswith(("_type", "is_instance_of")) for kind in kinds):
                with suppress(TypeError, ValueError):
                    return adapter().validate_json(json.dumps(value))
            raise ValueError(_problems(error)) from None

    return convert


class _Generator(GenerateJsonSchema):
    """Adds what JSON Schema does not say: which type a Python cell sees."""

    def build_schema_type_to_method(self) -> Any:
        methods: dict[Any, Any] = super().build_schema_type_to_method()
        for kind in TEXT_TYPES.keys() & methods.keys():
            methods[kind] = lambda _, kind=kind: dict(TEXT_TYPES[kind])
        for kind in ("set", "frozenset", *(["tuple"] if self.is_input else [])):
            methods[kind] = lambda schema, kind=kind, own=methods[kind]: (
                own(schema) | {"x-type": kind}
            )
        return methods

    is_input = False

    def dict_schema(self, schema: Any) -> Schema:
        keys = self.generate_inner(schema["keys_schema"]) if "keys_schema" in schema else {}
        values = self.generate_inner(schema["values_schema"]) if "values_schema" in schema else {}
        return {"type": "object", "additionalProperties": values, "x-keys": keys}

    def field_is_required(self, field: Any, total: bool) -> bool:
        is_always_written = not self.is_input and field["type"] != "typed-dict-field"
        is_always_written &= not field.get("serialization_exclude_if")
        return is_always_written or super().field_is_required(field, total)

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Schema:
        return {}


class _InputGenerator(_Generator):
    is_input = True


def schema(hint: Any, is_input: bool, prefix: str) -> tuple[Schema, dict[str, Schema]]:
    """Gives a hint's schema, and the definitions that it refers to, whose keys have the prefix."""
    mode: Literal["validation", "serialization"] = "validation" if is_input else "serialization"
    found, shared = pydantic.TypeAdapter.json_schemas(
        [("", mode, pydantic.TypeAdapter(hint))],
        ref_template=f"#/$defs/{prefix}{{model}}",
        schema_generator=_InputGenerator if is_input else _Generator,
    )
    return found["", mode], {prefix + key: each for key, each in shared.get("$defs", {}).items()}

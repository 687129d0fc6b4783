"""Reads the JSON Schemas of host functions. One may come from anywhere, so no shape is assumed.

These keywords say what the standard cannot:

- `x-type`: the Python type of a value that JSON has as text or as an array.
- `x-keys`: the schema of a dict's keys.
- `x-positional`: the properties that can be passed by position, in order.
- `x-positional-only`: how many of those can be passed in no other way.
- `x-rest`: the schema of any further positional arguments.
"""

from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

T = TypeVar("T")
Schema = dict[str, Any]
MAX_DEPTH = 32  # deeper parts are declared as any
_FORMATS = {
    "date": "date",
    "time": "time",
    "datetime": "date-time",
    "timedelta": "duration",
    "decimal": "decimal",
    "uuid": "uuid",
    "fraction": "fraction",
    "complex": "complex",
    "bytes": "binary",
}
TEXT_TYPES = {
    name: {"type": "string", "format": form, "x-type": name} for name, form in _FORMATS.items()
}


def field(schema: Any, keyword: str, kind: type[T]) -> T:
    """Gives a keyword's value if it is of that type, and otherwise the type's empty value."""
    value = schema.get(keyword) if isinstance(schema, dict) else None
    return value if isinstance(value, kind) else kind()


def target(schema: Any, root: Any) -> Any:
    """Gives what the schema's `$ref` points to, or None. Nothing outside `root` is ever fetched."""
    start, *steps = field(schema, "$ref", str).split("/")
    found = root if start == "#" else None
    for step in steps:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(found, list):
            found = {str(index): item for index, item in enumerate(found)}
        found = field(found, key, dict)
    return found


def members(schema: Any) -> list[Any]:
    return field(schema, "anyOf", list) or field(schema, "oneOf", list)


def choices(schema: Schema) -> list[Any]:
    """Gives the only values that the schema allows, if they are all scalars."""
    found = [schema["const"]] if "const" in schema else field(schema, "enum", list)
    return [] if any(isinstance(value, dict | list) for value in found) else found


def kinds(schema: Any) -> list[str]:
    """Gives the JSON types that the schema states or implies. None means any."""
    stated = [*field(schema, "type", list), field(schema, "type", str)]
    found = [kind for kind in stated if kind and isinstance(kind, str)]
    if not found and field(schema, "properties", dict):
        found = ["object"]
    return [*found, "null"] if found and schema.get("nullable") is True else found


def positions(schema: Schema) -> list[Any]:
    """Gives the schemas of a tuple's items, in the present spelling or in draft 7's."""
    return field(schema, "prefixItems", list) or field(schema, "items", list)


def other_values(schema: Any) -> Any:
    """Gives the schema of the keys that `properties` does not list, or None if none is stated."""
    found = schema.get("additionalProperties") if isinstance(schema, dict) else None
    return {} if found is True else found if isinstance(found, dict) else None


class Property(NamedTuple):
    name: str
    schema: Any
    is_required: bool


def properties(schema: Any) -> list[Property]:
    required = {name for name in field(schema, "required", list) if isinstance(name, str)}
    found = field(schema, "properties", dict).items()
    return [Property(name, each, name in required) for name, each in found]


class Parameters:
    """How a function is called, from the schema of its arguments."""

    def __init__(self, schema: Schema | None) -> None:
        self.root = schema
        self.positional: list[Property] = []
        self.positional_only = 0
        self.keyword_only: list[Property] = []
        self.rest: Any = None  # the schema of further positional arguments, if it takes any
        self.more: Any = None  # and of further keywords
        self.is_python = isinstance(schema, dict) and "x-positional" in schema
        schema = target(schema, schema) or schema
        if not schema:
            self.rest = {}
        elif kinds(schema) == ["array"]:
            self._read_array(schema)
        elif kinds(schema) == ["object"] and not members(schema):
            self._read_object(schema)
        elif kinds(schema) == ["object"] or not kinds(schema):  # a union of objects
            self.more = {}
        else:
            self.positional, self.positional_only = [Property("value", schema, True)], 1

    def _read_array(self, schema: Schema) -> None:
        items = positions(schema)
        required = field(schema, "minItems", int) if "minItems" in schema else len(items)
        for index, item in enumerate(items):
            self.positional.append(Property(field(item, "title", str), item, index < required))
        self.positional_only = len(items)
        self.rest = field(schema, "items", dict) or (None if items else {})

    def _read_object(self, schema: Schema) -> None:
        found = {each.name: each for each in properties(schema)}
        for name in field(schema, "x-positional", list):
            if isinstance(name, str) and name in found:
                self.positional.append(found.pop(name))
        self.positional_only = field(schema, "x-positional-only", int)
        self.keyword_only = list(found.values())
        self.rest = schema.get("x-rest")
        self.more = other_values(schema)
        if "properties" not in schema and "additionalProperties" not in schema:
            self.more = {}

    def keywords(self, position: int) -> list[Property]:
        """Lists what can still be passed by name, after so many positional arguments."""
        return [*self.positional[max(position, self.positional_only) :], *self.keyword_only]

    def _takes_object(self, schema: Any) -> bool:
        pending, seen = [schema], set()
        while pending:
            schema = pending.pop()
            if id(schema) in seen:
                continue
            seen.add(id(schema))
            if found := target(schema, self.root):
                pending.append(found)
            elif inner := members(schema) or field(schema, "allOf", list):
                pending += inner
            elif not (isinstance(schema, dict) and choices(schema)) and "object" in (
                kinds(schema) or ["object"]
            ):
                return True
        return False

    def fills_keywords(self, position: int) -> bool:
        """Whether an object that ends a call, at this position, stands for keyword arguments.

        It does unless it could be the argument at that position. Only the signature decides, and
        never the object's keys, so no value can be taken both ways.
        """
        if any(each.is_required for each in self.positional[position : self.positional_only]):
            return False
        keywords = self.keywords(position)
        if not keywords and self.more is None:
            return position == 0 and not self.positional and self.rest is None  # as in `f({})`
        own = self.positional[position].schema if position < len(self.positional) else self.rest
        if own is None or not self._takes_object(own):
            return True
        return any(each.is_required for each in self.keywords(position + 1))

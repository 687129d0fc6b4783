"""What the writers of both languages share: the names of types, and the text of comments."""

import json
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from sandroom.api.declarations.schemas import Parameters, Schema, field, target
from sandroom.api.errors import TooLargeError

_MAX_STEPS = 500_000
_LIMITS = (
    *("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "pattern", "minItems", "maxItems"),
)


class Declared(NamedTuple):
    name: str
    description: str
    parameters: Parameters
    returns: Schema
    gives_promise: bool  # in JavaScript


class Member:
    """A name under `host`, which can be a function, a group of names, or both."""

    def __init__(self) -> None:
        self.function: Declared | None = None
        self.members: dict[str, Member] = {}


class Scope(NamedTuple):
    root: Any  # the schema in which a `$ref` is looked up
    name_of: Callable[[Any, str], str]  # names a schema as a type, given the name that it wants


class _Named(NamedTuple):
    name: str
    schema: Any
    scope: Scope


def clean_lines(text: str) -> list[str]:
    """Splits text at every kind of line end, and drops what source code cannot hold."""
    lines = text.strip().splitlines()
    return ["".join(c if c.isprintable() else " " for c in line).rstrip() for line in lines]


def literal(value: object) -> str:
    """Gives a value as JSON on one line, which is also how both languages write a string."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)
    return "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in text)


def notes(schema: Any, *, with_default: bool = True) -> str:
    """Gives, on one line, what the schema says that a type cannot."""
    if not isinstance(schema, dict):
        return ""
    keywords = (*_LIMITS, "default") if with_default else _LIMITS
    facts = ", ".join(f"{key}: {literal(schema[key])}" for key in keywords if key in schema)
    text = " ".join(filter(None, clean_lines(field(schema, "description", str))))
    return f"{text} ({facts})" if text and facts else text or facts


def type_name(text: str) -> str:
    name = "".join(word[0].upper() + word[1:] for word in re.findall(r"[A-Za-z0-9]+", text))[:80]
    return name if name[:1].isalpha() else f"Type{name}"


def union(types: list[str], everything: str) -> str:
    return everything if everything in types or not types else " | ".join(dict.fromkeys(types))


class Writer(ABC):
    """Writes one module. Equal types share a declaration, and different ones never share a name."""

    def __init__(self, functions: list[Declared]) -> None:
        self.functions = functions
        self.host = Member()
        for function in functions:
            member = self.host
            for part in function.name.split("."):
                member = member.members.setdefault(part, Member())
            member.function = function
        self.taken: set[str] = set()
        self._counts: Counter[str] = Counter()
        self._by_content: dict[tuple[str, ...], str] = {}
        self._named: list[_Named] = []
        self._steps = 0

    @abstractmethod
    def module(self) -> str: ...

    @abstractmethod
    def declaration(self, name: str, schema: Any, scope: Scope) -> str:
        """Declares one named type."""

    def step(self) -> None:
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise TooLargeError("The functions' schemas are too large to describe.", "Grant fewer.")

    def reference(self, schema: Any, scope: Scope) -> str | None:
        """Gives the name of the type that the schema refers to, if it does."""
        if not (found := target(schema, scope.root)):
            return None
        last_step = re.split(r"[/.]", schema["$ref"])[-1]
        return scope.name_of(found, type_name(field(found, "title", str) or last_step))

    def _content(self, schema: Any, wanted: str, root: Any) -> tuple[str, ...]:
        """Declares a type and all that it refers to, with numbers for names, to compare it by."""
        found, numbers = [(schema, wanted)], {id(schema): 0}

        def name_of(inner: Any, inner_name: str) -> str:
            if id(inner) not in numbers:
                numbers[id(inner)] = len(found)
                found.append((inner, inner_name))
            return f"T{numbers[id(inner)]}"

        return tuple(self.declaration(name, each, Scope(root, name_of)) for each, name in found)

    def free_name(self, wanted: str, suffix: str = "") -> str:
        name = wanted + suffix if wanted in self.taken else wanted
        while name in self.taken:
            self._counts[wanted] += 1
            name = f"{wanted}{suffix}{self._counts[wanted] + 1}"
        self.taken.add(name)
        return name

    def scope(self, root: Any, suffix: str) -> Scope:
        """`suffix` is added to a type's name if another type has that name already."""
        names: dict[int, str] = {}

        def name_of(schema: Any, wanted: str) -> str:
            if id(schema) not in names:
                content = self._content(schema, wanted, root)
                if content not in self._by_content:
                    self._by_content[content] = self.free_name(wanted, suffix)
                    self._named.append(_Named(self._by_content[content], schema, scope))
                names[id(schema)] = self._by_content[content]
                kept.append(schema)  # so that no other schema gets its id
            return names[id(schema)]

        kept: list[Any] = []
        scope = Scope(root, name_of)
        return scope

    def declarations(self) -> Iterator[str]:
        """Declares each type that has been named so far, and those that they name in turn."""
        while self._named:
            batch, self._named = self._named, []
            yield from (self.declaration(*named) for named in batch)

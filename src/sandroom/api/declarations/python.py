"""Writes Python declarations, which a type checker accepts and a cell can run."""

import keyword
import re
import textwrap
from collections import defaultdict
from typing import Any

from sandroom.api.declarations import schemas
from sandroom.api.declarations.schemas import MAX_DEPTH, Property, field
from sandroom.api.declarations.writer import (
    Declared,
    Member,
    Scope,
    Writer,
    clean_lines,
    literal,
    notes,
    type_name,
)

_HEADER = """\
# A cell has `host`, and a script gets it with `from sandroom_host import host`.
# No call is awaited. One that fails raises host.Error.
# The classes here are not defined there: each TypedDict stands for a plain dict.
from __future__ import annotations"""
_MODULES = {
    **dict.fromkeys(("date", "time", "datetime", "timedelta"), "datetime"),
    "Decimal": "decimal",
    "Fraction": "fractions",
    "UUID": "uuid",
    **dict.fromkeys(("Any", "Literal", "NotRequired", "Protocol", "TypeAlias"), "typing"),
    **dict.fromkeys(("TypedDict", "Unpack"), "typing"),
}
_PLAIN = {"boolean": "bool", "integer": "int", "number": "float", "string": "str"}
_TEXT_TYPES = {
    **{name: name for name in schemas.TEXT_TYPES},
    "decimal": "Decimal",
    "fraction": "Fraction",
    "uuid": "UUID",
}


def _is_name(name: str) -> bool:
    """A name with two leading underscores would be mangled inside a class."""
    return bool(re.fullmatch("(?!__)[A-Za-z_][A-Za-z0-9_]*", name)) and not keyword.iskeyword(name)


def _docstring(text: str) -> list[str]:
    lines = clean_lines(text)
    body = "\n".join(lines).replace("\\", "\\\\")
    body = re.sub(r'"(?=""|\Z)', r'\\"', body) + ("\n" if len(lines) > 1 else "")
    return [f'"""{body}"""'] if lines else []


def _comment(text: str) -> str:
    """A comment that began with "type:" would be read by type checkers."""
    return f"  # {re.sub(r'^type(?=:)', 'Type', text)}" if text else ""


def _indented(lines: list[str]) -> str:
    return textwrap.indent("\n".join(lines), "    ")


class Python(Writer):
    def _use(self, name: str) -> str:
        """Gives a standard name, under an alias if a host function of that name would hide it."""
        alias = name
        while alias in self._member_names:
            alias += "_"
        if name in _MODULES or alias != name:
            spelled = name if alias == name else f"{name} as {alias}"
            self._imports[_MODULES.get(name, "builtins")].add(spelled)
        return alias

    def _union(self, types: list[str]) -> str:
        if not types or "" in types:
            return ""
        return " | ".join(dict.fromkeys(types))

    def _type(self, schema: Any, scope: Scope, wanted: str, depth: int = 0) -> str:
        """`wanted` names an object that has no name of its own."""
        return self._known(schema, scope, wanted, depth) or self._use("Any")

    def _known(self, schema: Any, scope: Scope, wanted: str, depth: int) -> str:
        """Gives the type, or "" if it is any."""
        self.step()
        if not isinstance(schema, dict) or depth > MAX_DEPTH:
            return ""
        if name := self.reference(schema, scope):
            return name
        choices = schemas.choices(schema)
        if choices and not any(isinstance(choice, float) for choice in choices):
            return f"{self._use('Literal')}[{', '.join(map(repr, choices))}]"
        parts = field(schema, "allOf", list)
        members = schemas.members(schema) or (parts if len(parts) == 1 else [])
        if members and not field(schema, "properties", dict):
            return self._union([self._known(each, scope, wanted, depth + 1) for each in members])
        kinds = schemas.kinds(schema)
        return self._union(
            [self._of_kind(kind, schema, scope, wanted, depth + 1) for kind in kinds]
        )

    def _of_kind(self, kind: str, schema: Any, scope: Scope, wanted: str, depth: int) -> str:
        own = field(schema, "x-type", str)
        if kind == "array" and (items := schemas.positions(schema)):
            types = [self._type(item, scope, wanted, depth) for item in items]
            if own == "tuple":
                return f"{self._use('tuple')}[{', '.join(types)}]"
            return f"{self._use('list')}[{self._union(types)}]"
        if kind == "array":
            container = self._use(own if own in ("set", "frozenset") else "list")
            return f"{container}[{self._type(schema.get('items'), scope, wanted, depth)}]"
        if kind == "object" and field(schema, "properties", dict):
            return scope.name_of(schema, type_name(wanted))
        if kind == "object":
            keys = self._type(schema.get("x-keys", {"type": "string"}), scope, wanted, depth)
            values = self._type(schemas.other_values(schema), scope, wanted, depth)
            return f"{self._use('dict')}[{keys}, {values}]"
        if kind == "string" and own in _TEXT_TYPES:
            return self._use(_TEXT_TYPES[own])
        return "None" if kind == "null" else self._use(_PLAIN[kind]) if kind in _PLAIN else ""

    def _notes(self, schema: Any, *, with_default: bool = True) -> str:
        text = notes(schema, with_default=with_default)
        form = "" if field(schema, "x-type", str) else field(schema, "format", str)
        return f"{text} Format: {literal(form)}".lstrip() if form else text

    def declaration(self, name: str, schema: Any, scope: Scope) -> str:
        description, fields = field(schema, "description", str), schemas.properties(schema)
        comment = _comment(" ".join(clean_lines(description)))
        if not fields:
            text = self._type(schema, scope, f"{name} Item")
            return f"{name}: {self._use('TypeAlias')} = {literal(text)}{comment}"
        is_class = all(_is_name(each.name) for each in fields)
        lines = []
        for key, inner, is_required in fields:
            text = self._type(inner, scope, f"{name} {key}")
            text = text if is_required else f"{self._use('NotRequired')}[{text}]"
            line = f"{key}: {text}" if is_class else f"{key!r}: {text!r},"
            lines.append(line + _comment(self._notes(inner)))
        base = self._use("TypedDict")
        if is_class:
            return f"class {name}({base}):\n{_indented([*_docstring(description), *lines])}"
        return f'{name} = {base}("{name}", {{{comment}\n{_indented(lines)}\n}})'

    def _parameter(self, each: Property, name: str, scope: Scope, wanted: str) -> tuple[str, str]:
        """Gives a parameter's declaration, and the notes that it does not hold."""
        text = self._type(each.schema, scope, f"{wanted} {name}")
        if each.is_required:
            return f"{name}: {text}", self._notes(each.schema)
        default = each.schema.get("default", ...) if isinstance(each.schema, dict) else ...
        spelled = "None" if default is None else type(default).__name__
        fits = {spelled, "Any", *(["float"] if spelled == "int" else [])} & {*text.split(" | ")}
        is_choice = isinstance(default, str) and default in schemas.choices(each.schema)
        if (fits or is_choice) and default is not ...:
            return f"{name}: {text} = {default!r}", self._notes(each.schema, with_default=False)
        return f"{name}: {text} = ...", self._notes(each.schema)

    def _method(self, function: Declared, method: str) -> str:
        parameters, wanted = function.parameters, function.name
        scope = self.scope(parameters.root, "Input")
        has_names = all(_is_name(each.name) for each in parameters.keyword_only)
        taken = {each.name for each in (*parameters.positional, *parameters.keyword_only)}

        def free(name: str) -> str:
            while name in taken:
                name += "_"
            taken.add(name)
            return name

        parts, described, declared = [free("self")], [], set()

        def add(each: Property) -> None:
            is_usable = each.name.isidentifier() and not keyword.iskeyword(each.name)
            name = each.name if is_usable and each.name not in declared else free("arg")
            declared.add(name)
            text, note = self._parameter(each, name, scope, wanted)
            parts.append(text)
            described.extend([f"{name}: {note}"] if note else [])

        for index, each in enumerate(parameters.positional, 1):
            add(each)
            parts += ["/"] if index == parameters.positional_only else []
        if parameters.rest is not None:
            parts.append(f"*{free('args')}: {self._type(parameters.rest, scope, wanted)}")
        elif parameters.keyword_only and has_names:
            parts.append("*")
        if not has_names:  # such as "from", which only `**{"from": ...}` can pass
            fields = {each.name: each.schema for each in parameters.keyword_only}
            required = [each.name for each in parameters.keyword_only if each.is_required]
            name = scope.name_of({"properties": fields, "required": required}, type_name(wanted))
            parts.append(f"**{free('kwargs')}: {self._use('Unpack')}[{name}]")
        else:
            for each in parameters.keyword_only:
                add(each)
            if parameters.more is not None or not parameters.root:
                parts.append(f"**{free('kwargs')}: {self._type(parameters.more, scope, wanted)}")
        head = f"def {method}({', '.join(parts)}) -> {self._results[function.name]}:"
        text = "\n\n".join(filter(None, [function.description, "\n".join(described)]))
        return f"{head}\n{_indented(body)}" if (body := _docstring(text)) else f"{head} ..."

    def _protocol(self, member: Member, wanted: str, classes: list[str]) -> str:
        """Adds the class of a group of names to `classes`, and gives its name."""
        name = self.free_name(wanted)
        lines = [self._method(member.function, "__call__")] if member.function else []
        for key, inner in member.members.items():
            if inner.function and not inner.members:
                lines.append(self._method(inner.function, key))
            else:
                lines.append(f"{key}: {self._protocol(inner, wanted + type_name(key), classes)}")
        if member is self.host and "Error" not in member.members:
            lines.append(f"Error: {self._use('type')}[{self._use('Exception')}]")
        classes.append(f"class {name}({self._use('Protocol')}):\n{_indented(lines)}")
        return name

    def module(self) -> str:
        self._imports: dict[str, set[str]] = defaultdict(set)
        self._member_names = {part for each in self.functions for part in each.name.split(".")}
        self.taken |= {
            *_MODULES,
            *self._member_names,
            "Error",
            "Exception",
            "None",
            "True",
            "False",
        }
        self._results = {}
        for function in self.functions:  # first, so that results get the plain names
            scope = self.scope(function.returns, "")
            self._results[function.name] = self._type(
                function.returns, scope, f"{function.name} Result"
            )
        types, classes = list(self.declarations()), list[str]()
        host = self._protocol(self.host, "Host", classes)
        types += self.declarations()
        imports = [
            f"from {module} import {', '.join(sorted(names))}"
            for module, names in sorted(self._imports.items())
        ]
        return "\n\n".join(["\n".join([_HEADER, *imports]), *types, *classes, f"host: {host}\n"])

"""Writes TypeScript declarations. js/src/isolate/declarations.js writes the same for npm."""

import re
import textwrap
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
    union,
)
from sandroom.api.inputs import JAVASCRIPT_WORDS

_HEADER = """\
// `host` is a global. Await each call that gives a Promise. A call that fails throws a HostError.
// An integer past 2**53 is a bigint."""
_PLAIN = {"boolean": "boolean", "integer": "number", "number": "number", "null": "null"}
_IDENTIFIER = re.compile(r"[A-Za-z_$][A-Za-z0-9_$]*")


def _comment(text: str) -> str:
    """Gives a documentation comment and a line end, or nothing if there is no text."""
    lines = [line.replace("*/", "*\\/") for line in clean_lines(text)]
    if len(lines) < 2:
        return "".join(f"/** {line} */\n" for line in lines)
    return "/**\n" + "".join(f" * {line}".rstrip() + "\n" for line in lines) + " */\n"


def _key(name: str) -> str:
    return name if _IDENTIFIER.fullmatch(name) and name != "new" else literal(name)


def _block(lines: list[str]) -> str:
    return "{\n" + textwrap.indent("\n".join(lines), "  ") + "\n}"


def _grouped(text: str) -> str:
    return f"({text})" if " | " in text or " & " in text else text


class TypeScript(Writer):
    def _type(self, schema: Any, scope: Scope, depth: int = 0, takes_dates: bool = False) -> str:
        self.step()
        if not isinstance(schema, dict) or depth > MAX_DEPTH:
            return "any"

        def inner(part: Any) -> str:
            return self._type(part, scope, depth + 1, takes_dates)

        if name := self.reference(schema, scope):
            return f"host.{name}"
        if choices := schemas.choices(schema):
            return union([literal(choice) for choice in choices], "any")
        if not field(schema, "properties", dict):
            if members := schemas.members(schema):
                return union([inner(member) for member in members], "any")
            if parts := field(schema, "allOf", list):
                return " & ".join(_grouped(inner(part)) for part in parts)
        types = []
        for kind in schemas.kinds(schema):
            if kind == "string":
                types.append(self._string(schema, takes_dates))
            elif kind == "array" and (items := schemas.positions(schema)):
                types.append(f"[{', '.join(map(inner, items))}]")
            elif kind == "array":
                types.append(f"{_grouped(inner(schema.get('items')))}[]")
            elif kind == "object":
                types.append(self._object(schema, scope, depth + 1))
            else:
                types.append(_PLAIN.get(kind, "any"))
        return union(types, "any")

    def _string(self, schema: Any, takes_dates: bool) -> str:
        form = field(schema, "format", str)
        if schema.get("x-type") == "bytes":
            return "Uint8Array"
        text = f"string /* {form} */" if re.fullmatch("[A-Za-z0-9-]+", form) else "string"
        return f"{text} | Date" if takes_dates and schema.get("x-type") == "datetime" else text

    def _object(self, schema: Any, scope: Scope, depth: int) -> str:
        fields, others = schemas.properties(schema), schemas.other_values(schema)
        return self._fields(fields, {} if others is None and not fields else others, scope, depth)

    def _fields(
        self,
        fields: list[Property],
        others: Any,
        scope: Scope,
        depth: int,
        takes_dates: bool = False,
    ) -> str:
        lines = []
        for name, schema, is_required in fields:
            text = self._type(schema, scope, depth, takes_dates)
            lines.append(
                f"{_comment(notes(schema))}{_key(name)}{'' if is_required else '?'}: {text};"
            )
        if others is not None:  # each of the fields would have to fit this type too
            lines.append(f"[key: string]: {'any' if fields else self._type(others, scope, depth)};")
        line = " ".join(lines)
        return _block(lines) if "\n" in line or len(line) > 80 else f"{{ {line[:-1]} }}"

    def declaration(self, name: str, schema: Any, scope: Scope) -> str:
        comment, text = _comment(field(schema, "description", str)), self._type(schema, scope)
        is_object = schemas.kinds(schema) == ["object"] and field(schema, "properties", dict)
        if is_object and text.startswith("{"):
            return f"{comment}interface {name} {text}"
        return f"{comment}type {name} = {text};"

    def _keywords(self, function: Declared, position: int, scope: Scope, name: str) -> str:
        parameters = function.parameters
        fields = parameters.keywords(position)
        is_optional = parameters.is_python and not any(each.is_required for each in fields)
        text = self._fields(fields, parameters.more, scope, 0, takes_dates=True)
        return f"{name}{'?' if is_optional else ''}: {text}"

    def _by_position(self, function: Declared, scope: Scope, with_notes: bool) -> str:
        parameters, parts = function.parameters, []
        needs_keywords = any(each.is_required for each in parameters.keyword_only)
        taken = {"rest", "options"}
        for index, (name, schema, is_required) in enumerate(parameters.positional):
            if name in taken or not _IDENTIFIER.fullmatch(name) or JAVASCRIPT_WORDS.fullmatch(name):
                name = f"{name}_{index}" if _IDENTIFIER.fullmatch(name) else f"arg_{index}"
            taken.add(name)
            comment = _comment(notes(schema) if with_notes else "").replace("\n", " ")
            text = self._type(schema, scope, takes_dates=True)
            parts.append(f"{comment}{name}{'' if is_required or needs_keywords else '?'}: {text}")
        count = len(parameters.positional)
        if parameters.rest is not None:
            parts.append(f"...rest: {_grouped(self._type(parameters.rest, scope))}[]")
        elif parameters.keyword_only or parameters.more is not None:
            parts.append(self._keywords(function, count, scope, "options"))
        return ", ".join(parts)

    def _overloads(self, function: Declared, key: str) -> list[str]:
        parameters = function.parameters
        scope = self.scope(parameters.root, "Input")
        forms = []
        has_keywords = parameters.keywords(0) or parameters.more is not None
        if has_keywords and parameters.fills_keywords(0):
            forms.append(self._keywords(function, 0, scope, "args"))
        if parameters.positional or parameters.rest is not None or not forms:
            forms.append(self._by_position(function, scope, with_notes=not forms))
        result = self._results[function.name]
        lines = [f"{key}({form}): {result};" for form in forms]
        return [_comment(function.description) + lines[0], *lines[1:]]

    def _members(self, member: Member) -> str:
        lines = self._overloads(member.function, "") if member.function else []
        for name, inner in member.members.items():
            if inner.function and not inner.members:
                lines += self._overloads(inner.function, _key(name))
            else:
                lines.append(f"{_key(name)}: {self._members(inner)};")
        return _block(lines)

    def module(self) -> str:
        self.taken |= {"Date", "Uint8Array"}
        self._results = {}
        for function in self.functions:  # first, so that results get the plain names
            text = self._type(function.returns, self.scope(function.returns, ""))
            self._results[function.name] = f"Promise<{text}>" if function.gives_promise else text
        types = list(self.declarations())
        host = f"declare const host: {self._members(self.host)};"
        types += self.declarations()
        # In a namespace, a type called Event or Request does not merge with the runtime's.
        namespace = [f"declare namespace host {_block(types)}"] if types else []
        return "\n".join([_HEADER, *namespace, host, ""])

"""Reads YAML into values that know their place.

PyYAML only parses. Its own types are those of YAML 1.1, where `22:22` is a number and `no` is
false, so a plain scalar gets its type here, as it does in Compose.
"""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

import yaml

from sandroom.sdk.compose.problems import VALUE_COST, BadValue, Place, Problems
from sandroom.sdk.compose.variables import Variables, interpolate

RESET, OVERRIDE = "!reset", "!override"
_MAX_DEPTH = 64
_STANDARD = "tag:yaml.org,2002:"
_TAGS = {"", "!", RESET, OVERRIDE}
_TAGS |= {
    _STANDARD + name for name in ("str", "int", "float", "bool", "null", "map", "seq", "merge")
}
_WORDS: dict[str, bool | None] = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
_INTEGER = re.compile(r"[-+]?(?:(0[0-7]*)|[1-9][0-9]*|0x[0-9a-f]+|0o[0-7]+|0b[01]+)", re.IGNORECASE)
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_TIME_FORMATS = ("%Y-%m-%d", "%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S%z", "%Y-%m-%dT%H:%M:%S.%f%z")


class Scope(NamedTuple):
    """What a file's relative paths start from, and what its variables are."""

    folder: str
    variables: Variables


class Node(NamedTuple):
    value: Any  # a scalar, a list of nodes, or a dict of them
    place: Place  # in a mapping, that of its key
    scope: Scope
    tag: str = ""  # RESET or OVERRIDE

    def holding(self, value: Any) -> "Node":
        return Node(value, self.place, self.scope, self.tag)

    def child(self, key: str, value: Any) -> "Node":
        """Makes a node that the short syntax of this one stands for."""
        return Node(value, self.place._replace(keys=(*self.place.keys, key)), self.scope)

    def get(self, key: str) -> "Node | None":
        found = self.value.get(key) if isinstance(self.value, dict) else None
        return None if found is None or found.value is None else found

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: node.plain() for key, node in self.value.items()}
        return [node.plain() for node in self.value] if isinstance(self.value, list) else self.value


class Parsed(NamedTuple):
    """A value before interpolation. An alias is the very object that its anchor marks."""

    value: Any
    line: int = 0
    tag: str = ""


def _time(text: str) -> str:
    """Compose reads an unquoted date as a time, and passes it on as Go prints that."""
    for form in _TIME_FORMATS:
        with suppress(ValueError):
            time = datetime.strptime(text, form)
            time = time.replace(tzinfo=time.tzinfo or UTC)
            fraction = f".{time:%f}".rstrip("0").rstrip(".")
            zone = f"{time:%z}" if time.utcoffset() else "UTC"
            return f"{time.year:04}-{time:%m-%d %H:%M:%S}{fraction} {time:%z} {zone}"
    return text


def _typed(text: str) -> Any:
    if text in _WORDS:
        return _WORDS[text]
    if text[0] not in "+-.0123456789" or len(text) > 100:
        return text
    digits = text.replace("_", "")
    if digits != "-0" and (found := _INTEGER.fullmatch(digits)):
        number = int(digits, 8 if found[1] else 0)
        if -(2**63) <= number < 2**64:
            return number
    if _FLOAT.fullmatch(digits) and abs(float(digits)) != float("inf"):
        return float(digits)
    return _time(text) if re.match(r"[0-9]{4}-", text) else text


class _Parser:
    def __init__(self, text: str, file: str, problems: Problems) -> None:
        loader = yaml.CBaseLoader if yaml.__with_libyaml__ else yaml.BaseLoader
        self._events: Iterator[Any] = yaml.parse(text, loader)
        self._file, self._problems = file, problems
        self._anchors: dict[str, Parsed] = {}
        self.line = 1

    def documents(self) -> Iterator[Parsed]:
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                yield self._value(event, 0)

    def _value(self, event: Any, depth: int, is_key: bool = False) -> Parsed:
        self.line = line = event.start_mark.line + 1
        self._problems.spend(VALUE_COST // 4)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise BadValue(f"No anchor &{event.anchor:.80} ends before this alias.")
            return self._anchors[event.anchor]
        if depth > _MAX_DEPTH:
            raise BadValue("It is nested too deeply.")
        if (tag := event.tag or "") not in _TAGS:
            raise BadValue(f"The tag {tag:.80} is not supported. Quote text that starts with !.")
        if isinstance(event, yaml.ScalarEvent):
            is_text = is_key or event.style or tag == f"{_STANDARD}str"
            value = event.value if is_text else _typed(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, depth + 1) for item in self._children()]
        else:
            value = self._mapping(depth + 1)
        parsed = Parsed(value, line, tag if tag in (RESET, OVERRIDE) else "")
        if event.anchor:
            self._anchors[event.anchor] = parsed
        return parsed

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _mapping(self, depth: int) -> dict[str, Parsed]:
        entries: dict[str, Parsed] = {}
        for event in self._children():
            key, line = self._value(event, depth, is_key=True).value, event.start_mark.line + 1
            if not isinstance(key, str):
                raise BadValue("A key must be text.")
            if key in entries:
                message = f"The key {key!r:.80} is on line {entries[key].line} already."
                self._problems.add(Place(self._file, line), message)
            entries[key] = self._value(next(self._events), depth)._replace(line=line)
        if (merged := entries.pop("<<", None)) is not None:
            for other in merged.value if isinstance(merged.value, list) else [merged]:
                if not isinstance(other.value, dict):
                    self.line = merged.line
                    raise BadValue("<< takes a mapping, or a list of them.")
                self._problems.spend(VALUE_COST * (1 + len(other.value)))
                for key, value in other.value.items():
                    entries.setdefault(key, value)
        return entries


def parse(text: str, file: str, problems: Problems) -> list[Parsed]:
    """Gives a file's documents. A syntax error ends the reading, since nothing more is certain."""
    problems.spend(len(text))
    parser = _Parser(text, file, problems)
    try:
        return [document for document in parser.documents() if document.value is not None]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else parser.line
        cause = " ".join(filter(None, (error.problem, error.context)))
        problems.add(Place(file, line), f"This is not valid YAML: {cause}.")
    except yaml.YAMLError as error:
        problems.add(Place(file), f"This is not valid YAML: {str(error).splitlines()[0]}.")
    except BadValue as error:
        problems.add(Place(file, parser.line), str(error))
    problems.raise_any()
    return []


def from_mapping(value: Any, problems: Problems, depth: int = 0) -> Parsed:
    """Takes what the caller has parsed already."""
    problems.spend(VALUE_COST // 4)
    if depth > _MAX_DEPTH:
        raise BadValue("It is nested too deeply.")
    if isinstance(value, Mapping):
        return Parsed({str(k): from_mapping(v, problems, depth + 1) for k, v in value.items()})
    if isinstance(value, list | tuple):
        return Parsed([from_mapping(item, problems, depth + 1) for item in value])
    if value is None or isinstance(value, str | int | float):
        return Parsed(value)
    if isinstance(value, os.PathLike):
        return Parsed(os.fspath(value))
    raise BadValue(f"It holds a {type(value).__name__}. Give only what JSON could hold.")


def expand(parsed: Parsed, place: Place, scope: Scope, problems: Problems, depth: int = 0) -> Node:
    """Interpolates each value, and gives each use of an anchor nodes of its own."""
    value, place = parsed.value, Place(place.file, parsed.line, place.keys)
    problems.spend(VALUE_COST + (len(value) if isinstance(value, str) else 0))
    if depth > _MAX_DEPTH:
        problems.add(place, "It is nested too deeply.")
        problems.raise_any()
    if isinstance(value, dict):
        problems.spend(sum(map(len, value)))
        value = {
            key: expand(item, place._replace(keys=(*place.keys, key)), scope, problems, depth + 1)
            for key, item in value.items()
        }
    elif isinstance(value, list):
        value = [expand(item, place, scope, problems, depth + 1) for item in value]
    elif isinstance(value, str) and "$" in value:
        try:
            value = interpolate(value, scope.variables.get, place, problems)
        except BadValue as error:
            problems.add(place, str(error))
            return Node(None, place, scope, RESET)  # so that it causes no second error
    return Node(value, place, scope, parsed.tag)

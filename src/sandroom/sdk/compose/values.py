"""Reads Compose's scalars and lists. Each function takes a node, or raises BadValue."""

import re
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from typing import Any, TypeVar, get_type_hints

import msgspec

from sandroom.api.compose import Name
from sandroom.api.errors import SandroomError, suggestion
from sandroom.api.images import MAX_TEXT
from sandroom.images.dockerfile.healthcheck import parse_duration
from sandroom.sdk.compose.nodes import Node
from sandroom.sdk.compose.problems import BadValue, Problems, Refused
from sandroom.sdk.compose.unsupported import OTHER_KEYS, REASONS

T = TypeVar("T")
_MAX_ITEMS = 1024
_ERROR_COST = 4096  # explaining an error is slow
_NUMBER = r"(?:[0-9]{1,19}(?:\.[0-9]{0,19})?|\.[0-9]{1,19})"
_SIZE = re.compile(rf"({_NUMBER}) ?(?:([kmgtp])(?:i?b)?|b?)", re.IGNORECASE | re.ASCII)
_TRUE, _FALSE = ("true", "yes", "y", "on"), ("false", "no", "n", "off")
_WORD_PART = re.compile(
    r"""(?P<space>[ \t\r\n]+) | \\(?P<escaped>.) | '(?P<single>[^']*)'
    | "(?P<double>(?:[^"\\]|\\.)*+)" | (?P<operator>[;&|<>])
    | (?P<kept>`(?:[^`\\]|\\.)*+` | \$\((?:[^()\\]|\\.)*+\) | [^\\'"`()])""",
    re.VERBOSE | re.DOTALL,
)


def _float_text(number: float) -> str:
    """Prints a number as Go does, so that `3.10` and `1e6` reach a service as they do in Docker."""
    exact = Decimal(repr(number)).normalize()
    if -4 <= exact.adjusted() < 6:
        return f"{exact:f}"
    return f"{exact.scaleb(-exact.adjusted()):f}e{exact.adjusted():+03}"


def text(node: Node) -> str:
    value = node.value
    if value is None or isinstance(value, dict | list):
        raise BadValue("It must be text.")
    if isinstance(value, bool):
        return str(value).lower()
    found = _float_text(value) if isinstance(value, float) else str(value)
    if len(found) > MAX_TEXT or re.search(r"[\x00\ud800-\udfff]", found):
        raise BadValue("It must be Unicode text of at most 128 KiB, with no NUL character.")
    return found


def host_name(node: Node) -> str:
    try:
        msgspec.convert(word := text(node), Name)
    except msgspec.ValidationError:
        raise BadValue("A name has only letters, digits, dots, dashes and underscores.") from None
    return word


def boolean(node: Node) -> bool:
    if (word := text(node).lower()) not in _TRUE + _FALSE:
        raise BadValue(f"{word!r:.40} is neither true nor false.")
    return word in _TRUE


def integer(node: Node) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,19}", word := text(node)):
        raise BadValue(f"{word!r:.40} is not a whole number.")
    return int(word)


def number(node: Node) -> float:
    if not re.fullmatch(_NUMBER, word := text(node)):
        raise BadValue(f"{word!r:.40} is not a number such as 0.5.")
    return float(word)


def size(node: Node) -> int:
    """Unlike in Sandroom's own sizes, 1gb is 1024 mb here."""
    word = f"{node.value:.0f}" if isinstance(node.value, float) else text(node)
    if not (found := _SIZE.fullmatch(word)):
        raise BadValue(f"{word!r:.40} is not a size such as 512m or 2gb.")
    return int(float(found[1]) * (1 << 10 * " kmgtp".index((found[2] or " ").lower())))


def duration(node: Node) -> float:
    if (seconds := parse_duration(word := text(node))) is None:
        raise BadValue(f"{word!r:.40} is not a time such as 10s or 1m30s.")
    return seconds


def items(node: Node) -> list[Node]:
    if not isinstance(node.value, list):
        raise BadValue("It must be a list.")
    if len(node.value) > _MAX_ITEMS:
        raise BadValue(f"It has more than {_MAX_ITEMS} items.")
    return node.value


def entries(node: Node) -> dict[str, Node]:
    if not isinstance(node.value, dict | None):
        raise BadValue("It must be a mapping.")
    return node.value or {}


def texts(node: Node) -> tuple[str, ...]:
    """Reads a list in which a repeat means nothing."""
    return tuple(dict.fromkeys(map(text, items(node))))


def _unescape(letter: str) -> str:
    return {"n": "\n", "t": "\t"}.get(letter, letter)


def split_command(line: str) -> tuple[tuple[str, ...], str]:
    """Splits a command as Compose does, and also returns the text that Compose drops.

    It is not shlex's way: there are no comments, a backslash escapes anything, `...` and $(...)
    stay in one piece, and the command ends at a shell's operator.
    """
    words: list[list[str]] = [[]]
    position = 0
    while position < len(line):
        if not (part := _WORD_PART.match(line, position)):
            raise BadValue("A quote is not closed, or a bracket is not quoted.")
        if part["operator"]:
            if part[0] == ">" and (descriptor := "".join(words[-1])).isdecimal():
                position -= len(descriptor)
                words.pop()
            break
        position = part.end()
        if part["space"]:
            words.append([])
        elif part["escaped"]:
            words[-1].append(_unescape(part["escaped"]))
        elif part["double"] is not None:
            words[-1].append(re.sub(r"(?s)\\(.)", lambda m: _unescape(m[1]), part["double"]))
        else:
            words[-1].append(part["kept"] or part["single"])
    return tuple("".join(word) for word in words if word), line[position:]


def one_of(*honoured: str) -> Callable[[Node], str]:
    def read(node: Node) -> str:
        if (word := text(node)) not in honoured:
            raise Refused(f"{word!r:.80} is not supported. Use {' or '.join(honoured)}.")
        return word

    return read


class Table:
    """A mapping whose keys are taken one by one. `close` reports each that nothing has taken."""

    def __init__(self, node: Node, problems: Problems) -> None:
        self.node, self.problems = node, problems
        self._entries: dict[str, Node] = {}
        self._taken: set[str] = set()
        with problems.at(node.place):
            self._entries = {k: v for k, v in entries(node).items() if v.value is not None}

    def take(self, key: str, read: Callable[[Node], T]) -> T | None:
        """Gives None if the key is missing, or if its value is bad and has been reported."""
        self._taken.add(key)
        if key in self._entries:
            with self.problems.at(self._entries[key].place):
                return read(self._entries[key])
        return None

    def take_all(self, readers: Mapping[str, Callable[[Node], Any]]) -> dict[str, Any]:
        return {key: self.take(key, read) for key, read in readers.items()}

    def table(self, key: str) -> "Table":
        self._taken.add(key)
        return Table(self._entries.get(key) or self.node.child(key, None), self.problems)

    def each(self, key: str, read: Callable[[Node], T]) -> Iterator[T]:
        """Reads the items of a list, and skips those that are bad."""
        for item in self.take(key, items) or ():
            with self.problems.at(item.place):
                yield read(item)

    def mapping(self, key: str, read: Callable[[str, Node], T | None]) -> dict[str, T]:
        """Reads a mapping whose keys are names, and skips the values that are bad or None."""
        found = {}
        for name, node in (self.take(key, entries) or {}).items():
            with self.problems.at(node.place):
                if (value := read(name, node)) is not None:
                    found[name] = value
        return found

    def extensions(self) -> dict[str, Any]:
        return {key: node.plain() for key, node in self._entries.items() if key.startswith("x-")}

    def close(self) -> None:
        for key, node in self._entries.items():
            if key in self._taken or key.startswith("x-"):
                continue
            if key not in REASONS and key not in OTHER_KEYS:
                self.problems.spend(_ERROR_COST)
                self.problems.refuse(
                    node.place, f"Unknown key. {suggestion(key[:80], self._taken)}"
                )
            elif node.value is not False and node.value not in ("", "false", [], {}):
                self.problems.refuse(node.place, REASONS.get(key, "This key is not supported."))

    def make(self, kind: type[T], fields: Mapping[str, Any]) -> T | None:
        """Closes the table, and makes a struct of the fields that are valid and not None."""
        self.close()
        stated = {name: value for name, value in fields.items() if value is not None}
        try:
            return msgspec.convert(stated, kind)
        except msgspec.ValidationError:
            self.problems.spend(_ERROR_COST)
        # msgspec names only the first bad field, so each is tried alone.
        types = get_type_hints(kind, include_extras=True)
        for name, value in list(stated.items()):
            try:
                msgspec.convert(value, types[name])
            except msgspec.ValidationError as error:
                cause = error.__cause__
                message = cause.message if isinstance(cause, SandroomError) else f"{error}."
                self.problems.add(self._entries.get(name, self.node).place, message)
                del stated[name]
        try:
            return msgspec.convert(stated, kind)
        except msgspec.ValidationError as error:
            if stated.keys() == {name for name in fields if fields[name] is not None}:
                self.problems.add(self.node.place, f"{error}.")
            return None

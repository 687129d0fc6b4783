"""Quotes, escapes and variables in an instruction's arguments, as Docker reads them."""

import re
from collections.abc import Mapping

from sandroom.api.images import MAX_TEXT

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*|[0-9]+")
_OPERATOR = re.compile(r":?[-+?]|##?|%%?|//?")
_DEEPEST = 20
_LONGEST_MATCHED = 1000


class Malformed(Exception):
    """Its message follows the file and the line."""


def _ends(pattern: str, text: str) -> list[int]:
    """The length of each start of `text` that the pattern, with * and ?, matches. Ascending."""
    if max(len(pattern), len(text)) > _LONGEST_MATCHED:
        raise Malformed(f"a pattern works on at most {_LONGEST_MATCHED} characters")
    ends = [0]
    for mark in pattern:
        if mark == "*" and ends:
            ends = list(range(ends[0], len(text) + 1))
        else:
            ends = [end + 1 for end in ends if end < len(text) and mark in ("?", text[end])]
    return ends


def _trim(value: str, operator: str, pattern: str) -> str:
    step = 1 if operator[0] == "#" else -1
    ends = _ends(pattern[::step], value[::step]) or [0]
    return value[::step][ends[-1] if len(operator) == 2 else ends[0] :][::step]


def _substitute(value: str, operator: str, word: str) -> str:
    old, _, new = word.partition("/")
    if re.search(r"[*?]", old):
        raise Malformed("${NAME/OLD/NEW} with a wildcard is not supported")
    if value.count(old) * len(new) > MAX_TEXT:
        raise Malformed("a value is longer than 128 KiB")
    return value.replace(old, new, -1 if operator == "//" else 1) if old else value


class _Reader:
    def __init__(self, text: str, variables: Mapping[str, str], escape: str, quotes: str) -> None:
        self._text, self._at = text, 0
        self._variables = variables
        self._escape = escape
        self._quotes = quotes
        self._depth = 0

    def _peek(self) -> str:
        return self._text[self._at : self._at + 1]

    def _take(self) -> str:
        self._at += 1
        return self._text[self._at - 1 : self._at]

    def _match(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self._text, self._at)
        self._at = found.end() if found else self._at
        return found[0] if found else ""

    def until(self, end: str, *, literal: bool) -> str:
        """`literal` is as between double quotes."""
        parts, size = [], 0
        while (character := self._take()) != end:
            if not character:
                raise Malformed(f"a closing {end} is missing")
            if character == "$":
                character = self._variable()
            elif character == self._escape:
                if not literal or self._peek() in ("$", self._escape, end or "$"):
                    character = self._take()
            elif character in self._quotes and not literal:
                character = self._single() if character == "'" else self.until('"', literal=True)
            parts.append(character)
            if (size := size + len(character)) > max(MAX_TEXT, len(self._text) * 2):
                raise Malformed("a value is longer than 128 KiB")
        return "".join(parts)

    def _single(self) -> str:
        if (end := self._text.find("'", self._at)) < 0:
            raise Malformed("a closing ' is missing")
        start, self._at = self._at, end + 1
        return self._text[start:end]

    def _variable(self) -> str:
        if self._peek() != "{":
            name = self._match(_NAME)
            return self._variables.get(name, "") if name else "$"
        self._take()
        name, operator = self._match(_NAME), self._match(_OPERATOR)
        if not name or not (operator or self._peek() == "}"):
            raise Malformed(f"${{{name}{self._peek()} is not a substitution that Docker has")
        if (depth := self._depth) >= _DEEPEST:
            raise Malformed("substitutions nest too deeply")
        self._depth = depth + 1
        word, value = self.until("}", literal=False), self._variables.get(name, "")
        self._depth = depth
        is_set = bool(value) if operator.startswith(":") else name in self._variables
        match operator[-1:]:
            case "-":
                return value if is_set else word
            case "+":
                return word if is_set else ""
            case "?" if not is_set:
                raise Malformed(f"{name} needs a value{word and ': ' + word[:200]}")
            case "#" | "%":
                return _trim(value, operator, word)
            case "/":
                return _substitute(value, operator, word)
        return value


def expand(text: str, variables: Mapping[str, str], escape: str = "\\") -> str:
    return _Reader(text, variables, escape, "'\"").until("", literal=False)


def expand_document(text: str, variables: Mapping[str, str]) -> str:
    """In a here-document, quotes are text."""
    return _Reader(text, variables, "\\", "").until("", literal=True)


def split(text: str, escape: str = "\\") -> list[str]:
    """At spaces that no quote or escape protects. The words are not yet expanded."""
    word: list[str] = []
    words, quote, escaped = [], "", False
    for character in text:
        if character in " \t" and not (quote or escaped):
            words.append("".join(word))
            word = []
            continue
        word.append(character)
        if escaped or (character == escape and quote != "'"):
            escaped = not escaped
        elif character == quote or (not quote and character in "'\""):
            quote = "" if quote else character
    return list(filter(None, [*words, "".join(word)]))

"""Quotes, escapes and variables in an instruction's arguments, as Docker reads them."""

import re
from collections.abc import Mapping

from sandroom.api.images import MAX_TEXT

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*|[0-9]+")
_OPERATOR = re.compile(r":?[-+?]|##?|%%?|//?")
_MAX_DEPTH = 20
_MAX_PATTERN_LENGTH = 1000


class Malformed(Exception):
    """An error in an instruction. Its arguments are the cause and, optionally, a hint."""


def _prefix_lengths(pattern: str, text: str) -> list[int]:
    """Returns the lengths of the prefixes of `text` that a * and ? pattern matches, ascending."""
    if max(len(pattern), len(text)) > _MAX_PATTERN_LENGTH:
        raise Malformed(f"a pattern works on at most {_MAX_PATTERN_LENGTH} characters")
    ends = [0]
    for mark in pattern:
        if mark == "*" and ends:
            ends = list(range(ends[0], len(text) + 1))
        else:
            ends = [end + 1 for end in ends if end < len(text) and mark in ("?", text[end])]
    return ends


def _trim(value: str, operator: str, pattern: str) -> str:
    """Applies ${NAME#PATTERN}, or its ##, % or %% form."""
    if operator[0] == "%":  # a suffix is a prefix of the reversed text
        return _trim(value[::-1], operator.replace("%", "#"), pattern[::-1])[::-1]
    lengths = _prefix_lengths(pattern, value) or [0]
    return value[lengths[-1] if operator == "##" else lengths[0] :]


def _substitute(value: str, operator: str, word: str) -> str:
    """Applies ${NAME/OLD/NEW}, or its // form."""
    old, _, new = word.partition("/")
    if re.search(r"[*?]", old):
        raise Malformed("${NAME/OLD/NEW} with a wildcard is not supported")
    if value.count(old) * len(new) > MAX_TEXT:
        raise Malformed("a value is longer than 128 KiB")
    return value.replace(old, new, -1 if operator == "//" else 1) if old else value


class _Expander:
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
        """Expands the text up to `end`. With `literal`, the rules of double quotes apply."""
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
                character = (
                    self._single_quoted() if character == "'" else self.until('"', literal=True)
                )
            parts.append(character)
            size += len(character)
            if size > max(MAX_TEXT, len(self._text) * 2):
                raise Malformed("a value is longer than 128 KiB")
        return "".join(parts)

    def _single_quoted(self) -> str:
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
        if self._depth >= _MAX_DEPTH:
            raise Malformed("substitutions nest too deeply")
        self._depth += 1
        word = self.until("}", literal=False)
        self._depth -= 1
        value = self._variables.get(name, "")
        is_set = bool(value) if operator.startswith(":") else name in self._variables
        match operator[-1:]:
            case "-":
                return value if is_set else word
            case "+":
                return word if is_set else ""
            case "?" if not is_set:
                message = f": {word[:200]}" if word else ""
                raise Malformed(f"{name} needs a value{message}")
            case "#" | "%":
                return _trim(value, operator, word)
            case "/":
                return _substitute(value, operator, word)
        return value


def expand(text: str, variables: Mapping[str, str], escape: str = "\\") -> str:
    """Removes quotes and escapes, and substitutes variables."""
    return _Expander(text, variables, escape, "'\"").until("", literal=False)


def expand_document(text: str, variables: Mapping[str, str]) -> str:
    """Substitutes variables in a here-document, where quotes are ordinary text."""
    return _Expander(text, variables, "\\", "").until("", literal=True)


def split(text: str, escape: str = "\\") -> list[str]:
    """Splits at spaces that no quote or escape protects. The words are not expanded."""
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

"""Compose's ${VARIABLES}, and the env files that set them.

python-dotenv is not used, since it differs from Compose in $NAME, $$, operators and escapes.
"""

import os
import re
from collections.abc import Callable, Mapping

from sandroom.sdk.compose.problems import VALUE_COST, BadValue, Place, Problems

Lookup = Callable[[str], str | None]
_MAX_DEPTH = 32
_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_REFERENCE = re.compile(rf"\$(?:(\$)|({_NAME})|\{{({_NAME})(\}}|:?[-+?])|\{{)")
_BRACE = re.compile(r"[{}\n]")

_BLANK = re.compile(r"(?:\s+|#.*)*+")
_KEY = re.compile(r"(?:export[ \t]+)?([\w.\[\]-]+)[ \t]*(?:([=:])[ \t]*|$)", re.MULTILINE)
_QUOTED = re.compile(r""""((?:[^"\\]|\\.)*+)"|'((?:[^'\\]|\\.)*+)'""", re.DOTALL)
_LINE = re.compile(r".*")
_ESCAPE = re.compile(r"\\(0[0-3][0-7]{2}|.)", re.DOTALL)
_ESCAPED = dict(zip('abfnrtv"\\', '\a\b\f\n\r\t\v"\\', strict=True)) | {"$": "$$"}


class Variables:
    """What the caller gave, over what the project's .env sets. None stands for unset."""

    def __init__(self, given: Mapping[str, str | None], from_files: Mapping[str, str]) -> None:
        self.given, self.from_files = given, from_files

    def get(self, name: str, fallback: str | None = None) -> str | None:
        """Never gives a value from the caller's environment, which may hold secrets.

        Docker would use that value. To go on with another one would be a silent difference, so it
        is an error.
        """
        if (value := self.given.get(name)) is not None:
            return value
        value = self.from_files.get(name, fallback)
        if name not in self.given and os.environ.get(name, value) != value:
            raise BadValue(
                f"This reads {name} from your environment. To allow that, name it in pass_env=, "
                "--pass-env or SANDROOM_COMPOSE_PASS_ENV. Otherwise unset it, or set it in env=."
            )
        return value


def _closing_brace(text: str, start: int) -> int:
    """Finds the brace that ends a ${. If braces do not pair up, it is the last one on the line."""
    depth, last = 1, -1
    for brace in _BRACE.finditer(text, start):
        if brace[0] == "\n":
            break
        depth += 1 if brace[0] == "{" else -1
        if brace[0] == "}":
            last = brace.start()
        if not depth:
            break
    if last < 0:
        raise BadValue("A ${ has no } on its line. Write $$ for a dollar sign.")
    return last


def interpolate(text: str, lookup: Lookup, place: Place, problems: Problems, depth: int = 0) -> str:
    """Replaces $NAME, ${NAME}, and ${NAME} with one of :- - :+ + :? and ? before its brace."""
    if depth > _MAX_DEPTH:
        raise BadValue("Variables are nested too deeply.")
    parts, position = [], 0
    while found := _REFERENCE.search(text, position):
        parts.append(text[position : found.start()])
        position = found.end()
        name, operator = found[2] or found[3], found[4] or "}"
        if found[1]:
            parts.append("$")
            continue
        if not name:
            shown = text[found.start() : found.start() + 40]
            raise BadValue(f"{shown!r} is not a variable. Write $$ for a dollar sign.")
        value = lookup(name)
        if operator != "}":
            end = _closing_brace(text, position)
            word, position = text[position:end], end + 1
            is_set = bool(value) if operator[0] == ":" else value is not None
            if is_set == (operator[-1] == "+"):
                value = interpolate(word, lookup, place, problems, depth + 1)
                if operator[-1] == "?":
                    raise BadValue(f"The variable {name} needs a value. {value}".strip())
        elif value is None:
            problems.warn(place, f"The variable {name} is not set, so it is read as empty.")
        parts.append(value or "")
        problems.spend(len(parts[-1]))
    return "".join([*parts, text[position:]])


def _unescape(escape: re.Match[str]) -> str:
    return chr(int(escape[1], 8)) if len(escape[1]) > 1 else _ESCAPED.get(escape[1], escape[0])


def read_env_file(
    text: str, file: str, variables: Variables, values: dict[str, str], problems: Problems
) -> None:
    """Adds a file's variables to `values`. No error shows a value, since it may be a secret."""

    def lookup(name: str) -> str | None:
        return variables.get(name, values.get(name))

    problems.spend(len(text))
    position, counted, line = 0, 0, 1
    while (blank := _BLANK.match(text, position)) and (position := blank.end()) < len(text):
        line, counted = line + text.count("\n", counted, position), position
        place = Place(file, line)
        problems.spend(VALUE_COST)
        if not (key := _KEY.match(text, position)):
            return problems.add(place, "The line is not NAME=VALUE.")
        name, position = key[1], key.end()
        is_quoted = text.startswith(("'", '"'), position)
        if not (stated := (_QUOTED if is_quoted else _LINE).match(text, position)):
            return problems.add(place, "A quote is not closed.")
        position = stated.end()
        with problems.at(place):
            if not key[2]:
                value = variables.get(name)
            elif not is_quoted:
                value = interpolate(stated[0].partition(" #")[0].rstrip(), lookup, place, problems)
            elif stated[1] is not None:
                value = interpolate(_ESCAPE.sub(_unescape, stated[1]), lookup, place, problems)
            else:
                value = stated[2].replace("\\'", "'")
            if value is not None:
                values[name] = value
    return None

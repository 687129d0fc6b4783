"""Matches paths against the text of a `.gitignore` file, as git does. Does no I/O.

Git itself is not asked. It would follow what the room has left in the project, and it knows only
the present rules, whereas undo goes by those from before the wrap.

The room can write the patterns, so each wildcard but the last is atomic, and nothing backtracks.
Text is matched byte by byte, as Latin-1.
"""

import itertools
import os
import re
import string
from collections.abc import Iterator
from typing import NamedTuple

# Before Python 3.11.5, a possessive group can keep half of a repetition. An atomic one does not.
_TOKEN = re.compile(r"\\.|\*+|\[[!^]?+\]?+(?>(?:\[:\w*:\]|\\.|[^\]\\])*)\]|.", re.DOTALL)
_MEMBER = re.compile(r"\[:(\w*):\]|\\?(.)(?:-\\?(.))?", re.DOTALL)
_TRIMMED = re.compile(r"(?>(?: *+(?:\\.?|[^ ]))*)", re.DOTALL)
_VISIBLE = string.ascii_letters + string.digits + string.punctuation
_CLASSES = {
    "alnum": string.ascii_letters + string.digits,
    "alpha": string.ascii_letters,
    "blank": " \t",
    "cntrl": "".join(map(chr, (*range(32), 127))),
    "digit": string.digits,
    "graph": _VISIBLE,
    "lower": string.ascii_lowercase,
    "print": f"{_VISIBLE} ",
    "punct": string.punctuation,
    "space": " \t\n\r",
    "upper": string.ascii_uppercase,
    "xdigit": string.hexdigits,
}
_NEVER = "(?!)"


class _Line(NamedTuple):
    expression: str  # of a name or a path, with a slash after it
    is_negated: bool
    is_for_folders: bool
    is_path: bool


def _bracket(token: str) -> str:
    is_negated = token[1] in "!^"
    members = ""
    for name, first, last in _MEMBER.findall(token[1 + is_negated : -1]):
        if not first and name not in _CLASSES:
            return _NEVER
        if last > first:
            members += f"{re.escape(first)}-{re.escape(last)}"
        else:
            members += re.escape(first or _CLASSES[name])
    return f"[^/{members}]" if is_negated else f"(?!/)[{members}]"


def _character(token: str) -> str:
    if token in ("[", "\\"):  # it is not closed, or escapes nothing
        return _NEVER
    if token.startswith("["):
        return _bracket(token)
    return "[^/]" if token == "?" else re.escape(token[-1])


def _joined(parts: list[str], wildcard: str) -> str:
    """Puts a wildcard between the parts. The earliest match of a middle part is always the best."""
    if len(parts) == 1:
        return parts[0]
    middle = "".join(f"(?>{wildcard}?{part})" for part in parts[1:-1])
    return f"{parts[0]}{middle}{wildcard}{parts[-1]}"


def _expression(pattern: str) -> str:
    names: list[list[str]] = [[]]
    for token in _TOKEN.findall(pattern):
        if token in ("/", "\\/"):
            names.append([])
        else:
            names[-1].append(token)
    runs = [""]  # of names, with `**` between the runs
    for tokens in names:
        if len(tokens) == 1 and tokens[0].startswith("**"):
            runs.append("[^/]+/" if tokens is names[-1] else "")
            continue
        parts = [""]
        for token in tokens:
            if token.startswith("*"):
                parts.append("")
            else:
                parts[-1] += _character(token)
        runs[-1] += _joined(parts, "[^/]*") + "/"
    return _joined(runs, "(?:[^/]+/)*")


def _lines(text: bytes) -> Iterator[_Line]:
    for line in text.removeprefix(b"\xef\xbb\xbf").decode("latin-1").split("\n"):
        trimmed = _TRIMMED.match(line.removesuffix("\r"))
        assert trimmed
        pattern = trimmed[0].removeprefix("!").removesuffix("/")
        if pattern and not line.startswith("#"):
            expression = _expression(pattern.removeprefix("/"))
            yield _Line(expression, line[0] == "!", trimmed[0][-1] == "/", "/" in pattern)


def _any_of(lines: list[_Line], *, is_path: bool) -> re.Pattern[str]:
    """A folder is matched with a NUL after its slash."""
    options = [
        line.expression + ("\0" if line.is_for_folders else "\0?")
        for line in lines
        if line.is_path == is_path
    ]
    return re.compile("|".join(options) or _NEVER)


class IgnoreFile:
    """The patterns of one file. They are compiled when they are first needed."""

    def __init__(self, text: bytes) -> None:
        self._text = text
        self._runs: list[tuple[bool, re.Pattern[str], re.Pattern[str]]] | None = None

    def decide(self, path: str, is_folder: bool) -> bool | None:
        """Whether a path, relative to the file's folder, is ignored. None if no pattern matches."""
        if self._runs is None:
            self._runs = []
            for is_negated, run in itertools.groupby(_lines(self._text), lambda x: x.is_negated):
                lines = list(run)
                patterns = _any_of(lines, is_path=False), _any_of(lines, is_path=True)
                self._runs.append((not is_negated, *patterns))
        text = os.fsencode(path).decode("latin-1")
        name_at = text.rfind("/") + 1
        text += "/\0" if is_folder else "/"
        for is_ignored, names, paths in reversed(self._runs):
            if names.fullmatch(text, name_at) or paths.fullmatch(text):
                return is_ignored
        return None

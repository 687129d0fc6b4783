"""Reads docstrings, which have Google's sections `Args:`, `Attributes:` and `Raises:`."""

import inspect
import re
from typing import NamedTuple


class Undocumented(Exception):
    """Something public has no description, or a description names what does not exist."""


class Entry(NamedTuple):
    """An item of a section. Several names can share one, as in `rows, columns: The size.`"""

    names: list[str]
    text: str


class Docstring(NamedTuple):
    paragraphs: list[str]
    args: list[Entry]
    attributes: list[Entry]
    raises: list[Entry]


def _entries(section):
    items = re.split(r"\n {4}(?=\S)", section)[1:]
    pairs = (" ".join(item.split()).split(": ", 1) for item in items)
    return [Entry(names.split(", "), text) for names, text in pairs]


def parse(name, text):
    if not text:
        raise Undocumented(f"{name} has no docstring.")
    paragraphs, sections = [], {"Args:": [], "Attributes:": [], "Raises:": []}
    for block in inspect.cleandoc(text).split("\n\n"):
        heading = block.partition("\n")[0]
        if heading in sections:
            sections[heading] = _entries(block)
        else:
            paragraphs.append(" ".join(block.split()))
    return Docstring(paragraphs, *sections.values())


def check_names(owner, entries, required, optional=()):
    """Raises unless the entries describe all the required names, and none that is unknown."""
    described = {name for entry in entries for name in entry.names}
    if missing := set(required) - described:
        raise Undocumented(f"The docstring of {owner} does not describe {sorted(missing)}.")
    if unknown := described - {*required, *optional}:
        raise Undocumented(f"The docstring of {owner} describes {sorted(unknown)}, which it lacks.")

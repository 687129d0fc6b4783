"""Reads the packages that a script asks for: in its PEP 723 block, or in a requirements file.

Both may come with an untrusted script. So they name only packages of the host's own indexes: never
an index, a URL or a path.
"""

import re
import tomllib
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

import msgspec
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from sandroom.api.audit import without_logins
from sandroom.api.errors import InvalidRequestError
from sandroom.api.toml_files import read_text
from sandroom.cli.console import tell
from sandroom.images.package_layers import is_local

_OPENING, _CLOSING = "# /// script", "# ///"
_UV_SOURCES = ("index", "sources", "index-url", "extra-index-url", "find-links", "no-index")
_INCLUDE = re.compile(r"(?:-r|--requirement[= \t])\s*(\S.*)")
_OWN_INDEX = "Packages come from this machine's own indexes. Pass any other with --package."


class Metadata(msgspec.Struct, rename="kebab", forbid_unknown_fields=True):
    dependencies: list[str] = []
    requires_python: str = ""
    tool: dict[str, dict[str, Any]] = {}


def _checked(text: str, where: str) -> str:
    shown = f"{where} has {without_logins(text)!r:.100}"
    if re.search(r"(^|\s)--hash\b", text):
        raise InvalidRequestError(
            f"{where} has hashes, which this command cannot check.",
            "Build an image with Image().pip(requirements=...), or export the file without them.",
        )
    if text.startswith("-"):
        raise InvalidRequestError(f"{shown}, which is an option of pip.", _OWN_INDEX)
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        requirement = None
    if is_local(text) or "://" in text or (requirement and requirement.url):
        raise InvalidRequestError(f"{shown}, which is a path or a URL.", _OWN_INDEX)
    if not requirement:
        raise InvalidRequestError(f"{shown}, which is not a requirement such as 'six>=1.16'.")
    return text


def _block(name: str, source: str) -> str | None:
    """Returns the TOML of a script's block. It ends at the last closing line of its comment."""
    lines = [line.rstrip() for line in source.split("\n")]
    if _OPENING not in lines:
        return None
    start = lines.index(_OPENING) + 1
    comment = [*takewhile(lambda line: line.startswith("#"), lines[start:])]
    if _CLOSING not in comment:
        raise InvalidRequestError(f"{name} has no '{_CLOSING}' line to close '{_OPENING}'.")
    if _OPENING in lines[start:]:
        raise InvalidRequestError(f"{name} has two '{_OPENING}' blocks.", "Keep one.")
    end = len(comment) - 1 - comment[::-1].index(_CLOSING)
    return "\n".join(line[1:].removeprefix(" ") for line in comment[:end])


def read_metadata(name: str, source: bytes) -> Metadata | None:
    if (block := _block(name, source.decode(errors="replace"))) is None:
        return None
    where = f"The script block of {name}"
    try:
        metadata = msgspec.convert(tomllib.loads(block), Metadata)
        SpecifierSet(metadata.requires_python)
    except InvalidSpecifier:
        raise InvalidRequestError(f"{where} needs a requires-python such as '>=3.11'.") from None
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{where} is not valid: {error}.") from None
    # To ignore these would install whatever has the same name in the host's index.
    if keys := [key for key in _UV_SOURCES if key in metadata.tool.get("uv", ())]:
        raise InvalidRequestError(f"{where} chooses an index, with tool.uv.{keys[0]}.", _OWN_INDEX)
    for tool in sorted(metadata.tool.keys() & {"uv", "sandroom"}):
        tell(f"[tool.{tool}] is ignored: only flags and --policy say what a room is")
    metadata.dependencies = [_checked(text.strip(), where) for text in metadata.dependencies]
    return metadata


def check_python(name: str, metadata: Metadata, version: str) -> None:
    if not SpecifierSet(metadata.requires_python).contains(version, prereleases=True):
        raise InvalidRequestError(
            f"{name} requires Python {metadata.requires_python}, and the room has {version}.",
            "Use an --image with that Python, or name one on this machine in SANDROOM_PYTHON.",
        )


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yields each line with its place, joined to those that continue it and with no comment."""
    joined = ""
    for number, line in enumerate([*read_text(path).splitlines(), ""], 1):
        joined += re.sub(r"(^|\s)#.*", "", line).rstrip()
        if joined.endswith("\\"):
            joined = joined[:-1]
        elif joined:
            yield joined.strip(), f"{path.name}, line {number},"
            joined = ""


def read_requirements(path: Path) -> list[str]:
    """An included file must be one of requirements too, or its lines could be secrets."""
    folder, files, packages = path.parent.resolve(), [path], []
    for file in files:
        for line, where in _lines(file):
            if not (include := _INCLUDE.fullmatch(line)):
                packages.append(_checked(line, where))
                continue
            included = (file.parent / include[1].replace("\0", "")).resolve()
            is_near = included.is_relative_to(folder) and included.suffix in (".txt", ".in")
            if not (is_near and "requirements" in f"{included.parent.name}/{included.name}"):
                raise InvalidRequestError(
                    f"{where} includes {include[1]!r:.100}, which is not a requirements file of "
                    "that folder.",
                    "Pass it with --requirements too, and take that line out.",
                )
            if included not in files:
                files.append(included)
    return packages

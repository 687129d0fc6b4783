"""Reads the indexes that the host's uv is set up for, and writes them as a config file."""

import json
import os
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec


class UvIndex(NamedTuple):
    url: str
    name: str | None = None
    default: bool = False
    explicit: bool = False


class _Index(msgspec.Struct):
    url: str
    name: str | None = None
    default: bool = False
    explicit: bool = False


class _File(msgspec.Struct, rename="kebab"):
    index: list[_Index] = []
    index_url: str | None = None
    extra_index_url: list[str] = []


_VARIABLES = {
    "UV_INDEX": False,
    "UV_EXTRA_INDEX_URL": False,
    "UV_DEFAULT_INDEX": True,
    "UV_INDEX_URL": True,
}


def _config_files() -> list[Path]:
    """The user's and the system's. A project's own is for uv in the room to read."""
    if named := os.environ.get("UV_CONFIG_FILE"):
        return [Path(named)]
    user = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    system = [*(os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":"), "/etc"]
    found = filter(os.path.isfile, (Path(folder, "uv/uv.toml") for folder in system))
    return [user / "uv/uv.toml", *[*found][:1]]


def host_indexes() -> Iterator[UvIndex]:
    """In uv's order of precedence. Raises ValueError for a malformed file."""
    for variable, default in _VARIABLES.items():
        for word in os.environ.get(variable, "").split():
            named = re.fullmatch(r"([\w.-]+)=(.*)", word)
            yield UvIndex(named[2], named[1], default) if named else UvIndex(word, None, default)
    for path in _config_files():
        if path.is_absolute() and os.path.isfile(path) and os.access(path, os.R_OK):
            file = msgspec.convert(tomllib.loads(path.read_text(encoding="utf-8-sig")), _File)
            yield from (UvIndex(*msgspec.structs.astuple(index)) for index in file.index)
            yield from map(UvIndex, file.extra_index_url)
            if file.index_url:
                yield UvIndex(file.index_url, default=True)


def uv_config(indexes: list[UvIndex]) -> str:
    """One file may have only one default index, and each name only once."""
    lines, taken = [], set[object]()
    for index in indexes:
        if taken.isdisjoint(claims := set(filter(None, (index.name, index.default)))):
            taken |= claims
            stated = {key: value for key, value in index._asdict().items() if value}
            lines += ["[[index]]", *(f"{key} = {json.dumps(v)}" for key, v in stated.items())]
    return "\n".join(lines) + "\n"

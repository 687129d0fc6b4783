"""Reads the indexes that the host's uv is set up for, and writes them as a config file."""

import json
import os
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path

import msgspec


class UvIndex(msgspec.Struct):
    url: str
    name: str | None = None
    default: bool = False
    explicit: bool = False


class _File(msgspec.Struct, rename="kebab"):
    index: list[UvIndex] = []
    index_url: str | None = None
    extra_index_url: list[str] = []


# Each variable that names indexes, and whether it names the default one.
_VARIABLES = {
    "UV_INDEX": False,
    "UV_EXTRA_INDEX_URL": False,
    "UV_DEFAULT_INDEX": True,
    "UV_INDEX_URL": True,
}


def _config_files() -> list[Path]:
    """Returns the user's and the system's files. uv in the room reads a project's own."""
    if named := os.environ.get("UV_CONFIG_FILE"):
        return [Path(named)]
    user = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    system = [*(os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":"), "/etc"]
    candidates = [Path(folder, "uv/uv.toml") for folder in system]
    existing = [path for path in candidates if os.path.isfile(path)]
    return [user / "uv/uv.toml", *existing[:1]]


def host_indexes() -> Iterator[UvIndex]:
    """Yields the indexes in uv's order of precedence. Raises ValueError for a malformed file."""
    for variable, default in _VARIABLES.items():
        for word in os.environ.get(variable, "").split():
            named = re.fullmatch(r"([\w.-]+)=(.*)", word)
            yield UvIndex(named[2], named[1], default) if named else UvIndex(word, None, default)
    for path in _config_files():
        if path.is_absolute() and os.path.isfile(path) and os.access(path, os.R_OK):
            file = msgspec.convert(tomllib.loads(path.read_text(encoding="utf-8-sig")), _File)
            yield from file.index
            yield from map(UvIndex, file.extra_index_url)
            if file.index_url:
                yield UvIndex(file.index_url, default=True)


def uv_config(indexes: list[UvIndex]) -> str:
    """Writes a uv.toml. uv allows each name and the default only once, so the first wins."""
    lines = []
    names: set[str | None] = set()
    has_default = False
    for index in indexes:
        if (index.name and index.name in names) or (index.default and has_default):
            continue
        names.add(index.name)
        has_default |= index.default
        lines.append("[[index]]")
        for key, value in msgspec.structs.asdict(index).items():
            if value:
                lines.append(f"{key} = {json.dumps(value)}")
    return "\n".join(lines) + "\n"

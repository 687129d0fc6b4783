"""Reads the host's settings for uv, and writes its indexes as a config file."""

import json
import os
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote, urlsplit

import msgspec

from sandroom.network.client_settings import ClientSettings
from sandroom.network.proxy_settings import Proxies


class UvIndex(msgspec.Struct):
    url: str
    name: str | None = None
    default: bool = False
    explicit: bool = False

    @property
    def url_with_login(self) -> str:
        """Adds the login that variables state for the index's name."""
        prefix, url = "UV_INDEX_" + re.sub(r"\W", "_", self.name or "").upper(), urlsplit(self.url)
        parts = [os.environ.get(f"{prefix}_{part}", "") for part in ("USERNAME", "PASSWORD")]
        if url.username or not (self.name and any(parts)):
            return self.url
        login = ":".join(quote(part, safe="") for part in parts)
        return url._replace(netloc=f"{login}@{url.netloc}").geturl()


class _File(msgspec.Struct, rename="kebab"):
    index: list[UvIndex] = []
    index_url: str | None = None
    extra_index_url: list[str] = []
    http_proxy: str = ""
    https_proxy: str = ""
    no_proxy: list[str] = []
    allow_insecure_host: list[str] = []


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


def _files() -> Iterator[_File]:
    for path in _config_files():
        if path.is_absolute() and os.path.isfile(path) and os.access(path, os.R_OK):
            yield msgspec.convert(tomllib.loads(path.read_text(encoding="utf-8-sig")), _File)


def host_client() -> ClientSettings:
    files, usual = list(_files()), Proxies.from_environment()
    http = next((file.http_proxy for file in files if file.http_proxy), "")
    https = next((file.https_proxy for file in files if file.https_proxy), "")
    excluded = ",".join(host for file in files for host in file.no_proxy) or usual.no_proxy
    insecure = os.environ.get("UV_INSECURE_HOST", "").split()
    insecure += [host for file in files for host in file.allow_insecure_host]
    own = os.environ.get("SSL_CLIENT_CERT")
    return ClientSettings(
        Proxies(http or usual.http, https or usual.https, excluded) if http or https else None,
        certificate=(own, None) if own else None,
        unverified=frozenset(host.rpartition("://")[2].partition("/")[0] for host in insecure),
    )


def host_indexes() -> Iterator[UvIndex]:
    """Yields the indexes in uv's order of precedence. Raises ValueError for a malformed file."""
    for variable, default in _VARIABLES.items():
        for word in os.environ.get(variable, "").split():
            named = re.fullmatch(r"([\w.-]+)=(.*)", word)
            yield UvIndex(named[2], named[1], default) if named else UvIndex(word, None, default)
    for file in _files():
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

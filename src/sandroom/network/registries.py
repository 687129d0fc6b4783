"""The package indexes that the host's pip, npm and apt are set up for, as a room sees them."""

import json
import os
import re
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from msgspec.structs import replace

from sandroom.api.errors import PackageError
from sandroom.api.rules import HOST_LOOPBACK, WEB_PORTS, Rule, normalise_host
from sandroom.api.specs import PRIVATE_FOLDER, Secret
from sandroom.network.pip_settings import host_pip_settings
from sandroom.network.policy import Destination
from sandroom.network.requests import LOOPBACK_NAMES
from sandroom.network.uv_settings import UvIndex, host_indexes, uv_config

_READ_METHODS = frozenset({"GET", "HEAD"})  # publishing a package would be a way to send data out
APT_FOLDER = Path("/etc/apt")
_MIN_TOKEN_LENGTH = 24
_MAX_SOURCES = 100
_FIRST_UNPRIVILEGED_PORT = 1024
_CONFIG_FOLDER = f"{PRIVATE_FOLDER}/config"
_URL = re.compile(r"https?://\S+")


@dataclass
class Registries:
    """The rules, secrets, variables and files that let a room install packages."""

    rules: list[Rule] = field(default_factory=list)
    secrets: dict[str, Secret] = field(default_factory=dict)  # by their markers in `env`
    env: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # for the host's system only
    config_files: dict[str, str] = field(default_factory=dict)  # may name secrets, as `env` does
    # Indexes on the host's loopback. The room reaches them at the same address as the host does,
    # since package managers write that address into lock files.
    forwarded_ports: set[int] = field(default_factory=set)
    local_links: list[str] = field(default_factory=list)  # folders of the host
    local_index: str | None = None
    pip_indexes: list[str] = field(default_factory=list)  # the main one first
    is_pip_default: bool = False  # whether pip's main index is the public one

    def use_uv_as_pip(self) -> None:
        """Points uv at pip's indexes, for Sandroom's own installs, where it reads no config."""
        settings = {"UV_DEFAULT_INDEX": self.pip_indexes[:1], "UV_INDEX": self.pip_indexes[1:]}
        self.env |= {name: " ".join(urls) for name, urls in settings.items() if urls}

    def allow_url(self, address: str, *, with_login: bool = True, only_below: bool = False) -> str:
        """Allows reading from the URL's host. Returns the URL that the room should use.

        A login in the URL becomes a secret. `only_below` limits the rule to the URL's path.
        """
        url = urlsplit(address)
        authority = url.netloc.rpartition("@")[2]
        name = authority.removesuffix(f":{url.port}")
        to = Destination(normalise_host(name), url.port or WEB_PORTS[url.scheme])
        if to.is_host_loopback or to.host == "localhost":
            if (
                url.scheme == "http"
                and to.port >= _FIRST_UNPRIVILEGED_PORT
                and to.host in LOOPBACK_NAMES
            ):
                self.forwarded_ports.add(to.port)
            else:
                authority = str(Destination(HOST_LOOPBACK, to.port))
            to = Destination(HOST_LOOPBACK, to.port)
        path = f"{url.path}*" if only_below else ""
        self.rules.append(
            Rule(to.host, frozenset([to.port]), _READ_METHODS, path, any_address=True)
        )
        login = []
        for part in (url.username, url.password) if with_login else ():
            if part and part == url.username and url.password and len(part) < _MIN_TOKEN_LENGTH:
                login.append(part)  # a plain name, which the index's own pages may contain
            elif part:
                login.append(f"<registry login {len(self.secrets)}>")
                self.secrets[login[-1]] = Secret(unquote(part), [f"GET,HEAD {to}"])
        if login:
            authority = f"{':'.join(login)}@{authority}"
        return url._replace(netloc=authority).geturl()


def public_sources(text: str) -> list[Rule]:
    """Makes rules for the URLs in `text`: read-only, and only at public addresses."""
    rules = []
    without_comments = "\n".join(line.partition("#")[0] for line in text.splitlines())
    for address in _URL.findall(without_comments)[:_MAX_SOURCES]:
        with suppress(ValueError):
            url = urlsplit(address)
            host = normalise_host(url.hostname or "")
            # A rule that names an address, or the host's loopback, would open just that.
            if host != HOST_LOOPBACK and not host.rpartition(".")[2].isdigit():
                rules.append(
                    Rule(host, frozenset([url.port or WEB_PORTS[url.scheme]]), _READ_METHODS)
                )
    return rules


def _output_of(*command: str, **env: str) -> str:
    # Run in /, so that a project's own .npmrc cannot open a door.
    done = subprocess.run(
        command,
        cwd="/",
        env=os.environ | env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise PackageError(
            f"The host's package settings cannot be read: {done.stderr.strip()[-300:]}",
            "Check `pip config list` and `npm config list`.",
        )
    return done.stdout


def _local_path(location: str) -> str:
    return unquote(urlsplit(location).path) if location.startswith("file:") else location


def add_pip(found: Registries) -> None:
    pip = host_pip_settings(_output_of)
    indexes = [found.allow_url(url) for url in pip.indexes if _URL.match(url)]
    links = [found.allow_url(url) for url in pip.links if _URL.match(url)]
    for url in pip.file_hosts:
        found.allow_url(url)
    local = (os.path.abspath(_local_path(link)) for link in pip.links if not _URL.match(link))
    found.local_links = [path for path in local if os.path.isdir(path)]
    if pip.indexes and not _URL.match(pip.indexes[0]):
        found.local_index = _local_path(pip.indexes[0])
    found.pip_indexes = indexes
    found.is_pip_default = pip.is_default
    unencrypted = [urlsplit(url) for url in indexes + links if url.startswith("http:")]
    settings = {
        "PIP_INDEX_URL": indexes[:1],
        "PIP_EXTRA_INDEX_URL": indexes[1:],
        "PIP_FIND_LINKS": links,
        "PIP_TRUSTED_HOST": [url.netloc.rpartition("@")[2] for url in unencrypted],
        "PIP_NO_INDEX": [] if indexes else ["1"],
    }
    found.env |= {name: " ".join(values) for name, values in settings.items() if values}


def add_uv(found: Registries) -> None:
    """Configures uv by a file, since `uv add` copies an index from a variable to pyproject.toml."""
    indexes = [
        replace(index, url=found.allow_url(index.url))
        for index in host_indexes()
        if _URL.match(index.url)
    ]
    if not indexes:
        indexes = [UvIndex(url) for url in found.pip_indexes[1:]]
    if not any(index.default for index in indexes) and not found.is_pip_default:
        indexes += [UvIndex(url, default=True) for url in found.pip_indexes[:1]]
    if indexes:
        found.config_files[f"{_CONFIG_FOLDER}/uv/uv.toml"] = uv_config(indexes)
        found.env["XDG_CONFIG_DIRS"] = f"{_CONFIG_FOLDER}:/etc/xdg"


def add_npm(found: Registries) -> None:
    if npm := shutil.which("npm"):
        for key, url in json.loads(_output_of(npm, "config", "list", "--json")).items():
            if key.rpartition(":")[2] == "registry" and _URL.match(str(url)):
                found.env[f"npm_config_{key}"] = found.allow_url(url)
        found.env |= {"npm_config_audit": "false", "npm_config_update_notifier": "false"}


def add_apt(found: Registries) -> None:
    folder = APT_FOLDER
    found.env["DEBIAN_FRONTEND"] = "noninteractive"
    for path in (folder / "sources.list", *sorted(folder.glob("sources.list.d/*"))):
        if path.suffix in (".list", ".sources") and os.access(path, os.R_OK):
            lines = [
                _URL.sub(
                    lambda url: found.allow_url(url[0], with_login=False), line.partition("#")[0]
                )
                for line in path.read_text(encoding="utf-8-sig").splitlines()
                if not line.lstrip().startswith("#")
            ]
            found.files[f"/etc/apt/{path.relative_to(folder)}"] = "\n".join(lines) + "\n"


def find_registries(*, pip_only: bool = False) -> Registries:
    found = Registries()
    try:
        for add in (add_pip,) if pip_only else (add_pip, add_uv, add_npm, add_apt):
            add(found)
    except ValueError:  # its message could quote a password
        raise PackageError(
            "The host's package settings hold a malformed URL or file.",
            "Check `pip config list`, `npm config list`, uv.toml and /etc/apt.",
        ) from None
    return found

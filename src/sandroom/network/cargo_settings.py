"""Opens the registries that the host's cargo is set up for. It runs no program."""

import functools
import json
import mmap
import os
import re
import shutil
import tomllib
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from sandroom.api.diagnostics import logger
from sandroom.network.certificate_files import read_certificates
from sandroom.network.client_settings import ClientSettings
from sandroom.network.proxy_settings import Proxies
from sandroom.network.registries import CONFIG_FOLDER, Registries, public_sources, read_config
from sandroom.network.trust import host_trust

_DEFAULT = "crates-io"
_SPARSE = "sparse+"


class _Registry(msgspec.Struct):
    index: str = ""
    token: str = ""


class _Source(msgspec.Struct, rename="kebab"):
    registry: str = ""
    replace_with: str = ""


class _Choice(msgspec.Struct):
    default: str = ""  # its `token` only serves to publish


class _Http(msgspec.Struct):
    proxy: str | None = None
    cainfo: str = ""


class _File(msgspec.Struct):
    http: _Http = msgspec.field(default_factory=_Http)
    registries: dict[str, _Registry] = {}
    source: dict[str, _Source] = {}
    registry: _Choice = msgspec.field(default_factory=_Choice)


def _read(home: Path, name: str) -> _File:
    """Reads a file of cargo's home. cargo prefers the older name, which has no extension."""
    text = read_config(home / name) or read_config(home / f"{name}.toml")
    return msgspec.convert(tomllib.loads(text), _File)


def _client(home: Path, http: _Http) -> ClientSettings:
    proxy = os.environ.get("CARGO_HTTP_PROXY", http.proxy)  # an empty one turns proxies off
    in_file = str(home.parent / http.cainfo) if http.cainfo else ""
    authorities = read_certificates(os.environ.get("CARGO_HTTP_CAINFO") or in_file)
    return ClientSettings(
        None if proxy is None else Proxies(proxy, proxy, Proxies.from_environment().no_proxy),
        host_trust().unknown_among(authorities),
    )


def _prefix(registry: str) -> str:
    return f"CARGO_REGISTRIES_{registry.upper().replace('-', '_')}"


def _registry_variables(config: _File, credentials: _File) -> dict[str, str]:
    """Gives the files' registries as the variables that stand for them, under the real ones."""
    variables: dict[str, str] = {}
    for name, registry in (*config.registries.items(), *credentials.registries.items()):
        stated = {"INDEX": registry.index, "TOKEN": registry.token}
        variables |= {f"{_prefix(name)}_{key}": text for key, text in stated.items() if text}
    return variables | dict(os.environ)


@functools.cache
def _index_in(program: Path) -> str | None:
    """Finds the default index among a cargo's constants, since no command prints it."""
    with (
        suppress(OSError, ValueError),
        program.open("rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as code,
    ):
        start = code.find(b"https://index.")
        if start >= 0 and (url := re.match(rb"https://[a-z.]+/", code[start : start + 100])):
            return url[0].decode()
    return None


def _default_index() -> str | None:
    if not (cargo := shutil.which("cargo")):
        return None
    rustup = Path(os.environ.get("RUSTUP_HOME") or Path.home() / ".rustup")
    programs = [Path(cargo).resolve(), *sorted(rustup.glob("toolchains/*/bin/cargo"))]
    return next(filter(None, map(_index_in, programs)), None)


def _allow_index(found: Registries, home: Path, index: str) -> str | None:
    """Opens a sparse index, and returns the room's name for it.

    An index can keep its crates on another host, which it names in a file that cargo has cached.
    """
    if not index.startswith(f"{_SPARSE}http"):
        logger.warning("Rooms cannot use a cargo registry with a git index, which needs POST.")
        return None
    url = index.removeprefix(_SPARSE)
    for cached in home.glob(f"registry/index/{urlsplit(url).hostname}-*/config.json"):
        with suppress(ValueError, KeyError, TypeError):
            rules = public_sources(str(json.loads(read_config(cached))["dl"]))
            found.allow_public(rules, found.client.proxies if found.client else None)
    return _SPARSE + found.allow_url(url)


def _add_sources(found: Registries, home: Path, sources: dict[str, _Source]) -> None:
    """Repeats the replacements that end at an open registry. No variable can state them."""
    indexes = {
        name: _allow_index(found, home, source.registry)
        for name, source in sources.items()
        if source.registry and not source.replace_with
    }
    text = ""
    for name, source in sources.items():
        end = name
        for _ in sources:  # a circle ends nowhere
            end = sources[end].replace_with or end if end in sources else end
        is_open = indexes.get(end) or f"{_prefix(end)}_INDEX" in found.env
        registry = indexes.get(name) or re.sub(r"//[^/]*@", "//", source.registry)  # less a login
        if is_open and (name == _DEFAULT or registry):
            fields = {"registry": registry, "replace-with": end if end != name else ""}
            text += f"[source.{json.dumps(name)}]\n"
            text += "".join(f"{k} = {json.dumps(v)}\n" for k, v in fields.items() if v)
    if text:
        found.config_files[f"{CONFIG_FOLDER}/cargo/config.toml"] = text
        found.links["/.cargo"] = f"{CONFIG_FOLDER}/cargo"  # cargo looks in every folder above


def add_cargo(found: Registries) -> None:
    home = Path(os.environ.get("CARGO_HOME") or Path.home() / ".cargo")
    config = _read(home, "config")
    found.client = _client(home, config.http)
    variables = _registry_variables(config, _read(home, "credentials"))
    for variable, stated in variables.items():
        named = re.fullmatch(r"(CARGO_REGISTRIES_\w+)_INDEX", variable)
        if named and (index := _allow_index(found, home, stated)):
            found.env[variable] = index
            if token := variables.get(f"{named[1]}_TOKEN"):
                url = stated.removeprefix(_SPARSE)
                found.env[f"{named[1]}_TOKEN"] = found.add_login(token, url)
                found.env[f"{named[1]}_CREDENTIAL_PROVIDER"] = "cargo:token"
    if default := os.environ.get("CARGO_REGISTRY_DEFAULT") or config.registry.default:
        found.env["CARGO_REGISTRY_DEFAULT"] = default
    _add_sources(found, home, config.source)
    is_replaced = config.source.get(_DEFAULT, _Source()).replace_with
    if not is_replaced and (index := _default_index()):
        for url in (index, index.replace("//index.", "//static.")):  # which serves its crates
            found.allow_url(url, is_default=True)

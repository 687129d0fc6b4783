"""Opens the channels that the host's conda, mamba or micromamba is set up for."""

import functools
import json
import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec

from sandroom.api.diagnostics import logger
from sandroom.network.certificate_files import read_certificates
from sandroom.network.client_settings import ANY_HOST, ClientSettings
from sandroom.network.proxy_settings import Proxies
from sandroom.network.registries import CONFIG_FOLDER, URL, Registries, output_of, read_config
from sandroom.network.trust import host_trust

_CONDARC = f"{CONFIG_FOLDER}/conda/condarc"
_PROGRAMS = ("conda", "mamba", "micromamba")


class _Settings(msgspec.Struct, omit_defaults=True):
    channels: list[str] = []
    default_channels: list[str] = []
    channel_alias: str = ""
    custom_channels: dict[str, str] = {}
    custom_multichannels: dict[str, list[str]] = {}
    mirrored_channels: dict[str, list[str]] = {}


class _Connection(msgspec.Struct):
    proxy_servers: dict[str, str | None] = {}
    ssl_verify: bool | str = True  # or the path of a bundle
    client_ssl_cert: str = ""
    client_ssl_cert_key: str | None = None


@functools.cache
def conda_forge_url() -> str:
    """Asks rattler, in a child process so that its threads and memory do not stay in this one."""
    code = "from rattler import Channel; print(Channel('conda-forge').base_url)"
    return output_of(sys.executable, "-P", "-c", code).strip()


def _installation() -> Path | None:
    conda = os.environ.get("CONDA_EXE") or shutil.which("conda")
    return Path(conda).resolve().parent.parent if conda else None


def _config_files() -> Iterator[Path]:
    """Yields conda's and mamba's files, from the lowest precedence to the highest."""
    home, env = Path.home(), os.environ
    config = Path(env.get("XDG_CONFIG_HOME") or home / ".config")
    roots = ("/etc/conda", "/var/lib/conda", _installation(), env.get("MAMBA_ROOT_PREFIX"))
    personal = (config / "conda", home / ".conda", home, env.get("CONDA_PREFIX"))
    for folder in (Path(folder) for folder in (*roots, *personal) if folder):
        yield folder / ".condarc"
        if folder != home:
            yield folder / "condarc"
            yield from sorted(folder.glob("condarc.d/*.y*ml"))
        yield folder / ".mambarc"
    yield from (Path(env[name]) for name in ("CONDARC", "MAMBARC") if env.get(name))


def _sources() -> Iterator[dict[str, object]]:
    for text in filter(None, map(read_config, _config_files())):
        yield msgspec.yaml.decode(text, type=dict[str, object] | None) or {}
    for name in ("channels", "default_channels"):
        yield {name: re.findall(r"[^,\s]+", os.environ.get(f"CONDA_{name.upper()}", ""))}
    for tool in ("CONDA", "MAMBA"):
        yield {"channel_alias": os.environ.get(f"{tool}_CHANNEL_ALIAS")}


def _settings() -> _Settings:
    """Merges the sources as conda does: lists and maps add up, with the later one first."""
    merged = _Settings()
    for source in _sources():
        new = msgspec.convert({key: value for key, value in source.items() if value}, _Settings)
        merged = _Settings(
            list(dict.fromkeys(new.channels + merged.channels)),
            list(dict.fromkeys(new.default_channels + merged.default_channels)),
            new.channel_alias or merged.channel_alias,
            merged.custom_channels | new.custom_channels,
            merged.custom_multichannels | new.custom_multichannels,
            merged.mirrored_channels | new.mirrored_channels,
        )
    return merged


def conda_client() -> ClientSettings:
    stated = {key: value for each in _sources() for key, value in each.items() if value is not None}
    host, usual = msgspec.convert(stated, _Connection), Proxies.from_environment()
    verify = os.environ.get("CONDA_SSL_VERIFY") or str(host.ssl_verify)
    http, https = host.proxy_servers.get("http"), host.proxy_servers.get("https")
    proxies = Proxies(http or usual.http, https or usual.https, usual.no_proxy)
    return ClientSettings(
        proxies if http or https else None,
        host_trust().unknown_among(read_certificates(verify if "/" in verify else "")),
        (host.client_ssl_cert, host.client_ssl_cert_key) if host.client_ssl_cert else None,
        frozenset([ANY_HOST] if verify.lower() in ("false", "no", "off", "0") else []),
    )


def _built_in_defaults() -> list[str]:
    """Reads what `defaults` stands for from conda's source, since conda takes a second to start."""
    installation = _installation()
    pattern = "lib/python3*/site-packages/conda/base/constants.py"
    for path in installation.glob(pattern) if installation else ():
        if listed := re.search(r"DEFAULT_CHANNELS_UNIX\b.*?\((.*?)\)", read_config(path), re.S):
            return re.findall(r"https://[^\"']+", listed[1])
    return []


def _allow(found: Registries, channel: str, below: str = "") -> str:
    """Opens a channel that is a URL, and returns the room's name for it, or "" if it has none.

    A host can serve anybody's channels, so only the channel's own path is opened.
    """
    channel = os.path.expandvars(channel).rstrip("/")
    if "/t/" in channel:
        logger.warning("Rooms get no conda channel with a token in its path, which they would see.")
        return ""
    if not URL.match(channel):
        return "" if channel.startswith(("/", ".", "~")) or "://" in channel else channel
    rest = f"/{below}/" if below else "/"
    return found.allow_url(channel + rest, only_below=True).removesuffix(rest)


def add_conda(found: Registries) -> None:
    host = _settings()
    if host == _Settings() and not _installation() and not any(map(shutil.which, _PROGRAMS)):
        return
    found.client = conda_client()

    def allow_all(channels: list[str]) -> list[str]:
        return [name for channel in channels if (name := _allow(found, channel))]

    custom = {name: _allow(found, url, name) for name, url in host.custom_channels.items()}
    room = _Settings(
        allow_all(host.channels),
        allow_all(host.default_channels),
        _allow(found, host.channel_alias),
        {name: url for name, url in custom.items() if url},
        {name: allow_all(each) for name, each in host.custom_multichannels.items()},
        {name: allow_all(each) for name, each in host.mirrored_channels.items()},
    )
    if not host.default_channels and (not host.channels or "defaults" in host.channels):
        allow_all(_built_in_defaults())
    if not host.channel_alias:  # so a channel with a plain name is beside conda-forge
        groups = (room.channels, room.default_channels, *room.custom_multichannels.values())
        names = {name for group in groups for name in group if not URL.match(name)}
        placed = {*custom, *host.custom_multichannels, *host.mirrored_channels}
        for name in sorted({"conda-forge", *names} - placed - {"defaults", "nodefaults"}):
            _allow(found, conda_forge_url().removesuffix("conda-forge/"), name)
    if room != _Settings():
        found.config_files[_CONDARC] = json.dumps(msgspec.to_builtins(room))  # JSON is YAML
        found.env["CONDARC"] = _CONDARC

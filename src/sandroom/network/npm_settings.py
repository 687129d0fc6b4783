"""Opens the registries that the host's npm is set up for, with its logins and proxies."""

import base64
import functools
import json
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec

from sandroom.network import npmrc
from sandroom.network.client_settings import ANY_HOST, ClientSettings
from sandroom.network.proxy_settings import Proxies
from sandroom.network.registries import CONFIG_FOLDER, URL, Registries, output_of
from sandroom.network.trust import host_trust

_NPMRC = f"{CONFIG_FOLDER}/npm/npmrc"
_REGISTRY_KEY = re.compile(r"(?:@[\w.~-]+:)?registry")
_LOGIN_KEYS = ("_authToken", "_auth", "_password", "certfile")


def _settings(npm: str) -> tuple[dict[str, Any], set[str]]:
    """Gives all settings, and the keys of those that the user has stated.

    npm leaves out or masks each value with a login, so those come from the files that it names.
    """
    listed = output_of(npm, "config", "list", "--json")
    shown = msgspec.json.decode(listed, type=dict[str, Any])
    stated: npmrc.Values = {}
    for key in ("globalconfig", "userconfig"):
        stated |= npmrc.read(Path(str(shown.get(key, ""))))
    stated |= npmrc.from_environment()
    whole = {key: value for key, value in shown.items() if "***" not in str(value)}
    return stated | whole, set(stated)


def _default_host(npm: str) -> str:
    """Asks for the registry that npm has with no settings. The two files must differ in name."""
    unset = {name: "" for name in os.environ if name.lower().startswith("npm_config_")}
    no_files = (f"--userconfig={os.devnull}/user", f"--globalconfig={os.devnull}/global")
    return urlsplit(output_of(npm, "config", "get", "registry", *no_files, **unset).strip()).netloc


def _proxies(settings: dict[str, Any]) -> Proxies | None:
    urls = (settings.get(key) for key in ("https-proxy", "proxy"))
    url = next((url for url in urls if isinstance(url, str) and "://" in url), "")
    excluded = settings.get("noproxy") or ""
    excluded = ",".join(excluded) if isinstance(excluded, list) else str(excluded)
    if not (url or excluded):
        return None
    usual = Proxies.from_environment()
    return Proxies(url or usual.https or usual.http, url or usual.https, excluded or usual.no_proxy)


def _login(settings: dict[str, Any], address: str) -> dict[str, str]:
    """Gives the settings under the longest //HOST/PATH: that the URL has a login for."""
    url = urlsplit(address)
    authority = url.netloc.rpartition("@")[2].removesuffix(":443")
    prefix = f"//{authority}{url.path.rstrip('/')}/"
    while len(prefix) > len("//"):
        if any(settings.get(f"{prefix}:{key}") for key in _LOGIN_KEYS):
            keys = (*_LOGIN_KEYS, "username", "keyfile")
            return {key: str(value) for key in keys if (value := settings.get(f"{prefix}:{key}"))}
        prefix = re.sub(r"([^/]+|/)$", "", prefix)
    return {}


def _token(login: dict[str, str]) -> tuple[str, str] | None:
    """Gives the key and value that the room's npm needs, of a kind that it sends unchanged."""
    for key in ("_authToken", "_auth"):
        if key in login:
            return key, login[key]
    if "username" in login and "_password" in login:
        pair = f"{login['username']}:".encode() + base64.b64decode(login["_password"] + "==")
        return "_auth", base64.b64encode(pair).decode()
    return None


def add_npm(found: Registries) -> None:
    if not (npm := shutil.which("npm")):
        return
    settings, stated = _settings(npm)
    is_strict = settings.get("strict-ssl") not in (False, "false")
    client = ClientSettings(
        _proxies(settings),
        host_trust().unknown_among(npmrc.authorities(settings)),
        unverified=frozenset() if is_strict else frozenset([ANY_HOST]),
    )
    for_room: dict[str, str] = {}
    default_host = functools.cache(lambda: _default_host(npm))  # only a login is worth the wait
    for key, url in settings.items():
        if not (_REGISTRY_KEY.fullmatch(key) and URL.match(str(url))):
            continue
        is_default = key not in stated
        login = _login(settings, url) if found.lends_logins and not is_default else {}
        # The default registry's token is the one that publishes, also where settings name it.
        if login and urlsplit(url).netloc.removesuffix(":443") == default_host():
            login, is_default = {}, True
        own = (login["certfile"], login.get("keyfile")) if "certfile" in login else None
        found.client = replace(client, certificate=own)
        for_room[key] = found.allow_url(url, is_default=is_default)
        if token := _token(login):
            inside = urlsplit(for_room[key])
            authority = inside.netloc.rpartition("@")[2].removesuffix(":443")
            name = f"//{authority}{inside.path.rstrip('/')}/:{token[0]}"
            for_room[name] = found.add_login(token[1], url)
    if "registry" in for_room:
        found.env["npm_config_registry"] = for_room.pop("registry")
    if for_room:  # these cannot be variables, since sh drops those with such names
        lines = (f"{key}={json.dumps(value)}\n" for key, value in for_room.items())
        found.config_files[_NPMRC] = "".join(lines)
        found.env["npm_config_globalconfig"] = _NPMRC
    found.env |= {"npm_config_audit": "false", "npm_config_update_notifier": "false"}

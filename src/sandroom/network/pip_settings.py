"""Finds where the host's pip would look for packages, by asking `pip config`."""

import ast
import itertools
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from urllib.parse import urlsplit

# `pip config` obeys these settings itself: they change what it prints, or log an index's login.
_LIST_EVERYTHING = {
    "PIP_QUIET": "0",
    "PIP_VERBOSE": "0",
    "PIP_USER": "0",
    "PIP_GLOBAL": "0",
    "PIP_SITE": "0",
    "PIP_LOG": os.devnull,
}
# No command of pip prints the host that serves the default index's files, so this reads two of its
# constants. It runs in its own process, since importing pip changes the logging module.
_PRINT_DEFAULTS = (
    "from pip._internal.models.index import PyPI; print(PyPI.simple_url, PyPI.file_storage_domain)"
)
_SECTIONS = ("global", "install", ":env:")  # a later one overrides an earlier one
_OPTIONS: tuple[str, ...] = ("pypi-url", "index-url", "extra-index-url", "find-links", "no-index")
_OPTIONS += ("proxy", "cert", "client-cert", "trusted-host")
_TRUE = ("y", "yes", "t", "true", "on", "1")


class PipSettings(NamedTuple):
    indexes: list[str]  # the main one first
    links: list[str]
    file_hosts: list[str]  # where the default index keeps its files, if that index is used
    is_default: bool  # whether the main index is pip's default
    default_hosts: tuple[str, ...]  # of that default and its files
    proxy: str
    cert: str
    client_cert: str
    trusted_hosts: list[str]


def _install_options(pip_config: Callable[..., str]) -> dict[str, str]:
    """Returns the options that decide where `pip install` looks, and how it connects."""
    listed: dict[str, list[str]] = {}
    for line in pip_config("list").splitlines():  # SECTION.NAME='VALUE'
        key, _, literal = line.partition("=")
        listed.setdefault(key, []).append(literal)
    options = {}
    for section, name in itertools.product(_SECTIONS, _OPTIONS):
        key = f"{section}.{name}"
        if key not in listed:
            continue
        if len(listed[key]) == 1:
            value = ast.literal_eval(listed[key][0])
        else:  # a recent pip lists each file's value, and not in their order of precedence
            value = pip_config("get", key).strip()
        if value:
            options["index-url" if name == "pypi-url" else name] = value
    return options


def host_pip_settings(output_of: Callable[..., str]) -> PipSettings:
    """`output_of(*command, **env)` runs a command and returns what it printed."""
    python = [sys.executable, "-P"]
    options = _install_options(
        partial(output_of, *python, "-m", "pip", "config", **_LIST_EVERYTHING)
    )
    default_index, file_host = output_of(*python, "-c", _PRINT_DEFAULTS).split()
    main_index = options.get("index-url", default_index)
    indexes = [main_index, *options.get("extra-index-url", "").split()]
    if options.get("no-index", "").lower() in _TRUE:
        indexes = []
    uses_default = any(f"//{urlsplit(default_index).netloc}/" in index for index in indexes)
    return PipSettings(
        indexes=indexes,
        links=options.get("find-links", "").split(),
        file_hosts=[f"https://{file_host}"] if uses_default else [],
        is_default=main_index.rstrip("/") == default_index,
        default_hosts=(urlsplit(default_index).netloc, file_host),
        proxy=options.get("proxy", ""),
        cert=options.get("cert", ""),
        client_cert=options.get("client-cert", ""),
        trusted_hosts=options.get("trusted-host", "").lower().split(),
    )

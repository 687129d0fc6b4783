"""Finds the certificate authorities that the user has given to pip and npm.

Behind a proxy that inspects TLS, they may be the only place where the company's is named. Every
room with a network needs them, so this reads the tools' files, and does not run the tools.
"""

import configparser
import os
import sys
from contextlib import suppress
from pathlib import Path

from sandroom.network import npmrc
from sandroom.network.certificate_files import read_certificates


def _pip_files() -> list[str]:
    """Lists pip's files, from the lowest precedence to the highest."""
    named = os.environ.get("PIP_CONFIG_FILE", "")
    if named == os.devnull:
        return []
    system = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    personal = [] if os.path.exists(named) else [os.path.expanduser("~/.pip"), f"{config}/pip"]
    folders = [*(f"{folder}/pip" for folder in system), "/etc", *personal, sys.prefix]
    return [*(f"{folder}/pip.conf" for folder in folders), named]


def _of_pip() -> bytes:
    if stated := os.environ.get("PIP_CERT"):
        return read_certificates(stated) if not os.path.isfile(stated) else b""  # see host_trust
    if not (files := [path for path in _pip_files() if os.path.isfile(path)]):
        return b""
    config = configparser.RawConfigParser()
    config.read(files)
    stated = config.get("install", "cert", fallback="") or config.get("global", "cert", fallback="")
    return read_certificates(stated)


def _of_npm() -> bytes:
    variables = npmrc.from_environment()
    path = Path(os.path.expanduser(str(variables.get("userconfig", "~/.npmrc"))))
    return npmrc.authorities(npmrc.read(path) | variables)


def tool_authorities() -> bytes:
    """Gives text that has their PEM certificates. A tool with a broken file adds nothing."""
    found = b""
    for read in (_of_pip, _of_npm):
        with suppress(OSError, ValueError, configparser.Error):
            found += read()
    return found

"""Points a room's Go at the module proxies and the checksum database of the host's.

It opens none of them. Each fetches from whatever server a module's path names, so through one a
room could send data anywhere. The caller has to allow them by name.
"""

import json
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from sandroom.api.errors import PackageError
from sandroom.network.registries import URL, Registries, output_of, read_config, with_netrc_login

# Without the last three, a room would ask public servers about the host's private modules.
_NAMES = ("GOPROXY", "GOSUMDB", "GOPRIVATE", "GONOPROXY", "GONOSUMDB")


def _settings() -> dict[str, str]:
    """Reads the variables and the file of `go env -w`. Only a Go that works knows its defaults."""
    defaults = {}
    if go := shutil.which("go"):
        with suppress(PackageError, OSError, ValueError):  # such as a shim with no version
            defaults = json.loads(output_of(go, "env", "-json", *_NAMES, GOTOOLCHAIN="local"))
    config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    path = os.environ.get("GOENV") or str(config / "go/env")
    lines = read_config(Path(path)).splitlines() if path != "off" else []
    written = {name: text for name, _, text in (line.partition("=") for line in lines)}
    stated = {name: os.environ.get(name) or written.get(name) for name in _NAMES}
    return {name: text for name in _NAMES if (text := stated[name] or defaults.get(name))}


def _allow(found: Registries, address: str) -> str:
    if address in ("direct", "off") or address.startswith(("file:", "/")):
        return address
    url = address if URL.match(address) else f"https://{address}"
    is_secure = url.startswith("https:")  # Go sends no login otherwise
    return found.allow_url(with_netrc_login(url, by_port=True) if is_secure else url)


def add_go(found: Registries) -> None:
    settings = _settings()
    if "GOPROXY" in settings:
        proxies = settings["GOPROXY"]
        settings["GOPROXY"] = re.sub(r"[^,|\s]+", lambda each: _allow(found, each[0]), proxies)
    key, _, url = settings.get("GOSUMDB", "off").partition(" ")  # NAME[+KEY] [URL]
    if url:
        settings["GOSUMDB"] = f"{key} {_allow(found, url.strip())}"
    elif key != "off":
        found.allow_url(f"https://{key.partition('+')[0]}")
    found.env |= settings
    found.rules, found.unopened = [], found.rules

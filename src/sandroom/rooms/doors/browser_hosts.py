"""Gives each room a host name of its own in a browser, because cookies ignore the port.

Browsers resolve every name under `localhost` themselves. Other programs may not, so an exposed
port's URL keeps the loopback address, and only a browser is redirected to the name.
"""

import re
from collections.abc import Mapping

# The loopback's usual names, and those of rooms.
_LOOPBACK = re.compile(r"(?:127\.0\.0\.1|\[::1\]|(?:rm-[\w-]+\.)?localhost)(:\d+)?", re.ASCII)
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "via")


def is_loopback(headers: Mapping[str, str]) -> bool:
    return bool(_LOOPBACK.fullmatch(headers.get("host", "").lower()))


def is_own_host(headers: Mapping[str, str], room: str) -> bool:
    return headers.get("host", "").lower().partition(":")[0] == f"{room}.localhost"


def redirect_origin(headers: Mapping[str, str], room: str) -> str | None:
    """Gives the room's own origin, if a browser on this machine is opening a page under another."""
    host = _LOOPBACK.fullmatch(headers.get("host", "").lower())
    if not host or is_own_host(headers, room) or headers.get("sec-fetch-mode") != "navigate":
        return None
    # A browser behind a reverse proxy is on another machine, where the name leads nowhere.
    is_direct = headers.get("connection", "").lower() == "keep-alive"
    if not is_direct or any(name in headers for name in _PROXY_HEADERS):
        return None
    return f"http://{room}.localhost{host[1] or ''}"

"""Which of the host's proxies, if any, a connection goes through. No I/O."""

import base64
import ipaddress
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import quote, unquote, urlsplit

_DEFAULT_PORTS = {"http": 80, "https": 443}
_DEFAULT_PORTS |= dict.fromkeys(("socks4", "socks4a", "socks5", "socks5h"), 1080)
# The login ends at the last @, so that a password with a bare / or # is never taken for the host.
_URL = re.compile(r"(?:([a-z0-9]+)://)?(?:([^:]*)(?::(.*))?@)?([^@]*)", re.IGNORECASE | re.DOTALL)


class ProxyError(OSError):
    """The host's proxy gave no connection. Rooms see the message, so it never has its URL."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"the host's proxy {cause}")
        self.strerror = self.args[0]


@dataclass(frozen=True)
class Proxy:
    scheme: str
    host: str
    port: int
    username: str = field(default="", repr=False)
    password: str = field(default="", repr=False)

    @classmethod
    def parse(cls, url: str) -> "Proxy":
        with suppress(ValueError):
            if parts := _URL.fullmatch(url.strip()):
                scheme, address = (parts[1] or "http").lower(), urlsplit(f"//{parts[4]}")
                scheme = "socks5h" if scheme == "socks" else scheme  # as GNOME and npm write it
                if scheme in _DEFAULT_PORTS and address.hostname:
                    login = unquote(parts[2] or ""), unquote(parts[3] or "")
                    port = address.port or _DEFAULT_PORTS[scheme]
                    return cls(scheme, address.hostname, port, *login)
        raise ProxyError(f"is not set as a URL with one of the schemes {', '.join(_DEFAULT_PORTS)}")

    @property
    def is_socks(self) -> bool:
        return self.scheme.startswith("socks")

    @property
    def resolves_names(self) -> bool:
        return self.scheme not in ("socks4", "socks5")

    @property
    def basic_login(self) -> bytes:
        pair = f"{self.username}:{self.password}"
        return base64.b64encode(pair.encode()) if self.username else b""

    @property
    def headers(self) -> list[tuple[bytes, bytes]]:
        return [(b"Proxy-Authorization", b"Basic " + self.basic_login)] if self.username else []

    @property
    def url(self) -> str:
        login = f"{quote(self.username, safe='')}:{quote(self.password, safe='')}@"
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{login if self.username else ''}{host}:{self.port}"


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.rstrip(".") == "localhost"


def _matches(entry: str, host: str, port: int) -> bool:
    name = entry.removesuffix(f":{port}") if re.fullmatch(r"(\[.*\]|[^:]*):\d+", entry) else entry
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return f".{host}".endswith(f".{name.removeprefix('.').removesuffix('.')}")
    try:
        return address in ipaddress.ip_network(name.strip("[]"), strict=False)
    except ValueError:
        return False


def is_excluded(no_proxy: str, host: str, port: int) -> bool:
    """Reads NO_PROXY as curl does. An entry may also have a port, as in Python and Go."""
    entries = re.findall(r"[^,\s]+", no_proxy.lower())
    host = host.lower().removesuffix(".")
    return entries == ["*"] or any(_matches(entry, host, port) for entry in entries)


def _variable(name: str) -> str:
    return os.environ.get(name, os.environ.get(name.upper(), ""))


@dataclass(frozen=True, repr=False)
class Proxies:
    """The URLs of the proxies for plain and for encrypted connections. An empty one is none."""

    http: str = ""
    https: str = ""
    no_proxy: str = ""

    @classmethod
    def from_environment(cls) -> "Proxies":
        # Under CGI, a request's `Proxy` header sets HTTP_PROXY.
        is_cgi = "REQUEST_METHOD" in os.environ
        http = os.environ.get("http_proxy") if is_cgi else _variable("http_proxy")
        for_all = _variable("all_proxy")
        return cls(http or for_all, _variable("https_proxy") or for_all, _variable("no_proxy"))

    def proxy_for(self, host: str, port: int, *, tls: bool) -> Proxy | None:
        """Raises ProxyError if the URL that applies is malformed."""
        url = self.https if tls else self.http
        return Proxy.parse(url) if url and not is_excluded(self.no_proxy, host, port) else None


def borrowed(proxies: Proxies | None) -> Proxies | None:
    """Gives another program's proxies for Sandroom's use, unless the environment names some."""
    usual = Proxies.from_environment()
    if not proxies or usual.http or usual.https or "*" in (usual.no_proxy, proxies.no_proxy):
        return None
    excluded = f"{usual.no_proxy},{proxies.no_proxy},localhost,127.0.0.0/8,::1"
    return Proxies(proxies.http, proxies.https, excluded)


def proxy_for_url(url: str, proxies: Proxies | None = None) -> Proxy | None:
    """Gives the proxy for a server, by default the environment's. Loopback never has one."""
    parts = urlsplit(url)
    host, tls = parts.hostname or "", parts.scheme in ("https", "wss")
    if is_loopback(host):
        return None
    proxies = proxies or Proxies.from_environment()
    return proxies.proxy_for(host, parts.port or (443 if tls else 80), tls=tls)

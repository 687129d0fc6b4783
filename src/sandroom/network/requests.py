"""Works out where a room's request is going, and what of it is passed on. No I/O."""

import functools
import re
from typing import NamedTuple

from sandroom.api.rules import WEB_PORTS, normalise_host, split_authority
from sandroom.network.http1 import Headers, Request
from sandroom.network.policy import Destination, Refusal

_ABSOLUTE = re.compile(r"(https?|wss?)://([^/?#]*+)([^#]*+)", re.IGNORECASE)
_HOP_BY_HOP = {b"connection", b"keep-alive", b"te", b"trailer", b"upgrade", b"http2-settings"}
_HOP_BY_HOP |= {b"proxy-authenticate", b"proxy-authorization", b"proxy-connection", b"host"}
LOOPBACK_NAMES = ("127.0.0.1", "localhost")
UPGRADE: Headers = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]


class Origin(NamedTuple):
    to: Destination
    tls: bool

    @property
    def authority(self) -> str:
        return str(self.to).removesuffix(":443" if self.tls else ":80")

    def __str__(self) -> str:
        return f"{'https' if self.tls else 'http'}://{self.authority}"


class Outbound(NamedTuple):
    """A request as the proxy will send it."""

    origin: Origin
    target: str  # path and query
    headers: Headers  # without Host

    @property
    def path(self) -> str:
        return self.target.partition("?")[0]


@functools.lru_cache(maxsize=256)
def parse_destination(authority: str, default_port: int | None = None) -> Destination:
    try:
        host, port = split_authority(authority)
        return Destination(normalise_host(host), int(port or default_port or ""))
    except ValueError:
        shown = authority.rpartition("@")[2][:200]
        raise Refusal(f"{shown!r} is not just a host and port.", status=400) from None


def end_to_end(headers: Headers) -> Headers:
    """Drops the hop-by-hop headers, which a proxy does not pass on."""
    return [header for header in headers if header[0].lower() not in _HOP_BY_HOP]


def wants_websocket(request: Request) -> bool:
    """Only this upgrade is passed on. Another, such as h2c, would carry unchecked requests."""
    return request.fields.get(b"upgrade", b"").lower() == b"websocket"


def forwarded_origin(request: Request, port: int) -> Origin:
    """Checks the Host header of a request to a port that is forwarded from room to host."""
    named = parse_destination(request.fields.get(b"host", b"").decode("latin-1"), 80)
    if named.host not in LOOPBACK_NAMES or named.port != port:
        raise Refusal(f"The Host header names {named}, not the loopback's port {port}.", status=421)
    return Origin(named, tls=False)


def target_of(request: Request) -> Destination | None:
    """Gives where a CONNECT or a request with an http:// URL is going, and None for any other."""
    if request.method == "CONNECT":
        return parse_destination(request.target)
    match = _ABSOLUTE.fullmatch(request.target)
    is_plain = match and WEB_PORTS[match[1].lower()] == 80
    return parse_destination(match[2], 80) if match and is_plain else None


def parse_request(request: Request, tunnel: Origin | None) -> Outbound:
    """Validates a request. `tunnel` is the inspected tunnel that it came through, if any."""
    target = request.target
    if tunnel:
        origin = tunnel
    elif match := _ABSOLUTE.fullmatch(target):
        port = WEB_PORTS[match[1].lower()]
        origin = Origin(parse_destination(match[2], port), port == 443)
        target = match[3] if match[3].startswith("/") else "/" + match[3]
    else:
        raise Refusal("A proxy needs a whole URL, such as http://example.com/.", status=400)
    if not target.startswith("/") or "#" in target:
        raise Refusal("The request's target is not a path.", status=400)
    if request.method == "CONNECT" or not request.method.isupper():
        raise Refusal("The request's method cannot be passed on.", status=400)
    # Host must match, or an allowed address could be asked to serve a name that no rule allows.
    if (host := request.fields.get(b"host")) is not None:
        named = parse_destination(host.decode("latin-1"), origin.to.port)
        if named != origin.to:
            raise Refusal(f"The Host header names {named}, not {origin.to}.", status=421)
    headers = end_to_end(request.headers)
    if wants_websocket(request):
        headers += UPGRADE
    return Outbound(origin, target, headers)

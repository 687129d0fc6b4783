"""Reads a room's request into one unambiguous form. No I/O."""

import re
from typing import NamedTuple

import h11

from sandroom.egress.policy import Destination, Refusal
from sandroom.egress.secrets import Headers
from sandroom.model.rules import WEB_PORTS, normalise_host, split_authority

_ABSOLUTE = re.compile(r"(https?|wss?)://([^/?#]*)([^#]*)", re.IGNORECASE)
_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer "
    b"upgrade http2-settings".split()
)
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
    origin: Origin
    method: str
    target: str  # path and query
    headers: Headers  # without Host
    has_body: bool

    @property
    def path(self) -> str:
        return self.target.partition("?")[0]


def parse_destination(authority: str, default_port: int | None = None) -> Destination:
    try:
        host, port = split_authority(authority)
        return Destination(normalise_host(host), int(port or default_port or ""))
    except ValueError:
        raise Refusal(f"{authority[:200]!r} is not a host and port.", status=400) from None


def end_to_end(headers: Headers) -> Headers:
    return [header for header in headers if header[0].lower() not in _HOP_BY_HOP]


def parse_request(request: h11.Request, tunnel: Origin | None) -> Outbound:
    target, fields = request.target.decode(), dict(request.headers)
    if tunnel:
        origin = tunnel
    elif match := _ABSOLUTE.fullmatch(target):
        port = WEB_PORTS[match[1].lower()]
        origin = Origin(parse_destination(match[2], port), port == 443)
        target = match[3] if match[3].startswith("/") else "/" + match[3]
    else:
        raise Refusal("A proxy needs a whole URL, such as http://example.com/.", status=400)
    if not target.startswith("/") or "#" in target or request.method.upper() == b"CONNECT":
        raise Refusal("The request's target is not a path.", status=400)
    # Or one address could be made to serve a name that no rule allows.
    if b"host" in fields:
        named = parse_destination(fields[b"host"].decode("latin-1"), origin.to.port)
        if named != origin.to:
            raise Refusal(f"The Host header names {named}, not {origin.to}.", status=421)
    if b"content-length" in fields and b"transfer-encoding" in fields:
        raise Refusal("The request gives its length in two ways.", status=400)
    headers = [h for h in end_to_end(request.headers.raw_items()) if h[0].lower() != b"host"]
    # Any other upgrade, such as h2c, would carry requests that no rule has seen.
    if fields.get(b"upgrade", b"").lower() == b"websocket":
        headers += UPGRADE
    has_body = b"transfer-encoding" in fields or fields.get(b"content-length", b"0") != b"0"
    return Outbound(origin, request.method.decode(), target, headers, has_body)

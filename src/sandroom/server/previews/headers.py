"""Rewrites the headers that pass between a visitor and a room, to keep previews apart."""

import re
from collections.abc import Callable

from starlette.types import Message, Scope, Send

from sandroom.server.http.forward import Header

_DOMAIN = re.compile(rb";\s*domain\s*=[^;]*", re.IGNORECASE)
_NO_REFERRER = re.compile(rb"no-referrer(?!-)", re.IGNORECASE)
# Without allow-same-origin, a page has an opaque origin, which has no cookies and no storage.
_SANDBOX = b"sandbox allow-scripts allow-forms allow-modals allow-popups allow-downloads"


def with_cookies(scope: Scope, cookies: str) -> Scope:
    headers = [header for header in scope["headers"] if header[0] != b"cookie"]
    if cookies:
        headers.append((b"cookie", cookies.encode("latin-1")))
    return {**scope, "headers": headers}


def rewriting_headers(send: Send, change: Callable[[list[Header]], list[Header]]) -> Send:
    """Wraps an ASGI `send` so that the response's headers pass through `change`."""

    async def sending(message: Message) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = change(list(message["headers"]))
        await send(message)

    return sending


def sandboxed(headers: list[Header]) -> list[Header]:
    """Gives a page an opaque origin. Its own requests then prove themselves by the key alone."""
    removed = (b"set-cookie", b"clear-site-data", b"access-control-allow-origin")
    added = [(b"content-security-policy", _SANDBOX), (b"access-control-allow-origin", b"*")]
    return [header for header in headers if header[0] not in removed] + added


def naming_own_origin(headers: list[Header]) -> list[Header]:
    """Has a page's forms send their Origin to its own server. Others still get no referrer."""
    return [
        (name, _NO_REFERRER.sub(b"same-origin", value) if name == b"referrer-policy" else value)
        for name, value in headers
    ]


def host_only(headers: list[Header]) -> list[Header]:
    """Drops each cookie's Domain, which would send it to the other previews under that domain."""
    return [
        (name, _DOMAIN.sub(b"", value) if name == b"set-cookie" else value)
        for name, value in headers
    ]

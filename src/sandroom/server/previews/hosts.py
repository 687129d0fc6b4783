"""The host names that --preview-url gives to previews. Servers and gateways both read them."""

import re

from starlette.requests import HTTPConnection
from starlette.types import Receive, Scope, Send

from sandroom.api.errors import (
    InvalidRequestError,
    NotFoundError,
)
from sandroom.server.http.replies import error_reply
from sandroom.server.options import Options


async def no_such_preview(scope: Scope, receive: Receive, send: Send) -> None:
    hint = "Its room may have closed, or its port may no longer be exposed."
    await error_reply(NotFoundError("There is no such preview.", hint), scope)(scope, receive, send)


def preview_suffix(options: Options) -> str:
    """Gives what follows the * in --preview-url, such as .preview.example.com, or else nothing."""
    if not (pattern := options.preview_url):
        return ""
    if not (match := re.fullmatch(r"https?://\*(\.[a-z0-9.-]+)(:\d+)?", pattern)):
        raise InvalidRequestError(
            f"--preview-url cannot be {pattern!r}.", "Use https://*.preview.example.com"
        )
    return match[1]


def preview_label(scope: Scope, suffix: str) -> str | None:
    """Gives PORT-ROOM, if the request's Host is the name of a preview."""
    if not suffix:
        return None
    name = HTTPConnection(scope).headers.get("host", "").lower().partition(":")[0]
    return name.removesuffix(suffix) if name.endswith(suffix) else None

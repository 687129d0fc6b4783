"""Exposed ports on a server. Each has an origin of its own, and a key in its URL.

A browser trades the key for a cookie, so that a page's own paths work.
"""

import asyncio
import hmac
import re
import secrets
import socket
import ssl
from collections.abc import Callable
from functools import partial

from starlette.requests import HTTPConnection
from starlette.responses import RedirectResponse
from starlette.types import Message, Receive, Scope, Send

from sandroom.engine.linux_room import LinuxRoom
from sandroom.engine.ports import Ports
from sandroom.model import operations as ops
from sandroom.model.errors import (
    ConflictError,
    InvalidRequestError,
    NotFoundError,
    SandroomError,
    UnauthorizedError,
)
from sandroom.model.rules import join_authority
from sandroom.server.forward import forward
from sandroom.server.listening import Listener, bind
from sandroom.server.options import Options
from sandroom.server.replies import error_reply

MAX_PORTS = 32  # for each room
_COOKIE = "sandroom-preview-"
_KEY = re.compile(rb"/~([0-9a-f]{32})(/.*)?", re.DOTALL)


class Preview:
    def __init__(self, label: str, connect: Callable[[], socket.socket]) -> None:
        self.key = secrets.token_hex(16)
        self.origin = ""
        self.listener: Listener | None = None
        self._cookie = _COOKIE + label
        self._connect = connect
        self._tasks: set[asyncio.Task[None]] = set()

    def _is_key(self, given: str) -> bool:
        is_same = hmac.compare_digest(given.encode(errors="replace"), self.key.encode())
        return is_same and bool(self.key)

    def _has_cookie(self, request: HTTPConnection) -> bool:
        """Previews on other ports or names are the same site, and their pages would send it too."""
        headers = request.headers
        is_own = headers.get("origin", "").partition("://")[2] in ("", headers.get("host")) and (
            headers.get("origin") != "null"
        )
        is_visit = headers.get("sec-fetch-dest") == "document" and request.get("method") == "GET"
        return (
            is_own
            and (is_visit or headers.get("sec-fetch-site") not in ("same-site", "cross-site"))
            and self._is_key(request.cookies.get(self._cookie, ""))
        )

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = HTTPConnection(scope)
        if (keyed := _KEY.fullmatch(scope["raw_path"])) and self._is_key(keyed[1].decode()):
            scope["raw_path"] = b"/" + (keyed[2] or b"").lstrip(b"/\\")
            if scope.get("method") == "GET" and "text/html" in request.headers.get("accept", ""):
                query = b"?" * bool(scope["query_string"]) + scope["query_string"]
                reply = RedirectResponse((scope["raw_path"] + query).decode("latin-1"))
                secure = self.origin.startswith("https")
                reply.set_cookie(self._cookie, self.key, httponly=True, secure=secure)
                return await reply(scope, receive, send)
        elif not self._has_cookie(request):
            raise UnauthorizedError("This preview is private.", "Use the URL that expose gave.")
        # A cookie goes to every port of a host, so none of ours may reach a room.
        cookies = "; ".join(request.headers.getlist("cookie")).split(";")
        others = "; ".join(c.strip() for c in cookies if c.strip() and _COOKIE not in c)
        scope["headers"] = [header for header in scope["headers"] if header[0] != b"cookie"]
        scope["headers"] += [(b"cookie", others.encode("latin-1"))] * bool(others)
        await forward(scope, receive, send, self._connect())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = False

        async def sending(message: Message) -> None:
            nonlocal started
            started = True
            await send(message)

        self._tasks.add(task := asyncio.create_task(self._serve(scope, receive, sending)))
        try:
            await task
        except SandroomError as error:
            if not started:
                await error_reply(error)(scope, receive, send)
        except asyncio.CancelledError:
            if self.key:
                raise
        finally:
            self._tasks.discard(task)

    async def close(self) -> None:
        self.key = ""
        for task in self._tasks:
            task.cancel()
        if self.listener:
            await self.listener.close()


class Previews:
    def __init__(self, options: Options, tls: ssl.SSLContext | None) -> None:
        self._options = options
        self._tls = tls
        self._open: dict[str, Preview] = {}
        self._suffix = preview_suffix(options)

    async def expose(self, room: LinuxRoom, op: ops.Expose) -> str:
        return await asyncio.shield(self._expose(room, op))  # half open, it could not be shut

    async def _expose(self, room: LinuxRoom, op: ops.Expose) -> str:
        if (label := f"{op.port}-{room.id}") not in self._open:
            if len(room.ports) >= MAX_PORTS:
                raise InvalidRequestError(f"A room can expose {MAX_PORTS} ports.", "Unexpose one.")
            bound = None if self._suffix else bind(self._options.host, 0)
            preview = self._open[label] = Preview(label, partial(room.part(Ports).connect, op.port))
            room.ports.add(op.port)
            if bound:
                preview.origin = origin_of(bound, self._options)
                await (listener := Listener()).start(preview, bound, self._tls)
                preview.listener = listener
            else:
                preview.origin = (self._options.preview_url or "").replace("*", label)
            if self._open.get(label) is not preview:
                await preview.close()
                raise ConflictError("The port was shut while it was being exposed.", "Try again.")
            await room.own(partial(self._shut, label))
        return f"{self._open[label].origin}/~{self._open[label].key}"

    async def unexpose(self, room: LinuxRoom, op: ops.Unexpose) -> None:
        room.ports.discard(op.port)
        await self._shut(f"{op.port}-{room.id}")

    async def _shut(self, label: str) -> None:
        if preview := self._open.pop(label, None):
            await preview.close()

    async def serve_if_named(self, scope: Scope, receive: Receive, send: Send) -> bool:
        """For a request to the server's own port."""
        if (label := preview_label(scope, self._suffix)) is None:
            return False
        await self._open.get(label, no_such_preview)(scope, receive, send)
        return True


async def no_such_preview(scope: Scope, receive: Receive, send: Send) -> None:
    await error_reply(NotFoundError("There is no such preview."))(scope, receive, send)


def preview_suffix(options: Options) -> str:
    if not (pattern := options.preview_url):
        return ""
    if not (match := re.fullmatch(r"https?://\*(\.[a-z0-9.-]+)(:\d+)?", pattern)):
        raise InvalidRequestError(
            f"--preview-url cannot be {pattern!r}.", "Use https://*.preview.example.com"
        )
    return match[1]


def preview_label(scope: Scope, suffix: str) -> str | None:
    """PORT-ROOM, if the request is for a preview's name."""
    if not suffix:
        return None
    name = HTTPConnection(scope).headers.get("host", "").lower().partition(":")[0]
    return name.removesuffix(suffix) if name.endswith(suffix) else None


def origin_of(bound: socket.socket, options: Options) -> str:
    host, port = bound.getsockname()[:2]
    if options.hostnames or host in ("0.0.0.0", "::"):
        host = options.hostnames[0] if options.hostnames else socket.gethostname()
    return f"http{'s' * bool(options.tls_cert)}://{join_authority(host, port)}"

"""Exposed ports on a server. Each has an origin of its own, and a key in its URL.

On a host name of its own, a browser trades the key for a cookie, so that a page's own paths work.
On a name that previews share, they would share cookies too, so there a page is sandboxed instead.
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

from sandroom.api.errors import (
    ConflictError,
    InvalidRequestError,
    NotFoundError,
    SandroomError,
    UnauthorizedError,
)
from sandroom.api.operations import rooms as ops
from sandroom.api.rules import join_authority
from sandroom.rooms.doors.browser_hosts import is_loopback, is_own_host, redirect_origin
from sandroom.rooms.open_room import OpenLinuxRoom
from sandroom.server.http.forward import Header, forward
from sandroom.server.http.listener import Listener, bind
from sandroom.server.http.replies import error_reply
from sandroom.server.options import Options
from sandroom.service.handler import handles

MAX_PORTS = 32  # for each room
_COOKIE = "sandroom-preview-"
_DOMAIN = re.compile(rb";\s*domain\s*=[^;]*", re.IGNORECASE)
# Without allow-same-origin, a page has an opaque origin, which has no cookies and no storage.
_SANDBOX = b"sandbox allow-scripts allow-forms allow-modals allow-popups allow-downloads"
_SHARED_HINT = (
    "Use the URL that expose gave. On this server, a page can use only relative paths: absolute "
    "ones need a host name for each preview, which the operator gives with --preview-url."
)
_KEY = re.compile(rb"/~([0-9a-f]{32})(/.*)?", re.DOTALL)


def _is_browser(request: HTTPConnection) -> bool:
    """Browsers mark their requests, but not WebSockets, and not plain HTTP to another machine."""
    headers = request.headers
    if is_loopback(headers) and request.scope["type"] == "http":
        return "sec-fetch-site" in headers
    return headers.get("user-agent", "").startswith("Mozilla/")


def _wants_page(request: HTTPConnection) -> bool:
    return request.scope.get("method") == "GET" and "text/html" in request.headers.get("accept", "")


def _with_query(path: bytes, scope: Scope) -> str:
    query: bytes = scope["query_string"]
    return (path + b"?" + query if query else path).decode("latin-1")


def _with_cookies(scope: Scope, cookies: str) -> Scope:
    headers = [header for header in scope["headers"] if header[0] != b"cookie"]
    if cookies:
        headers.append((b"cookie", cookies.encode("latin-1")))
    return {**scope, "headers": headers}


def _changing_headers(send: Send, change: Callable[[list[Header]], list[Header]]) -> Send:
    async def sending(message: Message) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = change(list(message["headers"]))
        await send(message)

    return sending


def _sandboxed(headers: list[Header]) -> list[Header]:
    """The page's own requests come from an opaque origin, and prove themselves by the key."""
    removed = (b"set-cookie", b"clear-site-data", b"access-control-allow-origin")
    added = [(b"content-security-policy", _SANDBOX), (b"access-control-allow-origin", b"*")]
    return [header for header in headers if header[0] not in removed] + added


def _host_only(headers: list[Header]) -> list[Header]:
    """A cookie with a Domain would go to the other previews under that domain too."""
    return [
        (name, _DOMAIN.sub(b"", value) if name == b"set-cookie" else value)
        for name, value in headers
    ]


class Preview:
    def __init__(
        self, room: str, label: str, connect: Callable[[], socket.socket], *, is_named: bool
    ) -> None:
        """`is_named` says that --preview-url gave it a host name of its own."""
        self._room = room
        self._is_named = is_named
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

    def _path_after_key(self, scope: Scope) -> bytes | None:
        keyed = _KEY.fullmatch(scope["raw_path"])
        if keyed and self._is_key(keyed[1].decode()):
            return b"/" + (keyed[2] or b"").lstrip(b"/\\")
        return None

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, path = HTTPConnection(scope), self._path_after_key(scope)
        is_secure = self.origin.startswith("https")
        has_own_host = self._is_named or is_own_host(request.headers, self._room)
        if not has_own_host and _is_browser(request):
            if not is_secure and (origin := redirect_origin(request.headers, self._room)):
                reply = RedirectResponse(origin + _with_query(scope["raw_path"], scope))
                return await reply(scope, receive, send)
            return await self._serve_sandboxed(path, scope, receive, send)
        if path and _wants_page(request):
            reply = RedirectResponse(_with_query(path, scope))
            reply.set_cookie(self._cookie, self.key, httponly=True, secure=is_secure)
            return await reply(scope, receive, send)
        if not (path or self._has_cookie(request)):
            raise UnauthorizedError("This preview is private.", "Use the URL that expose gave.")
        # A cookie goes to every port of a host, so none of ours may reach a room.
        cookies = "; ".join(request.headers.getlist("cookie")).split(";")
        others = "; ".join(c.strip() for c in cookies if c.strip() and _COOKIE not in c)
        inward = _with_cookies({**scope, "raw_path": path or scope["raw_path"]}, others)
        await forward(inward, receive, _changing_headers(send, _host_only), self._connect())

    async def _serve_sandboxed(
        self, path: bytes | None, scope: Scope, receive: Receive, send: Send
    ) -> None:
        if not path:
            raise UnauthorizedError("This preview is private.", _SHARED_HINT)
        if _wants_page(HTTPConnection(scope)) and scope["raw_path"].count(b"/") == 1:
            # Relative paths have to resolve below the key.
            reply = RedirectResponse(_with_query(scope["raw_path"] + b"/", scope))
            return await reply(scope, receive, send)
        inward = _with_cookies({**scope, "raw_path": path}, "")
        await forward(inward, receive, _changing_headers(send, _sandboxed), self._connect())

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

    @handles(ops.Expose, in_room=True)
    async def expose(self, opened: OpenLinuxRoom, op: ops.Expose) -> str:
        return await asyncio.shield(self._expose(opened, op))  # half open, it could not be shut

    async def _expose(self, opened: OpenLinuxRoom, op: ops.Expose) -> str:
        room = opened.room
        if (label := f"{op.port}-{room.id}") not in self._open:
            if len(room.ports) >= MAX_PORTS:
                raise InvalidRequestError(f"A room can expose {MAX_PORTS} ports.", "Unexpose one.")
            bound = None if self._suffix else bind(self._options.host, 0)
            connect = partial(opened.ports.connect, op.port)
            preview = self._open[label] = Preview(room.id, label, connect, is_named=not bound)
            room.ports.add(op.port)
            if bound:
                preview.origin = listening_origin(bound, self._options)
                await (listener := Listener()).start(preview, bound, self._tls)
                preview.listener = listener
            else:
                preview.origin = (self._options.preview_url or "").replace("*", label)
            if self._open.get(label) is not preview:
                await preview.close()
                raise ConflictError("The port was shut while it was being exposed.", "Try again.")
            await room.own(partial(self._shut, label))
        return f"{self._open[label].origin}/~{self._open[label].key}"

    @handles(ops.Unexpose, in_room=True)
    async def unexpose(self, opened: OpenLinuxRoom, op: ops.Unexpose) -> None:
        room = opened.room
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


def listening_origin(bound: socket.socket, options: Options) -> str:
    host, port = bound.getsockname()[:2]
    if options.hostnames or host in ("0.0.0.0", "::"):
        host = options.hostnames[0] if options.hostnames else socket.gethostname()
    return f"http{'s' * bool(options.tls_cert)}://{join_authority(host, port)}"

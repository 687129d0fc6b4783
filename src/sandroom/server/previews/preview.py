"""One exposed port on a server. It has an origin of its own, and a key in its URL.

On a host name of its own, a browser trades the key for a cookie, so that a page's own paths work.
On a name that previews share, they would share cookies too, so there a page is sandboxed instead.
So is a page in a frame for which the browser keeps no cookie.
"""

import asyncio
import hmac
import re
import socket
from collections.abc import Callable

from starlette.requests import HTTPConnection
from starlette.responses import RedirectResponse, Response
from starlette.types import Message, Receive, Scope, Send

from sandroom.api.errors import (
    SandroomError,
    UnauthorizedError,
)
from sandroom.rooms.doors.browser_hosts import is_loopback, is_own_host, redirect_origin
from sandroom.server.http.forward import forward
from sandroom.server.http.listener import Listener
from sandroom.server.http.pages import onward_page
from sandroom.server.http.replies import error_reply
from sandroom.server.previews.headers import (
    host_only,
    naming_own_origin,
    rewriting_headers,
    sandboxed,
    with_cookies,
)

_COOKIE = "sandroom-preview-"
_SHARED_HINT = (
    "Use the URL that expose gave. On this server, a page can use only relative paths: absolute "
    "ones need a host name for each preview, which the operator gives with --preview-url."
)
_PREFLIGHT = {
    "Access-Control-Allow-Origin": "*",  # which a browser never honours along with cookies
    "Access-Control-Allow-Methods": "*",
    "Access-Control-Allow-Headers": "authorization, *",
}
_OFFERED = b"~"  # follows the key once the browser has been offered a cookie for it
_KEY = re.compile(rb"/~([0-9a-f]{32})~?(/.*)?", re.DOTALL)


def _is_browser(request: HTTPConnection) -> bool:
    """Browsers mark their requests, but not WebSockets, and not plain HTTP to another machine."""
    headers = request.headers
    if "sec-fetch-site" in headers:
        return True
    if is_loopback(headers) and request.scope["type"] == "http":
        return False
    return headers.get("user-agent", "").startswith("Mozilla/")


def _wants_page(request: HTTPConnection) -> bool:
    return request.scope.get("method") == "GET" and "text/html" in request.headers.get("accept", "")


def _with_query(path: bytes, scope: Scope) -> str:
    query: bytes = scope["query_string"]
    return (path + b"?" + query if query else path).decode("latin-1")


class Preview:
    """An ASGI application that checks a visitor's key or cookie, and forwards to the room."""

    def __init__(
        self,
        room: str,
        label: str,
        key: str,
        connect: Callable[[], socket.socket],
        *,
        is_named: bool,
    ) -> None:
        """`is_named` says that --preview-url gave it a host name of its own."""
        self._room = room
        self._is_named = is_named
        self.key = key
        self.origin = ""
        self.listener: Listener | None = None
        self._cookie = _COOKIE + label
        self._frame_cookie = f"{self._cookie}-framed"
        self._connect = connect
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def url(self) -> str:
        return f"{self.origin}/~{self.key}"

    def _is_key(self, given: str) -> bool:
        is_same = hmac.compare_digest(given.encode(errors="replace"), self.key.encode())
        return is_same and bool(self.key)

    def _has_cookie(self, request: HTTPConnection) -> bool:
        """Whether the request has the key's cookie, and comes from this preview's own page.

        Previews on other ports or names count as the same site, so their pages send it too.
        """
        headers = request.headers
        origin, site = headers.get("origin", ""), headers.get("sec-fetch-site")
        if origin == "null":  # as any form sends under `Referrer-Policy: no-referrer`
            is_own = site == "same-origin"
        else:
            is_own = origin.partition("://")[2] in ("", headers.get("host"))
        is_visit = headers.get("sec-fetch-dest") == "document" and request.get("method") == "GET"
        given = (request.cookies.get(name, "") for name in (self._cookie, self._frame_cookie))
        return (
            is_own
            and (is_visit or site not in ("same-site", "cross-site"))
            and any(map(self._is_key, given))
        )

    def _path_after_key(self, scope: Scope) -> bytes | None:
        """Gives the path that follows /~KEY, or None if the key is missing or wrong."""
        keyed = _KEY.fullmatch(scope["raw_path"])
        if keyed and self._is_key(keyed[1].decode()):
            return b"/" + (keyed[2] or b"").lstrip(b"/\\")
        return None

    def _offer_cookie(self, request: HTTPConnection, path: bytes) -> Response:
        """Trades the key for a cookie. A frame may refuse it, so its next URL keeps the key."""
        destination = request.headers.get("sec-fetch-dest")
        target = _with_query(path, request.scope)
        if destination != "document" and _is_browser(request):
            target = f"/~{self.key}{_OFFERED.decode()}{target}"
        if destination in ("iframe", "frame"):
            # After a redirect, the request would count as the framing page's, and be refused.
            reply = onward_page(target)
            attributes = "Path=/; HttpOnly; Secure; SameSite=None; Partitioned"
            reply.headers["Set-Cookie"] = f"{self._frame_cookie}={self.key}; {attributes}"
        else:
            reply = RedirectResponse(target)
            is_secure = self.origin.startswith("https")
            reply.set_cookie(self._cookie, self.key, httponly=True, secure=is_secure)
        return reply

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = HTTPConnection(scope)
        path = self._path_after_key(scope)
        is_secure = self.origin.startswith("https")
        has_own_host = self._is_named or is_own_host(request.headers, self._room)
        if not has_own_host and _is_browser(request):
            if not is_secure and (origin := redirect_origin(request.headers, self._room)):
                reply = RedirectResponse(origin + _with_query(scope["raw_path"], scope))
                return await reply(scope, receive, send)
            return await self._serve_sandboxed(path, scope, receive, send)
        if path and scope["raw_path"].startswith(b"/~" + self.key.encode() + _OFFERED):
            if _wants_page(request) and self._has_cookie(request):
                return await RedirectResponse(_with_query(path, scope))(scope, receive, send)
            return await self._serve_sandboxed(path, scope, receive, send)
        if path and _wants_page(request):
            return await self._offer_cookie(request, path)(scope, receive, send)
        if not (path or self._has_cookie(request)):
            raise UnauthorizedError("This preview is private.", "Use the URL that expose gave.")
        # A cookie goes to every port of a host, so none of ours may reach a room.
        cookies = "; ".join(request.headers.getlist("cookie")).split(";")
        others = "; ".join(c.strip() for c in cookies if c.strip() and _COOKIE not in c)
        inward = with_cookies({**scope, "raw_path": path or scope["raw_path"]}, others)
        if "sec-fetch-site" not in request.headers and _is_browser(request):
            # Over plain HTTP, only Origin tells this preview's forms from its neighbours'.
            send = rewriting_headers(send, naming_own_origin)
        await forward(inward, receive, rewriting_headers(send, host_only), self._connect())

    async def _serve_sandboxed(
        self, path: bytes | None, scope: Scope, receive: Receive, send: Send
    ) -> None:
        if not path:
            raise UnauthorizedError("This preview is private.", _SHARED_HINT)
        request = HTTPConnection(scope)
        if scope.get("method") == "OPTIONS" and "access-control-request-method" in request.headers:
            # The sandbox makes a page's calls to its own app cross-origin, which no app expects.
            return await Response(None, 204, _PREFLIGHT)(scope, receive, send)
        if _wants_page(request) and scope["raw_path"].count(b"/") == 1:
            # Relative paths have to resolve below the key.
            reply = RedirectResponse(_with_query(scope["raw_path"] + b"/", scope))
            return await reply(scope, receive, send)
        inward = with_cookies({**scope, "raw_path": path}, "")
        await forward(inward, receive, rewriting_headers(send, sandboxed), self._connect())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = False

        async def sending(message: Message) -> None:
            nonlocal started
            started = True
            await send(message)

        task = asyncio.create_task(self._serve(scope, receive, sending))
        self._tasks.add(task)
        try:
            await task
        except SandroomError as error:
            if not started:
                await error_reply(error, scope)(scope, receive, send)
        except asyncio.CancelledError:
            if self.key:  # otherwise close() cancelled it, which only ends this request
                raise
        finally:
            self._tasks.discard(task)

    async def close(self) -> None:
        self.key = ""
        for task in self._tasks:
            task.cancel()
        if self.listener:
            await self.listener.close()

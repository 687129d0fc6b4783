"""Picks out the requests of E2B's SDKs, and gives them errors in the forms that they read."""

import re
from collections.abc import Awaitable, Callable
from functools import partial

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sandroom.api.errors import SandroomError
from sandroom.server.e2b import connect, files, interpreter, processes, transfers
from sandroom.server.e2b.access_tokens import AccessTokens
from sandroom.server.e2b.control import Control
from sandroom.server.e2b.messages import text_of
from sandroom.server.e2b.sandbox import AuthorizedSandbox, unsupported
from sandroom.server.http.guard import log_refusal
from sandroom.server.http.replies import json_reply
from sandroom.server.middleware.calls import Middleware, as_sandroom_error

Handle = Callable[[AuthorizedSandbox, Request], Awaitable[Response]]
_API = re.compile(r"(/v[23]|/unstable)?/(sandboxes|snapshots|templates|volumes|secrets)(/|$)")
_PORTS = ("49983", "49999")  # of E2B's daemon, and of its interpreter
_STATUSES = {"unsupported": 501, "disk_full": 507, "is_a_directory": 400, "not_a_directory": 400}


async def _health(sandbox: AuthorizedSandbox, request: Request) -> Response:
    return Response(status_code=204)


def _error_reply(error: SandroomError, scope: Scope, *, is_for_sandbox: bool) -> Response:
    status = _STATUSES.get(error.code, error.status)
    headers = {"Retry-After": "1"} if status in (429, 503) else {"Should-Retry": "false"}
    if status == 410:
        status = 502 if is_for_sandbox else 404
    if Headers(scope=scope).get("content-type") == connect.STREAM:
        return Response(connect.end_frame(error), media_type=connect.STREAM)
    if scope["path"].startswith(("/process.", "/filesystem.")):
        return json_reply(connect.described(error), status, headers)
    return json_reply({"code": status, "message": text_of(error)}, status, headers)


class E2bApp:
    """ASGI middleware that serves E2B's requests, and passes all others on to `others`."""

    def __init__(self, others: ASGIApp, middleware: Middleware) -> None:
        self._others = others
        self._middleware = middleware
        self._tokens = AccessTokens(middleware.identities)
        self._control = Control(middleware, self._tokens)
        self._api_routes = self._control.routes()
        table: dict[str, Handle] = {
            **processes.ROUTES,
            **interpreter.ROUTES,
            **transfers.ROUTES,
            **files.ROUTES,
            "GET /health": _health,
        }
        self._sandbox_routes = [
            Route(route.split()[1], partial(self._serve_sandbox, handle), methods=route.split()[:1])
            for route, handle in table.items()
        ]

    async def _serve_sandbox(self, handle: Handle, request: Request) -> Response:
        headers = request.headers
        token = headers.get("x-access-token") or headers.get("e2b-traffic-access-token", "")
        room, resumes = headers["e2b-sandbox-id"], handle is not _health
        sandbox = await AuthorizedSandbox.authorize(
            self._middleware, self._tokens, room, token, resumes=resumes
        )
        return await handle(sandbox, request)

    async def _answer(self, request: Request, *, is_for_sandbox: bool) -> Response:
        if is_for_sandbox and request.headers.get("e2b-sandbox-port", _PORTS[0]) not in _PORTS:
            raise unsupported("E2B's way to reach a sandbox's ports", "Expose the room's port.")
        for route in self._sandbox_routes if is_for_sandbox else self._api_routes:
            match, found = route.matches(request.scope)
            if match is Match.FULL:
                request.scope.update(found)
                response: Response = await route.endpoint(request)
                return response
        if (path := request.scope["path"]) == "/files":
            raise unsupported("signed URLs for files", "Use files.read and files.write.")
        if "/templates" in path:
            raise unsupported(
                "building templates", "A template is an image: `sandroom image build`."
            )
        raise unsupported(f"E2B's {request.method} {path!r:.120}")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_api = _API.match(scope["path"])  # older SDKs name the sandbox in those calls too
        is_for_sandbox = not is_api and any(
            name == b"e2b-sandbox-id" for name, _ in scope["headers"]
        )
        if scope["type"] != "http" or not (is_api or is_for_sandbox or scope["path"] == "/files"):
            return await self._others(scope, receive, send)
        started = False

        async def sending(message: Message) -> None:
            nonlocal started
            started = True
            await send(message)

        try:
            response = await self._answer(Request(scope, receive), is_for_sandbox=is_for_sandbox)
            await response(scope, receive, sending)
        except ClientDisconnect:
            pass
        except Exception as error:
            known = as_sandroom_error(error)
            if known.code in ("unauthorized", "forbidden"):
                log_refusal(known, scope)
            if not started:  # otherwise the connection is cut, which the client can tell
                await _error_reply(known, scope, is_for_sandbox=is_for_sandbox)(
                    scope, receive, send
                )

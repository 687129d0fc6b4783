"""Picks out the requests of E2B's SDKs, and gives them errors in the forms that they read."""

import re
from collections.abc import Awaitable, Callable
from functools import partial

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sandroom.api.errors import NotFoundError, SandroomError
from sandroom.server.e2b import connect, files, interpreter, processes, transfers
from sandroom.server.e2b.access_tokens import AccessTokens
from sandroom.server.e2b.control import Control
from sandroom.server.e2b.domain import OWN_PORTS, Domain
from sandroom.server.e2b.messages import TRAFFIC_TOKEN, text_of
from sandroom.server.e2b.sandbox import AuthorizedSandbox, unsupported
from sandroom.server.e2b.signed_urls import FindSigned, SignedUrl, bad_signature
from sandroom.server.http.forward import Header
from sandroom.server.http.guard import ALWAYS, Guard, log_refusal
from sandroom.server.http.pages import error_page, is_navigation
from sandroom.server.http.replies import json_reply
from sandroom.server.middleware.calls import Middleware, as_sandroom_error
from sandroom.server.options import Options
from sandroom.server.previews.headers import rewriting_headers

Handle = Callable[[AuthorizedSandbox, Request], Awaitable[Response]]
_API = re.compile(r"(/v[23]|/unstable)?/(sandboxes|snapshots|templates|volumes|secrets)(/|$)")
_PREFLIGHT = {
    "Access-Control-Allow-Origin": "*",
    "Access-Control-Allow-Methods": "GET, POST",
    "Access-Control-Allow-Headers": "*",
}
_STATUSES = {"unsupported": 501, "disk_full": 507, "is_a_directory": 400, "not_a_directory": 400}


async def _health(sandbox: AuthorizedSandbox, request: Request) -> Response:
    return Response(status_code=204)


def _error_reply(error: SandroomError, scope: Scope, *, is_for_sandbox: bool) -> Response:
    status = _STATUSES.get(error.code, error.status)
    headers = {"Retry-After": "1"} if status in (429, 503) else {"Should-Retry": "false"}
    if status == 410:
        status = 502 if is_for_sandbox else 404
    if is_navigation(scope):
        return error_page(error, status)
    if Headers(scope=scope).get("content-type") == connect.STREAM:
        return Response(connect.end_frame(error), media_type=connect.STREAM)
    if scope["path"].startswith(("/process.", "/filesystem.")):
        return json_reply(connect.described(error), status, headers)
    return json_reply({"code": status, "message": text_of(error)}, status, headers)


def _for_any_page(headers: list[Header]) -> list[Header]:
    return [*headers, *ALWAYS, (b"access-control-allow-origin", b"*")]


def _token_in(headers: Headers) -> str:
    return headers.get("x-access-token") or headers.get(TRAFFIC_TOKEN, "")


class E2bApp:
    """ASGI middleware that serves E2B's requests, and passes all others on to `others`."""

    def __init__(
        self,
        others: ASGIApp,
        middleware: Middleware,
        options: Options,
        domain: Domain,
        find_signed: FindSigned,
    ) -> None:
        self.tokens = AccessTokens(middleware.identities)
        self._others = others
        self._middleware = middleware
        self._find_signed = find_signed
        self._domain = domain
        self._guarded = Guard(self._serve_named, options, checks_host=False)
        self._api_routes = Control(middleware, self.tokens, domain).routes()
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

    async def _serve_sandbox(self, handle: Handle, request: Request, room: str) -> Response:
        token = _token_in(request.headers)
        if not token and request.scope["path"] == "/files":
            if not (signed := await self._find_signed(SignedUrl.of(request, room))):
                raise bad_signature()
            room, token = signed
        sandbox = await AuthorizedSandbox.authorize(
            self._middleware, self.tokens, room, token, resumes=handle is not _health
        )
        return await handle(sandbox, request)

    async def _answer(self, request: Request, room: str | None) -> Response:
        port = request.headers.get("e2b-sandbox-port")
        if room is not None and port not in (None, *map(str, OWN_PORTS)):
            # A sandbox's pages must never be served from the origin of the API and the dashboard.
            raise unsupported("choosing a sandbox's port by a header", "Use get_host.")
        for route in self._api_routes if room is None else self._sandbox_routes:
            match, found = route.matches(request.scope)
            if match is Match.FULL:
                request.scope.update(found)
                arguments = (request,) if room is None else (request, room)
                response: Response = await route.endpoint(*arguments)
                return response
        if "/templates" in (path := request.scope["path"]):
            raise unsupported(
                "building, tagging or describing templates",
                "A template is an image: `sandroom image build`.",
            )
        raise unsupported(f"E2B's {request.method} {path!r:.120}")

    async def _serve(self, room: str | None, scope: Scope, receive: Receive, send: Send) -> None:
        """`room` is None for the API, and empty for a signed URL that names no sandbox."""
        started = False

        async def sending(message: Message) -> None:
            nonlocal started
            started = True
            await send(message)

        try:
            response = await self._answer(Request(scope, receive), room)
            await response(scope, receive, sending)
        except ClientDisconnect:
            pass
        except Exception as error:
            known = as_sandroom_error(error)
            if known.code in ("unauthorized", "forbidden"):
                log_refusal(known, scope)
            if not started:  # otherwise the connection is cut, which the client can tell
                reply = _error_reply(known, scope, is_for_sandbox=room is not None)
                await reply(scope, receive, send)

    async def _serve_named(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serves E2B's routes alone: the dashboard must not share a site with previews."""
        host = self._domain.host_of(scope)
        if not host or scope["type"] != "http" or not (host.room or _API.match(scope["path"])):
            raise NotFoundError("This host name has only E2B's API.")
        await self._serve(host.room or None, scope, receive, send)

    async def serve_if_named(self, scope: Scope, receive: Receive, send: Send) -> bool:
        """Serves a request to api.DOMAIN, or to a sandbox's daemon or interpreter, and says so."""
        if not (host := self._domain.host_of(scope)) or host.port not in (0, *OWN_PORTS):
            return False
        if not host.room or _token_in(Headers(scope=scope)):
            await self._guarded(scope, receive, send)
        elif scope["type"] != "http" or scope["path"] != "/files":
            return False
        elif scope["method"] == "OPTIONS":
            await Response(None, 204, _PREFLIGHT)(scope, receive, send)
        else:  # a signed URL is meant for any page, and no cookie has a part in it
            await self._serve(host.room, scope, receive, rewriting_headers(send, _for_any_page))
        return True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_api = _API.match(scope["path"])  # older SDKs name the sandbox in those calls too
        room = None if is_api else Headers(scope=scope).get("e2b-sandbox-id")
        if room is None and scope["path"] == "/files":
            room = ""
        if scope["type"] != "http" or not (is_api or room is not None):
            return await self._others(scope, receive, send)
        await self._serve(room, scope, receive, send)

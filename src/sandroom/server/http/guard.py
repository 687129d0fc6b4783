"""What every request passes first: its Host and Origin are checked, and any error gets a type."""

import ipaddress
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sandroom.api.errors import ForbiddenError, NotFoundError, SandroomError, WrongMethodError
from sandroom.api.rules import split_authority
from sandroom.api.slices import give_way
from sandroom.server.http.replies import error_reply
from sandroom.server.logs import log
from sandroom.server.middleware.calls import as_sandroom_error
from sandroom.server.options import Options

ALWAYS = [(b"x-content-type-options", b"nosniff"), (b"cache-control", b"no-store")]
_PREFLIGHT = {
    "Access-Control-Allow-Methods": "GET, POST, PUT, DELETE",
    "Access-Control-Allow-Headers": "authorization, *",
}


async def not_found(scope: Scope, receive: Receive, send: Send) -> None:
    raise NotFoundError(f"There is nothing at {scope['path']!r:.120}.", "GET /api lists what is.")


def log_refusal(error: SandroomError, scope: Scope) -> None:
    address = scope["client"][0] if scope["client"] else ""
    log("refused", "warning", code=error.code, client=address)


class Guard:
    """ASGI middleware that checks Host and Origin, and turns any error into a reply."""

    def __init__(self, app: ASGIApp, options: Options, *, checks_host: bool = True) -> None:
        """Without `checks_host`, the caller has chosen this application by the request's Host."""
        self._app = app
        self._checks_host = checks_host
        self._names = {name.lower() for name in ("localhost", options.host, *options.hostnames)}
        self._origins = {origin.lower().rstrip("/") for origin in options.origins}

    def _check_host(self, authority: str) -> None:
        """Refuses unknown host names, which DNS rebinding needs. Any IP address is allowed."""
        with suppress(ValueError):
            name = split_authority(authority)[0].removesuffix(".")
            if name in self._names or ipaddress.ip_address(name.strip("[]")):
                return
        raise ForbiddenError(
            f"This server does not answer to {authority!r:.80}.", "Start it with --hostname NAME."
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        added = list(ALWAYS)
        started = has_dashboard = False
        host, origin = headers.get("host", "").lower(), headers.get("origin", "").lower()

        async def sending(message: Message) -> None:
            nonlocal started
            started = True
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *added]
            await send(message)

        try:
            if self._checks_host:
                self._check_host(host)
                has_dashboard = True
            if origin in self._origins:
                added.append((b"access-control-allow-origin", origin.encode("latin-1")))
                if scope.get("method") == "OPTIONS":
                    return await Response(None, 204, _PREFLIGHT)(scope, receive, sending)
            elif origin not in ("", f"https://{host}", f"http://{host}"):
                raise ForbiddenError(
                    f"Pages of {origin!r:.80} may not call this server.",
                    "Start it with --origin ORIGIN.",
                )
            await self._app(scope, receive, sending)
        except ClientDisconnect:
            pass
        except HTTPException as error:
            message = f"This path does not take {scope['method']}."
            wrong = WrongMethodError(message, "See /openapi.json.")
            reply = error_reply(wrong, scope, links_dashboard=has_dashboard)
            reply.headers.update(error.headers or {})
            await reply(scope, receive, sending)
        except Exception as error:
            known = as_sandroom_error(error)
            if known.status in (401, 403):
                log_refusal(known, scope)
            if not started:  # otherwise the connection is cut, which the client can tell
                await give_way()  # or a flood of refused requests would fill each iteration
                reply = error_reply(known, scope, links_dashboard=has_dashboard)
                await reply(scope, receive, sending)

"""Serves the RPC protocol to other processes of this user, on a control socket's connections."""

import asyncio
import secrets
import socket

from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocket

from sandroom.api.errors import SandroomError, UnauthorizedError
from sandroom.server.http.listener import Listener
from sandroom.server.http.replies import error_reply
from sandroom.server.middleware.calls import Middleware
from sandroom.server.middleware.identities import Identities, Identity
from sandroom.server.rpc.endpoint import Rpc
from sandroom.service.handler import Caller
from sandroom.service.wiring import Wiring


class _OneIdentity(Identities):
    """Knows one token, whose bearer may do all that the process's own program may."""

    def __init__(self, token: str) -> None:
        self._token = token
        self._identity = Identity(Caller("local"))

    async def of(self, token: str | None) -> Identity:
        if not secrets.compare_digest((token or "").encode(), self._token.encode()):
            raise UnauthorizedError("That is not the token of this process's control socket.")
        return self._identity

    def check_rate(self, caller: Caller) -> None:
        """The user's own programs have no rate limit."""


class ControlServer:
    """Make and use it on the engine's event loop."""

    def __init__(self, wiring: Wiring, token: str) -> None:
        self._middleware = Middleware(wiring.dispatcher.dispatch, _OneIdentity(token))
        wiring.on_state = self._middleware.states.publish
        self._rpc = Rpc(self._middleware)
        self._listener = Listener()
        self._listener.prepare(self._app)

    @property
    def has_calls(self) -> bool:
        return bool(self._middleware.under_way)

    @property
    def has_clients(self) -> bool:
        return self._listener.has_connections

    async def _app(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["type"] != "websocket":
                raise UnauthorizedError("A control socket speaks only RPC, over a WebSocket.")
            await self._rpc.serve(WebSocket(scope, receive, send))
        except SandroomError as error:
            await error_reply(error, scope)(scope, receive, send)

    async def serve(self, connection: socket.socket) -> None:
        """Takes the connection over, and returns at once."""
        await self._listener.adopt(connection)

    async def close(self) -> None:
        """Answers the calls that clean up first, since one may be why this process is ending."""
        while any(not call.op.can_be_cancelled for call in self._middleware.under_way.values()):
            await asyncio.sleep(0.02)
        await self._listener.close()
        await self._rpc.close()

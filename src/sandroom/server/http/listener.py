"""Serves ASGI applications on sockets, with bounds on connections and on slow requests."""

import asyncio
import socket
import ssl
from contextlib import suppress
from typing import Any

import h11
import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from uvicorn.server import ServerState
from websockets.protocol import State

from sandroom.api import wire
from sandroom.api.errors import InvalidRequestError, SandroomError
from sandroom.api.rules import join_authority
from sandroom.server.options import Options

MAX_CONNECTIONS = 4096
_HEAD_TIMEOUT = 75  # for a request's head; longer than a load balancer keeps an idle connection
_DEADLINE = "sandroom.deadline"  # the key of a connection's _HeadDeadline in ASGI's `state`
# The key that makes a `websocket.send` one fragment, with `is_binary`, `is_first` and `is_last`.
FRAGMENT = "sandroom.fragment"


def _abort(transport: asyncio.Transport) -> None:
    # Python 3.11.2 raises this for a TLS transport that was closed twice, which ends by itself.
    with suppress(AttributeError):
        transport.abort()


class _HeadDeadline:
    """Aborts a connection that has run no request since the last check.

    uvicorn's own timer starts again with each byte, so it does not stop a slow client. This learns
    of requests through ASGI's `state`, and so depends on nothing inside uvicorn.
    """

    def __init__(self) -> None:
        self._running = 0
        self._has_begun_one = False

    def start(self, transport: asyncio.Transport) -> None:
        self._timer = asyncio.get_running_loop().call_later(_HEAD_TIMEOUT, self.check, transport)

    def cancel(self) -> None:
        self._timer.cancel()

    def check(self, transport: asyncio.Transport) -> None:
        if self._running or self._has_begun_one:
            self._has_begun_one = False
            self.start(transport)
        else:
            _abort(transport)

    async def run(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":  # its pings take over
            self.cancel()
        self._has_begun_one = True
        self._running += 1
        try:
            await app(scope, receive, send)
        finally:
            self._running -= 1


class _Protocol(H11Protocol):
    """uvicorn's HTTP/1.1, with a cap on connections and a deadline for each request's head."""

    def __init__(self, config: uvicorn.Config, state: ServerState) -> None:
        self._head_deadline, self._all_connections = _HeadDeadline(), state.connections
        super().__init__(config, state, {_DEADLINE: self._head_deadline})

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._head_deadline.start(transport)
        if len(self._all_connections) > MAX_CONNECTIONS:
            transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._head_deadline.cancel()
        super().connection_lost(exc)

    def send_400_response(self, msg: str) -> None:
        error = InvalidRequestError("That is not HTTP/1.1, or its head is over 64 KiB.")
        body = wire.dumps({"error": wire.error_to_json(error)})
        head = "HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\nconnection: close"
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            self.transport.write(f"{head}\r\ncontent-length: {len(body)}\r\n\r\n{body!s}".encode())
        self.transport.close()


class _WebSocketProtocol(WebSocketsSansIOProtocol):
    """uvicorn's WebSockets, which can also send a message in fragments. ASGI has no way to."""

    async def send(self, message: Any) -> None:
        if not message.get(FRAGMENT):
            return await super().send(message)
        await self.writable.wait()
        if self.transport.is_closing() or self.conn.state is not State.OPEN:
            raise ConnectionResetError
        if not message["is_first"]:
            self.conn.send_continuation(message["bytes"], message["is_last"])
        elif message["is_binary"]:
            self.conn.send_binary(message["bytes"], message["is_last"])
        else:
            self.conn.send_text(message["bytes"], message["is_last"])
        self.transport.write(b"".join(self.conn.data_to_send()))


def tls_context(options: Options) -> ssl.SSLContext | None:
    if not options.tls_cert:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(options.tls_cert, options.tls_key, password=lambda: "")
    except OSError as error:
        raise InvalidRequestError(
            f"The certificate {options.tls_cert} or its key cannot be used: {error}.",
            "Pass PEM files, with a key that has no password.",
        ) from None
    return context


def bind(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise SandroomError(
            f"Cannot listen on {host}:{port}: {error.strerror}.", "Choose another --host or --port."
        ) from None


def listening_origin(bound: socket.socket, options: Options) -> str:
    """Gives the URL by which clients reach a bound socket."""
    host, port = bound.getsockname()[:2]
    if options.hostnames:
        host = options.hostnames[0]
    elif host in ("0.0.0.0", "::"):
        host = socket.gethostname()
    scheme = "https" if options.tls_cert else "http"
    return f"{scheme}://{join_authority(host, port)}"


class Listener:
    """Serves one ASGI application on the running event loop.

    `start` listens on a socket. Or else `prepare` it, and `adopt` connections one by one.
    """

    _server: asyncio.Server | None = None

    def prepare(self, app: ASGIApp) -> None:
        async def with_deadline(scope: Scope, receive: Receive, send: Send) -> None:
            await scope["state"][_DEADLINE].run(app, scope, receive, send)

        self._config = uvicorn.Config(
            with_deadline,
            interface="asgi3",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            reset_contextvars=True,  # or a request could inherit the tenant of the one before it
            timeout_keep_alive=_HEAD_TIMEOUT,
            h11_max_incomplete_event_size=64 << 10,
            ws=_WebSocketProtocol,
            ws_max_size=wire.MAX_MESSAGE,
            ws_per_message_deflate=False,
        )
        self._state = ServerState()

    @property
    def has_connections(self) -> bool:
        return bool(self._state.connections)

    def _connected(self) -> asyncio.Protocol:
        return _Protocol(self._config, self._state)

    async def adopt(self, connection: socket.socket) -> None:
        await asyncio.get_running_loop().connect_accepted_socket(self._connected, connection)

    async def start(self, app: ASGIApp, bound: socket.socket, tls: ssl.SSLContext | None) -> None:
        self.prepare(app)
        bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
        loop = asyncio.get_running_loop()
        self._server = await loop.create_server(self._connected, sock=bound, ssl=tls, backlog=2048)

    async def close(self) -> None:
        if self._server:
            self._server.close()
        for connection in list(self._state.connections):
            if not connection.transport.is_closing():
                connection.shutdown()
        if self._state.tasks:
            await asyncio.wait(self._state.tasks, timeout=1)  # for the last replies to go out
        for connection in list(self._state.connections):
            _abort(connection.transport)
        for task in self._state.tasks:
            task.cancel()
        await asyncio.gather(*self._state.tasks, return_exceptions=True)

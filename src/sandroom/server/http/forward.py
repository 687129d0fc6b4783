"""A reverse proxy for one HTTP request or WebSocket, to a socket whose answers are not trusted."""

import asyncio
import socket
from collections.abc import Sequence
from contextlib import closing, suppress

import h11
from starlette.types import Receive, Scope, Send
from websockets.asyncio.client import ClientConnection, connect
from websockets.datastructures import Headers
from websockets.exceptions import WebSocketException

from sandroom.api.errors import SandroomError
from sandroom.linux.sockets import AsyncSocket

Header = tuple[bytes, bytes]
_HOP_BY_HOP = {b"connection", b"keep-alive", b"upgrade", b"te", b"trailer", b"expect"}
# websockets takes headers as text. It encodes that as Latin-1 from version 17, and before as UTF-8.
_HEADER_CODEC = "latin-1" if b"\xe9" in Headers(a="\xe9").serialize() else "utf-8"
_MAX_MESSAGE = 16 << 20


class NoAnswerError(SandroomError):
    code, status = "no_answer", 502
    default_hint = "Start a web server on that port in the room."


async def _first_to_end(*jobs: "asyncio.Future[None]") -> None:
    """Waits for one job to end, and then cancels the others."""
    try:
        for job in (await asyncio.wait(jobs, return_when=asyncio.FIRST_COMPLETED))[0]:
            job.result()
    finally:
        for job in jobs:
            job.cancel()
        await asyncio.gather(*jobs, return_exceptions=True)


async def _http(
    scope: Scope, receive: Receive, send: Send, upstream: AsyncSocket, target: bytes
) -> None:
    parser = h11.Connection(h11.CLIENT)

    async def write(event: h11.Event) -> None:
        with suppress(OSError):  # it may have answered without reading
            await upstream.send(parser.send(event) or b"")

    async def to_upstream() -> None:
        while (message := await receive())["type"] == "http.request":
            if message.get("body"):
                await write(h11.Data(message["body"]))
            if not message.get("more_body"):
                await write(h11.EndOfMessage())

    async def to_client() -> None:
        while not isinstance(event := parser.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                parser.receive_data(await upstream.receive())
            elif isinstance(event, h11.Response):
                headers = [
                    (n, v)
                    for n, v in event.headers
                    if n not in {*_HOP_BY_HOP, b"transfer-encoding"}
                ]
                await send(
                    {"type": "http.response.start", "status": event.status_code, "headers": headers}
                )
            elif isinstance(event, h11.Data):
                await send(
                    {"type": "http.response.body", "body": bytes(event.data), "more_body": True}
                )
            elif not isinstance(event, h11.InformationalResponse):
                raise ConnectionResetError
        await send({"type": "http.response.body"})

    headers = [(n, v) for n, v in scope["headers"] if n not in _HOP_BY_HOP] + [
        (b"connection", b"close")
    ]
    await write(h11.Request(method=scope["method"], target=target, headers=headers))
    await _first_to_end(asyncio.create_task(to_client()), asyncio.create_task(to_upstream()))


async def _relay_messages(receive: Receive, send: Send, upstream: ClientConnection) -> None:
    async def to_upstream() -> None:
        while (message := await receive())["type"] == "websocket.receive":
            await upstream.send(
                message["bytes"] if message.get("text") is None else message["text"]
            )

    async def to_client() -> None:
        with suppress(WebSocketException):
            async for data in upstream:
                await send(
                    {"type": "websocket.send", "text" if isinstance(data, str) else "bytes": data}
                )
        code = upstream.close_code if upstream.close_code not in (None, 1005, 1006) else 1011
        await send({"type": "websocket.close", "code": code})

    await receive()
    await send({"type": "websocket.accept", "subprotocol": upstream.subprotocol})
    await _first_to_end(asyncio.create_task(to_client()), asyncio.create_task(to_upstream()))


async def _websocket(
    scope: Scope, receive: Receive, send: Send, target_socket: socket.socket, target: bytes
) -> None:
    passed: Sequence[Header] = [
        (name, value)
        for name, value in scope["headers"]
        if name not in {*_HOP_BY_HOP, b"host"} and not name.startswith(b"sec-websocket-")
    ]
    async with connect(
        (b"ws://" + dict(scope["headers"])[b"host"] + target).decode("latin-1"),
        sock=target_socket,
        additional_headers=[(name.decode(), value.decode(_HEADER_CODEC)) for name, value in passed],
        subprotocols=scope["subprotocols"] or None,
        user_agent_header=None,
        compression=None,
        ping_interval=None,
        max_size=_MAX_MESSAGE,
        max_queue=1,
    ) as upstream:
        await _relay_messages(receive, send, upstream)


async def forward(scope: Scope, receive: Receive, send: Send, target_socket: socket.socket) -> None:
    """Proxies an ASGI request to a connected socket, and closes the socket afterwards."""
    target = scope["raw_path"] + (b"?" + scope["query_string"] if scope["query_string"] else b"")
    try:
        with closing(target_socket):
            if scope["type"] == "http":
                await _http(scope, receive, send, AsyncSocket(target_socket), target)
            else:
                await _websocket(scope, receive, send, target_socket, target)
    except (OSError, ValueError, h11.ProtocolError, WebSocketException):
        raise NoAnswerError("The room's port gave no HTTP answer.") from None

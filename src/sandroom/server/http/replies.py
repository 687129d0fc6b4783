"""Reads requests and writes replies, for every HTTP handler."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from typing import TypeVar

from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sandroom.api import wire
from sandroom.api.errors import SandroomError, TooLargeError
from sandroom.api.transfers import Download
from sandroom.server.http.pages import error_page, is_navigation

R = TypeVar("R")
Write = Callable[[bytes], Awaitable[None]]
BYTES = "application/octet-stream"
_BEARER = "bearer."  # a browser's WebSocket cannot set a header, only subprotocols
BODY_TIMEOUT = 60


def json_reply(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(wire.dumps(value), status, headers, "application/json")


def error_reply(error: SandroomError, scope: Scope, *, links_dashboard: bool = False) -> Response:
    """Gives a page to a browser that navigates, and JSON to any other client."""
    described, headers = wire.error_to_json(error), {}
    if "retry_after" in described:
        headers["Retry-After"] = str(described["retry_after"])
    if error.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    if not is_navigation(scope):
        return json_reply({"error": described}, error.status, headers)
    page = error_page(error, error.status, links_dashboard=links_dashboard)
    page.headers.update(headers)
    return page


def token_of(connection: HTTPConnection) -> str | None:
    scheme, _, token = connection.headers.get("authorization", "").partition(" ")
    offered = (
        p.removeprefix(_BEARER) for p in connection.get("subprotocols", ()) if p.startswith(_BEARER)
    )
    return token.strip() if scheme.lower() == "bearer" else next(offered, None)


async def read_up_to(request: Request, size: int) -> tuple[bytes, bool]:
    """Gives at least `size` bytes of the body, or else the rest, and whether there is more."""
    pieces: list[bytes] = []
    while size > 0:
        try:
            async with asyncio.timeout(BODY_TIMEOUT):
                message = await request.receive()
        except TimeoutError:
            raise ClientDisconnect from None
        if message["type"] != "http.request":
            raise ClientDisconnect
        pieces.append(message.get("body", b""))
        size -= len(pieces[-1])
        if not message.get("more_body"):
            return b"".join(pieces), False
    return b"".join(pieces), True


async def read_body(request: Request, limit: int = wire.MAX_JSON) -> bytes:
    if int(request.headers.get("content-length", 0)) <= limit:
        body, _ = await read_up_to(request, limit + 1)
        if len(body) <= limit:
            return body
    raise TooLargeError(f"The body is larger than {limit >> 20} MiB.")


async def while_connected(request: Request, work: Awaitable[R]) -> R:
    """Awaits the work, and cancels it if the client goes away. The body must have been read."""
    task, watcher = asyncio.current_task(), None
    assert task

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        task.cancel()

    def start_watching() -> None:
        nonlocal watcher
        watcher = asyncio.create_task(watch())

    timer = asyncio.get_running_loop().call_later(0.05, start_watching)  # most are done by then
    try:
        return await work
    except asyncio.CancelledError:
        if watcher and watcher.done():
            task.uncancel()
            raise ClientDisconnect from None
        raise
    finally:
        timer.cancel()
        if watcher:
            watcher.cancel()


class Streamed(Response):
    """A streamed response. It is lighter than Starlette's, which starts two tasks for each.

    `produce` writes as it goes, and gives the last bytes. It is cancelled if the client leaves.
    Nothing is sent before its first write, so an early error is an ordinary reply.
    """

    def __init__(self, media_type: str, produce: Callable[[Write], Awaitable[bytes]]) -> None:
        self._head = [(b"content-type", media_type.encode())]
        self._produce = produce

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = False

        async def write(data: bytes, more: bool = True) -> None:
            nonlocal started
            if not started:
                started = True
                await send({"type": "http.response.start", "status": 200, "headers": self._head})
            await send({"type": "http.response.body", "body": data, "more_body": more})

        await write(await while_connected(Request(scope, receive), self._produce(write)), False)


async def file_reply(download: Download) -> Response:
    """Replies with a file. A failure after the first chunk cuts the connection, to show it."""

    async def produce(write: Write) -> bytes:
        async with reading:
            chunk = first
            while not download.is_done:
                await write(chunk)
                chunk = await download.read()
            return chunk

    async with AsyncExitStack() as opened:
        await opened.enter_async_context(download)
        first = await download.read()
        reading = opened.pop_all()
    return Response(first, media_type=BYTES) if download.is_done else Streamed(BYTES, produce)

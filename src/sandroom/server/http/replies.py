"""Reads requests and writes replies, for every HTTP handler."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, contextmanager
from typing import TypeVar

from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sandroom.api import wire
from sandroom.api.errors import SandroomError, TooLargeError
from sandroom.api.json_encoder import Encoder, is_small, size_of
from sandroom.api.slices import current_account, current_hold, give_way, run_in_steps
from sandroom.api.transfers import Download
from sandroom.server.http.pages import error_page, is_navigation

R = TypeVar("R")
Write = Callable[[bytes], Awaitable[None]]
BYTES = "application/octet-stream"
_BEARER = "bearer."  # a browser's WebSocket cannot set a header, only subprotocols
BODY_TIMEOUT = 60
_LARGEST_WRITE = 256 << 10


def json_reply(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    if is_small(value):
        return Response(wire.dumps(value), status, headers, "application/json")

    async def produce(write: Write) -> bytes:
        await write_json(write, value)
        return b""

    return Streamed("application/json", produce, status, headers)


async def write_json(write: Write, value: object, end: bytes = b"") -> None:
    """Writes a value of any size, and then `end`, to a streamed response."""
    if is_small(value):
        return await write(Encoder().whole(value).encode() + end)
    with holding(await run_in_steps(size_of(value))):
        for piece in Encoder().pieces(value):
            if piece:
                await write(piece)
            await give_way()
    if end:
        await write(end)


@contextmanager
def holding(size: int) -> Iterator[None]:
    """Counts bytes as held by this task's streamed response, for the length of the block."""
    if hold := current_hold.get():
        hold.add(size)
    try:
        yield
    finally:
        if hold:
            hold.add(-size)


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
        await give_way()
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

    What waits for the client counts against the tenant's `max_buffered`, in `current_hold`. If that
    is evicted, the connection is cut before the body's end, which every HTTP client reports.
    """

    def __init__(
        self,
        media_type: str,
        produce: Callable[[Write], Awaitable[bytes]],
        status: int = 200,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.status_code = status
        self.raw_headers = [(b"content-type", media_type.encode())]
        if headers:
            self.headers.update(headers)
        self._produce = produce

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        limit = asyncio.timeout(None)

        def cut() -> None:
            assert hold
            hold.close()
            limit.reschedule(0)

        account = current_account.get()
        hold = account.hold(cut) if account else None
        current_hold.set(hold)
        try:
            async with limit:
                await self._stream(Request(scope, receive), send)
        except TimeoutError:
            if limit.expired():
                raise TooLargeError(
                    "The server holds too much of this tenant's output, and dropped this reply.",
                    "Read each reply to its end, or ask the operator to raise max_buffered.",
                ) from None
            raise
        finally:
            if hold:
                hold.close()

    async def _stream(self, request: Request, send: Send) -> None:
        started = False
        whole = asyncio.Lock()  # so that a keepalive from another task cannot land inside a write

        async def write(data: bytes, more: bool = True) -> None:
            nonlocal started
            if not started:
                started = True
                head = {"status": self.status_code, "headers": self.raw_headers}
                await send({"type": "http.response.start", **head})
            with holding(len(data)):
                async with whole:
                    for start in range(0, len(data) or 1, _LARGEST_WRITE):
                        if start:
                            await give_way()
                        end = start + _LARGEST_WRITE
                        body = {"body": data[start:end], "more_body": more or end < len(data)}
                        await send({"type": "http.response.body", **body})

        await write(await while_connected(request, self._produce(write)), False)


def bytes_reply(data: bytes) -> Response:
    async def produce(write: Write) -> bytes:
        return data

    if len(data) <= _LARGEST_WRITE:
        return Response(data, media_type=BYTES)
    return Streamed(BYTES, produce, headers={"Content-Length": str(len(data))})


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
    return bytes_reply(first) if download.is_done else Streamed(BYTES, produce)

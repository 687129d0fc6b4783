"""Carries one allowed request to its server, and the response back."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from sandroom.linux.sockets import AsyncSocket, relay
from sandroom.network import http1
from sandroom.network.egress import Meter
from sandroom.network.policy import Refusal
from sandroom.network.requests import UPGRADE, end_to_end, wants_websocket
from sandroom.network.secrets import Masker

Head = TypeVar("Head")


class BufferedSocket:
    """A socket, with the bytes that have arrived on it and are not yet parsed."""

    def __init__(self, sock: AsyncSocket) -> None:
        self.sock = sock
        self.unread = bytearray()

    async def receive(self) -> None:
        if not (data := await self.sock.receive()):
            raise ConnectionResetError
        self.unread += data

    async def head(self, take: Callable[[bytearray], Head | None]) -> Head:
        """Receives until `take` can parse a whole message head from the buffer."""
        while not self.unread or (head := take(self.unread)) is None:
            await self.receive()
        return head


# Given the head of a response, it may give another to return instead, and where its body is.
Substitute = Callable[[http1.Response], Awaitable[tuple[http1.Response, BufferedSocket] | None]]


class Exchange:
    """One request and its response. The attributes say how far it got, also after an error."""

    def __init__(
        self,
        request: http1.Request,
        room: BufferedSocket,
        server: BufferedSocket,
        meter: Meter,
        masker: Masker,
        substitute: Substitute | None = None,
    ) -> None:
        self.status: int | None = None  # once known, the server has acted on the request
        self.answered = False  # the room has been sent the head of a response
        self.room_reusable = self.server_reusable = False
        self.failure: Refusal | None = None  # set by the caller of `run`, if that raises
        self._request = request
        self._body = http1.Body(request.length)
        self._room = room
        self._server = server
        self.meter = meter
        self._masker = masker
        self._substitute = substitute

    async def run(self, head: bytes) -> None:
        await self._send_to_server(head + self._next_body_piece())
        if self._body.done:
            response = await self._return_response()
        else:
            # Send and receive together, since a server may answer before it has read the body.
            try:
                async with asyncio.TaskGroup() as both:
                    sending = both.create_task(self._send_rest_of_body())
                    response = await self._return_response()
                    if sending.cancel():
                        return
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
        if response.status == 101:
            await self._send_to_server(bytes(self._room.unread))
            await self._send_to_room(bytes(self._server.unread))
            await relay(self._room.sock, self._server.sock, self.meter.sent, self.meter.received)
        else:
            self.room_reusable = self._keeps_room_alive(response)
            self.server_reusable = response.keeps_alive and not self._server.unread

    def _keeps_room_alive(self, response: http1.Response) -> bool:
        return self._request.keeps_alive and response.length != http1.UNTIL_CLOSE

    def _next_body_piece(self) -> bytes:
        data = self._body.take(self._room.unread)
        chunked = self._request.length == http1.CHUNKED
        return http1.write_body(data, chunked=chunked, last=self._body.done)

    async def _send_rest_of_body(self) -> None:
        while not self._body.done:
            await self._room.receive()
            await self._send_to_server(self._next_body_piece())

    async def _send_to_server(self, data: bytes) -> None:
        self.meter.sent(len(data))
        with suppress(OSError):  # the response, or its absence, will say why
            await self._server.sock.send(data)

    async def _send_to_room(self, data: bytes) -> None:
        self.meter.received(len(data))
        self.answered = self.status is not None
        await self._room.sock.send(data)

    def _head_for_room(self, response: http1.Response) -> bytes:
        headers = end_to_end(response.headers)
        if response.status == 101:
            headers += UPGRADE
        elif response.status >= 200 and not self._keeps_room_alive(response):
            headers.append((b"Connection", b"close"))
        if self._request.is_http10:
            headers = [header for header in headers if header[0].lower() != b"transfer-encoding"]
        start = b"HTTP/1.1 %d %b" % (response.status, response.reason)
        return self._masker.mask(http1.write_head(start, headers))

    async def _final_head(self) -> http1.Response:
        """Passes on interim (1xx) responses, and returns the head of the final one."""
        while True:
            method = self._request.method
            response = await self._server.head(partial(http1.take_response, method=method))
            if response.status == 101 and not wants_websocket(self._request):
                raise http1.Malformed("the server changed protocol unasked")
            if response.status >= 200 or response.status == 101:
                return response
            await self._send_to_room(self._head_for_room(response))

    async def _return_response(self) -> http1.Response:
        """Streams the response to the room. Bytes that arrive together go out in one write."""
        response = await self._final_head()
        self.status = response.status
        if self._substitute and (other := await self._substitute(response)):
            response, self._server = other
        body, unsent_head = http1.Body(response.length), self._head_for_room(response)
        chunked = response.length == http1.CHUNKED and not self._request.is_http10
        while True:
            data = self._masker.feed(body.take(self._server.unread))
            if body.done:
                data += self._masker.finish()
            await self._send_to_room(
                unsent_head + http1.write_body(data, chunked=chunked, last=body.done)
            )
            if body.done:
                return response
            unsent_head = b""
            if data := await self._server.sock.receive():
                self._server.unread += data
            elif response.length == http1.UNTIL_CLOSE:
                body.done = True
            else:
                raise ConnectionResetError

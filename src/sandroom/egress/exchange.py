"""Carries one allowed request to its server, and the response back."""

import asyncio
from contextlib import suppress

import h11

from sandroom.egress.gate import Meter
from sandroom.egress.requests import UPGRADE, end_to_end
from sandroom.egress.secrets import Masker
from sandroom.linux.sockets import Wire, relay

MAX_HEAD = 64 << 10


class Peer:
    """One end of an HTTP/1.1 connection."""

    def __init__(self, wire: Wire, role: type[h11.CLIENT] | type[h11.SERVER]) -> None:
        self.wire = wire
        self.http = h11.Connection(role, max_incomplete_event_size=MAX_HEAD)

    async def next_event(self) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(await self.wire.receive())
        return event

    def encode(self, event: h11.Event) -> bytes:
        return self.http.send(event) or b""

    def start_next(self) -> bool:
        if reusable := self.http.our_state is self.http.their_state is h11.DONE:
            self.http.start_next_cycle()
        return reusable


class Exchange:
    def __init__(self, room: Peer, server: Peer, meter: Meter, masker: Masker) -> None:
        self.status: int | None = None  # once known, the server has acted on the request
        self._room = room
        self._server = server
        self._meter = meter
        self._masker = masker

    async def run(self, request: h11.Request, has_body: bool) -> None:
        head = self._server.encode(request)
        self._meter.sent(len(head))
        await self._server.wire.send(head)
        if not has_body:
            await self._send_body()
            switched = await self._return_response()
        else:
            # At once, since a server may answer before it has read the body.
            try:
                async with asyncio.TaskGroup() as both:
                    sending = both.create_task(self._send_body())
                    switched = await self._return_response()
                    sending.cancel()
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
        if switched:
            early_out, early_in = (p.http.trailing_data[0] for p in (self._room, self._server))
            self._meter.sent(len(early_out))
            await self._server.wire.send(early_out)
            await self._room.wire.send(early_in)
            await relay(self._room.wire, self._server.wire, self._meter.sent, self._meter.received)

    async def _send_body(self) -> None:
        while True:
            event = await self._room.next_event()
            data = self._server.encode(event if isinstance(event, h11.Data) else h11.EndOfMessage())
            if data:
                self._meter.sent(len(data))
                with suppress(ConnectionError):  # the response, or its absence, will say why
                    await self._server.wire.send(data)
            if not isinstance(event, h11.Data):
                return

    def _head(self, head: h11.Response | h11.InformationalResponse) -> bytes:
        mask = self._masker.whole
        headers = [(name, mask(value)) for name, value in end_to_end(head.headers.raw_items())]
        if head.status_code == 101:
            headers += UPGRADE
        elif head.status_code >= 200 and self._server.http.our_state is h11.MUST_CLOSE:
            headers.append((b"Connection", b"close"))
        copy = type(head)(status_code=head.status_code, headers=headers, reason=mask(head.reason))
        return self._room.encode(copy)

    async def _return_response(self) -> bool:
        """True if the connection has become a WebSocket. What arrives together leaves together."""
        ready = b""
        while True:
            event = self._server.http.next_event()
            if isinstance(event, h11.Response | h11.InformationalResponse):
                if event.status_code >= 200 or event.status_code == 101:
                    self.status = event.status_code
                ready += self._head(event)
            elif isinstance(event, h11.Data):
                ready += self._body(self._masker.feed(event.data))
            elif event is h11.NEED_DATA:
                await self._pass_on(ready)
                ready = b""
                self._server.http.receive_data(await self._server.wire.receive())
            elif isinstance(event, h11.EndOfMessage):
                ready += self._body(self._masker.finish()) + self._room.encode(h11.EndOfMessage())
                await self._pass_on(ready)
                return False
            if self.status == 101:
                await self._pass_on(ready)
                return True

    def _body(self, data: bytes) -> bytes:
        return self._room.encode(h11.Data(data)) if data else b""

    async def _pass_on(self, data: bytes) -> None:
        if data:
            self._meter.received(len(data))
            await self._room.wire.send(data)

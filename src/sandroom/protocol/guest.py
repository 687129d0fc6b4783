"""The connection to a roomd on a kernel of the room's own. It can be saved and restored."""

import asyncio
import itertools
import os
import socket
import struct
import time
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager

from sandroom.api.errors import SandroomError
from sandroom.linux.sockets import Listener
from sandroom.protocol import frames
from sandroom.protocol.connection import Connection
from sandroom.protocol.frames import WINDOW, WORD, ProtocolError
from sandroom.protocol.relay import Relay, RelayedListener
from sandroom.protocol.stream import OnOutput, Stream, discard

_TIMEOUT = 120
_MAX_RESTORED = 4096


class GuestConnection(Connection):
    def __init__(self, channel: socket.socket) -> None:
        self.memory_kills = 0
        self.disk_used = 0  # as the room reports it
        self._awaited: asyncio.Future[None] | None = None
        self._carried: dict[int, Stream] | None = None
        self._first_number = 1
        super().__init__(channel)

    def _deliver(self, number: int, kind: int, argument: int, payload: bytes) -> None:
        if kind == frames.RESTORED:
            self._carry(number, frames.word(payload))
        elif number:
            super()._deliver(number, kind, argument, payload)
        elif kind == frames.OOM_KILLED:
            self.memory_kills += 1
        elif kind == frames.DISK_USED:
            self.disk_used = frames.word(payload) << 10
        elif kind in (frames.HELLO, frames.SYNC) and self._awaited and not self._awaited.done():
            self._awaited.set_result(None)
        else:
            raise ProtocolError(f"it sent a frame of kind {kind} that nobody had asked for")

    def _carry(self, number: int, unread_input: int) -> None:
        carried = self._carried
        if carried is None or len(carried) >= _MAX_RESTORED or not 0 < number < self._first_number:
            raise ProtocolError("it named a stream that it could not have had")
        self._streams[number] = carried[number] = Stream(number, self.send, discard)
        carried[number].input_credit = max(WINDOW - unread_input, 0)

    async def _ask(self, frame: bytes) -> None:
        if self.failure:
            raise self.failure
        self._awaited = self._loop.create_future()
        if frame:
            self.transmit(frame, urgent=True)
        try:
            await asyncio.wait([self._awaited], timeout=_TIMEOUT)
        finally:
            if not self._awaited.done():  # its late answer would be taken for another's
                self.lose("it stopped answering")
        if self.failure:
            raise self.failure

    def wait_for_hello(self) -> Awaitable[None]:
        return self._ask(b"")

    async def freeze(self) -> int:
        """Inside `holding_back`. Gives a number above that of every stream so far."""
        await self._ask(frames.encode(0, frames.FREEZE, b"\0"))
        return next(self._numbers)

    async def adopt_restored(self, first_number: int) -> dict[int, Stream]:
        """Of a room that was saved while frozen. Gives the streams of its commands."""
        self._first_number, self._numbers = first_number, itertools.count(first_number)
        carried: dict[int, Stream] = {}
        self._carried = carried
        await self._ask(frames.encode(0, frames.FREEZE, b"\0", 1))
        self._carried = None
        return carried

    async def thaw(self) -> None:
        now = struct.pack("<qq", *divmod(time.time_ns(), 10**9))
        await self._ask(frames.encode(0, frames.THAW, now + os.urandom(32)))

    def signal_room_now(self, number: int) -> None:
        frame = frames.encode(0, frames.SIGNAL, WORD.pack(frames.Scope.ROOM), number)
        self.transmit(frame, urgent=True)

    @contextmanager
    def spawn_now(self, payload: bytes, on_output: OnOutput) -> Iterator[Stream]:
        """While others are held back. It is killed if it has not ended."""
        stream = self.new_stream(on_output)
        self._urgent.add(stream.number)
        try:
            self.send(stream.number, frames.SPAWN, payload)
            yield stream
        finally:
            if not stream.ended:
                stream.signal(9)
                stream.on_output = discard
            self._urgent.discard(stream.number)

    def _relay(self, port: int, family: int) -> Relay:
        relay = Relay(self.new_stream(discard))
        self.send(relay.stream.number, frames.RELAY, WORD.pack(port), family)
        return relay

    async def listen(self, port: int) -> Listener:
        return RelayedListener(port, lambda: self._relay(port, 0))

    async def dial(self, address: str, port: int) -> socket.socket:
        return await self._relay(port, 6 if ":" in address else 4).connected()

    def close(self, failure: SandroomError) -> None:
        super().close(failure)
        if self._awaited and not self._awaited.done():
            self._awaited.set_result(None)

"""The connection to a roomd on a kernel of the room's own. It can be saved and restored."""

import asyncio
import errno
import itertools
import os
import socket
import struct
import time
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager

from sandroom.api.errors import SandroomError, SnapshotError
from sandroom.linux.sockets import AsyncSocket, Listener
from sandroom.protocol import frames
from sandroom.protocol.connection import SOCKADDR_SIZE, Connection
from sandroom.protocol.frames import WINDOW, WORD, ProtocolError
from sandroom.protocol.relay import Relay, RelayedListener
from sandroom.protocol.stream import OnOutput, Stream, discard

_TIMEOUT = 120
_MAX_RESTORED = 4096
_OBSTACLES = {
    errno.ENOMEM: "the deleted files that it has open do not fit in its free memory",
    errno.EMLINK: "it writes to a file by a name that was deleted, and the file has another",
}


class GuestConnection(Connection):
    """A connection over which no descriptor can pass, so sockets are relayed as streams."""

    def __init__(self, channel: socket.socket) -> None:
        self.memory_kills = 0
        self.disk_used = 0  # as the room reports it
        self._reply: asyncio.Future[int] | None = None
        self._restored: dict[int, Stream] | None = None
        self._first_number = 1
        super().__init__(channel)

    def _deliver(self, number: int, kind: int, argument: int, payload: bytes) -> None:
        if kind == frames.RESTORED:
            self._add_restored(number, frames.word(payload))
        elif number or kind == frames.LOOKUP:
            super()._deliver(number, kind, argument, payload)
        elif kind == frames.OOM_KILLED:
            self.memory_kills += 1
        elif kind == frames.DISK_USED:
            self.disk_used = frames.word(payload) << 10
        elif kind in (frames.HELLO, frames.SYNC) and self._reply and not self._reply.done():
            self._reply.set_result(frames.word(payload))
        else:
            raise ProtocolError(f"it sent a frame of kind {kind} that nobody had asked for")

    def _add_restored(self, number: int, unread_input: int) -> None:
        restored = self._restored
        if (
            restored is None
            or len(restored) >= _MAX_RESTORED
            or not 0 < number < self._first_number
        ):
            raise ProtocolError("it named a stream that it could not have had")
        self._streams[number] = restored[number] = Stream(number, self.send, discard)
        restored[number].input_credit = max(WINDOW - unread_input, 0)

    async def _request(self, frame: bytes) -> int:
        """Sends a frame, if one is given, and returns the word in roomd's HELLO or SYNC."""
        if self.failure:
            raise self.failure
        reply: asyncio.Future[int] = self._loop.create_future()
        self._reply = reply
        if frame:
            self.transmit(frame, urgent=True)
        try:
            await asyncio.wait([self._reply], timeout=_TIMEOUT)
        finally:
            if not self._reply.done():  # its late answer would be taken for another's
                self.lose("it stopped answering")
        if self.failure:
            raise self.failure
        return reply.result()

    def wait_for_hello(self) -> Awaitable[int]:
        return self._request(b"")

    async def flush(self) -> None:
        """Has a paused room's last writes reach the host, and then freezes it as `freeze` does."""
        await self._request(frames.encode(0, frames.FREEZE, frames.TO_FLUSH))

    async def freeze(self) -> int:
        """Silences roomd, so that the kernel can be saved. Call it inside `holding_back`.

        Returns a number above that of every stream so far. It needs `thaw` even if it raises.
        """
        if error := await self._request(frames.encode(0, frames.FREEZE, frames.TO_SAVE)):
            cause = _OBSTACLES.get(error) or os.strerror(error & 0xFF)
            raise SnapshotError(
                f"The room's memory cannot be saved: {cause}.",
                "Close such files, or save only the files.",
            )
        return next(self._numbers)

    async def adopt_restored(self, first_number: int) -> dict[int, Stream]:
        """Takes over a room that was saved while frozen, and returns its commands' streams."""
        self._first_number, self._numbers = first_number, itertools.count(first_number)
        restored: dict[int, Stream] = {}
        self._restored = restored
        await self._request(frames.encode(0, frames.FREEZE, frames.TO_SAVE, 1))
        self._restored = None
        return restored

    async def thaw(self) -> None:
        """Lets roomd go on. A VM also takes the current time and a new random seed from this."""
        now = struct.pack("<qq", *divmod(time.time_ns(), 10**9))
        await self._request(frames.encode(0, frames.THAW, now + os.urandom(32)))

    def signal_room_now(self, number: int) -> None:
        """Signals every process, even while frames are held back."""
        frame = frames.encode(0, frames.SIGNAL, WORD.pack(frames.Scope.ROOM), number)
        self.transmit(frame, urgent=True)

    @contextmanager
    def spawn_now(self, payload: bytes, on_output: OnOutput) -> Iterator[Stream]:
        """Starts a process even while frames are held back. It is killed when the block ends."""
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

    def _relay(self, port: int, flags: int, host: int = 0) -> Relay:
        relay = Relay(self.new_stream(discard))
        self.send(relay.stream.number, frames.RELAY, WORD.pack(port) + WORD.pack(host), flags)
        return relay

    async def listen(self, port: int, flags: int = 0) -> Listener:
        return RelayedListener(port, lambda: self._relay(port, flags | frames.LISTENS))

    async def original_destination(self, accepted: AsyncSocket) -> bytes:
        return await accepted.receive(SOCKADDR_SIZE)  # roomd sends it first, in one piece

    async def dial(self, address: str, port: int) -> socket.socket:
        if ":" in address:
            return await self._relay(port, frames.IPV6).connected()
        return await self._relay(port, 0, int.from_bytes(socket.inet_aton(address))).connected()

    def close(self, failure: SandroomError) -> None:
        super().close(failure)
        if self._reply and not self._reply.done():
            self._reply.set_result(0)

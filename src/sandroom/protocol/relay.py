"""Relays the sockets of a room that cannot pass descriptors, through streams and socket pairs."""

import asyncio
import os
import socket
from collections.abc import Callable
from contextlib import suppress

from sandroom.api.errors import SandroomError
from sandroom.linux.sockets import AsyncSocket
from sandroom.protocol import frames
from sandroom.protocol.stream import Stream

_RETRY_SECONDS = 0.1


class Relay:
    """One connection. guest/roomd/relay.c is the other end."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.task: asyncio.Task[None] | None = None
        self._unwritten = bytearray()
        stream.on_output, stream.on_end = self._on_output, self._on_end

    def _on_end(self) -> None:
        if self.task:
            self.task.cancel()

    def _on_output(self, _: int, data: bytes) -> None:
        self._unwritten += data
        self.stream.held = True  # so the window bounds what waits here

    async def connected(self) -> socket.socket:
        """Waits for the room's socket to connect, and returns a socket that stands in for it."""
        try:
            await self.stream.until(lambda: self.stream.pid)
        except BaseException:
            self.stream.signal(9)
            raise
        ours, theirs = socket.socketpair()
        self.task = asyncio.create_task(self._copy_both_ways(AsyncSocket(ours)))
        self.task.add_done_callback(lambda _: ours.close())
        return theirs

    async def _copy_from_room(self, peer: AsyncSocket) -> None:
        while self._unwritten or not (self.stream.syncs or self.stream.ended):
            await self.stream.until(lambda: self._unwritten or self.stream.syncs)
            data, self._unwritten = self._unwritten, bytearray()
            self.stream.held = False
            self.stream.acknowledge()
            await peer.send(memoryview(data))
        peer.end_sending()

    async def _copy_to_room(self, peer: AsyncSocket) -> None:
        while not self.stream.ended and (data := await peer.receive(frames.WINDOW // 2)):
            await self.stream.write(data)
        self.stream.end_input()
        await self.stream.until(lambda: self.stream.input_credit == frames.WINDOW)
        if peer.is_fully_closed():  # rather than only done sending
            raise ConnectionResetError

    async def _copy_both_ways(self, peer: AsyncSocket) -> None:
        try:
            async with asyncio.TaskGroup() as directions:
                directions.create_task(self._copy_from_room(peer))
                directions.create_task(self._copy_to_room(peer))
        except* (OSError, SandroomError):
            pass
        finally:
            self.stream.signal(9)


class RelayedListener:
    """Stands in for a listening socket of the room.

    It takes the next connection from the room only when the last has been accepted.
    """

    def __init__(self, port: int, await_connection: Callable[[], Relay]) -> None:
        self._port = port
        self._await_connection = await_connection
        self._ready = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._accepted: socket.socket | None = None
        self._waiting = asyncio.create_task(self._accept_next(await_connection()))

    async def _accept_next(self, relay: Relay | None = None) -> None:
        with suppress(SandroomError):
            while not self._accepted:
                try:
                    self._accepted = await (relay or self._await_connection()).connected()
                except OSError:  # the room is out of descriptors, or has taken the port
                    relay = None
                    await asyncio.sleep(_RETRY_SECONDS)
            os.eventfd_write(self._ready, 1)

    def accept(self) -> tuple[socket.socket, object]:
        os.eventfd_read(self._ready)
        accepted, self._accepted = self._accepted, None
        assert accepted
        self._waiting = asyncio.create_task(self._accept_next())
        return accepted, None

    def fileno(self) -> int:
        return self._ready

    def getsockname(self) -> tuple[str, int]:
        return "127.0.0.1", self._port

    def setblocking(self, flag: bool, /) -> None:
        """It never blocks."""

    def close(self) -> None:
        self._waiting.cancel()
        if self._accepted:
            self._accepted.close()
        if self._ready >= 0:
            os.close(self._ready)
        self._ready = -1

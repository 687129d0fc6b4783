"""Waiting on descriptors, and non-blocking sockets with or without TLS."""

import asyncio
import select
import socket
import ssl
import struct
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Protocol

CHUNK = 64 << 10
_BULK_CHUNK = 512 << 10
_MAX_STREAK = 8  # reads in a row before other rooms get a turn


async def ready(fd: int, *, to_write: bool = False) -> None:
    """Waits until a descriptor can be read, or written."""
    loop = asyncio.get_running_loop()
    waiter = loop.create_future()
    (loop.add_writer if to_write else loop.add_reader)(
        fd, lambda: None if waiter.done() else waiter.set_result(None)
    )
    try:
        await waiter
    finally:
        (loop.remove_writer if to_write else loop.remove_reader)(fd)


class AsyncSocket:
    """A connected socket with no buffer. One task may receive while another sends."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(False)
        if connected.family in (socket.AF_INET, socket.AF_INET6):
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connected
        self._streak = 0

    async def _retry(self, read: Callable[[], int | bytes]) -> int | bytes:
        self._streak += 1
        if self._streak % _MAX_STREAK == 0:
            await asyncio.sleep(0)
        while True:
            try:
                return read()
            except (BlockingIOError, ssl.SSLWantReadError):
                self._streak = 0
                await ready(self.socket.fileno())
            except ssl.SSLWantWriteError:
                await asyncio.sleep(0.005)

    async def receive(self, size: int = CHUNK, flags: int = 0) -> bytes:
        data = await self._retry(lambda: self.socket.recv(size, flags))
        assert isinstance(data, bytes)
        return data

    async def send(self, data: bytes | memoryview) -> None:
        while data:
            try:
                data = memoryview(data)[self.socket.send(data) :]
            except (BlockingIOError, ssl.SSLWantWriteError):
                await ready(self.socket.fileno(), to_write=True)
            except ssl.SSLWantReadError:
                await asyncio.sleep(0.005)

    async def start_tls(self, context: ssl.SSLContext, server_name: str | None = None) -> None:
        """Shakes hands as a client of `server_name`, or as the server if there is none."""
        self.socket = secured = context.wrap_socket(
            self.socket,
            server_side=server_name is None,
            server_hostname=server_name,
            do_handshake_on_connect=False,
        )
        while True:
            try:
                return secured.do_handshake()
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as wanted:
                await ready(secured.fileno(), to_write=isinstance(wanted, ssl.SSLWantWriteError))

    def is_idle(self) -> bool:
        """Whether a kept connection is still open, with nothing to read."""
        try:
            self.socket.recv(1)
        except OSError as error:
            return isinstance(error, BlockingIOError | ssl.SSLWantReadError)
        return False

    def _has_event(self, event: int) -> bool:
        if self.socket.fileno() < 0:
            return True
        events = select.poll()
        events.register(self.socket, event)
        return bool(events.poll(0))

    def has_hung_up(self) -> bool:
        return self._has_event(select.POLLRDHUP)

    def is_fully_closed(self) -> bool:
        """Whether the peer has closed both directions, which only a Unix socket can tell."""
        return self._has_event(select.POLLHUP)

    async def copy_to(self, other: "AsyncSocket", count: Callable[[int], None]) -> None:
        """Copies until the peer ends its side, and calls `count` with the size of each piece."""
        buffer = memoryview(bytearray(CHUNK))
        while size := await self._retry(lambda: self.socket.recv_into(buffer)):  # noqa: B023
            assert isinstance(size, int)
            count(size)
            await other.send(buffer[:size])
            if size == len(buffer) < _BULK_CHUNK:
                buffer = memoryview(bytearray(_BULK_CHUNK))
        other.end_sending()

    def end_sending(self) -> None:
        with suppress(OSError):  # the plain method: SSLSocket's would drop the TLS state
            socket.socket.shutdown(self.socket, socket.SHUT_WR)

    def reset_on_close(self) -> None:
        """Makes the peer see an error in place of an orderly end."""
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def close(self) -> None:
        if isinstance(self.socket, ssl.SSLSocket):
            with suppress(OSError, ValueError):
                self.socket.unwrap()  # sends close_notify, without waiting for the peer's
        self.socket.close()


async def relay(
    inner: AsyncSocket,
    outer: AsyncSocket,
    sent: Callable[[int], None],
    received: Callable[[int], None],
) -> None:
    """Copies both ways until both have ended, or one fails."""
    try:
        async with asyncio.TaskGroup() as directions:
            directions.create_task(inner.copy_to(outer, sent))
            directions.create_task(outer.copy_to(inner, received))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


class Listener(Protocol):
    """As much of a listening socket as a server needs."""

    def fileno(self) -> int: ...
    def accept(self) -> tuple[socket.socket, object]: ...
    def getsockname(self) -> Any: ...
    def setblocking(self, flag: bool, /) -> None: ...
    def close(self) -> None: ...


class Server:
    """Runs a handler for each connection. Past `limit`, new ones wait in the kernel's queue."""

    def __init__(
        self, listener: Listener, handle: Callable[[AsyncSocket], Awaitable[None]], limit: int
    ) -> None:
        listener.setblocking(False)
        self.port: int = listener.getsockname()[1]
        self._listener = listener
        self._handle = handle
        self._limit = limit
        self._reaper: asyncio.TimerHandle | None = None
        self._connections: dict[asyncio.Task[None], AsyncSocket] = {}
        self._loop = asyncio.get_running_loop()
        self._listen()

    def _listen(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            connection = AsyncSocket(self._listener.accept()[0])
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # out of descriptors
            self._loop.remove_reader(self._listener.fileno())
            self._loop.call_later(0.5, self._listen)
            return
        task = self._loop.create_task(self._serve(connection))
        self._connections[task] = connection
        task.add_done_callback(self._forget)
        if len(self._connections) >= self._limit:
            self._loop.remove_reader(self._listener.fileno())
            self._reaper = self._reaper or self._loop.call_later(0.5, self._drop_abandoned)

    def _drop_abandoned(self) -> None:
        """While full, ends handlers that still wait on behalf of a client that has hung up."""
        self._reaper = None
        if len(self._connections) >= self._limit:
            for task, connection in self._connections.items():
                if connection.has_hung_up():
                    task.cancel()
            self._reaper = self._loop.call_later(0.5, self._drop_abandoned)

    async def _serve(self, connection: AsyncSocket) -> None:
        with suppress(OSError):
            await self._handle(connection)

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._connections.pop(task).close()
        if len(self._connections) == self._limit - 1:
            self._listen()

    async def close(self) -> None:
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()
        for task in self._connections:
            task.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

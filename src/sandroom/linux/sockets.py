"""Waiting on descriptors, and non-blocking sockets with or without TLS."""

import asyncio
import os
import select
import socket
import ssl
import struct
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Protocol, TypeVar

T = TypeVar("T")
CHUNK = 64 << 10
_MAX_SPLICE = 1 << 20  # the largest pipe that Linux gives an ordinary user by default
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


class _Watch:
    """Like `ready`, but stays registered with the loop between waits, and may wake for nothing."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None
        self._is_registered = self._has_just_woken = False

    def wait(self) -> asyncio.Future[None]:
        if not self._is_registered:
            self._loop.add_reader(self._fd, self._on_readable)
            self._is_registered = True
        self._waiter = self._loop.create_future()
        return self._waiter

    def _on_readable(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
            self._has_just_woken = True
        elif self._has_just_woken:  # the loop polls once more before the woken task can read
            self._has_just_woken = False
        else:  # nobody is reading, and the loop would spin
            self.unregister()

    def unregister(self) -> None:
        if self._is_registered:
            self._loop.remove_reader(self._fd)
            self._is_registered = False


def _splice(
    source: socket.socket, sink: socket.socket, count: Callable[[int], None]
) -> bytes | None:
    """Moves one piece through a pipe. Returns what `sink` had no space for, or None if none moved.

    The pipe lasts only for this call. Pipes count against a limit for the whole user, which stalled
    connections could otherwise use up.
    """
    import fcntl

    # A socket that is ready for writing can usually take half of its buffer.
    size = min(sink.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) // 2, _MAX_SPLICE)
    try:
        reader, writer = os.pipe()
    except OSError:  # out of descriptors, which copying does not need
        return None
    try:
        with suppress(OSError):  # a small pipe is only slower
            fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, _MAX_SPLICE)
        try:
            left = os.splice(source.fileno(), writer, size, flags=os.SPLICE_F_NONBLOCK)
        except BlockingIOError:
            return None
        if not left:
            return None
        count(left)
        with suppress(BlockingIOError):
            left -= os.splice(reader, sink.fileno(), left, flags=os.SPLICE_F_NONBLOCK)
        return os.read(reader, left)
    finally:
        os.close(reader)
        os.close(writer)


class AsyncSocket:
    """A connected socket with no buffer. One task may receive while another sends."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(False)
        if connected.family in (socket.AF_INET, socket.AF_INET6):
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connected
        self._streak = 0
        self._watch: _Watch | None = None

    def start_watching(self) -> None:
        """Makes each wait for data cheaper, for a socket that carries many small messages.

        Until `stop_watching` or `close`, nothing else may wait to read the descriptor, or close it.
        """
        self._watch = self._watch or _Watch(self.socket.fileno())

    def stop_watching(self) -> None:
        if self._watch:
            self._watch.unregister()
            self._watch = None

    async def _retry(self, read: Callable[..., T], *arguments: object) -> T:
        self._streak += 1
        if self._streak % _MAX_STREAK == 0:
            await asyncio.sleep(0)
        while True:
            try:
                return read(*arguments)
            except (BlockingIOError, ssl.SSLWantReadError):
                self._streak = 0
                await (self._watch.wait() if self._watch else ready(self.socket.fileno()))
            except ssl.SSLWantWriteError:
                await asyncio.sleep(0.005)

    async def receive(self, size: int = CHUNK, flags: int = 0) -> bytes:
        return await self._retry(self.socket.recv, size, flags)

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
        except (BlockingIOError, ssl.SSLWantReadError):
            return True
        except OSError:
            pass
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
        while size := await self._retry(self.socket.recv_into, buffer):
            count(size)
            await other.send(buffer[:size])
            if size == CHUNK and self._can_splice and other._can_splice:
                await self._splice_to(other, count)
        other.end_sending()

    @property
    def _can_splice(self) -> bool:
        return hasattr(os, "splice") and not isinstance(self.socket, ssl.SSLSocket)

    async def _splice_to(self, other: "AsyncSocket", count: Callable[[int], None]) -> None:
        """Passes on a bulk transfer inside the kernel, for as long as more of it is waiting.

        Only an ordinary read can tell why nothing is: splice also stops at TCP's urgent data.
        """
        while True:
            await asyncio.sleep(0)  # other rooms get a turn after each piece
            if not other._has_event(select.POLLOUT):
                await ready(other.socket.fileno(), to_write=True)
            if (unsent := _splice(self.socket, other.socket, count)) is None:
                return
            await other.send(unsent)

    def end_sending(self) -> None:
        with suppress(OSError):  # the plain method: SSLSocket's would drop the TLS state
            socket.socket.shutdown(self.socket, socket.SHUT_WR)

    def reset_on_close(self) -> None:
        """Makes the peer see an error in place of an orderly end."""
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def close(self) -> None:
        self.stop_watching()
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
        if isinstance(listener, socket.socket) and hasattr(socket, "TCP_CONGESTION"):
            # Every client is on a loopback, where the pacing of a host's BBR only costs time.
            with suppress(OSError):  # it may be a Unix socket
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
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

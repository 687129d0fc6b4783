"""Makes a port of the room's loopback reachable on the host's."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, closing, suppress
from typing import Protocol

from sandroom.api.errors import BusyError, SandroomError
from sandroom.linux.sockets import AsyncSocket, Server, relay
from sandroom.rooms.doors.browser_hosts import redirect_origin
from sandroom.rooms.identity import RoomIdentity
from sandroom.rooms.linux_room import LinuxRoom
from sandroom.rooms.room import LiveRoom

_MAX_CONNECTIONS = 128
# Only a server that listens on every address answers here, and not one that is bound to localhost.
_BESIDE_LOCALHOST = "127.0.0.2"


async def dial(room: LinuxRoom, address: str, port: int) -> AsyncSocket:
    """Connects to an address from inside the room's network namespace."""
    return AsyncSocket(await room.instance.connection.dial(address, port))


async def _dial_server(room: LinuxRoom, port: int, reaches_localhost: bool) -> AsyncSocket:
    """Connects to the room's server on that port, whichever of the room's addresses it has."""
    if not reaches_localhost:
        return await dial(room, _BESIDE_LOCALHOST, port)
    member = room.identity.record.member
    private = [str(interface.address.ip) for interface in member.interfaces] if member else []
    for address in ("127.0.0.1", *private):
        with suppress(ConnectionRefusedError):
            return await dial(room, address, port)
    return await dial(room, "::1", port)


def _redirect(start: bytes, room: str) -> bytes | None:
    """Gives the reply that sends a browser to the room's own host name, if one sent `start`."""
    if b"navigate" not in start:
        return None
    import h11

    reader = h11.Connection(h11.SERVER)
    reader.receive_data(start)
    try:
        request = reader.next_event()
    except h11.ProtocolError:
        return None
    if not isinstance(request, h11.Request) or not request.target.startswith(b"/"):
        return None
    headers = {name.decode(): value.decode("latin-1") for name, value in request.headers}
    if not (origin := redirect_origin(headers, room)):
        return None
    location = origin.encode() + request.target
    fields = [(b"location", location), (b"content-length", b"0"), (b"connection", b"close")]
    return reader.send(h11.Response(status_code=307, headers=fields))


class _HostConnection(AsyncSocket):
    """A connection from the host. It may speak any protocol, and need not speak first."""

    def __init__(self, sock: AsyncSocket, room: str) -> None:
        super().__init__(sock.socket)
        self._room = room

    async def copy_to(self, other: AsyncSocket, count: Callable[[int], None]) -> None:
        if reply := _redirect(await self.receive(flags=socket.MSG_PEEK), self._room):
            await self.receive()
            await self.send(reply)
            other.end_sending()
        else:
            await super().copy_to(other, count)


class _Opened(Protocol):
    @property
    def room(self) -> LiveRoom: ...


class _HostListener(socket.socket):
    def close(self) -> None:
        """Shuts the port first. A child that is starting has a copy, which would keep it open."""
        with suppress(OSError):
            self.shutdown(socket.SHUT_RDWR)
        super().close()


def listen_on_host(preferred: int) -> socket.socket:
    """Listens on a port of the host's loopback: the preferred one, or else any that is free."""
    try:
        listener = socket.create_server(("127.0.0.1", preferred), backlog=512)
    except OSError:
        listener = socket.create_server(("127.0.0.1", 0), backlog=512)
    return _HostListener(fileno=listener.detach())


class Ports:
    """A room's exposed ports, and the connections that are relayed to them.

    The listeners outlive the room's instances. `call` gives the current one, and wakes the room.
    """

    def __init__(
        self, room: RoomIdentity, call: Callable[[], AbstractAsyncContextManager[_Opened]]
    ) -> None:
        self._room = room
        self._call = call
        self._servers: dict[int, Server] = {}
        self._connections: set[asyncio.Task[None]] = set()
        room.when_gone(self._cut_connections)

    def _cut_connections(self) -> None:
        for task in self._connections:
            task.cancel()

    async def expose(self, port: int) -> str:
        """Listens on the host's loopback, where a kept room did before, and returns the URL."""
        if port not in self._servers:
            listener = listen_on_host(self._room.exposed.get(port, 0))
            self._servers[port] = Server(
                listener,
                lambda sock: self._serve(_HostConnection(sock, self._room.id), port),
                _MAX_CONNECTIONS,
            )
            self._room.exposed[port] = self._servers[port].port
            await self._room.close_with_room(lambda: self.unexpose(port))
        return self.urls()[port]

    def urls(self) -> dict[int, str]:
        return {port: f"http://127.0.0.1:{server.port}" for port, server in self._servers.items()}

    async def unexpose(self, port: int) -> None:
        if server := self._servers.pop(port, None):
            await server.close()

    def connect(self, port: int, *, reaches_localhost: bool = True) -> socket.socket:
        """Connects to the port with no listener on the host. A refusal shows as end of file."""
        if len(self._connections) >= _MAX_CONNECTIONS:
            raise BusyError(f"The room has {_MAX_CONNECTIONS} connections open.")
        ours, theirs = socket.socketpair()

        async def serve() -> None:
            with theirs, suppress(OSError):
                await self._serve(AsyncSocket(theirs), port, reaches_localhost)

        self._connections.add(task := asyncio.create_task(serve()))
        task.add_done_callback(self._connections.discard)
        return ours

    async def _serve(self, outer: AsyncSocket, port: int, reaches_localhost: bool = True) -> None:
        # The call holds the room: a slow answer makes no traffic, and asleep it would never come.
        with suppress(SandroomError):
            async with self._call() as opened:
                room = opened.room
                assert isinstance(room, LinuxRoom)
                room.audit.record("port.connection", port=port)
                with closing(inner := await _dial_server(room, port, reaches_localhost)):
                    await relay(inner, outer, room.meter.count, self._received)

    def _received(self, size: int) -> None:
        self._room.touch()
        self._room.meter.count(received=size)

"""One node, as a gateway reaches it."""

import asyncio
import socket
import ssl
import time
from contextlib import closing, suppress
from typing import Any

from starlette.types import Receive, Scope, Send

from sandroom.api.capture import Emit
from sandroom.api.errors import RoomLostError, SandroomError, UnavailableError
from sandroom.api.operations.base import Operation
from sandroom.cluster.sessions import SessionPool
from sandroom.cluster.status import Status
from sandroom.linux.sockets import AsyncSocket, relay
from sandroom.server.http.forward import forward
from sandroom.server.middleware.states import StateFeed

_DIAL_TIMEOUT = 5


class Peer:
    """A node's last status, and the gateway's connections to it."""

    def __init__(
        self, address: str, status: Status, tls: ssl.SSLContext, states: StateFeed
    ) -> None:
        self.address = address
        self.run = status.run
        self.status = status
        self.last_seen = time.monotonic()
        self.is_responding = True  # to the last poll
        self.placed = 0  # rooms that were sent to it since its last status
        self._tls = tls
        self._states = states
        self._pools: dict[str, SessionPool] = {}  # by token

    def _pool(self, token_id: str) -> SessionPool:
        if token_id not in self._pools:
            url = f"https://{self.address}"
            self._pools[token_id] = SessionPool(url, token_id, self._tls, self._states)
        return self._pools[token_id]

    async def call(
        self, token_id: str, op: Operation[Any], emit: Emit | None, key: object = None
    ) -> Any:
        return await self._pool(token_id).call(op, emit, key)

    def follow(self, token_id: str, room: str) -> None:
        self._pool(token_id).follow(room)

    def unfollow(self, room: str) -> None:
        for pool in self._pools.values():
            pool.unfollow(room)

    def followed(self) -> dict[str, str]:
        """Gives each room whose state it reports, with a token that may ask for that."""
        return {room: token for token, pool in self._pools.items() for room in pool.followed}

    async def _dial(self) -> AsyncSocket:
        host, _, port = self.address.rpartition(":")
        made = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        wire = AsyncSocket(made)
        try:
            async with asyncio.timeout(_DIAL_TIMEOUT):
                await asyncio.get_running_loop().sock_connect(made, (host.strip("[]"), int(port)))
                await wire.start_tls(self._tls, "node")
        except BaseException as error:
            wire.close()
            if isinstance(error, OSError):
                raise UnavailableError("The room's node cannot be reached.") from None
            raise
        return wire

    async def proxy(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Passes an HTTP request or a WebSocket to the node, unchanged."""

        async def carry() -> None:
            with theirs, suppress(OSError):
                await relay(wire, AsyncSocket(theirs), lambda _: None, lambda _: None)

        wire = await self._dial()
        with closing(wire):
            ours, theirs = socket.socketpair()
            carrying = asyncio.create_task(carry())
            try:
                await forward(scope, receive, send, ours)
            finally:
                carrying.cancel()
                await asyncio.wait([carrying])
                theirs.close()

    async def maintain(self) -> None:
        """Closes idle sessions, and follows again the rooms of sessions that were lost."""
        pools = list(self._pools.values())
        if self.is_responding:
            for pool in pools:
                pool.refresh_rooms()
        for pool in pools:
            await pool.close_idle()
        self._pools = {token: pool for token, pool in self._pools.items() if not pool.is_empty}

    async def disconnect(self, kind: type[SandroomError], message: str) -> None:
        """Fails the calls that are under way. If the node is lost, so are its rooms."""
        pools = list(self._pools.values())
        if kind is RoomLostError:
            for pool in pools:
                pool.report_rooms_closed()
        await asyncio.gather(*(pool.disconnect(kind, message) for pool in pools))

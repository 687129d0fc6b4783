"""One node, as a gateway reaches it."""

import asyncio
import socket
import ssl
import time
from collections import defaultdict
from contextlib import closing, suppress
from typing import Any

from msgspec.structs import astuple
from starlette.types import Receive, Scope, Send

from sandroom.api.capture import Emit
from sandroom.api.errors import RoomLostError, SandroomError, UnavailableError
from sandroom.api.operations import rooms as ops
from sandroom.cluster.status import Status
from sandroom.linux.sockets import AsyncSocket, relay
from sandroom.sdk.transport.remote import Remote
from sandroom.sdk.transport.states import KnownStates
from sandroom.server.http.forward import forward
from sandroom.server.middleware.states import StateFeed

# A node bounds each session, and many clients share these. So a full one gets a sibling.
_FULL, _CALL_WEIGHT = 16 << 20, 64 << 10
_IDLE = 120
_DIAL_TIMEOUT = 5


class _NodeSession(Remote):
    """An RPC session, for one token."""

    _is_direct = True
    weight = 0
    used = 0.0

    @property
    def is_idle(self) -> bool:
        is_needed = self.weight or self._callbacks or self._states.open
        return not is_needed and self.used < time.monotonic() - _IDLE

    def report_rooms_closed(self) -> None:
        for room in list(self._states.open):
            self._states.set(room, "closed")


def _weight(op: ops.Operation[Any]) -> int:
    """Estimates the bytes that a call holds on the node."""
    weight = _CALL_WEIGHT
    for value in astuple(op):
        for item in value.values() if isinstance(value, dict) else [value]:
            if isinstance(item, str | bytes):
                weight += len(item)
    return weight


class Peer:
    def __init__(
        self, address: str, status: Status, tls: ssl.SSLContext, states: StateFeed
    ) -> None:
        self.address = address
        self.run = status.run
        self.status = status
        self.last_seen = time.monotonic()
        self.is_responding = True  # it did when it was last asked
        self.placed = 0  # rooms since its last status
        self._tls = tls
        self._states = states
        self._sessions: defaultdict[str, list[_NodeSession]] = defaultdict(list)
        self._waiting: set[asyncio.Future[Any]] = set()

    def _session_for(self, token_id: str) -> _NodeSession:
        sessions = self._sessions[token_id]
        if not (session := next((session for session in sessions if session.weight < _FULL), None)):
            states, loop = KnownStates(self._states.publish), asyncio.get_running_loop()
            session = _NodeSession(
                f"https://{self.address}", token_id, self._tls, states, loop=loop
            )
            sessions.append(session)
        return session

    async def call(
        self, token_id: str, op: ops.Operation[Any], emit: Emit | None, key: object = None
    ) -> Any:
        answer = asyncio.get_running_loop().create_future()

        def deliver(message: tuple[str, Any]) -> None:
            if answer.done():
                return
            if message[0] == "result":
                answer.set_result(message[1])
            elif message[0] == "error":
                answer.set_exception(message[1])
            elif emit:
                emit(*message)  # type: ignore[arg-type]

        session, weight = self._session_for(token_id), _weight(op)
        call = session.prepare(op, deliver, emit is not None, key)
        call.start()
        session.weight += weight
        self._waiting.add(answer)
        try:
            return await answer
        except asyncio.CancelledError:
            call.abandon()
            raise
        finally:
            self._waiting.discard(answer)
            session.weight, session.used = session.weight - weight, time.monotonic()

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
        """A request as it is."""

        async def carry() -> None:
            with theirs, suppress(OSError):
                await relay(wire, AsyncSocket(theirs), lambda _: None, lambda _: None)

        with closing(wire := await self._dial()):
            ours, theirs = socket.socketpair()
            carrying = asyncio.create_task(carry())
            try:
                await forward(scope, receive, send, ours)
            finally:
                carrying.cancel()
                await asyncio.wait([carrying])
                theirs.close()

    async def close_idle(self) -> None:
        idle = [
            session
            for sessions in self._sessions.values()
            for session in sessions
            if session.is_idle
        ]
        for token_id, sessions in list(self._sessions.items()):
            sessions[:] = [session for session in sessions if session not in idle]
            if not sessions:
                del self._sessions[token_id]
        await asyncio.gather(*(session.end() for session in idle))

    async def disconnect(self, kind: type[SandroomError], message: str) -> None:
        """Fails the calls that are under way."""
        for answer in self._waiting:
            if not answer.done():
                answer.set_exception(kind(message))
        sessions = [session for each in self._sessions.values() for session in each]
        self._sessions = defaultdict(list)
        if kind is RoomLostError:
            for session in sessions:
                session.report_rooms_closed()
        await asyncio.gather(*(session.end() for session in sessions))

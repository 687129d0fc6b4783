"""A gateway's RPC sessions with one node, for one token. All of that token's clients share them."""

import asyncio
import io
import ssl
import time
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple
from websockets.asyncio.client import ClientConnection

from sandroom.api import wire
from sandroom.api.capture import Emit
from sandroom.api.errors import (
    ForbiddenError,
    NotFoundError,
    RoomClosedError,
    SandroomError,
    UnauthorizedError,
)
from sandroom.api.json_encoder import PIECE
from sandroom.api.operations import rooms as ops
from sandroom.api.operations import table
from sandroom.api.operations.agents import GetAgent
from sandroom.api.operations.base import Operation
from sandroom.api.operations.databases import GetDatabase
from sandroom.api.replay_buffer import Frame
from sandroom.api.results import State
from sandroom.api.slices import give_way
from sandroom.sdk.transport.remote import NeverSentError, Remote
from sandroom.sdk.transport.states import KnownStates
from sandroom.server.middleware.open_transfers import OpenTransfers, names_transfer
from sandroom.server.middleware.states import StateFeed

# A node bounds what each session has under way, so past this weight a further session is opened.
_MAX_WEIGHT = 16 << 20
_CALL_WEIGHT = 64 << 10
_IDLE_SECONDS = 120


def _weight(op: Operation[Any]) -> int:
    """Estimates the bytes that a call holds on the node."""
    weight = _CALL_WEIGHT
    for value in astuple(op):
        for item in value.values() if isinstance(value, dict) else [value]:
            if isinstance(item, str | bytes):
                weight += len(item)
    return weight


class _FollowedRooms(KnownStates):
    """The rooms whose states a session hears of. It passes each state on to the gateway's feed."""

    def __init__(self, feed: StateFeed) -> None:
        super().__init__()
        self._feed = feed

    def set(self, room: str, state: State) -> None:
        super().set(room, state)
        self._feed.publish(room, state)

    def forget(self, room: str) -> None:
        self.open.pop(room, None)
        self.outdated.discard(room)


class _Session(Remote):
    _gives_again = False  # the router does that, since a room can move to another node
    _renews_leases = False  # or a room would outlive the gateway's client
    _waits_after_restart = False  # the router tries another node

    def __init__(self, url: str, token_id: str, tls: ssl.SSLContext, rooms: _FollowedRooms) -> None:
        loop = asyncio.get_running_loop()
        super().__init__(url, token_id, tls, rooms, loop=loop, may_use_proxy=False)
        self.rooms = rooms
        self.weight = 0  # of the calls that are under way
        self.answers: set[asyncio.Future[Any]] = set()  # to those calls
        self._last_used = time.monotonic()
        self._refreshing: asyncio.Task[None] | None = None

    @property
    def is_idle(self) -> bool:
        is_needed = self.weight or self._callbacks or self.rooms.open
        return not is_needed and time.monotonic() - self._last_used > _IDLE_SECONDS

    async def run(self, op: Operation[Any], emit: Emit | None = None, key: object = None) -> Any:
        answer = asyncio.get_running_loop().create_future()

        def deliver(message: tuple[str, Any]) -> None:
            kind, value = message
            if answer.done():
                return
            if kind == "result":
                answer.set_result(value)
            elif kind == "error":
                answer.set_exception(value)
            elif emit:
                emit(kind, value)  # type: ignore[arg-type]

        weight = _weight(op)
        call = self.prepare(op, deliver, emit is not None, key)
        call.start()
        self.weight += weight
        self.answers.add(answer)
        try:
            return await answer
        except asyncio.CancelledError:
            call.abandon()
            raise
        finally:
            self.answers.discard(answer)
            self.weight -= weight
            self._last_used = time.monotonic()

    async def _next_message(self, socket: ClientConnection) -> tuple[Frame, wire.Message]:
        """Reads a large message in steps, since other tenants share the gateway's event loop."""
        whole, is_text = io.BytesIO(), False
        async for fragment in socket.recv_streaming():
            is_text = isinstance(fragment, str)
            whole.write(fragment.encode() if isinstance(fragment, str) else fragment)
            if whole.tell() > PIECE:
                await give_way()
        frame = whole.getvalue()
        if is_text:
            received = wire.Message(await wire.load(frame, bounded=False))
        else:
            received = await wire.load_message(frame, bounded=False)
        reply = received.value
        if len(frame) > PIECE and "result" in reply and (call := self._calls.get(reply["id"])):
            kind = table.result_type(type(call.op))
            if isinstance(kind, type) and issubclass(kind, Struct):
                reply["result"] = await wire.load_result(kind, reply["result"], received.attached)
        return frame, received

    def fail_unsent_calls(self) -> None:
        """Tells the calls that never left that they did not run, so that they can go elsewhere."""
        for call in self._calls.values():
            if call.position > self._replay_buffer.ever_written:
                call.deliver(("error", NeverSentError("The room's node cannot be reached.")))

    def refresh_rooms(self) -> None:
        """Follows again, in the background, the rooms of an earlier session that was lost."""

        async def refresh() -> None:
            with suppress(SandroomError):  # they stay outdated, for the next time
                for room in list(self.rooms.outdated):
                    await self._follow(room)

        if self.rooms.outdated and (not self._refreshing or self._refreshing.done()):
            self._refreshing = asyncio.create_task(refresh())

    async def _follow(self, room: str) -> None:
        """A reply that describes a room subscribes to it. The token may have only one scope."""
        is_missing = False
        for lookup in (ops.GetRoom(room=room), GetDatabase(database=room), GetAgent(agent=room)):
            try:
                await self.run(lookup)
                return
            except (NotFoundError, RoomClosedError):
                is_missing = True
            except (ForbiddenError, UnauthorizedError):
                pass
        if is_missing:
            self.rooms.set(room, "closed")
        self.rooms.forget(room)

    async def end(self) -> None:
        if self._refreshing:
            self._refreshing.cancel()
        await super().end()


class SessionPool:
    def __init__(self, url: str, token_id: str, tls: ssl.SSLContext, feed: StateFeed) -> None:
        self._open_session = partial(_Session, url, token_id, tls)
        self._feed = feed
        self._sessions: list[_Session] = []
        self._transfers = OpenTransfers()

    @property
    def is_empty(self) -> bool:
        return not self._sessions

    def _session_with_space(self) -> _Session:
        for session in self._sessions:
            if session.weight < _MAX_WEIGHT:
                return session
        self._sessions.append(self._open_session(_FollowedRooms(self._feed)))
        return self._sessions[-1]

    async def call(self, op: Operation[Any], emit: Emit | None, key: object) -> Any:
        session = self._session_with_space()
        if names_transfer(op):
            return await self._transfers.track(session.run, op)
        return await session.run(op, emit, key)

    def refresh_rooms(self) -> None:
        for session in self._sessions:
            session.refresh_rooms()

    @property
    def followed(self) -> set[str]:
        return {room for session in self._sessions for room in session.rooms.open}

    def follow(self, room: str) -> None:
        """Has the next `refresh_rooms` subscribe to a room's state."""
        if not any(room in session.rooms.open for session in self._sessions):
            self._session_with_space().rooms.outdated.add(room)

    def unfollow(self, room: str) -> None:
        for session in self._sessions:
            session.rooms.forget(room)

    async def close_idle(self) -> None:
        # A node cancels a transfer when any session that carried a part of it ends.
        if self._transfers:
            return
        idle = [session for session in self._sessions if session.is_idle]
        self._sessions = [session for session in self._sessions if session not in idle]
        await asyncio.gather(*(session.end() for session in idle))

    def report_rooms_closed(self) -> None:
        for session in self._sessions:
            for room in list(session.rooms.open):
                session.rooms.set(room, "closed")

    async def disconnect(self, kind: type[SandroomError], message: str) -> None:
        """Fails the calls that are under way, and ends the sessions.

        Their rooms pass to new sessions, which connect only if the node answers again.
        """
        ended = self._sessions
        self._sessions = []
        self._transfers = OpenTransfers()
        for session in ended:
            session.fail_unsent_calls()
            for answer in session.answers:
                if not answer.done():
                    answer.set_exception(kind(message))
            if session.rooms.open:
                session.rooms.mark_outdated()
                self._sessions.append(self._open_session(session.rooms))
        await asyncio.gather(*(session.end() for session in ended))

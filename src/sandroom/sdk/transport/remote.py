"""A server, reached over one WebSocket that is made again when it drops."""

import asyncio
import copy
import functools
import itertools
import math
import secrets
import ssl
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from sandroom.api import wire
from sandroom.api.calls import described, is_async
from sandroom.api.errors import (
    BusyError,
    ConnectionLostError,
    NotFoundError,
    RoomClosedError,
    SandroomError,
    UnauthorizedError,
)
from sandroom.api.operations import table
from sandroom.api.operations.base import Operation
from sandroom.api.replay_buffer import LINGER, Frame, ReplayBuffer
from sandroom.api.results import State
from sandroom.api.rules import WEB_PORTS
from sandroom.network.proxy_settings import proxy_for_url
from sandroom.network.trust import system_context
from sandroom.network.upstream import open_unchecked
from sandroom.sdk.transport.callbacks import Callbacks, granted_functions
from sandroom.sdk.transport.grants import Grants
from sandroom.sdk.transport.leases import Leases
from sandroom.sdk.transport.link import Call, Deliver
from sandroom.sdk.transport.states import KnownStates

_RETRY_INTERVAL = 0.25
_TRUST_HINT = (
    "The URL must have a name that is in the server's certificate. To trust a private "
    "certificate, set SANDROOM_CA_FILE or pass ca_file=."
)
_MAY_HAVE_RUN = " A call that was under way may or may not have run."
_MOST_RECORDS = 1_000_000


class NeverSentError(ConnectionLostError):
    """The server could not be reached, so the call has not run."""


class _SessionEnded(Exception):
    """The server no longer knows the session that the client tried to resume."""


@dataclass(slots=True, eq=False)
class _PendingCall:
    op: Operation[Any]
    deliver: Deliver
    params: dict[str, Any]
    number: int = 0
    # The sequence number of its request in the replay buffer. It is infinite if that cannot have
    # run, and waits: for a server that is restarting, or for its room's secrets to be given again.
    position: float = 0
    items: list[Any] = field(default_factory=list)
    result: Any = None
    is_abandoned: bool = False
    gives_again: bool = False


def _handshake_error(error: InvalidStatus) -> SandroomError:
    try:
        return wire.error_from_json(wire.loads(bytes(error.response.body))["error"])
    except (ValueError, LookupError, TypeError):
        return ConnectionLostError(f"The server answered with status {error.response.status_code}.")


class _Connect(connect):
    """Follows no redirect to another origin, where an older websockets would send the token."""

    def process_redirect(self, exc: Exception) -> Exception | str:
        origin = urlsplit(self.uri)[:2]
        target = super().process_redirect(exc)
        if isinstance(target, str):
            return target if urlsplit(target)[:2] == origin else exc
        return exc


def _takes_default_wall(op: Operation[Any]) -> bool:
    """Whether it creates a room with no `wall`, and with no snapshot to take one from."""
    spec = getattr(op, "spec", op)
    return getattr(spec, "wall", "") is None and getattr(spec, "snapshot", None) is None


class Remote:
    """The backend that runs operations on a server, in a session that survives a reconnect.

    Only the public methods may be called from any thread. All else runs on `loop`, or on a thread
    of its own if no loop is given.
    """

    is_embedded = False
    is_local = False
    _gives_again = True  # secrets and host functions, in each new session
    _renews_leases = True
    _waits_after_restart = True

    def __init__(
        self,
        url: str,
        token: str,
        tls: ssl.SSLContext | None,
        states: KnownStates,
        *,
        loop: asyncio.AbstractEventLoop | None = None,
        default_wall: str | None = None,
        may_use_proxy: bool = True,
    ) -> None:
        self._url = "ws" + url.removeprefix("http") + "/rpc?binary=1&states=1&tags=1&raw=1"
        self._states = states
        self._looking_up: set[str] = set()
        self._default_wall = default_wall
        self._may_use_proxy = may_use_proxy
        self._token = token
        self._tls = tls
        self._numbers = itertools.count(1)
        self._calls: dict[int, _PendingCall] = {}
        self._replay_buffer: ReplayBuffer[Frame] = ReplayBuffer()
        self._has_frames = asyncio.Event()
        self._session: asyncio.Task[None] | None = None
        self._has_seen_restart = False  # its last session ended in one
        self._callbacks = Callbacks()
        self._grants = Grants()
        self._leases = Leases(lambda op, deliver: self.prepare(op, deliver, False).start())
        self._giving: Counter[str | None] = Counter()  # the calls that give again, by room
        self._waiting: dict[str | None, list[tuple[_PendingCall, Frame]]] = {}  # for those
        self._loop = loop or asyncio.SelectorEventLoop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="sandroom", daemon=True)
        if not loop:
            self._thread.start()

    def _frame(self, call: _PendingCall) -> Frame:
        call.number = next(self._numbers)
        request = {"jsonrpc": "2.0", "id": call.number, "method": table.name_of(type(call.op))}
        frame = wire.dumps(request | {"params": call.params}, attach=True)
        wire.check_message(frame)
        return frame

    def _new_call(
        self, op: Operation[Any], deliver: Deliver, streamed: bool, key: object = None
    ) -> _PendingCall:
        op = op.validated()
        call = _PendingCall(op, deliver, wire.params_of(op, self._callbacks.namer(op)))
        for name, granted in granted_functions(op).items():
            full = described(granted)  # the server cannot read docstrings and annotations
            call.params["functions"][name] |= {
                "is_async": is_async(granted.function),
                "wants_key": True,
                "description": full.description,
                "input_schema": full.input_schema,
                "output_schema": full.output_schema,
            }
            if granted.approval and hasattr(granted.function, "show_arguments"):
                call.params["functions"][name]["has_check"] = True
        if self._default_wall and _takes_default_wall(op):
            call.params["wall"] = self._default_wall
        if key is not None:
            call.params["idempotency_key"] = key
        if streamed:
            call.params["stream_output"] = True
        # Each page of records counts against the rate limit. Other lists count once, and come in
        # pages of the default size, which hold up neither the server's event loop nor a gateway's.
        if op.is_paged and hasattr(op, "first"):
            call.params["page_size"] = max(min(_MOST_RECORDS, op.first), 1)
        return call

    def prepare(
        self, op: Operation[Any], deliver: Deliver, streamed: bool, key: object = None
    ) -> Call:
        """Returns the call. `key` is an idempotency key."""
        call = self._new_call(op, deliver, streamed, key)
        frame = self._frame(call)
        return Call(
            lambda: self._loop.call_soon_threadsafe(self._start, call, frame),
            lambda: self._loop.is_closed() or self._loop.call_soon_threadsafe(self._abandon, call),
        )

    def known_state(self, room: str, lookup: Operation[Any]) -> State:
        def answered(message: tuple[str, Any]) -> None:
            self._looking_up.discard(room)
            if isinstance(message[1], NotFoundError | RoomClosedError):
                self._states.set(room, "closed")

        if room in self._states.outdated and room not in self._looking_up:
            self._looking_up.add(room)
            self.prepare(lookup, answered, False).start()
        return self._states.open.get(room, "closed")

    def _post(self, frame: Frame) -> int:
        self._has_frames.set()
        return self._replay_buffer.put(frame)

    def _start(self, call: _PendingCall, frame: Frame) -> None:
        self._open_session()
        self._calls[call.number] = call
        if call.op.room_id in self._giving and not call.gives_again:
            call.position = math.inf
            self._waiting.setdefault(call.op.room_id, []).append((call, frame))
        else:
            call.position = self._post(frame)

    def _open_session(self) -> None:
        if not self._session:
            self._session = self._loop.create_task(self._run_session())
            for room in self._grants.rooms:
                for op in self._grants.again(room):
                    self._giving[room] += 1
                    self._give_again(op, self._session)

    def _give_again(self, op: Operation[Any], session: asyncio.Task[None]) -> None:
        """Sends one of `Grants.again`. Other calls on that room wait until it is answered."""

        def answered(message: tuple[str, Any]) -> None:
            room, outcome = op.room_id or "", message[1]
            if session is not self._session:
                return
            if isinstance(outcome, BusyError) and outcome.status == 429:
                self._loop.call_later(outcome.retry_after, self._give_again, op, session)
                return
            if isinstance(outcome, NotFoundError | RoomClosedError):
                self._grants.forget(room)
            self._giving[room] -= 1
            if not self._giving[room]:
                del self._giving[room]
                for waiting, frame in self._waiting.pop(room, ()):
                    if waiting.number in self._calls:
                        self._start(waiting, frame)

        if session is self._session:
            call = self._new_call(op, answered, False)
            call.gives_again = True
            self._start(call, self._frame(call))

    def _abandon(self, call: _PendingCall) -> None:
        call.is_abandoned = True
        if call.result and (undo := call.op.undo(call.result)):
            self.prepare(undo, lambda _: None, False).start()
        elif call.position == math.inf and call.op.can_be_cancelled:
            self._calls.pop(call.number, None)
        elif call.number in self._calls and call.op.can_be_cancelled:
            cancel = {"jsonrpc": "2.0", "method": "rpc.cancel", "params": {"id": call.number}}
            self._post(wire.dumps(cancel))

    def _finish(self, call: _PendingCall, reply: dict[str, Any], attached: wire.Attached) -> None:
        """Delivers the result in a reply, or asks for the next page of it."""
        if "error" in reply:
            call.deliver(("error", wire.error_from_json(reply["error"]["data"])))
            return
        value, kind = reply["result"], table.result_type(type(call.op))
        if call.op.is_paged:
            call.items += wire.result_from(kind, value["items"], attached)
            wants_more = len(call.items) < getattr(call.op, "first", 2**62)
            if value["next"] and wants_more:
                call.params["cursor"] = value["next"]
                if not call.is_abandoned:
                    self._start(call, self._frame(call))
                return
            call.result = call.items
        else:
            call.result = wire.result_from(kind, value, attached)
        if table.describes_room(type(call.op)):
            self._states.set(call.result.id, call.result.state)
        if self._gives_again:
            self._grants.note(call.op, call.result)
        if self._renews_leases:
            for room in call.op.leased(call.result):
                self._leases.add(room)
        call.deliver(("result", call.result))
        if call.is_abandoned:
            self._abandon(call)

    async def _next_message(self, socket: ClientConnection) -> tuple[Frame, wire.Message]:
        frame = await socket.recv()
        return frame, wire.read_message(frame, bounded=False)

    def _receive(self, frame: Frame, received: wire.Message) -> None:
        message, attached = received
        method, params = message.get("method"), message.get("params")
        if method == "rpc.ack":
            return self._replay_buffer.acknowledge(params["received"])
        self._replay_buffer.count(frame)
        if self._replay_buffer.is_ack_due:
            self._has_frames.set()
        if method == "output" and (call := self._calls.get(params["id"])):
            call.deliver((params["stream"], wire.to_bytes(params["data"], attached)))
        elif method == "room.state":
            self._states.set(params["room"], params["state"])
            if params["state"] == "closed":
                self._grants.forget(params["room"])
                self._leases.forget(params["room"])
        elif method in ("function.call", "function.check"):
            self._callbacks.answer(
                message, functools.partial(self._post_from_thread, self._replay_buffer)
            )
        elif method == "function.release":
            self._callbacks.release(params["function"])
        elif not method and (call := self._calls.get(message["id"])):
            if "error" in message and message["error"]["data"].get("reason") == "restarting":
                call.position = math.inf
                return
            number = call.number
            self._finish(call, message, attached)
            del self._calls[number]

    def _post_from_thread(self, replay_buffer: ReplayBuffer[Frame], frame: Frame) -> None:
        def post() -> None:
            if replay_buffer is self._replay_buffer:  # otherwise the session that asked has ended
                self._post(frame)

        with suppress(RuntimeError):  # the event loop has closed
            self._loop.call_soon_threadsafe(post)

    async def _write(self, socket: ClientConnection) -> None:
        with suppress(ConnectionClosed):
            while True:
                self._has_frames.clear()
                while (frame := self._replay_buffer.take()) is not None:
                    await socket.send(frame)
                await self._has_frames.wait()

    async def _exchange_frames(self, socket: ClientConnection) -> None:
        writer = self._loop.create_task(self._write(socket))
        try:
            while True:
                self._receive(*await self._next_message(socket))
        finally:
            writer.cancel()

    async def _connect(self, query: str) -> connect:
        url, tunnel = urlsplit(self._url), None
        if self._may_use_proxy and (proxy := proxy_for_url(self._url)):
            host, port = url.hostname or "", url.port or WEB_PORTS[url.scheme]
            async with asyncio.timeout(30):
                tunnel = await open_unchecked(proxy, host, port, system_context)
        return _Connect(
            self._url + query,
            additional_headers={"Authorization": f"Bearer {self._token}"},
            compression=None,
            max_size=None,
            open_timeout=30,
            close_timeout=1,
            proxy=None,
            sock=tunnel,
            ssl=self._tls,
        )

    async def _stay_connected(self) -> None:
        """Connects, and resumes the session after each drop. Raises when it cannot."""
        name, dropped_at = secrets.token_hex(16), None
        # Between two restarts a client may have no session, and still waits out the second.
        waits = self._has_seen_restart and self._waits_after_restart
        waits_until = time.monotonic() + LINGER if waits else 0
        while True:
            resuming = f"&received={self._replay_buffer.received}" if dropped_at else ""
            try:
                async with await self._connect(f"&session={name}{resuming}") as socket:
                    hello = wire.read_message(await socket.recv()).value
                    self._replay_buffer.resume(hello["params"]["received"])
                    try:
                        await self._exchange_frames(socket)
                    except asyncio.CancelledError:
                        await socket.close()
                        raise
                    finally:
                        dropped_at = time.monotonic()
            except InvalidStatus as error:
                refusal = _handshake_error(error)
                if not dropped_at or isinstance(refusal, UnauthorizedError):
                    raise refusal from None
                if refusal.status == 404:
                    raise _SessionEnded from None
            except (OSError, WebSocketException) as error:
                if not dropped_at and time.monotonic() < waits_until:
                    await asyncio.sleep(_RETRY_INTERVAL)
                    continue
                if not dropped_at:
                    hint = _TRUST_HINT if isinstance(error, ssl.SSLCertVerificationError) else ""
                    raise NeverSentError(f"The server cannot be reached: {error}.", hint) from None
            assert dropped_at
            if (offline_seconds := time.monotonic() - dropped_at) > LINGER:
                raise ConnectionLostError("The connection to the server was lost." + _MAY_HAVE_RUN)
            await asyncio.sleep(min(0.02 + offline_seconds / 2, 1))

    async def _run_session(self) -> None:
        """Runs one session. When that ends, each call that has no result fails or is sent again."""
        failure: SandroomError = ConnectionLostError("The client was closed.", "Connect again.")
        unsent: list[_PendingCall] = []
        server_is_up = False
        try:
            await self._stay_connected()
        except _SessionEnded:
            server_is_up = True
            failure = ConnectionLostError(
                "The server has restarted, or ended the session." + _MAY_HAVE_RUN
            )
            # A request that was never written cannot have run, so a new session may send it.
            for call in self._calls.values():
                is_void = call.gives_again or (call.is_abandoned and call.op.can_be_cancelled)
                if call.position > self._replay_buffer.ever_written and not is_void:
                    unsent.append(call)
        except SandroomError as error:
            failure = error
        except (ValueError, LookupError, TypeError) as error:
            failure = ConnectionLostError(f"That is no Sandroom server: {error!r}.")
        finally:
            calls, self._calls = self._calls, {}
            self._session, self._has_seen_restart = None, server_is_up
            self._replay_buffer = ReplayBuffer()
            self._giving.clear()
            self._waiting.clear()
            self._states.mark_outdated()
            if server_is_up and self._grants.rooms:  # another client may be the first to use them
                self._open_session()
            for call in calls.values():
                if call in unsent:
                    self._grant_anew(call)
                    self._start(call, self._frame(call))
                else:
                    call.deliver(("error", copy.copy(failure)))

    def _grant_anew(self, call: _PendingCall) -> None:
        """A server that has refused a call may have released its host functions since."""
        key_of = self._callbacks.namer(call.op)
        for name, granted in granted_functions(call.op).items():
            sent = call.params["functions"][name]
            self._callbacks.release(sent["function"])
            sent["function"] = key_of(granted.function)

    async def end(self) -> None:
        """Ends the session, but leaves the event loop running."""
        self._leases.forget_all()
        if session := self._session:
            session.cancel()
            await asyncio.wait([session])

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self.end(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

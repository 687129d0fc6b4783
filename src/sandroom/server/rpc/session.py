"""One RPC client's session: its calls, its notifications and its flow control."""

import asyncio
import weakref
from collections.abc import Callable, Container
from contextlib import suppress
from functools import partial
from typing import Any

from sandroom.api import wire
from sandroom.api.errors import (
    BusyError,
    InvalidRequestError,
    NotFoundError,
    SandroomError,
    suggestion,
)
from sandroom.api.json_encoder import is_small, size_of
from sandroom.api.operations import table
from sandroom.api.replay_buffer import Frame, ReplayBuffer
from sandroom.api.results import State
from sandroom.api.slices import Steps, run_at_once, run_in_steps
from sandroom.api.threads import in_own_thread
from sandroom.server.middleware.calls import Middleware, as_sandroom_error
from sandroom.server.middleware.identities import Identity
from sandroom.server.middleware.open_transfers import OpenTransfers
from sandroom.server.rpc.frames import LargeFrame, frame_of, with_basic_tags
from sandroom.server.rpc.host_functions import HostFunctions

MAX_CALLS = 1024
MAX_BATCH = 100
_PAUSE_AT = 8 << 20  # with this many bytes unread, no call starts until the client has read
_FRAME_COST = 1024  # bytes counted for each frame, beside its own
_PARSE_ERROR = -32700
_BAD_REQUEST = -32600
_NO_METHOD = -32601
_BAD_PARAMS = -32602
_FAILED = -32000
METHODS = {table.name_of(kind): kind for kind in table.operations()}


class _Cancelled(SandroomError):
    code = "cancelled"
    default_hint = "The client asked for that."


def _failure(number: object, code: int, error: SandroomError) -> dict[str, Any]:
    described = {"code": code, "message": error.message, "data": wire.error_to_json(error)}
    return {"jsonrpc": "2.0", "id": number, "error": described}


def _is_id(value: object) -> bool:
    return value is None or type(value) in (str, int)


def _asks_for_large_reply(message: object) -> bool:
    match message:
        case {"method": str(method)} if method in METHODS:
            return METHODS[method].has_large_reply
    return False


class Session:
    """The state of one RPC client, apart from its connection.

    A session with a name can be resumed, and its client acknowledges what it has read.
    """

    def __init__(
        self,
        middleware: Middleware,
        who: Identity,
        name: str,
        flags: Container[str],
        on_overflow: Callable[["Session"], None],
    ) -> None:
        """`flags` are the names in the URL's query."""
        self.who = who
        self.refusal: SandroomError | None = None  # why its token cannot be checked just now
        self.name = name
        self.replay_buffer: ReplayBuffer[Frame | LargeFrame] = ReplayBuffer()
        self.has_overflowed = asyncio.Event()
        self._on_overflow = on_overflow
        self._hold = middleware.charge_to(who.caller).hold(self._overflow)
        self.has_space = asyncio.Event()
        self.has_space.set()
        self._middleware = middleware
        self._binary = "binary" in flags
        self._omits_text = "raw" in flags
        self._reads_all_tags = "tags" in flags
        self._sends_states = "states" in flags
        self._followed: set[str] = set()  # rooms
        self._describing_rooms: weakref.WeakSet[asyncio.Future[Any]] = weakref.WeakSet()  # replies
        self._loop = asyncio.get_running_loop()
        self._has_frames = asyncio.Event()
        self.tasks: set[asyncio.Task[Any]] = set()
        self._by_id: dict[object, asyncio.Task[Any]] = {}
        self._request_bytes = 0  # of the requests that are under way
        self._pending_bytes = 0  # of the messages that wait to be encoded, or for their batch
        self._batch_bytes = 0  # of those. They pause no call, since their batch may wait for it.
        self._large_replies = asyncio.Semaphore(2)
        self._functions = HostFunctions(
            self._send,
            self.has_space.wait,
            sends_releases=bool(name),
            reads_all_tags=self._reads_all_tags,
        )
        self._transfers = OpenTransfers()
        self._ended = False

    def hello(self) -> str:
        params = {"received": self.replay_buffer.received}
        return str(wire.dumps({"jsonrpc": "2.0", "method": "rpc.hello", "params": params}))

    @property
    def has_backlog(self) -> bool:
        return self.replay_buffer.has_unwritten

    def update_backpressure(self) -> None:
        size = self.replay_buffer.size + _FRAME_COST * len(self.replay_buffer)
        size += self._pending_bytes
        if size - self._batch_bytes < _PAUSE_AT:
            self.has_space.set()
        else:
            self.has_space.clear()
        self._hold.add(size - self._hold.size)

    def _overflow(self) -> None:
        self._hold.close()
        self.has_overflowed.set()
        self._on_overflow(self)

    def _encode(self, message: object, size: int) -> Steps[Frame | LargeFrame]:
        try:
            return (yield from frame_of(message, size, attach=self._binary))
        except (
            TypeError,
            ValueError,
            RecursionError,
        ) as error:  # a caller must not be left waiting
            number = message.get("id") if isinstance(message, dict) else None
            return wire.dumps(_failure(number, _FAILED, as_sandroom_error(error)))

    def _post(self, frame: Frame | LargeFrame) -> None:
        if not (self._ended or self.has_overflowed.is_set()):
            self.replay_buffer.put(frame)
            self.update_backpressure()
            self._has_frames.set()

    def _send(self, message: object) -> None:
        """Queues a message at once, which keeps it in order with the others."""
        size = 0 if is_small(message) else run_at_once(size_of(message))
        self._post(run_at_once(self._encode(message, size)))

    def _notify(self, method: str, **params: object) -> None:
        self._send({"jsonrpc": "2.0", "method": method, "params": params})

    async def next_frame(self) -> Frame | LargeFrame:
        while True:
            if not self.name:
                self.replay_buffer.acknowledge(self.replay_buffer.written)
            self.update_backpressure()
            if (frame := self.replay_buffer.take()) is not None:
                return frame
            self._has_frames.clear()
            await self._has_frames.wait()

    async def receive(self, frame: Frame) -> None:
        """If this is cancelled, the frame has had no effect, and has not been counted."""
        try:
            message, attached = await wire.load_message(frame)
        except SandroomError as error:
            self._count_received(frame)
            return self._send(_failure(None, _PARSE_ERROR, error))
        match message:
            case {"method": "rpc.ack", "params": {"received": count}} if self.name:
                with suppress(ValueError):
                    self.replay_buffer.acknowledge(count)
                return self.update_backpressure()
            case list() if any(map(_asks_for_large_reply, message)):
                refusal = InvalidRequestError("A batch cannot read files.", "Send those alone.")
                self._send(_failure(None, _BAD_REQUEST, refusal))
            case [_, *others] if len(others) < MAX_BATCH:
                replies = [
                    self._handle(each, attached, len(frame) // len(message)) for each in message
                ]
                if due := [*filter(None, replies)]:
                    self._track(self._loop.create_task(self._send_replies(due, is_batch=True)))
            case _:
                if reply := self._handle(message, attached, len(frame)):
                    reply.add_done_callback(self._send_reply)
        self._count_received(frame)

    def _count_received(self, frame: Frame) -> None:
        if self.name:
            self.replay_buffer.count(frame)
            if self.replay_buffer.is_ack_due:
                self._has_frames.set()

    def _track(self, task: asyncio.Task[Any]) -> None:
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)

    def _send_reply(self, reply: asyncio.Future[Any]) -> None:
        if is_small(message := reply.result()):
            self._post(run_at_once(self._encode(message, 0)))
            self._follow_room(reply)
        elif not self._ended:
            self._track(self._loop.create_task(self._send_replies([reply], is_batch=False)))

    async def _send_replies(self, replies: list[asyncio.Future[Any]], *, is_batch: bool) -> None:
        size = 0
        try:
            for finished in asyncio.as_completed(map(asyncio.shield, replies)):
                more = await run_in_steps(size_of(await finished))
                size += more
                self._pending_bytes += more
                self._batch_bytes += more * is_batch
                self.update_backpressure()
            messages = [reply.result() for reply in replies]
            frame = await run_in_steps(self._encode(messages if is_batch else messages[0], size))
        finally:
            self._pending_bytes -= size
            self._batch_bytes -= size * is_batch
        self._post(frame)
        for reply in replies:
            self._follow_room(reply)

    def _handle(
        self, message: Any, attached: wire.Attached, size: int
    ) -> asyncio.Future[Any] | None:
        """Handles one request or reply from the client. Gives the future reply, if one is due."""
        reply = self._loop.create_future()
        is_object = isinstance(message, dict) and _is_id(message.get("id"))
        number = message.get("id") if is_object else None
        match message if is_object and message.get("jsonrpc") == "2.0" else None:
            case {"method": "rpc.cancel", "params": {"id": target}} if _is_id(target):
                if task := self._by_id.get(target):
                    task.cancel()
                reply.set_result({"jsonrpc": "2.0", "id": number, "result": None})
            case {"method": str(method)} if method not in METHODS:
                error = NotFoundError(
                    f"There is no method {method!r:.80}.", suggestion(method[:80], METHODS)
                )
                reply.set_result(_failure(number, _NO_METHOD, error))
            case {"method": str()} if self.refusal:
                reply.set_result(_failure(number, _FAILED, self.refusal))
            case {"method": str()} if number is not None and number in self._by_id:
                reply.set_result(
                    _failure(number, _BAD_REQUEST, InvalidRequestError("That id is in use."))
                )
            case {"method": str()} if (
                len(self.tasks) >= MAX_CALLS or self._request_bytes > wire.MAX_MESSAGE
            ):
                reply.set_result(
                    _failure(number, _FAILED, BusyError("Too many calls are under way."))
                )
            case {"method": str(method)}:
                self._start(
                    number, method, wire.Message(message.get("params", {}), attached), size, reply
                )
            case {"result": _} | {"error": _}:
                self._functions.deliver_reply(number, message)
                return None
            case _:
                refusal = InvalidRequestError(
                    f"That is not a JSON-RPC 2.0 request, or a batch of up to {MAX_BATCH}.",
                    'Try {"jsonrpc": "2.0", "id": 1, "method": "list_rooms"}.',
                )
                reply.set_result(_failure(number, _BAD_REQUEST, refusal))
                return reply
        return reply if "id" in message else None

    def _start(
        self,
        number: object,
        method: str,
        request: wire.Message,
        size: int,
        reply: asyncio.Future[Any],
    ) -> None:
        def finish(task: asyncio.Task[Any]) -> None:
            self._by_id.pop(number, None)
            self._request_bytes -= size
            error = _Cancelled("The call was cancelled.") if task.cancelled() else task.exception()
            if isinstance(error, Exception):
                code = _BAD_PARAMS if isinstance(error, InvalidRequestError) else _FAILED
                reply.set_result(_failure(number, code, as_sandroom_error(error)))
            else:
                reply.set_result({"jsonrpc": "2.0", "id": number, "result": task.result()})
                if self._sends_states and table.describes_room(METHODS[method]):
                    self._describing_rooms.add(reply)

        self._request_bytes += size
        self._by_id[number] = task = self._loop.create_task(self._perform(number, method, request))
        task.add_done_callback(finish)
        self._track(task)

    async def _perform(self, number: object, method: str, request: wire.Message) -> Any:
        kind = METHODS[method]
        params = request.value if isinstance(request.value, dict) else {}
        key = params.pop("idempotency_key", None)
        emit = partial(self._send_output, number) if params.pop("stream_output", False) else None
        answer = partial(
            self._middleware.answer,
            self.who,
            kind,
            request,
            emit=emit,
            key=key,
            bind=self._functions.bind,
            transfers=self._transfers,
        )
        if not kind.has_large_reply:
            await self.has_space.wait()
            return await self._for_client(await answer())
        # Otherwise many small requests could all have their large replies in memory at once.
        async with self._large_replies:
            await self.has_space.wait()
            return await answer()

    async def _for_client(self, result: Any) -> Any:
        if not self._reads_all_tags and isinstance(result, dict) and result.get("is_tagged"):
            value = await in_own_thread(partial(with_basic_tags, result["value"]))
            result = result | {"value": value}
        return wire.without_text(result) if self._omits_text else result

    def _send_output(self, number: object, stream: str, data: bytes) -> None:
        self._notify("output", id=number, stream=stream, data=data)

    def _follow_room(self, reply: asyncio.Future[Any]) -> None:
        """Subscribes to the room that a reply describes, if any, once the reply has been sent.

        The room may have changed since it was described: in a batch, for a repeated idempotency
        key, or on the way from a node. The client is then told at once.
        """
        if self._ended or reply not in self._describing_rooms:
            return
        described = reply.result()["result"]
        room, state = described.id, described.state
        if state == "closed":
            return
        self._followed.add(room)
        self._middleware.states.subscribe(room, self._send_state)
        latest = self._middleware.states.latest(room)
        if latest and latest != state:
            self._send_state(room, latest)

    def _send_state(self, room: str, state: State) -> None:
        self._notify("room.state", room=room, state=state)
        if state == "closed":
            self._followed.discard(room)
            self._middleware.states.unsubscribe(room, self._send_state)

    def end(self) -> None:
        """Cancels the session's calls and transfers.

        A host function's call with no answer is left to time out, so its outcome is unknown.
        """
        self._ended = True
        self._functions.end()
        self.replay_buffer = ReplayBuffer()
        self._hold.close()
        self.has_space.set()
        for room in self._followed:
            self._middleware.states.unsubscribe(room, self._send_state)
        for task in self.tasks:
            task.cancel()
        if self._transfers:
            call = partial(self._middleware.call, self.who, rate_limited=False)
            self._track(self._loop.create_task(self._transfers.cancel_all(call)))

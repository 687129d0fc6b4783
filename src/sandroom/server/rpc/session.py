"""One RPC client's calls, and the calls back to its host functions."""

import asyncio
import itertools
import weakref
from contextlib import suppress
from functools import partial
from typing import Any

from sandroom.api import tagged, wire
from sandroom.api.calls import BAD_ARGUMENTS_CODE, BadArguments, shell_words
from sandroom.api.errors import (
    BusyError,
    FunctionError,
    InvalidRequestError,
    NotFoundError,
    SandroomError,
    suggestion,
)
from sandroom.api.operations import table
from sandroom.api.replay_buffer import Frame, ReplayBuffer
from sandroom.api.results import State
from sandroom.api.threads import in_own_thread
from sandroom.server.middleware.calls import Middleware, as_sandroom_error
from sandroom.server.middleware.identities import Identity
from sandroom.server.rpc.open_transfers import OpenTransfers

MAX_CALLS = 1024
MAX_BATCH = 100
# Past the first, no call starts until the client has read. Past the second, the session ends.
_PAUSE_AT, _END_AT = 8 << 20, 192 << 20
_FRAME_COST = 1024
_PARSE_ERROR, _BAD_REQUEST, _NO_METHOD, _BAD_PARAMS, _FAILED = (
    -32700,
    -32600,
    -32601,
    -32602,
    -32000,
)
METHODS = {table.name_of(kind): kind for kind in table.operations()}
_READS = [name for name, kind in METHODS.items() if table.result_type(kind) is bytes]


class _Cancelled(SandroomError):
    code = "cancelled"
    default_hint = "The client asked for that."


def _failure(number: object, code: int, error: SandroomError) -> dict[str, Any]:
    described = {"code": code, "message": error.message, "data": wire.error_to_json(error)}
    return {"jsonrpc": "2.0", "id": number, "error": described}


def _is_id(value: object) -> bool:
    return value is None or type(value) in (str, int)


class Session:
    """With a name, it can be resumed, and its client acknowledges what it has read."""

    def __init__(
        self, middleware: Middleware, who: Identity, name: str, *, binary: bool, sends_states: bool
    ) -> None:
        self.who = who
        self.name = name
        self.replay_buffer = ReplayBuffer()
        self.has_overflowed = False
        self.has_space = asyncio.Event()
        self.has_space.set()
        self._middleware = middleware
        self._binary = binary
        self._sends_states = sends_states
        self._followed: set[str] = set()  # rooms
        self._loop = asyncio.get_running_loop()
        self._has_frames = asyncio.Event()
        self.tasks: set[asyncio.Task[Any]] = set()
        self._by_id: dict[object, asyncio.Task[Any]] = {}
        self._request_bytes = 0  # bytes of the requests that are under way
        self._batch_bytes = 0  # bytes of replies that wait for the rest of their batch
        self._large_replies = asyncio.Semaphore(2)
        self._callbacks: dict[object, asyncio.Future[Any]] = {}
        self._numbers = itertools.count(1)
        self._transfers = OpenTransfers()
        self._ended = False

    def hello(self) -> str:
        params = {"received": self.replay_buffer.received}
        return str(wire.dumps({"jsonrpc": "2.0", "method": "rpc.hello", "params": params}))

    @property
    def _buffered_bytes(self) -> int:
        return self.replay_buffer.size + _FRAME_COST * len(self.replay_buffer)

    def _update_backpressure(self) -> None:
        self.has_space.set() if self._buffered_bytes < _PAUSE_AT else self.has_space.clear()

    def _send(self, message: object) -> None:
        self.has_overflowed |= self._buffered_bytes > _END_AT
        if not (self._ended or self.has_overflowed):
            try:
                frame = wire.dumps(message, attach=self._binary)
            except (TypeError, ValueError) as error:  # a bug, which must not leave a caller waiting
                number = message.get("id") if isinstance(message, dict) else None
                frame = wire.dumps(_failure(number, _FAILED, as_sandroom_error(error)))
            self.replay_buffer.put(frame)
            self._update_backpressure()
            self._has_frames.set()

    def _notify(self, method: str, **params: object) -> None:
        self._send({"jsonrpc": "2.0", "method": method, "params": params})

    async def next_frame(self) -> Frame:
        while True:
            if not self.name:
                self.replay_buffer.acknowledge(self.replay_buffer.written)
            self._update_backpressure()
            if (frame := self.replay_buffer.take()) is not None:
                return frame
            self._has_frames.clear()
            await self._has_frames.wait()

    def receive(self, frame: Frame) -> None:
        try:
            message, attached = wire.read_message(frame)
        except SandroomError as error:
            self._count_received(frame)
            return self._send(_failure(None, _PARSE_ERROR, error))
        match message:
            case {"method": "rpc.ack", "params": {"received": count}} if self.name:
                with suppress(ValueError):
                    self.replay_buffer.acknowledge(count)
                return self._update_backpressure()
            case list() if any(isinstance(m, dict) and m.get("method") in _READS for m in message):
                refusal = InvalidRequestError("A batch cannot read files.", "Send those alone.")
                self._send(_failure(None, _BAD_REQUEST, refusal))
            case [_, *others] if len(others) < MAX_BATCH:
                replies = [
                    self._handle(each, attached, len(frame) // len(message)) for each in message
                ]
                self._track(self._loop.create_task(self._send_batch([*filter(None, replies)])))
            case _:
                if reply := self._handle(message, attached, len(frame)):
                    reply.add_done_callback(lambda done: self._send(done.result()))
        self._count_received(frame)

    def _count_received(self, frame: Frame) -> None:
        if self.name:
            self.replay_buffer.count(frame)
            if self.replay_buffer.is_ack_due:
                self._has_frames.set()

    def _track(self, task: asyncio.Task[Any]) -> None:
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)

    async def _send_batch(self, replies: list[asyncio.Future[Any]]) -> None:
        size = 0
        try:
            for finished in asyncio.as_completed(map(asyncio.shield, replies)):
                size += (more := len(wire.dumps(await finished)))
                self._batch_bytes += more
                self.has_overflowed |= self._batch_bytes > _END_AT
        finally:
            self._batch_bytes -= size
        if replies:
            self._send([reply.result() for reply in replies])

    def _handle(
        self, message: Any, attached: wire.Attached, size: int
    ) -> asyncio.Future[Any] | None:
        """Gives the reply, if one is due."""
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
                if (waiting := self._callbacks.get(number)) and not waiting.done():
                    waiting.set_result(message)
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

        self._request_bytes += size
        self._by_id[number] = task = self._loop.create_task(self._perform(number, method, request))
        task.add_done_callback(finish)
        self._track(task)

    async def _perform(self, number: object, method: str, request: wire.Message) -> Any:
        kind, params = METHODS[method], request.value if isinstance(request.value, dict) else {}
        key, emit = params.pop("idempotency_key", None), None
        if params.pop("stream_output", False):
            emit = lambda name, data: self._notify("output", id=number, stream=name, data=data)  # noqa: E731
        answer = partial(
            self._middleware.answer,
            self.who,
            kind,
            request,
            emit=emit,
            key=key,
            bind=self._bind,
            on_result=self._transfers.note,
        )
        if method not in _READS:
            await self.has_space.wait()
            result = await answer()
            if self._sends_states and table.describes_room(kind) and result["state"] != "closed":
                self._followed.add(result["id"])
                self._middleware.states.subscribe(result["id"], self._send_state)
            return result
        async with (
            self._large_replies
        ):  # or many small requests would all be answered at once, largely
            await self.has_space.wait()
            return await answer()

    def _send_state(self, room: str, state: State) -> None:
        self._notify("room.state", room=room, state=state)
        if state == "closed":
            self._followed.discard(room)
            self._middleware.states.unsubscribe(room, self._send_state)

    def _bind(self, functions: Any) -> None:
        for name, granted in functions.items() if isinstance(functions, dict) else ():
            if isinstance(granted, dict) and isinstance(key := granted.get("function", name), str):
                is_async = bool(granted.pop("is_async", False))
                granted["function"] = self._proxy(key, granted.get("timeout", 60), is_async)

    def _proxy(self, key: str, timeout: float, is_async: bool) -> object:
        """In an isolate, only an async function gives a promise."""

        def call(*args: Any, **kwargs: Any) -> Any:
            timeout_seconds = timeout + 1  # after the room has given up
            params = {"function": key, **tagged.encode({"args": args, "kwargs": kwargs})}
            if words := shell_words.get():
                params["words"] = words
            work = asyncio.wait_for(self._call_back(params), timeout_seconds)
            answer = asyncio.run_coroutine_threadsafe(work, self._loop)
            return answer if is_async else answer.result()

        def release() -> None:
            with suppress(RuntimeError):  # the server has stopped
                self._loop.call_soon_threadsafe(
                    partial(self._notify, "function.release", function=key)
                )

        if is_async:
            call.is_async = True  # type: ignore[attr-defined]  # for a gateway, which passes it on
        if self.name:
            weakref.finalize(call, release).atexit = False
        return call

    async def _call_back(self, params: dict[str, Any]) -> Any:
        number = f"f{next(self._numbers)}"
        self._callbacks[number] = waiting = self._loop.create_future()
        try:
            await self.has_space.wait()
            if self._ended:
                raise FunctionError("The client that granted the function has gone.")
            self._send(
                {"jsonrpc": "2.0", "id": number, "method": "function.call", "params": params}
            )
            match await waiting:
                case {"error": {"message": str(message)} as error}:
                    if error.get("code") == BAD_ARGUMENTS_CODE:
                        raise BadArguments(message)
                    raise FunctionError(message)
                case {"result": _, "is_tagged": True} as reply:
                    return (await in_own_thread(partial(tagged.decode, reply)))["result"]
                case {"result": result}:
                    return result
            raise FunctionError("The client sent a malformed reply.")
        finally:
            del self._callbacks[number]

    def end(self) -> None:
        """A callback with no answer is left to its timeout, so that its outcome is unknown."""
        self._ended, self.replay_buffer = True, ReplayBuffer()
        self.has_overflowed = False
        self.has_space.set()
        for room in self._followed:
            self._middleware.states.unsubscribe(room, self._send_state)
        for task in self.tasks:
            task.cancel()
        if self._transfers:
            call = partial(self._middleware.call, self.who, rate_limited=False)
            self._track(self._loop.create_task(self._transfers.cancel_all(call)))

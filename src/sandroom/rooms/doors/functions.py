"""Host functions. guest/python/_sandroom/host.py and guest/node/host.cjs are the other ends."""

import asyncio
import json
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import msgspec

from sandroom.api import approvals, plain, tagged
from sandroom.api.calls import (
    BAD_ARGUMENTS,
    MAX_REQUEST,
    MAX_RUNNING,
    BadArguments,
    current_key,
    describe_failure,
    is_async,
    new_key,
    refusal,
    shell_words,
)
from sandroom.api.errors import StoreError
from sandroom.api.results import Outcome, PendingCall
from sandroom.api.retries import TOO_MANY_UNKNOWN, UnknownCall, not_repeated, overdue
from sandroom.api.specs import Function
from sandroom.api.threads import start_thread
from sandroom.linux.sockets import AsyncSocket, Server, ready
from sandroom.rooms.linux_room import LinuxRoom

FUNCTIONS_PORT = 31281
_MAX_ITEMS = 100_000
_MAX_CONNECTIONS = 32
_CHECK_TIMEOUT = 60


class _Call(msgspec.Struct):
    name: str
    args: msgspec.Raw
    kwargs: msgspec.Raw
    words: msgspec.Raw = msgspec.Raw()  # only the `host` command sends them
    is_tagged: bool = False
    language: str = "python"  # or "javascript", which gets its values as in an isolate


class _Answer(NamedTuple):
    reply: bytes
    outcome: Outcome = "completed"
    error: str | None = None  # for the audit log


def _failure(message: str, outcome: Outcome = "completed") -> _Answer:
    reply = json.dumps({"error": message}).encode()
    return _Answer(reply, outcome, BAD_ARGUMENTS if outcome == "refused" else message)


def _has_error(answer: _Answer) -> bool:
    return bool(answer.error)


class _Request(NamedTuple):
    """A call, with the line that it came as and the connection that waits for its answer."""

    call: _Call
    line: bytes
    sock: AsyncSocket


def _invoke(function: Callable[..., Any], call: _Call, key: str | None = None) -> _Answer:
    """Decodes the arguments and calls the function. Every failure becomes an error reply."""
    try:
        args = msgspec.convert(plain.decode_value(call.args, call.is_tagged, _MAX_ITEMS), list)
        kwargs = plain.decode_value(call.kwargs, call.is_tagged, _MAX_ITEMS)
        kwargs = msgspec.convert(kwargs, dict[str, Any]) if kwargs != {} else {}
        shell_words.set(
            plain.decode(call.words, dict[str, str], _MAX_ITEMS) if call.words else None
        )
    except plain.MALFORMED:
        problem = "The arguments are malformed, too deep, or have over 100,000 items."
        return _failure(problem, "refused")
    try:
        current_key.set(key)
        value = function(*args, **kwargs)
        value = value.result() if isinstance(value, Future) else value
    except BaseException as error:
        outcome: Outcome = "refused" if isinstance(error, BadArguments) else "completed"
        return _failure(describe_failure(call.name, error), outcome)
    try:
        if call.language == "javascript":
            from sandroom.walls.isolate import values

            return _Answer(values.dumps({"value": values.encode(value)}))
        return _Answer(json.dumps(tagged.encode({"value": value}, takes_records=True)).encode())
    except Exception:  # its own methods run while it is written
        return _failure(f"{call.name} returned something that is not plain data.")


class FunctionDoor:
    """Serves a Linux room's calls to host functions, on a port of the room's loopback."""

    def __init__(self, room: LinuxRoom) -> None:
        self._room = room
        self._calls = room.identity.function_calls
        self._unknown = room.identity.unknown_calls
        # A function that has passed its deadline stays here until it ends.
        self._running: dict[Future[_Answer], tuple[_Request, UnknownCall | None]] = {}

    async def open(self) -> None:
        listener = await self._room.instance.connection.listen(FUNCTIONS_PORT)
        await self._room.close_with_room(Server(listener, self._serve, _MAX_CONNECTIONS).close)
        self._room.env["SANDROOM_FUNCTIONS_PORT"] = str(FUNCTIONS_PORT)
        self._room.env["SANDROOM_FUNCTIONS"] = " ".join(self._room.spec.functions)
        self._room.env["SANDROOM_ASYNC_FUNCTIONS"] = " ".join(
            name
            for name, it in self._room.spec.functions.items()
            if it.approval or is_async(it.function)
        )

    async def _serve(self, sock: AsyncSocket) -> None:
        request = bytearray()
        while data := await sock.receive():
            request += data
            if len(request) > MAX_REQUEST:
                await self._refuse("", "The arguments exceed 4 MiB.")
                return
            if data.endswith(b"\n"):
                await sock.send(await self._answer(bytes(request), sock) + b"\n")
                request.clear()

    async def _refuse(self, name: str, reason: str) -> bytes:
        await self._room.audit.refuse_action("function.denied", "function", name, reason=reason)
        return _failure(reason).reply

    def _refusal(self, name: str) -> str | None:
        if reason := refusal(self._room.spec.functions, self._calls, name):
            return reason
        if len(self._running) >= MAX_RUNNING:
            return f"{MAX_RUNNING} host calls are running already."
        return None

    def _earlier(self, line: bytes) -> UnknownCall | None:
        """Finds the same call, if its caller has given up on it or was told that it is late."""
        for request, running in self._running.values():
            if running and request.line == line and request.sock.has_hung_up():
                return self._unknown.find(line) or running
        return self._unknown.find(line)

    async def _answer(self, line: bytes, sock: AsyncSocket) -> bytes:
        try:
            call = msgspec.json.decode(line, type=_Call)
        except plain.MALFORMED:
            return await self._refuse("", "The call is malformed, or nested too deeply.")
        await self._room.audit.throttle.wait()
        if reason := self._refusal(call.name):
            return await self._refuse(call.name, reason)
        request, granted = _Request(call, line, sock), self._room.spec.functions[call.name]
        earlier = self._earlier(line)
        match earlier and earlier.on_retry(granted):
            case "refuse":
                return await self._refuse(call.name, not_repeated(call.name))
            case "wait" if earlier:
                return (await self._result(request, earlier, granted.timeout)).reply
        if self._unknown.is_full(earlier):
            return await self._refuse(call.name, TOO_MANY_UNKNOWN)
        if granted.approval:
            return await self._once_approved(request, granted)
        return await self._run(request, earlier.key if earlier else new_key())

    async def _once_approved(self, request: _Request, granted: Function) -> bytes:
        """Checks the call, shows it, and runs that same request if it is approved."""
        name, waiting = request.call.name, self._room.identity.approvals
        if not hasattr(granted.function, "show_arguments"):  # nothing could show what these change
            request.call.words = msgspec.Raw()
        if not waiting.has_space(len(request.line)):
            return await self._refuse(name, approvals.TOO_MANY)
        shown: dict[str, Any] = {}

        def check(*args: Any, **kwargs: Any) -> None:
            shown.update(approvals.show(granted, args, kwargs))

        checking = start_thread(partial(_invoke, check, request.call))
        self._running[checking] = request, None
        checked = await self._wait(checking, _CHECK_TIMEOUT)
        checked = checked or _failure(f"The arguments of {name} could not be checked in time.")
        if checked.error:
            await self._refuse(name, checked.error)
            return checked.reply
        size = max(len(request.line), approvals.size_of(shown))
        if not waiting.has_space(size):
            return await self._refuse(name, approvals.TOO_MANY)
        call = PendingCall(
            id=new_key(), name=name, arguments=shown, created=time.time(), room=self._room.id
        )
        answer = waiting.ask(call, size)
        hang_up = asyncio.create_task(ready(request.sock.socket.fileno()))
        self._room.hold()
        try:
            either: list[asyncio.Future[Any]] = [answer, hang_up]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            waiting.withdraw(call.id)
            self._room.release()
            hang_up.cancel()
            await asyncio.wait([hang_up])  # it must let go of the descriptor before that closes
        if not answer.done():
            return _failure(f"{name} was withdrawn before it was approved.").reply
        if not answer.result().is_approved:
            return _failure(approvals.denial(name, answer.result().reason)).reply
        if reason := "The room has ended." if self._room.why_closed else self._refusal(name):
            return await self._refuse(name, reason)
        return await self._run(request, call.id)

    async def _run(self, request: _Request, key: str) -> bytes:
        name = request.call.name
        try:
            settle = self._room.audit.begin_action("function.call", "function", name, key=key)
        except StoreError:
            return _failure("The audit log cannot be written.").reply
        granted = self._room.spec.functions[name]
        self._calls[name] += 1
        self._room.touch()
        try:
            if granted.max_calls is not None:  # a crash must not give a kept room the call back
                await self._room.identity.save()
            future = start_thread(partial(_invoke, granted.function, request.call, key))
        except BaseException:
            settle("refused")
            raise
        started = UnknownCall(key, future, settle, granted.approval, _has_error)
        self._running[future] = request, started
        answer = await self._result(request, started, granted.timeout)
        if answer.outcome == "refused":
            self._calls[name] -= 1
        return answer.reply

    async def _result(self, request: _Request, started: UnknownCall, timeout: float) -> _Answer:
        """Waits for a function. If the code does not get its result, a retry can."""
        answer = None
        try:
            answer = await self._wait(started.future, timeout)
        finally:
            if not answer:
                self._unknown.add(request.line, started._replace(runs_once=True))
            elif request.sock.has_hung_up():
                self._unknown.add(request.line, started)
            else:
                self._unknown.remove(request.line)
            answer = answer or _failure(overdue(request.call.name), "unknown")
            started.settle(answer.outcome, error=answer.error)
        return answer

    async def _wait(self, future: Future[_Answer], timeout: float) -> _Answer | None:
        """Gives None after the timeout.

        This is `asyncio.wait_for` on a shielded future, with fewer turns of the loop.
        """
        loop = asyncio.get_running_loop()
        waiter: asyncio.Future[None] = loop.create_future()

        def wake() -> None:
            if future.done():
                self._running.pop(future, None)
            if not waiter.done():
                waiter.set_result(None)

        def on_done(_: object) -> None:
            with suppress(RuntimeError):  # the loop has closed meanwhile
                loop.call_soon_threadsafe(wake)

        timer = loop.call_later(timeout, wake)
        future.add_done_callback(on_done)
        try:
            await waiter
        finally:
            timer.cancel()
        return future.result() if future.done() else None

"""Host functions. guest/python/_sandroom/host.py and guest/node/host.cjs are the other ends."""

import asyncio
import json
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from sandroom.api import plain, tagged
from sandroom.api.calls import (
    BAD_ARGUMENTS,
    MAX_REQUEST,
    MAX_RUNNING,
    BadArguments,
    describe_failure,
    is_async,
    refusal,
    shell_words,
)
from sandroom.api.errors import StoreError
from sandroom.api.results import Outcome
from sandroom.api.specs import Function
from sandroom.api.threads import start_thread
from sandroom.linux.sockets import AsyncSocket, Server
from sandroom.rooms.linux_room import LinuxRoom

FUNCTIONS_PORT = 31281
_MAX_ITEMS = 100_000
_MAX_CONNECTIONS = 32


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


def _invoke(granted: Function, call: _Call) -> _Answer:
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
        value = granted.function(*args, **kwargs)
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
        self._running = 0

    async def open(self) -> None:
        listener = await self._room.instance.connection.listen(FUNCTIONS_PORT)
        await self._room.close_with_room(Server(listener, self._serve, _MAX_CONNECTIONS).close)
        self._room.env["SANDROOM_FUNCTIONS_PORT"] = str(FUNCTIONS_PORT)
        self._room.env["SANDROOM_FUNCTIONS"] = " ".join(self._room.spec.functions)
        self._room.env["SANDROOM_ASYNC_FUNCTIONS"] = " ".join(
            name for name, it in self._room.spec.functions.items() if is_async(it.function)
        )

    async def _serve(self, sock: AsyncSocket) -> None:
        request = bytearray()
        while data := await sock.receive():
            request += data
            if len(request) > MAX_REQUEST:
                await self._refuse("", "The arguments exceed 4 MiB.")
                return
            if data.endswith(b"\n"):
                await sock.send(await self._answer(bytes(request)) + b"\n")
                request.clear()

    async def _refuse(self, name: str, reason: str) -> bytes:
        await self._room.audit.refuse_action("function.denied", "function", name, reason=reason)
        return _failure(reason).reply

    async def _answer(self, request: bytes) -> bytes:
        try:
            call = msgspec.json.decode(request, type=_Call)
        except plain.MALFORMED:
            return await self._refuse("", "The call is malformed, or nested too deeply.")
        await self._room.audit.throttle.wait()
        name = call.name
        if reason := refusal(self._room.spec.functions, self._calls, name):
            return await self._refuse(name, reason)
        if self._running >= MAX_RUNNING:
            return await self._refuse(name, f"{MAX_RUNNING} host calls are running already.")
        try:
            settle = self._room.audit.begin_action("function.call", "function", name)
        except StoreError:
            return _failure("The audit log cannot be written.").reply
        granted = self._room.spec.functions[name]
        self._calls[name] += 1
        self._room.touch()
        answer = None
        try:
            if granted.max_calls is not None:  # a crash must not give a kept room the call back
                await self._room.identity.save()
            answer = await self._in_thread(granted, call)
        finally:
            answer = answer or _failure(f"{name} did not return in time.", "unknown")
            settle(answer.outcome, error=answer.error)
        if answer.outcome == "refused":
            self._calls[name] -= 1
        return answer.reply

    async def _in_thread(self, granted: Function, call: _Call) -> _Answer | None:
        """Gives None after the function's timeout. It then still counts as running, until it ends.

        This is `asyncio.wait_for` on a shielded future, with fewer turns of the loop.
        """
        loop = asyncio.get_running_loop()
        waiter: asyncio.Future[_Answer | None] = loop.create_future()

        def wake(answer: _Answer | None) -> None:
            if not waiter.done():
                waiter.set_result(answer)

        def returned(answer: _Answer | None) -> None:
            self._running -= 1
            wake(answer)

        def work() -> None:
            answer = None
            try:
                answer = _invoke(granted, call)
            finally:
                with suppress(RuntimeError):  # the loop has closed meanwhile
                    loop.call_soon_threadsafe(returned, answer)

        timer = loop.call_later(granted.timeout, wake, None)
        try:
            start_thread(work)
            self._running += 1
            return await waiter
        finally:
            timer.cancel()

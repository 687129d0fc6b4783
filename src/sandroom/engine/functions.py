"""Host functions. guest/python/_sandroom/host.py is the other end."""

import asyncio
import json
from collections import Counter
from collections.abc import Awaitable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import msgspec

from sandroom.engine.linux_room import LinuxRoom
from sandroom.linux.sockets import Server, Wire
from sandroom.model import plain
from sandroom.model.calls import MAX_REQUEST, MAX_RUNNING, describe_failure, refusal
from sandroom.model.errors import StoreError
from sandroom.model.specs import Function
from sandroom.model.threads import start_thread

FUNCTIONS_PORT = 31281
_MAX_ITEMS = 100_000
_MAX_CONNECTIONS = 32


class _Call(msgspec.Struct):
    name: str
    args: msgspec.Raw
    kwargs: msgspec.Raw


def _failure(message: str) -> tuple[bytes, str | None]:
    return json.dumps({"error": message}).encode(), message


def _invoke(granted: Function, call: _Call) -> tuple[bytes, str | None]:
    """(the reply, the error in it). It never raises."""
    try:
        args = plain.decode(call.args, list[Any], _MAX_ITEMS)
        kwargs = plain.decode(call.kwargs, dict[str, Any], _MAX_ITEMS)
    except plain.MALFORMED:
        return _failure("The arguments are malformed, too deep, or have over 100,000 items.")
    try:
        value = granted.function(*args, **kwargs)
        value = value.result() if isinstance(value, Future) else value
    except BaseException as error:
        return _failure(describe_failure(call.name, granted, args, kwargs, error))
    try:
        return json.dumps({"value": value}, allow_nan=False).encode(), None
    except (TypeError, ValueError, RecursionError):
        return _failure(f"{call.name} returned something that is not plain data.")


class FunctionDoor:
    def __init__(self, room: LinuxRoom, granted: Mapping[str, Function]) -> None:
        self._room = room
        self._granted = granted
        self._calls: Counter[str] = Counter()
        self._running = 0

    async def open(self) -> None:
        listener = await self._room.chamber.connection.listen(FUNCTIONS_PORT)
        await self._room.own(Server(listener, self._serve, _MAX_CONNECTIONS).close)
        self._room.env["SANDROOM_FUNCTIONS_PORT"] = str(FUNCTIONS_PORT)
        self._room.env["SANDROOM_FUNCTIONS"] = " ".join(self._granted)

    async def _serve(self, wire: Wire) -> None:
        request = bytearray()
        while data := await wire.receive():
            request += data
            if len(request) > MAX_REQUEST:
                await self._refuse("", "The arguments exceed 4 MiB.")
                return
            if data.endswith(b"\n"):
                await wire.send(await self._answer(bytes(request)) + b"\n")
                request.clear()

    async def _refuse(self, name: str, reason: str) -> bytes:
        await self._room.audit.refuse_action("function.denied", "function", name, reason=reason)
        return _failure(reason)[0]

    async def _answer(self, request: bytes) -> bytes:
        try:
            call = msgspec.json.decode(request, type=_Call)
        except plain.MALFORMED:
            return await self._refuse("", "The call is malformed, or nested too deeply.")
        await self._room.audit.pace.wait()
        name = call.name
        if reason := refusal(self._granted, self._calls, name):
            return await self._refuse(name, reason)
        if self._running >= MAX_RUNNING:
            return await self._refuse(name, f"{MAX_RUNNING} host calls are running already.")
        try:
            settle = self._room.audit.begin_action("function.call", "function", name)
        except StoreError:
            return _failure("The audit log cannot be written.")[0]
        granted = self._granted[name]
        self._calls[name] += 1
        self._room.touch()
        outcome, (reply, error) = "unknown", _failure(f"{name} did not return in time.")
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(granted.timeout):
                    reply, error = await self._in_thread(granted, call)
                outcome = "completed"
        finally:
            settle(outcome, error=error)
        return reply

    def _in_thread(self, granted: Function, call: _Call) -> Awaitable[tuple[bytes, str | None]]:
        running = asyncio.wrap_future(start_thread(lambda: _invoke(granted, call)))
        self._running += 1
        running.add_done_callback(self._returned)
        return asyncio.shield(running)  # one that has timed out still counts as running

    def _returned(self, _: object) -> None:
        self._running -= 1

"""Host functions. guest/python/_sandroom/host.py is the other end."""

import asyncio
import inspect
import json
import logging
import threading
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from sandroom.engine.room import LiveRoom
from sandroom.linux.sockets import Server, Wire
from sandroom.model import plain
from sandroom.model.errors import FunctionError, StoreError
from sandroom.model.specs import Function

FUNCTIONS_PORT = 31281
MAX_REQUEST = 4 << 20
_MAX_ITEMS = 100_000
_MAX_CONNECTIONS = 32
_MAX_RUNNING = 16
_log = logging.getLogger("sandroom")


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
    except FunctionError as error:
        return _failure(error.message)
    except BaseException as error:
        try:
            inspect.signature(granted.function).bind(*args, **kwargs)
        except TypeError as mismatch:
            return _failure(f"{call.name}: {mismatch}")
        except ValueError:  # a built-in with no signature
            pass
        _log.info("Host function %s raised", call.name, exc_info=True)
        return _failure(f"{call.name} raised {type(error).__name__} on the host.")
    try:
        return json.dumps({"value": value}, allow_nan=False).encode(), None
    except (TypeError, ValueError, RecursionError):
        return _failure(f"{call.name} returned something that is not plain data.")


class FunctionDoor:
    def __init__(self, room: LiveRoom, granted: Mapping[str, Function]) -> None:
        self._room = room
        self._granted = granted
        self._calls: Counter[str] = Counter()
        self._running = 0

    async def open(self) -> None:
        listener = await self._room.chamber.connection.open_socket(listen_on=FUNCTIONS_PORT)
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
        if not (granted := self._granted.get(name)):
            known = ", ".join(self._granted)
            return await self._refuse(name, f"{name[:100]!r} was not granted. Granted: {known}.")
        if granted.max_calls is not None and self._calls[name] >= granted.max_calls:
            return await self._refuse(
                name, f"{name} has used its max_calls of {granted.max_calls}."
            )
        if self._running >= _MAX_RUNNING:
            return await self._refuse(name, f"{_MAX_RUNNING} host calls are running already.")
        try:
            settle = self._room.audit.begin_action("function.call", "function", name)
        except StoreError:
            return _failure("The audit log cannot be written.")[0]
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

    def _in_thread(
        self, granted: Function, call: _Call
    ) -> asyncio.Future[tuple[bytes, str | None]]:
        """A daemon thread, so that a function that hangs holds up neither other rooms nor exit."""
        loop = asyncio.get_running_loop()
        done: asyncio.Future[tuple[bytes, str | None]] = loop.create_future()

        def finish(answer: tuple[bytes, str | None]) -> None:
            self._running -= 1
            if not done.done():
                done.set_result(answer)

        def work() -> None:
            answer = _invoke(granted, call)
            with suppress(RuntimeError):  # the engine has shut down
                loop.call_soon_threadsafe(finish, answer)

        threading.Thread(target=work, name="sandroom-function", daemon=True).start()
        self._running += 1
        return done

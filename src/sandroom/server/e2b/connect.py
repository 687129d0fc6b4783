"""The Connect protocol with its JSON codec, in which the SDKs ask for processes and files."""

import asyncio
import struct
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response

from sandroom.api import wire
from sandroom.api.errors import (
    InvalidRequestError,
    SandroomError,
    TooLargeError,
    WaitTimeoutError,
)
from sandroom.api.slices import give_way
from sandroom.server.e2b.fields import parse
from sandroom.server.e2b.messages import encode, text_of
from sandroom.server.e2b.sandbox import AuthorizedSandbox, unsupported
from sandroom.server.http.replies import Streamed, Write, read_up_to
from sandroom.server.middleware.calls import as_sandroom_error

T = TypeVar("T")
Message = dict[str, Any]
SendMessage = Callable[[Message], Awaitable[None]]
STREAM = "application/connect+json"
_HEAD = struct.Struct(">BI")
_LAST = 2
_KEEPALIVE = 30
_SMALL_FRAME = 4096
_CODES = {
    400: "invalid_argument",
    401: "unauthenticated",
    403: "permission_denied",
    404: "not_found",
    408: "deadline_exceeded",
    410: "unavailable",
    413: "invalid_argument",
    429: "resource_exhausted",
    500: "internal",
    503: "unavailable",
}
_NAMED_CODES = {
    "file_exists": "already_exists",
    "unsupported": "unimplemented",
    "is_a_directory": "invalid_argument",
    "not_a_directory": "invalid_argument",
}


def described(error: SandroomError) -> Message:
    code = _NAMED_CODES.get(error.code) or _CODES.get(error.status, "failed_precondition")
    return {"code": code, "message": text_of(error)}


def _frame(message: Message, flags: int = 0) -> bytes:
    data = encode(message)
    return _HEAD.pack(flags, len(data)) + data


def end_frame(error: SandroomError | None = None) -> bytes:
    return _frame({"error": described(error)} if error else {}, _LAST)


def deadline_of(request: Request) -> float | None:
    stated = request.headers.get("connect-timeout-ms", "0")
    if not (stated.isascii() and stated.isdigit() and len(stated) <= 10):
        raise InvalidRequestError("Connect-Timeout-Ms is not a number of milliseconds.")
    return int(stated) / 1000 or None


def split_frames(unread: bytearray) -> list[bytes]:
    """Removes the complete frames from the buffer, and gives their payloads."""
    frames = []
    while len(unread) >= _HEAD.size:
        flags, size = _HEAD.unpack_from(unread)
        if flags:
            raise unsupported("compressed messages")
        if size > wire.MAX_JSON:
            raise TooLargeError(f"A message is larger than {wire.MAX_JSON >> 20} MiB.")
        if len(unread) < (end := _HEAD.size + size):
            break
        frames.append(bytes(unread[_HEAD.size : end]))
        del unread[:end]
    return frames


async def received(request: Request, kind: type[T]) -> AsyncIterator[T]:
    unread, more = bytearray(), True
    while more:
        data, more = await read_up_to(request, 1)
        unread += data
        for frame in split_frames(unread):
            yield parse(await wire.load(frame), kind)
    if unread:
        raise InvalidRequestError("The last message is cut short.")


async def only_message(request: Request, kind: type[T]) -> T:
    found: list[T] = []
    async for message in received(request, kind):
        found.append(message)
        if len(found) > 1:
            break
    if len(found) != 1:
        raise InvalidRequestError("This call takes one message.")
    return found[0]


def single(message: Message) -> Response:
    return Response(_frame(message) + end_frame(), media_type=STREAM)


def stream(
    sandbox: AuthorizedSandbox,
    work: Callable[[SendMessage], Awaitable[None]],
    keepalive: Message,
    seconds: float | None,
) -> Response:
    """Streams the messages that `work` sends, for at most `seconds`.

    Each keepalive also checks the access token again.
    """

    async def produce(write: Write) -> bytes:
        async def keep_alive() -> None:
            try:
                while True:
                    await sandbox.check_again()
                    await write(_frame(keepalive))
                    await asyncio.sleep(_KEEPALIVE)
            except SandroomError as error:
                reasons.append(error)
                limit.reschedule(0)

        async def send(message: Message) -> None:
            await write(frame := _frame(message))
            if len(frame) > _SMALL_FRAME:
                await give_way()

        loop, keepalives = asyncio.get_running_loop(), []
        reasons: list[SandroomError] = [WaitTimeoutError("The call's time is up.", "Raise it.")]
        timer = loop.call_later(
            _KEEPALIVE, lambda: keepalives.append(loop.create_task(keep_alive()))
        )
        try:
            async with asyncio.timeout(seconds) as limit:
                await work(send)
        except Exception as error:
            return end_frame(
                reasons[-1] if type(error) is TimeoutError else as_sandroom_error(error)
            )
        finally:
            timer.cancel()
            for task in keepalives:
                task.cancel()
        return end_frame()

    return Streamed(STREAM, produce)

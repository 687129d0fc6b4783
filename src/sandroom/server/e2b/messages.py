"""What the three protocols share: JSON bodies, times, users and streamed replies."""

import base64
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sandroom.model import wire
from sandroom.model.errors import InvalidRequestError, SandroomError
from sandroom.server.replies import read_body, while_connected

T = TypeVar("T")
Write = Callable[[bytes], Awaitable[None]]


async def body_of(request: Request, kind: type[T]) -> T:
    parsed: T = wire.convert(wire.loads(await read_body(request) or b"{}") or {}, kind)
    return parsed


def encode(value: object) -> bytes:
    text = wire.dumps(value)
    assert isinstance(text, str)
    return text.encode()


def text_of(error: SandroomError) -> str:
    return f"{error.message} {error.hint}"


def stamp(seconds: float) -> str:
    """A file's time is the room's word, so it can be anything."""
    moment = datetime.fromtimestamp(seconds if 0 <= seconds < 2e11 else 0, UTC)
    return moment.isoformat(timespec="microseconds").replace("+00:00", "Z")


def user_of(request: Request) -> str | None:
    """None for the template's own."""
    scheme, _, encoded = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return request.query_params.get("username") or None
    try:
        return base64.b64decode(encoded).decode().partition(":")[0] or None
    except ValueError:
        raise InvalidRequestError("The user in the Authorization header is malformed.") from None


class Streamed(Response):
    """Lighter than Starlette's, which starts two tasks for every reply.

    `produce` writes as it goes, and gives the last bytes. It is cancelled if the client leaves.
    Nothing is sent before its first write, so an early error is an ordinary reply.
    """

    def __init__(self, media_type: str, produce: Callable[[Write], Awaitable[bytes]]) -> None:
        self._head = [(b"content-type", media_type.encode())]
        self._produce = produce

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = False

        async def write(data: bytes, more: bool = True) -> None:
            nonlocal started
            if not started:
                started = True
                await send({"type": "http.response.start", "status": 200, "headers": self._head})
            await send({"type": "http.response.body", "body": data, "more_body": more})

        await write(await while_connected(Request(scope, receive), self._produce(write)), False)

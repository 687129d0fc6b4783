"""What E2B's three protocols share: JSON bodies, times and users."""

import base64
from datetime import UTC, datetime
from typing import TypeVar

from starlette.requests import Request

from sandroom.api import wire
from sandroom.api.errors import InvalidRequestError, SandroomError
from sandroom.server.e2b.fields import parse
from sandroom.server.http.replies import read_body

T = TypeVar("T")
TRAFFIC_TOKEN = "e2b-traffic-access-token"


async def body_of(request: Request, kind: type[T]) -> T:
    return parse(await wire.load(await read_body(request) or b"{}") or {}, kind)


def encode(value: object) -> bytes:
    text = wire.dumps(value)
    assert isinstance(text, str)
    return text.encode()


def text_of(error: SandroomError) -> str:
    return f"{error.message} {error.hint}"


def timestamp(seconds: float) -> str:
    """Formats a time as RFC 3339. A file's time comes from the room, so it can be anything."""
    moment = datetime.fromtimestamp(seconds if 0 <= seconds < 2e11 else 0, UTC)
    return moment.isoformat(timespec="microseconds").replace("+00:00", "Z")


def user_of(request: Request) -> str | None:
    """Gives the user that the request names, or None for the template's own."""
    scheme, _, encoded = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "basic" or "signature" in request.query_params:  # which covers its user
        return request.query_params.get("username") or None
    try:
        return base64.b64decode(encoded).decode().partition(":")[0] or None
    except ValueError:
        raise InvalidRequestError("The user in the Authorization header is malformed.") from None

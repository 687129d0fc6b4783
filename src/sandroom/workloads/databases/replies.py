"""What a driver says, with no I/O. SQL can take a driver over, so all of it is hostile."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from sandroom.api import plain
from sandroom.api.database_values import check_form
from sandroom.api.databases import Page
from sandroom.api.errors import InvalidRequestError
from sandroom.api.slices import run_in_steps
from sandroom.api.threads import in_own_thread

T = TypeVar("T")
Text = Annotated[str, Meta(max_length=4000)]
_MAX_ITEMS = 2_000_000
_BESIDE_ROWS = 1 << 20  # the columns' names and types, or an error


class Malformed(Exception):
    """The room sent something that the driver never would."""


class Failure(Struct):
    sqlstate: Annotated[str, Meta(pattern=r"^[0-9A-Z]{5}\Z")]
    message: Text
    hint: Text


class Reply(Struct):
    id: int
    result: msgspec.Raw
    error: Failure | None = None
    is_lost: bool = False  # the connection, with its transaction
    in_transaction: bool = False
    has_more: bool = False


class DataState(Struct):
    """What the driver reports once it has flushed its data for a fork."""

    stamp: Annotated[str, Meta(max_length=65536)] | None  # the same while the data is
    unlogged: Annotated[list[Text], Meta(max_length=10)] = []


class ReplyReader:
    """Splits the driver's output into replies. It holds at most one incomplete line."""

    def __init__(self, page_size: int) -> None:
        self._longest = page_size + _BESIDE_ROWS
        self._line = bytearray()

    def feed(self, data: bytes) -> Iterator[Reply]:
        for index, piece in enumerate(data.split(b"\n")):
            if index:
                line, self._line = self._line, bytearray()
                try:
                    reply = msgspec.json.decode(line, type=Reply)
                except plain.MALFORMED:
                    raise Malformed from None
                yield reply
            if len(self._line) + len(piece) > self._longest:
                raise Malformed
            self._line += piece


def _check_rows(page: Page) -> None:
    if not {len(page.types), *(len(row) for row in page.rows)} <= {len(page.columns)}:
        raise Malformed
    check_form(page.rows, depth=-1)


def read_result(reply: Reply, kind: type[T]) -> T:
    try:
        result = plain.decode(reply.result, kind, _MAX_ITEMS)
        if isinstance(result, Page):
            _check_rows(result)
    except plain.MALFORMED:
        raise Malformed from None
    return result


async def read_large_result(reply: Reply, kind: type[T]) -> T:
    """Like `read_result`, but it lets the event loop run meanwhile."""
    if len(reply.result) <= plain.QUICK_TO_READ:
        return read_result(reply, kind)
    from sandroom.api import wire

    try:
        fields = await run_in_steps(plain.decode_in_steps(reply.result, _MAX_ITEMS))
        result: T = await run_in_steps(wire.convert_in_steps(fields, kind))
        if isinstance(result, Page):
            await in_own_thread(partial(_check_rows, result))
    except (*plain.MALFORMED, InvalidRequestError):
        raise Malformed from None
    return result

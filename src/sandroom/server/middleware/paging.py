"""Lists, a page at a time. A cursor holds an item's key, so that changes do not shift pages."""

import base64
import functools
import json
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace

from sandroom.api import wire
from sandroom.api.errors import InvalidRequestError
from sandroom.api.metering import StorageUsage
from sandroom.api.operations import logs as ops
from sandroom.api.operations.base import Operation, Time
from sandroom.api.results import FileInfo, ProcessInfo
from sandroom.api.volumes import KeptVolumesInfo

_MAX_RECORDS = 10_000  # in a page that is read from the store


class Paging(Struct, frozen=True):
    cursor: Annotated[str, Meta(max_length=32768)] | None = None
    page_size: Annotated[int, Meta(ge=1, le=1_000_000)] = 1000


class _Cursor(Struct, array_like=True):
    key: tuple[Time, list[str]]
    seen: Annotated[int, Meta(ge=0, le=2**31)]  # how many items with that key were sent


def _key(op: Operation[Any], item: Any) -> tuple[float, list[str]]:
    """Gives the key by which an item of the operation's list is sorted."""
    if isinstance(op, ops.ListRecords):
        return (op.since if op.is_summed else item.time), []
    if isinstance(item, FileInfo):
        return 0, item.name.split("/")
    if isinstance(item, StorageUsage):
        return 0, [item.tenant]
    if isinstance(item, KeptVolumesInfo):
        return 0, [item.project]
    if isinstance(item, ProcessInfo):
        return (int(item.id[1:]) if item.id[1:].isdecimal() else 0), []  # the entrypoint is first
    return getattr(item, "created", 0), [item.id, getattr(item, "name", None) or ""]


def _read_cursor(text: str) -> _Cursor:
    try:
        cursor: _Cursor = wire.convert(wire.loads(base64.urlsafe_b64decode(text)), _Cursor)
    except ValueError:
        raise InvalidRequestError("That is no cursor.", "Pass the `next` of a page.") from None
    return cursor


async def page_of(
    call: Callable[[Any], Awaitable[Any]], op: Operation[Any], paging: Paging
) -> dict[str, Any]:
    """Runs a listing operation, and gives one page of its items with the next page's cursor."""
    start = _read_cursor(paging.cursor) if paging.cursor else _Cursor((0, []), 0)
    size = paging.page_size
    if isinstance(op, ops.ListRecords):
        if start.seen > _MAX_RECORDS * (100 if op.is_summed else 1):
            raise InvalidRequestError("That cursor is too far in.", "Narrow the list with `since`.")
        size = min(size, _MAX_RECORDS)
        op = replace(op, since=max(op.since, start.key[0]), first=start.seen + size + 1)
        if paging.cursor:
            op = op.for_later_page()
    key = functools.partial(_key, op)
    ahead = sorted((item for item in await call(op) if key(item) >= start.key), key=key)
    begin = sum(key(item) == start.key for item in ahead[: start.seen])
    end = begin + size
    following = None
    if len(ahead) > end:
        last = key(ahead[end - 1])
        position = [last, sum(key(item) == last for item in ahead[:end])]
        following = base64.urlsafe_b64encode(json.dumps(position).encode()).decode()
    return {"items": wire.plain(ahead[begin:end]), "next": following}

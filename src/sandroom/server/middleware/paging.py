"""Lists, a page at a time. A cursor holds an item's key, so that changes do not shift pages."""

import base64
import bisect
import functools
import json
import os
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace

from sandroom.api import wire
from sandroom.api.errors import InvalidRequestError
from sandroom.api.metering import StorageUsage
from sandroom.api.operations import logs as ops
from sandroom.api.operations.base import Operation
from sandroom.api.results import FileInfo, ProcessInfo
from sandroom.api.slices import sorted_in_slices
from sandroom.api.specs import tree_order
from sandroom.api.volumes import KeptVolumesInfo
from sandroom.server.middleware.identities import Identity
from sandroom.server.middleware.remainders import Remainder, Remainders, remainder_of

_MAX_RECORDS = 10_000  # in a page that is read from the store


class Paging(Struct, frozen=True):
    cursor: Annotated[str, Meta(max_length=32768)] | None = None
    page_size: Annotated[int, Meta(ge=1, le=1_000_000)] = 1000


class _Cursor(Struct, array_like=True):
    key: tuple[Annotated[float, Meta(ge=-ops.END_OF_TIME, le=ops.END_OF_TIME)], str]
    seen: Annotated[int, Meta(ge=0, le=2**31)]  # how many items with that key were sent
    nonce: str = ""  # tells it from the cursor of another client's list, which may be older


def _key(op: Operation[Any], item: Any) -> tuple[float, str]:
    """Gives the key by which an item of the operation's list is sorted."""
    if isinstance(item, FileInfo):
        return 0, tree_order(item.name)
    if isinstance(op, ops.ListRecords):
        return op.key_of(item), ""
    if isinstance(item, StorageUsage):
        return 0, item.tenant
    if isinstance(item, KeptVolumesInfo):
        return 0, item.project
    if isinstance(item, ProcessInfo):
        return (int(item.id[1:]) if item.id[1:].isdecimal() else 0), ""  # the entrypoint is first
    return getattr(item, "created", 0), f"{item.id}\0{getattr(item, 'name', None) or ''}"


def _size_of(item: Any) -> int:
    """About the bytes that an item holds. Only a file has long text that nothing else keeps."""
    if isinstance(item, FileInfo):
        return 300 + len(item.name) + len(item.path) + len(item.target or "")
    return 2000


def _read_cursor(text: str) -> _Cursor:
    try:
        cursor: _Cursor = wire.convert(wire.loads(base64.urlsafe_b64decode(text)), _Cursor)
    except ValueError:
        raise InvalidRequestError("That is no cursor.", "Pass the `next` of a page.") from None
    return cursor


async def _list_from(
    call: Callable[[Any], Awaitable[Any]], op: Operation[Any], start: _Cursor
) -> Remainder:
    key = functools.partial(_key, op)
    items = await sorted_in_slices(await call(op), key)
    first_tie = bisect.bisect_left(items, start.key, key=key)
    begin = min(first_tie + start.seen, bisect.bisect_right(items, start.key, key=key))
    return await remainder_of(items[begin:], _size_of)


def _cursor_after(page: list[Any], op: Operation[Any], start: _Cursor) -> str:
    key = functools.partial(_key, op)
    last = key(page[-1])
    seen = len(page) - bisect.bisect_left(page, last, key=key)
    position = [last, seen + start.seen if last == start.key else seen, os.urandom(8).hex()]
    return base64.urlsafe_b64encode(json.dumps(position).encode()).decode()


async def page_of(
    call: Callable[[Any], Awaitable[Any]],
    op: Operation[Any],
    paging: Paging,
    who: Identity,
    remainders: Remainders,
) -> dict[str, Any]:
    """Gives one page of a listing operation's items, with the next page's cursor.

    The store gives records a page at a time. Any other list is made whole, and its rest is kept.
    """
    start = _read_cursor(paging.cursor) if paging.cursor else _Cursor((-ops.END_OF_TIME, ""), 0)
    size = paging.page_size
    if isinstance(op, ops.ListRecords):
        if start.seen > _MAX_RECORDS * (100 if isinstance(op, ops.ListUsage) else 1):
            raise InvalidRequestError("That cursor is too far in.", "Narrow the list with `since`.")
        size = min(size, _MAX_RECORDS)
        op = replace(op, first=start.seen + size + 1)
        if paging.cursor:
            op = op.continued_at(start.key[0])
    rest = remainders.take(who, op, paging.cursor) or await _list_from(call, op, start)
    page = rest.next_page(size)
    following = _cursor_after(page, op, start) if rest.items else None
    if following and not isinstance(op, ops.ListRecords):
        remainders.keep(who, op, following, rest)
    return {"items": page, "next": following}

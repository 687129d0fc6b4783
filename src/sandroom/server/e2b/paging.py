"""The queries and pages of E2B's lists."""

import os
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response

from sandroom.api.slices import sorted_in_slices
from sandroom.server.e2b.fields import parse
from sandroom.server.http.replies import json_reply
from sandroom.server.middleware.identities import Identity
from sandroom.server.middleware.remainders import Remainder, Remainders

T = TypeVar("T")
_ROW_SIZE = 4000  # bytes, about


class Paging(Struct, kw_only=True, rename="camel"):
    order: Literal["asc", "desc"] = "desc"
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100
    next_token: Annotated[str, Meta(pattern=r"^[0-9]{1,12}\.[0-9]{1,20}_")] | None = None


class Row(NamedTuple):
    created: float
    id: str
    shown: dict[str, Any]


def query_of(request: Request, kind: type[T]) -> T:
    params = dict(request.query_params)
    if states := request.query_params.getlist("state"):
        params["state"] = ",".join(states)
    return parse(params, kind, strict=False)


async def _rows_ahead(rows: list[Row], query: Paging) -> Remainder:
    rows = await sorted_in_slices(rows, lambda row: row[:2])
    if is_descending := query.order == "desc":
        rows.reverse()
    if query.next_token:
        created, _, name = query.next_token.partition("~")[0].partition("_")
        last = (float(created), name)
        rows = [row for row in rows if (row[:2] < last if is_descending else row[:2] > last)]
    return Remainder(rows, len(rows) * _ROW_SIZE)


async def page_of(
    list_rows: Callable[[], Awaitable[list[Row]]],
    query: Paging,
    who: Identity,
    remainders: Remainders,
) -> Response:
    """Replies with one page. Its token names the last row, so changes do not shift pages."""
    whole = replace(query, limit=1, next_token=None)  # what all pages of one list have in common
    rest = remainders.take(who, whole, query.next_token)
    rest = rest or await _rows_ahead(await list_rows(), query)
    page, more = rest.next_page(query.limit), {}
    if rest.items:
        more["X-Next-Token"] = token = f"{page[-1].created!r}_{page[-1].id}~{os.urandom(8).hex()}"
        remainders.keep(who, whole, token, rest)
    return json_reply([row.shown for row in page], headers=more)

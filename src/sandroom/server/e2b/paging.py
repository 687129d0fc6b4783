"""The queries and pages of E2B's lists."""

from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response

from sandroom.server.e2b.fields import parse
from sandroom.server.http.replies import json_reply

T = TypeVar("T")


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


def page_of(rows: list[Row], query: Paging) -> Response:
    """Replies with one page. Its token names the last row, so changes do not shift pages."""
    is_descending = query.order == "desc"
    rows.sort(key=lambda row: row[:2], reverse=is_descending)
    if query.next_token:
        created, _, name = query.next_token.partition("_")
        last = (float(created), name)
        rows = [row for row in rows if (row[:2] < last if is_descending else row[:2] > last)]
    page = rows[: query.limit]
    more = {"X-Next-Token": f"{page[-1].created!r}_{page[-1].id}"} if rows != page else {}
    return json_reply([row.shown for row in page], headers=more)

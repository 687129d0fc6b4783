"""A REST route for each operation."""

from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from sandroom.api import wire
from sandroom.api.errors import InvalidRequestError, StoreError
from sandroom.api.operations import snapshots as ops
from sandroom.api.operations import table
from sandroom.api.operations.base import MAX_COUNT, Count, Operation
from sandroom.api.results import Cell, Result
from sandroom.api.transfers import Call, Download, Upload
from sandroom.server.http.events import NDJSON, event_stream
from sandroom.server.http.replies import (
    BYTES,
    Streamed,
    Write,
    bytes_reply,
    file_reply,
    json_reply,
    read_body,
    read_up_to,
    token_of,
    while_connected,
)
from sandroom.server.middleware.calls import Middleware
from sandroom.server.middleware.identities import Identity

Kind = type[Operation[Any]]
# A route that streams a file makes the transfer itself.
TRANSFER_FIELDS = ("transfer", "part", "more", "limit")
_CHUNK = 2 << 20
# Uploads refuse these headers. Ignoring one would change what is stored, or whether it is.
_UPLOAD_HEADERS = ("Content-Encoding", "Content-Range", "If-Match", "If-None-Match")


def success_status(kind: Kind) -> int:
    if table.result_type(kind) is type(None):
        return 204
    return kind.status


def takes_json(kind: Kind) -> bool:
    return kind.route.startswith(("POST", "PUT")) and not kind.has_raw_body


def streams_file(kind: Kind) -> bool:
    return kind.has_raw_body or kind.has_large_reply


def streams_output(kind: Kind) -> bool:
    """Whether it runs a command or a cell, whose output a client can ask for as it comes."""
    return takes_json(kind) and table.result_type(kind) in (Result, Cell)


def _query(request: Request) -> dict[str, str]:
    query = dict(request.query_params)
    if len(query) < len(request.query_params.multi_items()):
        raise InvalidRequestError("A query parameter is given twice.", "Keep one.")
    return query


def _as_one_request(middleware: Middleware, who: Identity, request: Request) -> Call:
    """Gives the way to make the calls of a request that streams a file.

    Only the first counts against the rate limit. Each later one checks the token again, since a
    client can hold a transfer open for long after its token was revoked.
    """
    is_first = True

    async def call(op: Operation[Any]) -> Any:
        nonlocal is_first
        rate_limited, is_first = is_first, False
        if not rate_limited and op.can_be_cancelled:
            with suppress(StoreError):  # a request that is under way goes on, as over RPC
                await middleware.identities.of(token_of(request))
        return await middleware.call(who, op, rate_limited=rate_limited)

    return call


async def _download(call: Call, op: Any, length: int | None) -> Response:
    """Streams a file or a snapshot to its end, or for `length` bytes."""
    limit = MAX_COUNT if length is None else length
    if not isinstance(op, ops.ReadSnapshot):
        return await file_reply(Download(call, replace(op, length=_CHUNK, limit=limit)))

    async def read(done: int) -> Any:  # a snapshot never changes, so offsets will do
        return await call(replace(op, offset=op.offset + done, length=min(_CHUNK, limit - done)))

    async def produce(write: Write) -> bytes:
        chunk: bytes = first
        done = 0
        while len(chunk) == _CHUNK:
            await write(chunk)
            done += _CHUNK
            chunk = await read(done)
        return chunk

    first = await read(0)
    return bytes_reply(first) if len(first) < _CHUNK else Streamed(BYTES, produce)


async def _upload(call: Call, op: Any, request: Request) -> Response:
    async with Upload(call, op) as upload:
        data, more = await read_up_to(request, _CHUNK)
        while more:
            await upload.write(data)
            data, more = await read_up_to(request, _CHUNK)
        await upload.finish(data)
    return Response(status_code=204)


def _appends(query: dict[str, str]) -> bool:
    return bool(wire.convert(query.get("append", False), bool, strict=False))


async def _refuse_unused(kind: Kind, request: Request, query: dict[str, str]) -> None:
    """Refuses any part of a request without JSON that would otherwise be ignored."""
    headers = request.headers
    if not kind.has_raw_body:
        has_body = "content-length" in headers or "transfer-encoding" in headers
        if has_body and (await read_body(request)).strip() not in (b"", b"{}", b"null"):
            raise InvalidRequestError("This route takes its fields in the query, and no body.")
        return
    if "data" in query:
        raise InvalidRequestError("This route takes no `data`.", "The body is the file's contents.")
    unused = [name for name in _UPLOAD_HEADERS if headers.get(name, "identity") != "identity"]
    if "idempotency-key" in headers and _appends(query):
        unused.append("Idempotency-Key")
    if unused:
        raise InvalidRequestError(f"This upload takes no {unused[0]} header.", "Leave it out.")


async def _serve(middleware: Middleware, kind: Kind, request: Request) -> Response:
    who = await middleware.identities.of(token_of(request))
    middleware.charge_to(who.caller)
    params: Any = _query(request) if request.scope["query_string"] else {}
    if takes_json(kind):
        if params:
            raise InvalidRequestError("This route takes JSON in the body, and no query.")
        params = await wire.load(await read_body(request) or b"{}")
    else:
        await _refuse_unused(kind, request, params)
    if isinstance(params, dict):
        for name, value in request.path_params.items():
            if name in params:
                raise InvalidRequestError(f"`{name}` is in the path already.", "Leave it out.")
            params[name] = wire.convert(value, int, strict=False) if name == "port" else value
    if streams_file(kind) and (stated := [name for name in TRANSFER_FIELDS if name in params]):
        raise InvalidRequestError(f"This route takes no `{stated[0]}`.", "It streams a whole file.")
    if kind.has_raw_body:
        write = wire.operation_from(kind, params | {"data": ""}, strict=False)
        return await _upload(_as_one_request(middleware, who, request), write, request)
    if kind.has_large_reply:
        length = wire.convert(params.pop("length", None), Count | None, strict=False)
        read = wire.operation_from(kind, params, strict=False)
        return await _download(_as_one_request(middleware, who, request), read, length)
    key = request.headers.get("idempotency-key") if request.method == "POST" else None
    if streams_output(kind) and NDJSON in request.headers.get("accept", ""):
        if isinstance(params, dict) and "stream_displays" in kind.__struct_fields__:
            params.setdefault("stream_displays", True)
        message = wire.Message(params)
        return event_stream(lambda emit: middleware.answer(who, kind, message, emit=emit, key=key))
    answer = middleware.answer(who, kind, wire.Message(params), key=key, strict=takes_json(kind))
    result = await while_connected(request, answer)
    status = success_status(kind)
    return Response(status_code=204) if status == 204 else json_reply(result, status)


def routes(middleware: Middleware) -> list[Route]:
    found = []
    for kind in table.operations():
        method, path = kind.route.split()
        path = path.replace("{image}", "{image:path}")
        found.append(
            Route(path, partial(_serve, middleware, kind), methods=[method], name=kind.__name__)
        )
    return found

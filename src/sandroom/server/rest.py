"""A REST route for each operation."""

from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from sandroom.model import operations as ops
from sandroom.model import table, wire
from sandroom.model.errors import InvalidRequestError
from sandroom.server.desk import Desk
from sandroom.server.identities import Identity
from sandroom.server.replies import json_reply, read_body, read_up_to, token_of, while_connected

Kind = type[ops.Operation[Any]]
BYTES = "application/octet-stream"
_CHUNK = 2 << 20


def success_status(kind: Kind) -> int:
    if table.result_type(kind) is type(None):
        return 204
    return 201 if kind.__name__.startswith(("Create", "Fork", "Take", "Spawn")) else 200


def takes_json(kind: Kind) -> bool:
    return kind.route.startswith(("POST", "PUT")) and kind is not ops.WriteFile


def _query(request: Request) -> dict[str, str]:
    query = dict(request.query_params)
    if len(query) < len(request.query_params.multi_items()):
        raise InvalidRequestError("A query parameter is given twice.", "Keep one.")
    return query


async def _download(desk: Desk, who: Identity, op: Any, length: int | None) -> Response:
    """To the end of the file, or for `length` bytes."""
    end = 2**62 if length is None else op.offset + length
    op = replace(op, length=min(_CHUNK, end - op.offset))
    first = await desk.call(who, op)

    async def chunks(op: Any, chunk: bytes) -> AsyncIterator[bytes]:
        yield chunk
        while len(chunk) == _CHUNK and (offset := op.offset + _CHUNK) < end:
            op = replace(op, offset=offset, length=min(_CHUNK, end - offset))
            yield (chunk := await desk.call(who, op, counts=False))

    if len(first) < _CHUNK:
        return Response(first, media_type=BYTES)
    return StreamingResponse(chunks(op, first), media_type=BYTES)


async def _upload(desk: Desk, who: Identity, op: Any, request: Request) -> Response:
    mode, more, is_first = op.mode, True, True
    while more:
        data, more = await read_up_to(request, _CHUNK)
        # It stays writable until the last chunk.
        op = replace(op, data=data, mode=mode | 0o200 if more and mode is not None else mode)
        await desk.call(who, op, counts=is_first)
        op, is_first = replace(op, append=True), False
    return Response(status_code=204)


async def _serve(desk: Desk, kind: Kind, request: Request) -> Response:
    who = await desk.identities.of(token_of(request))
    params: Any = _query(request) if request.scope["query_string"] else {}
    if takes_json(kind):
        if params:
            raise InvalidRequestError("This route takes JSON in the body, and no query.")
        params = wire.loads(await read_body(request) or b"{}")
    if isinstance(params, dict):
        for name, value in request.path_params.items():
            if name in params:
                raise InvalidRequestError(f"`{name}` is in the path already.", "Leave it out.")
            params[name] = wire.convert(value, int, strict=False) if name == "port" else value
    if kind is ops.WriteFile:
        op = wire.operation_from(kind, params | {"data": ""}, strict=False)
        return await _upload(desk, who, op, request)
    if table.result_type(kind) is bytes:
        length = wire.convert(params.pop("length", None), ops.Count | None, strict=False)
        return await _download(desk, who, wire.operation_from(kind, params, strict=False), length)
    key = request.headers.get("idempotency-key") if request.method == "POST" else None
    answer = desk.answer(who, kind, wire.Message(params), key=key, strict=takes_json(kind))
    result, status = await while_connected(request, answer), success_status(kind)
    return Response(status_code=204) if status == 204 else json_reply(result, status)


def routes(desk: Desk) -> list[Route]:
    found = []
    for kind in table.operations():
        method, path = kind.route.split()
        path = path.replace("{image}", "{image:path}")
        found.append(Route(path, partial(_serve, desk, kind), methods=[method], name=kind.__name__))
    return found

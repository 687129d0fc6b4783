"""The code interpreter's API: cells and contexts."""

import asyncio
import codecs
import os
from typing import Any, get_args

import msgspec
from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from sandroom.api.errors import InvalidRequestError, NotFoundError
from sandroom.api.operations import contexts
from sandroom.api.operations import rooms as ops
from sandroom.api.results import CellEvent
from sandroom.server.e2b import results
from sandroom.server.e2b.messages import body_of, encode
from sandroom.server.e2b.sandbox import AuthorizedSandbox, unsupported
from sandroom.server.http.replies import Streamed, Write, json_reply

_ALWAYS_LISTED = ("python", "javascript")  # E2B starts these contexts with the sandbox


class _Body(Struct):
    code: str = ""
    context_id: str | None = None
    language: str | None = None
    env_vars: dict[str, str] | None = None
    cwd: str | None = None


def _language(name: str | None) -> contexts.Language:
    if not (language := contexts.LANGUAGES.get((name or "python").lower().strip())):
        hint = f"Use one of {', '.join(get_args(contexts.Language))}. Commands run any program."
        raise unsupported(f"{name!r:.40} cells", hint)
    return language


async def _open(
    sandbox: AuthorizedSandbox, name: str, language: str | None, cwd: str = ""
) -> contexts.ContextInfo:
    """Opens a context. Each language's default context is named after the language."""
    folder = sandbox.path(cwd, None)
    op = contexts.OpenContext(room=sandbox.id, name=name, language=_language(language), cwd=folder)
    return await sandbox.call(op)


async def _context_for(sandbox: AuthorizedSandbox, body: _Body) -> contexts.ContextInfo:
    if body.context_id is None:
        return await _open(sandbox, _language(body.language), body.language)
    if body.language:
        raise InvalidRequestError("A cell takes a context or a language, not both.")
    for info in await sandbox.call(contexts.ListContexts(room=sandbox.id)):
        if info.id == body.context_id:
            return info
    raise NotFoundError(f"The sandbox has no context {body.context_id!r:.80}.")


def _lines(*messages: dict[str, Any]) -> bytes:
    return b"".join(encode(message) + b"\n" for message in messages)


async def execute(sandbox: AuthorizedSandbox, request: Request) -> Response:
    body = await body_of(request, _Body)
    context = await _context_for(sandbox, body)
    op = ops.RunCell(
        room=sandbox.id,
        code=body.code,
        context=context.id,
        env=body.env_vars,
        timeout="unlimited",
        stream_displays=True,
    )

    async def produce(write: Write) -> bytes:
        unsent: list[tuple[str, bytearray]] = []  # bounded by the room's limit on output
        changed = asyncio.Event()
        new_decoder = codecs.getincrementaldecoder("utf-8")
        decoders = {name: new_decoder("replace") for name in ("stdout", "stderr")}
        last: list[CellEvent] = []  # the result, which needs the cell's value, and what follows it

        def messages_of(name: str, data: bytearray) -> list[dict[str, Any]]:
            if name != "display":
                text = decoders[name].decode(data)
                return [results.printed(name, text)] if text else []
            event = msgspec.json.decode(data, type=CellEvent)
            if event.type == "result" or (last and event.type == "display"):
                last.append(event)
            elif event.type == "display":  # E2B's protocol cannot update or clear one
                return [results.shown(event.data)]
            return []

        def emit(name: str, data: bytes) -> None:
            if not unsent or unsent[-1][0] != name or name == "display":
                unsent.append((name, bytearray()))
            unsent[-1][1].extend(data)
            changed.set()

        running = asyncio.ensure_future(sandbox.call(op, emit))
        running.add_done_callback(lambda _: changed.set())
        try:
            await write(
                _lines({"type": "number_of_executions", "execution_count": context.cells + 1})
            )
            while unsent or not running.done():
                await changed.wait()
                await sandbox.check_token()
                changed.clear()
                messages = [each for name, data in unsent for each in messages_of(name, data)]
                unsent.clear()
                await write(_lines(*messages))
            return _lines(*results.final(running.result(), last))
        finally:
            running.cancel()  # which interrupts the cell

    return Streamed("application/x-ndjson", produce)


def _shown(info: contexts.ContextInfo) -> dict[str, str]:
    return {"id": info.id, "language": info.language, "cwd": info.cwd}


async def create_context(sandbox: AuthorizedSandbox, request: Request) -> Response:
    body = await body_of(request, _Body)
    return json_reply(
        _shown(await _open(sandbox, os.urandom(8).hex(), body.language, body.cwd or ""))
    )


async def list_contexts(sandbox: AuthorizedSandbox, request: Request) -> Response:
    """Lists E2B's own contexts, and then the others as they were made."""
    own = [await _open(sandbox, name, name) for name in _ALWAYS_LISTED]
    found = await sandbox.call(contexts.ListContexts(room=sandbox.id))
    others = [info for info in found if info.id not in _ALWAYS_LISTED]
    return json_reply([_shown(info) for info in (*own, *others)])


async def restart_context(sandbox: AuthorizedSandbox, request: Request) -> Response:
    await sandbox.call(contexts.RestartContext(room=sandbox.id, name=request.path_params["name"]))
    return Response(status_code=204)


async def remove_context(sandbox: AuthorizedSandbox, request: Request) -> Response:
    await sandbox.call(contexts.CloseContext(room=sandbox.id, name=request.path_params["name"]))
    return Response(status_code=204)


ROUTES = {
    "POST /execute": execute,
    "POST /contexts": create_context,
    "GET /contexts": list_contexts,
    "POST /contexts/{name}/restart": restart_context,
    "DELETE /contexts/{name}": remove_context,
}

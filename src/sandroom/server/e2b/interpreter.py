"""The code interpreter's API: cells and contexts."""

import os
from functools import partial
from typing import get_args

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from sandroom.api import wire
from sandroom.api.errors import InvalidRequestError, NotFoundError
from sandroom.api.operations import contexts
from sandroom.api.operations import rooms as ops
from sandroom.api.results import CellEvent
from sandroom.server.e2b import results
from sandroom.server.e2b.messages import body_of
from sandroom.server.e2b.sandbox import AuthorizedSandbox, unsupported
from sandroom.server.http.events import StreamedCall
from sandroom.server.http.replies import Streamed, Write, json_reply, write_json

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
        send = partial(write_json, write, end=b"\n")
        last: list[CellEvent] = []  # the result, which needs the cell's value, and what follows it
        call = StreamedCall(partial(sandbox.call, op))
        try:
            await send({"type": "number_of_executions", "execution_count": context.cells + 1})
            async for name, content in call.output():
                await sandbox.check_token()
                if isinstance(content, str):
                    await send(results.printed(name, content))
                    continue
                event = wire.convert(await wire.load(content, bounded=False), CellEvent)
                if event.type == "result" or (last and event.type == "display"):
                    last.append(event)
                elif event.type == "display":  # E2B's protocol cannot update or clear one
                    await send(results.shown(event.data))
            await sandbox.check_token()
            for message in await results.final(call.running.result(), last):
                await send(message)
            return b""
        finally:
            call.stop()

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

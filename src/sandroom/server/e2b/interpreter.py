"""The code interpreter's API: cells and contexts."""

import asyncio
import codecs
import os
import time
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from sandroom.api import wire
from sandroom.api.errors import InvalidRequestError, NotFoundError
from sandroom.api.operations import contexts
from sandroom.api.operations import rooms as ops
from sandroom.api.results import Cell, CellError
from sandroom.server.e2b.messages import body_of, encode
from sandroom.server.e2b.sandbox import AuthorizedSandbox, unsupported
from sandroom.server.http.replies import Streamed, Write, json_reply

_LANGUAGES: dict[str, contexts.Language] = {"python": "python", "bash": "bash"}
_FORMATS = {
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
}
_DATA = {
    "application/vnd.sandroom.table+json": "data",
    "application/vnd.sandroom.chart+json": "chart",
}


class _Body(Struct):
    code: str = ""
    context_id: str | None = None
    language: str | None = None
    env_vars: dict[str, str] | None = None
    cwd: str | None = None


def _language(name: str | None) -> contexts.Language:
    if not (language := _LANGUAGES.get((name or "python").lower().strip())):
        raise unsupported(f"{name!r:.40} cells", "Use python or bash. Commands run any program.")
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


def _result(bundle: dict[str, str]) -> dict[str, Any]:
    text = bundle.get("text/plain", "")
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    result = {"type": "result", "text": text[1:-1] if is_quoted else text, "is_main_result": False}
    result |= {name: bundle[mime] for mime, name in _FORMATS.items() if mime in bundle}
    for mime in _DATA.keys() & bundle.keys():
        with suppress(ValueError):  # the room wrote it, and 1e999 can be read but not written
            encode(data := wire.loads(bundle[mime].encode(errors="replace")))
            result[_DATA[mime]] = data
    return result


def _final_messages(cell: Cell) -> list[dict[str, Any]]:
    """Gives the results and the error that follow a cell's printed output."""
    lines = [_result(bundle) for bundle in cell.outputs]
    if cell.text is not None:
        texts = [bundle.get("text/plain") for bundle in cell.outputs]
        if cell.text not in texts:
            lines.append(_result({"text/plain": cell.text}))
            texts.append(cell.text)
        main = lines[max(n for n, text in enumerate(texts) if text == cell.text)]
        main["is_main_result"] = True
        if isinstance(cell.value, dict | list):
            # E2B's SDKs know no tags, so dates and their like become text, and NaN null.
            with suppress(TypeError, ValueError, RecursionError):
                main["json"] = msgspec.json.decode(msgspec.json.encode(cell.value))
    if cell.truncated:
        lines.append(_printed("stderr", "Sandroom cut this cell's output at the tenant's limit.\n"))
    error = cell.error
    if cell.stopped_by:
        name = {"timeout": "TimeoutError", "disk": "OSError"}.get(cell.stopped_by, "MemoryError")
        message = f"The cell reached its {cell.stopped_by} limit."
        error = CellError(name, message, error.traceback if error else "")
    elif cell.exit_code and not error:
        error = CellError("ExitCode", str(cell.exit_code), "")
    if error:
        details = {"name": error.name, "value": error.message, "traceback": error.traceback}
        lines.append({"type": "error", **details})
    return lines


def _printed(stream: str, text: str) -> dict[str, Any]:
    return {"type": stream, "text": text, "timestamp": time.time_ns()}


def _lines(*messages: dict[str, Any]) -> bytes:
    return b"".join(encode(message) + b"\n" for message in messages)


async def execute(sandbox: AuthorizedSandbox, request: Request) -> Response:
    body = await body_of(request, _Body)
    context = await _context_for(sandbox, body)
    op = ops.RunCell(
        room=sandbox.id, code=body.code, context=context.id, env=body.env_vars, timeout="unlimited"
    )

    async def produce(write: Write) -> bytes:
        unsent: list[tuple[str, bytearray]] = []  # bounded by the room's limit on output
        changed = asyncio.Event()
        new_decoder = codecs.getincrementaldecoder("utf-8")
        decoders = {name: new_decoder("replace") for name in ("stdout", "stderr")}

        def emit(name: str, data: bytes) -> None:
            if not unsent or unsent[-1][0] != name:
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
                texts = [(name, decoders[name].decode(data)) for name, data in unsent]
                unsent.clear()
                await write(_lines(*(_printed(name, text) for name, text in texts if text)))
            return _lines(*_final_messages(running.result()))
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
    await _open(sandbox, "python", None)
    return json_reply(
        [_shown(c) for c in await sandbox.call(contexts.ListContexts(room=sandbox.id))]
    )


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

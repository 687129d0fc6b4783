"""A cell's outputs, as the messages of E2B's interpreter."""

import time
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from sandroom.api import wire
from sandroom.api.results import Cell, CellError, CellEvent
from sandroom.api.slices import run_in_steps
from sandroom.server.e2b.messages import encode

_FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
}
_AS_JSON_TEXT = {
    "application/vnd.sandroom.table+json": "data",
    "application/vnd.sandroom.chart+json": "chart",
}


def printed(stream: str, text: str) -> dict[str, Any]:
    return {"type": stream, "text": text, "timestamp": time.time_ns()}


def shown(bundle: dict[str, Any]) -> dict[str, Any]:
    result: dict[str, Any] = {"type": "result", "is_main_result": False}
    for mime, form in bundle.items():
        if mime in _FORMATS:
            result[_FORMATS[mime]] = form
        elif mime in _AS_JSON_TEXT and isinstance(form, str):
            with suppress(ValueError):  # the room wrote it, and 1e999 can be read but not written
                encode(data := wire.loads(form.encode(errors="replace")))
                result[_AS_JSON_TEXT[mime]] = data
        else:
            result.setdefault("extra", {})[mime] = form
    text = result.get("text", "")
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        result["text"] = text[1:-1]
    return result


async def _main_result(cell: Cell, bundle: dict[str, Any]) -> dict[str, Any]:
    result = shown(bundle) | {"is_main_result": True}
    if isinstance(cell.value, dict | list) and "json" not in result:
        if await run_in_steps(wire.is_json(cell.value)):
            return result | {"json": cell.value}
        # E2B's SDKs know no tags, so dates and their like become text, and NaN null.
        with suppress(TypeError, ValueError, RecursionError):
            result["json"] = msgspec.json.decode(msgspec.json.encode(cell.value))
    return result


def _error_of(cell: Cell) -> CellError | None:
    if cell.stopped_by:
        name = {"timeout": "TimeoutError", "disk": "OSError"}.get(cell.stopped_by, "MemoryError")
        message = f"The cell reached its {cell.stopped_by} limit."
        if cell.stopped_by == "host_memory":
            message = "The host ran out of memory. The cell was within its own limit."
        return CellError(name, message, cell.error.traceback if cell.error else "")
    if cell.exit_code and not cell.error:
        return CellError("ExitCode", str(cell.exit_code), "")
    return cell.error


async def final(cell: Cell, unsent: list[CellEvent]) -> list[dict[str, Any]]:
    """Gives a cell's last messages. `unsent` starts with its result, if that was streamed."""
    unprinted = replace(cell, stdout_bytes=b"", stderr_bytes=b"")  # which saves decoding them
    events = unsent or [event for event in unprinted.events if event.type == "result"]
    lines = [
        await _main_result(cell, it.data) if it.type == "result" else shown(it.data)
        for it in events
    ]
    if cell.background:  # E2B has no place for it, and stdout is kept for the cell's own text
        lines.append(printed("stderr", "[from threads or processes of earlier cells]\n"))
        lines += [
            printed("stderr", it.text) if it.text else shown(it.data) for it in cell.background
        ]
    if cell.truncated:
        lines.append(printed("stderr", "Sandroom cut this cell's output at the tenant's limit.\n"))
    if error := _error_of(cell):
        details = {"name": error.name, "value": error.message, "traceback": error.traceback}
        lines.append({"type": "error", **details})
    return lines

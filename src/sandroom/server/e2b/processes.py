"""The service process.Process."""

import base64
from typing import Literal

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from sandroom.api.errors import (
    ConflictError,
    InvalidRequestError,
    NotFoundError,
    WaitTimeoutError,
)
from sandroom.api.operations import rooms as ops
from sandroom.api.results import ProcessInfo
from sandroom.server.e2b import connect
from sandroom.server.e2b.messages import body_of, user_of
from sandroom.server.e2b.sandbox import Visit, unsupported
from sandroom.server.http.replies import json_reply, while_connected

_KEEPALIVE: connect.Message = {"event": {"keepalive": {}}}
_TERMINAL = ["/bin/bash", "-i", "-l"]  # the one command that the SDKs give a terminal


class _Config(Struct):
    cmd: str
    args: list[str] = []
    envs: dict[str, str] = {}
    cwd: str = ""


class _Size(Struct, frozen=True):
    rows: int = 24
    cols: int = 80


class _Terminal(Struct, frozen=True):
    size: _Size = _Size()


class _Start(Struct):
    process: _Config
    pty: _Terminal | None = None
    tag: str = ""
    stdin: bool = True


class _Selector(Struct, frozen=True):
    pid: int = 0


class _Input(Struct, frozen=True):
    stdin: str = ""
    pty: str = ""


class _OnProcess(Struct):
    """Every other request, and each part of a stream of input."""

    process: _Selector = _Selector()
    input: _Input = _Input()
    pty: _Terminal = _Terminal()
    signal: Literal["SIGNAL_SIGTERM", "SIGNAL_SIGKILL"] = "SIGNAL_SIGKILL"


class _InputEvent(Struct):
    start: _OnProcess | None = None
    data: _OnProcess | None = None


async def _find(visit: Visit, asked: _OnProcess, *, even_ended: bool = False) -> ProcessInfo:
    for info in reversed(await visit.call(ops.ListProcesses(room=visit.id))):
        if info.pid == asked.process.pid and (even_ended or info.exit_code is None):
            return info
    raise NotFoundError(f"No command is running with the pid {asked.process.pid}.")


async def _follow(
    visit: Visit, info: ProcessInfo, say: connect.Say, *, is_terminal: bool, is_new: bool
) -> None:
    offset, ended = 0, False
    while not ended:
        if offset:
            await visit.check_again()
        output = await visit.call(ops.ReadOutput(room=visit.id, process=info.id, offset=offset))
        lost = output.offset - offset - sum(len(data) for _, data in output.pieces)
        if lost and (offset or is_new):
            raise ConflictError(
                f"{lost} bytes of output were dropped, because they were not read in time.",
                "Redirect the output to a file, and read that.",
            )
        for name, data in output.pieces:
            piece = {"pty" if is_terminal else name: base64.b64encode(data).decode()}
            await say({"event": {"data": piece}})
        offset, ended = output.offset, output.ended
    result = await visit.call(ops.Wait(room=visit.id, process=info.id))
    if result.stopped_by == "timeout":
        raise WaitTimeoutError("The command ran out of time, and was killed.", "Raise its timeout.")
    status = f"exit status {result.exit_code}" + " (out of memory)" * bool(result.stopped_by)
    end = {"exitCode": result.exit_code, "exited": True, "status": status}
    await say({"event": {"end": end | ({"error": status} if result.exit_code else {})}})


async def start(visit: Visit, request: Request) -> Response:
    asked, user = await connect.only_message(request, _Start), user_of(request)
    if asked.tag:
        raise unsupported("tags for processes")
    size = (asked.pty or _Terminal()).size
    op = ops.Spawn(
        room=visit.id,
        command=[asked.process.cmd, *asked.process.args],
        cwd=visit.path(asked.process.cwd, user),
        env=asked.process.envs,
        user=user,
        timeout=connect.deadline_of(request),
        pty=bool(asked.pty),
        rows=size.rows,
        columns=size.cols,
    )
    try:
        info = await visit.call(op)
    except (FileNotFoundError, NotADirectoryError):
        raise InvalidRequestError(f"cwd {op.cwd!r:.200} is not a folder.") from None
    if not (asked.stdin or asked.pty):
        await visit.call(ops.WriteInput(room=visit.id, process=info.id, end=True))

    async def work(say: connect.Say) -> None:
        await say({"event": {"start": {"pid": info.pid}}})
        await _follow(visit, info, say, is_terminal=op.pty, is_new=True)

    return connect.stream(visit, work, _KEEPALIVE, None)


async def attach(visit: Visit, request: Request) -> Response:
    info = await _find(visit, await connect.only_message(request, _OnProcess), even_ended=True)

    async def work(say: connect.Say) -> None:
        await say({"event": {"start": {"pid": info.pid}}})
        await _follow(visit, info, say, is_terminal=info.command == _TERMINAL, is_new=False)

    return connect.stream(visit, work, _KEEPALIVE, connect.deadline_of(request))


async def list_running(visit: Visit, request: Request) -> Response:
    listed = []
    for info in await visit.call(ops.ListProcesses(room=visit.id)):
        argv = ["/bin/bash", "-c", info.command] if isinstance(info.command, str) else info.command
        if info.exit_code is None:
            listed.append({"pid": info.pid, "config": {"cmd": argv[0], "args": argv[1:]}})
    return json_reply({"processes": listed})


async def _write(visit: Visit, process: str, given: _Input) -> None:
    try:
        data = base64.b64decode(given.stdin or given.pty, validate=True)
    except ValueError:
        raise InvalidRequestError("The input is not base64.") from None
    await visit.call(ops.WriteInput(room=visit.id, process=process, data=data))


async def send_input(visit: Visit, request: Request) -> Response:
    asked = await body_of(request, _OnProcess)
    await while_connected(request, _write(visit, (await _find(visit, asked)).id, asked.input))
    return json_reply({})


async def stream_input(visit: Visit, request: Request) -> Response:
    info = None
    async for event in connect.received(request, _InputEvent):
        await visit.check_again()
        if event.start:
            info = await _find(visit, event.start)
        elif not info:
            raise InvalidRequestError("A stream of input starts by naming its process.")
        elif event.data:
            await _write(visit, info.id, event.data.input)
    return connect.single({})


async def close_stdin(visit: Visit, request: Request) -> Response:
    info = await _find(visit, await body_of(request, _OnProcess))
    await visit.call(ops.WriteInput(room=visit.id, process=info.id, end=True))
    return json_reply({})


async def resize(visit: Visit, request: Request) -> Response:
    asked = await body_of(request, _OnProcess)
    info, size = await _find(visit, asked), asked.pty.size
    await visit.call(ops.Resize(room=visit.id, process=info.id, rows=size.rows, columns=size.cols))
    return json_reply({})


async def send_signal(visit: Visit, request: Request) -> Response:
    asked = await body_of(request, _OnProcess)
    info, is_kill = await _find(visit, asked), asked.signal == "SIGNAL_SIGKILL"
    await visit.call(ops.Signal(room=visit.id, process=info.id, signal=9 if is_kill else 15))
    if is_kill:  # so that it is not listed any more
        await visit.call(ops.Wait(room=visit.id, process=info.id))
    return json_reply({})


ROUTES = {
    "POST /process.Process/Start": start,
    "POST /process.Process/Connect": attach,
    "POST /process.Process/List": list_running,
    "POST /process.Process/SendInput": send_input,
    "POST /process.Process/StreamInput": stream_input,
    "POST /process.Process/CloseStdin": close_stdin,
    "POST /process.Process/Update": resize,
    "POST /process.Process/SendSignal": send_signal,
}

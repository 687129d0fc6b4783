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
from sandroom.server.e2b.sandbox import AuthorizedSandbox, unsupported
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


async def _find(
    sandbox: AuthorizedSandbox, body: _OnProcess, *, even_ended: bool = False
) -> ProcessInfo:
    for info in reversed(await sandbox.call(ops.ListProcesses(room=sandbox.id))):
        if info.pid == body.process.pid and (even_ended or info.exit_code is None):
            return info
    raise NotFoundError(f"No command is running with the pid {body.process.pid}.")


async def _follow(
    sandbox: AuthorizedSandbox,
    info: ProcessInfo,
    send: connect.SendMessage,
    *,
    is_terminal: bool,
    is_new: bool,
) -> None:
    offset, ended = 0, False
    while not ended:
        if offset:
            await sandbox.check_again()
        output = await sandbox.call(ops.ReadOutput(room=sandbox.id, process=info.id, offset=offset))
        lost = output.offset - offset - sum(len(data) for _, data in output.pieces)
        if lost and (offset or is_new):
            raise ConflictError(
                f"{lost} bytes of output were dropped, because they were not read in time.",
                "Redirect the output to a file, and read that.",
            )
        for name, data in output.pieces:
            piece = {"pty" if is_terminal else name: base64.b64encode(data).decode()}
            await send({"event": {"data": piece}})
        offset, ended = output.offset, output.ended
    result = await sandbox.call(ops.Wait(room=sandbox.id, process=info.id))
    if result.stopped_by == "timeout":
        raise WaitTimeoutError("The command ran out of time, and was killed.", "Raise its timeout.")
    status = f"exit status {result.exit_code}"
    if result.stopped_by == "host_memory":
        status += " (the host ran out of memory)"
    elif result.stopped_by:
        status += " (out of memory)"
    end = {"exitCode": result.exit_code, "exited": True, "status": status}
    if result.exit_code:
        end["error"] = status
    await send({"event": {"end": end}})


async def start(sandbox: AuthorizedSandbox, request: Request) -> Response:
    body, user = await connect.only_message(request, _Start), user_of(request)
    if body.tag:
        raise unsupported("tags for processes")
    size = (body.pty or _Terminal()).size
    op = ops.Spawn(
        room=sandbox.id,
        command=[body.process.cmd, *body.process.args],
        cwd=sandbox.path(body.process.cwd, user),
        env=body.process.envs,
        user=user,
        timeout=connect.deadline_of(request),
        pty=bool(body.pty),
        rows=size.rows,
        columns=size.cols,
    )
    try:
        info = await sandbox.call(op)
    except (FileNotFoundError, NotADirectoryError):
        raise InvalidRequestError(f"cwd {op.cwd!r:.200} is not a folder.") from None
    if not (body.stdin or body.pty):
        await sandbox.call(ops.WriteInput(room=sandbox.id, process=info.id, end=True))

    async def work(send: connect.SendMessage) -> None:
        await send({"event": {"start": {"pid": info.pid}}})
        await _follow(sandbox, info, send, is_terminal=op.pty, is_new=True)

    return connect.stream(sandbox, work, _KEEPALIVE, None)


async def attach(sandbox: AuthorizedSandbox, request: Request) -> Response:
    info = await _find(sandbox, await connect.only_message(request, _OnProcess), even_ended=True)

    async def work(send: connect.SendMessage) -> None:
        await send({"event": {"start": {"pid": info.pid}}})
        await _follow(sandbox, info, send, is_terminal=info.command == _TERMINAL, is_new=False)

    return connect.stream(sandbox, work, _KEEPALIVE, connect.deadline_of(request))


async def list_running(sandbox: AuthorizedSandbox, request: Request) -> Response:
    listed = []
    for info in await sandbox.call(ops.ListProcesses(room=sandbox.id, detailed=True)):
        argv = ["/bin/bash", "-c", info.command] if isinstance(info.command, str) else info.command
        if info.exit_code is None:
            config = {"cmd": argv[0], "args": argv[1:], "envs": info.env or {}, "cwd": info.cwd}
            listed.append({"pid": info.pid, "config": config})
    return json_reply({"processes": listed})


async def _write(sandbox: AuthorizedSandbox, process: str, given: _Input) -> None:
    try:
        data = base64.b64decode(given.stdin or given.pty, validate=True)
    except ValueError:
        raise InvalidRequestError("The input is not base64.") from None
    await sandbox.call(ops.WriteInput(room=sandbox.id, process=process, data=data))


async def send_input(sandbox: AuthorizedSandbox, request: Request) -> Response:
    body = await body_of(request, _OnProcess)
    await while_connected(request, _write(sandbox, (await _find(sandbox, body)).id, body.input))
    return json_reply({})


async def stream_input(sandbox: AuthorizedSandbox, request: Request) -> Response:
    info = None
    async for event in connect.received(request, _InputEvent):
        await sandbox.check_again()
        if event.start:
            info = await _find(sandbox, event.start)
        elif not info:
            raise InvalidRequestError("A stream of input starts by naming its process.")
        elif event.data:
            await _write(sandbox, info.id, event.data.input)
    return connect.single({})


async def close_stdin(sandbox: AuthorizedSandbox, request: Request) -> Response:
    info = await _find(sandbox, await body_of(request, _OnProcess))
    await sandbox.call(ops.WriteInput(room=sandbox.id, process=info.id, end=True))
    return json_reply({})


async def resize(sandbox: AuthorizedSandbox, request: Request) -> Response:
    body = await body_of(request, _OnProcess)
    info, size = await _find(sandbox, body), body.pty.size
    await sandbox.call(
        ops.Resize(room=sandbox.id, process=info.id, rows=size.rows, columns=size.cols)
    )
    return json_reply({})


async def send_signal(sandbox: AuthorizedSandbox, request: Request) -> Response:
    body = await body_of(request, _OnProcess)
    info, is_kill = await _find(sandbox, body), body.signal == "SIGNAL_SIGKILL"
    await sandbox.call(ops.Signal(room=sandbox.id, process=info.id, signal=9 if is_kill else 15))
    if is_kill:  # so that it is not listed any more
        await sandbox.call(ops.Wait(room=sandbox.id, process=info.id))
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

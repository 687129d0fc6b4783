"""The room's Python interpreter. guest/python/_sandroom/cells.py is the other end."""

import asyncio
import json
from typing import Annotated, Any

import msgspec
from msgspec.structs import asdict

from sandroom.channel import frames
from sandroom.channel.stream import Stream
from sandroom.engine import commands
from sandroom.engine.linux_room import LinuxRoom
from sandroom.engine.watchdog import Watchdog
from sandroom.images.bare_root import CELL_RUNNER
from sandroom.images.interpreter import VENV
from sandroom.model import operations as ops
from sandroom.model import plain
from sandroom.model.capture import Capture, Emit
from sandroom.model.errors import InvalidRequestError, SandroomError, suggestion
from sandroom.model.limits import deadline
from sandroom.model.results import Cell, CellError

_INTERRUPT_GRACE = 1
_MAX_ITEMS = 1_000_000
_SMALLEST_REPLY, _LARGEST_REPLY = 4096, 64 << 20
_PYTHON, _SHELL = ("python", "python3", "py"), ("bash", "sh", "shell")


class _Reply(msgspec.Struct):
    exit_code: Annotated[int, msgspec.Meta(ge=0, le=255)] = 0
    value: msgspec.Raw = msgspec.Raw(b"null")
    text: str | None = None
    outputs: msgspec.Raw = msgspec.Raw(b"[]")
    error: CellError | None = None
    truncated: bool = False


def _decode(raw: msgspec.Raw, kind: type, capture: Capture) -> Any:
    try:
        return plain.decode(raw, kind, _MAX_ITEMS)
    except plain.MALFORMED:
        capture.truncated = True
        return None


class Interpreter:
    def __init__(self, room: LinuxRoom) -> None:
        self._room = room
        self._limit = min(max(room.quota.output or _LARGEST_REPLY, _SMALLEST_REPLY), _LARGEST_REPLY)
        self._turn = asyncio.Lock()
        self._stream: Stream | None = None
        self._sent_env: dict[str, str] = {}
        self._capture: Capture | None = None  # of the running cell
        self._reply = bytearray()
        self._running: asyncio.Task[Cell] | None = None

    async def run(self, op: ops.RunCell, emit: Emit | None) -> Cell:
        timeout = deadline(op.timeout, self._room.quota.timeout)
        language = "python" if op.language is None else op.language.lower()
        if language in _SHELL:
            command = ops.Exec(room=op.room, command=op.code, timeout=op.timeout)
            return Cell(**asdict(await commands.execute(self._room, command, emit)))
        if language not in _PYTHON:
            raise InvalidRequestError(
                f"This room cannot run {op.language!r} cells.",
                suggestion(language, ["python", "bash"]) + " exec runs any program.",
            )
        await self._turn.acquire()
        abandoned: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        # A task of its own: if the caller gives up, the cell is still seen to its end.
        self._running = asyncio.create_task(self._run(op.code, timeout, emit, abandoned))
        self._running.add_done_callback(self._end_turn)
        try:
            cell = await asyncio.shield(self._running)
        except asyncio.CancelledError:
            abandoned.set_result(None)
            raise
        self._room.lost_variables = False
        return cell

    def _end_turn(self, task: asyncio.Task[Cell]) -> None:
        self._capture = None
        self._turn.release()
        if not task.cancelled():
            task.exception()  # a caller that gave up never reads it

    def interrupt(self) -> None:
        if self._stream and self._capture:
            self._stream.interrupt()

    def _on_output(self, number: int, data: bytes) -> None:
        if number and self._capture:
            self._capture(number, data)
        elif not number and not self._replied():
            self._reply += data

    def _replied(self) -> bool:
        return self._reply.endswith(b"\n") or len(self._reply) > 4 * self._limit

    async def _start(self) -> Stream:
        if self._room.blueprint.preload:
            return await self._room.chamber.fork_interpreter(self._on_output)
        argv = [f"{VENV}/bin/python", "-P", "-m", "_sandroom"]
        if self._room.interior.own_python:
            start = f"import sys; sys.path[0] = {CELL_RUNNER!r}; import _sandroom.__main__"
            argv = ["python3", "-B", "-c", start]
        user, workdir = self._room.interior.user, self._room.interior.workdir
        payload = frames.spawn_payload(argv, self._room.env, workdir, user.ids, frames.DUPLEX)
        return self._room.chamber.connection.spawn(payload, self._on_output)

    async def _run(
        self, code: str, timeout: float | None, emit: Emit | None, abandoned: asyncio.Future[None]
    ) -> Cell:
        if self._stream and self._stream.ended:  # between two cells
            self._stream, self._room.lost_variables = None, True
        if not self._stream:
            self._stream, self._sent_env = await self._start(), {}
            self._room.has_variables = True
        stream, capture = self._stream, Capture(self._room.quota.output, emit)
        self._capture, self._reply = capture, bytearray()
        env = dict(self._room.env.items() - self._sent_env.items())
        self._sent_env = dict(self._room.env)
        watchdog = Watchdog(self._room, stream, timeout, _INTERRUPT_GRACE)
        abandoned.add_done_callback(lambda _: watchdog.stop() if self._capture is capture else None)
        try:
            request = json.dumps({"code": code, "env": env, "limit": self._limit})
            await stream.write(request.encode() + b"\n")
            reply = await self._await_reply(stream, watchdog)
        except SandroomError:
            raise
        except OSError as error:
            self._stream = None
            raise commands.spawn_failure(error, self._room.interior.workdir) from None
        finally:
            watchdog.cancel()
            self._capture = None
        if stream.ended:
            self._stream, self._room.lost_variables = None, True
        capture.truncated |= reply.truncated
        value = _decode(reply.value, object, capture)
        outputs = _decode(reply.outputs, list[dict[str, str]], capture)
        return Cell(
            **asdict(watchdog.result(reply.exit_code, capture)),
            value=value,
            text=reply.text,
            outputs=outputs or [],
            error=reply.error,
            state_lost=self._room.lost_variables,
        )

    async def _await_reply(self, stream: Stream, watchdog: Watchdog) -> _Reply:
        await stream.until(self._replied)
        try:
            reply = msgspec.json.decode(self._reply, type=_Reply)
        except plain.MALFORMED:
            cause = "ended" if stream.ended else "sent a malformed reply, and was stopped"
            if not stream.ended:
                watchdog.kill()
                await stream.until()
            message = f"The interpreter {cause} (exit code {stream.exit_code})."
            if stream.exit_code == 127 and self._room.blueprint.own_system:
                message += " Cells need python3 in the image. exec runs any program."
            return _Reply(stream.exit_code or 0, error=CellError("InterpreterDied", message, ""))
        if watchdog.stopping:  # it may have started more on its way out
            stream.interrupt()
        await stream.sync()
        if watchdog.killing:  # the reply crossed our SIGKILL
            await stream.until()
        return reply

"""An interpreter in a room. guest/python/_sandroom/cells.py is the other end of Python's."""

import asyncio
import json
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from msgspec.structs import asdict, replace

from sandroom.api import plain
from sandroom.api.capture import Emit
from sandroom.api.checkpoints import SavedRunner
from sandroom.api.errors import ConflictError, SandroomError
from sandroom.api.limits import deadline
from sandroom.api.operations import rooms as ops
from sandroom.api.operations.contexts import ContextInfo
from sandroom.api.results import Cell, CellError
from sandroom.api.threads import in_own_thread
from sandroom.images.bare_root import CELL_RUNNER
from sandroom.images.interpreter import VENV
from sandroom.protocol import frames
from sandroom.protocol.stream import Stream
from sandroom.rooms.features import commands
from sandroom.rooms.features.watchdog import CellWatchdog, Watchdog
from sandroom.rooms.linux_room import LinuxRoom

if TYPE_CHECKING:
    from sandroom.rooms.features.transcript import Recorder, Transcript

_MAX_ITEMS = 1_000_000
_SMALLEST_REPLY, _LARGEST_REPLY = 4096, 64 << 20


class _Reply(msgspec.Struct):
    exit_code: Annotated[int, msgspec.Meta(ge=0, le=255)] = 0
    value: msgspec.Raw = msgspec.Raw(b"null")
    is_tagged: bool = False
    value_omitted: str | None = None
    text: str | None = None
    is_shown: bool = False  # the value has displayed itself, so its text is no output
    error: CellError | None = None
    truncated: bool = False
    renews_pipes: bool = False  # it can take new pipes, and leave the old to the cell's children


async def _read_value(reply: _Reply) -> Any:
    try:
        return await plain.read_value(reply.value, reply.is_tagged, _MAX_ITEMS)
    except plain.MALFORMED as error:
        reply.value_omitted, reply.truncated = f"{error!s:.200}", True
        return None


class Interpreter:
    """Runs one context's Python cells, one at a time. Its process starts with the first cell.

    languages.py has the subclasses for other languages.
    """

    needs_sigint = False

    def __init__(self, room: LinuxRoom, context: ContextInfo | None = None) -> None:
        self.context = context
        self._room = room
        self._closed = False
        self._needs_reseed = False  # a copied interpreter would repeat its source's random numbers
        # True from the loss of the variables until a result has reported it.
        self._lost_variables = not context and room.lost_variables
        self._limit = min(max(room.quota.output or _LARGEST_REPLY, _SMALLEST_REPLY), _LARGEST_REPLY)
        self._lock = asyncio.Lock()
        self._stream: Stream | None = None
        self._sent_env: dict[str, str] = {}
        self._transcript: Transcript | None = None  # of the running cell
        self._watchdog: CellWatchdog | None = None  # of the running cell
        self._interrupt_is_due = False  # for a cell whose interpreter is still starting
        self._reply = bytearray()
        self._running: asyncio.Task[Cell] | None = None

    @cached_property
    def _recorder(self) -> "Recorder":
        from sandroom.rooms.features.transcript import Recorder

        return Recorder(self._room.quota.output, self._limit)

    async def run(self, op: ops.RunCell, emit: Emit | None) -> Cell:
        timeout = deadline(op.timeout, self._room.quota.timeout)
        self._check(op)
        inputs = await in_own_thread(lambda: self._write_inputs(op)) if op.inputs else None
        await self._lock.acquire()
        self._interrupt_is_due = False
        abandoned: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        # The cell has a task of its own, so that it is cleaned up even if the caller is cancelled.
        self._running = asyncio.create_task(self._run(op, inputs, timeout, emit, abandoned))
        self._running.add_done_callback(self._on_cell_done)
        try:
            cell = await asyncio.shield(self._running)
        except asyncio.CancelledError:
            abandoned.set_result(None)
            raise
        self._lost_variables = False
        return cell

    def _on_cell_done(self, task: asyncio.Task[Cell]) -> None:
        self._transcript = None
        self._lock.release()
        if not task.cancelled():
            task.exception()  # a caller that gave up never reads it

    def saved_state(self, cells: int) -> SavedRunner:
        """Describes the interpreter for a checkpoint."""
        stream = self._stream
        is_lost = self._lost_variables or bool(stream and (stream.ended or self._transcript))
        number = stream.number if stream else 0
        return SavedRunner(context=self.context, cells=cells, stream=number, is_lost=is_lost)

    def adopt(self, runner: SavedRunner, stream: Stream | None) -> None:
        """Takes over a restored interpreter. One that was mid-cell is killed: nobody awaits it."""
        self._lost_variables = runner.is_lost or bool(runner.stream and not stream)
        self._room.has_variables |= bool(runner.stream)
        if stream and runner.is_lost:
            stream.signal(9)
        elif stream:
            self._stream = stream
            self._needs_reseed = True
            stream.on_output, stream.has_earlier_pipes = self._on_output, True

    def interrupt(self) -> None:
        self._interrupt_is_due = True
        if self._watchdog:
            self._watchdog.interrupt()

    async def close(self) -> None:
        """Kills the interpreter. The running cell ends with it, and queued cells fail."""
        self._closed = True
        if (stream := self._stream) and not stream.ended:
            watchdog = Watchdog(self._room, stream, None)
            watchdog.kill()
            await stream.until()
            watchdog.cancel()

    def _on_output(self, number: int, data: bytes) -> None:
        if number:
            self._recorder(number, data)
        elif not self._replied():
            self._reply += data
            if self._watchdog:  # the first byte of a reply is sent as the cell begins
                self._watchdog.begin()

    def _replied(self) -> bool:
        return self._reply.endswith(b"\n") or len(self._reply) > 4 * self._limit

    def _check(self, op: ops.RunCell) -> None:
        """Raises for a cell that cannot be sent."""

    def _write_inputs(self, op: ops.RunCell) -> object:
        from sandroom.api import inputs

        return inputs.fields(inputs.read(op, "python"))

    def _encode(self, request: dict[str, object], op: ops.RunCell) -> bytes:
        return json.dumps(request).encode()

    def _explain_not_found(self) -> str:
        """For a process that ended with 127 before its first cell. It may raise instead."""
        needs_own = self._room.config.own_system
        return " Cells need python3 in the image. exec runs any program." if needs_own else ""

    async def _start(self) -> Stream:
        if self._room.config.preload:
            self._needs_reseed = True
            return await self._room.instance.fork_interpreter(self._on_output)
        argv = [f"{VENV}/bin/python", "-P", "-m", "_sandroom"]
        if self._room.exec_defaults.own_python:
            start = f"import sys; sys.path[0] = {CELL_RUNNER!r}; import _sandroom.__main__"
            argv = ["python3", "-B", "-c", start]
        return self._spawn(argv, self._room.exec_defaults.workdir)

    def _spawn(self, argv: list[str], workdir: str) -> Stream:
        user = self._room.exec_defaults.user
        payload = frames.spawn_payload(
            argv, self._room.env, workdir, user.ids, frames.DUPLEX | user.flags
        )
        return self._room.instance.connection.spawn(payload, self._on_output)

    async def _run(
        self,
        op: ops.RunCell,
        inputs: object,
        timeout: float | None,
        emit: Emit | None,
        abandoned: asyncio.Future[None],
    ) -> Cell:
        if abandoned.done():
            raise asyncio.CancelledError
        request: dict[str, object] = {"code": op.code, "cell_env": op.env, "limit": self._limit}
        request["inputs"] = inputs
        if self._stream and self._stream.ended:  # between two cells
            self._stream, self._lost_variables = None, True
        if not (self._stream or self._closed):
            self._recorder.restart()
            self._needs_reseed = False
            self._stream, self._sent_env = await self._start(), {}
            self._room.has_variables = True
            request["notebook_in"] = self.context and self.context.cwd
        if self._closed or not self._stream:
            await self.close()  # it may have started meanwhile
            raise ConflictError("The context was closed or restarted.", "Run the cell again.")
        stream, transcript = self._stream, self._recorder.begin_cell(emit, op.stream_displays)
        self._transcript, self._reply = transcript, bytearray()
        request["env"] = dict(self._room.env.items() - self._sent_env.items())
        request["reseed"] = self._needs_reseed
        self._sent_env = dict(self._room.env)
        self._needs_reseed = False
        self._watchdog = watchdog = CellWatchdog(
            self._room, stream, timeout, needs_sigint=self.needs_sigint
        )
        watchdog.is_default = op.timeout is None
        if self._interrupt_is_due:
            watchdog.interrupt()
        abandoned.add_done_callback(
            lambda _: watchdog.stop() if self._watchdog is watchdog else None
        )
        try:
            await stream.write(self._encode(request, op) + b"\n")
            reply = await self._await_reply(stream, watchdog)
        except SandroomError:
            raise
        except OSError as error:
            self._stream = None
            raise commands.spawn_failure(error, self._room.exec_defaults.workdir) from None
        finally:
            watchdog.cancel()
            self._transcript = self._watchdog = None
            self._recorder.end_cell()
        if stream.ended:
            self._stream, self._lost_variables = None, True
        result = watchdog.result(reply.exit_code, transcript.capture)
        value = await _read_value(reply)
        background, is_cut = self._recorder.take_background()
        return Cell(
            **asdict(replace(result, truncated=result.truncated or reply.truncated or is_cut)),
            **transcript.fields(has_result=reply.text is not None and not reply.is_shown),
            value=value,
            value_omitted=reply.value_omitted,
            text=reply.text,
            background=background,
            error=reply.error,
            state_lost=self._lost_variables,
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
            if stream.exit_code == 127 and not self._reply:
                message += self._explain_not_found()
            return _Reply(stream.exit_code or 0, error=CellError("InterpreterDied", message, ""))
        if watchdog.stopping:  # it may have started more on its way out
            stream.interrupt()
        await stream.sync(renews_pipes=reply.renews_pipes)
        if watchdog.killing:  # the reply crossed our SIGKILL
            await stream.until()
        return reply

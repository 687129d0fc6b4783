"""Handles on a process that runs in a room."""

import inspect
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from signal import Signals
from typing import Any, TypeVar

import msgspec

from sandroom.api.capture import OnText, TextCallbacks, new_decoder
from sandroom.api.diagnostics import logger
from sandroom.api.errors import InvalidRequestError
from sandroom.api.operations import rooms as ops
from sandroom.api.operations.base import Operation
from sandroom.api.results import CellEvent, ProcessInfo, Result, StreamName
from sandroom.api.specs import as_bytes, path_text
from sandroom.sdk.host_paths import StrPath
from sandroom.sdk.transport.link import Link, blocking, iterate

R = TypeVar("R")
OnDisplay = Callable[[CellEvent], object] | None


def as_command(command: str | Sequence[StrPath]) -> Any:
    return [path_text(word) for word in command] if isinstance(command, list | tuple) else command


async def call_streaming(
    link: Link, op: Operation[R], on_stdout: OnText, on_stderr: OnText, on_display: OnDisplay = None
) -> R:
    """Runs an operation, and gives its output to the callbacks as text, or as a CellEvent."""
    if not (on_stdout or on_stderr or on_display):
        return await link.call(op)
    if any(callback and not callable(callback) for callback in (on_stdout, on_stderr, on_display)):
        raise InvalidRequestError("on_stdout, on_stderr and on_display take a function.")
    callbacks = TextCallbacks(stdout=on_stdout, stderr=on_stderr)

    def on_output(name: str, data: bytes) -> object:
        if name == "display" and on_display:
            return on_display(msgspec.json.decode(data, type=CellEvent))
        return callbacks(name, data)

    result = await link.call(op, on_output)
    for name in ("stdout", "stderr"):  # flushes a character that was cut short
        if inspect.isawaitable(handled := callbacks(name, b"")):
            await handled
    return result


class AsyncProcess:
    """A `Process` for async code, which `AsyncRoom.spawn` returns. Read it with `async for`."""

    def __init__(self, link: Link, room: str, info: ProcessInfo) -> None:
        self.id = info.id
        self.pid = info.pid
        self._link = link
        self._room = room
        self._offset = 0
        self._unread: list[tuple[StreamName, bytes]] = []
        self._decoders = {"stdout": new_decoder("replace"), "stderr": new_decoder("replace")}

    async def output(self) -> AsyncIterator[tuple[StreamName, bytes]]:
        """Yields the output as bytes, as `Process.output` does."""
        ended = False
        while self._unread or not ended:
            if self._unread:
                yield self._unread.pop()
                continue
            op = ops.ReadOutput(room=self._room, process=self.id, offset=self._offset)
            output = await self._link.call(op)
            self._unread = output.pieces[::-1]  # reversed, so that `pop` takes the oldest
            size = sum(len(data) for _, data in output.pieces)
            if (skipped := output.offset - size - self._offset) > 0:
                logger.warning(
                    "The process %s wrote %d bytes that were dropped before they were read.",
                    self.id,
                    skipped,
                )
            self._offset = output.offset
            ended = output.ended

    async def __aiter__(self) -> AsyncIterator[str]:
        async for name, data in self.output():
            if text := self._decoders[name].decode(data):
                yield text
        if rest := "".join(decoder.decode(b"", final=True) for decoder in self._decoders.values()):
            yield rest

    async def write(self, data: str | bytes) -> None:
        """Writes to the process's stdin, and waits while the process is not reading.

        Args:
            data: Bytes, or text, which is sent as UTF-8.
        """
        await self._link.call(ops.WriteInput(room=self._room, process=self.id, data=as_bytes(data)))

    async def close_stdin(self) -> None:
        """Ends the process's input. On a terminal, this types Ctrl-D."""
        await self._link.call(ops.WriteInput(room=self._room, process=self.id, end=True))

    async def resize(self, rows: int, columns: int) -> None:
        """Changes the size of the process's terminal.

        Args:
            rows, columns: The new size, in characters.
        """
        await self._link.call(
            ops.Resize(room=self._room, process=self.id, rows=rows, columns=columns)
        )

    async def kill(self, signal: int = 9) -> None:
        """Sends a signal to the process's group. `SIGKILL` reaches everything that it started.

        Args:
            signal: A member of `signal.Signals`, or a signal's number on Linux. The default is
                `SIGKILL`.
        """
        from sandroom.images.signals import signal_number

        if isinstance(signal, Signals):
            signal = signal_number(signal.name) or 0  # which is refused
        number = int(signal) if isinstance(signal, int) else signal
        await self._link.call(ops.Signal(room=self._room, process=self.id, signal=number))

    async def wait(self, timeout: float | None = None) -> Result:
        """Waits for the process to end, and returns its `Result`.

        The result has the last `limits.output` bytes of its output.

        Args:
            timeout: The seconds to wait. By default there is no limit.

        Raises:
            WaitTimeoutError: The time has passed. The process is still running.
        """
        return await self._link.call(ops.Wait(room=self._room, process=self.id, timeout=timeout))


class Process:
    """A command that runs in a room while your program goes on. `Room.spawn` returns one.

    Iterating over it gives its stdout and stderr as text, in order of arrival, until it ends.

    Attributes:
        id: The id that `Room.attach` takes.
        pid: Its process id, as the room sees it.
    """

    def __init__(self, inner: AsyncProcess) -> None:
        self._inner = inner
        self.id = inner.id
        self.pid = inner.pid

    def output(self) -> Iterator[tuple[StreamName, bytes]]:
        """Yields the output as pairs of `"stdout"` or `"stderr"` and bytes, until the process ends.

        It starts where this handle last stopped reading.
        """
        return iterate(self._inner.output())

    def __iter__(self) -> Iterator[str]:
        return iterate(aiter(self._inner))

    write = blocking(AsyncProcess.write)
    close_stdin = blocking(AsyncProcess.close_stdin)
    resize = blocking(AsyncProcess.resize)
    kill = blocking(AsyncProcess.kill)
    wait = blocking(AsyncProcess.wait)

"""One process in a room, or one relayed socket, with flow control in both directions."""

import asyncio
import os
import signal
from collections.abc import Callable
from typing import NamedTuple, Protocol

from sandroom.protocol import frames
from sandroom.protocol.frames import WINDOW, WORD, ProtocolError, Scope

# 1 is stdout, 2 stderr, and 0 the way back on a duplex stdin. 3 and 4 are an earlier stdout and
# stderr, which only a stream that has renewed its pipes has.
OnOutput = Callable[[int, bytes], None]


def discard(number: int, data: bytes) -> None:
    pass


class Sender(Protocol):
    def __call__(
        self, stream: int, kind: int, payload: bytes = ..., argument: int = ...
    ) -> None: ...


class Activity(NamedTuple):
    cpu_seconds: float
    is_waiting: bool  # of its own accord, and not for a processor or a disk


class Stream:
    """The host's view of one process. `Connection` makes it and feeds it frames."""

    def __init__(self, number: int, send: Sender, on_output: OnOutput) -> None:
        self.number = number
        self.pid = 0
        self.exit_code: int | None = None
        self.failure: Exception | None = None  # OSError if it never started
        self.ended = False
        self.held = False  # while true, the room gets no credit for more output
        self.on_end: Callable[[], None] | None = None
        self._send = send
        self.on_output = on_output
        self.input_credit = WINDOW
        self._unacknowledged = 0
        self.syncs = 0  # how many SYNC frames have arrived
        self.has_earlier_pipes = False
        self._activity: Activity | None = None
        self._waiters: list[asyncio.Future[None]] = []
        self._writing: asyncio.Lock | None = None

    def receive(self, kind: int, argument: int, payload: bytes) -> None:
        last_output = 2 + frames.EARLIER * self.has_earlier_pipes
        if kind == frames.OUTPUT and argument <= last_output and payload:
            self._unacknowledged += len(payload)
            if self._unacknowledged > WINDOW:
                raise ProtocolError("it sent output without credit")
            self.on_output(argument, payload)
            self.acknowledge()
        elif kind == frames.CREDIT:
            self.input_credit += frames.word(payload)
            if self.input_credit > WINDOW:
                raise ProtocolError("it granted more credit than was used")
        elif kind == frames.EXITED and (exit_code := frames.word(payload)) < 256:
            self.exit_code = exit_code
            self.end()
        elif kind == frames.FAILED and 0 < (number := frames.word(payload)) < 256:
            self.end(OSError(number, os.strerror(number)))
        elif kind == frames.STARTED:
            self.pid = frames.word(payload)
        elif kind == frames.SYNC:
            self.syncs += 1
        elif kind == frames.PROBE:
            ticks, is_waiting = divmod(frames.word(payload), 2)
            self._activity = Activity(ticks / 100, bool(is_waiting))
        else:
            raise ProtocolError(f"it sent a malformed frame of kind {kind}")
        self.wake()

    def acknowledge(self) -> None:
        """Gives the room credit for more output, once half of the window has been used."""
        if self._unacknowledged >= WINDOW // 2 and not self.held:
            self._send(self.number, frames.CREDIT, WORD.pack(self._unacknowledged))
            self._unacknowledged = 0

    def end(self, failure: Exception | None = None) -> None:
        self.ended, self.failure = True, failure
        if self.on_end:
            self.on_end()
        self.on_end, self.on_output = None, discard  # this breaks their reference cycles
        self.wake()

    def wake(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)

    async def until(self, condition: Callable[[], object] = bool) -> None:
        """Waits for the condition or the end of the process, and raises if it failed."""
        while not (self.ended or condition()):
            waiter = asyncio.get_running_loop().create_future()
            self._waiters.append(waiter)
            try:
                await waiter
            finally:
                self._waiters.remove(waiter)
        if self.failure:
            raise self.failure

    async def write(self, data: bytes) -> None:
        """Waits for credit. What an ended process did not take is dropped."""
        self._writing = self._writing or asyncio.Lock()
        async with self._writing:
            sent = 0
            while sent < len(data) and not self.ended:
                piece = data[sent : sent + min(self.input_credit, WINDOW // 4)]
                if piece:
                    self._send(self.number, frames.INPUT, piece)
                    self.input_credit -= len(piece)
                    sent += len(piece)
                else:
                    await self.until(lambda: self.input_credit)

    def end_input(self) -> None:
        self._send(self.number, frames.INPUT_END)

    async def sync(self, *, renews_pipes: bool = False) -> None:
        """Returns once everything that the process has written so far has arrived.

        With `renews_pipes`, a cell runner that may have left children then gets new pipes.
        """
        before = self.syncs
        self.has_earlier_pipes |= renews_pipes
        self._send(self.number, frames.SYNC, b"", frames.RENEWS_PIPES if renews_pipes else 0)
        await self.until(lambda: self.syncs > before)

    def probe(self) -> Activity | None:
        """Asks what the process is doing. Returns the answer that came since the last call."""
        answer, self._activity = self._activity, None
        self._send(self.number, frames.PROBE)
        return answer

    def signal(self, number: int) -> None:
        """Signals the command's process group. SIGKILL ends everything that it started."""
        scope = Scope.TREE if number == 9 else Scope.GROUP
        self._send(self.number, frames.SIGNAL, WORD.pack(scope), number)

    def interrupt(self) -> None:
        """For a cell runner: kills what it started since its last input.

        The runner gets SIGURG, because os.system() makes it ignore SIGINT.
        """
        self._send(self.number, frames.SIGNAL, WORD.pack(Scope.RECENT), signal.SIGURG)

    def signal_shell(self, number: int, kill_mark: int = 0) -> None:
        """For a session's shell: signals it alone, then kills what it started under the mark."""
        self._send(
            self.number, frames.SIGNAL, WORD.pack(Scope.MARKED) + WORD.pack(kill_mark), number
        )

    def resize(self, rows: int, columns: int) -> None:
        self._send(self.number, frames.RESIZE, WORD.pack(rows) + WORD.pack(columns))

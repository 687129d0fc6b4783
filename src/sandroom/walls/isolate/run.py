"""One call into the guest, from its first message to its last: answers what it asks meanwhile."""

import base64
import os
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from sandroom.api.capture import Capture
from sandroom.walls.isolate import values
from sandroom.walls.isolate.clock import CoarseClock, virtual_start
from sandroom.walls.isolate.files import FileView
from sandroom.walls.isolate.machine import Crashed, Machine, Meter
from sandroom.walls.isolate.stacks import Act, with_enough_stack

if TYPE_CHECKING:
    from sandroom.walls.isolate.calls import Calls
    from sandroom.walls.isolate.runtime import Runtime

_MALFORMED = (ValueError, TypeError, RecursionError, OverflowError)


class Run:
    def __init__(
        self, runtime: "Runtime", meter: Meter, capture: Capture, clock: CoarseClock
    ) -> None:
        self.meter = meter
        self.exit_code = 0  # from process.exit
        self.files: FileView | None = None  # made on first use
        self._runtime = runtime
        self._clock = clock
        self.capture = capture
        self._calls: Calls | None = None
        self._last: Any = None

    @property
    def calls(self) -> "Calls":
        if not self._calls:
            from sandroom.walls.isolate.calls import Calls

            self._calls = Calls(self._runtime.grants, self._runtime.usage, self.meter)
        return self._calls

    def stop(self, reason: str) -> None:
        """From any thread."""
        self.meter.stop = self.meter.stop or reason
        if self._calls:
            self._calls.wake()

    def _plan(self, message: Any, size: int) -> Act:
        """Checks a message. What this gives acts on it, and may run the caller's own code."""
        grants = self._runtime.grants
        match message:
            case ["done", dict()] | ["wait", int() | None]:
                self._last = message
            case ["write", 1 | 2 as stream, str(text)]:
                data = text.encode()
                return lambda: self.capture(stream, data)
            case ["call", str(name), list(arguments)]:
                return lambda: self.calls.call(name, arguments, size)
            case ["fetch", str(method), str(url), list(fields), str() | None as text]:
                headers = [(str(name), str(value)) for name, value in fields]
                body = None if text is None else base64.b64decode(text)
                return lambda: self.calls.fetch(method, url, headers, body)
            case ["cancel", int(number)]:
                self.calls.cancel(number)
            case ["exit", int(code)]:
                self.exit_code = code % 256
                self.stop("exit")
            case ["now"] if grants.clock == "real":
                return lambda: time.time_ns() // 1000 / 1000
            case ["now"] if virtual_start(grants) is None:
                return self._clock.read
            case ["entropy", int(count)] if count <= 65536:
                data = os.urandom(count)
                return lambda: base64.b64encode(data).decode()
            case ["module", str(name)]:
                return lambda: grants.modules.get(name)
            case ["functions"]:
                return lambda: sorted(grants.functions)
            case ["env"]:
                return lambda: values.encode(dict(grants.env))
            case ["seed"]:
                return lambda: grants.seed
            case ["clock"]:
                return lambda: virtual_start(grants)
            case _:
                self.files = self.files or FileView(self._runtime.files)
                stored = self.files.answer(message)
                return lambda: stored
        return lambda: None

    def _answer(self, on_caller: Callable[[Act], object], data: bytes) -> bytes:
        try:
            act = self._plan(values.loads(data), len(data))
        except _MALFORMED:
            raise Crashed("it sent a malformed message") from None
        reply = on_caller(act)
        return b"null" if reply is None else values.dumps(reply)

    def converse(self, machine: Machine, message: list[Any], pages: int) -> dict[str, Any]:
        """The guest's result, which is empty if the meter stopped it."""
        try:
            return with_enough_stack(partial(self._converse, machine, message, pages), self._abort)
        finally:
            if self._calls:
                self._calls.close()
            if self.meter.raised:
                raise self.meter.raised

    def _abort(self, error: BaseException) -> None:
        self.meter.raised = self.meter.raised or error
        self.stop("raised")

    def _converse(
        self, machine: Machine, message: list[Any], pages: int, on_caller: Callable[[Act], object]
    ) -> dict[str, Any]:
        meter, answer = self.meter, partial(self._answer, on_caller)
        if meter.stop:  # before it began, so the guest need not be disturbed
            return {}
        self._clock.start_cell()
        while True:
            self._last = None
            machine.enter(values.dumps(message), meter, pages, answer)
            if meter.stop:
                return {}
            if not self._last:
                raise Crashed("it gave no answer")
            if self._last[0] == "done":
                result: dict[str, Any] = self._last[1]
                return result
            try:
                message = self.calls.next_event(self._last[1])
            except _MALFORMED:
                raise Crashed("it sent a malformed message") from None
            if meter.check():
                return {}
            waited = self._last[1] if message[0] == "wake" else message[3]
            self._clock.advance(waited or 0)

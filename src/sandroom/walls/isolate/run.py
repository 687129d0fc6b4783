"""One call into the guest, such as a cell, and the host's answers to its messages meanwhile."""

import base64
import os
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from sandroom.api.capture import Capture
from sandroom.api.limits import Quota
from sandroom.walls.isolate import guest, values
from sandroom.walls.isolate.clock import CoarseClock, virtual_start
from sandroom.walls.isolate.files import FileStore, FileView
from sandroom.walls.isolate.grants import Grants
from sandroom.walls.isolate.machine import Crashed, Machine, Meter
from sandroom.walls.isolate.stacks import Action, with_enough_stack

if TYPE_CHECKING:
    from sandroom.walls.isolate.approvals import StoppedCell
    from sandroom.walls.isolate.calls import Calls, CallUsage

_MALFORMED = (ValueError, TypeError, RecursionError, OverflowError)


class Host(Protocol):
    """The parts of an isolate that outlast a run. A run reads each only when the guest needs it."""

    grants: Grants
    quota: Quota

    @property
    def files(self) -> FileStore: ...

    @property
    def usage(self) -> "CallUsage": ...


class Run:
    """Serves one call into the guest, within the budget of `meter`. Output goes to `capture`."""

    def __init__(self, host: Host, meter: Meter, capture: Capture, clock: CoarseClock) -> None:
        self.meter = meter
        self.exit_code = 0  # from process.exit
        self.needs_approval = False  # the guest waits only for that, and for timers
        self.resumes: tuple[StoppedCell, Mapping[str, str | None]] | None = None  # as for `resume`
        self.files: FileView | None = None  # made on first use
        self._host = host
        self._clock = clock
        self.capture = capture
        self._calls: Calls | None = None
        self._stripped: dict[str, str] = {}  # by module, since stripping costs the guest no gas
        self._final_message: Any = None  # ["done", result] or ["wait", milliseconds]

    @property
    def calls(self) -> "Calls":
        if not self._calls:
            from sandroom.walls.isolate.calls import Calls

            self._calls = Calls(self._host.grants, self._host.usage, self.meter)
        return self._calls

    def stop(self, reason: str) -> None:
        """Makes the run end soon. Any thread may call this."""
        self.meter.stop = self.meter.stop or reason
        if self._calls:
            self._calls.wake()

    def strip_types(self, code: str, *, module: bool = False) -> str:
        from sandroom.walls.isolate.typescript import strip_types

        return strip_types(code, self.meter, self._host.quota.memory or 0, module=module)

    def _module(self, name: str) -> str | None:
        source = self._host.grants.modules.get(name)
        if source is None or not name.endswith((".ts", ".mts", ".cts")):
            return source
        if name not in self._stripped:
            self._stripped[name] = self.strip_types(source, module=True)
        return self._stripped[name]

    def _action_for(self, message: Any, request: bytes) -> Action:
        """Validates a guest's message, and returns the action that gives its reply.

        The two steps are apart because an action may run the caller's own code. It must do so on
        the caller's thread, and its exceptions must not be taken for a malformed message.
        """
        grants = self._host.grants
        match message:
            case ["done", dict()] | ["wait", int() | None]:
                self._final_message = message
            case ["write", 1 | 2 as stream, str(text)]:
                data = text.encode()
                return lambda: self.capture(stream, data)
            case ["call", str(name), list(arguments)]:
                return lambda: self.calls.call(name, arguments, request)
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
                return lambda: self._module(name)
            case ["bundle", str(name)]:
                return lambda: guest.read_bundle(name)
            case ["functions"]:
                return lambda: sorted(grants.functions)
            case ["env"]:
                return lambda: values.encode(dict(grants.env))
            case ["seed"]:
                return lambda: grants.seed
            case ["clock"]:
                return lambda: virtual_start(grants)
            case _:
                self.files = self.files or FileView(self._host.files)
                stored = self.files.answer(message)
                return lambda: stored
        return lambda: None

    def _answer(self, on_caller: Callable[[Action], object], data: bytes) -> bytes:
        try:
            action = self._action_for(values.loads(data), data)
        except _MALFORMED:
            raise Crashed("it sent a malformed message") from None
        reply = on_caller(action)
        if isinstance(reply, bytes):  # a bundle's file, which is sent as it is
            return reply
        return b"null" if reply is None else values.dumps(reply)

    def execute(self, machine: Machine, message: list[Any], pages: int) -> dict[str, Any]:
        """Sends `message` and returns the guest's result, which is empty if the run was stopped."""
        try:
            return with_enough_stack(partial(self._execute, machine, message, pages), self._abort)
        finally:
            if self._calls:
                self._calls.close()
            if self.meter.raised:
                raise self.meter.raised

    def resume(
        self,
        machine: Machine,
        cell: "StoppedCell",
        errors: Mapping[str, str | None],
        restored: bool,
        pages: int,
    ) -> dict[str, Any]:
        """Like `execute`, for a cell that stopped. `errors` is as `StoppedCell.accept` gives it."""
        try:
            self.calls.take_up(cell, errors)
        except BaseException:
            self.calls.close()
            raise
        if self.meter.check():
            return {}
        if message := self.calls.next_event(None):
            return self.execute(machine, [*message, restored], pages)
        self.needs_approval = True
        return {}

    def stopped_cell(self) -> "StoppedCell":
        from sandroom.walls.isolate.approvals import StoppedCell

        gas = self.meter.used + (self.resumes[0].gas if self.resumes else 0)
        return StoppedCell(list(self.calls.held.values()), self.calls.last_number, gas)

    def _abort(self, error: BaseException) -> None:
        self.meter.raised = self.meter.raised or error
        self.stop("raised")

    def _execute(
        self,
        machine: Machine,
        message: list[Any],
        pages: int,
        on_caller: Callable[[Action], object],
    ) -> dict[str, Any]:
        meter, answer = self.meter, partial(self._answer, on_caller)
        if meter.stop:  # before it began, so the guest need not be disturbed
            return {}
        self._clock.start_cell()
        while True:
            self._final_message = None
            machine.enter(values.dumps(message), meter, pages, answer)
            if meter.stop:
                return {}
            if not self._final_message:
                raise Crashed("it gave no answer")
            kind, value = self._final_message
            if kind == "done":
                result: dict[str, Any] = value
                return result
            try:
                event = self.calls.next_event(value)
            except _MALFORMED:
                raise Crashed("it sent a malformed message") from None
            if meter.check():
                return {}
            if not event:
                self.needs_approval = True
                return {}
            message = event
            waited = value if message[0] == "wake" else message[3]
            self._clock.advance(waited or 0)

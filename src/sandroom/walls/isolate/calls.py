"""Makes one run's calls to host functions and to fetch, and waits for those and for timers."""

import itertools
import math
import queue
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from sandroom.api.calls import (
    BAD_ARGUMENTS,
    MAX_REQUEST,
    MAX_RUNNING,
    BadArguments,
    current_key,
    describe_failure,
    new_key,
    refusal,
)
from sandroom.api.errors import FunctionError
from sandroom.api.retries import TOO_MANY_UNKNOWN, UnknownCall, UnknownCalls, not_repeated, overdue
from sandroom.api.threads import start_thread
from sandroom.walls.isolate import values
from sandroom.walls.isolate.grants import Grants
from sandroom.walls.isolate.machine import Meter

if TYPE_CHECKING:
    from sandroom.walls.isolate.approvals import HeldCall, StoppedCell

_MAX_PENDING = 1024
_MAX_PENDING_BYTES = 8 * MAX_REQUEST
_MAX_FETCHES = 6
_BUSY = f"{MAX_RUNNING} host calls are running already."
_NO_FETCH = (
    'fetch has no network. Use Room(wall="isolate", network=Network(allow=[...])), or grant a '
    "host function."
)
Reply = list[Any]  # ["value", data], ["error", message] or ["later", id]


class CallUsage:
    """Counts across all of an isolate's runs: calls of each function, and threads still busy."""

    def __init__(self) -> None:
        self.calls: Counter[str] = Counter()
        self.threads = threading.BoundedSemaphore(MAX_RUNNING)
        self.unknown = UnknownCalls()


class _Pending(NamedTuple):
    name: str  # empty for a fetch
    future: Future[Any]
    expiry: float  # on time.monotonic
    request: bytes  # the guest's message
    settle: Callable[..., None]  # records the outcome in the ledger
    explain: Callable[[BaseException], str]  # words a failure for the guest
    key: str = ""
    runs_once: bool = False  # as in UnknownCall


def _record_nothing(*_: object, **__: object) -> None:
    pass


class Calls:
    """The host calls that one run has under way. Only `wake` may be used from another thread."""

    def __init__(self, grants: Grants, usage: CallUsage, meter: Meter) -> None:
        self._grants = grants
        self._usage = usage
        self._meter = meter
        self.last_number = 0
        self.held: dict[int, HeldCall] = {}  # for approval
        self._answered: deque[tuple[int, Reply]] = deque()  # of those, as a cell is resumed
        self._pending: dict[int, _Pending] = {}
        self._wakeups: queue.SimpleQueue[object] = queue.SimpleQueue()

    def wake(self, _: object = None) -> None:
        self._wakeups.put(None)

    def _wait_for(self, condition: Callable[[], object], until: float) -> None:
        until = min(until, self._meter.deadline)
        while not (condition() or self._meter.check()):
            left = until - time.monotonic()
            if left <= 0:
                return
            with suppress(queue.Empty):
                self._wakeups.get(timeout=min(left, 3600))

    def _is_full(self, size: int) -> bool:
        held = sum(len(call.request) for call in self._pending.values())
        return len(self._pending) >= _MAX_PENDING or held + size > _MAX_PENDING_BYTES

    def _next_number(self) -> int:
        self.last_number += 1
        return self.last_number

    def _start(self, function: Callable[[], object], inline: bool, key: str | None) -> Future[Any]:
        """Runs the caller's own code, in the thread's slot that has been taken for it."""

        def work() -> object:
            outer = current_key.set(key)
            try:
                return function()
            finally:
                current_key.reset(outer)
                self._usage.threads.release()

        if not inline:
            future = start_thread(work)
            future.add_done_callback(self.wake)
            return future
        future = Future()
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)
        return future

    def _refuse(self, name: str, reason: str) -> Reply:
        if self._grants.ledger:
            self._grants.ledger.refuse(name, reason)
        return ["error", reason]

    def call(self, name: str, arguments: list[Any], request: bytes) -> Reply:
        """Calls a host function and waits for it. One that returns a Future is answered later."""
        if reason := refusal(self._grants.functions, self._usage.calls, name):
            return self._refuse(name, reason)
        if self._is_full(len(request)):
            reason = "Too many host calls are waiting, or their arguments are too large."
            return self._refuse(name, reason)
        granted, number = self._grants.functions[name], self._next_number()
        earlier = self._usage.unknown.find(request)
        match earlier and earlier.on_retry(granted):
            case "refuse":
                return self._refuse(name, not_repeated(name))
            case "wait" if earlier:
                earlier.future.add_done_callback(self.wake)
                return self._await(number, name, request, earlier, as_promise=granted.approval)
        if self._usage.unknown.is_full(earlier):
            return self._refuse(name, TOO_MANY_UNKNOWN)
        if granted.approval:
            return self._hold(number, name, arguments, request)
        return self._run(number, name, arguments, request, earlier.key if earlier else new_key())

    def _run(self, number: int, name: str, arguments: list[Any], request: bytes, key: str) -> Reply:
        granted, ledger = self._grants.functions[name], self._grants.ledger
        if not self._usage.threads.acquire(blocking=False):
            return self._refuse(name, _BUSY)
        try:
            settle = ledger.begin(name, key) if ledger else _record_nothing
        except FunctionError as error:
            self._usage.threads.release()
            return ["error", error.message]
        self._usage.calls[name] += 1
        future = self._start(partial(granted.function, *arguments), granted.inline, key)
        started = UnknownCall(key, future, settle, granted.approval)
        return self._await(number, name, request, started, as_promise=False)

    def _await(
        self, number: int, name: str, request: bytes, started: UnknownCall, *, as_promise: bool
    ) -> Reply:
        key, future, settle, runs_once, _ = started
        expiry = time.monotonic() + self._grants.functions[name].timeout
        explain = partial(describe_failure, name)
        call = _Pending(name, future, expiry, request, settle, explain, key, runs_once)
        self._pending[number] = call
        self._wait_for(future.done, expiry)
        if future.done() and not future.exception() and isinstance(future.result(), Future):
            return self._defer(number, call._replace(future=future.result()))
        return ["later", number] if as_promise else self._finish(number)

    def _hold(self, number: int, name: str, arguments: list[Any], request: bytes) -> Reply:
        """Checks a call that needs approval, and gives the guest a promise for it."""
        from sandroom.api.approvals import TOO_MANY, show
        from sandroom.walls.isolate.approvals import HeldCall, has_space

        granted = self._grants.functions[name]
        if not has_space(self.held, len(request)):
            return self._refuse(name, TOO_MANY)
        if not self._usage.threads.acquire(blocking=False):
            return self._refuse(name, _BUSY)
        checking = self._start(partial(show, granted, arguments, {}), granted.inline, None)
        self._wait_for(checking.done, math.inf)
        if not checking.done():
            return ["error", "The cell was stopped."]
        if error := checking.exception():
            message = describe_failure(name, error)
            self._refuse(name, BAD_ARGUMENTS if isinstance(error, BadArguments) else message)
            return ["error", message]
        call = HeldCall.new(number, request, name, checking.result())
        if not has_space(self.held, call.size):
            return self._refuse(name, TOO_MANY)
        self.held[number] = call
        return ["later", number]

    def take_up(self, cell: "StoppedCell", errors: Mapping[str, str | None]) -> None:
        """Runs a stopped cell's approved calls to their end, before the guest hears of any.

        Otherwise a denial that ends the cell would cut short the calls approved with it.
        """
        from sandroom.walls.isolate.approvals import read_request

        self.last_number = cell.last_number
        replies: dict[int, Reply] = {}
        for call in cell.calls:
            number, request = call.saved.number, call.saved.request
            if call.id not in errors:
                self.held[number] = call
            elif errors[call.id] is not None:
                replies[number] = ["error", errors[call.id]]
            elif reason := refusal(self._grants.functions, self._usage.calls, call.name):
                replies[number] = self._refuse(call.name, reason)
            elif not self._meter.check():
                replies[number] = self._run(number, *read_request(request), request, call.id)
        for number, reply in replies.items():
            if running := self._pending.get(number):
                self._wait_for(running.future.done, running.expiry)
            self._answered.append((number, self._finish(number) if running else reply))

    def fetch(self, method: str, url: str, headers: Any, body: bytes | None) -> Reply:
        if not self._grants.fetch:
            return ["error", _NO_FETCH]
        if sum(call.name == "" for call in self._pending.values()) >= _MAX_FETCHES:
            return ["error", f"{_MAX_FETCHES} requests are waiting already."]
        future = self._grants.fetch(method, url, headers, body)
        call = _Pending("", future, math.inf, b"", _record_nothing, lambda e: str(e.args[0]))
        return self._defer(self._next_number(), call)

    def _defer(self, number: int, call: _Pending) -> Reply:
        self._pending[number] = call
        call.future.add_done_callback(self.wake)
        return ["later", number]

    def _finish(self, number: int) -> Reply:
        """Records a call's outcome and returns the guest's reply. A late call is given up."""
        call = self._pending.pop(number)
        reply: Reply
        if not call.future.done() or call.future.cancelled():
            call.future.cancel()
            if call.name:
                runs_once = call.runs_once or call.expiry <= time.monotonic()
                unknown = UnknownCall(call.key, call.future, call.settle, runs_once)
                self._usage.unknown.add(call.request, unknown)
            message = overdue(call.name or "fetch")
            call.settle("unknown", error=message)
            return ["error", message]
        self._usage.unknown.remove(call.request)
        if error := call.future.exception():
            reply = ["error", call.explain(error)]
            if isinstance(error, BadArguments):
                self._usage.calls[call.name] -= 1
                call.settle("refused", error=BAD_ARGUMENTS)
                return reply
        else:
            try:
                reply = ["value", values.encode(call.future.result())]
            except (TypeError, ValueError):
                reply = ["error", f"{call.name} returned something that is not plain data."]
        call.settle("completed", error=reply[1] if reply[0] == "error" else None)
        return reply

    def cancel(self, number: int) -> None:
        if number in self._pending:
            self._finish(number)

    def next_event(self, delay: int | None) -> list[Any] | None:
        """Waits for a call or a timer. With a seed, calls come in order, and before any timer.

        None means that the cell stops for approval. It does not wait for its timers first, since
        those may repeat for ever, or be the code's own limit on this wait.
        """
        if self._answered:
            return ["settle", *self._answered.popleft(), 0]
        if self.held and not self._pending:
            return None
        started = time.monotonic()
        in_order = self._grants.seed is not None
        awaited = dict(itertools.islice(self._pending.items(), 1 if in_order else None))
        if delay is None and not awaited:
            raise ValueError("it waited for nothing")
        if in_order and awaited:
            delay = None
        timer = math.inf if delay is None else started + delay / 1000

        def finished() -> int | None:
            now = time.monotonic()
            for number, call in awaited.items():
                if call.future.done() or call.expiry <= now:
                    return number
            return None

        self._wait_for(finished, min([timer, *(call.expiry for call in awaited.values())]))
        number = finished()
        if number is None:
            return ["wake"]
        waited = 0 if delay is None else min(int((time.monotonic() - started) * 1000), delay)
        return ["settle", number, self._finish(number), waited]

    def close(self) -> None:
        for number in list(self._pending):
            self._finish(number)

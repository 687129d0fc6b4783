"""Makes one run's calls to host functions and to fetch, and waits for those and for timers."""

import itertools
import math
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from sandroom.api.calls import (
    BAD_ARGUMENTS,
    MAX_REQUEST,
    MAX_RUNNING,
    BadArguments,
    describe_failure,
    refusal,
)
from sandroom.api.errors import FunctionError
from sandroom.api.specs import Function
from sandroom.api.threads import start_thread
from sandroom.walls.isolate import values
from sandroom.walls.isolate.grants import Grants
from sandroom.walls.isolate.machine import Meter

_MAX_PENDING = 1024
_MAX_PENDING_BYTES = 8 * MAX_REQUEST
_MAX_FETCHES = 6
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


class _Pending(NamedTuple):
    name: str  # empty for a fetch
    future: Future[Any]
    expiry: float  # on time.monotonic
    size: int  # of the arguments
    settle: Callable[..., None]  # records the outcome in the ledger
    explain: Callable[[BaseException], str]  # words a failure for the guest


def _record_nothing(*_: object, **__: object) -> None:
    pass


class Calls:
    """The host calls that one run has under way. Only `wake` may be used from another thread."""

    def __init__(self, grants: Grants, usage: CallUsage, meter: Meter) -> None:
        self._grants = grants
        self._usage = usage
        self._meter = meter
        self._ids = itertools.count(1)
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
        held = sum(call.size for call in self._pending.values())
        return len(self._pending) >= _MAX_PENDING or held + size > _MAX_PENDING_BYTES

    def _start(self, granted: Function, arguments: list[Any]) -> Future[Any]:
        def work() -> object:
            try:
                return granted.function(*arguments)
            finally:
                self._usage.threads.release()

        if not granted.inline:
            future = start_thread(work)
            future.add_done_callback(self.wake)
            return future
        future = Future()
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)
        return future

    def _refusal(self, name: str, size: int) -> str | None:
        """Says why a call may not start. If it may, this has taken a thread's slot for it."""
        if reason := refusal(self._grants.functions, self._usage.calls, name):
            return reason
        if self._is_full(size):
            return "Too many host calls are waiting, or their arguments are too large."
        if not self._usage.threads.acquire(blocking=False):
            return f"{MAX_RUNNING} host calls are running already."
        return None

    def call(self, name: str, arguments: list[Any], size: int) -> Reply:
        """Calls a host function and waits for it. One that returns a Future is answered later."""
        ledger = self._grants.ledger
        if reason := self._refusal(name, size):
            if ledger:
                ledger.refuse(name, reason)
            return ["error", reason]
        try:
            settle = ledger.begin(name) if ledger else _record_nothing
        except FunctionError as error:
            self._usage.threads.release()
            return ["error", error.message]
        self._usage.calls[name] += 1
        granted, number = self._grants.functions[name], next(self._ids)
        expiry = time.monotonic() + granted.timeout
        future = self._start(granted, arguments)
        call = _Pending(name, future, expiry, size, settle, partial(describe_failure, name))
        self._pending[number] = call
        self._wait_for(future.done, expiry)
        if future.done() and not future.exception() and isinstance(future.result(), Future):
            return self._defer(number, call._replace(future=future.result()))
        return self._finish(number)

    def fetch(self, method: str, url: str, headers: Any, body: bytes | None) -> Reply:
        if not self._grants.fetch:
            return ["error", _NO_FETCH]
        if sum(call.name == "" for call in self._pending.values()) >= _MAX_FETCHES:
            return ["error", f"{_MAX_FETCHES} requests are waiting already."]
        future = self._grants.fetch(method, url, headers, body)
        call = _Pending("", future, math.inf, 0, _record_nothing, lambda e: str(e.args[0]))
        return self._defer(next(self._ids), call)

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
            message = f"{call.name or 'fetch'} did not return in time."
            call.settle("unknown", error=message)
            return ["error", message]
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

    def next_event(self, delay: int | None) -> list[Any]:
        """Waits for a call or a timer. With a seed, calls come in order, and before any timer."""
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

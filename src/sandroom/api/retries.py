"""Keeps the retry of a host call whose outcome is unknown from running its function again.

js/src/isolate/retries.js does the same.
"""

import hashlib
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from sandroom.api.specs import Function

if TYPE_CHECKING:
    from sandroom.api.audit import Settle

RETRY_SECONDS = 600  # after this, the same arguments make a new call
_REMEMBERED = 256


def overdue(name: str) -> str:
    return f"{name} did not return in time. Its outcome is unknown: it may still take effect."


def not_repeated(name: str) -> str:
    return f"{name} was not run again: the outcome of the same call is still unknown."


class UnknownCall(NamedTuple):
    """A call that was started, and whose result the code did not get."""

    key: str
    future: Future[Any]
    settle: "Settle"  # its entry in the ledger
    runs_once: bool  # it passed its deadline or was approved. If not, only its cell was stopped.
    is_failure: Callable[[Any], object] = lambda result: False

    def on_retry(self, granted: Function) -> Literal["run", "wait", "refuse"]:
        """Says whether a retry runs under the same key, gets this call's result, or fails.

        A late failure settles nothing, since it is usually the function's own timeout.
        """
        future = self.future
        if granted.idempotent or (future.done() and not self.runs_once):
            return "run"
        if not future.done():
            return "wait"
        has_failed = future.cancelled() or future.exception() or self.is_failure(future.result())
        return "refuse" if has_failed else "wait"


class UnknownCalls:
    """One room's or isolate's, by request. That holds the function's name and the arguments."""

    def __init__(self) -> None:
        self._calls: dict[bytes, tuple[float, UnknownCall]] = {}  # oldest first

    def add(self, request: bytes, call: UnknownCall) -> None:
        self.remove(request)
        self._calls[hashlib.sha256(request).digest()] = time.monotonic() + RETRY_SECONDS, call
        if len(self._calls) > _REMEMBERED:
            del self._calls[next(iter(self._calls))]

    def find(self, request: bytes) -> UnknownCall | None:
        while self._calls and next(iter(self._calls.values()))[0] < time.monotonic():
            del self._calls[next(iter(self._calls))]
        found = self._calls and self._calls.get(hashlib.sha256(request).digest())
        return found[1] if found else None

    def remove(self, request: bytes) -> None:
        if self._calls:
            self._calls.pop(hashlib.sha256(request).digest(), None)

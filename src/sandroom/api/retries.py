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
MAX_UNKNOWN = 10_000
MAX_AWAITED = 256  # of those, the ones that may hold a result, which can be large
TOO_MANY_UNKNOWN = (
    "Too many host calls have an unknown outcome, so no other is started. Each counts for ten "
    "minutes, or until a retry gets its result."
)
_NO_RESULT: Future[Any] = Future()
_NO_RESULT.cancel()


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

    def is_awaited(self) -> bool:
        """Whether it is still running, or has a result that a retry would get.

        A late failure settles nothing, since it is usually the function's own timeout.
        """
        future = self.future
        if not future.done():
            return True
        has_failed = future.cancelled() or future.exception() or self.is_failure(future.result())
        return self.runs_once and not has_failed

    def on_retry(self, granted: Function) -> Literal["run", "wait", "refuse"]:
        """Says whether a retry runs under the same key, gets this call's result, or fails."""
        if granted.idempotent:
            return "run"
        if self.is_awaited():
            return "wait"
        return "refuse" if self.runs_once else "run"


class UnknownCalls:
    """One room's or isolate's, by request. That holds the function's name and the arguments.

    None is forgotten early. The caller bounds them by starting no call while `is_full`.
    """

    def __init__(self) -> None:
        self._calls: dict[bytes, tuple[float, UnknownCall]] = {}  # oldest first
        self._awaited: set[bytes] = set()  # those that still have their own future

    def _forget(self, digest: bytes) -> None:
        self._calls.pop(digest, None)
        self._awaited.discard(digest)

    def _expire(self) -> None:
        while self._calls and next(iter(self._calls.values()))[0] < time.monotonic():
            self._forget(next(iter(self._calls)))

    def add(self, request: bytes, call: UnknownCall) -> None:
        self._forget(digest := hashlib.sha256(request).digest())
        self._calls[digest] = time.monotonic() + RETRY_SECONDS, call
        self._awaited.add(digest)

    def find(self, request: bytes) -> UnknownCall | None:
        self._expire()
        found = self._calls and self._calls.get(hashlib.sha256(request).digest())
        return found[1] if found else None

    def remove(self, request: bytes) -> None:
        if self._calls:
            self._forget(hashlib.sha256(request).digest())

    def is_full(self, earlier: UnknownCall | None) -> bool:
        """First makes space, by dropping the results and errors that no retry would get.

        The retry of an `earlier` call that is still awaited takes that one's place.
        """
        if earlier and earlier.is_awaited():
            return False
        self._expire()
        if len(self._awaited) >= MAX_AWAITED:
            for digest in list(self._awaited):
                expiry, call = self._calls[digest]
                if not call.is_awaited():
                    self._calls[digest] = expiry, call._replace(future=_NO_RESULT)
                    self._awaited.remove(digest)
        return len(self._awaited) >= MAX_AWAITED or len(self._calls) >= MAX_UNKNOWN

"""Shares the event loop between tenants that have long or many pieces of work.

asyncio runs all that is ready in each iteration, and a small call needs about ten iterations. So a
hundred streams that each take a moment would hold it up a thousand times. Here, such work waits for
a turn. An iteration has at most one, and tenants get them in rotation.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextvars import copy_context
from functools import partial

_EMPTY_ITERATION = 0.00008  # seconds. One that takes longer has run something.
_MAX_DEFERRALS = 4  # iterations for which a turn lets other work go first


class Scheduler:
    def __init__(self) -> None:
        self._queues: dict[object, deque[Callable[[], object]]] = {}  # whose turn is next, first
        self._is_running = False

    def call_in_turn(self, tenant: object, callback: Callable[[], object]) -> None:
        """One tenant's callbacks run in the order in which they were added.

        Each has the context variables of its caller. The timer's may be another tenant's.
        """
        self._queues.setdefault(tenant, deque()).append(partial(copy_context().run, callback))
        if not self._is_running:
            self._is_running = True
            self._after_iteration(0)

    def _after_iteration(self, deferrals: int) -> None:
        """A timer runs last in its iteration, after the callbacks of descriptors."""
        asyncio.get_running_loop().call_later(0, self._next_turn, time.monotonic(), deferrals)

    def _next_turn(self, since: float, deferrals: int) -> None:
        if time.monotonic() - since > _EMPTY_ITERATION and deferrals < _MAX_DEFERRALS:
            return self._after_iteration(deferrals + 1)
        tenant = next(iter(self._queues))
        queue = self._queues.pop(tenant)
        callback = queue.popleft()
        if queue:
            self._queues[tenant] = queue
        try:
            callback()
        finally:
            self._is_running = bool(self._queues)
            if self._is_running:
                self._after_iteration(0)

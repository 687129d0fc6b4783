"""What each tenant takes of this process: turns of the event loop, and memory for its output."""

import asyncio
import math
import os
import time
from collections.abc import Callable

from sandroom.api.errors import TooLargeError
from sandroom.api.tenants import TenantPolicy
from sandroom.api.units import format_size, parse_size
from sandroom.server.logs import log
from sandroom.server.middleware.scheduler import Scheduler

_TURN_SECONDS = 0.0005
_FEW_CALLS = 8
_STALLED_SECONDS = 10
_OLD_OUTPUT_SHARE = (
    1 / 4
)  # of the bound. Past it, processes' output is dropped before a call fails.
_DROPPED_AHEAD = 1 / 16  # of the bound, so that not every write has to look at every hold


class TenantHold:
    """Implements `Hold`."""

    __slots__ = ("_account", "can_shrink", "last_used", "on_evict", "size")

    def __init__(
        self, account: "TenantAccount", on_evict: Callable[[], object], can_shrink: bool
    ) -> None:
        self.can_shrink = can_shrink
        self.size = 0
        self.last_used = 0.0
        self.on_evict: Callable[[], object] | None = on_evict
        self._account = account

    def add(self, size: int) -> None:
        if not self.on_evict:
            return
        account = self._account
        self.size += size
        self.last_used = time.monotonic()
        account.held += size
        if self.size:
            account.holds.add(self)
        else:
            account.holds.discard(self)
        if size > 0 and account.held > account.max_held:
            account.evict()

    def rank(self, now: float) -> float:
        return self.size * (1 + min(now - self.last_used, _STALLED_SECONDS))

    def close(self) -> None:
        self.add(-self.size)
        self.on_evict = None


class TenantAccount:
    """Implements `Account`."""

    def __init__(self, tenant: str, scheduler: Scheduler) -> None:
        self.held = 0
        self.max_held: float = math.inf
        self.holds: set[TenantHold] = set()
        # With more, they would only wait for each other in the kernel, and hold its locks longer.
        self.launches = asyncio.Semaphore(max(os.cpu_count() or 1, 2))
        # These keep a core busy throughout, so one is left for the neighbours.
        self.quick_launches = asyncio.Semaphore(max((os.cpu_count() or 1) - 1, 1))
        self._tenant = tenant
        self._scheduler = scheduler
        self._policy: TenantPolicy | None = None
        self._turn_ends = 0.0
        self._waiting_calls = 0

    def follow(self, policy: TenantPolicy | None) -> None:
        if policy and policy is not self._policy:
            self._policy = policy
            self.max_held = parse_size("max_buffered", policy.max_buffered) or math.inf

    @property
    def has_turn(self) -> bool:
        return time.monotonic() < self._turn_ends

    def call_in_turn(self, callback: Callable[[], object]) -> None:
        self._scheduler.call_in_turn(self, callback)

    async def next_turn(self) -> None:
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.call_in_turn(lambda: None if turn.done() else turn.set_result(None))
        await turn
        self._turn_ends = time.monotonic() + _TURN_SECONDS

    async def start_call(self, under_way: int) -> None:
        """A tenant that has many calls under way starts the next ones in turns, and in order."""
        if under_way > _FEW_CALLS or self._waiting_calls:
            self._waiting_calls += 1
            try:
                await self.next_turn()
            finally:
                self._waiting_calls -= 1

    def hold(self, on_evict: Callable[[], object], *, can_shrink: bool = False) -> TenantHold:
        return TenantHold(self, on_evict, can_shrink)

    def evict(self) -> None:
        """Makes space. What is large and has not moved for a long time goes first."""
        while self.held > self.max_held and self.holds:
            before, now = self.held, time.monotonic()
            holds = [*self.holds]  # a copy, since the garbage collector may close one meanwhile
            old_output = sum(hold.size for hold in holds if hold.can_shrink)
            over_share = old_output - self.max_held * _OLD_OUTPUT_SHARE
            shrinks, excess = over_share > 0, before - self.max_held
            if shrinks:
                excess = min(excess, over_share) + self.max_held * _DROPPED_AHEAD
            holds = [hold for hold in holds if hold.can_shrink == shrinks]
            for hold in sorted(holds, key=lambda it: it.rank(now), reverse=True):
                if hold.on_evict and before - self.held < excess:
                    hold.on_evict()
            log("buffer.evicted", "warning", tenant=self._tenant, bytes=before - self.held)

    def overflow_error(self) -> TooLargeError:
        return TooLargeError(
            f"The server holds over {format_size(int(self.max_held))} of this tenant's output, "
            "which is its max_buffered. This call was stopped part of the way.",
            "Write large output to files, and read each reply to its end.",
        )

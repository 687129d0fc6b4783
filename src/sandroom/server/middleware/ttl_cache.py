"""Remembers for a moment what the store said of a token."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from sandroom.api.errors import StoreError
from sandroom.store.access import CACHE_SECONDS

V = TypeVar("V")
_MAX_ENTRIES = 10_000
_LOOKUPS_AT_ONCE = 2  # so that guesses take no more of the threads
_RETRY_SECONDS = 3


class TtlCache(Generic[V]):
    """`look_up` blocks, and gives the value and its expiry, or None.

    While the store is down, what it confirmed in the last `grace` seconds still holds.
    """

    def __init__(
        self, look_up: Callable[[str], tuple[V, float | None] | None], grace: float = 0
    ) -> None:
        self._look_up = look_up
        self._grace = grace
        self._entries: dict[str, tuple[V, float, float]] = {}  # when it was confirmed, and expires
        self._lookups = asyncio.Semaphore(_LOOKUPS_AT_ONCE)
        self._down_until = 0.0

    def _cached(self, key: str) -> V | None:
        value, confirmed, expires = self._entries.get(key, (None, 0, 0))
        now = time.time()
        kept = max(self._grace if now < self._down_until else 0, CACHE_SECONDS)
        return value if now < min(confirmed + kept, expires) else None

    async def get(self, key: str) -> V | None:
        if value := self._cached(key):
            return value
        async with self._lookups:
            if value := self._cached(key):
                return value
            asked = time.time()
            try:
                found = await asyncio.to_thread(self._look_up, key)
            except StoreError:
                self._down_until = time.time() + _RETRY_SECONDS
                if value := self._cached(key):
                    return value
                raise
        self._entries.pop(key, None)
        if not found or (expires := found[1] or math.inf) <= asked:
            return None
        if len(self._entries) >= _MAX_ENTRIES:
            del self._entries[next(iter(self._entries))]
        self._entries[key] = found[0], asked, expires
        return found[0]

"""Caches what the store said of a token, for a short time."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from sandroom.api.errors import StoreError
from sandroom.store.access import CACHE_SECONDS

V = TypeVar("V")
_MAX_ENTRIES = 10_000
_LOOKUPS_AT_ONCE = 2  # so that guessed tokens cannot use up the thread pool
_RETRY_SECONDS = 3


class _Entry(NamedTuple, Generic[V]):
    value: V
    confirmed: float
    expires: float


class TtlCache(Generic[V]):
    """A cache over `look_up`, which blocks, and gives a value and its expiry, or None.

    While the store is down, what it confirmed in the last `grace` seconds still holds.
    """

    def __init__(
        self, look_up: Callable[[str], tuple[V, float | None] | None], grace: float = 0
    ) -> None:
        self._look_up = look_up
        self._grace = grace
        self._entries: dict[str, _Entry[V]] = {}
        self._lookups = asyncio.Semaphore(_LOOKUPS_AT_ONCE)
        self._down_until = 0.0

    def _cached(self, key: str) -> V | None:
        if not (entry := self._entries.get(key)):
            return None
        now = time.time()
        kept = max(self._grace if now < self._down_until else 0, CACHE_SECONDS)
        return entry.value if now < min(entry.confirmed + kept, entry.expires) else None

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
        if not found:
            return None
        value, expires = found[0], found[1] or math.inf
        if expires <= asked:
            return None
        if len(self._entries) >= _MAX_ENTRIES:
            del self._entries[next(iter(self._entries))]
        self._entries[key] = _Entry(value, asked, expires)
        return value

"""Runs a request once for each key, and gives its outcome to whoever asks again."""

import asyncio
import hashlib
import time
from collections import OrderedDict, defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from sandroom.api import wire
from sandroom.api.errors import ConflictError, InvalidRequestError, SandroomError
from sandroom.api.json_encoder import size_of
from sandroom.api.slices import run_in_steps

KEPT_SECONDS = 86400
KEPT_KEYS = 10_000  # for each tenant
_KEPT_BYTES = 48 << 20  # of memory, which is about three times a small result's JSON


@dataclass(slots=True)
class _Entry:
    request: bytes
    expires: float
    outcome: asyncio.Task[Any] | None  # None once it was evicted to make space for newer ones


async def _outcome_of(work: Awaitable[Any]) -> tuple[Any, dict[str, Any] | None, int]:
    """Gives the result, the error and their size.

    The error is JSON, as a traceback would keep the request.
    """
    outcome: tuple[Any, dict[str, Any] | None]
    try:
        outcome = await work, None
    except SandroomError as error:
        if error.status in (429, 503):
            raise
        outcome = None, wire.error_to_json(error)
    return outcome[0], outcome[1], await run_in_steps(size_of(outcome))


class Idempotency:
    """Each tenant's recent idempotency keys, bounded in number, age and the size of results."""

    def __init__(self) -> None:
        # Oldest first. A plain dict's first key takes longer to find with each one that is removed.
        self._tenants: defaultdict[str, OrderedDict[str, _Entry]] = defaultdict(OrderedDict)
        self._sizes: defaultdict[str, OrderedDict[str, int]] = defaultdict(OrderedDict)  # outcomes'
        self._totals: defaultdict[str, int] = defaultdict(int)

    def _drop(self, tenant: str, key: str) -> None:
        self._tenants[tenant].pop(key, None)
        self._totals[tenant] -= self._sizes[tenant].pop(key, 0)

    def _evict_oldest(self, tenant: str, but: str) -> None:
        """Drops the tenant's oldest key, if it has expired or the tenant has too many."""
        entries = self._tenants[tenant]
        oldest = next(iter(entries), None)
        if oldest is None or oldest == but:
            return
        if len(entries) >= KEPT_KEYS or entries[oldest].expires < time.monotonic():
            self._drop(tenant, oldest)

    def _store_outcome(self, tenant: str, key: str, task: asyncio.Task[Any]) -> None:
        entries = self._tenants[tenant]
        if task.cancelled() or task.exception():
            return self._drop(tenant, key)  # so that it can be tried again
        if key not in entries or entries[key].outcome is not task:  # it was evicted as it ran
            return
        self._sizes[tenant][key] = size = task.result()[-1]
        self._totals[tenant] += size
        while self._totals[tenant] > _KEPT_BYTES:
            oldest, size = self._sizes[tenant].popitem(last=False)
            self._totals[tenant] -= size
            entries[oldest].outcome = None

    async def once(
        self, tenant: str, key: object, request: str, work: Callable[[], Awaitable[Any]]
    ) -> Any:
        """Runs `work`, or gives the outcome of an earlier request with the same key.

        The work goes on if the caller gives up, since the caller may come back for it.
        """
        if not isinstance(key, str) or not 0 < len(key) <= 255:
            raise InvalidRequestError("An idempotency key is 1 to 255 characters.")
        self._evict_oldest(tenant, but=key)
        entries = self._tenants[tenant]
        digest = hashlib.sha256(request.encode()).digest()
        if key not in entries:
            task = asyncio.ensure_future(_outcome_of(work()))
            task.add_done_callback(lambda _: self._store_outcome(tenant, key, task))
            entries[key] = _Entry(digest, time.monotonic() + KEPT_SECONDS, task)
        if entries[key].request != digest:
            raise ConflictError(
                "That idempotency key was used for another request.", "Use a new one."
            )
        if not (outcome := entries[key].outcome):
            raise ConflictError("That request has run, and its result is gone.", "Use a new key.")
        result, error, _ = await asyncio.shield(outcome)
        if error:
            raise wire.error_from_json(error)
        return result

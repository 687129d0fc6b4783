"""Who is calling, and how fast."""

import asyncio
import math
import re
import time
from typing import NamedTuple

from sandroom.model.errors import RateLimitedError, UnauthorizedError
from sandroom.service.registry import Caller
from sandroom.store.access import CACHE_SECONDS, Access

_TOKEN = re.compile(r"sr_[0-9a-f]{48}")
_REMEMBERED = 10_000
_LOOKUPS_AT_ONCE = 2  # so that guesses take no more of the threads


class Identity(NamedTuple):
    token_id: str
    caller: Caller


class Identities:
    def __init__(self, access: Access) -> None:
        self._access = access
        self._known: dict[str, tuple[float, Identity]] = {}  # until when
        self._lookups = asyncio.Semaphore(_LOOKUPS_AT_ONCE)
        self._busy_until: dict[str, float] = {}

    def _recall(self, token: str) -> Identity | None:
        until, identity = self._known.get(token, (0, None))
        return identity if time.time() < until else None

    async def of(self, token: str | None) -> Identity:
        if not token:
            raise UnauthorizedError("This needs a token.")
        if identity := self._recall(token):
            return identity
        asked, found = time.time(), None
        if _TOKEN.fullmatch(token):
            async with self._lookups:
                if identity := self._recall(token):
                    return identity
                asked = time.time()
                found = await asyncio.to_thread(self._access.look_up, token)
        if not found or found[0].revoked or (found[0].expires or math.inf) <= asked:
            raise UnauthorizedError("The token is unknown, expired or revoked.")
        info, terms = found
        if len(self._known) >= _REMEMBERED:
            self._known.clear()
        identity = Identity(info.id, Caller(info.tenant, frozenset(info.scopes), terms))
        self._known[token] = min(asked + CACHE_SECONDS, info.expires or math.inf), identity
        return identity

    def spend(self, caller: Caller) -> None:
        """One call, of the tenant's rate. A second's worth may come at once."""
        assert caller.terms
        now, interval = time.monotonic(), 1 / caller.terms.rate
        until = max(self._busy_until.get(caller.tenant, now), now) + interval
        if (early := until - now - max(1, interval)) > 1e-6:
            error = RateLimitedError(f"This tenant may make {caller.terms.rate:g} calls a second.")
            error.retry_after = math.ceil(early)
            raise error
        self._busy_until[caller.tenant] = until

"""Authenticates tokens, and keeps each tenant to its rate limit."""

import math
import re
import time
from typing import NamedTuple, Self

from sandroom.api.errors import RateLimitedError, UnauthorizedError
from sandroom.server.middleware.ttl_cache import TtlCache
from sandroom.service.handler import Caller
from sandroom.store.access import Access
from sandroom.store.signing import Signer
from sandroom.store.sql import Sql


class Identity(NamedTuple):
    caller: Caller

    @property
    def token_id(self) -> str:
        return self.caller.token_id

    @classmethod
    def of_signer(cls, token_id: str, signer: Signer) -> Self:
        return cls(Caller(signer.tenant, signer.scopes, signer.policy, token_id))


class Identities:
    """Finds the caller for a token. If the store is down, known tokens last `grace` seconds."""

    shape = re.compile(r"sr_[0-9a-f]{48}")

    def __init__(self, store: Sql, grace: float = 0) -> None:
        self.store = store
        self.grace = grace
        self._known = TtlCache(self._look_up, grace)
        self._busy_until: dict[str, float] = {}

    def _look_up(self, token: str) -> tuple[Identity, float | None] | None:
        if not (found := Access(self.store).look_up(token)) or found[0].revoked:
            return None
        info, policy = found
        return Identity(Caller(info.tenant, frozenset(info.scopes), policy, info.id)), info.expires

    async def of(self, token: str | None) -> Identity:
        if not token:
            raise UnauthorizedError("This needs a token.")
        if not (identity := self.shape.fullmatch(token) and await self._known.get(token)):
            raise UnauthorizedError("The token is unknown, expired or revoked.")
        return identity

    def check_rate(self, caller: Caller) -> None:
        """Counts one call against the tenant's rate. A second's worth may come in a burst."""
        assert caller.policy
        now, interval = time.monotonic(), 1 / caller.policy.rate
        until = max(self._busy_until.get(caller.tenant, now), now) + interval
        if (early := until - now - max(1, interval)) > 1e-6:
            error = RateLimitedError(f"This tenant may make {caller.policy.rate:g} calls a second.")
            error.retry_after = math.ceil(early)
            raise error
        self._busy_until[caller.tenant] = until

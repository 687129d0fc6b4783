"""A sandbox's access token, which any server on the same store can check.

It is `TOKEN_ID.SIGNATURE.SECRET`. The signature is of the room's id, under the hash of the
tenant's token, so it opens one room and ends with that token. The secret is in the room's labels,
so a copy of the store is not enough to make one.
"""

import asyncio
import hmac
import math
import re
import time

from sandroom.model.errors import UnauthorizedError
from sandroom.server.identities import Identity
from sandroom.service.registry import Caller
from sandroom.store.access import CACHE_SECONDS
from sandroom.store.signing import Signer, find_signer
from sandroom.store.sql import Sql

_SHAPE = re.compile(r"(tk-[0-9a-f]{12})\.([0-9a-f]{64})\.([0-9a-f]{32})")
_REMEMBERED = 10_000
_LOOKUPS_AT_ONCE = 2


def refusal() -> UnauthorizedError:
    return UnauthorizedError(
        "The sandbox's access token is wrong, or its API key has expired or been revoked.",
        "Connect to the sandbox again.",
    )


def _signature(signer: Signer, room: str) -> str:
    return hmac.new(signer.key, f"e2b {room}".encode(), "sha256").hexdigest()


class Keys:
    def __init__(self, store: Sql) -> None:
        self._store = store
        self._known: dict[str, tuple[float, Signer]] = {}  # until when
        self._lookups = asyncio.Semaphore(_LOOKUPS_AT_ONCE)

    async def _signer(self, token_id: str) -> Signer:
        until, known = self._known.get(token_id, (0, None))
        if known and time.time() < until:
            return known
        async with self._lookups:
            asked = time.time()
            signer = await asyncio.to_thread(find_signer, self._store, token_id)
        if not signer:
            raise refusal()
        if len(self._known) >= _REMEMBERED:
            self._known.clear()
        self._known[token_id] = min(asked + CACHE_SECONDS, signer.expires or math.inf), signer
        return signer

    async def make(self, who: Identity, room: str, secret: str) -> str:
        return f"{who.token_id}.{_signature(await self._signer(who.token_id), room)}.{secret}"

    async def check(self, token: str, room: str) -> tuple[Identity, str]:
        """(whose it is, the secret that is still to be compared with the room's)."""
        if not (parts := _SHAPE.fullmatch(token)):
            raise refusal()
        signer = await self._signer(parts[1])
        if not hmac.compare_digest(parts[2], _signature(signer, room)):
            raise refusal()
        return Identity(parts[1], Caller(signer.tenant, signer.scopes, signer.terms)), parts[3]

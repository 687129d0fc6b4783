"""URLs that read or write one file. The SDKs sign them by themselves, with the access token."""

import asyncio
import base64
import hashlib
import hmac
import re
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple, Self

from msgspec import Struct
from starlette.requests import Request

from sandroom.api.errors import UnauthorizedError
from sandroom.rooms.managed_room import ManagedRoom
from sandroom.rooms.registry import Registry
from sandroom.server.e2b.access_tokens import AccessTokens
from sandroom.server.e2b.sandbox import RESERVED, keys_in

_ROOMS_PER_TURN = 64


def bad_signature() -> UnauthorizedError:
    return UnauthorizedError(
        "The URL's signature is wrong or has expired, or its sandbox or API key has ended.",
        "Make another with download_url or upload_url.",
    )


class SignedUrl(Struct, frozen=True):
    """The signature is a hash of `before`, an access token and `after`."""

    room: str  # empty with E2B_SANDBOX_URL, whose URLs name no sandbox
    before: str
    after: str
    signature: str

    @classmethod
    def of(cls, request: Request, room: str) -> Self:
        query = request.query_params
        user, expires = query.get("username", ""), query.get("signature_expiration")
        if "signature" not in query or ":" in user:  # such a user could pass for part of the path
            raise bad_signature()
        if expires is not None and not (
            re.fullmatch(r"[0-9]{1,18}", expires) and int(expires) >= int(time.time())
        ):
            raise bad_signature()
        action = "write" if request.method == "POST" else "read"
        before = f"{query.get('path', '')}:{action}:{user}:"
        return cls(room, before, f":{expires}" if expires else "", query["signature"])


class Signed(NamedTuple):
    room: str
    token: str


FindSigned = Callable[[SignedUrl], Awaitable[Signed | None]]


class Signatures:
    """Finds the access token that signed a URL, among those of this process's sandboxes."""

    def __init__(self, registry: Registry, tokens: AccessTokens) -> None:
        self._registry = registry
        self._tokens = tokens
        self._searching = asyncio.Lock()  # anyone can ask, so searches take turns

    async def find(self, url: SignedUrl) -> Signed | None:
        if url.room:
            room = self._registry.find_for_visitor(url.room)
            return await self._search(url, [room] if room else [])
        async with self._searching:
            return await self._search(url, self._registry.rooms(None))

    async def _search(self, url: SignedUrl, rooms: list[ManagedRoom]) -> Signed | None:
        start = hashlib.sha256(url.before.encode(errors="replace"))
        revoked: set[str] = set()
        given = url.signature.encode(errors="replace")
        for count, room in enumerate(rooms, 1):
            secret = room.spec.labels.get(RESERVED + "secret", "")
            for key in set(keys_in(room.spec.labels)) - revoked:
                try:
                    token = await self._tokens.make(key, room.id, secret)
                except UnauthorizedError:
                    revoked.add(key)  # so that the store is asked about it only once
                    continue
                hashed = start.copy()
                hashed.update(f"{token}{url.after}".encode(errors="replace"))
                expected = b"v1_" + base64.b64encode(hashed.digest()).rstrip(b"=")
                if hmac.compare_digest(expected, given):
                    return Signed(room.id, token)
            if not count % _ROOMS_PER_TURN:
                await asyncio.sleep(0)
        return None

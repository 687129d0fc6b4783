"""A sandbox's access token, which any server on the same store can check.

It is `TOKEN_ID.SIGNATURE.SECRET`. The signature is of the room's id, under the hash of the
tenant's token, so it opens one room and ends with that token. The secret is in the room's labels,
so a copy of the store is not enough to make one.

A public sandbox has `TOKEN_ID.SIGNATURE` in its labels, with a signature of another text. It opens
only the ports. It is signed because a token that may not open doors can still set labels.
"""

import hmac
import re

from sandroom.api.errors import UnauthorizedError
from sandroom.server.middleware.identities import Identities, Identity
from sandroom.server.middleware.ttl_cache import TtlCache
from sandroom.store.signing import Signer, find_signer

_PUBLIC_SHAPE = re.compile(r"(tk-[0-9a-f]{12})\.([0-9a-f]{64})")
_SHAPE = re.compile(_PUBLIC_SHAPE.pattern + r"\.([0-9a-f]{32})")
_ACCESS, _PUBLIC = "e2b", "e2b-public"


def bad_token() -> UnauthorizedError:
    return UnauthorizedError(
        "The sandbox's access token is wrong, or its API key has expired or been revoked.",
        "Connect to the sandbox again.",
    )


def _signature(signer: Signer, room: str, purpose: str = _ACCESS) -> str:
    return hmac.new(signer.key, f"{purpose} {room}".encode(), "sha256").hexdigest()


class AccessTokens:
    """Makes and checks sandboxes' access tokens."""

    def __init__(self, identities: Identities) -> None:
        def look_up(token_id: str) -> tuple[Signer, float | None] | None:
            signer = find_signer(identities.store, token_id)
            return (signer, signer.expires) if signer else None

        self._known = TtlCache(look_up, identities.grace)

    async def _signer(self, token_id: str) -> Signer:
        if not (signer := await self._known.get(token_id)):
            raise bad_token()
        return signer

    async def make(self, token_id: str, room: str, secret: str) -> str:
        return f"{token_id}.{_signature(await self._signer(token_id), room)}.{secret}"

    async def make_public(self, who: Identity, room: str) -> str:
        return f"{who.token_id}.{_signature(await self._signer(who.token_id), room, _PUBLIC)}"

    async def check_public(self, label: str, room: str) -> Identity:
        """Gives the owner of the token that made the sandbox public."""
        return (await self._checked(_PUBLIC_SHAPE.fullmatch(label), room, _PUBLIC))[0]

    async def check(self, token: str, room: str) -> tuple[Identity, str]:
        """Gives the token's owner and its secret, which the caller must compare with the room's."""
        who, parts = await self._checked(_SHAPE.fullmatch(token), room, _ACCESS)
        return who, parts[3]

    async def _checked(
        self, parts: re.Match[str] | None, room: str, purpose: str
    ) -> tuple[Identity, re.Match[str]]:
        if not parts:
            raise bad_token()
        signer = await self._signer(parts[1])
        if not hmac.compare_digest(parts[2], _signature(signer, room, purpose)):
            raise bad_token()
        return Identity.of_signer(parts[1], signer), parts

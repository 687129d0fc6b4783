"""Holds what is left of long lists, so that each is made once and not again for every page."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sandroom.api.slices import in_slices
from sandroom.server.middleware.identities import Identity

KEPT_SECONDS = 60  # from one page to the next
KEPT_BYTES = 64 << 20  # for each tenant, but its latest list stays whatever its size
KEPT_LISTS = 64  # for each tenant
SHORT_LIST = 100  # items. Making such a list again costs little, and shows what has changed.


class Remainder:
    """The items of a list that have not been sent yet, in order."""

    def __init__(self, items: Sequence[Any], size: int) -> None:
        self.items = deque(items)
        self.size = size  # about the bytes that they took at first
        self.is_long = len(items) > SHORT_LIST

    def next_page(self, count: int) -> list[Any]:
        if count < len(self.items):
            return [self.items.popleft() for _ in range(count)]
        page, self.items = list(self.items), deque()
        return page


async def remainder_of(items: Sequence[Any], size_of: Callable[[Any], int]) -> Remainder:
    sizes = [sum(map(size_of, some)) async for some in in_slices(items, 1024)]
    return Remainder(items, sum(sizes))


@dataclass(slots=True)
class _Entry:
    remainder: Remainder
    token_id: str
    query: object
    expiry: asyncio.TimerHandle


class Remainders:
    """Each is kept under the cursor of its next page, which must be that list's alone.

    This is only a cache. A cursor also says where its page begins, so the list can be made again
    after an eviction or a restart, on another gateway, or for a page that is asked for twice.
    """

    def __init__(self) -> None:
        self._tenants: dict[str, dict[str, _Entry]] = {}  # oldest first

    def _drop(self, tenant: str, cursor: str) -> None:
        entries = self._tenants[tenant]
        entries.pop(cursor).expiry.cancel()
        if not entries:
            del self._tenants[tenant]

    def keep(self, who: Identity, query: object, cursor: str, remainder: Remainder) -> None:
        if not remainder.is_long:
            return
        tenant = who.caller.tenant
        expiry = asyncio.get_running_loop().call_later(KEPT_SECONDS, self._drop, tenant, cursor)
        entries = self._tenants.setdefault(tenant, {})
        entries[cursor] = _Entry(remainder, who.token_id, query, expiry)
        size = sum(entry.remainder.size for entry in entries.values())
        for oldest in list(entries)[:-1]:
            if size <= KEPT_BYTES and len(entries) <= KEPT_LISTS:
                break
            size -= entries[oldest].remainder.size
            self._drop(tenant, oldest)

    def take(self, who: Identity, query: object, cursor: str | None) -> Remainder | None:
        """Gives a remainder once, and only for the token and the query that were authorised."""
        entry = self._tenants.get(who.caller.tenant, {}).get(cursor or "")
        if not (cursor and entry and (entry.token_id, entry.query) == (who.token_id, query)):
            return None
        self._drop(who.caller.tenant, cursor)
        return entry.remainder

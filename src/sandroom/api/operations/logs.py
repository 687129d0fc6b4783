"""Operations on the audit log, the ledger and the records of usage."""

import math
from typing import Annotated, Any, Self

from msgspec import Meta
from msgspec.structs import replace

from sandroom.api.errors import InvalidRequestError
from sandroom.api.metering import Period, StorageUsage, UsageRow
from sandroom.api.operations.base import END_OF_TIME as END_OF_TIME
from sandroom.api.operations.base import Count, Operation, R, Time
from sandroom.api.results import Action, ClosedRoom, Event, Outcome

SearchText = Annotated[str, Meta(max_length=1000)]


class ListRecords(Operation[R], frozen=True, kw_only=True):
    """A list that is too long to make whole, and so is paged where it is stored.

    Its items are ordered by their `time`, which is at least `since` and less than `until`.
    """

    since: Time = 0
    until: Time = END_OF_TIME
    first: Count = 2**62

    @property
    def is_newest_first(self) -> bool:
        return False

    def key_of(self, item: Any) -> float:
        """Gives a number that does not fall from one item of the list to the next."""
        return float(-item.time if self.is_newest_first else item.time)

    def continued_at(self, key: float) -> Self:
        """The query for a later page, whose first item has that key."""
        if self.is_newest_first:
            return replace(self, until=min(self.until, math.nextafter(abs(key), math.inf)))
        return replace(self, since=max(self.since, key))


class ListUsage(ListRecords[list[UsageRow]], frozen=True, kw_only=True):
    """Report what the tenant's rooms have used, for each wall and period."""

    scope, route = "usage", "GET /api/usage"
    is_paged = True
    by: Period = "total"
    origin: Time = 0  # a time at which a period begins, such as a local midnight
    all_tenants: bool = False  # needs the operator scope

    def key_of(self, item: Any) -> float:
        """A total is a sum from `since` on, so every page of those has the same `since`."""
        return 0 if self.by == "total" else super().key_of(item)


class ListStorage(Operation[list[StorageUsage]], frozen=True, kw_only=True):
    """Report what the tenant stores now, by kind, and its quota."""

    scope, route = "usage", "GET /api/usage/storage"
    is_paged = True
    all_tenants: bool = False  # needs the operator scope


class ListEvents(ListRecords[list[Event]], frozen=True, kw_only=True):
    """Search the audit log, oldest first. `limit` keeps the newest."""

    scope, route = "audit", "GET /api/events"
    is_paged = True
    room: str | None = None
    room_name: SearchText | None = None
    type: SearchText | None = None  # or several, with commas between them
    text: SearchText = ""  # in the type, a value of the detail, or the room's id or name
    limit: Count | None = None
    newest_first: bool = False

    def __post_init__(self) -> None:
        if self.newest_first and self.limit is not None:
            raise InvalidRequestError("newest_first takes no limit.", "Use page_size.")

    @property
    def is_newest_first(self) -> bool:
        return self.newest_first

    def continued_at(self, key: float) -> Self:
        return replace(super().continued_at(key), limit=None)


class ListClosedRooms(ListRecords[list[ClosedRoom]], frozen=True, kw_only=True):
    """List the rooms that have closed or were lost, newest first, while the audit log has them."""

    scope, route = "rooms", "GET /api/closed-rooms"
    is_paged = True
    room: str | None = None
    text: SearchText = ""  # in its id or name

    @property
    def is_newest_first(self) -> bool:
        return True


class ListActions(ListRecords[list[Action]], frozen=True, kw_only=True):
    """Read the ledger of outbound requests and host-function calls."""

    scope, route = "audit", "GET /api/actions"
    is_paged = True
    room: str | None = None
    outcome: Outcome | None = None
    reconciled: bool | None = None


class Reconcile(Operation[Action], frozen=True, kw_only=True):
    """Record that an action's unknown outcome has been looked into."""

    scope, route = "audit", "POST /api/actions/{action}/reconcile"
    action: str
    note: str = ""

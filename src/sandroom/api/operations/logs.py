"""Operations on the audit log, the ledger and the records of usage."""

from typing import ClassVar, Self

import msgspec

from sandroom.api.metering import Period, StorageUsage, UsageRow
from sandroom.api.operations.base import Count, Operation, R, Time
from sandroom.api.results import (
    Action,
    Event,
    Outcome,
)


class ListRecords(Operation[R], frozen=True, kw_only=True):
    """A list that is too long to make whole, and so is paged where it is stored."""

    # Its rows are sums from `since` on, so every page must be read with the same `since`.
    is_summed: ClassVar[bool] = False

    since: Time = 0
    first: Count = 2**62

    def for_later_page(self) -> Self:
        """The same query, without the fields that apply only to the first page."""
        return self


class ListUsage(ListRecords[list[UsageRow]], frozen=True, kw_only=True):
    """Report what the tenant's rooms have used, for each wall and period."""

    scope, route = "usage", "GET /api/usage"
    is_summed = True
    is_paged = True
    until: Time = 1e12
    by: Period = "total"
    all_tenants: bool = False  # needs the operator scope


class ListStorage(Operation[list[StorageUsage]], frozen=True, kw_only=True):
    """Report what the tenant stores now, by kind, and its quota."""

    scope, route = "usage", "GET /api/usage/storage"
    is_paged = True
    all_tenants: bool = False  # needs the operator scope


class ListEvents(ListRecords[list[Event]], frozen=True, kw_only=True):
    """Read the audit log, oldest first. `limit` keeps the newest."""

    scope, route = "audit", "GET /api/events"
    is_paged = True
    room: str | None = None
    type: str | None = None
    limit: Count | None = None

    def for_later_page(self) -> Self:
        return msgspec.structs.replace(self, limit=None)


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

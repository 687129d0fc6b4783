"""The audit log and the ledger, across rooms and restarts."""

from typing import TYPE_CHECKING

from sandroom.api.operations import logs as ops
from sandroom.api.operations.base import MAX_COUNT
from sandroom.api.results import Action, ClosedRoom, Event, Outcome
from sandroom.sdk.transport.routing import call_now

if TYPE_CHECKING:
    from sandroom.sdk.transport.client import Client


def events(
    *,
    room: str | None = None,
    room_name: str | None = None,
    type: str | None = None,
    text: str = "",
    since: float = 0,
    until: float = ops.END_OF_TIME,
    limit: int | None = None,
    client: "Client | None" = None,
) -> list[Event]:
    """Searches the audit log, and returns the events oldest first.

    `type="network"` matches all of "network.*". `text` is looked for as it is, in either case.
    `since` and `until` are Unix times. `limit` keeps the newest.
    """
    op = ops.ListEvents(
        room=room, room_name=room_name, type=type, text=text, since=since, until=until, limit=limit
    )
    return call_now(client, op)


def closed_rooms(
    *,
    room: str | None = None,
    text: str = "",
    since: float = 0,
    until: float = ops.END_OF_TIME,
    limit: int | None = None,
    client: "Client | None" = None,
) -> list[ClosedRoom]:
    """Returns the rooms that closed between two Unix times, newest first.

    `text` is looked for in their ids and names. `limit` keeps the newest.
    """
    first = MAX_COUNT if limit is None else limit
    op = ops.ListClosedRooms(room=room, text=text, since=since, until=until, first=first)
    return call_now(client, op)


def actions(
    *,
    room: str | None = None,
    outcome: Outcome | None = None,
    reconciled: bool | None = None,
    client: "Client | None" = None,
) -> list[Action]:
    """Returns outbound requests and host-function calls from the ledger.

    `outcome="unknown", reconciled=False` selects those that still need looking into.
    """
    return call_now(client, ops.ListActions(room=room, outcome=outcome, reconciled=reconciled))


def reconcile(action_id: str, note: str = "", *, client: "Client | None" = None) -> Action:
    """Records that an action with an unknown outcome has been looked into."""
    return call_now(client, ops.Reconcile(action=action_id, note=note))

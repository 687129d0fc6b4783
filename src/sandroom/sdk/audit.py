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
    """Searches the audit log of all rooms, open or closed, and returns the events oldest first.

    Args:
        room: Only events of the room with this id.
        room_name: Only events of the rooms with this name.
        type: Only events of this type and those under it. `"network"` covers `"network.denied"`.
        text: Only events that contain this text, ignoring case.
        since, until: Only events from one Unix time, and before another.
        limit: Only the newest events, up to this many.
        client: The server to use, from `connect`. The default is the server in `SANDROOM_URL`, or
            else this process.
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
    """Returns what the audit log has of the rooms that have closed, newest first.

    Args:
        room: Only the room with this id.
        text: Only rooms with this text in their id or name.
        since, until: Only rooms that closed between these Unix times.
        limit: Only the newest rooms, up to this many.
        client: The server to use, from `connect`. The default is the server in `SANDROOM_URL`, or
            else this process.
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
    """Returns the ledger: the outbound requests and host-function calls that rooms have made.

    `outcome="unknown", reconciled=False` selects those that you still have to look into.

    Args:
        room: Only actions of the room with this id.
        outcome: Only actions that ended in this way.
        reconciled: Only actions that have been reconciled, or only those that have not.
        client: The server to use, from `connect`. The default is the server in `SANDROOM_URL`, or
            else this process.
    """
    return call_now(client, ops.ListActions(room=room, outcome=outcome, reconciled=reconciled))


def reconcile(action_id: str, note: str = "", *, client: "Client | None" = None) -> Action:
    """Records that you have looked into an action whose outcome is unknown, and returns it.

    Args:
        action_id: The id of the `Action`.
        note: What you found.
        client: The server to use, from `connect`. The default is the server in `SANDROOM_URL`, or
            else this process.
    """
    return call_now(client, ops.Reconcile(action=action_id, note=note))

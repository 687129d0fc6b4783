"""The audit log and the ledger, across rooms and restarts."""

from typing import TYPE_CHECKING

from sandroom.api.operations import logs as ops
from sandroom.api.results import Action, Event, Outcome
from sandroom.sdk.transport.routing import call_now

if TYPE_CHECKING:
    from sandroom.sdk.transport.client import Client


def events(
    *,
    room: str | None = None,
    type: str | None = None,
    limit: int | None = None,
    client: "Client | None" = None,
) -> list[Event]:
    """Returns events from the audit log, oldest first.

    `type="network"` matches all of "network.*". `limit` keeps the newest.
    """
    return call_now(client, ops.ListEvents(room=room, type=type, limit=limit))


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

"""The calls that wait for approval, across rooms."""

from typing import TYPE_CHECKING

from sandroom.api.operations.approvals import ListApprovals
from sandroom.api.results import PendingCall
from sandroom.sdk.transport.holders import list_everywhere
from sandroom.sdk.transport.link import finish
from sandroom.sdk.transport.routing import link_for

if TYPE_CHECKING:
    from sandroom.sdk.transport.client import Client


def pending_calls(*, client: "Client | None" = None) -> list[PendingCall]:
    """Returns the calls to host functions that wait for approval, in all rooms.

    To answer one, get its room with `Room.connect(call.room)`.

    Args:
        client: The server to use, from `connect`. The default is the server in `SANDROOM_URL`, or
            else this process.
    """
    return finish(list_everywhere(link_for(client, blocks=True), ListApprovals()))

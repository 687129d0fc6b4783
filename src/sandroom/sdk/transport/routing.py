"""Chooses where a call goes: to its `client=`, or else to SANDROOM_URL, or else to this process."""

import os
import sys
from typing import TYPE_CHECKING, TypeVar

from sandroom.api.errors import InvalidRequestError
from sandroom.api.operations.base import Operation
from sandroom.sdk.transport.embedded import embedded, stop_embedded
from sandroom.sdk.transport.link import Backend, Link, finish

if TYPE_CHECKING:
    from sandroom.sdk.transport.client import Client

R = TypeVar("R")
_clients: dict[tuple[str, str | None], "Client"] = {}  # by URL and token


def default_client() -> "Client | None":
    """Returns the client for SANDROOM_URL, or None if that is not set."""
    url = os.environ.get("SANDROOM_URL")
    if not url:
        return None
    key = (url, os.environ.get("SANDROOM_TOKEN"))
    if client := _clients.get(key):
        return client
    from sandroom.sdk.transport.client import connect

    # A client holds nothing until its first call, so the loser of a race needs no closing.
    return _clients.setdefault(key, connect())


def _default_backend() -> Backend:
    client = default_client()
    return client._remote() if client else embedded()


DEFAULT_LINK = Link(_default_backend)


def link_for(client: object, *, blocks: bool) -> Link:
    """Returns the link for the value of a `client=` argument."""
    link = DEFAULT_LINK if client is None else getattr(client, "_link", None)
    if not isinstance(link, Link):
        raise InvalidRequestError("client= takes what sandroom.connect() gives.")
    return link.sync if blocks else link


class WaitingClient:
    """A `client=` like the given one, whose calls wait at a cap on rooms or on the rate."""

    def __init__(self, client: object = None) -> None:
        self._link = link_for(client, blocks=False).waiting()


def call_now(client: object, op: Operation[R]) -> R:
    """Runs one operation, and blocks until its result."""
    return finish(link_for(client, blocks=True).call(op))


def shutdown() -> None:
    """Closes this process's rooms, except for kept ones, and stops Sandroom's background work.

    It runs by itself when the program exits. Sandroom can be used again afterwards, and then reads
    its `SANDROOM_*` settings afresh. Rooms on a server stay open.
    """
    while _clients:
        _, client = _clients.popitem()
        client.close()
    if control := sys.modules.get(f"{__package__}.control"):
        control.close_clients()
    stop_embedded()

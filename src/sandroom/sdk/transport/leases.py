"""Renews the leases of the rooms that this client made or connected to.

js/src/client/leases.js does the same.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from sandroom.api.errors import NotFoundError, RoomClosedError
from sandroom.api.operations.base import Operation
from sandroom.api.operations.rooms import RenewLease
from sandroom.api.results import RoomInfo
from sandroom.sdk.transport.link import Deliver

_RENEWALS_PER_LEASE = 4  # so that a room outlasts an outage of three quarters of its lease


class Leases:
    """Runs on the client's own event loop, which a busy program does not hold up."""

    def __init__(self, send: Callable[[Operation[Any], Deliver], object]) -> None:
        self._send = send
        self._timers: dict[str, asyncio.TimerHandle] = {}  # by room

    def add(self, room: RoomInfo) -> None:
        if room.lease and room.id not in self._timers:
            self._schedule(room.id, room.lease / _RENEWALS_PER_LEASE)

    def _schedule(self, room: str, seconds: float) -> None:
        self._timers[room] = asyncio.get_running_loop().call_later(
            seconds, self._renew, room, seconds
        )

    def _renew(self, room: str, seconds: float) -> None:
        self._schedule(room, seconds)
        self._send(RenewLease(room=room), partial(self._answered, room))

    def _answered(self, room: str, message: tuple[str, Any]) -> None:
        """Any other error, such as a lost connection, may have passed by the next renewal."""
        if isinstance(message[1], NotFoundError | RoomClosedError):
            self.forget(room)

    def forget(self, room: str) -> None:
        if timer := self._timers.pop(room, None):
            timer.cancel()

    def forget_all(self) -> None:
        for room in list(self._timers):
            self.forget(room)

"""Finds the node that holds a room, which may have moved since its id was made."""

import asyncio
import itertools
import time
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from sandroom.api.diagnostics import logging_failure
from sandroom.api.errors import (
    BusyError,
    ConnectionLostError,
    SandroomError,
    unavailable,
)
from sandroom.api.operations.base import Operation
from sandroom.api.results import State
from sandroom.cluster.fleet import Fleet
from sandroom.cluster.peer import Peer
from sandroom.cluster.status import run_of
from sandroom.sdk.transport.grants import Grants

_POLL_INTERVAL = 1
_GIVE_UP_AFTER = 86400  # seconds, after which it forgets a room that has not come back
_MAX_REMEMBERED = 100_000


class RoomTracker:
    """Remembers where rooms went, and the secrets and host functions that it passed on to them.

    Those do not move with a room, and its client notices no move. So the gateway gives them again.
    """

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._runs: dict[str, str] = {}  # of the rooms that have moved
        self._grants = Grants()
        self._givers: dict[str, str] = {}  # by room: the token
        self._since: dict[str, float] = {}  # when each displaced room was first seen
        self._arriving: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def _last_run(self, room: str) -> str | None:
        return self._runs.get(room) or run_of(room)

    def note(self, token_id: str, op: Operation[Any], result: Any) -> None:
        """Called after each call that has succeeded."""
        if room := self._grants.note(op, result):
            self._givers[room] = token_id
            self._fleet.states.subscribe(room, self._on_state)
            if peer := self._fleet.peers.get(self._last_run(room) or ""):
                peer.follow(token_id, room)
            self._on_state(room, self._fleet.states.latest(room))

    def _on_state(self, room: str, state: State | None) -> None:
        if state == "closed":
            self._grants.forget(room)
            self._givers.pop(room, None)
            self._fleet.states.unsubscribe(room, self._on_state)

    async def holder(self, room: str, *, may_have_left: bool = False) -> Peer | None:
        """Gives None if no node holds the room. Raises while it is on its way to one.

        The store is asked only if its last node has gone, or `may_have_left`.
        """
        last = await self._fleet.owner(self._last_run(room))
        if not run_of(room) or (last and not may_have_left):
            return last
        place = await asyncio.to_thread(self._fleet.node_registry.locate, room)
        if place.is_in_bucket:
            raise unavailable("The room has left its node, and waits for another.", "moved")
        if peer := await self._fleet.owner(place.run):
            await self._arrive(room, peer)
            return peer
        if place.has_ended and room in self._fleet.displaced:
            del self._fleet.displaced[room]
            self._fleet.states.publish(room, "closed")
        return None if place.has_ended else last

    async def _arrive(self, room: str, peer: Peer) -> None:
        """Gives the room its grants before any call of this gateway's reaches it there."""
        async with self._arriving.setdefault(room, asyncio.Lock()):
            last = self._fleet.peers.get(self._last_run(room) or "")
            if last is peer:
                return
            token_id = self._givers.get(room, "")
            for op in self._grants.again(room):
                try:
                    self._grants.note(op, await peer.call(token_id, op, None))
                except (BusyError, ConnectionLostError) as error:
                    raise unavailable(error.message, "moved") from None
                except SandroomError:  # as when that token has been revoked: the room says so
                    pass
            followers = last.followed() if last else self._fleet.displaced
            if follower := followers.pop(room, None):
                peer.follow(follower, room)
            if last:
                last.unfollow(room)
            if len(self._runs) >= _MAX_REMEMBERED:
                self._runs.clear()
            self._runs[room] = peer.run

    def _may_be_moving(self, room: str) -> bool:
        peer = self._fleet.peers.get(self._last_run(room) or "")
        is_draining = bool(peer and peer.status.draining)
        return is_draining and self._fleet.states.latest(room) != "running"

    async def follow_moves(self) -> None:
        """Looks for rooms before their next call, which may come through another gateway."""
        for turn in itertools.count():
            await asyncio.sleep(_POLL_INTERVAL)
            now, displaced = time.monotonic(), self._fleet.displaced
            self._since = {room: self._since.get(room, now) for room in displaced}
            for room, since in self._since.items():
                if now - since > _GIVE_UP_AFTER:
                    del displaced[room]
                    self._on_state(room, "closed")
            # One that is stored on a node which is down may take long, or never come back.
            due = [room for room in displaced if now - self._since[room] < 60 or not turn % 60]
            for room in [*due, *filter(self._may_be_moving, self._givers)]:
                with logging_failure(f"Looking for room {room}"), suppress(SandroomError):
                    await self.holder(room, may_have_left=True)

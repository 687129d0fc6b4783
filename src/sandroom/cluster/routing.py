"""Takes each operation to the node that can do it."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from sandroom.api.capture import Emit
from sandroom.api.errors import (
    BusyError,
    ConnectionLostError,
    InvalidRequestError,
    RoomLostError,
    StoreError,
    UnavailableError,
)
from sandroom.api.operations import logs as ops
from sandroom.api.operations.base import Operation
from sandroom.cluster import placement
from sandroom.cluster.fleet import Fleet
from sandroom.cluster.membership import NO_DATABASE
from sandroom.cluster.peer import Peer
from sandroom.cluster.status import pin_name
from sandroom.cluster.tracking import RoomTracker
from sandroom.sdk.transport.remote import NeverSentError
from sandroom.server.middleware.idempotency import Idempotency
from sandroom.service.handler import Caller
from sandroom.storage import space
from sandroom.storage.catalog import cache_key

_idempotency_key: ContextVar[object] = ContextVar("key", default=None)
_MOVE_TIMEOUT = 30  # seconds that a call waits for its room to arrive on another node
_MOVE_POLL_INTERVAL = 0.1
_UNSURE = "The room's node has gone. This call may or may not have run."


class ForwardedIdempotency(Idempotency):
    """A repeat may come through another gateway, so the node is given the key too."""

    async def once(
        self, tenant: str, key: object, request: str, work: Callable[[], Awaitable[Any]]
    ) -> Any:
        async def with_key() -> Any:
            _idempotency_key.set(key)  # in a task of its own
            return await work()

        return await super().once(tenant, key, request, with_key)


class Router:
    """A gateway's dispatcher. It follows each operation's `room_id` and `placement`."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.tracker = RoomTracker(fleet)
        self._pins: dict[str, str] = {}  # for when the store is down

    async def _ready(self) -> list[Peer]:
        if not self._fleet.ready():
            await self._fleet.refresh()
        if not (ready := self._fleet.ready()):
            if any(peer.status.is_full for peer in self._fleet.peers.values()):
                raise UnavailableError(f"No node is ready. {space.FULL}", space.FREE_SPACE)
            raise UnavailableError("The cluster has no node that is ready.")
        return ready

    async def _tenant_nodes(self, tenant: str) -> list[Peer]:
        """Gives nodes in an order fixed for the tenant, whose uploads and builds stay on one."""
        draining = [peer for peer in self._fleet.peers.values() if peer.is_responding]
        return placement.rendezvous_order(
            self._fleet.ready() or draining or await self._ready(), tenant
        )

    async def pinned(self, name: str, choices: Sequence[Peer]) -> tuple[Peer, bool]:
        """Gives the node that this name went to before, or else the first choice.

        The second value says whether the pin is new.
        """
        is_new = False
        try:
            first = choices[0].run if choices else None
            run, is_new = await asyncio.to_thread(self._fleet.node_registry.pin, name, first)
        except StoreError:
            if not (run := self._pins.get(name)):
                raise UnavailableError(NO_DATABASE) from None
        if not (peer := await self._fleet.owner(run)):
            raise UnavailableError("The cluster has no node that is ready.")
        if len(self._pins) > 10_000:
            self._pins.clear()
        self._pins[name] = peer.run
        return peer, is_new

    async def _choices(self, caller: Caller, op: Operation[Any]) -> list[Peer]:
        """Gives the nodes that could hold the operation's new room, best first."""
        spec = getattr(op, "spec", op)
        databases = getattr(spec, "databases", {}).values()
        peers = {await self.tracker.holder(name, may_have_left=True) for name in databases} - {None}
        if len(peers) > 1:
            raise InvalidRequestError(
                "A room's databases must be on one node, and these are not.",
                "Fork one database, or put the tables in one.",
            )
        if peers and (peer := peers.pop()):
            return [peer]
        source = getattr(spec, "image", None) or getattr(spec, "snapshot", None)
        image = None
        with suppress(InvalidRequestError):  # the node says what is wrong with the name
            image = source and cache_key(caller.tenant, source)
        wall = getattr(spec, "wall", None)
        return placement.ranked(await self._ready(), wall, image, caller.policy)

    async def _call_holder(
        self, caller: Caller, peer: Peer, op: Operation[Any], emit: Emit | None
    ) -> Any:
        """Raises NeverSentError if the node has gone, and the call may be sent again."""
        try:
            return await peer.call(caller.token_id, op, emit, _idempotency_key.get())
        except NeverSentError:
            peer.is_responding = False
            if not await self._fleet.should_retry(peer):
                raise UnavailableError("The room's node cannot be reached.") from None
            raise
        except RoomLostError as error:
            if peer.run in self._fleet.peers:
                raise
            cleans_up = not op.can_be_cancelled and op.route.startswith("DELETE")
            if isinstance(op, ops.ListRecords) or cleans_up:
                raise NeverSentError(error.message) from None
            place = await asyncio.to_thread(self._fleet.node_registry.locate, op.room_id or "")
            if place.outlived_its_node:
                raise ConnectionLostError(_UNSURE, "Look at what it did, and call again.") from None
            raise

    async def _on_owner(
        self, caller: Caller, room: str, op: Operation[Any], emit: Emit | None
    ) -> Any:
        """Calls the room's node. If it has none, any node can say what became of the room."""
        deadline, has_left = time.monotonic() + _MOVE_TIMEOUT, False
        while True:
            try:
                if not (peer := await self.tracker.holder(room, may_have_left=has_left)):
                    break
                return await self._call_holder(caller, peer, op, emit)
            except NeverSentError:
                pass
            except UnavailableError as error:
                if error.reason != "moved" or time.monotonic() > deadline:
                    raise
                if isinstance(op, ops.ListRecords):
                    break
                await asyncio.sleep(_MOVE_POLL_INTERVAL if has_left else 0)
                has_left = True
        return await self._on_first_available(
            caller, await self._tenant_nodes(caller.tenant), op, emit
        )

    async def _on_first_available(
        self, caller: Caller, peers: Sequence[Peer], op: Operation[Any], emit: Emit | None
    ) -> Any:
        may_repeat = op.retries_on_node_loss or op.route.startswith("GET")
        failure: BusyError = UnavailableError("No node of the cluster can be reached.")
        for peer in peers:
            if op.starts_room:
                peer.placed += 1
            try:
                return await peer.call(caller.token_id, op, emit, _idempotency_key.get())
            except NeverSentError:
                peer.is_responding = False
            except UnavailableError as error:
                failure = error
            except StoreError:
                if not op.starts_room:
                    raise
                raise UnavailableError(NO_DATABASE) from None
            except (RoomLostError, ConnectionLostError):
                if not may_repeat or peer.is_responding:
                    raise
        raise failure

    async def _on_all(self, caller: Caller, op: Operation[Any]) -> list[Any]:
        async def items(peer: Peer) -> list[Any]:
            while peer.run in self._fleet.peers:
                try:
                    return list(await peer.call(caller.token_id, op, None))
                except UnavailableError as error:
                    if error.reason != "moved":
                        raise
                    await asyncio.sleep(_MOVE_POLL_INTERVAL)  # it is saving its last rooms
                except (NeverSentError, RoomLostError):
                    if not await self._fleet.should_retry(peer):
                        raise UnavailableError("A node cannot be reached.") from None
            return []

        await self._fleet.discover_new_nodes()
        lists = await asyncio.gather(*map(items, list(self._fleet.peers.values())))
        return [item for each in lists for item in each]

    async def dispatch(self, caller: Caller, op: Operation[Any], emit: Emit | None) -> Any:
        result = await self._route(caller, op, emit)
        self.tracker.note(caller.token_id, op, result)
        return result

    async def _route(self, caller: Caller, op: Operation[Any], emit: Emit | None) -> Any:
        if room := op.room_id:
            return await self._on_owner(caller, room, op, emit)
        if op.placement == "every_node":
            return await self._on_all(caller, op)
        if op.placement == "best_node":
            peers = await self._choices(caller, op)
        else:
            peers = await self._tenant_nodes(caller.tenant)
        if _idempotency_key.get() is None:
            return await self._on_first_available(caller, peers, op, emit)
        pin = pin_name(f"key {caller.tenant} {_idempotency_key.get()}")
        peer, is_new = await self.pinned(pin, peers)
        try:
            return await self._on_first_available(caller, [peer], op, emit)
        except BusyError:
            if is_new:  # so nothing was ever done, and another node may have space
                with suppress(StoreError):
                    await asyncio.to_thread(self._fleet.node_registry.unpin, pin)
            raise

"""A server that only gateways can reach."""

import asyncio
import copy
import re
import socket
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

from msgspec import to_builtins
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from sandroom.api import wire
from sandroom.api.capture import Emit
from sandroom.api.errors import SandroomError, UnavailableError, UnsupportedError
from sandroom.api.operations.base import Operation
from sandroom.api.operations.logs import ListRecords
from sandroom.api.settings import Settings
from sandroom.cluster.arrivals import Arrivals
from sandroom.cluster.departures import Departures
from sandroom.cluster.membership import Membership
from sandroom.cluster.status import PREVIEW_HEADER, SIGNED_PATH, STATUS_PATH, Status
from sandroom.cluster.tls import GRACE, cluster_tls
from sandroom.server import event_loop, server, stopping
from sandroom.server.app import begin_draining, run_in_background, stop_signals
from sandroom.server.e2b.signed_urls import SignedUrl
from sandroom.server.http.listener import Listener, bind
from sandroom.server.http.replies import error_reply, json_reply, read_body
from sandroom.server.logs import LogWriter, log
from sandroom.server.middleware.identities import Identities, Identity
from sandroom.server.options import Options
from sandroom.server.previews.exposed_ports import Previews
from sandroom.server.previews.hosts import no_such_preview
from sandroom.service.handler import Caller
from sandroom.service.wiring import Wiring
from sandroom.storage import space
from sandroom.storage.handovers import Handovers
from sandroom.store.signing import find_signer

_CACHE_POLL_INTERVAL = 2
_HANDOVER_SHARE = 0.8  # of --save. In the rest, the rooms that could not move are saved here.


class _GatewayIdentities(Identities):
    """Trusts a token's id alone, as the gateway has checked the token and the rate limit."""

    shape = re.compile(r"tk-[0-9a-f]{12}")

    def _look_up(self, token: str) -> tuple[Identity, float | None] | None:
        if not (found := find_signer(self.store, token)):
            return None
        return Identity.of_signer(token, found), found.expires

    def check_rate(self, caller: Caller) -> None:
        pass


class Node(server.Server):
    """A server that takes part in a cluster: its rooms count against caps that all nodes share."""

    faces_clients = False

    def __init__(self, wiring: Wiring, options: Options, previews: Previews) -> None:
        self.name = socket.gethostname()
        self.membership = wiring.admission = Membership(
            wiring.settings.max_rooms, wiring.store, wiring.usage
        )
        self.is_member = False
        self.cached: frozenset[str] = frozenset()
        self._has_previews = bool(options.preview_url)
        self._lacks_shared_storage = bool(
            wiring.settings.store and not wiring.layers.shared_catalog
        )
        self._default_wall = wiring.default_wall.name
        self._layers = wiring.layers
        wiring.id_prefix += self.membership.run
        identities = _GatewayIdentities(wiring.store.sql, GRACE)
        routes = [
            Route(STATUS_PATH, self._status),
            Route(SIGNED_PATH, self._signed, methods=["POST"]),
        ]
        super().__init__(wiring, options, previews, identities, routes)
        self.middleware.stop_reason = "moved"
        shelf, settings = None, wiring.settings
        if shared := wiring.layers.shared_catalog:
            key = settings.seal_key or settings.cluster_key
            shelf = Handovers(shared.blobs, key, self.membership.run)
        self.arrivals = Arrivals(wiring, self.membership, shelf, self._can_hold)
        wiring.keeper.claim = self.arrivals.claim
        self._departures = shelf and Departures(wiring, self.membership, self.middleware, shelf)

    async def before_listening(self) -> None:
        """It takes its rooms over later, once it is a member."""

    def _can_hold(self, walls: list[str]) -> bool:
        has_walls = all(wall in self.catalog["walls"] for wall in walls)
        return self.is_ready and has_walls and not space.is_full(self.home)

    async def drain(self, options: Options, hurried: asyncio.Event) -> None:
        """Waits for its rooms to close or to move without loss, and then moves the rest."""

        def is_over() -> bool:
            is_moving = self.arrivals.under_way or (departures and departures.under_way)
            has_work = self.membership.total or self.middleware.active_calls or is_moving
            return hurried.is_set() or not has_work

        departures = self._departures if options.save_seconds else None
        begin_draining(self.middleware, hurried)
        async with AsyncExitStack() as meanwhile:
            if departures:
                run_in_background(meanwhile, departures.move_when_whole(options.save_seconds))
            await stopping.until(is_over, time.monotonic() + options.drain_seconds)
        seconds = min(options.drain_seconds, 1)
        await stopping.finish_calls(self.middleware, seconds, hurried, self.registry)
        deadline = time.monotonic() + options.save_seconds
        async with stopping.stopping_stacks(self.wiring, options.save_seconds):
            if departures:
                await departures.move_the_rest(options.save_seconds * _HANDOVER_SHARE)
            if options.save_seconds and self.membership.is_member:
                await stopping.save_rooms(self.wiring, max(deadline - time.monotonic(), 1))

    async def dispatch(self, caller: Caller, op: Operation[Any], emit: Emit | None) -> Any:
        why = self.wiring.keeper.leaving.get(op.room_id or "")
        if why and not isinstance(op, ListRecords):
            raise copy.copy(why)
        if op.exposes_ports and not self._has_previews:
            raise UnsupportedError(
                "This cluster has no previews.", "The operator can give it --preview-url."
            )
        # Other nodes could not find what this one had stored.
        if self._lacks_shared_storage and op.scope in ("snapshots", "images"):
            raise UnsupportedError(
                f"This cluster has no {op.scope}.", "The operator can give it SANDROOM_BUCKET."
            )
        try:
            result = await super().dispatch(caller, op, emit)
        finally:
            if op.closes_own_room or not op.can_be_cancelled:
                await self.membership.flush()  # its usage must outlast this node
        if op.starts_room and op.undo(result):
            await self._record_creation(caller, op, result)
        return result

    async def _record_creation(self, caller: Caller, op: Operation[Any], result: Any) -> None:
        """Stores a new room's creation, so that it is reported as lost if this node is."""
        try:
            await self.membership.flush()
        except asyncio.CancelledError:
            if undo := op.undo(result):
                await super().dispatch(caller, undo, None)
            raise

    async def serve_if_preview(self, scope: Scope, receive: Receive, send: Send) -> bool:
        others = [header for header in scope["headers"] if header[0] != PREVIEW_HEADER]
        if len(others) == len(scope["headers"]):
            return False
        scope["headers"] = others
        if not await super().serve_if_preview(scope, receive, send):
            await no_such_preview(scope, receive, send)
        return True

    @property
    def is_ready(self) -> bool:
        return self.is_member and not self.middleware.draining

    async def _signed(self, request: Request) -> Response:
        url = wire.convert(wire.loads(await read_body(request)), SignedUrl)
        return json_reply(await self.find_signed(url))

    async def _status(self, request: Request) -> Response:
        counts = self.count_rooms()
        memory = self.wiring.memory.read()
        status = Status(
            run=self.membership.run,
            name=self.name,
            draining=not self.is_ready,
            wall=self._default_wall,
            walls=self.catalog["walls"],
            max_rooms=self.membership.max_rooms,
            taken=self.membership.total,
            rooms=[(*labels, count) for labels, count in counts.open.items()],
            waiting=list(Counter(counts.queued).elements()),
            is_full=space.is_full(self.home),
            cached=self.cached,
            free_memory=(memory.headroom - 2 * memory.reserve) / memory.total,
            reclaimed=dict(counts.reclaimed),
        )
        return json_reply(to_builtins(status))

    async def watch_cache(self) -> None:
        """Keeps the list of cached images fresh, by which gateways place rooms."""
        while True:
            with suppress(OSError, SandroomError):  # it is only a hint
                self.cached = frozenset(await asyncio.to_thread(self._layers.cached))
            await asyncio.sleep(_CACHE_POLL_INTERVAL)

    async def answer_probe(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Answers Kubernetes's liveness and readiness probes, on the health port.

        A node with a full disk is unready but alive, since a restart would free nothing.
        """
        if scope["path"] != "/live" and space.is_full(self.home):
            reply = error_reply(UnavailableError(space.FULL, space.FREE_SPACE), scope)
        elif scope["path"] != "/live" and not self.is_ready:
            reply = json_reply({"status": "draining"}, 503)
        else:
            reply = json_reply({"status": "ok"})
        await reply(scope, receive, send)


@asynccontextmanager
async def running(
    options: Options, health_port: int
) -> AsyncIterator[tuple[Node, asyncio.Task[None]]]:
    """Runs a node. The task that comes with it ends if the gateways declare the node lost."""
    tls = cluster_tls(Settings.from_environment(), serves=True)
    async with AsyncExitStack() as opened:
        bound = opened.enter_context(bind(options.host, health_port))
        node = await opened.enter_async_context(server.running(options, Node, tls))
        await node.membership.join(node.name)
        opened.push_async_callback(node.membership.deregister)
        run_in_background(opened, node.watch_cache())
        heartbeats = run_in_background(opened, node.membership.send_heartbeats())
        opened.push_async_callback(node.registry.close_all)
        await node.take_rooms()
        run_in_background(opened, node.arrivals.watch())
        probes = Listener()
        await probes.start(node.answer_probe, bound, None)
        opened.push_async_callback(probes.close)
        node.is_member = True
        yield node, heartbeats
        node.middleware.draining = True


async def serve(options: Options, health_port: int) -> int:
    signalled = stop_signals()
    with LogWriter():
        async with running(options, health_port) as (node, heartbeats):
            heartbeats.add_done_callback(lambda _: signalled.set())
            event_loop.tune_interpreter()
            await server.announce(node, run=node.membership.run)
            await signalled.wait()
            if not heartbeats.done():
                await node.drain(options, signalled)
            is_lost = heartbeats.done()
            if is_lost:
                heartbeats.result()
                log("node.fenced", "error", message="The gateways gave this node up for lost.")
        log("stopped")
    return int(is_lost)

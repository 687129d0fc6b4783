"""A gateway: a server's protocols with no rooms and no disk. It passes each call to a node."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from sandroom.api import wire
from sandroom.api.errors import SandroomError
from sandroom.api.settings import Settings
from sandroom.cluster import placement
from sandroom.cluster.discovery import KubernetesNodes, StaticNodes
from sandroom.cluster.fleet import Fleet
from sandroom.cluster.peer import Peer
from sandroom.cluster.routing import ForwardedIdempotency, Router
from sandroom.cluster.status import PREVIEW_HEADER, SIGNED_PATH, workbench_pin
from sandroom.cluster.tls import GRACE, cluster_tls
from sandroom.server import catalog, event_loop
from sandroom.server.app import App, drain, run_in_background, stop_signals
from sandroom.server.e2b.domain import Domain
from sandroom.server.e2b.signed_urls import Signed, SignedUrl
from sandroom.server.http.listener import Listener, bind, listening_origin, tls_context
from sandroom.server.http.replies import error_reply, token_of
from sandroom.server.logs import LogWriter, log
from sandroom.server.mcp.workbench import label_of
from sandroom.server.middleware.calls import Middleware
from sandroom.server.middleware.identities import Identities
from sandroom.server.middleware.metrics import RoomCounts
from sandroom.server.options import Options
from sandroom.server.previews.hosts import no_such_preview, preview_label, preview_suffix
from sandroom.store.backends import open_store
from sandroom.store.nodes import NodeRegistry
from sandroom.store.sql import Sql
from sandroom.walls.catalog import WALLS

_CHECKED_BY_GATEWAY = (b"authorization", b"host", b"origin", PREVIEW_HEADER)
_SEARCHES_AT_ONCE = 4  # for the signers of URLs, which anyone can ask for


class _McpProxy:
    """MCP's tools name no room, so a token's workbench stays on the node that first served it."""

    def __init__(self, middleware: Middleware, fleet: Fleet, router: Router) -> None:
        self._middleware = middleware
        self._fleet = fleet
        self._router = router

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        who = await self._middleware.identities.of(token_of(request))
        self._middleware.identities.check_rate(who.caller)
        label = label_of(who.token_id, request.query_params.get("workbench", "")[:200])
        name = workbench_pin(who.caller.tenant, label)
        choices = placement.ranked(self._fleet.ready(), None, None, who.caller.policy)
        peer, _ = await self._router.pinned(name, choices)
        headers = [header for header in scope["headers"] if header[0] not in _CHECKED_BY_GATEWAY]
        headers += [(b"host", b"localhost"), (b"authorization", f"Bearer {who.token_id}".encode())]
        self._middleware.active_calls += 1
        try:
            await peer.proxy({**scope, "raw_path": b"/mcp", "headers": headers}, receive, send)
        finally:
            self._middleware.active_calls -= 1


class _GatewayMiddleware(Middleware):
    """While it drains, a gateway turns nothing away: the rooms are not its own."""

    refuses_while_draining = False


class Gateway(App):
    """An application whose calls go to the cluster's nodes."""

    def __init__(self, fleet: Fleet, store: Sql, options: Options) -> None:
        self._fleet = fleet
        self._suffix = preview_suffix(options)
        router = Router(fleet)
        self.tracker = router.tracker
        middleware = _GatewayMiddleware(router.dispatch, Identities(store, GRACE))
        middleware.idempotency = ForwardedIdempotency()
        middleware.states = fleet.states
        self._searching = asyncio.Semaphore(_SEARCHES_AT_ONCE)
        mcp = _McpProxy(middleware, fleet, router)
        super().__init__(middleware, options, mcp, Domain(options, has_default=False))

    def describe(self) -> dict[str, Any]:
        ready = [peer.status for peer in self._fleet.ready()]
        walls = [wall for wall in WALLS if any(wall in node.walls for node in ready)]
        found = catalog.build(sum(node.max_rooms for node in ready))
        return found | {"walls": walls, "walls_being_tried": [], "nodes": len(ready)}

    def count_rooms(self) -> RoomCounts:
        rooms: Counter[tuple[str, str, str]] = Counter()
        queued: Counter[str] = Counter()
        reclaimed: Counter[str] = Counter()
        for peer in self._fleet.peers.values():
            for tenant, wall, state, count in peer.status.rooms:
                rooms[tenant, wall, state] += count
            queued.update(peer.status.waiting)
            reclaimed.update(peer.status.reclaimed)
        return RoomCounts(rooms, queued, reclaimed)

    async def _holder(self, room: str) -> Peer | None:
        peer = await self.tracker.holder(room)
        if peer and peer.status.draining:
            return await self.tracker.holder(room, may_have_left=True)
        return peer

    async def find_signed(self, url: SignedUrl) -> Signed | None:
        """Asks the sandbox's node, or every node if the URL names no sandbox."""
        peers = [await self._holder(url.room)] if url.room else [*self._fleet.peers.values()]
        body = wire.dumps(msgspec.to_builtins(url))
        async with self._searching:
            asking = (self._fleet.post(peer, SIGNED_PATH, body) for peer in peers if peer)
            replies = await asyncio.gather(*asking, return_exceptions=True)
        for reply in replies:
            if isinstance(reply, bytes) and (found := wire.loads(reply)):
                return Signed(*found)
        for reply in replies:
            if isinstance(reply, BaseException):  # that node may be the one
                raise reply
        return None

    async def serve_if_preview(self, scope: Scope, receive: Receive, send: Send) -> bool:
        if (label := preview_label(scope, self._suffix)) is None:
            return False
        scope["headers"] = [*scope["headers"], (PREVIEW_HEADER, b"1")]
        try:
            peer = await self._holder(label.partition("-")[2])
            await (peer.proxy if peer else no_such_preview)(scope, receive, send)
        except SandroomError as error:
            with suppress(RuntimeError):  # the answer had begun, and is now cut off
                await error_reply(error, scope)(scope, receive, send)
        return True


@asynccontextmanager
async def running(
    options: Options, source: StaticNodes | KubernetesNodes
) -> AsyncIterator[Gateway]:
    settings, tls = Settings.from_environment(), tls_context(options)
    inner_tls, store = cluster_tls(settings, serves=False), open_store(settings)
    async with AsyncExitStack() as opened:
        bound = opened.enter_context(bind(options.host, options.port))
        fleet = Fleet(source, NodeRegistry(store), inner_tls)
        opened.push_async_callback(fleet.close)
        gateway = Gateway(fleet, store, options)
        gateway.url = listening_origin(bound, options)
        await fleet.refresh()
        run_in_background(opened, fleet.monitor())
        run_in_background(opened, gateway.tracker.follow_moves())
        run_in_background(opened, event_loop.release_memory(gateway.middleware))
        run_in_background(opened, event_loop.measure_lag(gateway.middleware))
        listener = Listener()
        await listener.start(gateway, bound, tls)
        opened.push_async_callback(gateway.rpc.close)
        opened.push_async_callback(listener.close)
        yield gateway


async def serve(options: Options, source: StaticNodes | KubernetesNodes) -> None:
    signalled = stop_signals()
    with LogWriter():
        async with running(options, source) as gateway:
            event_loop.tune_interpreter()
            log("listening", url=gateway.url, nodes=gateway.describe()["nodes"])
            await signalled.wait()
            await drain(gateway.middleware, options.drain_seconds, signalled)
        log("stopped")

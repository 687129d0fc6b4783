"""A server that holds its own rooms: how it starts, runs and drains."""

import asyncio
import ssl
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute
from starlette.types import Receive, Scope, Send

from sandroom.api.capture import Emit
from sandroom.api.operations.base import Operation
from sandroom.api.settings import Settings
from sandroom.api.tenants import SHARED_KERNEL
from sandroom.server import catalog, event_loop, stopping
from sandroom.server.app import App, begin_draining, run_in_background, stop_signals
from sandroom.server.e2b.domain import Domain
from sandroom.server.e2b.signed_urls import Signatures, Signed, SignedUrl
from sandroom.server.e2b.traffic import Traffic
from sandroom.server.full_disk import refuse_if_full, watch_disk
from sandroom.server.http.listener import Listener, bind, listening_origin, tls_context
from sandroom.server.logs import LogWriter, log
from sandroom.server.mcp.endpoint import McpEndpoint
from sandroom.server.middleware.calls import Middleware
from sandroom.server.middleware.identities import Identities
from sandroom.server.middleware.metrics import RoomCounts
from sandroom.server.options import Options
from sandroom.server.previews.exposed_ports import Previews
from sandroom.service.handler import Caller, handlers_in
from sandroom.service.wiring import Wiring
from sandroom.storage import space
from sandroom.store.access import Access
from sandroom.store.sqlite import Sqlite
from sandroom.walls.catalog import WALLS, permitted_walls


class Server(App):
    """An application whose calls go to the dispatcher of this process."""

    def __init__(
        self,
        wiring: Wiring,
        options: Options,
        previews: Previews,
        identities: Identities | None = None,
        extra_routes: Sequence[BaseRoute] = (),
    ) -> None:
        self.wiring = wiring
        self.registry = wiring.registry
        self.home = wiring.settings.home
        self._admission = wiring.admission
        self.catalog = catalog.build(wiring.admission.max_rooms)
        self._previews = previews
        self._dispatcher = wiring.dispatcher
        self._dispatcher.override(handlers_in(previews))
        middleware = Middleware(self.dispatch, identities or Identities(wiring.store.sql))
        if not options.save_seconds:
            middleware.stop_reason = None
        wiring.on_state = middleware.states.publish
        self.mcp = McpEndpoint(middleware, options.mcp_room, wiring.store)
        self._domain = Domain(options, has_default=self.faces_clients)
        super().__init__(middleware, options, self.mcp, self._domain, extra_routes)
        self._traffic = Traffic(middleware, self.e2b.tokens, self.registry)
        self._signatures = Signatures(self.registry, self.e2b.tokens)

    async def dispatch(self, caller: Caller, op: Operation[Any], emit: Emit | None) -> Any:
        if not op.runs_on_full_disk:
            refuse_if_full(self.home)
        return await self._dispatcher.dispatch(caller, op, emit)

    async def take_rooms(self) -> None:
        """Takes over the rooms that earlier servers on this home have saved."""
        if keeper := self.wiring.keeper_if_needed():
            from sandroom.rooms.keeping.shutdown import take_rooms

            policies = await asyncio.to_thread(Access(self.wiring.store.sql).tenants)
            await take_rooms(keeper, policies)

    async def before_listening(self) -> None:
        await self.take_rooms()

    async def health(self, request: Request) -> Response:
        refuse_if_full(self.home)
        return await super().health(request)

    def describe(self) -> dict[str, Any]:
        return self.catalog

    def count_rooms(self) -> RoomCounts:
        rooms = self.registry.rooms(None)
        return RoomCounts(
            open=Counter((room.tenant, room.enforced.wall, room.state) for room in rooms),
            queued=self._admission.queued() + self.wiring.memory.queued,
            reclaimed=self.wiring.memory.reclaimed,
        )

    async def serve_if_preview(self, scope: Scope, receive: Receive, send: Send) -> bool:
        host = self._domain.host_of(scope)
        if not (host and host.room) or self._previews.is_named(host.port, host.room):
            return await self._previews.serve_if_named(scope, receive, send)
        await self._traffic.serve(host, scope, receive, send)
        return True

    async def find_signed(self, url: SignedUrl) -> Signed | None:
        return await self._signatures.find(url)


S = TypeVar("S", bound=Server)


@asynccontextmanager
async def running(
    options: Options,
    make: Callable[[Wiring, Options, Previews], S],
    tls: ssl.SSLContext | None = None,
) -> AsyncIterator[S]:
    """Runs a server for the length of the block. `make` is Server or a subclass."""
    tls = tls or tls_context(options)
    previews = Previews(options, tls)
    listener = Listener()
    async with AsyncExitStack() as opened:
        wiring = Wiring(Settings.from_environment(), options.rates)
        opened.push_async_callback(wiring.close)
        space.tend_ballast(wiring.settings.home)
        await asyncio.to_thread(Access(wiring.store.sql).tenants)  # a damaged store fails here
        if isinstance(wiring.store.sql, Sqlite):
            opened.enter_context(wiring.store.sql.kept_open())
        bound = opened.enter_context(bind(options.host, options.port))
        server = make(wiring, options, previews)
        server.url = listening_origin(bound, options)
        wiring.store.sweep_once()
        slow = [name for name, wall in WALLS.items() if wall.own_kernel]
        quick = [name for name in WALLS if name not in slow]
        await catalog.add_walls(wiring.factory, server.catalog, quick)
        # Their programs may have to be fetched, and a broken KVM takes seconds to fail.
        run_in_background(opened, catalog.add_walls(wiring.factory, server.catalog, slow))
        run_in_background(opened, event_loop.release_memory(server.middleware))
        run_in_background(opened, event_loop.measure_lag(server.middleware))
        try_again = partial(catalog.retry_walls, wiring.factory, server.catalog)
        run_in_background(opened, watch_disk(wiring, try_again))
        await server.before_listening()
        await listener.start(server, bound, tls)
        opened.push_async_callback(server.rpc.close)
        opened.push_async_callback(listener.close)
        opened.push_async_callback(wiring.registry.close_all)  # first, while callers can be told
        await opened.enter_async_context(server.mcp.running())
        yield server


async def announce(server: Server, **detail: object) -> None:
    """Logs that the server is listening, and warns if several tenants share the host's kernel."""
    walls = {name: list(server.catalog[name]) for name in ("walls", "walls_being_tried")}
    log("listening", "info", url=server.url, **walls, **detail)
    tenants = await asyncio.to_thread(Access(server.middleware.identities.store).tenants)
    sharing = [
        name
        for name, policy in tenants.items()
        if any(WALLS[wall].shares_kernel for wall in permitted_walls(policy))
    ]
    if len(sharing) > 1:
        log("tenants.share_kernel", "warning", tenants=sharing[:20], message=SHARED_KERNEL)


async def serve(options: Options) -> None:
    signalled = stop_signals()
    with LogWriter():
        async with running(options, Server) as server:
            event_loop.tune_interpreter()
            await announce(server)
            await signalled.wait()
            begin_draining(server.middleware, signalled)
            await stopping.finish_calls(
                server.middleware, options.drain_seconds, signalled, server.registry
            )
            async with stopping.stopping_stacks(server.wiring, options.save_seconds):
                await stopping.save_rooms(server.wiring, options.save_seconds)
        log("stopped")

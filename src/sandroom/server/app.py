"""Puts an engine behind a front, runs it, and drains it."""

import asyncio
import gc
import ssl
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, TypeVar

from starlette.routing import BaseRoute
from starlette.types import Receive, Scope, Send

from sandroom.engine.engine import Engine
from sandroom.engine.walls import GUEST_WALLS
from sandroom.linux.libc import give_back_free_memory
from sandroom.model import operations as ops
from sandroom.model.capture import Emit
from sandroom.model.settings import Settings
from sandroom.model.tenants import SHARED_KERNEL
from sandroom.server import catalog
from sandroom.server.desk import Desk
from sandroom.server.front import Front, drain, run_beside, stop_signals
from sandroom.server.identities import Identities
from sandroom.server.listening import Listener, bind, tls_context
from sandroom.server.logs import LogWriter, log
from sandroom.server.mcp_endpoint import McpEndpoint
from sandroom.server.options import Options
from sandroom.server.previews import Previews, origin_of
from sandroom.service.dispatcher import Dispatcher
from sandroom.service.registry import Caller, handler_of
from sandroom.store.access import Access

_SHED_EVERY = 10


class Server(Front):
    def __init__(
        self,
        engine: Engine,
        options: Options,
        previews: Previews,
        identities: Identities | None = None,
        more: Sequence[BaseRoute] = (),
    ) -> None:
        self.engine = engine
        self.catalog = catalog.build(engine.admission.max_rooms)
        self._previews = previews
        self._dispatcher = Dispatcher(engine)
        for kind, function in ((ops.Expose, previews.expose), (ops.Unexpose, previews.unexpose)):
            self._dispatcher.overrides[kind] = handler_of(kind)._replace(function=function)
        desk = Desk(self.dispatch, identities or Identities(engine.records.sql))
        engine.on_state_change = desk.states.publish
        self.mcp = McpEndpoint(desk, options.mcp_room)
        super().__init__(desk, options, self.mcp, more)

    async def dispatch(self, caller: Caller, op: ops.Operation[Any], emit: Emit | None) -> Any:
        return await self._dispatcher.dispatch(caller, op, emit)

    def describe(self) -> dict[str, Any]:
        return self.catalog

    def census(self) -> tuple[Iterable[tuple[str, str, str]], Iterable[str]]:
        return (
            [(room.tenant, room.enforced.wall, room.state) for room in self.engine.rooms(None)],
            [waiter.tenant for waiter in self.engine.admission.waiting],
        )

    async def serve_if_preview(self, scope: Scope, receive: Receive, send: Send) -> bool:
        return await self._previews.serve_if_named(scope, receive, send)


async def _shed_memory(desk: Desk) -> None:
    """A full collection stops every room's calls, so it waits for a lull."""
    seen = collected = 0
    while True:
        await asyncio.sleep(_SHED_EVERY)
        if desk.calls != collected:
            if desk.calls == seen:
                gc.collect()
                collected = seen
            seen = desk.calls
            await asyncio.to_thread(give_back_free_memory)


S = TypeVar("S", bound=Server)


@asynccontextmanager
async def running(
    options: Options,
    make: Callable[[Engine, Options, Previews], S],
    tls: ssl.SSLContext | None = None,
) -> AsyncIterator[S]:
    tls = tls or tls_context(options)
    previews, listener = Previews(options, tls), Listener()
    async with AsyncExitStack() as opened:
        bound = opened.enter_context(bind(options.host, options.port))
        engine = Engine(Settings.from_environment())
        engine.rates = options.rates
        opened.push_async_callback(engine.close)
        server = make(engine, options, previews)
        server.url = origin_of(bound, options)
        engine.sweep_once()
        await catalog.add_walls(engine, server.catalog, ("container", "isolate"))
        # These may have to be fetched, and a KVM that does not work takes seconds to show it.
        run_beside(opened, catalog.add_walls(engine, server.catalog, GUEST_WALLS))
        run_beside(opened, _shed_memory(server.desk))
        await listener.start(server, bound, tls)
        opened.push_async_callback(server.rpc.close)
        opened.push_async_callback(listener.close)
        opened.push_async_callback(engine.close_rooms)  # first, so that callers hear of it
        await opened.enter_async_context(server.mcp.running())
        yield server


async def announce(server: Server, **detail: object) -> None:
    log("listening", "info", url=server.url, walls=list(server.catalog["walls"]), **detail)
    tenants = await asyncio.to_thread(Access(server.engine.records.sql).tenants)
    if len(sharing := [name for name, terms in tenants.items() if "container" in terms.walls]) > 1:
        log("tenants.share_kernel", "warning", tenants=sharing[:20], message=SHARED_KERNEL)


async def serve(options: Options) -> None:
    signalled = stop_signals()
    with LogWriter():
        async with running(options, Server) as server:
            await announce(server)
            await signalled.wait()
            await drain(server.desk, options.drain_seconds, signalled)
        log("stopped")

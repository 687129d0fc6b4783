"""Puts the server together, runs it, and drains it."""

import asyncio
import functools
import signal
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route, Router, WebSocketRoute
from starlette.types import Receive, Scope, Send

from sandroom.engine.engine import Engine
from sandroom.engine.walls import GUEST_WALLS
from sandroom.model import operations as ops
from sandroom.model.errors import InvalidRequestError, UnavailableError
from sandroom.model.settings import Settings
from sandroom.model.tenants import OPERATOR, SHARED_KERNEL
from sandroom.server import catalog, dashboard, openapi, rest
from sandroom.server.desk import Desk
from sandroom.server.e2b.front import E2bFront
from sandroom.server.guard import Guard, not_found
from sandroom.server.identities import Identities
from sandroom.server.listening import Listener, bind, tls_context
from sandroom.server.logs import LogWriter, log
from sandroom.server.mcp_endpoint import McpEndpoint
from sandroom.server.metrics import Metrics
from sandroom.server.options import Options
from sandroom.server.previews import Previews, origin_of
from sandroom.server.replies import json_reply, token_of
from sandroom.server.rpc import Rpc
from sandroom.service.dispatcher import Dispatcher
from sandroom.service.registry import handler_of
from sandroom.store.access import Access


class Server:
    def __init__(self, engine: Engine, options: Options, previews: Previews) -> None:
        self.engine = engine
        self._previews = previews
        self._metrics = Metrics()
        self.url = ""
        self.catalog: dict[str, Any] = {}
        dispatcher = Dispatcher(engine)
        for kind, function in ((ops.Expose, previews.expose), (ops.Unexpose, previews.unexpose)):
            dispatcher.overrides[kind] = handler_of(kind)._replace(function=function)
        identities = Identities(Access(engine.records.sql))
        self.desk = Desk(dispatcher.dispatch, identities, self._metrics)
        self.rpc = Rpc(self.desk)
        self.mcp = McpEndpoint(self.desk, options.mcp_room)
        self._document = functools.cache(openapi.document)
        routes: list[BaseRoute] = [
            *rest.routes(self.desk),
            WebSocketRoute("/rpc", self.rpc.serve),
            Route("/rpc", self._not_a_websocket, methods=["GET", "POST"]),
            Route("/mcp", self.mcp),
            *dashboard.routes(),
            Route("/health", self._health),
            Route("/api", self._catalog),
            Route("/openapi.json", self._openapi),
            Route("/metrics", self._show_metrics),
        ]
        router = Router(routes, redirect_slashes=False, default=not_found)
        self._app = Guard(E2bFront(router, self.desk, engine.records.sql), options)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = self  # with which Starlette raises its errors, for the guard to put in JSON
        if not await self._previews.serve_if_named(scope, receive, send):
            await self._app(scope, receive, send)

    async def _not_a_websocket(self, request: Request) -> Response:
        await self.desk.identities.of(token_of(request))
        raise InvalidRequestError("/rpc is a WebSocket.", "Connect with ws:// or wss://.")

    async def _health(self, request: Request) -> Response:
        if self.desk.draining:
            raise UnavailableError("The server is shutting down.")
        return json_reply({"status": "ok"})

    async def _catalog(self, request: Request) -> Response:
        return json_reply({"status": "draining" if self.desk.draining else "ok", **self.catalog})

    async def _openapi(self, request: Request) -> Response:
        return json_reply(self._document())

    async def _show_metrics(self, request: Request) -> Response:
        who = await self.desk.identities.of(token_of(request))
        sees_all = OPERATOR in (who.caller.scopes or ())
        usage = await self.desk.call(who, ops.ListUsage(all_tenants=sees_all))
        text = self._metrics.render(
            None if sees_all else who.caller.tenant,
            [(room.tenant, room.enforced.wall, room.state) for room in self.engine.rooms(None)],
            [waiter.tenant for waiter in self.engine.admission.waiting],
            usage,
        )
        return Response(text, media_type="text/plain; version=0.0.4")


async def _drain(desk: Desk, seconds: float, signalled: asyncio.Event) -> None:
    """A second signal cuts it short."""
    desk.draining = True
    signalled.clear()
    log("draining", calls=desk.working)
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while desk.working and not signalled.is_set():
                await asyncio.sleep(0.05)


@asynccontextmanager
async def running(options: Options) -> AsyncIterator[Server]:
    tls = tls_context(options)
    previews, listener = Previews(options, tls), Listener()
    async with AsyncExitStack() as opened:
        bound = opened.enter_context(bind(options.host, options.port))
        engine = Engine(Settings.from_environment())
        engine.rates = options.rates
        opened.push_async_callback(engine.close)
        server = Server(engine, options, previews)
        server.url, server.catalog = origin_of(bound, options), catalog.build(engine)
        engine.sweep_once()
        await catalog.add_walls(engine, server.catalog, ("container", "isolate"))
        # These may have to be fetched, and a KVM that does not work takes seconds to show it.
        probing = asyncio.create_task(catalog.add_walls(engine, server.catalog, GUEST_WALLS))
        opened.push_async_callback(asyncio.wait, [probing])
        opened.callback(probing.cancel)
        await listener.start(server, bound, tls)
        opened.push_async_callback(server.rpc.close)
        opened.push_async_callback(listener.close)
        opened.push_async_callback(engine.close_rooms)  # first, so that callers hear of it
        await opened.enter_async_context(server.mcp.running())
        yield server


async def _warn_of_a_shared_kernel(server: Server) -> None:
    tenants = await asyncio.to_thread(Access(server.engine.records.sql).tenants)
    if len(sharing := [name for name, terms in tenants.items() if "container" in terms.walls]) > 1:
        log("tenants.share_kernel", "warning", tenants=sharing[:20], message=SHARED_KERNEL)


async def serve(options: Options) -> None:
    signalled = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    with LogWriter():
        async with running(options) as server:
            log("listening", url=server.url, walls=list(server.catalog["walls"]))
            await _warn_of_a_shared_kernel(server)
            await signalled.wait()
            await _drain(server.desk, options.drain_seconds, signalled)
        log("stopped")

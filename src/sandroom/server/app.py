"""The routes of a server or a gateway, and how either runs until it is told to stop."""

import asyncio
import functools
import signal
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Sequence
from contextlib import AsyncExitStack, suppress
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route, Router, WebSocketRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from sandroom.api.errors import InvalidRequestError, StoreError, UnavailableError
from sandroom.api.operations import logs as ops
from sandroom.api.tenants import OPERATOR
from sandroom.server import dashboard
from sandroom.server.e2b.app import E2bApp
from sandroom.server.e2b.domain import Domain
from sandroom.server.e2b.signed_urls import Signed, SignedUrl
from sandroom.server.http import openapi, rest
from sandroom.server.http.guard import Guard, not_found
from sandroom.server.http.replies import json_reply, token_of
from sandroom.server.logs import log
from sandroom.server.middleware.calls import Middleware
from sandroom.server.middleware.metrics import RoomCounts
from sandroom.server.middleware.usage_totals import UsageTotals
from sandroom.server.options import Options
from sandroom.server.rpc.endpoint import Rpc


class App(ABC):
    """The ASGI application that a server and a gateway share: every protocol on one port."""

    faces_clients = True  # a node does not, and must not take a visitor's request for an API call

    def __init__(
        self,
        middleware: Middleware,
        options: Options,
        mcp: ASGIApp,
        domain: Domain,
        extra_routes: Sequence[BaseRoute] = (),
    ) -> None:
        self.url = ""
        self.middleware = middleware
        self.rpc = Rpc(middleware)
        self._usage = UsageTotals()
        self._document = functools.cache(openapi.document)
        routes: list[BaseRoute] = [
            *rest.routes(middleware),
            WebSocketRoute("/rpc", self.rpc.serve),
            Route("/rpc", self._not_a_websocket, methods=["GET", "POST"]),
            Route("/mcp", mcp, methods=["POST"]),  # it has no sessions to stream or to end
            *dashboard.routes(),
            Route("/health", self.health),
            Route("/api", self._show_catalog),
            Route("/openapi.json", self._openapi),
            Route("/whoami", self._show_caller),
            Route("/metrics", self._show_metrics),
            *extra_routes,
        ]
        router = Router(routes, redirect_slashes=False, default=not_found)
        self.e2b = E2bApp(router, middleware, options, domain, self.find_signed)
        self._app = Guard(self.e2b, options)

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Gives the catalog that GET /api shows."""

    @abstractmethod
    def count_rooms(self) -> RoomCounts:
        """Counts the open rooms and the queued requests, for the metrics."""

    @abstractmethod
    async def serve_if_preview(self, scope: Scope, receive: Receive, send: Send) -> bool:
        """Serves the request if it is for a preview, and says whether it was."""

    @abstractmethod
    async def find_signed(self, url: SignedUrl) -> Signed | None:
        """Finds the sandbox and the access token that one of E2B's file URLs was signed for."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = self  # so Starlette raises its errors, and the guard renders them
        if self.faces_clients and await self.e2b.serve_if_named(scope, receive, send):
            return
        if not await self.serve_if_preview(scope, receive, send):
            await self._app(scope, receive, send)

    async def _not_a_websocket(self, request: Request) -> Response:
        await self.middleware.identities.of(token_of(request))
        raise InvalidRequestError("/rpc is a WebSocket.", "Connect with ws:// or wss://.")

    async def health(self, request: Request) -> Response:
        if self.middleware.draining:
            raise UnavailableError("The server is shutting down.")
        return json_reply({"status": "ok"})

    async def _show_catalog(self, request: Request) -> Response:
        return json_reply(
            {"status": "draining" if self.middleware.draining else "ok", **self.describe()}
        )

    async def _openapi(self, request: Request) -> Response:
        return json_reply(self._document())

    async def _show_caller(self, request: Request) -> Response:
        caller = (await self.middleware.identities.of(token_of(request))).caller
        scopes = sorted(caller.scopes or ())
        return json_reply({"id": caller.token_id, "tenant": caller.tenant, "scopes": scopes})

    async def _show_metrics(self, request: Request) -> Response:
        who = await self.middleware.identities.of(token_of(request))
        sees_all = OPERATOR in (who.caller.scopes or ())
        tenant = None if sees_all else who.caller.tenant
        usage = {}
        with suppress(StoreError):  # on a full disk, the other series matter most
            usage = await self._usage.read(tenant, functools.partial(self.middleware.call, who))
        storage = await self.middleware.call(who, ops.ListStorage(all_tenants=sees_all))
        buffered = {name: account.held for name, account in self.middleware.accounts.items()}
        text = self.middleware.metrics.render(tenant, self.count_rooms(), usage, storage, buffered)
        return Response(text, media_type="text/plain; version=0.0.4")


def run_in_background(opened: AsyncExitStack, job: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """Runs a job until the stack closes, which cancels it and waits for it."""
    task = asyncio.create_task(job)
    opened.push_async_callback(asyncio.wait, [task])
    opened.callback(task.cancel)
    return task


def stop_signals() -> asyncio.Event:
    """Gives an event that SIGINT and SIGTERM set."""
    signalled = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    return signalled


def begin_draining(middleware: Middleware, signalled: asyncio.Event) -> None:
    """From here on, `signalled` stands for a second signal."""
    middleware.draining = True
    signalled.clear()
    log("draining", calls=middleware.active_calls)


async def drain(
    middleware: Middleware,
    seconds: float,
    signalled: asyncio.Event,
) -> None:
    """Waits for the active calls to end. A second signal cuts it short."""
    begin_draining(middleware, signalled)
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while middleware.active_calls and not signalled.is_set():
                await asyncio.sleep(0.05)

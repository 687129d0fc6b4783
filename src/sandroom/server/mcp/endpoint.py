"""MCP over HTTP. Each token has a workbench, and more by name: /mcp?workbench=NAME."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.types import Message, Receive, Scope, Send

from sandroom.api import wire
from sandroom.api.errors import unavailable
from sandroom.api.specs import RoomSpec
from sandroom.rooms.run_store import RunStore
from sandroom.server.http.replies import read_body, token_of, while_connected
from sandroom.server.mcp.history import History
from sandroom.server.mcp.workbench import Workbench, label_of
from sandroom.server.middleware.calls import Middleware

if TYPE_CHECKING:
    from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

_MAX_WORKBENCHES = 256  # a room that is forgotten here ends with its lifetime
_MAX_BODY = 4 << 20  # the library's own limit
# From this version of the protocol on, a client cancels a call by hanging up.
_CANCELS_BY_HANGING_UP = "2026-07-28"


class _Query(Struct, forbid_unknown_fields=True):
    """The URL's query. It is strict, since a misspelt name would put two clients in one room."""

    workbench: Annotated[str, Meta(max_length=200)] = ""


def _new_manager(spec: RoomSpec) -> "StreamableHTTPSessionManager":
    from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

    from sandroom.server.mcp.tools import mcp_server

    server = mcp_server(spec, lambda context: context.request.scope["workbench"])  # type: ignore[union-attr]
    return StreamableHTTPSessionManager(server, json_response=True, stateless=True)


def _replaying(body: bytes) -> Receive:
    """Gives a body that has been read already, and then waits until it is cancelled."""
    messages: asyncio.Queue[Message] = asyncio.Queue()
    messages.put_nowait({"type": "http.request", "body": body})
    return messages.get


class McpEndpoint:
    """Loads the MCP library on the first request, as that takes longer than a server's start."""

    def __init__(self, middleware: Middleware, spec: RoomSpec, store: RunStore) -> None:
        self._middleware = middleware
        self._store = store
        self._spec = spec
        # For each tenant, least recently used first.
        self._workbenches: dict[str, dict[tuple[str, str], Workbench]] = {}
        self._is_wanted = asyncio.Event()
        self._has_stopped = False
        self._manager: asyncio.Future[StreamableHTTPSessionManager] = asyncio.Future()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        task = asyncio.create_task(self._run_manager())
        try:
            yield
        finally:
            self._has_stopped = True
            self._manager.cancel()
            task.cancel()
            await asyncio.wait([task])

    async def _run_manager(self) -> None:
        await self._is_wanted.wait()
        try:
            manager = await asyncio.to_thread(_new_manager, self._spec)
        except Exception as error:
            self._manager.set_exception(error)
            return
        async with manager.run():
            self._manager.set_result(manager)
            await asyncio.Future()  # until the server stops

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        who = await self._middleware.identities.of(token_of(request))
        self._middleware.identities.check_rate(who.caller)
        query = wire.convert(dict(request.query_params), _Query)
        key = who.token_id, query.workbench
        call = partial(self._middleware.call, who)
        workbenches = self._workbenches.setdefault(who.caller.tenant, {})
        if not (workbench := workbenches.pop(key, None)):
            history = History(self._store, who.caller.tenant, label := label_of(*key))
            workbench = Workbench(self._spec, call, label, history)
        workbench.call = call  # so that the tenant's current policy applies
        workbenches[key] = scope["workbench"] = workbench
        if len(workbenches) > _MAX_WORKBENCHES:
            del workbenches[next(iter(workbenches))]
        self._is_wanted.set()
        await asyncio.wait([self._manager])
        if self._has_stopped:  # the port closes a moment later
            raise unavailable("The server is shutting down.", self._middleware.stop_reason)
        manager = self._manager.result()
        if request.headers.get("mcp-protocol-version", "") < _CANCELS_BY_HANGING_UP:
            return await manager.handle_request(scope, receive, send)
        body = await read_body(request, _MAX_BODY)
        await while_connected(request, manager.handle_request(scope, _replaying(body), send))

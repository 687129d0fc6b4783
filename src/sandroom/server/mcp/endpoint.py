"""MCP over HTTP. Each token has a workbench, and more by name: /mcp?workbench=NAME."""

from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Annotated

from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from sandroom.api import wire
from sandroom.api.specs import RoomSpec
from sandroom.server.http.replies import token_of
from sandroom.server.mcp.tools import mcp_server
from sandroom.server.mcp.workbench import Workbench
from sandroom.server.middleware.calls import Middleware

_MAX_WORKBENCHES = 256  # a room that is forgotten here ends with its lifetime


class _Query(Struct, forbid_unknown_fields=True):
    """The URL's query. It is strict, since a misspelt name would put two clients in one room."""

    workbench: Annotated[str, Meta(max_length=200)] = ""


class McpEndpoint:
    def __init__(self, middleware: Middleware, spec: RoomSpec) -> None:
        self._middleware = middleware
        self._spec = spec
        # For each tenant, least recently used first.
        self._workbenches: dict[str, dict[tuple[str, str], Workbench]] = {}
        server = mcp_server(spec, lambda context: context.request.scope["workbench"])  # type: ignore[union-attr]
        self._manager = StreamableHTTPSessionManager(
            server, json_response=True, stateless=True, json_cancel_on_disconnect=True
        )

    def running(self) -> AbstractAsyncContextManager[None]:
        return self._manager.run()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        who = await self._middleware.identities.of(token_of(request))
        self._middleware.identities.check_rate(who.caller)
        query = wire.convert(dict(request.query_params), _Query)
        key = who.token_id, query.workbench
        call = partial(self._middleware.call, who)
        workbenches = self._workbenches.setdefault(who.caller.tenant, {})
        workbench = workbenches.pop(key, None) or Workbench(self._spec, call)
        workbench.call = call  # so that the tenant's current policy applies
        workbenches[key] = scope["workbench"] = workbench
        if len(workbenches) > _MAX_WORKBENCHES:
            del workbenches[next(iter(workbenches))]
        await self._manager.handle_request(scope, receive, send)

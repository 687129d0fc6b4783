"""E2B's REST API for sandboxes and snapshots, which takes a tenant's token as its key."""

import math
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Any
from urllib.parse import parse_qsl, unquote

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from sandroom.api import wire
from sandroom.api.errors import (
    ConflictError,
    NotFoundError,
    RoomClosedError,
    SandroomError,
)
from sandroom.api.operations import rooms as ops
from sandroom.api.results import RoomInfo
from sandroom.api.slices import in_slices
from sandroom.api.specs import Network
from sandroom.server.e2b import creation, egress, metrics
from sandroom.server.e2b.access_tokens import AccessTokens
from sandroom.server.e2b.domain import Domain
from sandroom.server.e2b.messages import body_of, text_of, timestamp
from sandroom.server.e2b.paging import Paging, Row, page_of, query_of
from sandroom.server.e2b.sandbox import Sandbox, unsupported
from sandroom.server.e2b.templates import NewSnapshot, SnapshotQuery, Templates
from sandroom.server.http.replies import json_reply, token_of
from sandroom.server.middleware.calls import Middleware
from sandroom.server.middleware.idempotency import Idempotency
from sandroom.server.middleware.identities import Identity

_ENVD_VERSION = "0.6.4"  # of E2B's daemon. The SDKs refuse any feature that came later.
_DONE = partial(Response, status_code=204)


class _Timeout(Struct, kw_only=True, rename="camel"):
    timeout: creation.Seconds | None = None


class _Connect(_Timeout, kw_only=True):
    memory: bool | None = None
    cpu_count: int | None = None
    memory_mb: int | None = field(default=None, name="memoryMB")
    auto_pause: bool | None = None


class _Fork(_Timeout, kw_only=True):
    count: Annotated[int, Meta(ge=1, le=20)] = 1


class _Pause(Struct, rename="camel"):
    memory: bool | None = None
    require_healthy_guest: bool | None = None  # a pause here needs nothing of the guest


class _Retention(Struct, rename="camel"):
    paused_retention_seconds: creation.Seconds | None = None


class _SandboxQuery(Paging, kw_only=True):
    metadata: str = ""
    state: Annotated[str, Meta(pattern=r"^((running|paused),?)+$")] = "running,paused"
    template: str | None = None
    started_after: datetime | None = None


def _described(sandbox: Sandbox, domain: str) -> dict[str, Any]:
    attributes, info = sandbox.attributes, sandbox.info
    wanted = wire.convert(wire.loads(attributes.egress.encode()), egress.Egress)
    network = msgspec.to_builtins(replace(wanted, internet=None))
    return {
        "sandboxID": sandbox.id,
        "templateID": attributes.template,
        "alias": attributes.template,
        "clientID": "sandroom",
        "domain": domain,
        "envdVersion": _ENVD_VERSION,
        "metadata": sandbox.metadata,
        "state": "paused" if sandbox.is_paused else "running",
        "startedAt": timestamp(info.created),
        "endAt": timestamp(sandbox.ends),
        "expiresAt": timestamp(info.expires) if sandbox.is_paused and info.expires else None,
        "pausedRetentionSeconds": int(attributes.retention) or None,
        "cpuCount": math.ceil(info.enforced.cpus or 0),
        "memoryMB": (info.enforced.memory or 0) >> 20,
        "diskSizeMB": (info.enforced.disk or 0) >> 20,
        "allowInternetAccess": wanted.internet,
        "network": network | msgspec.to_builtins(sandbox.ingress),
        "lifecycle": {
            "onTimeout": "pause" if attributes.auto_pause else "kill",
            "autoResume": attributes.auto_resume,
        },
    }


def _require_running(sandbox: Sandbox) -> None:
    if sandbox.is_paused:
        raise ConflictError("The sandbox is paused.", "Connect to resume it.")


class Control:
    """The routes of E2B's control plane."""

    def __init__(self, middleware: Middleware, tokens: AccessTokens, domain: Domain) -> None:
        self._domain = domain
        self._middleware = middleware
        self._tokens = tokens
        self._idempotency = Idempotency()

    def routes(self) -> list[Route]:
        one = "/sandboxes/{id}"
        table: dict[str, Callable[[Request], Awaitable[Response]]] = {
            "POST /sandboxes": self._create,
            "GET /sandboxes": self._list,
            f"GET {one}": self._get,
            f"DELETE {one}": self._kill,
            f"POST {one}/timeout": self._set_timeout,
            f"POST {one}/connect": self._connect,
            f"POST {one}/resume": partial(self._connect, status=201),
            f"POST {one}/pause": self._pause,
            f"PUT {one}/paused-retention": self._set_retention,
            f"POST {one}/fork": self._fork,
            f"PUT {one}/network": self._set_network,
            f"GET {one}/metrics": self._metrics,
            f"POST {one}/snapshots": self._snapshot,
            "GET /snapshots": self._list_snapshots,
            "GET /templates/aliases/{name:path}": self._find_template,
            "DELETE /templates/{name:path}": self._remove_template,
        }
        return [
            Route(version + route.split()[1], handle, methods=route.split()[:1])
            for route, handle in table.items()
            for version in ("/v2", "")
        ]

    async def who(self, request: Request) -> Identity:
        key = request.headers.get("x-api-key") or token_of(request)
        return await self._middleware.identities.of(key and re.sub("^e2b_", "sr_", key))

    async def _find(self, request: Request, *, rate_limited: bool = True) -> Sandbox:
        who = await self.who(request)
        return await Sandbox.find(
            self._middleware, who, request.path_params["id"], rate_limited=rate_limited
        )

    async def _described_with_token(self, request: Request, sandbox: Sandbox) -> dict[str, Any]:
        """The token is given twice, as the SDKs' calls for contexts send back only the second."""
        token = await self._tokens.make(sandbox.who.token_id, sandbox.id, sandbox.attributes.secret)
        described = _described(sandbox, self._domain.name_for(request.scope))
        return described | {"envdAccessToken": token, "trafficAccessToken": token}

    async def _create(self, request: Request) -> Response:
        who = await self.who(request)
        new = await body_of(request, creation.NewSandbox)

        async def work() -> dict[str, Any]:
            sandbox = await creation.create(self._middleware, self._tokens, who, new)
            return await self._described_with_token(request, sandbox)

        return await self._once(request, who, new, work)

    async def _once(
        self, request: Request, who: Identity, body: Struct, work: Callable[[], Awaitable[Any]]
    ) -> Response:
        """Makes something, or gives what an earlier request with the same key has made."""
        if (key := request.headers.get("idempotency-key")) is None:
            return json_reply(await work(), 201)
        asked = f"{who.token_id} {request.path_params} {body!r}"
        return json_reply(await self._idempotency.once(who.caller.tenant, key, asked, work), 201)

    async def _sandbox_rows(self, who: Identity, query: _SandboxQuery, domain: str) -> list[Row]:
        metadata = {unquote(name): unquote(text) for name, text in parse_qsl(query.metadata, True)}
        # Times are compared as they are shown, or a sandbox could start before its own started_at.
        earliest = query.started_after.timestamp() if query.started_after else 0

        def row_of(info: RoomInfo) -> Row | None:
            with suppress(RoomClosedError):  # the room was not made through E2B's API
                shown = _described(Sandbox(self._middleware, who, info), domain)
                if (
                    metadata.items() <= shown["metadata"].items()
                    and shown["state"] in query.state.split(",")
                    and query.template in (None, shown["templateID"])
                    and datetime.fromtimestamp(info.created, UTC).timestamp() >= earliest
                ):
                    return Row(info.created, info.id, shown)
            return None

        rooms = await self._middleware.call(who, ops.ListRooms())
        return [row async for some in in_slices(map(row_of, rooms), 16) for row in some if row]

    async def _list(self, request: Request) -> Response:
        who, query = await self.who(request), query_of(request, _SandboxQuery)
        rows = partial(self._sandbox_rows, who, query, self._domain.name_for(request.scope))
        return await page_of(rows, query, who, self._middleware.remainders)

    async def _get(self, request: Request) -> Response:
        return json_reply(await self._described_with_token(request, await self._find(request)))

    async def _kill(self, request: Request) -> Response:
        sandbox = await self._find(request, rate_limited=False)  # a tenant can always clean up
        await sandbox.call(ops.CloseRoom(room=sandbox.id))
        return _DONE()

    async def _set_timeout(self, request: Request) -> Response:
        sandbox, options = await self._find(request), await body_of(request, _Timeout)
        _require_running(sandbox)
        await sandbox.run_for(creation.fit_timeout(sandbox.policy, options.timeout))
        return _DONE()

    async def _connect(self, request: Request, status: int = 200) -> Response:
        sandbox, options = await self._find(request), await body_of(request, _Connect)
        held = sandbox.info.enforced
        keeps_cpus = options.cpu_count in (None, math.ceil(held.cpus or 0))
        keeps_size = keeps_cpus and options.memory_mb in (None, (held.memory or 0) >> 20)
        if sandbox.is_paused and not keeps_size:  # in E2B too, a running one keeps its size
            raise unsupported("resizing a sandbox", "Start one from a snapshot of its files.")
        seconds = creation.fit_timeout(sandbox.policy, options.timeout)
        if options.auto_pause not in (None, sandbox.attributes.auto_pause):
            if not sandbox.is_paused:
                raise ConflictError("The sandbox is running.", "autoPause applies to a paused one.")
            await sandbox.set_attributes(auto_pause=options.auto_pause)
        if sandbox.is_paused or sandbox.ends < time.time() + seconds:  # it never shortens a life
            await sandbox.run_for(seconds, reboots=options.memory is False)
        if attributes := sandbox.key_attributes:
            await sandbox.set_attributes(**attributes)
        return json_reply(await self._described_with_token(request, sandbox), status)

    async def _pause(self, request: Request) -> Response:
        sandbox, options = await self._find(request), await body_of(request, _Pause)
        _require_running(sandbox)
        await sandbox.pause(keeps_memory=options.memory is not False)
        return _DONE()

    async def _set_retention(self, request: Request) -> Response:
        sandbox, options = await self._find(request), await body_of(request, _Retention)
        sandbox.policy.fit_seconds("lifetime", options.paused_retention_seconds or "unlimited")
        await sandbox.set_attributes(retention=options.paused_retention_seconds or 0)
        if sandbox.is_paused:
            await sandbox.start_retention()
        elif sandbox.attributes.auto_pause:
            await sandbox.run_for(max(sandbox.ends - time.time(), 0.05))
        return _DONE()

    async def _fork(self, request: Request) -> Response:
        sandbox, options = await self._find(request), await body_of(request, _Fork)
        _require_running(sandbox)
        seconds = creation.fit_timeout(sandbox.policy, options.timeout)

        async def work() -> list[dict[str, Any]]:
            results = []
            for _ in range(options.count):
                try:
                    fork = await creation.fork(self._middleware, self._tokens, sandbox, seconds)
                    results.append({"sandbox": await self._described_with_token(request, fork)})
                except SandroomError as error:
                    results.append({"error": {"code": error.status, "message": text_of(error)}})
            return results

        return await self._once(request, sandbox.who, options, work)

    async def _set_network(self, request: Request) -> Response:
        sandbox, settings = await self._find(request), await body_of(request, dict[str, Any])
        _require_running(sandbox)
        wanted = egress.parse_settings(settings)
        network = egress.network_of(wanted, sandbox.who.caller) or Network()
        await sandbox.call(ops.SetNetwork(room=sandbox.id, network=network))
        await sandbox.set_attributes(egress=msgspec.json.encode(wanted).decode())
        return _DONE()

    async def _metrics(self, request: Request) -> Response:
        sandbox = await self._find(request)
        return json_reply(await metrics.within(sandbox, query_of(request, metrics.TimeRange)))

    async def _snapshot(self, request: Request) -> Response:
        sandbox, new = await self._find(request), await body_of(request, NewSnapshot)
        templates = Templates(self._middleware, sandbox.who, is_admitted=True)
        work = partial(templates.take_snapshot, sandbox, new)
        return await self._once(request, sandbox.who, new, work)

    async def _templates(self, request: Request) -> Templates:
        return Templates(self._middleware, await self.who(request), is_admitted=False)

    async def _list_snapshots(self, request: Request) -> Response:
        who, query = await self.who(request), query_of(request, SnapshotQuery)
        rows = partial(Templates(self._middleware, who, is_admitted=False).list_snapshots, query)
        return await page_of(rows, query, who, self._middleware.remainders)

    async def _find_template(self, request: Request) -> Response:
        templates, name = await self._templates(request), request.path_params["name"]
        if not await templates.exists(name):
            raise NotFoundError(f"There is no template {name!r:.80}.")
        return json_reply({"templateID": name, "public": False})

    async def _remove_template(self, request: Request) -> Response:
        templates, name = await self._templates(request), request.path_params["name"]
        if name == "tags":  # E2B's route for removing tags
            raise unsupported("tags of templates", "Name a snapshot NAME:TAG when you take it.")
        await templates.remove(name)
        return _DONE()

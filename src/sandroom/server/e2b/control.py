"""E2B's REST API for sandboxes and snapshots, which takes a tenant's token as its key."""

import math
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple, TypeVar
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
    RoomClosedError,
    SandroomError,
)
from sandroom.api.operations import rooms as ops
from sandroom.api.operations import snapshots as snapshot_ops
from sandroom.api.specs import Network
from sandroom.server.e2b import creation, egress
from sandroom.server.e2b.access_tokens import AccessTokens
from sandroom.server.e2b.fields import parse
from sandroom.server.e2b.messages import body_of, text_of, timestamp
from sandroom.server.e2b.sandbox import Sandbox, unsupported
from sandroom.server.http.replies import json_reply, token_of
from sandroom.server.middleware.calls import Middleware
from sandroom.server.middleware.idempotency import Idempotency
from sandroom.server.middleware.identities import Identity

# The last version of E2B's daemon without file metadata. The SDKs refuse what came later.
_ENVD_VERSION = "0.6.1"
# The SDKs make host names of this, and would otherwise use E2B's own domain. It never resolves.
_DOMAIN = "sandroom.invalid"
_DONE = partial(Response, status_code=204)
_RECENT_SECONDS = 5  # a range that ends at the caller's "now" has ended by the time it arrives
T = TypeVar("T")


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
    require_healthy_guest: bool | None = None  # a pause here always keeps the memory, or fails


class _Retention(Struct, rename="camel"):
    paused_retention_seconds: creation.Seconds | None = None


class _Snapshot(Struct):
    memory: bool | None = None
    name: str | None = None


class _Paging(Struct, kw_only=True, rename="camel"):
    order: Literal["asc", "desc"] = "desc"
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100
    next_token: Annotated[str, Meta(pattern=r"^[0-9]{1,12}\.[0-9]{1,20}_")] | None = None


class _SandboxQuery(_Paging, kw_only=True):
    metadata: str = ""
    state: Annotated[str, Meta(pattern=r"^((running|paused),?)+$")] = "running,paused"
    template: str | None = None
    started_after: datetime | None = None


class _SnapshotQuery(_Paging, kw_only=True):
    sandbox: str | None = field(default=None, name="sandboxID")
    name: str | None = None


class _TimeRange(Struct):
    start: int = 0
    end: int | None = None


class _Row(NamedTuple):
    created: float
    id: str
    shown: dict[str, Any]


def _query(request: Request, kind: type[T]) -> T:
    params = dict(request.query_params)
    if states := request.query_params.getlist("state"):
        params["state"] = ",".join(states)
    return parse(params, kind, strict=False)


def _page(rows: list[_Row], query: _Paging) -> Response:
    """Replies with one page. Its token names the last row, so changes do not shift pages."""
    is_descending = query.order == "desc"
    rows.sort(key=lambda row: row[:2], reverse=is_descending)
    if query.next_token:
        created, _, name = query.next_token.partition("_")
        last = (float(created), name)
        rows = [row for row in rows if (row[:2] < last if is_descending else row[:2] > last)]
    page = rows[: query.limit]
    more = {"X-Next-Token": f"{page[-1].created!r}_{page[-1].id}"} if rows != page else {}
    return json_reply([row.shown for row in page], headers=more)


def _described(sandbox: Sandbox) -> dict[str, Any]:
    attributes, info = sandbox.attributes, sandbox.info
    wanted = wire.convert(wire.loads(attributes.egress.encode()), egress.Egress)
    return {
        "sandboxID": sandbox.id,
        "templateID": attributes.template,
        "alias": attributes.template,
        "clientID": "sandroom",
        "domain": _DOMAIN,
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
        "network": msgspec.to_builtins(replace(wanted, internet=None)),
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

    def __init__(self, middleware: Middleware, tokens: AccessTokens) -> None:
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
            "DELETE /templates/{id}": self._remove_snapshot,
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

    async def _described_with_token(self, sandbox: Sandbox) -> dict[str, Any]:
        """The token is given twice, as the SDKs' calls for contexts send back only the second."""
        token = await self._tokens.make(sandbox.who, sandbox.id, sandbox.attributes.secret)
        return _described(sandbox) | {"envdAccessToken": token, "trafficAccessToken": token}

    async def _create(self, request: Request) -> Response:
        who = await self.who(request)
        new = await body_of(request, creation.NewSandbox)

        async def work() -> dict[str, Any]:
            return await self._described_with_token(
                await creation.create(self._middleware, who, new)
            )

        return await self._once(request, who, new, work)

    async def _once(
        self, request: Request, who: Identity, body: Struct, work: Callable[[], Awaitable[Any]]
    ) -> Response:
        """Makes something, or gives what an earlier request with the same key has made."""
        if (key := request.headers.get("idempotency-key")) is None:
            return json_reply(await work(), 201)
        asked = f"{who.token_id} {request.path_params} {body!r}"
        return json_reply(await self._idempotency.once(who.caller.tenant, key, asked, work), 201)

    async def _list(self, request: Request) -> Response:
        who = await self.who(request)
        query = _query(request, _SandboxQuery)
        rows = []
        metadata = {unquote(name): unquote(text) for name, text in parse_qsl(query.metadata, True)}
        earliest = query.started_after.timestamp() if query.started_after else 0
        for info in await self._middleware.call(who, ops.ListRooms()):
            with suppress(RoomClosedError):  # the room was not made through E2B's API
                shown = _described(Sandbox(self._middleware, who, info))
                if (
                    metadata.items() <= shown["metadata"].items()
                    and shown["state"] in query.state.split(",")
                    and query.template in (None, shown["templateID"])
                    and info.created >= earliest
                ):
                    rows.append(_Row(info.created, info.id, shown))
        return _page(rows, query)

    async def _get(self, request: Request) -> Response:
        return json_reply(await self._described_with_token(await self._find(request)))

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
        if options.memory is False or options.cpu_count or options.memory_mb:
            raise unsupported("rebooting or resizing a sandbox", "Start one from a snapshot.")
        seconds = creation.fit_timeout(sandbox.policy, options.timeout)
        if options.auto_pause not in (None, sandbox.attributes.auto_pause):
            if not sandbox.is_paused:
                raise ConflictError("The sandbox is running.", "autoPause applies to a paused one.")
            await sandbox.set_attributes(auto_pause=options.auto_pause)
        if sandbox.is_paused or sandbox.ends < time.time() + seconds:  # it never shortens a life
            await sandbox.run_for(seconds)
        return json_reply(await self._described_with_token(sandbox), status)

    async def _pause(self, request: Request) -> Response:
        sandbox, options = await self._find(request), await body_of(request, _Pause)
        if options.memory is False:
            raise unsupported("a pause that drops memory", "Take a snapshot, and kill the sandbox.")
        _require_running(sandbox)
        await sandbox.pause()
        return _DONE()

    async def _set_retention(self, request: Request) -> Response:
        sandbox, options = await self._find(request), await body_of(request, _Retention)
        sandbox.policy.fit_seconds("lifetime", options.paused_retention_seconds or "unlimited")
        await sandbox.set_attributes(retention=options.paused_retention_seconds or 0)
        if sandbox.is_paused:
            await sandbox.pause()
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
                    fork = await creation.fork(self._middleware, sandbox, seconds)
                    results.append({"sandbox": await self._described_with_token(fork)})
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
        sandbox, now = await self._find(request), time.time()
        asked = _query(request, _TimeRange)
        end = now if asked.end is None else min(asked.end, now)
        if asked.start > end or end < int(sandbox.info.created):
            return json_reply([])
        if end < now - _RECENT_SECONDS:
            raise unsupported(
                "metrics of the past", "Leave `end` out, for a sample of the present."
            )
        usage, held = await sandbox.call(ops.GetUsage(room=sandbox.id)), sandbox.info.enforced
        available = usage.awake_seconds * (held.cpus or 1)
        sample = {
            "timestamp": timestamp(end),
            "timestampUnix": int(end),
            "cpuCount": _described(sandbox)["cpuCount"],
            "cpuUsedPct": 100 * usage.cpu_seconds / available if available else 0.0,
            "memUsed": usage.peak_memory,
            "memTotal": held.memory or 0,
            "memCache": 0,
            "diskUsed": usage.disk_bytes,
            "diskTotal": held.disk or 0,
        }
        return json_reply([sample])

    async def _snapshot(self, request: Request) -> Response:
        sandbox, options = await self._find(request), await body_of(request, _Snapshot)
        if options.name:
            raise unsupported("names for snapshots", "Keep the snapshot's id.")
        op = snapshot_ops.TakeSnapshot(room=sandbox.id, files_only=options.memory is False)

        async def work() -> dict[str, Any]:
            snapshot = await sandbox.call(op)
            if options.memory and "processes" in snapshot.omits:
                await sandbox.call(snapshot_ops.RemoveSnapshot(snapshot=snapshot.id))
                what = f"full snapshots on the {snapshot.wall} wall"
                raise unsupported(what, "Leave the mode out.")
            return {"snapshotID": snapshot.id, "names": []}

        return await self._once(request, sandbox.who, options, work)

    async def _list_snapshots(self, request: Request) -> Response:
        who, query = await self.who(request), _query(request, _SnapshotQuery)
        rows = [
            _Row(snapshot.created, snapshot.id, {"snapshotID": snapshot.id, "names": []})
            for snapshot in await self._middleware.call(who, snapshot_ops.ListSnapshots())
            if query.sandbox in (None, snapshot.room) and query.name in (None, snapshot.id)
        ]
        return _page(rows, query)

    async def _remove_snapshot(self, request: Request) -> Response:
        who = await self.who(request)
        await self._middleware.call(
            who, snapshot_ops.RemoveSnapshot(snapshot=request.path_params["id"])
        )
        return _DONE()

"""Passes requests for PORT-SANDBOX.DOMAIN to that port, in the process that holds the sandbox."""

import asyncio
import hmac
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial

from starlette.datastructures import Headers
from starlette.types import Message, Receive, Scope, Send

from sandroom.api.errors import (
    ForbiddenError,
    SandroomError,
    UnauthorizedError,
)
from sandroom.api.results import State
from sandroom.rooms.managed_room import ManagedRoom
from sandroom.rooms.registry import Registry
from sandroom.server.e2b.access_tokens import AccessTokens
from sandroom.server.e2b.domain import OWN_PORTS, Host
from sandroom.server.e2b.messages import TRAFFIC_TOKEN, text_of
from sandroom.server.e2b.sandbox import RESERVED, Sandbox, not_running
from sandroom.server.http.forward import forward
from sandroom.server.http.pages import error_page, is_navigation
from sandroom.server.http.replies import json_reply
from sandroom.server.middleware.calls import Middleware
from sandroom.server.middleware.identities import Identity
from sandroom.server.previews.headers import host_only, rewriting_headers
from sandroom.server.previews.hosts import no_such_preview
from sandroom.service.authority import need_scope

_RECHECK_INTERVAL = 30


def _inward(scope: Scope, host: str) -> Scope:
    """Keeps the token from the sandbox's code, and puts in the Host that it should see."""
    dropped = (TRAFFIC_TOKEN.encode(), b"host" if host else None)
    headers = [header for header in scope["headers"] if header[0] not in dropped]
    return {**scope, "headers": [*headers, (b"host", host.encode())] if host else headers}


class Traffic:
    def __init__(self, middleware: Middleware, tokens: AccessTokens, registry: Registry) -> None:
        self._middleware = middleware
        self._tokens = tokens
        self._registry = registry

    async def _opener(self, room: ManagedRoom, token: str) -> Identity:
        """Gives the API key that lets a visitor in: the one that made it public, or the token's."""
        labels = room.spec.labels
        with suppress(UnauthorizedError):
            return await self._tokens.check_public(labels.get(RESERVED + "public", ""), room.id)
        with suppress(UnauthorizedError):
            who, secret = await self._tokens.check(token, room.id)
            own = labels.get(RESERVED + "secret", "").encode(errors="replace")
            if hmac.compare_digest(secret.encode(), own):
                return who
        raise ForbiddenError(
            "This sandbox is not public.", f"Send its traffic_access_token in {TRAFFIC_TOKEN}."
        )

    async def _admit(self, room: ManagedRoom, token: str) -> Sandbox:
        who = await self._opener(room, token)
        need_scope(who.caller, "doors")
        if self._registry.find(who.caller.tenant, room.id) is not room:
            raise not_running(room.id)
        return Sandbox(self._middleware, who, room.info)

    async def _while_admitted(
        self, room: str, work: Coroutine[None, None, None], check: Callable[[], Awaitable[object]]
    ) -> None:
        """Cuts a connection off when its key ends, or at a pause, which its bytes would undo."""

        def on_state(_: str, state: State) -> None:
            if state != "running":
                task.cancel()

        task = asyncio.create_task(work)
        self._middleware.states.subscribe(room, on_state)
        try:
            while not (await asyncio.wait([task], timeout=_RECHECK_INTERVAL))[0]:
                await check()
        finally:
            self._middleware.states.unsubscribe(room, on_state)
            task.cancel()
            await asyncio.wait([task])
        if task.cancelled():
            raise not_running(room)
        task.result()

    async def _forward(
        self, room: ManagedRoom, port: int, scope: Scope, receive: Receive, send: Send
    ) -> None:
        admit = partial(self._admit, room, Headers(scope=scope).get(TRAFFIC_TOKEN, ""))
        sandbox = await admit()
        await sandbox.resume_if_automatic()
        sandbox.check_running()
        settings = sandbox.ingress

        async def work() -> None:
            reaches_localhost = settings.expose_localhost_ports is not False
            target = room.ports.connect(port, reaches_localhost=reaches_localhost)
            inward = _inward(scope, settings.host_for(port))
            await forward(inward, receive, rewriting_headers(send, host_only), target)

        await self._while_admitted(room.id, work(), admit)

    async def serve(self, host: Host, scope: Scope, receive: Receive, send: Send) -> None:
        room = self._registry.find_for_visitor(host.room)
        if not room or RESERVED + "secret" not in room.spec.labels or host.port in OWN_PORTS:
            return await no_such_preview(scope, receive, send)
        started = False

        async def sending(message: Message) -> None:
            nonlocal started
            started = True
            await send(message)

        try:
            await self._forward(room, host.port, scope, receive, sending)
        except SandroomError as error:
            if not started:  # otherwise the connection is cut, which the visitor can tell
                status = 502 if error.status == 410 else error.status
                if is_navigation(scope):
                    reply = error_page(error, status)
                else:
                    reply = json_reply({"code": status, "message": text_of(error)}, status)
                await reply(scope, receive, send)

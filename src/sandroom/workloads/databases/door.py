"""Relays PostgreSQL's clients to a database, from the host's loopback or from another room."""

import asyncio
import base64
import hashlib
import hmac
import os
from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import partial

from sandroom.api.errors import SandroomError
from sandroom.linux.sockets import AsyncSocket, Server, relay
from sandroom.rooms.doors.ports import dial
from sandroom.rooms.linux_room import LinuxRoom
from sandroom.workloads.databases.connection import OWN_TIMEOUT, Connection

MAX_CONNECTIONS = 128
_POSTGRES_PORT = 5432
_ITERATIONS = 4096
_QUIET_SECONDS = 1


def scram_verifier(password: str) -> str:
    """Hashes the password as the server stores it, so that the password never enters its room."""
    salt = os.urandom(16)
    salted = hashlib.pbkdf2_hmac("sha256", password.encode(), salt, _ITERATIONS)
    stored_key = hashlib.sha256(hmac.digest(salted, b"Client Key", "sha256")).digest()
    parts = (salt, stored_key, hmac.digest(salted, b"Server Key", "sha256"))
    return "SCRAM-SHA-256${}:{}${}:{}".format(
        _ITERATIONS, *(base64.b64encode(part).decode() for part in parts)
    )


def url_of(password: str, port: int) -> str:
    return f"postgresql://postgres:{password}@127.0.0.1:{port}/postgres"


class Door:
    """Passes the bytes on unread. `start_server` restarts the database if it has died."""

    def __init__(
        self,
        room: LinuxRoom,
        admin: Connection,
        start_server: Callable[[], Awaitable[object]],
        password: str,
    ) -> None:
        self._room = room
        self._admin = admin
        self._start_server = start_server
        self._password = password
        self.connections = 0
        self._has_traffic = False
        self._unanswered: set[AsyncSocket] = set()  # the clients that have spoken last
        self._keeping_awake: asyncio.Task[None] | None = None

    async def prepare(self) -> None:
        """Sets the password. A fork has its parent's until now, but no client can reach it yet."""
        verifier = scram_verifier(self._password)
        await self._admin.call("set_password", object, OWN_TIMEOUT, verifier=verifier)
        await self._room.close_with_room(self._close)

    async def _close(self) -> None:
        if self._keeping_awake:
            self._keeping_awake.cancel()
            await asyncio.wait([self._keeping_awake])

    async def open_in(self, client: LinuxRoom, port: int) -> str:
        self._room.audit.record("database.granted", to=client.id)
        listener = await client.instance.connection.listen(port)
        await client.close_with_room(
            Server(listener, partial(self.serve, client), MAX_CONNECTIONS).close
        )
        return url_of(self._password, port)

    async def serve(self, client: LinuxRoom | None, outer: AsyncSocket) -> None:
        room = self._room
        await (client or room).audit.throttle.wait()
        if room.why_closed:
            return
        try:
            room.audit.record("database.connection", client=client and client.id)
            if client:
                client.audit.record("database.connection", database=room.id)
            self._unanswered.add(outer)
            self._keep_awake()
            await self._start_server()
            inner = await dial(room, "127.0.0.1", _POSTGRES_PORT)
        except SandroomError:
            return
        finally:
            self._unanswered.discard(outer)

        def answered(size: int) -> None:
            self._has_traffic = True
            self._unanswered.discard(outer)
            room.meter.count(sent=size)
            if client:
                client.meter.count(received=size)

        def asked(size: int) -> None:
            self._unanswered.add(outer)
            self._keep_awake()
            room.meter.count(received=size)
            if client:
                client.meter.count(sent=size)

        self.connections += 1
        try:
            with closing(inner):
                await relay(inner, outer, answered, asked)
        finally:
            self.connections -= 1
            self._unanswered.discard(outer)

    def _keep_awake(self) -> None:
        self._has_traffic = True
        if self._room.why_closed:
            return
        self._room.touch()
        if self._room.quota.idle and not self._keeping_awake:
            self._room.hold()
            self._keeping_awake = asyncio.create_task(self._hold_while_busy(self._room.quota.idle))

    async def _is_busy(self) -> bool:
        """A long statement makes no traffic, so the server is asked whether one is running.

        It does not know of one that it has yet to read. And a client that waits for an answer
        sends nothing that would wake the room, so any doubt keeps that awake.
        """
        if self._unanswered:
            return True
        try:
            return await self._admin.call("is_busy", bool, OWN_TIMEOUT)
        except SandroomError:
            return bool(self.connections)

    async def _hold_while_busy(self, idle: float) -> None:
        try:
            while self._has_traffic:
                self._has_traffic = False
                await asyncio.sleep(max(min(idle / 2, _QUIET_SECONDS), 0.05))
                if not self._has_traffic and self._room.state == "running":
                    is_busy = await self._is_busy()  # traffic can come meanwhile
                    self._has_traffic |= is_busy
        finally:
            self._keeping_awake = None
            self._room.release()

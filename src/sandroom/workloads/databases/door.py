"""Leads PostgreSQL's clients to a database, from the host's loopback or from another room."""

import asyncio
import base64
import hashlib
import hmac
import os
import socket
from contextlib import closing, suppress
from functools import partial

from sandroom.api.errors import InvalidRequestError, SandroomError, UnsupportedError
from sandroom.linux.sockets import AsyncSocket, Server, relay
from sandroom.rooms.doors.ports import dial
from sandroom.rooms.engine import Engine
from sandroom.rooms.linux_room import LinuxRoom
from sandroom.rooms.room import LiveRoom
from sandroom.workloads.databases.connection import OWN_TIMEOUT
from sandroom.workloads.databases.database import LiveDatabase
from sandroom.workloads.databases.registry import Databases

FIRST_PORT = 31290  # in a room that is given databases
_MAX_DATABASES = 16
_MAX_CONNECTIONS = 128
_POSTGRES_PORT = 5432
_ITERATIONS = 4096
_QUIET_SECONDS = 1


def scram_verifier(password: str) -> str:
    """What the server keeps, so that the password itself never enters its room."""
    salt = os.urandom(16)
    salted = hashlib.pbkdf2_hmac("sha256", password.encode(), salt, _ITERATIONS)
    stored_key = hashlib.sha256(hmac.digest(salted, b"Client Key", "sha256")).digest()
    parts = (salt, stored_key, hmac.digest(salted, b"Server Key", "sha256"))
    return "SCRAM-SHA-256${}:{}${}:{}".format(
        _ITERATIONS, *(base64.b64encode(part).decode() for part in parts)
    )


class Door:
    """The bytes pass unread."""

    def __init__(self, room: LinuxRoom) -> None:
        self._room = room
        self._database: LiveDatabase | None = None  # once it has its password
        self._on_host: Server | None = None
        self._turn = asyncio.Lock()
        self._has_traffic = False
        self._keeping_awake: asyncio.Task[None] | None = None

    @classmethod
    async def of(cls, database: LiveDatabase) -> "Door":
        """A fork has its parent's password until now, and nothing leads to it."""
        if database.engine != "postgres":
            raise UnsupportedError(
                f"{database.engine} has no server, so it has no dsn and no room can connect to it.",
                'Use Database("postgres"), or give the room a host function that calls query().',
            )
        door = database.room.part(cls)
        async with door._turn:
            if not door._database:
                verifier = scram_verifier(database.password)
                await database.admin.call("set_password", object, OWN_TIMEOUT, verifier=verifier)
                door._database = database
                await database.room.own(door._close)
        return door

    async def _close(self) -> None:
        if self._keeping_awake:
            self._keeping_awake.cancel()
            await asyncio.wait([self._keeping_awake])

    def _url(self, port: int) -> str:
        assert self._database
        return f"postgresql://postgres:{self._database.password}@127.0.0.1:{port}/postgres"

    async def open_on_host(self) -> str:
        if not self._on_host:
            self._room.audit.record("database.expose")
            listener = socket.create_server(("127.0.0.1", 0), backlog=512)
            self._on_host = Server(listener, partial(self._serve, None), _MAX_CONNECTIONS)
            await self._room.own(self._on_host.close)
        return self._url(self._on_host.port)

    async def open_in(self, client: LinuxRoom, port: int) -> str:
        self._room.audit.record("database.granted", to=client.id)
        listener = await client.instance.connection.listen(port)
        await client.own(Server(listener, partial(self._serve, client), _MAX_CONNECTIONS).close)
        return self._url(port)

    async def _serve(self, client: LinuxRoom | None, outer: AsyncSocket) -> None:
        room = self._room
        assert self._database
        await (client or room).audit.pace.wait()
        if room.why_closed:
            return
        try:
            room.audit.record("database.connection", client=client and client.id)
            if client:
                client.audit.record("database.connection", database=room.id)
            self._keep_awake()
            await self._database.driver()
            inner = await dial(room, "127.0.0.1", _POSTGRES_PORT)
        except SandroomError:
            return

        def answered(size: int) -> None:
            room.meter.count(sent=size)
            if client:
                client.meter.count(received=size)

        def asked(size: int) -> None:
            self._keep_awake()
            room.meter.count(received=size)
            if client:
                client.meter.count(sent=size)

        with closing(inner):
            await relay(inner, outer, answered, asked)

    def _keep_awake(self) -> None:
        self._has_traffic = True
        if self._room.why_closed:
            return
        self._room.touch()
        if self._room.quota.idle and not self._keeping_awake:
            self._room.hold()
            self._keeping_awake = asyncio.create_task(self._hold_while_busy(self._room.quota.idle))

    async def _hold_while_busy(self, idle: float) -> None:
        """A long statement makes no traffic, so the server is asked whether one is running."""
        assert self._database
        try:
            while self._has_traffic:
                self._has_traffic = False
                await asyncio.sleep(max(min(idle / 2, _QUIET_SECONDS), 0.05))
                if not self._has_traffic and self._room.state == "running":
                    with suppress(SandroomError):
                        is_busy = await self._database.admin.call("is_busy", bool, OWN_TIMEOUT)
                        self._has_traffic |= is_busy
        finally:
            self._keeping_awake = None
            self._room.release()


async def open_databases(engine: Engine, room: LiveRoom) -> None:
    assert isinstance(room, LinuxRoom)
    if len(room.spec.databases) > _MAX_DATABASES:
        raise InvalidRequestError(f"A room has at most {_MAX_DATABASES} databases.")
    for port, (variable, name) in enumerate(room.spec.databases.items(), FIRST_PORT):
        database = await engine.part(Databases).get(room.tenant, name)
        room.audit.hide(database.password)
        room.env[variable] = await (await Door.of(database)).open_in(room, port)

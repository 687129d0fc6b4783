"""Creates and forks databases, and opens them to the rooms that were given one."""

import os
from contextlib import suppress

from msgspec.structs import replace

from sandroom.api.databases import DatabaseInfo, EngineName, engine_name
from sandroom.api.errors import InvalidRequestError, NotFoundError, RoomClosedError, SandroomError
from sandroom.api.operations import databases as ops
from sandroom.api.settings import Settings, printable
from sandroom.api.specs import RoomSpec
from sandroom.api.stored_rooms import DatabaseState
from sandroom.api.tenants import Tenant
from sandroom.linux.sockets import AsyncSocket, Server
from sandroom.rooms.factory import RoomFactory
from sandroom.rooms.linux_room import LinuxRoom
from sandroom.rooms.managed_room import ManagedRoom
from sandroom.rooms.registry import Registry
from sandroom.rooms.snapshots.layers import Layers
from sandroom.rooms.snapshots.manager import Snapshots
from sandroom.storage.catalog import SnapshotRecord
from sandroom.workloads.databases.connection import OWN_TIMEOUT
from sandroom.workloads.databases.database import LiveDatabase, database_in
from sandroom.workloads.databases.replies import DataState
from sandroom.workloads.databases.template import Template

DUCKDB = "duckdb==2.0.1"  # the driver is written for its Python interface
_FIRST_PORT = 31290  # in a room that is given databases
_MAX_DATABASES = 16


async def open_databases(registry: Registry, room: LinuxRoom) -> None:
    """Gives the room a port and a variable for each database of its spec."""
    if len(room.spec.databases) > _MAX_DATABASES:
        raise InvalidRequestError(f"A room has at most {_MAX_DATABASES} databases.")
    assert isinstance(room.identity, ManagedRoom)
    owner = Tenant(room.tenant, room.identity.policy)
    for port, (variable, name) in enumerate(room.spec.databases.items(), _FIRST_PORT):
        try:
            its_room, _ = await registry.workload(owner, name, DatabaseState, "database")
            database = database_in(await its_room.started())
        except (NotFoundError, RoomClosedError):
            if room.record is room.identity.record:
                raise
            # The room has had an instance before, and must not lose its files over this door.
            room.audit.record_end("database.missing", database=name)
            continue
        room.audit.hide(database.password)
        room.passwords.add(database.password)
        door = await database.door()
        room.env[variable] = await door.open_in(room, port)


async def open_dsn(room: ManagedRoom, state: DatabaseState) -> None:
    """Listens on the host's loopback, where it did before if it can. A client wakes the room."""
    from sandroom.rooms.doors.ports import listen_on_host
    from sandroom.workloads.databases.door import MAX_CONNECTIONS

    async def serve(client: AsyncSocket) -> None:
        with suppress(SandroomError):
            door = await database_in(await room.started()).door()
            await door.serve(None, client)

    server = Server(listen_on_host(state.port), serve, MAX_CONNECTIONS)
    state.port = server.port
    await room.close_with_room(server.close)


async def reopen_dsn(room: ManagedRoom) -> None:
    if isinstance(room.workload, DatabaseState) and room.workload.port:
        await open_dsn(room, room.workload)


class Databases:
    def __init__(
        self, settings: Settings, factory: RoomFactory, snapshots: Snapshots, layers: Layers
    ) -> None:
        self._factory = factory
        self._snapshots = snapshots
        self._layers = layers
        self._template = Template(settings, factory, layers)

    async def _start(
        self,
        tenant: Tenant,
        spec: RoomSpec,
        origin: SnapshotRecord | None,
        name: EngineName,
        arguments: tuple[str, ...],
    ) -> LiveDatabase:
        opened = await self._factory.create(tenant, spec, origin)
        room = opened.room
        assert isinstance(room, LinuxRoom)
        state = DatabaseState(engine=name, arguments=arguments, password=os.urandom(24).hex())
        database = LiveDatabase(room, state)
        room.hold()
        try:
            await database.driver()
            if room.why_closed:
                raise room.why_closed
            room.audit.record("database.started", engine=name, version=database.info.version)
        except BaseException:
            await room.close()
            raise
        finally:
            room.release()
        room.identity.workload, opened.workload = state, database
        return database

    async def create(self, tenant: Tenant, op: ops.CreateDatabase) -> DatabaseInfo:
        name = engine_name(op.engine)
        spec = RoomSpec(
            wall=self._factory.linux_wall(tenant, op.wall, "run a database"),
            limits=op.limits,
            storage=op.storage,
            packages=(DUCKDB,) if name == "duckdb" else (),
            labels={"kind": "database", "engine": name},
        )
        if name != "postgres":
            return (await self._start(tenant, spec, None, name, ())).info
        postgres = await self._template.installation()
        async with self._snapshots.in_use():
            origin = await self._template.cluster(postgres)
            spec = replace(spec, mounts=postgres.mounts)
            return (await self._start(tenant, spec, origin, name, (postgres.programs,))).info

    async def _capture(self, parent: LiveDatabase) -> tuple[SnapshotRecord, DataState]:
        room, layers, last = parent.room, self._layers, parent.last_capture
        async with last.lock:
            state = await parent.admin.call("settle", DataState, OWN_TIMEOUT)
            if last.record and state.stamp and state.stamp == last.stamp:
                return last.record, state
            driver = await parent.driver()
            driver.is_paused = True
            try:
                record = await self._snapshots.capture_files(room)
            finally:
                driver.is_paused = False
            held = await layers.hold(record.contents)

            async def release_layers() -> None:
                last.held.close()
                layers.schedule_gc()

            is_first = not last.record
            await release_layers()
            last.stamp = state.stamp
            last.record = record
            last.held = held
            if is_first or room.why_closed:
                await room.close_with_room(release_layers)
            return record, state

    async def fork(self, tenant: Tenant, parent: LiveDatabase) -> DatabaseInfo:
        room, spec = parent.room, replace(parent.room.spec, packages=())
        async with self._snapshots.in_use():
            origin, state = await self._capture(parent)
            fork = await self._start(tenant, spec, origin, parent.engine, parent.state.arguments)
        fork.room.when_gone(self._layers.schedule_gc)
        room.audit.record_end("room.forked", fork=fork.room.id)
        if not state.unlogged:
            return fork.info
        warning = f"Unlogged tables are empty in a fork: {printable(', '.join(state.unlogged))}."
        return replace(fork.info, warnings=(f"{warning} Use ALTER TABLE ... SET LOGGED first.",))

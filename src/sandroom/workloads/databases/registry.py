"""Creates and forks databases, and knows which rooms hold one."""

import asyncio
from contextlib import ExitStack

from msgspec.structs import replace

from sandroom.api.databases import DatabaseInfo, EngineName, engine_name
from sandroom.api.errors import NotFoundError
from sandroom.api.operations import databases as ops
from sandroom.api.settings import printable
from sandroom.api.specs import RoomSpec
from sandroom.rooms.engine import Engine
from sandroom.rooms.linux_room import LinuxRoom
from sandroom.storage.catalog import SnapshotRecord
from sandroom.workloads.databases.connection import OWN_TIMEOUT
from sandroom.workloads.databases.database import LiveDatabase
from sandroom.workloads.databases.replies import Settled
from sandroom.workloads.databases.template import Template

DUCKDB = "duckdb==2.0.1"  # the driver is written for its Python interface


class _LastCapture:
    """Forks share it for as long as the data stays the same."""

    def __init__(self, room: LinuxRoom) -> None:
        self.turn = asyncio.Lock()
        self.stamp: str | None = None
        self.record: SnapshotRecord | None = None
        self.held = ExitStack()


class Databases:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._template = Template(engine)
        self._open: dict[str, LiveDatabase] = {}

    async def get(self, tenant: str, name: str) -> LiveDatabase:
        try:
            return self._open[(await self._engine.open_room(tenant, name)).id]
        except (KeyError, NotFoundError):
            raise NotFoundError(f"There is no database {name!r:.80}.") from None

    def describe(self, tenant: str) -> list[DatabaseInfo]:
        rooms = self._engine.rooms(tenant)
        return [self._open[room.id].info for room in rooms if room.id in self._open]

    async def _start(
        self,
        tenant: str,
        spec: RoomSpec,
        origin: SnapshotRecord | None,
        name: EngineName,
        arguments: tuple[str, ...],
    ) -> LiveDatabase:
        room = await self._engine.create(tenant, spec, origin)
        assert isinstance(room, LinuxRoom)
        database = LiveDatabase(room, name, arguments)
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
        self._open[room.id] = database
        room.when_gone(lambda: self._forget(room))
        return database

    def _forget(self, room: LinuxRoom) -> None:
        del self._open[room.id]

    async def create(self, tenant: str, op: ops.CreateDatabase) -> DatabaseInfo:
        name = engine_name(op.engine)
        spec = RoomSpec(
            wall=self._engine.linux_wall_for(tenant, op.wall, "run a database"),
            limits=op.limits,
            packages=(DUCKDB,) if name == "duckdb" else (),
            labels={"kind": "database", "engine": name},
        )
        if name != "postgres":
            return (await self._start(tenant, spec, None, name, ())).info
        postgres = await self._template.installation()
        async with self._engine.snapshots.at_work():
            origin = await self._template.cluster(postgres)
            spec = replace(spec, mounts=postgres.mounts)
            return (await self._start(tenant, spec, origin, name, (postgres.programs,))).info

    async def _capture(self, parent: LiveDatabase) -> tuple[SnapshotRecord, Settled]:
        room, layers = parent.room, self._engine.layers
        async with (last := room.part(_LastCapture)).turn:
            settled = await parent.admin.call("settle", Settled, OWN_TIMEOUT)
            if last.record and settled.stamp and settled.stamp == last.stamp:
                return last.record, settled
            driver = await parent.driver()
            driver.is_paused = True
            try:
                record = await self._engine.snapshots.capture(room, durable=False)
            finally:
                driver.is_paused = False
            held = await layers.hold(record.contents)

            async def let_go() -> None:
                last.held.close()
                layers.tidy_soon()

            is_first = not last.record
            await let_go()
            last.stamp, last.record, last.held = settled.stamp, record, held
            if is_first or room.why_closed:
                await room.own(let_go)
            return record, settled

    async def fork(self, parent: LiveDatabase) -> DatabaseInfo:
        room, spec = parent.room, replace(parent.room.spec, packages=())
        async with self._engine.snapshots.at_work():
            origin, settled = await self._capture(parent)
            fork = await self._start(room.tenant, spec, origin, parent.engine, parent.arguments)
        fork.room.when_gone(self._engine.layers.tidy_soon)
        room.audit.record_end("room.forked", fork=fork.room.id)
        if not settled.unlogged:
            return fork.info
        warning = f"Unlogged tables are empty in a fork: {printable(', '.join(settled.unlogged))}."
        return replace(fork.info, warnings=(f"{warning} Use ALTER TABLE ... SET LOGGED first.",))

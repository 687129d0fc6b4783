"""Snapshots and forks of rooms, and whose they are."""

import asyncio
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from msgspec.structs import replace

from sandroom.engine.layers import Layers, refuse_secrets
from sandroom.engine.linux_room import LinuxRoom
from sandroom.engine.room import LiveRoom
from sandroom.images import archives
from sandroom.images.catalog import SnapshotRecord
from sandroom.images.uploads import Uploads
from sandroom.model.errors import ImageError, NotFoundError, SnapshotError
from sandroom.model.images import Contents
from sandroom.model.results import Snapshot
from sandroom.model.settings import Settings
from sandroom.model.units import parse_seconds


def _new_id() -> str:
    return f"sn-{os.urandom(8).hex()}"


class Snapshots:
    def __init__(self, settings: Settings, layers: Layers) -> None:
        self._settings = settings
        self._layers = layers
        self._depot = layers.depot
        self._shelf = layers.catalog.snapshots

    @asynccontextmanager
    async def at_work(self) -> AsyncIterator[None]:
        try:
            async with self._depot.in_use():
                yield
        except BaseException as error:
            self._layers.tidy_soon()
            if isinstance(error, ImageError):
                raise SnapshotError(error.message, error.hint) from None
            raise

    def describe(self, tenant: str, record: SnapshotRecord) -> Snapshot:
        return Snapshot(
            id=record.name,
            owner=tenant,
            room=record.room,
            wall=record.wall,
            created=record.created,
            expires=record.expires,
            size=self._depot.size_of(record.blobs),
            captures=("files", "variables") if record.memory else ("files",),
            omits=() if record.memory else ("processes", "variables"),
        )

    def _expiry(self, expires_in: float | str | None) -> float | None:
        stated = self._settings.snapshot_days * 86400 if expires_in is None else expires_in
        seconds = parse_seconds("expires_in", stated)
        return seconds and time.time() + seconds

    async def capture(self, room: LiveRoom, *, durable: bool) -> SnapshotRecord:
        """Inside `at_work`. It is not recorded."""
        record = SnapshotRecord(
            name=_new_id(), room=room.id, wall=room.enforced.wall, contents=Contents()
        )
        if isinstance(room, LinuxRoom):
            contents = await self._layers.capture(room, durable=durable)
            return replace(record, contents=contents, had_variables=room.has_variables)
        from sandroom.engine.isolate_room import IsolateRoom

        assert isinstance(room, IsolateRoom)
        secrets = room.audit.hidden
        data = await room.snapshot(lambda part: refuse_secrets(part, secrets) if secrets else None)
        return replace(record, memory=await asyncio.to_thread(self._depot.add, [data]))

    async def take(self, room: LiveRoom, expires_in: float | str | None) -> Snapshot:
        self._expiry(expires_in)
        async with self.at_work():
            record = await self.capture(room, durable=True)
            record = replace(record, expires=self._expiry(expires_in))
            await asyncio.to_thread(self._shelf.put, room.tenant, record)
        self._layers.tidy_soon()  # others may have expired
        room.audit.record_end("snapshot.saved", snapshot=record.name)
        return self.describe(room.tenant, record)

    def find(self, tenant: str, name: str) -> SnapshotRecord:
        record = self._shelf.get(tenant, name)
        if not record or record.has_expired:
            state = "has expired" if record else "does not exist, or has expired"
            raise NotFoundError(
                f"The snapshot {name!r:.80} {state}.", "See `sandroom snapshot ls`."
            )
        return record

    def list(self, tenant: str) -> list[Snapshot]:
        """Blocks."""
        found = []
        for _, record in self._shelf.scan(tenant):
            if not isinstance(record, SnapshotRecord):
                self._settings.say(f"warning: {record.message}")
            elif not record.has_expired:
                found.append(self.describe(tenant, record))
        return sorted(found, key=lambda snapshot: snapshot.created)

    async def remove(self, tenant: str, name: str) -> None:
        if not self._shelf.remove(tenant, name):
            self.find(tenant, name)
        await self._layers.collect()

    async def read(self, tenant: str, name: str, offset: int, length: int) -> bytes:
        async with self.at_work():
            record = self.find(tenant, name)
            return await asyncio.to_thread(archives.stretch, self._depot, record, offset, length)

    async def take_in(self, tenant: str, upload: str, expires_in: float | str | None) -> Snapshot:
        self._expiry(expires_in)
        async with self.at_work():
            file = Uploads(self._depot).open(tenant, upload)
            record = await asyncio.to_thread(archives.read, self._depot, self._shelf, file)
            await self._layers.trees(record.contents)  # so that a bad layer shows now
            record = replace(record, name=_new_id(), expires=self._expiry(expires_in))
            await asyncio.to_thread(self._shelf.put, tenant, record)
        return self.describe(tenant, record)

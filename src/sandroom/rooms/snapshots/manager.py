"""Snapshots and forks of rooms, and whose they are."""

import asyncio
import itertools
import operator
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING

from msgspec import UNSET
from msgspec.structs import replace

from sandroom.api.errors import ImageError, NotFoundError, SnapshotError, UnsupportedError
from sandroom.api.images import Contents
from sandroom.api.results import Snapshot
from sandroom.api.settings import Settings
from sandroom.api.threads import finish_in_thread
from sandroom.api.units import parse_seconds
from sandroom.rooms.linux_room import LinuxRoom
from sandroom.rooms.open_room import OpenLinuxRoom, OpenRoom
from sandroom.rooms.room import LiveRoom
from sandroom.rooms.snapshots.capturing import refuse_secrets
from sandroom.rooms.snapshots.layers import Layers
from sandroom.storage import archives, space
from sandroom.storage.catalog import Record, SnapshotRecord
from sandroom.storage.uploads import Uploads

if TYPE_CHECKING:
    from sandroom.rooms.snapshots.checkpoints import Checkpoints

_EXPORT_PAUSE = 900  # seconds for which an unfinished export's archives are kept


def _export_key(snapshot: str) -> str:
    return f"export {snapshot}"


def _new_id() -> str:
    return f"sn-{os.urandom(8).hex()}"


def _stating_hard_links(record: SnapshotRecord, *, default: bool) -> SnapshotRecord:
    """Returns the record, with a value for `hard_links` if it has layers and lacks one."""
    if record.contents.hard_links is not UNSET or not record.contents.layers:
        return record
    return replace(record, contents=replace(record.contents, hard_links=default))


class Snapshots:
    """Takes, finds, imports and removes a tenant's snapshots."""

    def __init__(self, settings: Settings, layers: Layers) -> None:
        self._settings = settings
        self._layers = layers
        self._blob_store = layers.blob_store
        self._records = layers.catalog.snapshots

    @asynccontextmanager
    async def in_use(self) -> AsyncIterator[None]:
        """Pins what the block uses, and turns an ImageError into a SnapshotError."""
        try:
            async with self._blob_store.in_use():
                yield
        except ImageError as error:
            raise SnapshotError(error.message, error.hint) from None
        finally:
            self._layers.schedule_gc()

    @cached_property
    def checkpoints(self) -> "Checkpoints":
        from sandroom.rooms.snapshots.checkpoints import Checkpoints

        return Checkpoints(self._settings, self._layers)

    def describe(
        self, tenant: str, record: SnapshotRecord, *, with_memory: bool = False
    ) -> Snapshot:
        captures: tuple[str, ...] = ("files", "variables") if record.memory else ("files",)
        if record.checkpoint or with_memory:
            captures = ("files", "processes", "variables")
        return Snapshot(
            id=record.name,
            owner=tenant,
            room=record.room,
            wall=record.wall,
            created=record.created,
            expires=record.expires,
            size=record.size_in(self._blob_store) + self._layers.captures.size_of(record.captures),
            captures=captures,
            omits=() if len(captures) > 1 else ("processes", "variables"),
            name=record.alias or None,
        )

    def _expiry(self, expires_in: float | str | None) -> float | None:
        stated = self._settings.snapshot_days * 86400 if expires_in is None else expires_in
        seconds = parse_seconds("expires_in", stated)
        return time.time() + seconds if seconds else None

    def new_record(self, room: LiveRoom) -> SnapshotRecord:
        egress = room.identity.egress
        return SnapshotRecord(
            name=_new_id(),
            room=room.id,
            wall=room.enforced.wall,
            contents=Contents(),
            addresses=dict(egress.addresses.names) if egress else {},
        )

    async def capture(self, opened: OpenRoom, *, with_memory: bool = False) -> SnapshotRecord:
        """Saves a room without recording the snapshot. Call it inside `in_use`.

        An isolate's snapshot always has its memory.
        """
        room = opened.room
        record = self.new_record(room)
        if with_memory and room.record.can_save_processes:
            assert isinstance(opened, OpenLinuxRoom)
            contents, checkpoint = await self.checkpoints.capture(opened)
            return replace(
                self.new_record(room),  # with the names that were looked up until the pause
                contents=contents,
                checkpoint=checkpoint,
                had_variables=opened.room.has_variables,
            )
        if isinstance(room, LinuxRoom):
            return await self.capture_files(room)
        from sandroom.rooms.isolate_room import IsolateRoom

        assert isinstance(room, IsolateRoom)
        secrets = room.audit.hidden
        data = await room.snapshot(lambda part: refuse_secrets(part, secrets) if secrets else None)
        return replace(record, memory=await finish_in_thread(self._blob_store.add, [data]))

    async def capture_files(self, room: LinuxRoom) -> SnapshotRecord:
        """Like `capture`, for a Linux room's files alone."""
        contents = await self._layers.capture(room)
        return replace(self.new_record(room), contents=contents, had_variables=room.has_variables)

    async def packed(self, record: SnapshotRecord, *, merged: bool = False) -> SnapshotRecord:
        """Returns the record with archives for its captured layers. Call it inside `in_use`.

        With `merged`, they hold nothing that the room had overwritten or deleted.
        """
        if not record.captures:
            return record
        return await self._converted(record, partial(self._layers.packed, merged=merged))

    async def _converted(
        self, record: SnapshotRecord, convert: Callable[[Sequence[str]], Awaitable[Sequence[str]]]
    ) -> SnapshotRecord:
        """Replaces the layers of a record's files and of its memory with archives."""
        layers, checkpoint = record.contents.layers, record.checkpoint
        below = checkpoint.base.layers if checkpoint else ()
        common = sum(itertools.takewhile(bool, map(operator.eq, layers, below)))
        shared, own, own_below = [
            await convert(part) for part in (layers[:common], layers[common:], below[common:])
        ]
        if checkpoint:
            base = replace(checkpoint.base, layers=(*shared, *own_below))
            checkpoint = self.checkpoints.with_base(checkpoint, base)
        contents = replace(record.contents, layers=(*shared, *own))
        return replace(record, contents=contents, checkpoint=checkpoint)

    async def take(
        self, opened: OpenRoom, expires_in: float | str | None, files_only: bool, name: str | None
    ) -> Snapshot:
        """Saves a room, and records the snapshot in the catalog."""
        room = opened.room
        self._expiry(expires_in)
        if files_only and not room.record.wall.runs_programs:
            raise UnsupportedError(
                "An isolate's files are saved with its memory.", "Leave files_only out."
            )
        async with self.in_use():
            record = await self.capture(opened, with_memory=not files_only)
            record = _stating_hard_links(record, default=False)
            record = replace(record, expires=self._expiry(expires_in), alias=name or UNSET)
            if self._layers.shared_catalog:
                record = await self.packed(record)
            await self._layers.save(self._records, room.tenant, record)
        room.audit.record_end("snapshot.saved", snapshot=record.name)
        return self.describe(room.tenant, record)

    async def find(self, tenant: str, name: str, files_only: bool = False) -> SnapshotRecord:
        """Finds a snapshot and fetches its blobs into the blob store. Call it inside `in_use`."""
        record = await self._layers.query(self._records.get, tenant, name)
        if not record or record.has_expired:
            state = "has expired" if record else "does not exist, or has expired"
            raise NotFoundError(
                f"The snapshot {name!r:.80} {state}.", "See `sandroom snapshot ls`."
            )
        # The first release did not say, so any of its snapshots may have some.
        record = _stating_hard_links(record, default=True)
        return await self._layers.fetch(self._records, tenant, record, files_only)

    def list(self, tenant: str) -> list[Snapshot]:
        """Lists the snapshots that have not expired, oldest first. It blocks."""
        found = []
        for record in self._records.records(tenant):
            if not isinstance(record, SnapshotRecord):
                self._settings.say(f"warning: {record.message}")
            elif not record.has_expired:
                found.append(self.describe(tenant, record))
        return sorted(found, key=lambda snapshot: snapshot.created)

    async def remove(self, tenant: str, name: str) -> None:
        if not await self._layers.query(self._records.remove, tenant, name):
            await self.find(tenant, name)
        self._layers.catalog.steps.remove(tenant, _export_key(name))
        if space.is_full(self._settings.home):  # or its room, if open, would keep its layers
            await self._layers.drop_last_captures()
        await self._layers.collector.collect()

    def _keep_for_export(self, tenant: str, record: SnapshotRecord) -> None:
        """Keeps the archives that were packed for an export from one read to the next. Blocks."""
        steps, key, now = self._layers.catalog.steps, _export_key(record.name), time.time()
        known = steps.get(tenant, key)
        if not known or (known.expires or 0) < now + _EXPORT_PAUSE / 2:
            below = record.checkpoint.base.layers if record.checkpoint else ()
            layers = Contents(layers=tuple({*record.contents.layers, *below}))
            steps.put(tenant, Record(name=key, contents=layers, expires=now + _EXPORT_PAUSE))

    async def read(self, tenant: str, name: str, offset: int, length: int) -> bytes:
        async with self.in_use():
            stored = await self.find(tenant, name)
            record = await self.packed(stored, merged=True)
            if self._layers.shared_catalog:  # there, its layers are those of earlier snapshots too
                flatten = partial(self._layers.flattened, tenant, keep_for=_EXPORT_PAUSE)
                record = await self._converted(record, flatten)
            data = await asyncio.to_thread(
                archives.read_range, self._blob_store, record, offset, length
            )
            if len(data) < length:
                self._layers.catalog.steps.remove(tenant, _export_key(name))
            elif stored.captures:
                await finish_in_thread(self._keep_for_export, tenant, record)
        return data

    async def import_upload(
        self, tenant: str, upload: str, expires_in: float | str | None
    ) -> Snapshot:
        self._expiry(expires_in)
        async with self.in_use():
            file = Uploads(self._blob_store).open(tenant, upload)
            record = await finish_in_thread(archives.read, self._blob_store, self._records, file)
            if record.contents.base is not None or record.contents.layers:  # an isolate has none
                await self._layers.trees(record.contents)  # so that a bad layer shows now
            # A file must not take the place of a snapshot that has the same name here.
            record = replace(record, name=_new_id(), expires=self._expiry(expires_in), alias=UNSET)
            await self._layers.save(self._records, tenant, record)
        return self.describe(tenant, record)

"""Turns stored layers into folders that a room starts on, and a room's changes into a layer."""

import asyncio
import contextvars
import errno
import itertools
import os
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakValueDictionary

from msgspec.structs import replace

from sandroom.api.errors import ImageError
from sandroom.api.images import MAX_LAYERS, Contents, is_capture
from sandroom.api.settings import Settings
from sandroom.api.threads import finish_in_thread
from sandroom.rooms.linux_room import LinuxRoom
from sandroom.rooms.pool import Pools
from sandroom.rooms.snapshots import merging, packer
from sandroom.rooms.snapshots.capturing import LastCapture, Watchers, copy_changes
from sandroom.rooms.snapshots.collector import Collector
from sandroom.storage import cache, garbage, manifests
from sandroom.storage.blob_store import TREE, BlobStore
from sandroom.storage.captures import CaptureInfo, Captures, Owners, sync_tree
from sandroom.storage.catalog import Catalog, R, Record, RecordStore
from sandroom.walls.driver import LinuxDriver, hold_folder
from sandroom.walls.drivers import Drivers

if TYPE_CHECKING:
    from sandroom.storage.shared_catalog import SharedCatalog

T = TypeVar("T")
_TREE_FORMAT = 3
_GROUP = 16  # so many layers in a row share a folder, which keeps an overlay shallow
_TRANSFERS = 4


def _groups(archives: Sequence[str]) -> list[Sequence[str]]:
    merged = len(archives) // _GROUP * _GROUP
    groups = [archives[start : start + _GROUP] for start in range(0, merged, _GROUP)]
    return [*groups, *([archive] for archive in archives[merged:])]


def _owners(driver: LinuxDriver) -> Owners:
    return Owners(driver.file_owner, driver.guarantees.root_user)


def _on_top(contents: Contents, layer: str, stored: packer.Stored, room: LinuxRoom) -> Contents:
    changed_usr = stored.changes_usr and bool(room.config.system_layer)
    layers = (*contents.layers, layer)
    return replace(contents, layers=layers, changes_usr=contents.changes_usr or changed_usr)


class Layers:
    """Captures, merges, packs and unpacks layers. Call its methods inside `blob_store.in_use()`."""

    def __init__(self, settings: Settings, drivers: Drivers, pools: Pools) -> None:
        self.blob_store = BlobStore(settings)
        self.captures = Captures(self.blob_store)
        self.shared_catalog: SharedCatalog | None = None
        if settings.bucket:
            from sandroom.storage import shared_catalog

            self.shared_catalog = shared_catalog.SharedCatalog(settings, self.blob_store)
        self.catalog = self.shared_catalog or Catalog(self.blob_store)
        # A slow bucket must not take the threads that all other work shares.
        self._transfers = ThreadPoolExecutor(_TRANSFERS) if self.shared_catalog else None
        self.collector = Collector(self.blob_store, self.shared_catalog, pools)
        self._drivers = drivers
        self._converting: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()
        self._last_captures: dict[LinuxRoom, LastCapture] = {}

    def cached(self) -> set[str]:
        """The `cache_key` of each image and snapshot whose blobs are here. Blocks."""
        return self.catalog.cached()

    async def query(self, look_up: Callable[..., T], *args: Any) -> T:
        """Runs a look-up in the catalog, on a thread if the catalog is on another machine."""
        return await asyncio.to_thread(look_up, *args) if self.shared_catalog else look_up(*args)

    async def _transfer(self, work: Callable[..., None], *args: Any) -> None:
        in_context = contextvars.copy_context().run  # so that what it adds is pinned
        await asyncio.get_running_loop().run_in_executor(self._transfers, in_context, work, *args)

    async def save(self, record_store: RecordStore[R], tenant: str, record: R) -> None:
        """Stores a record. One for the bucket must be `packed` first."""
        if record.captures:
            await finish_in_thread(self.captures.make_durable, record.captures)
        await self._transfer(record_store.put, tenant, record)
        if self.shared_catalog:
            self.schedule_gc()

    async def fetch(
        self, record_store: RecordStore[R], tenant: str, record: R, files_only: bool = False
    ) -> R:
        """Downloads a record's blobs from the bucket, if there is one."""
        if not (self.shared_catalog and record.blobs):
            return record
        for digest in record.blobs:
            is_optional = record.is_optional_blob(digest)
            if self.blob_store.has(digest) or (files_only and is_optional):
                continue
            try:
                await self._transfer(self.shared_catalog.blobs.fetch, digest)
            except ImageError:
                if not is_optional:
                    raise
            self.schedule_gc()
        await asyncio.to_thread(record_store.mark_used, tenant, record)
        return record

    def _tree_path(self, driver: LinuxDriver, blobs: Sequence[str], kind: str) -> Path:
        ids = (driver.file_owner, driver.system_owner, driver.guarantees.mechanisms["identity"])
        return self.blob_store.trees / f"v{_TREE_FORMAT}-{cache.digest(blobs, kind, ids)}"

    @asynccontextmanager
    async def _new_tree(self, driver: LinuxDriver, what: str) -> AsyncIterator[Path]:
        draft = Path(tempfile.mkdtemp(dir=self.blob_store.scratch))
        try:
            (draft / "root").mkdir()
            cache.chown_tree(draft / "root", driver.system_owner)
            yield draft
        finally:
            if draft.exists():
                await finish_in_thread(garbage.discard, draft, what)

    async def _publish_tree(self, draft: Path, place: Path, blobs: Sequence[str]) -> None:
        (draft / "blobs").write_text("\n".join(blobs))
        entries = await finish_in_thread(manifests.write, draft / "root")
        await asyncio.to_thread(sync_tree, draft, entries)
        try:
            self.blob_store.publish(draft, place)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # another has made the same one
                raise

    async def _unpack(
        self, driver: LinuxDriver, blobs: Sequence[str], kind: str, place: Path
    ) -> None:
        paths = [await asyncio.to_thread(self.blob_store.checked, blob) for blob in blobs]
        limit = self.blob_store.max_size
        if (largest := max((path.stat().st_size for path in paths), default=0)) > limit:
            limit = 2 * largest  # no import lets that in, so a room with a large disk made it
        async with self._new_tree(driver, "a partly unpacked layer") as draft:
            with ExitStack() as opened:
                fds = [opened.enter_context(path.open("rb")).fileno() for path in paths]
                await packer.run(driver, draft / "root", fds, unpack=kind, limit=limit)
            await self._publish_tree(draft, place, blobs)

    async def _tree(self, blobs: Sequence[str], kind: str) -> Path:
        """Unpacks the blobs, unless a folder holds them already and is intact."""
        driver = await self._drivers.base()
        first = self._tree_path(driver, blobs, kind)
        async with self._converting.setdefault(first, asyncio.Lock()):
            for place in manifests.candidate_paths(first):
                self.blob_store.pin(TREE + place.name, *blobs)
                if not place.exists():
                    break
                if await manifests.is_intact(place / "root"):
                    return place / "root"
            await self._unpack(driver, blobs, kind, place)
        return place / "root"

    async def _trees_of(self, layers: Sequence[str]) -> list[Path]:
        trees, owners = [], _owners(await self._drivers.base())
        for are_captures, run in itertools.groupby(layers, is_capture):
            if are_captures:
                trees += [await self.captures.checked(name, owners) for name in run]
            else:
                trees += [await self._tree(group, "changes") for group in _groups(list(run))]
        return trees

    async def trees(self, contents: Contents) -> tuple[Path, ...]:
        """Returns the folders of the contents' layers, lowest first."""
        trees = [] if contents.base is None else [await self._tree(contents.base, "base")]
        trees += await self._trees_of(contents.layers)
        return tuple(reversed(dict.fromkeys(reversed(trees))))  # an overlay takes each only once

    async def hold(self, contents: Contents) -> ExitStack:
        """Keeps layers that no record names from being collected, until the result is closed."""
        with ExitStack() as held:
            for tree in await self.trees(contents):
                hold_folder(tree, held)
            return held.pop_all()

    async def _pack(self, folder: Path, limit: int = packer.NO_LIMIT) -> str:
        """Stores a folder as a blob, and returns its digest."""
        driver = await self._drivers.base()
        with self.blob_store.temporary_file() as draft, draft.open("wb") as file:
            reply = await packer.run(driver, folder, [file.fileno()], pack=True, limit=limit)
            digest = str(reply.digest)
            await finish_in_thread(self.blob_store.install, draft, self.blob_store.blobs / digest)
        return digest

    async def _package_layer(self, tenant: str, folder: Path) -> str:
        """Stores a package layer as a blob, so that a snapshot opens without a package index."""
        key = f"packages {folder.name} {folder.stat().st_ctime_ns}"
        if (known := self.catalog.steps.get(tenant, key)) and self.blob_store.has(known.blobs[0]):
            return known.blobs[0]
        digest = await self._pack(folder, self.blob_store.max_size)
        record = Record(name=key, contents=Contents(layers=(digest,)))
        await finish_in_thread(self.catalog.steps.put, tenant, record)
        return digest

    async def _pack_together(self, names: Sequence[str]) -> str:
        async with self._converting.setdefault(tuple(names), asyncio.Lock()):
            if digest := self.captures.packed_as(names):
                return digest
            digest = await self._pack_as_one(names)
            self.captures.note_packed(names, digest)
            return digest

    async def _pack_as_one(self, layers: Sequence[str]) -> str:
        driver, trees = await self._drivers.base(), await self._trees_of(layers)
        if len(trees) == 1:
            return await self._pack(trees[0])
        async with self._new_tree(driver, "layers that were merged to be packed") as draft:
            await packer.merge(driver, draft / "root", trees)
            return await self._pack(draft / "root")

    async def flattened(
        self, tenant: str, archives: Sequence[str], keep_for: float
    ) -> Sequence[str]:
        """Merges archives into one, without what they hide of each other.

        That one is cached for `keep_for` seconds.
        """
        if len(archives) < 2:
            return archives
        key = f"flattened {cache.digest(archives)}"
        known = self.catalog.steps.get(tenant, key)
        if known and not known.has_expired and self.blob_store.has(known.blobs[0]):
            return known.blobs
        contents = Contents(layers=(await self._pack_as_one(archives),))
        record = Record(name=key, contents=contents, expires=time.time() + keep_for)
        await finish_in_thread(self.catalog.steps.put, tenant, record)
        return contents.layers

    async def packed(self, layers: Sequence[str], *, merged: bool = False) -> tuple[str, ...]:
        """Returns archives that show what the layers do.

        Unless `merged`, each captured layer becomes one, which the next snapshot can then share.
        """
        digests: list[str] = []
        for are_captures, run in itertools.groupby(layers, is_capture):
            if are_captures:
                groups = [list(run)] if merged else [[name] for name in run]
                digests += [await self._pack_together(group) for group in groups]
            else:
                digests += run
        return tuple(digests)

    async def lower(self, room: LinuxRoom) -> Contents:
        """Returns what the room's changes lie on: its image or snapshot, and its packages."""
        driver, before = await self._drivers.base(), room.exec_defaults.contents
        self.blob_store.pin(*before.blobs, *before.captures)  # the room may close before a record
        packages = [await self._package_layer(room.tenant, path) for path in room.config.layers]
        python = before.python or (driver.python.name if before.base is None else "")
        return replace(before, layers=(*before.layers, *packages), python=python)

    async def capture_step(self, room: LinuxRoom) -> Contents:
        """Stores a room's changes as one more archive, which is what an image is made of."""
        driver, lower = await self._drivers.base(), await self.lower(room)
        if len(lower.layers) >= MAX_LAYERS:
            raise ImageError(f"An image has at most {MAX_LAYERS} layers.", "Use fewer steps.")
        async with self._new_tree(driver, f"the copy of room {room.id}") as draft:
            stored = await copy_changes(driver, room, draft, room.audit.hidden)
            blobs = [await self._pack(draft / "root", self.blob_store.max_size)]
            await self._publish_tree(draft, self._tree_path(driver, blobs, "changes"), blobs)
        return _on_top(lower, blobs[0], stored, room)

    @cached_property
    def _watchers(self) -> Watchers:
        return Watchers()

    def _last_capture(self, room: LinuxRoom) -> LastCapture:
        def forget() -> None:
            self._last_captures.pop(room).close()
            self.schedule_gc()

        if room.why_closed:
            raise room.why_closed
        if room not in self._last_captures:
            self._last_captures[room] = LastCapture(self._watchers, self.blob_store.scratch)
            room.when_gone(forget)
        return self._last_captures[room]

    async def _can_build_on(self, last: LastCapture, secrets: Sequence[str]) -> bool:
        """A secret that is new could be in any earlier layer, so it needs a whole capture too."""
        if not (last.contents and last.secrets.issuperset(secrets)):
            return False
        try:
            await self._trees_of(last.contents.captures)
        except ImageError:
            return False
        return all(map(self.blob_store.has, last.contents.blobs))

    async def _add_capture(self, tenant: str, draft: Path, stored: packer.Stored) -> str:
        owners = _owners(await self._drivers.base())
        info = CaptureInfo(tenant=tenant, size=stored.size, entries=stored.entries, owners=owners)
        return await finish_in_thread(self.captures.add, draft, info, stored.folders)

    def _weight(self, layer: str) -> int:
        if not is_capture(layer):
            return merging.weight(self.blob_store.size_of([layer]))
        info = self.captures.info(layer)
        return merging.weight(info.size, info.entries)

    async def _merged(self, tenant: str, contents: Contents) -> Contents:
        """Merges the layers that have piled up. Whatever still names them keeps its own."""
        layers = list(contents.layers)
        while True:
            shared = len(layers) - len(list(itertools.takewhile(is_capture, reversed(layers))))
            if not (pile := merging.next_merge([*map(self._weight, layers)], shared)):
                return replace(contents, layers=tuple(layers))
            layers[pile] = [await self._merge(tenant, layers[pile])]

    async def squashed(self, tenant: str, contents: Contents) -> Contents:
        """Merges the captured layers on top into one, without what they hide of each other."""
        pile = list(itertools.takewhile(is_capture, reversed(contents.layers)))[::-1]
        if len(pile) < 2:
            return contents
        layer = await self._merge(tenant, pile)
        return replace(contents, layers=(*contents.layers[: -len(pile)], layer))

    async def _merge(self, tenant: str, pile: Sequence[str]) -> str:
        driver, trees = await self._drivers.base(), await self._trees_of(pile)
        async with self._new_tree(driver, "a partly merged layer") as draft:
            stored = await packer.merge(driver, draft / "root", trees)
            return await self._add_capture(tenant, draft, stored)

    async def capture(
        self, room: LinuxRoom, meanwhile: Callable[[], Awaitable[None]] | None = None
    ) -> Contents:
        """Stores what the room has changed since its last capture, and returns all of its files.

        The room is paused while its files are read. `meanwhile` runs first in that same pause.
        The new layer is not synced to the disk until a record names it.
        """
        driver, last = await self._drivers.base(), self._last_capture(room)
        async with last.exclusive():
            secrets, token = room.unsavable_values, os.urandom(16).hex()
            since = last.token if await self._can_build_on(last, secrets) else ""
            contents = await self.lower(room)
            async with self._new_tree(driver, f"the copy of room {room.id}") as draft:
                stored = await copy_changes(
                    driver, room, draft, secrets, last, since, token, meanwhile
                )
                if since and last.contents and not stored.is_whole:
                    contents = last.contents
                if stored.entries:
                    layer = await self._add_capture(room.tenant, draft, stored)
                    contents = _on_top(contents, layer, stored, room)
                    contents = await self._merged(room.tenant, contents)
            if stored.hard_links:
                contents = replace(contents, hard_links=True)
            held = await self.hold(Contents(layers=contents.captures))
            last.remember(contents, token, secrets, held)
            self._watchers.count(last, stored.watches)
        return contents

    async def drop_last_captures(self, tenant: str | None = None) -> None:
        """Frees the layers that only make live rooms' next captures smaller. None is any tenant."""
        for room, last in list(self._last_captures.items()):
            if tenant in (None, room.tenant):
                async with last.exclusive():  # with no token, the next capture is a whole one
                    last.remember(Contents(), "", (), ExitStack())

    def count(
        self, tenant: str, blobs: Sequence[str] = (), outside: Mapping[str, int] | None = None
    ) -> ExitStack:
        """Keeps blobs, and counts them and `outside` against a tenant, until it is closed."""
        held = ExitStack()
        held.callback(self.collector.schedule_if_running)
        if blobs or outside:
            held.callback(self.blob_store.holds.add(tenant, blobs, outside).close)
        return held

    def schedule_gc(self) -> None:
        """Has unused layers removed shortly, in the background."""
        self.collector.schedule()

    async def close(self) -> None:
        if self._transfers:
            self._transfers.shutdown(wait=False, cancel_futures=True)
        await self.collector.close()

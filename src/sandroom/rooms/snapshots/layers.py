"""Turns stored layers into folders that a room starts on, and a room's changes into a layer."""

import asyncio
import contextvars
import errno
import mmap
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import (
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
)
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakValueDictionary

from msgspec.structs import replace

from sandroom.api.errors import ImageError
from sandroom.api.images import MAX_LAYERS, Contents
from sandroom.api.settings import Settings
from sandroom.rooms.linux_room import LinuxRoom
from sandroom.rooms.pool import Pools
from sandroom.rooms.snapshots import packer
from sandroom.rooms.snapshots.collector import Collector
from sandroom.storage import cache, garbage, manifests
from sandroom.storage.blob_store import TREE, BlobStore
from sandroom.storage.catalog import Catalog, R, Record, RecordStore
from sandroom.walls.driver import LinuxDriver, hold_folder
from sandroom.walls.drivers import Drivers

if TYPE_CHECKING:
    from sandroom.storage.shared_catalog import SharedCatalog

T = TypeVar("T")
_TREE_FORMAT = 2
_GROUP = 16  # so many layers in a row share a folder, which keeps an overlay shallow
_TRANSFERS = 4
_SHORTEST_SECRET = 8  # a shorter one would turn up by chance


def _groups(layers: Sequence[str]) -> list[Sequence[str]]:
    merged = len(layers) // _GROUP * _GROUP
    groups = [layers[start : start + _GROUP] for start in range(0, merged, _GROUP)]
    return [*groups, *([layer] for layer in layers[merged:])]


def refuse_secrets(data: bytes | mmap.mmap, secrets: Iterable[str]) -> None:
    """Raises if the data holds the real value of a secret."""
    if any(
        len(secret) >= _SHORTEST_SECRET and data.find(secret.encode()) >= 0 for secret in secrets
    ):
        raise ImageError(
            "The room holds the real value of one of its secrets, so it cannot be saved.",
            "Remove the value from the room.",
        )


class Layers:
    """Packs, unpacks and collects layers. Call its methods inside `blob_store.in_use()`."""

    def __init__(self, settings: Settings, drivers: Drivers, pools: Pools) -> None:
        self.blob_store = BlobStore(settings)
        self.shared_catalog: SharedCatalog | None = None
        if settings.bucket:
            from sandroom.storage import shared_catalog

            self.shared_catalog = shared_catalog.SharedCatalog(settings, self.blob_store)
        self.catalog = self.shared_catalog or Catalog(self.blob_store)
        # A slow bucket must not take the threads that all other work shares.
        self._transfers = ThreadPoolExecutor(_TRANSFERS) if self.shared_catalog else None
        self.collector = Collector(self.blob_store, self.shared_catalog, pools)
        self._drivers = drivers
        self._unpacking: WeakValueDictionary[Path, asyncio.Lock] = WeakValueDictionary()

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
                await asyncio.to_thread(garbage.discard, draft, what)

    async def _publish_tree(self, draft: Path, place: Path, blobs: Sequence[str]) -> None:
        (draft / "blobs").write_text("\n".join(blobs))
        await asyncio.to_thread(manifests.write, draft / "root")
        try:
            self.blob_store.publish(draft, place)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # another has made the same one
                raise

    async def _unpack(
        self, driver: LinuxDriver, blobs: Sequence[str], kind: str, place: Path
    ) -> None:
        paths = [await asyncio.to_thread(self.blob_store.checked, blob) for blob in blobs]
        async with self._new_tree(driver, "a partly unpacked layer") as draft:
            with ExitStack() as opened:
                fds = [opened.enter_context(path.open("rb")).fileno() for path in paths]
                how = {"unpack": kind, "limit": self.blob_store.max_size, "durable": True}
                await packer.run(driver, draft / "root", fds, **how)
            await self._publish_tree(draft, place, blobs)

    async def _tree(self, blobs: Sequence[str], kind: str) -> Path:
        """Unpacks the blobs, unless a folder holds them already and is intact."""
        driver = await self._drivers.base()
        first = self._tree_path(driver, blobs, kind)
        async with self._unpacking.setdefault(first, asyncio.Lock()):
            for place in manifests.candidate_paths(first):
                self.blob_store.pin(TREE + place.name, *blobs)
                if not place.exists():
                    break
                if await manifests.is_intact(place / "root"):
                    return place / "root"
            await self._unpack(driver, blobs, kind, place)
        return place / "root"

    async def trees(self, contents: Contents) -> tuple[Path, ...]:
        """Returns the unpacked folders of the contents' layers, lowest first."""
        trees = [] if contents.base is None else [await self._tree(contents.base, "base")]
        trees += [await self._tree(group, "changes") for group in _groups(contents.layers)]
        return tuple(reversed(dict.fromkeys(reversed(trees))))  # an overlay takes each only once

    async def hold(self, contents: Contents) -> ExitStack:
        """Keeps layers that no record names from being collected, until the result is closed."""
        with ExitStack() as held:
            for tree in await self.trees(contents):
                hold_folder(tree, held)
            return held.pop_all()

    async def _package_layer(self, tenant: str, folder: Path) -> str:
        """Stores a package layer as a blob, so that a snapshot opens without a package index."""
        key = f"packages {folder.name} {folder.stat().st_ctime_ns}"
        if (known := self.catalog.steps.get(tenant, key)) and self.blob_store.has(known.blobs[0]):
            return known.blobs[0]
        with self.blob_store.temporary_file() as draft, draft.open("wb") as file:
            how = {
                "pack": True,
                "limit": self.blob_store.max_size,
                "leave_out": [],
                "durable": False,
            }
            reply = await packer.run(await self._drivers.base(), folder, [file.fileno()], **how)
            digest = str(reply.digest)
            await asyncio.to_thread(self.blob_store.install, draft, self.blob_store.blobs / digest)
        record = Record(name=key, contents=Contents(layers=(digest,)))
        await asyncio.to_thread(self.catalog.steps.put, tenant, record)
        return digest

    async def capture(
        self,
        room: LinuxRoom,
        *,
        durable: bool = True,
        meanwhile: Callable[[], Awaitable[None]] | None = None,
    ) -> Contents:
        """Stores the room's changes as a new layer, and returns its contents with that layer.

        The room is paused while its files are read. `meanwhile` runs in that same pause.
        """
        driver, before = await self._drivers.base(), room.exec_defaults.contents
        layers = [*before.layers]
        layers += [await self._package_layer(room.tenant, path) for path in room.config.layers]
        if len(layers) >= MAX_LAYERS:
            raise ImageError(f"A room has at most {MAX_LAYERS} layers.", "Start from fewer.")
        # A sparse file must not become more than the room could have written.
        limit = min(room.quota.disk or self.blob_store.max_size, self.blob_store.max_size)
        how = {
            "pack": True,
            "unpack": "changes",
            "limit": limit,
            "leave_out": list(room.injected_files),
        }
        async with self._new_tree(driver, f"the copy of room {room.id}") as tree:
            with self.blob_store.temporary_file() as draft, draft.open("r+b") as file:
                async with room.paused(), AsyncExitStack() as outer:
                    opened = outer.enter_context(ExitStack())
                    changes = await room.instance.open_changes(
                        opened, self.blob_store.scratch, limit
                    )
                    fds = [file.fileno(), *changes]
                    reply = await packer.run(driver, tree / "root", fds, **how, durable=durable)
                    if meanwhile:
                        await meanwhile()
                if secrets := room.audit.hidden:
                    with mmap.mmap(file.fileno(), 0) as data:
                        await asyncio.to_thread(refuse_secrets, data, secrets)
                blob = self.blob_store.blobs / str(reply.digest)
                durable = durable or blob.exists()
                await asyncio.to_thread(self.blob_store.install, draft, blob, durable=durable)
            await self._publish_tree(
                tree, self._tree_path(driver, [blob.name], "changes"), [blob.name]
            )
        changed_usr = reply.changes_usr and bool(room.config.system_layer)
        return replace(
            before,
            layers=(*layers, blob.name),
            changes_usr=before.changes_usr or changed_usr,
            python=before.python or (driver.python.name if before.base is None else ""),
        )

    def schedule_gc(self) -> None:
        """Has unused layers removed shortly, in the background."""
        self.collector.schedule()

    def close(self) -> None:
        if self._transfers:
            self._transfers.shutdown(wait=False, cancel_futures=True)
        self.collector.close()

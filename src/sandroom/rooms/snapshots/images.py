"""Stored images, and whose they are.

An image with a name is a record of `catalog.images`. Every other result is cache: a record of
`catalog.steps`, under its id and under the key of each step or pull that gave it. In a
cluster the ids are shared, and so `catalog.ids` is a separate record store.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from functools import partial

import msgspec

from sandroom.api.errors import (
    ConflictError,
    ForbiddenError,
    ImageError,
    NotFoundError,
    PackageError,
)
from sandroom.api.images import HOST, SCRATCH, Contents, ImageInfo, image_name, is_image_id
from sandroom.api.settings import Settings
from sandroom.api.threads import finish_in_thread
from sandroom.linux import locks
from sandroom.rooms.snapshots.layers import Layers
from sandroom.storage import cache, garbage
from sandroom.storage.cache import image_id
from sandroom.storage.catalog import Catalog, Record
from sandroom.storage.index import Index

_BUILT_IN = {
    HOST: Record(name=HOST, created=0, contents=Contents()),
    SCRATCH: Record(name=SCRATCH, created=0, contents=Contents(base=())),
}

# The failures that are the work's own, and would happen again to whoever waits to do the same.
_SHARED_FAILURES = (ImageError, PackageError, NotFoundError, ForbiddenError)


class _Failure(msgspec.Struct):
    """What the holder of a lock leaves in its file, for those who already have that open."""

    attempt: str
    code: str
    attributes: dict[str, object]  # the error's message and hint, and whatever else it has


def _raise_failure(lock: int, attempt: str) -> None:
    """Raises the error that the lock's last holder left, if it tried the same thing."""
    try:
        left = msgspec.msgpack.decode(os.pread(lock, os.fstat(lock).st_size, 0), type=_Failure)
    except msgspec.DecodeError:  # it left none
        return
    for kind in _SHARED_FAILURES:
        if (kind.code, attempt) == (left.code, left.attempt):
            error = kind(str(left.attributes["message"]))
            vars(error).update(left.attributes)
            raise error


def _named(catalog: Catalog, tenant: str) -> Iterator[Record]:
    return (record for record in catalog.images.records(tenant) if isinstance(record, Record))


def _by_id(catalog: Catalog, tenant: str, wanted: str) -> Record | None:
    if record := catalog.ids.get(tenant, wanted):
        return record
    records = (*_BUILT_IN.values(), *_named(catalog, tenant))
    return next((record for record in records if image_id(record.contents) == wanted), None)


def _trees_of_no_other(tenant: str, index: Index) -> Iterator[str]:
    """Yields the unpacked copies that no other tenant has all the layers of."""
    others = [a for name, a in index.references.accounts.items() if name not in (None, tenant)]
    for tree, layers in index.trees.items():
        if not (layers and any(all(name in other.counts for name in layers) for other in others)):
            yield tree


def _by_name(catalog: Catalog, tenant: str, name: str) -> Record | None:
    """As in Docker, `python` and `docker.io/library/python` are one name."""
    if record := _BUILT_IN.get(name) or catalog.images.get(tenant, image_name(name)):
        return record
    from sandroom.images.references import other_spellings

    records = (catalog.images.get(tenant, image_name(other)) for other in other_spellings(name))
    return next(filter(None, records), None)


def find_image(catalog: Catalog, tenant: str, name: str) -> Record:
    """Finds an image by name or id.

    This is the one place where ownership is checked: another tenant's image does not exist.
    """
    record = (_by_id if is_image_id(name) else _by_name)(catalog, tenant, name)
    if not record:
        raise NotFoundError(
            f"There is no image {name!r:.80}.",
            "See `sandroom image ls`. One from a registry needs `sandroom image import` first, or "
            "Image.from_registry().",
        )
    return record


async def open_image(layers: Layers, tenant: str, name: str) -> Contents:
    """Finds an image and fetches its blobs into the blob store. Call it inside `in_use`."""
    record = await layers.query(find_image, layers.catalog, tenant, name)
    record_store = layers.catalog.ids if is_image_id(record.name) else layers.catalog.images
    if not layers.shared_catalog:
        record_store.mark_used(tenant, record)
    return (await layers.fetch(record_store, tenant, record)).contents


class Images:
    """Finds, saves and removes a tenant's images and cached build steps."""

    def __init__(self, settings: Settings, layers: Layers) -> None:
        self._settings = settings
        self._layers = layers
        self._blob_store = layers.blob_store
        self._catalog = layers.catalog

    @asynccontextmanager
    async def in_use(self) -> AsyncIterator[None]:
        """Pins what the block uses, and has the collector run after a failure."""
        try:
            async with self._blob_store.in_use():
                yield
        except BaseException:
            self._layers.schedule_gc()
            raise

    @asynccontextmanager
    async def lock(self, tenant: str, key: str, *means: object) -> AsyncIterator[None]:
        """Makes others who want the same result wait, in any process.

        If the block fails, those who wait with the same `means`, such as limits or a login, get its
        error. If it is cancelled or killed, one of them takes over.
        """
        attempt = cache.digest(*means)
        path = self._settings.folder("depot/locks") / cache.digest(tenant, key)
        while True:
            with locks.opened(path, os.O_RDWR | os.O_CREAT) as lock:
                while not locks.try_lock(lock):
                    await asyncio.sleep(0.05)
                if not os.fstat(lock).st_nlink:  # its last holder has removed it
                    _raise_failure(lock, attempt)
                    continue
                failure = None
                try:
                    yield
                except _SHARED_FAILURES as error:
                    if type(error) in _SHARED_FAILURES:  # not a subclass, such as a missing upload
                        failure = _Failure(attempt, error.code, vars(error))
                    raise
                finally:
                    path.unlink(missing_ok=True)  # first, so that a later try starts afresh
                    if failure:
                        with suppress(OSError, UnicodeError, TypeError):  # then each tries alone
                            os.write(lock, msgspec.msgpack.encode(failure))
                return

    def describe(self, record: Record) -> ImageInfo:
        from sandroom.images import oci

        return ImageInfo(
            name="" if is_image_id(record.name) else record.name,
            id=image_id(record.contents),
            created=record.created,
            size=record.size_in(self._blob_store),
            base="host" if record.contents.base is None else "own",
            architecture=oci.this_architecture(),
            config=record.contents.config,
        )

    async def find(self, tenant: str, name: str) -> Record:
        return await self._layers.query(find_image, self._catalog, tenant, name)

    def cached(self, tenant: str, key: str) -> Record | None:
        """Returns the cached result of a step or a pull, if all of its blobs are here."""
        try:
            record = self._catalog.steps.get(tenant, key)
        except ValueError:  # it is damaged, and will be made again
            return None
        if not (record and all(map(self._blob_store.has, record.blobs))):
            return None
        self._catalog.steps.mark_used(tenant, record)
        return record

    async def find_by_id(self, tenant: str, key: str) -> Record | None:
        """Returns the image with that id, if there is one."""
        if self._layers.shared_catalog:
            return await asyncio.to_thread(self._catalog.ids.get, tenant, key)
        return self.cached(tenant, key)

    async def cache_result(
        self, tenant: str, key: str, contents: Contents, expires: float | None = None
    ) -> Record:
        record = Record(name=key, contents=contents, expires=expires)
        await finish_in_thread(self._catalog.steps.put, tenant, record)
        return record

    async def save(self, tenant: str, contents: Contents, name: str | None = None) -> Record:
        """Records the contents as an image, to be found by its id and by `name`."""
        key = image_id(contents)
        known = await self.find_by_id(tenant, key)
        record = known or Record(name=key, contents=contents)
        if not known or self._layers.shared_catalog:  # this restores a blob that the bucket lost
            await self._layers.save(self._catalog.ids, tenant, record)
        if name is not None:
            record = Record(name=image_name(name), created=record.created, contents=contents)
            await self._layers.save(self._catalog.images, tenant, record)
        return record

    def blobs_of(self, tenant: str) -> set[str]:
        """Returns the blobs that the tenant has proved it has. It blocks.

        Knowing a digest must not be enough to use a blob.
        """
        record_stores = (self._catalog.images, self._catalog.steps, self._catalog.copies.ids)
        records = (
            record for record_store in record_stores for _, record in record_store.scan(tenant)
        )
        blobs = {blob for r in records if isinstance(r, Record) for blob in r.blobs}
        self._blob_store.pin(*blobs)
        return set(filter(self._blob_store.has, blobs))

    def named(self, tenant: str) -> list[Record]:
        """Lists the images that have a name. It blocks."""
        found = []
        for record in self._catalog.images.records(tenant):
            if isinstance(record, Record):
                found.append(record)
            else:
                self._settings.say(f"warning: {record.message}")
        return sorted(found, key=lambda record: record.name)

    def _forget(self, tenant: str, name: str) -> None:
        if name in _BUILT_IN:
            raise ConflictError(f"The image {name} is built in.", "See `sandroom image ls`.")
        try:
            found = find_image(self._catalog, tenant, name)
        except ValueError:  # it is damaged
            self._catalog.images.remove(tenant, image_name(name))
            return
        contents = found.contents
        names = {r.name for r in _named(self._catalog, tenant) if r.contents == contents}
        to_remove = names if is_image_id(name) else {found.name}
        for each in to_remove:
            self._catalog.images.remove(tenant, each)
        if names <= to_remove:
            self._catalog.ids.remove(tenant, image_id(contents))
            for path, record in self._catalog.steps.scan(tenant):
                if isinstance(record, Record) and record.blobs == contents.blobs:
                    self._blob_store.unlink(path)

    async def remove(self, tenant: str, name: str) -> None:
        await asyncio.to_thread(self._forget, tenant, name)
        await self._layers.collector.collect()

    def _stored_bytes(self) -> int:
        return self._blob_store.size_of(os.listdir(self._blob_store.blobs))

    def _forget_ids(self, tenant: str) -> None:
        for record in list(self._catalog.ids.records(tenant)):
            if isinstance(record, Record):
                self._catalog.ids.remove(tenant, record.name)

    def _forget_steps(self, tenant: str) -> int:
        steps = 0
        for path, record in list(self._catalog.steps.scan(tenant)):
            self._blob_store.unlink(path)
            if not (isinstance(record, Record) and is_image_id(record.name)):
                steps += 1
        return steps

    async def prune(self, tenant: str) -> tuple[int, int, int]:
        """Removes caches that only this tenant uses. Gives (steps, package layers, bytes)."""
        before = await asyncio.to_thread(self._stored_bytes)
        steps = await asyncio.to_thread(self._forget_steps, tenant)
        if self._layers.shared_catalog:
            await asyncio.to_thread(self._forget_ids, tenant)
        collector = self._layers.collector
        collector.index.rescan()
        await collector.drop_package_spares(tenant)
        await collector.collect()  # which sets damaged records aside
        for record_store in self._catalog.record_stores():
            record_store.remove_damaged(tenant)
        await collector.collect(partial(_trees_of_no_other, cache.digest(tenant)))
        folder = self._settings.folder("layers")
        packages = await asyncio.to_thread(
            garbage.collect_package_layers, self._blob_store, folder, tenant
        )
        return steps, packages, max(before - await asyncio.to_thread(self._stored_bytes), 0)

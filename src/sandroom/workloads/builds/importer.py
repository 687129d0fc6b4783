"""Imports an image with a system of its own, from uploads or from a registry."""

import asyncio
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from typing import IO, TYPE_CHECKING

from sandroom.api.audit import Audit
from sandroom.api.capture import Emit
from sandroom.api.errors import ForbiddenError, ImageError, NotFoundError
from sandroom.api.images import Contents, ImageInfo
from sandroom.api.operations.images import Built, ImportImage, PullImage
from sandroom.api.settings import Settings
from sandroom.api.tenants import Tenant, TenantPolicy
from sandroom.api.threads import finish_in_thread
from sandroom.api.units import format_size
from sandroom.images import compression, oci, references
from sandroom.images.references import Reference
from sandroom.rooms.run_store import RunStore
from sandroom.rooms.snapshots.images import Images
from sandroom.rooms.snapshots.layers import Layers
from sandroom.rooms.snapshots.quota import StorageQuota
from sandroom.storage.blob_store import TOO_LARGE
from sandroom.storage.cache import image_id
from sandroom.storage.uploads import UploadMissing, Uploads
from sandroom.workloads.builds.progress import say

if TYPE_CHECKING:
    from sandroom.images.pulling import Registry

_CHUNK = 1 << 20
_MAX_PARALLEL_LAYERS = 3
_LAYER_CACHE_SECONDS = 86400
Fetch = Callable[[int], Awaitable[IO[bytes]]]  # a layer's number, to its compressed form
_PULL_FAILURES = (ImageError, NotFoundError, ForbiddenError)


def _key(reference: Reference) -> str:
    """What a pull's result is cached under."""
    return f"pull {reference}"


def _decompressed(file: IO[bytes]) -> Iterator[bytes]:
    read = compression.decompressing(file).read
    try:
        yield from iter(lambda: read(_CHUNK), b"")
    except compression.ERRORS as error:
        raise ImageError(f"A layer is damaged: {error}.") from None


class Importer:
    def __init__(
        self,
        settings: Settings,
        images: Images,
        layers: Layers,
        store: RunStore,
        quota: StorageQuota,
    ) -> None:
        self._quota = quota
        self._settings = settings
        self._images = images
        self._layers = layers
        self._blob_store = layers.blob_store
        self._run_store = store

    def _adding(self, owner: Tenant) -> AbstractAsyncContextManager[None]:
        return self._quota.adding(owner, self._quota.largest_image)

    def _too_large(self) -> ImageError:
        return ImageError(
            f"The image is larger than {format_size(self._blob_store.max_size)}.", TOO_LARGE
        )

    async def _missing_layers(self, tenant: str, digests: Sequence[str]) -> dict[str, int]:
        """Maps each layer that the tenant does not have to its position in the image."""
        owned = await asyncio.to_thread(self._images.blobs_of, tenant)
        return {digest: number for number, digest in enumerate(digests) if digest not in owned}

    async def _store(self, tenant: str, to_fetch: dict[str, int], fetch: Fetch) -> None:
        slots = asyncio.Semaphore(_MAX_PARALLEL_LAYERS)
        left = self._blob_store.max_size

        def counted(file: IO[bytes], is_cancelled: Callable[[], int]) -> Iterator[bytes]:
            nonlocal left
            for chunk in _decompressed(file):
                if is_cancelled():
                    raise ImageError("The import was cancelled.")
                left -= len(chunk)
                if left < 0:
                    raise self._too_large()
                yield chunk

        def add(file: IO[bytes], digest: str, is_cancelled: Callable[[], int]) -> None:
            try:
                with file:
                    self._blob_store.add(counted(file, is_cancelled), digest)
            except ImageError:
                if not is_cancelled():  # otherwise nobody is left to hear of it
                    raise

        async def store(digest: str) -> None:
            task = asyncio.current_task()
            assert task
            async with slots:
                await finish_in_thread(add, await fetch(to_fetch[digest]), digest, task.cancelling)
            # So that a pull that is cut off need not fetch it again.
            expires = time.time() + _LAYER_CACHE_SECONDS
            layer = Contents(layers=(digest,))
            await self._images.cache_result(tenant, f"layer {digest}", layer, expires)

        try:
            async with asyncio.TaskGroup() as tasks:
                for digest in to_fetch:
                    tasks.create_task(store(digest))
        except ExceptionGroup as group:
            if isinstance(group.exceptions[0], OSError):  # such as a full disk
                self._release(tenant, to_fetch)
            raise group.exceptions[0] from None

    def _release(self, tenant: str, digests: Iterable[str]) -> None:
        for digest in digests:
            self._layers.catalog.steps.remove(tenant, f"layer {digest}")

    async def _unpack(self, owner: Tenant, contents: Contents, emit: Emit | None) -> ImageInfo:
        """Unpacks the layers and then saves the image, so that a bad layer fails the import."""
        tenant = owner.name
        say(emit, f"unpacking {format_size(self._blob_store.size_of(contents.blobs))}")
        try:
            await self._quota.check(owner)
            await self._layers.trees(contents)
            await self._quota.check(owner)
            record = await self._images.save(tenant, contents)
        except (ImageError, OSError):
            self._release(tenant, contents.blobs)
            raise
        self._release(tenant, contents.blobs)
        return self._images.describe(record)

    async def import_layers(self, owner: Tenant, op: ImportImage, emit: Emit | None) -> Built:
        tenant = owner.name
        contents = Contents(base=tuple(layer.uncompressed for layer in op.layers), config=op.config)
        uploads = Uploads(self._blob_store)

        async def fetch(number: int) -> IO[bytes]:
            return uploads.open(tenant, op.layers[number].upload)

        self._run_store.sweep_once()
        async with self._images.in_use():
            with suppress(NotFoundError, ImageError):
                record = await self._images.find(tenant, image_id(contents))
                if all(map(self._blob_store.has, contents.blobs)):
                    return Built(image=self._images.describe(record))
            lock = self._images.lock(tenant, image_id(contents), owner.policy, op.layers)
            async with lock, self._adding(owner):
                to_fetch = await self._missing_layers(tenant, contents.blobs)
                needed = [op.layers[number].upload for number in to_fetch.values()]
                if missing := tuple(d for d in needed if not uploads.has(tenant, d)):
                    return Built(missing=missing)
                try:
                    await self._store(tenant, to_fetch, fetch)
                except UploadMissing:  # another import of the tenant's has removed it
                    return Built(missing=tuple(needed))
                except ImageError:
                    self._release(tenant, contents.blobs)
                    raise
                return Built(image=await self._unpack(owner, contents, emit))

    async def _download(
        self, tenant: str, registry: "Registry", reference: Reference, emit: Emit | None
    ) -> Contents:
        manifest, label = await registry.manifest(reference.version), str(reference)
        digest, layers = oci.config_of(manifest, label).digest, manifest.layers or []
        data = await registry.document(f"blobs/{digest}", "its configuration")
        config, blobs = oci.read_config(data, digest, len(layers), oci.this_architecture(), label)
        if sum(layer.size for layer in layers) > self._blob_store.max_size:
            raise self._too_large()

        async def fetch(number: int) -> IO[bytes]:
            say(emit, f"  layer {number + 1} of {len(layers)}, {format_size(layers[number].size)}")
            file = tempfile.TemporaryFile(dir=self._blob_store.scratch)  # noqa: SIM115
            try:
                await registry.download(layers[number], file)
            except BaseException:
                with suppress(OSError):
                    file.close()
                raise
            return file

        await self._store(tenant, await self._missing_layers(tenant, blobs), fetch)
        return Contents(base=tuple(blobs), config=config)

    async def _fetch(
        self, owner: Tenant, reference: Reference, op: PullImage, emit: Emit | None
    ) -> tuple[Contents, Reference]:
        """Tries each mirror, and then the registry. Also returns the reference by its digest."""
        if self._settings.offline:
            raise ImageError(
                f"SANDROOM_OFFLINE forbids pulling {reference}.",
                "Unset it, or import the image from an archive.",
            )
        from sandroom.images import docker_daemon, pulling

        audit, show = Audit(self._run_store.journal.append, owner.name, ""), partial(say, emit)

        async def fetch_from(source: Reference, *, is_mirror: bool) -> tuple[Contents, Reference]:
            audit.record("image.pull", reference=str(source))
            show(f"pulling {source}")
            connecting = pulling.connect(source, op.login, owner.policy, show, is_mirror=is_mirror)
            async with connecting as registry:
                found = reference._replace(version=await registry.resolve())
                if found.is_pinned and (record := self._images.cached(owner.name, _key(found))):
                    return record.contents, found
                return await self._download(owner.name, registry, found, emit), found

        failures = []
        mirrors = self._settings.registry_mirrors or docker_daemon.read_daemon_config().mirrors
        for mirror in references.at_mirrors(reference, mirrors):
            try:
                return await fetch_from(mirror, is_mirror=True)
            except _PULL_FAILURES as error:
                failures.append(f"The mirror {mirror.registry} failed: {error.message}")
                show(f"  {failures[-1]}")
        try:
            return await fetch_from(reference, is_mirror=False)
        except _PULL_FAILURES as error:
            error.message = " ".join([error.message, *failures])
            error.args = (error.message,)
            raise

    async def _refuse_misspelling(self, tenant: str, name: str) -> None:
        """Keeps a slip in the name of a tenant's own image from running a stranger's."""
        stored = await asyncio.to_thread(self._images.named, tenant)
        built = (r.name for r in stored if r.contents.layers or r.contents.base is None)
        if meant := references.probably_meant(name, built):
            raise NotFoundError(
                f"{meant!r} was built here, and {name} on Docker Hub could be anyone's.",
                f"Correct the name, or build it. To pull it, write docker.io/{name}, or run "
                f"`sandroom image import {name}`.",
            )

    async def pull(
        self, tenant: str, policy: TenantPolicy | None, op: PullImage, emit: Emit | None
    ) -> ImageInfo:
        reference = references.full_reference(op.reference, self._settings.registry)
        key = _key(reference)
        self._run_store.sweep_once()
        async with self._images.in_use():
            may_be_a_slip = op.fallback and reference.registry == references.DOCKER_HUB
            if may_be_a_slip and not self._images.cached(tenant, key):
                await self._refuse_misspelling(tenant, op.reference)
            async with self._images.lock(tenant, key, policy, op.login):
                if not op.refresh and (record := self._images.cached(tenant, key)):
                    return self._images.describe(await self._images.save(tenant, record.contents))
                async with self._adding(owner := Tenant(tenant, policy)):
                    contents, found = await self._fetch(owner, reference, op, emit)
                    image = await self._unpack(owner, contents, emit)
                for each in {key, _key(found)}:
                    await self._images.cache_result(tenant, each, contents)
                return image

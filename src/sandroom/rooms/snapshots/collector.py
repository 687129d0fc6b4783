"""Decides when garbage is collected."""

import asyncio
import time
from contextlib import AbstractContextManager, suppress
from contextvars import Context
from typing import TYPE_CHECKING

from sandroom.api.diagnostics import logging_failure
from sandroom.rooms.pool import Pools
from sandroom.storage import garbage, space
from sandroom.storage.blob_store import BlobStore
from sandroom.storage.index import Index
from sandroom.storage.uploads import Uploads

if TYPE_CHECKING:
    from sandroom.storage.shared_catalog import SharedCatalog

_DELAY = 0.5
_INTERVAL = 300  # records and uploads expire, spare rooms end, and other nodes remove things
_TRIM_INTERVAL = 10


class Collector:
    """Collects at once for a caller who removes something, and otherwise in the background."""

    def __init__(
        self, blob_store: BlobStore, shared_catalog: "SharedCatalog | None", pools: Pools
    ) -> None:
        self.index = Index(blob_store)
        self._blob_store = blob_store
        self._shared_catalog = shared_catalog
        self._pools = pools
        self._task: asyncio.Task[None] | None = None
        self._is_needed = asyncio.Event()
        self._sweep_at = self._trim_at = 0.0

    async def collect(self, evicting: garbage.Evicting | None = None) -> None:
        """Removes unused layers now, along with the spare rooms that wait on them.

        `evicting` chooses idle trees that go too, though their layers are in use.
        """
        if self._shared_catalog and evicting:  # a removal has cleaned the bucket up after itself
            await asyncio.to_thread(self._shared_catalog.collect)
        if locked := await asyncio.to_thread(garbage.collect, self.index, evicting):
            await self._pools.drop(lambda spare: not locked.isdisjoint(spare.trees))
            await asyncio.to_thread(garbage.collect, self.index, evicting)

    async def drop_package_spares(self, tenant: str) -> None:
        """Ends the spare rooms that could keep one of the tenant's package layers in use."""
        await self._pools.drop(lambda spare: bool(spare.layers) and spare.tenant in ("", tenant))

    def schedule(self) -> None:
        """Has unused layers removed shortly."""
        self._is_needed.set()
        # A context of its own, so that it joins no caller's `in_use`.
        self._task = self._task or asyncio.create_task(self._run(), context=Context())

    def schedule_if_running(self) -> None:
        """Like `schedule`, but a process that only runs rooms never has to read the whole store.

        What such a room was the last to use goes with any process's next collection.
        """
        if self.index.is_loaded:
            self.schedule()

    def _logging_failure(self) -> AbstractContextManager[None]:
        """Logs a failure, unless SANDROOM_HOME has been removed and nothing is left to do."""
        if self._blob_store.folder.exists():
            return logging_failure("Removing unused layers")
        return suppress(FileNotFoundError)

    def _collect_what_is_due(self) -> None:
        """The steps that look at the whole store run by the clock, and not for each change."""
        if (now := time.monotonic()) >= self._sweep_at:
            self._sweep_at = now + _INTERVAL
            Uploads(self._blob_store).sweep()
            if self._shared_catalog:
                self._shared_catalog.collect()
        if self._shared_catalog and now >= self._trim_at:
            garbage.trim_cache(self._blob_store)
            self._trim_at = now + min(100 * (time.monotonic() - now), _TRIM_INTERVAL)
        garbage.collect(self.index)
        space.tend_ballast(str(self._blob_store.folder.parent))

    async def _run(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_INTERVAL):
                    await self._is_needed.wait()
            await asyncio.sleep(_DELAY)
            self._is_needed.clear()
            try:
                work = asyncio.get_running_loop().run_in_executor(None, self._collect_what_is_due)
            except RuntimeError:  # Python is exiting, and `close` collects
                return
            with self._logging_failure():
                await work

    async def close(self) -> None:
        """Runs a last collection once every room is gone.

        It blocks, since no thread can start while Python exits.
        """
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
            with self._logging_failure():
                Uploads(self._blob_store).sweep()
                garbage.collect(self.index)
                space.tend_ballast(str(self._blob_store.folder.parent))

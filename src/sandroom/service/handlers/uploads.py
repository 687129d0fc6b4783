"""Handlers for uploads."""

import asyncio

from sandroom.api.operations import uploads as ops
from sandroom.rooms.snapshots.quota import StorageQuota
from sandroom.service.handler import Caller, handles
from sandroom.storage.blob_store import BlobStore
from sandroom.storage.uploads import Uploads


class UploadHandlers:
    def __init__(self, blob_store: BlobStore, quota: StorageQuota) -> None:
        self._quota = quota
        self._blob_store = blob_store
        self._uploads = Uploads(blob_store)

    @handles(ops.WriteUpload)
    async def write(self, caller: Caller, op: ops.WriteUpload) -> ops.UploadState:
        if not self._uploads.has(caller.tenant, op.upload):
            await self._quota.check(caller.owner, len(op.data))
        async with self._quota.adding(caller.owner, len(op.data)), self._blob_store.in_use():
            return await asyncio.to_thread(self._uploads.write, caller.tenant, op)

    @handles(ops.RemoveUpload)
    async def remove(self, caller: Caller, op: ops.RemoveUpload) -> None:
        await asyncio.to_thread(self._uploads.remove, caller.tenant, op.upload)

"""What the operations on uploads do."""

import asyncio

from sandroom.api.operations import uploads as ops
from sandroom.rooms.engine import Engine
from sandroom.service.registry import Caller, in_engine
from sandroom.storage.uploads import Uploads


@in_engine(ops.WriteUpload)
async def _write(engine: Engine, caller: Caller, op: ops.WriteUpload) -> ops.UploadState:
    async with engine.layers.blob_store.in_use():
        return await asyncio.to_thread(Uploads(engine.layers.blob_store).write, caller.tenant, op)


@in_engine(ops.RemoveUpload)
async def _remove(engine: Engine, caller: Caller, op: ops.RemoveUpload) -> None:
    await asyncio.to_thread(Uploads(engine.layers.blob_store).remove, caller.tenant, op.upload)

"""What the operations on uploads do."""

import asyncio

from sandroom.engine.engine import Engine
from sandroom.images.uploads import Uploads
from sandroom.model import upload_operations as ops
from sandroom.service.registry import Caller, in_engine


@in_engine(ops.WriteUpload)
async def _write(engine: Engine, caller: Caller, op: ops.WriteUpload) -> ops.UploadState:
    async with engine.layers.depot.in_use():
        return await asyncio.to_thread(Uploads(engine.layers.depot).write, caller.tenant, op)


@in_engine(ops.RemoveUpload)
async def _remove(engine: Engine, caller: Caller, op: ops.RemoveUpload) -> None:
    await asyncio.to_thread(Uploads(engine.layers.depot).remove, caller.tenant, op.upload)

"""What the operations on images do."""

import asyncio

from sandroom.api.capture import Emit
from sandroom.api.images import ImageInfo
from sandroom.api.operations import images as ops
from sandroom.rooms.engine import Engine
from sandroom.rooms.snapshots.images import find_image
from sandroom.service.registry import Caller, in_engine
from sandroom.workloads.builds.builder import Builder
from sandroom.workloads.builds.intake import Intake


@in_engine(ops.BuildImage, streams=True)
async def _build(
    engine: Engine, caller: Caller, op: ops.BuildImage, emit: Emit | None
) -> ops.Built:
    return await engine.part(Builder).build(caller.tenant, caller.policy, op, emit)


@in_engine(ops.PullImage, streams=True)
async def _pull(engine: Engine, caller: Caller, op: ops.PullImage, emit: Emit | None) -> ImageInfo:
    return await engine.part(Intake).pull(caller.tenant, caller.policy, op, emit)


@in_engine(ops.ImportImage, streams=True)
async def _import(
    engine: Engine, caller: Caller, op: ops.ImportImage, emit: Emit | None
) -> ops.Built:
    return await engine.part(Intake).take_in(caller.tenant, op, emit)


@in_engine(ops.GetImage)
async def _get(engine: Engine, caller: Caller, op: ops.GetImage) -> ImageInfo:
    record = await engine.layers.ask(find_image, engine.layers.catalog, caller.tenant, op.image)
    return engine.part(Builder).describe(record)


@in_engine(ops.ListImages)
async def _list(engine: Engine, caller: Caller, op: ops.ListImages) -> list[ImageInfo]:
    builder = engine.part(Builder)
    return await asyncio.to_thread(
        lambda: [builder.describe(record) for record in builder.images.named(caller.tenant)]
    )


@in_engine(ops.RemoveImage)
async def _remove(engine: Engine, caller: Caller, op: ops.RemoveImage) -> None:
    await engine.part(Builder).images.remove(caller.tenant, op.image)


@in_engine(ops.PruneImages)
async def _prune(engine: Engine, caller: Caller, op: ops.PruneImages) -> ops.Pruned:
    steps, layers, size = await engine.part(Builder).images.prune(caller.tenant)
    return ops.Pruned(steps=steps, package_layers=layers, bytes=size)

"""Handlers for images."""

import asyncio

from sandroom.api.capture import Emit
from sandroom.api.images import ImageInfo
from sandroom.api.operations import images as ops
from sandroom.rooms.snapshots.images import Images
from sandroom.service.handler import Caller, handles
from sandroom.workloads.builds.builder import Builder
from sandroom.workloads.builds.importer import Importer


class ImageHandlers:
    def __init__(self, images: Images, builder: Builder, importer: Importer) -> None:
        self._images = images
        self._builder = builder
        self._importer = importer

    @handles(ops.BuildImage, streams=True)
    async def build(self, caller: Caller, op: ops.BuildImage, emit: Emit | None) -> ops.Built:
        return await self._builder.build(caller.owner, op, emit)

    @handles(ops.PullImage, streams=True)
    async def pull(self, caller: Caller, op: ops.PullImage, emit: Emit | None) -> ImageInfo:
        return await self._importer.pull(caller.tenant, caller.policy, op, emit)

    @handles(ops.ImportImage, streams=True)
    async def import_layers(
        self, caller: Caller, op: ops.ImportImage, emit: Emit | None
    ) -> ops.Built:
        return await self._importer.import_layers(caller.owner, op, emit)

    @handles(ops.GetImage)
    async def describe(self, caller: Caller, op: ops.GetImage) -> ImageInfo:
        return self._images.describe(await self._images.find(caller.tenant, op.image))

    @handles(ops.ListImages)
    async def list_named(self, caller: Caller, op: ops.ListImages) -> list[ImageInfo]:
        images = self._images
        return await asyncio.to_thread(lambda: [*map(images.describe, images.named(caller.tenant))])

    @handles(ops.RemoveImage)
    async def remove(self, caller: Caller, op: ops.RemoveImage) -> None:
        await self._images.remove(caller.tenant, op.image)

    @handles(ops.PruneImages)
    async def prune(self, caller: Caller, op: ops.PruneImages) -> ops.Pruned:
        steps, layers, size = await self._images.prune(caller.tenant)
        return ops.Pruned(steps=steps, package_layers=layers, bytes=size)

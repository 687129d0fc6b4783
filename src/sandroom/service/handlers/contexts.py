"""What the operations on contexts do."""

from sandroom.api.operations import contexts as ops
from sandroom.rooms.features.contexts import Contexts
from sandroom.rooms.linux_room import LinuxRoom
from sandroom.service.registry import in_room


@in_room(ops.OpenContext)
async def _open(room: LinuxRoom, op: ops.OpenContext) -> ops.ContextInfo:
    return await room.part(Contexts).open(op)


@in_room(ops.ListContexts, wakes=False)
async def _list(room: LinuxRoom, op: ops.ListContexts) -> list[ops.ContextInfo]:
    return room.part(Contexts).describe()


@in_room(ops.RestartContext, "context.restart")
async def _restart(room: LinuxRoom, op: ops.RestartContext) -> None:
    await room.part(Contexts).restart(op.name)


@in_room(ops.CloseContext, "context.close")
async def _close(room: LinuxRoom, op: ops.CloseContext) -> None:
    await room.part(Contexts).close(op.name)

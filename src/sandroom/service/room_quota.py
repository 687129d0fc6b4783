"""Keeps the operations that start, copy or put away a room within the tenant's storage quota."""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any

from sandroom.api.operations.base import Operation
from sandroom.rooms.registry import Registry
from sandroom.service.handler import Caller

if TYPE_CHECKING:
    from sandroom.rooms.snapshots.quota import StorageQuota


async def run_within_quota(
    quota: "Callable[[], StorageQuota]",
    registry: Registry,
    caller: Caller,
    op: Operation[Any],
    run: Callable[[], Awaitable[Any]],
) -> Any:
    """Runs the operation. A new room that does not fit is closed again.

    `quota` is a function, since a plain room stores nothing, and never loads that module.
    """
    async with AsyncExitStack() as turn:
        if source := op.room_id and registry.find(caller.tenant, op.room_id):
            await turn.enter_async_context(quota().turn(caller.owner, quota().estimate(source)))
        result = await run()
        room = op.undo(result) and registry.find(caller.tenant, result.id)
        if room and (source or room.record.on_disk or room.record.contents or room.spec.packages):
            await quota().admit(caller.owner, room)
        return result

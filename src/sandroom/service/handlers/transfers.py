"""One handler for each operation on transfers."""

from sandroom.api.operations import transfers as ops
from sandroom.rooms.features.transfers import Transfers
from sandroom.rooms.room import LiveRoom
from sandroom.service.registry import in_room


@in_room(ops.CancelTransfer, "file.cancel", wakes=False, any_wall=True)
async def _cancel(room: LiveRoom, op: ops.CancelTransfer) -> None:
    await room.part(Transfers).cancel(op.transfer)

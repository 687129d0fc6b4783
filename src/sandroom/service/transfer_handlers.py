"""One handler for each operation on transfers."""

from sandroom.engine.room import LiveRoom
from sandroom.engine.transfers import Transfers
from sandroom.model import transfer_operations as ops
from sandroom.service.registry import in_room


@in_room(ops.CancelTransfer, "file.cancel", wakes=False, any_wall=True)
async def _cancel(room: LiveRoom, op: ops.CancelTransfer) -> None:
    await room.part(Transfers).cancel(op.transfer)

"""Operations on a read or a write of a file that takes several calls."""

from sandroom.api.operations.base import OnRoom, TransferId


class CancelTransfer(OnRoom[None], frozen=True, kw_only=True):
    """Give up a read or a write that is under way. One that has ended is no error."""

    scope, route = "files", "DELETE /api/rooms/{room}/transfers/{transfer}"
    audit_event = "file.cancel"
    wakes_room = False
    needs_programs = False
    can_be_cancelled = False
    transfer: TransferId

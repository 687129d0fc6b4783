"""Operations on snapshots."""

from typing import Annotated

from msgspec import Meta

from sandroom.api.operations.base import MAX_READ, Count, OnRoom, Operation
from sandroom.api.results import RoomInfo, Snapshot


class TakeSnapshot(OnRoom[Snapshot], frozen=True, kw_only=True):
    """Save a room's state."""

    scope, route = "snapshots", "POST /api/rooms/{room}/snapshots"
    status = 201
    files_only: bool = False
    expires_in: float | str | None = None
    name: Annotated[str, Meta(pattern=r"^[!-~]{1,256}\Z")] | None = None  # need not be unique

    def undo(self, result: Snapshot) -> "RemoveSnapshot":
        return RemoveSnapshot(snapshot=result.id)


class RestoreRoom(OnRoom[RoomInfo], frozen=True, kw_only=True):
    """Roll a room back to a snapshot. It keeps its id, limits, doors and exposed ports."""

    scope, route = "snapshots", "POST /api/rooms/{room}/restore"
    audit_event = "room.restore"
    needs_programs = False
    snapshot: str
    files_only: bool = False  # without the snapshot's memory
    drop_changes: bool = False  # those of copy-on-write mounts that are not applied


class ListSnapshots(Operation[list[Snapshot]], frozen=True, kw_only=True):
    """List snapshots, oldest first."""

    scope, route = "snapshots", "GET /api/snapshots"
    is_paged = True


class RemoveSnapshot(Operation[None], frozen=True, kw_only=True):
    """Remove a snapshot. Rooms that started from it keep running."""

    scope, route = "snapshots", "DELETE /api/snapshots/{snapshot}"
    snapshot: str


class ReadSnapshot(Operation[bytes], frozen=True, kw_only=True):
    """Export a snapshot: read the next part of it, as one file that can be imported."""

    scope, route = "snapshots", "GET /api/snapshots/{snapshot}/content"
    has_large_reply = True
    snapshot: str
    offset: Count = 0
    length: Annotated[int, Meta(ge=0, le=MAX_READ)] = MAX_READ


class ImportSnapshot(Operation[Snapshot], frozen=True, kw_only=True):
    """Store an exported snapshot that has been uploaded, under a new id."""

    scope, route = "snapshots", "POST /api/snapshots"
    upload: Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]
    expires_in: float | str | None = None

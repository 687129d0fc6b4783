"""What a room was granted: the one form of a request that everything after `resolve` reads."""

from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import asdict

from sandroom.api.images import Contents
from sandroom.api.limits import Quota
from sandroom.api.specs import RoomSpec
from sandroom.walls.capabilities import Capabilities

if TYPE_CHECKING:
    from sandroom.rooms.private_networks import Member
    from sandroom.storage.catalog import SnapshotRecord
    from sandroom.walls.options import RuntimeOptions


class RoomRecord(Struct, frozen=True, kw_only=True):
    format: int = 1
    id: str
    tenant: str
    wall: Capabilities
    spec: RoomSpec  # with the wall named, and with the limits that were granted
    quota: Quota  # those limits as numbers, with the defaults
    on_disk: bool = False  # where its files are, unless the host can hold no disk
    needs_disk: bool = False  # on such a host it is refused, and not held in memory
    most_in_memory: int | None = None  # otherwise, the bytes of files that it may hold there
    disk_name: str | None = None  # of the room's last instance, to start on
    writable_usr: bool = False  # as that instance had it
    is_internal: bool = False  # Sandroom's own work runs in it, such as a build step
    operator_allow: tuple[str, ...] | None = None  # the rules within which a tenant sets its own
    member: "Member | None" = None  # of private networks. Only the first record has it.
    options: "RuntimeOptions | None" = None  # of a service. Such a room is never stored.
    contents: Contents | None = None  # of its image or snapshot; None for the host's bare system
    origin: "SnapshotRecord | None" = None  # it has a checkpoint only if that is to be restored

    @property
    def limits(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self.quota).items() if name != "explicit"}

    @property
    def can_save_processes(self) -> bool:
        """A saved kernel has its own mounts and settings, which may not be a service's."""
        is_plain = not self.options or self.options.has_only_names
        return "processes" in self.wall.captures and is_plain

    def __repr__(self) -> str:
        """Leaves out variables and labels, which may hold secrets, so that it can be logged."""
        return (
            f"RoomRecord(format={self.format}, id={self.id}, tenant={self.tenant}, "
            f"wall={self.wall.name}, limits={self.limits}, doors={self.spec.doors()})"
        )

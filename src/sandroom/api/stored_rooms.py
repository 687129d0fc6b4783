"""The parts of a stored room's record that say more than a snapshot does."""

from msgspec import Raw, Struct

from sandroom.api.limits import Quota
from sandroom.api.operations.contexts import ContextInfo
from sandroom.api.results import Enforced, Snapshot, Usage
from sandroom.api.specs import RoomSpec


class InstanceState(Struct, frozen=True, kw_only=True):
    """What the host knew about a Linux room's last instance, and gives to the next."""

    started_ns: int = 0  # when the room first saw its copy-on-write mounts
    most_stored: int | None = None  # as in LinuxRoom
    contexts: list[ContextInfo] = []
    mounts: Raw = Raw(b"{}")  # by target, the tracker's `SavedMount`
    # A disk holds only the changes, so the next instance needs the same layers under it.
    packages: tuple[str, ...] = ()
    writable_usr: bool = False
    injected_files: list[str] = []


class KeptRoom(Struct, frozen=True, kw_only=True):
    """A room's identity, for a later process. It holds no secret's value."""

    generation: int  # how many processes held the room before the one that wrote this
    spec: RoomSpec  # without its secrets and host functions
    quota: Quota
    enforced: Enforced
    origin: Snapshot | None
    lifetime: float | None
    expires: float | None
    usage: Usage
    mount_sources: dict[str, str]
    exposed: dict[int, int]
    secret_hosts: dict[str, tuple[str, ...]]
    placeholders: dict[str, str]
    requests: int  # spent of the network's budgets
    network_bytes: int
    max_calls: dict[str, int | None]  # for each host function
    function_calls: dict[str, int]

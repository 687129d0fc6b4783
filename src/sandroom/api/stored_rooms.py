"""The parts of a stored room's record that say more than a snapshot does."""

from msgspec import Raw, Struct

from sandroom.api.agents import AgentName, AgentUsage, PermissionMode, Site
from sandroom.api.databases import EngineName
from sandroom.api.limits import Quota
from sandroom.api.operations.contexts import ContextInfo
from sandroom.api.results import Enforced, Snapshot, StreamName, Usage
from sandroom.api.rules import Addresses
from sandroom.api.specs import RoomSpec


class DatabaseState(Struct, kw_only=True, tag="database"):
    """What the host knows of a room's database, apart from any one instance."""

    engine: EngineName
    arguments: tuple[str, ...]  # the driver's, after the engine's name
    password: str
    version: str = ""
    port: int = 0  # of its dsn, once that is open
    lost_transaction: bool = False  # its own connection had one when its last instance ended


class AgentState(Struct, kw_only=True, tag="agent"):
    """What the host knows of a room's agent, apart from any one instance."""

    name: AgentName
    site: Site  # the model's
    model: str | None
    mode: PermissionMode
    repository: Site | None = None  # which the network's rules let it fetch
    totals: dict[str, AgentUsage] = {}  # of each conversation that can be continued
    last: str | None = None  # conversation
    holds_repository: bool = False
    first_tree: str | None = None  # that diffs are made against


class SavedOutput(Struct, frozen=True):
    """The end of a process's output, and the offset at which that begins."""

    start: int
    pieces: list[tuple[StreamName, bytes]]


class InstanceState(Struct, frozen=True, kw_only=True):
    """What the host knew about a Linux room's last instance, and gives to the next."""

    started_ns: int = 0  # when the room first saw its copy-on-write mounts
    most_stored: int | None = None  # as in LinuxRoom
    contexts: list[ContextInfo] = []
    mounts: Raw = Raw(b"{}")  # by target, the tracker's `SavedMount`
    writable_usr: bool = False  # a disk's changes to /usr need the same overlay again
    injected_files: list[str] = []
    outputs: dict[str, SavedOutput] = {}  # of the processes in its saved memory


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
    need_approval: list[str] = []  # of those functions
    addresses: Addresses = {}
    revisions: dict[str, int] = {}
    previews: dict[int, tuple[str, int]] = {}
    sleeps_at: float | None = None
    workload: DatabaseState | AgentState | None = None
    is_served: bool = False  # a server held it, so the next one takes it over as it starts
    move: str = ""  # in a cluster, the id of its last move: see storage/handovers.py

"""The protocols that every wall's driver implements, and the data that crosses them."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, TypeVar

from msgspec import Struct

from sandroom.api.settings import Settings
from sandroom.api.specs import PRIVATE_FOLDER, Mount
from sandroom.images.interpreter import Interpreter
from sandroom.linux import locks
from sandroom.protocol.connection import Connection
from sandroom.protocol.stream import OnOutput, Stream

if TYPE_CHECKING:
    from sandroom.api.results import StoppedBy
    from sandroom.linux.bridges import Interface
    from sandroom.linux.redirect import IpVersion
    from sandroom.walls.options import RuntimeOptions, VolumeMount

Config = TypeVar("Config", contravariant=True)
PACKER_FOLDER = f"{PRIVATE_FOLDER}/packer"
_KILLED = 128 + 9  # the exit code after SIGKILL


class PackerFolder(NamedTuple):
    """A folder of the blob store, with the rooms' own ids, for the packer to work on."""

    folder: Path
    writable: bool
    sources: tuple[Path, ...] = ()  # other folders, which it may read

    def source_paths(self) -> list[str]:
        """Returns where the packer finds the sources."""
        return [f"{PRIVATE_FOLDER}/sources/{number}" for number in range(len(self.sources))]


class ResourceSample(NamedTuple):
    """What an instance uses at one moment. Sizes are bytes."""

    cpu_seconds: float
    memory: int
    peak_memory: int
    disk: int


class HeldMemory(NamedTuple):
    """The bytes of the host's memory that an instance holds, and the kernel could not drop."""

    total: int
    in_processes: int  # the part that kills could free, as opposed to files


class MemoryKills(NamedTuple):
    """Counters whose changes tell whether a process was killed for memory, and for whose."""

    killed: int = 0  # the room's processes, by the kernel, the watcher or its own roomd
    limit_hits: int = 0  # the times that the room reached its own limit
    reclaimed: int = 0  # the kills that the host asked for
    nearby: int = 0  # for a room with no cgroup: the kernel's kills in the one that it shares

    def cause_since(self, before: "MemoryKills", exit_code: int) -> "StoppedBy | None":
        """Says whose memory stopped a command that has failed."""
        if self.reclaimed > before.reclaimed:
            return "host_memory"
        if self.killed > before.killed:
            return "memory" if self.limit_hits > before.limit_hits else "host_memory"
        return "host_memory" if self.nearby > before.nearby and exit_code == _KILLED else None


class LaunchConfig(Struct, frozen=True, kw_only=True):
    """All that must be known before a room starts. Equal configs make interchangeable rooms."""

    LIMITS: ClassVar = ("memory", "cpus", "processes", "disk")  # those that a driver enforces

    memory: int | None
    cpus: float | None
    processes: int | None
    disk: int | None
    on_disk: bool = False  # its files are on a Disk, and not in memory
    disk_name: str | None = None  # a Disk that an instance over the same layers has used before
    durable: bool = False  # fsync really syncs, and the Disk opens after a power cut
    own_system: bool = False  # the trees are a whole root, with nothing of the host's
    trees: tuple[Path, ...] = ()  # of an image or snapshot, and so hostile; lowest first
    layers: tuple[Path, ...] = ()  # packages, above those
    system_layer: Path | None = None  # with it, /usr is copy-on-write
    hard_links: bool = False  # the trees have some, which must stay linked when they change
    preload: tuple[str, ...] = ()
    tenant: str = ""  # of a Disk, or of a template, whose rooms have things in common
    cgroup_tenant: str = ""  # on a server: the tenant in whose cgroup it runs
    mounts: tuple[Mount, ...] = ()
    packer_folder: PackerFolder | None = None
    enters_writable_mounts: bool = False  # for a template: its rooms have one
    options: "RuntimeOptions | None" = None

    @property
    def hostname(self) -> str:
        return (self.options and self.options.hostname) or "sandroom"

    @property
    def volumes(self) -> "tuple[VolumeMount, ...]":
        return self.options.volumes if self.options else ()

    @property
    def writes_to_host(self) -> bool:
        return self.enters_writable_mounts or any(mount.writable for mount in self.mounts)


class Guarantees(Struct, frozen=True):
    """What a driver really enforces on this host."""

    mechanisms: dict[str, str]
    root_user: bool
    warnings: tuple[str, ...] = ()


def changes_folder(config: LaunchConfig, mount: Mount) -> str:
    """Where a room can list what it touched in a copy-on-write mount."""
    return f"{PRIVATE_FOLDER}/changes/{config.mounts.index(mount)}"


def hold_folder(folder: Path, held: ExitStack) -> None:
    """Keeps a folder from being collected until `held` is closed."""
    locks.lock(held.enter_context(locks.opened(folder)), shared=True, wait=False)


class Instance(Protocol):
    """What a driver started for one room, on any wall."""

    @property
    def command(self) -> Sequence[str]:
        """The command line that launched it on the host, for diagnostics."""

    def expect_activity(self) -> None:
        """Called when work begins, so that whatever watches its memory looks more often."""

    def measure(self) -> ResourceSample:
        """Raises OSError once the room has died."""

    def held_memory(self) -> HeldMemory:
        """It may block, and any thread may call it. Raises OSError once the room has died."""

    def kill_largest_process(self) -> None:
        """Frees memory for the host, soon after it returns. The room keeps its files."""

    def pause(self) -> None:
        """Until `resume`, it uses no CPU."""

    def resume(self) -> None: ...

    async def destroy(self) -> None:
        """Returns when no process of the room is left, even if it is cancelled.

        Files on disk go in the background. If a step fails, the others still run, and then the
        error is raised.
        """


class Driver(Protocol[Config]):
    """Starts the instances of one wall. `Config` is what that wall needs to know of a room."""

    @property
    def guarantees(self) -> Guarantees: ...

    def versions(self, config: Config) -> Mapping[str, str]:
        """Gives the version of each part that such a room is made of. It blocks."""

    async def start(self, config: Config) -> Instance: ...

    async def close(self) -> None:
        """Called once all of its instances are destroyed."""


class LinuxInstance(Instance, Protocol):
    """An instance that runs programs, through a connection to its roomd."""

    @property
    def connection(self) -> Connection: ...

    def kill_counts(self) -> MemoryKills: ...

    def set_oom_score(self, score: int, bytes_per_point: int) -> None:
        """Tells the kernel how soon to kill the room's processes: see guest/roomd/oom.c."""

    def may_have_processes(self) -> bool:
        """False if the host can see that nothing but roomd runs."""

    async def redirect_tcp(self, version: "IpVersion") -> None:
        """Sends the room's connections to other hosts to a listener: see linux/redirect.py.

        Raises OSError if the room's kernel cannot do that.
        """

    async def change_mounts(self, steps: Sequence[object]) -> None:
        """Runs steps of guest/launcher/mounts.h in the room's root, before any of its code.

        It is for a wall that has volumes. Raises OSError with the step that has failed.
        """

    def volume_stops(self) -> int:
        """How many processes the soft quota of its volumes has stopped so far."""

    async def wait_in_pool(self) -> None:
        """Prepares the instance to wait as a spare. If that pauses it, its taker resumes it."""

    def quiesced(self) -> AbstractAsyncContextManager[None]:
        """Stops every process for the block, while calls wait. It may then be left paused."""

    async def open_changes(
        self, opened: ExitStack, scratch: Path, limit: int, words: Sequence[str]
    ) -> list[int]:
        """Opens the overlay's upper folders, or one file that lists what is in them.

        Call it inside `quiesced`. `words` are for that listing: see guest/roomd/layer.c.
        """

    async def fork_interpreter(self, on_output: OnOutput) -> Stream:
        """Starts a cell runner with the launch config's modules already imported."""


class LinuxDriver(Driver[LaunchConfig], Protocol):
    """The driver of a wall that runs programs."""

    python: Interpreter
    short_command_seconds: float  # the pool waits so long before it competes with a new room
    file_owner: tuple[int, int]  # the room's user, as the host sees it
    system_owner: tuple[int, int]  # its root, if the host may give files to that

    def environment(self, config: LaunchConfig) -> Mapping[str, str]: ...

    async def start(
        self, config: LaunchConfig, interfaces: "Sequence[Interface]" = ()
    ) -> LinuxInstance:
        """`interfaces` put it on private networks, if the wall's capabilities have those."""

    async def drop_spares(self, which: Callable[[LaunchConfig], bool]) -> None:
        """Lets go of what it keeps only to start such rooms sooner."""


class Host(NamedTuple):
    """What a wall gets to prepare its driver."""

    settings: Settings
    run_folder: Path  # of this process, and cleaned up after it
    container: Callable[[], Awaitable[Any]]  # the container driver, which jails run on

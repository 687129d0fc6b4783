"""A room's memory, as a snapshot of format 1 holds it beside the files."""

from collections.abc import Sequence
from typing import Annotated, Any

from msgspec import UNSET, Meta, Struct, UnsetType, field
from msgspec.structs import replace

from sandroom.api.errors import SnapshotError
from sandroom.api.images import Contents, Digest
from sandroom.api.limits import MOST_IN_MEMORY
from sandroom.api.operations.contexts import ContextInfo
from sandroom.api.specs import Mount, RoomSpec

PartName = Annotated[str, Meta(pattern=r"^[a-z_]{1,32}(\.img)?\Z")]
FIXED_LIMITS = ("memory", "cpus", "processes", "disk")  # a restored room cannot change these
MAX_PARTS = 8


class SavedProcess(Struct, frozen=True, kw_only=True):
    """A background process of a saved room. Its variables are left out, as they may be secret."""

    id: str
    stream: int
    pid: int
    command: str | list[str]
    pty: bool
    timeout: float | str | None
    cwd: str | UnsetType = UNSET


class SavedShell(Struct, frozen=True, kw_only=True):
    """A context's bash in a saved room."""

    stream: int = 0  # 0 if it has none
    pid: int = 0
    earlier_streams: list[int] = []  # of shells that have ended, and whose jobs may run on
    count: int = 0  # the last number that was given to a command or a report
    running: int = 0  # the mark of a command that had not ended
    exit_code: int = 0  # of the last command
    env_digests: dict[str, str] = {}  # of the variables that the host has given it
    is_lost: bool = False


class SavedRunner(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A context of a saved room: its interpreter, and its shell if that was ever used."""

    context: ContextInfo | None
    cells: int
    stream: int  # 0 if it has none
    is_lost: bool  # it was in a cell, or had died
    shell: SavedShell | None = None
    others: dict[str, "SavedRunner"] = {}  # its interpreters besides Python, by program


class HostState(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What the host knew about the processes of a saved room."""

    processes: list[SavedProcess]
    runners: list[SavedRunner]
    spare_runner: int
    injected_files: list[str] = field(name="supplied")
    placeholders: dict[str, Annotated[list[str], Meta(min_length=1)]] = {}  # that they may hold
    ran_entrypoint: bool = False  # which may have ended since


def cannot_restore(cause: str) -> SnapshotError:
    return SnapshotError(
        f"The snapshot's memory cannot be restored: {cause}.",
        "Its files still can: pass files_only=True.",
    )


def describe_mounts(mounts: Sequence[Mount]) -> list[str]:
    return [f"{mount.target}:{mount.mode}" for mount in mounts]


class Shape(Struct, frozen=True, kw_only=True):
    """What was fixed when the room's kernel started."""

    memory: int | None
    cpus: float | None
    processes: int | None
    disk: int | None
    mounts: list[str]  # TARGET:MODE
    writable_usr: bool
    preload: tuple[str, ...]
    on_disk: bool = False

    def applied_to(self, spec: RoomSpec) -> RoomSpec:
        """Gives the spec with the limits, storage and modules that the saved room had."""
        wanted = spec.limits.resolve()
        changed: dict[str, Any] = {}
        for name in FIXED_LIMITS:
            if getattr(wanted, name) != getattr(self, name):
                if getattr(spec.limits, name) is not None:
                    raise cannot_restore(f"it had another limits.{name}")
                changed[name] = getattr(self, name) or "unlimited"
        if describe_mounts(spec.mounts) != self.mounts:
            mounts = ", ".join(self.mounts) or "none"
            raise cannot_restore(f"it needs the mounts that it had ({mounts})")
        if spec.packages or spec.preload not in ((), self.preload):
            raise cannot_restore("packages= and preload= cannot be added to it")
        storage = spec.storage
        if not storage and self.on_disk != (self.disk is None or self.disk > MOST_IN_MEMORY):
            storage = "disk" if self.on_disk else "memory"
        limits = replace(spec.limits, **changed)
        return replace(spec, limits=limits, preload=self.preload, storage=storage)


class Checkpoint(Struct, frozen=True, kw_only=True):
    """The blobs of a room's memory, with what is needed to check and restore them."""

    parts: Annotated[dict[PartName, Digest], Meta(max_length=MAX_PARTS)]
    base: Contents  # what it is restored on. A room in memory has its own changes there.
    shape: Shape
    versions: dict[str, str]
    next_stream: int
    host_state: HostState = field(name="carried")
    seal: str = ""

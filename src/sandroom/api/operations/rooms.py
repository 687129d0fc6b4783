"""Operations on rooms. Each is one struct, with its result, scope and route."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from sandroom.api.operations.base import (
    MAX_COUNT,
    MAX_READ,
    Count,
    Extent,
    OnRoom,
    Operation,
    R,
    TransferId,
)
from sandroom.api.results import (
    Cell,
    ChangeReport,
    ExposedPort,
    FileDetails,
    FileEvent,
    FileInfo,
    Output,
    ProcessInfo,
    Result,
    RoomInfo,
    Usage,
    UsageSample,
    Versions,
)
from sandroom.api.specs import Function, Network, RoomSpec, Secret

AttributePrefix = Annotated[str, Meta(pattern=r"^user\.[!-~]{0,200}\Z")]
AttributeLines = Annotated[str, Meta(pattern=r"^([^=\n\x00]+=[^\n\x00]*\n)*\Z", max_length=16384)]
MAX_DESCRIBED = 1000


class OnProcess(OnRoom[R], frozen=True, kw_only=True):
    scope = "exec"
    process: str


class OnPath(OnRoom[R], frozen=True, kw_only=True):
    scope = "files"
    path: str
    user: str | None = None


class FilePart(OnPath[R], frozen=True, kw_only=True):
    """Calls that name the same `transfer` read or write one version of a file between them."""

    transfer: TransferId | None = None  # chosen by the caller
    part: Count = 0  # counts the transfer's calls. Its options are those of the first.


class Command(OnRoom[R], frozen=True, kw_only=True):
    scope = "exec"
    command: str | Annotated[list[str], Meta(min_length=1)]
    cwd: str | None = None
    env: dict[str, str] | None = None
    user: str | None = None
    timeout: float | str | None = None


class CreateRoom(Operation[RoomInfo], frozen=True, kw_only=True):
    """Start a room."""

    scope, route = "rooms", "POST /api/rooms"
    status = 201
    starts_room = True
    placement = "best_node"
    retries_on_node_loss = True
    spec: RoomSpec

    def undo(self, result: RoomInfo) -> "CloseRoom":
        return CloseRoom(room=result.id)

    def leased(self, result: RoomInfo) -> list[RoomInfo]:
        return [result]


class RunOnce(Operation[Cell], frozen=True, kw_only=True):
    """Start a room, write `files`, run either `code` or a `command`, and destroy the room."""

    scope, route = "exec", "POST /api/run"
    starts_room = True
    placement = "best_node"
    closes_own_room = True
    spec: RoomSpec
    code: str | None = None
    language: str | None = None  # JavaScript runs in an isolate, unless a wall is named
    command: str | Annotated[list[str], Meta(min_length=1)] | None = None
    stdin: bytes = b""
    files: Annotated[dict[str, bytes], Meta(max_length=1000)] = {}  # noqa: RUF012
    timeout: float | str | None = None
    inputs: dict[str, Any] | None = None  # each becomes a variable of the code
    is_tagged: bool = False  # the inputs hold tagged values


class ListRooms(Operation[list[RoomInfo]], frozen=True, kw_only=True):
    """List open rooms, oldest first."""

    scope, route = "rooms", "GET /api/rooms"
    placement = "every_node"
    is_paged = True


class SetLifetime(OnRoom[RoomInfo], frozen=True, kw_only=True):
    """Make the room close when this much time has passed, counted from now."""

    scope, route = "rooms", "PUT /api/rooms/{room}/lifetime"
    audit_event = "room.lifetime"
    changes_record = True
    wakes_room = False
    needs_programs = False
    lifetime: float | str


class RenewLease(OnRoom[None], frozen=True, kw_only=True):
    """Renew a room's lease, without waking it. The SDKs do this by themselves."""

    scope, route = "rooms", "PUT /api/rooms/{room}/lease"
    can_be_cancelled = False  # a tenant that is at its rate limit must not lose its rooms
    delays_shutdown = False


class GetRoom(OnRoom[RoomInfo], frozen=True, kw_only=True):
    """Describe a room, without waking it."""

    scope, route = "rooms", "GET /api/rooms/{room}"


class ConnectRoom(OnRoom[RoomInfo], frozen=True, kw_only=True):
    """Take a kept room over without waking it, and give a room its secrets and functions again.

    With `if_revisions`, any that has been set or revoked since then stays as it is.
    """

    scope, route = "rooms", "POST /api/rooms/{room}/connect"
    wakes_room = False
    needs_programs = False
    changes_record = True
    secrets: dict[str, Secret] = {}  # noqa: RUF012
    functions: dict[str, Function] = {}  # noqa: RUF012
    if_revisions: dict[str, Count] | None = None

    def leased(self, result: RoomInfo) -> list[RoomInfo]:
        return [result]


class ReleaseRoom(OnRoom[None], frozen=True, kw_only=True):
    """Put a kept room to disk, for any process to take. It has no route: a server shares rooms."""

    scope = "rooms"
    can_be_cancelled = False


class SleepRoom(OnRoom[None], frozen=True, kw_only=True):
    """Pause the room's processes until its next use.

    It sleeps now, or when the time `after` has passed. That time replaces any earlier one.
    """

    scope, route = "rooms", "POST /api/rooms/{room}/sleep"
    wakes_room = False
    needs_programs = False
    after: float | str | None = None
    to_disk: bool = False  # now. It gives its memory back, and a container's processes end.
    files_only: bool = False  # with `to_disk`, its processes end on every wall

    @property
    def may_store_room(self) -> bool:
        return self.to_disk


class SetLabels(OnRoom[RoomInfo], frozen=True, kw_only=True):
    """Add or change labels, or remove those that are None. The others stay."""

    scope, route = "rooms", "POST /api/rooms/{room}/labels"
    changes_record = True
    wakes_room = False
    needs_programs = False
    labels: dict[str, str | None] = {}  # noqa: RUF012


class GetUsage(OnRoom[Usage], frozen=True, kw_only=True):
    """Say what a room has used, without waking it. This still works after it has closed."""

    scope, route = "rooms", "GET /api/rooms/{room}/usage"


class ListSamples(OnRoom[list[UsageSample]], frozen=True, kw_only=True):
    """List what a room has used over time, without waking it. Older samples cover more time."""

    scope, route = "rooms", "GET /api/rooms/{room}/usage/samples"
    wakes_room = False
    needs_programs = False


class GetVersions(OnRoom[Versions], frozen=True, kw_only=True):
    """Say which kernel, runtime and image a room runs on."""

    scope, route = "rooms", "GET /api/rooms/{room}/versions"


class ForkRoom(OnRoom[RoomInfo], frozen=True, kw_only=True):
    """Start a room with this one's limits and doors, and what a snapshot of it would capture."""

    scope, route = "rooms", "POST /api/rooms/{room}/fork"
    status = 201
    starts_room = True

    def undo(self, result: RoomInfo) -> "CloseRoom":
        return CloseRoom(room=result.id)

    def leased(self, result: RoomInfo) -> list[RoomInfo]:
        return [result]


class CloseRoom(OnRoom[None], frozen=True, kw_only=True):
    """Destroy a room with its processes and files."""

    scope, route = "rooms", "DELETE /api/rooms/{room}"
    can_be_cancelled = False


class Exec(Command[Result], frozen=True, kw_only=True):
    """Run a command, and wait for it to exit."""

    route = "POST /api/rooms/{room}/exec"
    audit_event = "exec"
    stdin: bytes = b""
    stream_approvals: bool = False  # as in RunCell


class RunCell(OnRoom[Cell], frozen=True, kw_only=True):
    """Run code in the room's interpreter, which keeps its variables."""

    scope, route = "exec", "POST /api/rooms/{room}/run"
    audit_event = "run"
    code: str
    language: str | None = None  # the wall's own: Python, or JavaScript in an isolate
    timeout: float | str | None = None
    context: str | None = None  # another interpreter, which OpenContext made
    env: dict[str, str] | None = None  # for this cell only
    stream_approvals: bool = False  # its streamed output has each call that asks for approval
    stream_displays: bool = False  # its streamed output has the stream "display" too
    inputs: dict[str, Any] | None = None  # each becomes a variable
    is_tagged: bool = False  # the inputs hold tagged values


class InterruptCell(OnRoom[None], frozen=True, kw_only=True):
    """Interrupt the cell that is running, if any."""

    scope, route = "exec", "POST /api/rooms/{room}/interrupt"
    audit_event = "run.interrupt"
    context: str | None = None


class Spawn(Command[ProcessInfo], frozen=True, kw_only=True):
    """Start a command and leave it running."""

    route = "POST /api/rooms/{room}/processes"
    status = 201
    waits_freely = True
    audit_event = "process.spawn"
    pty: bool = False
    rows: Extent = 24
    columns: Extent = 80
    backpressure: bool = False

    def undo(self, result: ProcessInfo) -> "Signal":
        return Signal(room=self.room, process=result.id)


class ListProcesses(OnRoom[list[ProcessInfo]], frozen=True, kw_only=True):
    """List spawned processes, running and recently ended."""

    scope, route = "exec", "GET /api/rooms/{room}/processes"
    is_paged = True
    wakes_room = False
    detailed: bool = False  # with the `cwd` and `env` of those that are running


class ReadOutput(OnProcess[Output], frozen=True, kw_only=True):
    """Wait for output past an offset, or for the process to end."""

    route = "GET /api/rooms/{room}/processes/{process}/output"
    is_long_poll = True
    offset: Count = 0
    peek: bool = False  # a process with backpressure still waits for its own reader


class WriteInput(OnProcess[None], frozen=True, kw_only=True):
    """Write to a process's stdin, and optionally end it."""

    route = "POST /api/rooms/{room}/processes/{process}/input"
    data: bytes = b""
    end: bool = False


class Resize(OnProcess[None], frozen=True, kw_only=True):
    """Change the size of a process's terminal."""

    route = "POST /api/rooms/{room}/processes/{process}/size"
    rows: Extent
    columns: Extent


class Signal(OnProcess[None], frozen=True, kw_only=True):
    """Signal a process's group. SIGKILL reaches everything that it started."""

    route = "POST /api/rooms/{room}/processes/{process}/signal"
    audit_event = "process.signal"
    signal: Annotated[int, Meta(ge=1, le=64)] = 9


class Wait(OnProcess[Result], frozen=True, kw_only=True):
    """Wait for a process to end."""

    route = "GET /api/rooms/{room}/processes/{process}/result"
    waits_freely = True
    timeout: Annotated[float, Meta(ge=0)] | None = None


class ReadFile(FilePart[bytes], frozen=True, kw_only=True):
    """Read part of a file, or the next part of a transfer.

    A result that is shorter than `length` means that the file has ended.
    """

    route = "GET /api/rooms/{room}/files/content"
    audit_event = "file.read"
    has_large_reply = True
    offset: Count = 0
    length: Annotated[int, Meta(ge=0, le=MAX_READ)] = MAX_READ
    limit: Count = MAX_COUNT  # for all of a transfer's parts together

    @property
    def total(self) -> int:
        return self.limit if self.transfer else min(self.length, self.limit)


class WriteFile(FilePart[None], frozen=True, kw_only=True):
    """Write or append to a file, whole or not at all, making its folders."""

    route = "PUT /api/rooms/{room}/files/content"
    audit_event = "file.write"
    has_raw_body = True
    data: bytes
    append: bool = False
    mode: Annotated[int, Meta(ge=0, le=0o777)] | None = None
    keep_mode: bool = False  # `mode` is for a new file, and can only make an old one executable
    more: bool = False  # the transfer has further parts, and the file changes with the last
    # The extended attributes whose names start with this are replaced by `attributes`.
    attribute_prefix: AttributePrefix | None = None
    attributes: AttributeLines = ""  # NAME=VALUE and a newline for each, without the prefix


class ListFiles(OnPath[list[FileInfo]], frozen=True, kw_only=True):
    """List a folder, sorted by name."""

    route = "GET /api/rooms/{room}/files"
    is_paged = True
    recursive: bool = False


class Stat(OnPath[FileInfo], frozen=True, kw_only=True):
    """Describe a path, without following a final symlink."""

    route = "GET /api/rooms/{room}/files/stat"


class DescribeFiles(OnRoom[list[FileDetails]], frozen=True, kw_only=True):
    """Describe paths with owners' names and extended attributes, leaving out any that fail."""

    scope, route = "files", "POST /api/rooms/{room}/files/details"
    paths: Annotated[list[str], Meta(min_length=1, max_length=MAX_DESCRIBED)]
    user: str | None = None
    attribute_prefix: AttributePrefix = "user."

    @property
    def runs_on_full_disk(self) -> bool:
        return True


class MakeFolder(OnPath[None], frozen=True, kw_only=True):
    """Make a folder and its parents."""

    route = "POST /api/rooms/{room}/files/folder"
    audit_event = "file.mkdir"


class MakeLink(OnPath[None], frozen=True, kw_only=True):
    """Make a symlink."""

    route = "POST /api/rooms/{room}/files/link"
    audit_event = "file.link"
    target: str
    replace: bool = False  # a file, a symlink or an empty folder that is there


class Move(OnPath[None], frozen=True, kw_only=True):
    """Rename a file or folder."""

    route = "POST /api/rooms/{room}/files/move"
    audit_event = "file.move"
    destination: str


class Remove(OnPath[None], frozen=True, kw_only=True):
    """Remove a file or folder."""

    route = "DELETE /api/rooms/{room}/files"
    audit_event = "file.remove"
    recursive: bool = True


class StartWatch(OnPath[str], frozen=True, kw_only=True):
    """Begin watching a folder, and give the watch's id."""

    route = "POST /api/rooms/{room}/watches"
    recursive: bool = True
    detailed: bool = False  # a move away is no deletion, and a change of mode or owner is reported

    def undo(self, result: str) -> "StopWatch":
        return StopWatch(room=self.room, watch=result)


class ReadWatch(OnRoom[list[FileEvent]], frozen=True, kw_only=True):
    """Wait for changes. The list is empty after a timeout, or once the watch is stopped."""

    scope, route = "files", "GET /api/rooms/{room}/watches/{watch}"
    delays_shutdown = False
    waits_freely = True
    watch: str
    timeout: Annotated[float, Meta(ge=0)] | None = None


class StopWatch(OnRoom[None], frozen=True, kw_only=True):
    """End a watch."""

    scope, route = "files", "DELETE /api/rooms/{room}/watches/{watch}"
    wakes_room = False
    needs_programs = False
    watch: str


class SetNetwork(OnRoom[None], frozen=True, kw_only=True):
    """Replace the room's network rules, and cut connections that they no longer allow."""

    scope, route = "doors", "PUT /api/rooms/{room}/network"
    audit_event = "network.changed"
    pins_instance = changes_record = True
    needs_programs = False
    network: Network
    extend: bool = False  # add to the room's rules, and keep the budgets that this does not state


class SetSecret(OnRoom[None], frozen=True, kw_only=True):
    """Add or rotate a secret, or revoke it with None."""

    scope, route = "doors", "PUT /api/rooms/{room}/secrets/{name}"
    changes_record = True
    wakes_room = False
    needs_programs = False
    name: str
    secret: Secret | None


class Expose(OnRoom[str], frozen=True, kw_only=True):
    """Give a URL on the host's loopback that reaches a port of the room."""

    scope, route = "doors", "PUT /api/rooms/{room}/ports/{port}"
    audit_event = "port.expose"
    changes_record = True
    port: Extent

    @property
    def exposes_ports(self) -> bool:
        return True


class ListPorts(OnRoom[list[ExposedPort]], frozen=True, kw_only=True):
    """List the exposed ports with their URLs, without waking the room."""

    scope, route = "doors", "GET /api/rooms/{room}/ports"
    wakes_room = False
    needs_programs = False


class Unexpose(OnRoom[None], frozen=True, kw_only=True):
    """Shut an exposed port and its connections."""

    scope, route = "doors", "DELETE /api/rooms/{room}/ports/{port}"
    audit_event = "port.unexpose"
    changes_record = True
    port: Extent


class ReadChanges(OnRoom[ChangeReport], frozen=True, kw_only=True):
    """Capture what the room changed in a copy-on-write mount."""

    scope, route = "doors", "POST /api/rooms/{room}/changes"
    audit_event = "mount.changes"
    target: str | None = None


class SettleChanges(OnRoom[None], frozen=True, kw_only=True):
    """Apply captured changes to the host, or drop them from the room."""

    scope, route = "doors", "POST /api/rooms/{room}/changes/{changes}"
    pins_instance = changes_record = True
    changes: str
    action: Literal["apply", "drop"]

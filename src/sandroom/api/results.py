"""What operations give back."""

import codecs
from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

StoppedBy = Literal["timeout", "memory", "host_memory", "disk", "gas", "approval"]
State = Literal["running", "sleeping", "closed"]
FileType = Literal["file", "directory", "symlink", "other"]
FileEventType = Literal["created", "modified", "deleted", "moved", "attributes"]
StreamName = Literal["stdout", "stderr"]
CellEventType = Literal["stdout", "stderr", "display", "result", "update", "clear"]
Outcome = Literal["pending", "completed", "refused", "unknown"]


class Denial(Struct, frozen=True):
    """A lookup, connection or request that the room's network refused."""

    target: str
    reason: str
    rule: str | None = None  # the rule that would allow it, if one could

    def __str__(self) -> str:
        return self.reason + (f" The missing rule is '{self.rule}'." if self.rule else "")


def describe_denials(denials: Sequence[Denial]) -> str:
    """Explains denials to a model, which sees only a command's output and cannot open a door."""
    lines = list(dict.fromkeys(f"sandroom: {denial}\n" for denial in denials))
    if any(denial.rule for denial in denials):
        lines.append(
            "sandroom: Only whoever started the room can add a rule, with --allow or "
            "Network(allow=[...]). --registries or registries=True opens the package indexes.\n"
        )
    return "".join(lines)


def describe_stop(stopped_by: StoppedBy) -> str:
    """Completes "It was stopped ..."."""
    if stopped_by == "host_memory":
        return "because the host ran out of memory, and not by a limit of its own"
    return f"by limits.{stopped_by}"


class Result(Struct, frozen=True, kw_only=True):
    """What a command did. A death by signal N is exit code 128 + N."""

    exit_code: int
    stdout_bytes: bytes = b""
    stderr_bytes: bytes = b""
    truncated: bool = False
    stopped_by: StoppedBy | None = None
    seconds: float = 0
    denials: list[Denial] = []  # up to 20 distinct ones, of any process of the room meanwhile

    @property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")

    @property
    def ok(self) -> bool:
        return self.exit_code == 0 and self.stopped_by is None


class CellError(Struct, frozen=True):
    name: str
    message: str
    traceback: str


class CellEvent(Struct, frozen=True):
    """One output of a cell: printed text, a MIME bundle, or a change to what it has shown."""

    type: CellEventType
    text: str = ""  # of stdout or stderr
    data: dict[str, Any] = {}  # by MIME type
    display_id: str | None = None  # an update replaces the displays that have its id
    wait: bool = False  # a clear takes effect only with the next output


class Span(Struct, frozen=True):
    """A range of the bytes of a cell's stdout or stderr, or else of its `outputs`.

    A result with an empty range has only the cell's `text`.
    """

    type: CellEventType
    start: int
    end: int


class PendingCall(Struct, frozen=True, kw_only=True):
    """A call to a host function that waits for approval."""

    id: str
    name: str
    arguments: dict[str, Any]  # as JSON data, by parameter. The call runs on a copy of its own.
    created: float
    room: str = ""  # empty for an Isolate


class Cell(Result, frozen=True, kw_only=True):
    """What a piece of code did. Binary entries of `outputs`, such as image/png, are base64."""

    value: Any = None
    value_omitted: str | None = None  # why `value` is None, though there was a last expression
    text: str | None = None
    outputs: list[dict[str, Any]] = []
    error: CellError | None = None
    state_lost: bool = False
    gas_used: int | None = None
    pending: list[PendingCall] = []  # if it was stopped by "approval"
    order: list[Span] | None = None  # None stands for stdout, stderr, the outputs and the text
    background: list[CellEvent] = []  # from the threads and processes that earlier cells left

    @property
    def events(self) -> list[CellEvent]:
        """The outputs in the order in which they were made, as a notebook shows them at the end."""
        order = self.order
        if order is None:
            order = [
                Span("stdout", 0, len(self.stdout_bytes)),
                Span("stderr", 0, len(self.stderr_bytes)),
                *(Span("display", n, n + 1) for n in range(len(self.outputs))),
                Span("result", 0, 0),
            ]
        printed = {"stdout": self.stdout_bytes, "stderr": self.stderr_bytes}
        decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in printed}
        events = []
        for span in order:
            if (data := printed.get(span.type)) is not None:
                piece, is_last = data[span.start : span.end], span.end == len(data)
                if text := decoders[span.type].decode(piece, is_last):
                    events.append(CellEvent(span.type, text))
            elif span.start < span.end:
                events.append(CellEvent(span.type, data=self.outputs[span.start]))
            elif self.text is not None:
                events.append(CellEvent(span.type, data={"text/plain": self.text}))
        return events


class Enforced(Struct, frozen=True, kw_only=True):
    """What really holds for a room. A limit that does not hold is None."""

    wall: str
    memory: int | None
    cpus: float | None
    processes: int | None
    disk: int | None
    output: int | None
    timeout: float | None
    idle: float | None
    lifetime: float | None
    gas: int | None = None
    mechanisms: dict[str, str]  # what upholds each protection
    root_user: bool  # whether user="root" works
    warnings: tuple[str, ...]


class Snapshot(Struct, frozen=True, kw_only=True):
    """A room's saved state. `omits` names what a room that starts from it does not get."""

    id: str
    owner: str
    room: str
    wall: str
    created: float
    expires: float | None
    size: int  # with the layers that it shares with others
    captures: tuple[str, ...]
    omits: tuple[str, ...]
    name: str | None = None  # if it was taken through E2B's API with one


class Usage(Struct, frozen=True, kw_only=True):
    """Sizes are bytes. Memory includes the room's files, unless they are on disk."""

    cpu_seconds: float
    memory_seconds: float  # bytes times seconds, while awake
    awake_seconds: float
    peak_memory: int
    disk_bytes: int  # in use now
    network_sent: int
    network_received: int

    @property
    def network_bytes(self) -> int:
        return self.network_sent + self.network_received


class UsageSample(Struct, frozen=True, kw_only=True):
    """What a room used in the stretch that ends at `time`."""

    time: float
    cpus: float  # how many were busy, on average
    memory: int  # the most that was read, as is `disk_bytes`
    disk_bytes: int


class Versions(Struct, frozen=True, kw_only=True):
    """What a room runs on."""

    parts: dict[str, str]  # by name: a version, or a digest
    host: str  # equal for two processes that share a kernel, a loopback and files


class RoomInfo(Struct, frozen=True, kw_only=True):
    id: str
    state: State
    enforced: Enforced
    origin: Snapshot | None  # what it was restored or forked from
    created: float
    expires: float | None
    labels: dict[str, str]
    doors: dict[str, Any]  # those that are open, and what it started from; never a secret's value
    kept: bool = False  # it was made with keep=True
    lease: float | None = None  # in seconds
    revisions: dict[str, int] = {}  # how often each secret or host function was set or revoked


class ProcessInfo(Struct, frozen=True):
    id: str
    pid: int  # as the room sees it
    command: str | list[str]
    exit_code: int | None
    cwd: str | None = None  # this and `env` are as it was started, in a `detailed` list
    env: dict[str, str] | None = None
    pty: bool = False
    output_end: int = 0  # the offset at which its next output will be


class ExposedPort(Struct, frozen=True):
    port: int
    url: str  # as `expose` gave it


class Output(Struct, frozen=True):
    """A stretch of a process's output. `offset` is where to read next."""

    pieces: list[tuple[StreamName, bytes]]
    offset: int
    ended: bool


class FileInfo(Struct, frozen=True, kw_only=True):
    name: str  # relative to the folder that was listed
    path: str
    type: FileType
    size: int
    mode: int
    modified: float
    uid: int
    gid: int
    target: str | None  # of a symlink

    @property
    def is_closed_folder(self) -> bool:
        """A recursive listing leaves out what is in such a folder."""
        return self.type == "directory" and self.mode & 0o500 != 0o500


class LinkEnd(Struct, frozen=True):
    """Where a symlink leads, through any others."""

    path: str
    type: FileType
    mode: int


class FileDetails(FileInfo, frozen=True, kw_only=True):
    owner: str  # the number, if the room has no name for it
    group: str
    link_end: LinkEnd | None  # None for a symlink that leads nowhere, too
    attributes: dict[str, str]  # the extended ones that are UTF-8, without the prefix


class FileEvent(Struct, frozen=True):
    type: FileEventType  # only a `detailed` watch has the last two
    name: str
    path: str


class FileChange(Struct, frozen=True):
    path: str  # relative to the mount
    type: Literal["added", "modified", "deleted"]


class ChangeReport(Struct, frozen=True):
    id: str
    files: list[FileChange]
    diff: str
    skipped: list[str]  # symlinks that lead out of the mount, which are never applied


class Event(Struct, frozen=True):
    """A line of the audit log."""

    time: float
    tenant: str
    room: str
    type: str
    detail: dict[str, Any]
    room_name: str = ""  # from the room's labels


class ClosedRoom(Struct, frozen=True, kw_only=True):
    """What the audit log has of a room that has ended."""

    id: str
    name: str
    labels: dict[str, str]  # as they were last, without Sandroom's own
    wall: str | None  # this and `created` are None if its start is past retention
    doors: dict[str, Any]  # as at its start
    created: float | None
    closed: float
    reason: str
    lost: bool  # its process or node ended first
    usage: Usage | None

    @property
    def time(self) -> float:
        return self.closed


class Action(Struct, frozen=True):
    """Something that a room did to the outside world, and how it ended."""

    id: str
    time: float
    tenant: str
    room: str
    kind: str  # request, tunnel (not inspected), lookup (of a denied name), function or approval
    target: str
    outcome: Outcome
    reconciled: bool = False
    note: str = ""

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
    """A lookup, connection or request that the room's network refused.

    Attributes:
        target: What the room tried to reach.
        reason: Why it was refused.
        rule: The network rule that would allow it, or `None` if no rule could.
    """

    target: str
    reason: str
    rule: str | None = None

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
    """What a command did.

    Attributes:
        exit_code: Its exit code. That is 128 + N if signal N killed it, and 127 if the program was
            not found.
        stdout_bytes, stderr_bytes: Its output, exactly as it was written.
        truncated: Whether output past `limits.output` was dropped.
        stopped_by: The limit that stopped it, if one did. `"host_memory"` means that the host ran
            out of memory, and `"approval"` that an isolate's cell waits for an answer.
        seconds: How long it took.
        denials: What the network refused to any process of the room meanwhile, up to 20 distinct
            ones.
    """

    exit_code: int
    stdout_bytes: bytes = b""
    stderr_bytes: bytes = b""
    truncated: bool = False
    stopped_by: StoppedBy | None = None
    seconds: float = 0
    denials: list[Denial] = []

    @property
    def stdout(self) -> str:
        """Its standard output as text. Bytes that are not UTF-8 are replaced."""
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        """Its standard error as text. Bytes that are not UTF-8 are replaced."""
        return self.stderr_bytes.decode(errors="replace")

    @property
    def ok(self) -> bool:
        """Whether it exited with 0, and nothing stopped it."""
        return self.exit_code == 0 and self.stopped_by is None


class CellError(Struct, frozen=True):
    """An exception that a cell did not catch.

    Attributes:
        name: The exception's type, such as `"ValueError"`.
        message: Its message.
        traceback: Its traceback, with the cell's own line numbers.
    """

    name: str
    message: str
    traceback: str


class CellEvent(Struct, frozen=True):
    """One output of a cell: printed text, a display, or a change to an earlier display.

    Attributes:
        type: What it is. A `"result"` is the last expression, an `"update"` replaces earlier
            displays, and a `"clear"` removes the output so far.
        text: The printed text, for `"stdout"` and `"stderr"`.
        data: What to display, by MIME type.
        display_id: An update replaces the displays that have this id.
        wait: Whether a clear takes effect only with the next output.
    """

    type: CellEventType
    text: str = ""
    data: dict[str, Any] = {}
    display_id: str | None = None
    wait: bool = False


class Span(Struct, frozen=True):
    """A range of the bytes of a cell's stdout or stderr, or else of its `outputs`.

    A result with an empty range has only the cell's `text`.
    """

    type: CellEventType
    start: int
    end: int


class PendingCall(Struct, frozen=True, kw_only=True):
    """A call to a host function that waits for approval.

    Attributes:
        id: The id with which to approve or deny it.
        name: The function's name.
        arguments: Its arguments as JSON data, by parameter. Changing them does not change the call.
        created: When the code made the call, as a Unix time.
        room: The id of its room. It is empty for an `Isolate`.
    """

    id: str
    name: str
    arguments: dict[str, Any]
    created: float
    room: str = ""


class Cell(Result, frozen=True, kw_only=True):
    """What a piece of code did. It also has everything that a `Result` has.

    Attributes:
        value: The value of the last expression, if that is plain data such as numbers, text, dates,
            lists and dicts. Otherwise it is `None`.
        value_omitted: Why `value` is `None`, if there was a last expression.
        text: The last expression as the language's prompt would show it.
        outputs: Displays and figures, each as a dict from MIME type to data. Binary data, such as
            `image/png`, is base64.
        error: The exception that ended the code, if any.
        state_lost: Whether the interpreter ended during or before this cell, and its variables were
            lost.
        gas_used: The steps of work that it took, in an isolate.
        pending: The calls that it waits for, if `stopped_by` is `"approval"`.
        background: Output from threads and processes that earlier cells left running.
    """

    value: Any = None
    value_omitted: str | None = None
    text: str | None = None
    outputs: list[dict[str, Any]] = []
    error: CellError | None = None
    state_lost: bool = False
    gas_used: int | None = None
    pending: list[PendingCall] = []
    order: list[Span] | None = None  # None stands for stdout, stderr, the outputs and the text
    background: list[CellEvent] = []

    @property
    def events(self) -> list[CellEvent]:
        """All of its outputs in order, as a notebook shows them once the cell has ended."""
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
    """The limits and protections that really hold for a room.

    A limit that does not hold is `None`.

    Attributes:
        wall: The wall that isolates the room.
        memory, disk, output: Those limits, in bytes.
        cpus: The limit on CPU time, in cores.
        processes: The limit on processes and threads.
        timeout, idle, lifetime: Those limits, in seconds.
        gas: An isolate's limit on the steps of each cell.
        mechanisms: What enforces each protection on this machine, such as a cgroup.
        root_user: Whether `user="root"` works in the room.
        warnings: The default protections that do not hold in full here.
    """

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
    mechanisms: dict[str, str]
    root_user: bool
    warnings: tuple[str, ...]


class Snapshot(Struct, frozen=True, kw_only=True):
    """A room's saved state, from which new rooms can start.

    Attributes:
        id: The id to pass as `Room(snapshot=...)`.
        owner: The tenant that it belongs to.
        room: The id of the room that it was taken from.
        wall: That room's wall.
        created: When it was taken, as a Unix time.
        expires: When it will be removed, as a Unix time, or `None` for never.
        size: Its size in bytes, including layers that it shares with other snapshots.
        captures: What it holds, such as `"files"`.
        omits: What a room that starts from it does not get.
        name: Its name, if it was given one through E2B's API.
    """

    id: str
    owner: str
    room: str
    wall: str
    created: float
    expires: float | None
    size: int
    captures: tuple[str, ...]
    omits: tuple[str, ...]
    name: str | None = None


class Usage(Struct, frozen=True, kw_only=True):
    """What a room has used since it started.

    Memory includes the room's files, unless they are on disk.

    Attributes:
        cpu_seconds: The CPU time of all its processes.
        memory_seconds: Its memory in bytes, multiplied by the seconds for which it was held while
            awake.
        awake_seconds: The time for which it was not asleep.
        peak_memory: The most memory that it has held, in bytes.
        disk_bytes: What its files take now.
        network_sent, network_received: The bytes that it has sent and received.
    """

    cpu_seconds: float
    memory_seconds: float
    awake_seconds: float
    peak_memory: int
    disk_bytes: int
    network_sent: int
    network_received: int

    @property
    def network_bytes(self) -> int:
        """The bytes that it has sent and received, together."""
        return self.network_sent + self.network_received


class UsageSample(Struct, frozen=True, kw_only=True):
    """What a room used in the stretch that ends at `time`."""

    time: float
    cpus: float  # how many were busy, on average
    memory: int  # the most that was read, as is `disk_bytes`
    disk_bytes: int


class Versions(Struct, frozen=True, kw_only=True):
    """The versions of what a room runs on.

    Attributes:
        parts: A version or a digest for each part, such as the kernel and the image.
        host: An id of the machine. It is equal for two processes that share a kernel, a loopback
            and files.
    """

    parts: dict[str, str]
    host: str


class RoomInfo(Struct, frozen=True, kw_only=True):
    """A description of a room.

    Attributes:
        id: The id that `Room.connect` takes.
        state: Whether it is running, asleep or closed.
        enforced: The limits and protections that hold for it.
        origin: The snapshot that it was restored or forked from, if any.
        created: When it started, as a Unix time.
        expires: When its lifetime ends, as a Unix time, or `None` for never.
        labels: The labels that it was given.
        doors: What it started from and what it may reach, such as its image, mounts and network
            rules. A secret's value is never included.
        kept: Whether it was made with `keep=True`.
        lease: Its lease in seconds, if it has one.
        revisions: How often each secret or host function has been set or revoked.
    """

    id: str
    state: State
    enforced: Enforced
    origin: Snapshot | None
    created: float
    expires: float | None
    labels: dict[str, str]
    doors: dict[str, Any]
    kept: bool = False
    lease: float | None = None
    revisions: dict[str, int] = {}


class ProcessInfo(Struct, frozen=True):
    """A description of a spawned process.

    Attributes:
        id: The id that `Room.attach` takes.
        pid: Its process id, as the room sees it.
        command: The command that it was started with.
        exit_code: Its exit code, or `None` while it runs.
        cwd, env: The folder and variables that it was started with. Only a `detailed` list over
            REST or RPC has them.
        pty: Whether it has a terminal.
        output_end: How many bytes of output it has written.
    """

    id: str
    pid: int
    command: str | list[str]
    exit_code: int | None
    cwd: str | None = None
    env: dict[str, str] | None = None
    pty: bool = False
    output_end: int = 0


class ExposedPort(Struct, frozen=True):
    port: int
    url: str  # as `expose` gave it


class Output(Struct, frozen=True):
    """A part of a process's output.

    Attributes:
        pieces: Pairs of `"stdout"` or `"stderr"` and bytes, in order of arrival.
        offset: The offset from which to read next.
        ended: Whether the process has ended, and there is no more to read.
    """

    pieces: list[tuple[StreamName, bytes]]
    offset: int
    ended: bool


class FileInfo(Struct, frozen=True, kw_only=True):
    """A description of a file, folder or symlink in a room.

    Attributes:
        name: Its path relative to the folder that was listed.
        path: Its absolute path in the room.
        type: What kind of entry it is.
        size: Its size in bytes.
        mode: Its permission bits, such as `0o644`.
        modified: When it last changed, as a Unix time.
        uid, gid: The ids of its owner and group, as the room sees them.
        target: Where it points, if it is a symlink.
    """

    name: str
    path: str
    type: FileType
    size: int
    mode: int
    modified: float
    uid: int
    gid: int
    target: str | None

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
    """A change in a watched folder.

    Attributes:
        type: What happened. Only a `detailed` watch over REST or RPC reports `"moved"` and
            `"attributes"`.
        name: The path relative to the watched folder.
        path: The absolute path in the room.
    """

    type: FileEventType
    name: str
    path: str


class FileChange(Struct, frozen=True):
    """A file that a room changed in a copy-on-write mount.

    Attributes:
        path: Its path relative to the mount.
        type: What happened to it.
    """

    path: str
    type: Literal["added", "modified", "deleted"]


class ChangeReport(Struct, frozen=True):
    id: str
    files: list[FileChange]
    diff: str
    skipped: list[str]  # symlinks that lead out of the mount, which are never applied


class Event(Struct, frozen=True):
    """An entry of the audit log.

    Attributes:
        time: When it happened, as a Unix time.
        tenant: Whose room it was. Without a server, that is `"local"`.
        room: The room's id.
        type: What happened, such as `"exec"` or `"network.denied"`.
        detail: The facts that go with that type, such as the command or the host.
        room_name: The room's name, which comes from its labels.
    """

    time: float
    tenant: str
    room: str
    type: str
    detail: dict[str, Any]
    room_name: str = ""


class ClosedRoom(Struct, frozen=True, kw_only=True):
    """What the audit log has of a room that has closed.

    Attributes:
        id: The room's id.
        name: Its name, which comes from its labels.
        labels: Its labels as they last were.
        wall: Its wall, or `None` if the log no longer has its start.
        doors: What it started from, and what it could reach at its start.
        created: When it started, as a Unix time, or `None` if the log no longer has that.
        closed: When it closed, as a Unix time.
        reason: Why it closed.
        lost: Whether the process or node that held it ended first.
        usage: What it used, if that is known.
    """

    id: str
    name: str
    labels: dict[str, str]
    wall: str | None
    doors: dict[str, Any]
    created: float | None
    closed: float
    reason: str
    lost: bool
    usage: Usage | None

    @property
    def time(self) -> float:
        return self.closed


class Action(Struct, frozen=True):
    """An entry of the ledger: something that a room did to the outside world.

    Attributes:
        id: The id that `reconcile` takes.
        time: When it began, as a Unix time.
        tenant: Whose room it was.
        room: The room's id.
        kind: `"request"`, `"tunnel"` for a connection that was not inspected, `"lookup"` for a name
            that was denied, `"function"` or `"approval"`.
        target: The request, host or function that it concerned.
        outcome: How it ended. `"refused"` means that nothing was sent, and `"unknown"` that it was
            sent and no answer came.
        reconciled: Whether someone has looked into an unknown outcome.
        note: What they found, or the details of an approval.
    """

    id: str
    time: float
    tenant: str
    room: str
    kind: str
    target: str
    outcome: Outcome
    reconciled: bool = False
    note: str = ""

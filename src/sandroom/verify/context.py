"""What a check is written with: its registration, its resources and its assertions."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, Unpack, cast

from msgspec.structs import replace

from sandroom.api.errors import SandroomError
from sandroom.api.limits import Limits
from sandroom.api.results import Snapshot
from sandroom.api.settings import printable
from sandroom.api.specs import Secret
from sandroom.sdk import audit
from sandroom.sdk.handles.compose import Compose
from sandroom.sdk.handles.room import Room
from sandroom.sdk.handles.room_options import RoomOptions
from sandroom.sdk.snapshots import remove_snapshot
from sandroom.verify.listeners import Listener, listening, nonce
from sandroom.verify.report import RequirementName
from sandroom.verify.subject import Subject
from sandroom.walls.catalog import WALLS

T = TypeVar("T")
# The sets of walls that a check can apply to.
LINUX = tuple(name for name, wall in WALLS.items() if wall.runs_programs)
SHARED_KERNEL = tuple(name for name, wall in WALLS.items() if wall.shares_kernel)
OWN_KERNEL = tuple(name for name, wall in WALLS.items() if wall.own_kernel)
HAS_DISKS = tuple(name for name, wall in WALLS.items() if wall.has_disks)
COUNTS_GAS = tuple(name for name, wall in WALLS.items() if wall.counts_gas)
TIMEOUT = 60
_MAX_EVIDENCE_LENGTH = 400
_NOT_HERE = (
    "The rooms are on another host, or in other namespaces, than the verifier's {}. "
    "Run verify there."
)


class Failed(Exception):
    """A protection did not hold."""


class Unverified(Exception):
    """The check could show nothing either way."""


class Probe(NamedTuple):
    """The definition of one check. `walls` has the names of the walls that it applies to."""

    id: str
    fixture: str
    requirement: RequirementName
    walls: tuple[str, ...]
    embedded_only: bool
    function: Callable[["CheckContext"], None]

    @property
    def promise(self) -> str:
        return " ".join((self.function.__doc__ or "").split())


class Fixture:
    """A named group of checks, which by default count towards one requirement."""

    def __init__(self, name: str, requirement: RequirementName) -> None:
        self.name = name
        self.probes: list[Probe] = []
        self._requirement = requirement

    def check(
        self,
        id: str,
        walls: tuple[str, ...] = tuple(WALLS),
        *,
        requirement: RequirementName | None = None,
        embedded_only: bool = False,
    ) -> Callable[[Callable[["CheckContext"], None]], None]:
        """Registers a function as a check. The report shows its docstring as the promise."""
        requirement = requirement or self._requirement
        return lambda function: self.probes.append(
            Probe(id, self.name, requirement, walls, embedded_only, function)
        )


def until(condition: Callable[[], T], timeout: float = TIMEOUT) -> T:
    """Polls the condition, and returns its first true value, or its last at the timeout."""
    deadline = time.monotonic() + timeout
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.03)
    return value


def _ignoring_errors(clean_up: Callable[[], object]) -> None:
    with suppress(SandroomError):
        clean_up()


class CheckContext(ExitStack):
    """Gives one check its rooms, listeners and files, and collects its evidence.

    All that it gave out is removed when it closes.
    """

    def __init__(self, subject: Subject) -> None:
        super().__init__()
        self.subject = subject
        self.client = subject.client
        self.wall = subject.capabilities
        self.evidence: list[str] = []
        self.held: list[str] = []  # the expectations that were met
        self.controls: list[str] = []

    def note(self, what: str, *seen: object) -> str:
        """Adds a line to the evidence, with secrets masked, and returns that line."""
        shown = ", ".join(map(repr, seen))
        for value in self.subject.secrets:
            shown = shown.replace(value, "[the secret]")
        self.evidence.append(printable(f"{what}: {shown[:_MAX_EVIDENCE_LENGTH]}" if seen else what))
        return self.evidence[-1]

    def expect(self, held: object, what: str, *seen: object) -> None:
        """Asserts that a protection held. If it did not, the check has failed."""
        if not held:
            raise Failed(self.note(f"Not true: {what}", *seen))
        self.note(f"True: {what}", *seen)
        self.held.append(what)

    def control(self, held: object, what: str, *seen: object) -> None:
        """Asserts that the probe itself works. If it does not, the check is unverified.

        Without a control, a refusal might only mean that the probe is broken.
        """
        if not held:
            raise Unverified(self.note(f"The control did not show that {what}", *seen))
        self.note(f"Control: {what}", *seen)
        self.controls.append(what)

    def need_same_host(self, what: str) -> None:
        if not self.subject.is_here:
            raise Unverified(_NOT_HERE.format(what))

    def limits(self, **limits: Any) -> Limits:
        return replace(self.subject.options.get("limits") or Limits(), **limits)

    def room(self, *, doors: bool = False, **more: Unpack[RoomOptions]) -> Room:
        """Starts a room under the policy, with its doors only if asked. `more` adds options."""
        options = cast(dict[str, Any], self.subject.room_options(doors=doors))
        for name, value in cast(dict[str, Any], more).items():
            existing = options.get(name)
            if isinstance(existing, dict):
                value = existing | value
            elif isinstance(existing, list):
                value = [*existing, *value]
            options[name] = value
        if "snapshot" in options:
            options = {k: v for k, v in options.items() if k not in ("image", "packages")}
        return self.keep(Room(**options))

    def stack(
        self,
        services: Mapping[str, dict[str, Any]],
        networks: Mapping[str, object] | None = None,
        **options: Any,
    ) -> Compose:
        """Starts compose services on the host's system. Each may use the volume `data`."""
        project = {
            "name": "verify",
            "services": {name: {"image": "host"} | keys for name, keys in services.items()},
            "networks": networks or {},
            "volumes": {"data": None},
        }
        options |= {"wall": self.wall.name, "client": self.client, "labels": {"made-by": "verify"}}
        return self.enter_context(Compose(project, **options))

    def keep(self, room: Room) -> Room:
        """Closes the room when the check ends, and lists it for the checks of the audit log."""
        self.subject.rooms.append(room.id)
        self.callback(_ignoring_errors, room.close)
        return room

    def reconcile(self, room_id: str) -> None:
        """Settles the actions that the check cut short, so that nobody has to look into them."""
        note = "interrupted on purpose by sandroom verify"
        for action in audit.actions(room=room_id, outcome="unknown", client=self.client):
            audit.reconcile(action.id, note, client=self.client)

    def snapshot(self, room: Room) -> Snapshot:
        taken = room.snapshot(expires_in="1h")
        self.callback(_ignoring_errors, lambda: remove_snapshot(taken, client=self.client))
        return taken

    def listener(self) -> Listener:
        self.need_same_host("listeners")  # on another host, the port would be someone else's
        return self.enter_context(listening())

    def folder(self) -> Path:
        """Makes a host folder that anyone may read, so that only a wall keeps a room out."""
        path = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="sandroom-verify-")))
        path.chmod(0o755)
        return path

    def canary(self) -> tuple[Path, str]:
        """Makes a host file with random text, and returns its path and that text."""
        self.need_same_host("canary files")
        path, text = self.folder() / "canary", nonce()
        path.write_text(text)
        path.chmod(0o644)
        return path, text

    def secret(self, *hosts: str) -> Secret:
        value = f"throw-away-{nonce()}"
        self.subject.secrets.append(value)
        return Secret(value, hosts)

    def pick(self, python: T, javascript: T) -> T:
        """Returns the argument that is for the language of the wall's cells."""
        return javascript if self.wall.language == "javascript" else python

    def ask(self, room: Room, python: str, javascript: str = "") -> Any:
        """Runs a cell in the wall's language, and returns its value."""
        cell = room.run(self.pick(python, javascript), timeout=TIMEOUT)
        if not cell.ok:
            cause = cell.stopped_by or (cell.error and cell.error.message) or cell.stderr
            raise Unverified(self.note("A probe did not run", cause))
        return cell.value

    def on_host(self, python: str) -> str:
        """Runs a probe with no wall around it, and returns what it printed."""
        command = [sys.executable, "-I", "-c", python]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()

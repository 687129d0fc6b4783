"""What `sandroom verify` finds. As JSON it is a stored format."""

from typing import Any, Literal, get_args

from msgspec import Struct

from sandroom.walls.capabilities import Capabilities

Status = Literal["verified", "failed", "unverified"]
Decision = Literal["fit", "unresolved", "blocked"]
RequirementName = Literal[
    "isolation",
    "network_and_secrets",
    "workload_support",
    "lifecycle_and_persistence",
    "observability",
    "performance_and_cost",
]
REQUIREMENTS: tuple[RequirementName, ...] = get_args(RequirementName)
METHOD = "The method follows DN-SF v1.0 (Decentralised News, Heath Muchena, October 2026)."
NOTICE = (
    "This is no certification. It shows what these probes met, on this installation, at this "
    "time, and cannot show that no other way through a wall exists."
)


def kernel_note(wall: Capabilities) -> str:
    if wall.shares_kernel:
        return (
            "The kernel is shared with the host and its other rooms, so a flaw in it can break "
            "this wall. Between strangers, use a wall with a kernel of its own."
        )
    if wall.own_kernel:
        return "Each room has a kernel of its own."
    return "Code runs in WebAssembly, inside the host's process, and makes no system calls."


class Check(Struct, frozen=True, kw_only=True):
    id: str
    fixture: str
    requirement: RequirementName
    promise: str
    status: Status
    reason: str
    control: str  # what showed that the probe can succeed; empty if nothing did
    evidence: list[str] = []  # what was seen, in order
    seconds: float = 0


class Requirement(Struct, frozen=True, kw_only=True):
    evidence: Status = "unverified"
    required: bool = True
    justification: str = ""  # of not requiring it
    reason: str = ""


class WallReport(Struct, frozen=True, kw_only=True):
    decision: Decision
    coverage: float
    requirements: dict[RequirementName, Requirement]
    checks: list[Check]
    kernel: str = ""  # whether rooms share the host's, which no check or decision changes
    doors: dict[str, str] = {}  # each door, and how the policy leaves it
    enforced: dict[str, Any] = {}
    versions: dict[str, str] = {}  # the report is stale once one of these differs
    latency: dict[str, list[float]] = {}  # samples, in seconds


class Report(Struct, frozen=True, kw_only=True):
    format: Literal[1] = 1
    created: float
    server: str | None = None
    policy: str | None = None  # the file's path
    workload: str = ""  # a name, or the file's path
    walls: dict[str, WallReport]
    unavailable: dict[str, str] = {}  # wall: the cause and the remedy
    method: str = METHOD
    notice: str = NOTICE

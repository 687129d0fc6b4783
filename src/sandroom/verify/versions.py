"""Records the versions that a report depends on, and finds which have changed since."""

import hashlib
import os
from pathlib import Path

from msgspec.structs import asdict

from sandroom.api.errors import InvalidRequestError, SandroomError
from sandroom.sdk.handles.room import Room
from sandroom.sdk.policy import Policy
from sandroom.verify import workloads
from sandroom.verify.report import Report
from sandroom.verify.subject import Goals, Subject

_HERE = Path(__file__).parent


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:24]


def recorded(subject: Subject, room: Room) -> dict[str, str]:
    policy_file = subject.policy_file
    sources = [*sorted(_HERE.glob("fixtures/*.py")), _HERE / "probes.py", _HERE / "context.py"]
    return {
        **room.versions().parts,
        "limits and mechanisms": _digest(repr(asdict(room.enforced)).encode()),
        "policy": _digest(Path(policy_file).read_bytes()) if policy_file else "none",
        "fixtures": _digest(*(path.read_bytes() for path in sources)),
        "workload": workloads.load(subject.goals.workload).digest,
    }


def _current_versions(report: Report, wall: str) -> dict[str, str]:
    """Returns the versions that `recorded` would give now.

    A report may come from anyone, so it must not make us send a token or install a package.
    """
    for path in filter(None, (report.policy, report.workload)):
        if path.lower() not in workloads.SHIPPED and not os.path.isfile(path):
            raise InvalidRequestError(f"{path} is no regular file.")
    if report.server and report.server != os.environ.get("SANDROOM_URL", "").rstrip("/"):
        raise InvalidRequestError(f"it is of {report.server}. Set SANDROOM_URL to that.")
    if not report.server and os.environ.get("SANDROOM_URL"):
        raise InvalidRequestError("it is not of a server. Unset SANDROOM_URL.")
    policy = Policy.load(report.policy, inert=True) if report.policy else Policy()
    policy.options["packages"] = policy.options["preload"] = []
    subject = Subject(wall, policy, None, report.policy, Goals(workload=report.workload or "basic"))
    with Room(**subject.room_options(doors=False)) as room:
        return recorded(subject, room)


def changes(report: Report) -> dict[str, list[str]]:
    """Lists what has changed for each wall. It starts a room on each to find out."""
    found = {}
    for wall, wall_report in report.walls.items():
        try:
            now = _current_versions(report, wall)
        except SandroomError as error:
            found[wall] = [f"It cannot be compared with today: {error.message}"]
            continue
        before = wall_report.versions
        found[wall] = [
            f"{name} was {before.get(name, 'absent')}, and is {now.get(name, 'absent')}."
            for name in before | now
            if before.get(name) != now.get(name)
        ]
    return found

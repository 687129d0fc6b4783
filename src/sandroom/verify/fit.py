"""Turns evidence into a decision. page/selector.js has the same rule."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from sandroom.api.errors import InvalidRequestError
from sandroom.verify.report import (
    REQUIREMENTS,
    Decision,
    Requirement,
    RequirementName,
    Status,
    WallReport,
)

Requirements = Mapping[RequirementName, Requirement]
_WORST_FIRST: dict[Status, Decision] = {
    "failed": "blocked",
    "unverified": "unresolved",
    "verified": "fit",
}


class Verdict(Struct, frozen=True):
    """The decision on one wall or candidate. `stale` lists what has changed since the evidence."""

    decision: Decision
    coverage: float
    requirements: Requirements
    stale: Sequence[str] = ()


def _complete(requirements: Requirements) -> dict[RequirementName, Requirement]:
    return {name: requirements.get(name, Requirement()) for name in REQUIREMENTS}


def worst_status(statuses: Iterable[Status]) -> Status:
    return min(statuses, key=list(_WORST_FIRST).index)


def worst_verdict(verdicts: Iterable[Verdict]) -> Verdict:
    order = list(_WORST_FIRST.values())
    return min(verdicts, key=lambda verdict: (order.index(verdict.decision), verdict.coverage))


def decide(requirements: Requirements) -> tuple[Decision, float]:
    """Returns the decision, and the share of the required requirements that are verified.

    A requirement that is missing counts as required and unverified.
    """
    statuses = [each.evidence for each in _complete(requirements).values() if each.required]
    if not statuses:
        raise InvalidRequestError(
            "All six requirements are waived, so there is nothing to decide.",
            "Keep at least one required.",
        )
    return _WORST_FIRST[worst_status(statuses)], statuses.count("verified") / len(statuses)


def judge(requirements: Requirements, stale: Sequence[str] = ()) -> Verdict:
    return Verdict(*decide(requirements), _complete(requirements), stale)


def judge_wall(wall: WallReport, stale: Sequence[str] = ()) -> Verdict:
    """Decides again from the checks, because the decision that a report records may be edited."""
    requirements = _complete(wall.requirements)
    for check in wall.checks:
        requirement = requirements[check.requirement]
        if worst_status([requirement.evidence, check.status]) != requirement.evidence:
            reason = f"{check.id}: {check.reason}"
            requirements[check.requirement] = replace(
                requirement, evidence=check.status, reason=reason
            )
    for name, requirement in requirements.items():
        if stale and requirement.evidence == "verified":
            reason = "Verified, but stale."
            requirements[name] = replace(requirement, evidence="unverified", reason=reason)
    return judge(requirements, stale)


def waive(requirements: Requirements, justifications: Mapping[str, str]) -> Requirements:
    """Marks the named requirements as not required. Every waiver must have a justification."""
    result = _complete(requirements)
    for name, requirement in result.items():
        if name in justifications:
            requirement = replace(requirement, required=False, justification=justifications[name])
            result[name] = requirement
        if not (requirement.required or requirement.justification.strip()):
            raise InvalidRequestError(
                f"{name} is not required, but {name}.justification is missing or blank.",
                "Say why your work can do without it.",
            )
    return result

"""Runs the checks, and makes a report of how they ended."""

import os
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import msgspec

from sandroom.api.errors import (
    InvalidRequestError,
    RoomLostError,
    SandroomError,
    SandroomWarning,
    WallUnavailableError,
    suggestion,
)
from sandroom.linux.host import host_id
from sandroom.sdk.handles.room import Room
from sandroom.sdk.policy import Policy
from sandroom.sdk.transport.client import Client
from sandroom.verify import versions, workloads
from sandroom.verify.context import CheckContext, Failed, Probe, Unverified
from sandroom.verify.fit import decide
from sandroom.verify.fixtures import PROBES
from sandroom.verify.host import CANARY_VARIABLE
from sandroom.verify.listeners import nonce
from sandroom.verify.report import (
    REQUIREMENTS,
    Check,
    Report,
    Requirement,
    RequirementName,
    Status,
    WallReport,
    kernel_note,
)
from sandroom.verify.subject import Goals, Subject
from sandroom.walls.catalog import BASE, WALLS

OnCheck = Callable[[str, Check], object]


def _run_probe(probe: Probe, ctx: CheckContext) -> tuple[Status, str]:
    """Returns a check's status and the reason. It is verified only if it also had a control."""
    try:
        probe.function(ctx)
    except Failed as failure:
        return "failed", str(failure)
    except RoomLostError as error:
        return "failed", ctx.note(f"A room was lost. {error.message}")
    except Unverified as reason:
        return "unverified", str(reason)
    except SandroomError as error:
        return "unverified", ctx.note(f"The check could not finish. {error.message} {error.hint}")
    except (OSError, ValueError, TypeError, LookupError) as error:  # a room may answer anything
        return "unverified", ctx.note("The check could not finish", error)
    if not (ctx.held and ctx.controls):
        return "unverified", "Nothing showed that the probe can succeed."
    return "verified", _sentence(ctx.held)


def _sentence(parts: list[str]) -> str:
    text = "; ".join(dict.fromkeys(parts))
    return f"{text[0].upper()}{text[1:]}." if text else ""


def _check(probe: Probe, subject: Subject, is_wanted: bool) -> Check:
    ctx, started = CheckContext(subject), time.perf_counter()
    status: Status
    status, reason = "unverified", "--check left it out."
    try:
        with ctx:
            if is_wanted:
                status, reason = _run_probe(probe, ctx)
    except (SandroomError, OSError) as error:  # a failed clean-up must not hide the outcome
        ctx.note("Cleaning up failed", error)
    return Check(
        id=probe.id,
        fixture=probe.fixture,
        requirement=probe.requirement,
        promise=probe.promise,
        status=status,
        reason=reason,
        control=_sentence(ctx.controls),
        evidence=ctx.evidence,
        seconds=round(time.perf_counter() - started, 3),
    )


def _requirement(name: RequirementName, checks: list[Check]) -> Requirement:
    own = [check for check in checks if check.requirement == name]
    for status in ("failed", "unverified"):
        if found := [check for check in own if check.status == status]:
            ids = ", ".join(check.id for check in found)
            return Requirement(evidence=found[0].status, reason=f"{ids}: {found[0].reason}")
    evidence: Status = "verified" if own else "unverified"
    return Requirement(evidence=evidence, reason=f"Checks that are verified: {len(own)}.")


def _wall_report(subject: Subject, only: Sequence[str], on_check: OnCheck) -> WallReport:
    with Room(**subject.room_options(doors=False)) as room:
        subject.enforced, recorded = room.enforced, versions.recorded(subject, room)
        subject.is_here = not subject.client or room.versions().host == (host_id() or None)
    checks = []
    for probe in PROBES:
        if subject.wall in probe.walls and not (probe.embedded_only and subject.client):
            is_wanted = not only or probe.id in only
            checks.append(_check(probe, subject, is_wanted))
            if is_wanted:
                on_check(subject.wall, checks[-1])
    requirements = {name: _requirement(name, checks) for name in REQUIREMENTS}
    decision, coverage = decide(requirements)
    return WallReport(
        decision=decision,
        coverage=coverage,
        requirements=requirements,
        checks=checks,
        kernel=kernel_note(WALLS[subject.wall]),
        doors=subject.doors(),
        enforced=msgspec.to_builtins(subject.enforced),
        versions=recorded,
        latency=subject.latency,
    )


def verify(
    walls: Sequence[str] = (),
    *,
    policy_file: str | None = None,
    client: Client | None = None,
    goals: Goals | None = None,
    only: Sequence[str] = (),
    on_check: OnCheck = lambda *_: None,
) -> Report:
    """Runs the checks on each wall, and returns the report.

    A wall that is named, here or else in the policy, must work. If none is named, every wall that
    works here is checked.
    """
    known, goals = [probe.id for probe in PROBES], goals or Goals()
    for name in set(only) - set(known):
        raise InvalidRequestError(f"There is no check {name!r}.", suggestion(name, known))
    workloads.load(goals.workload)
    policy = Policy.load(policy_file, inert=True) if policy_file else Policy()
    named = walls
    if not named and (policy_wall := policy.options.get("wall")):
        named = [policy_wall]
    found, unavailable = {}, {}
    with warnings.catch_warnings(), ExitStack() as undo:
        warnings.simplefilter("ignore", SandroomWarning)  # they are in the report
        os.environ[CANARY_VARIABLE] = nonce()
        undo.callback(os.environ.pop, CANARY_VARIABLE)
        for wall in dict.fromkeys(named or WALLS):
            try:
                subject = Subject(wall, policy, client, policy_file, goals)
                found[wall] = _wall_report(subject, only, on_check)
            except SandroomError as error:
                if named or error.code not in ("wall_unavailable", "unsupported", "forbidden"):
                    raise
                unavailable[wall] = f"{error.message} {error.hint}".strip()
    if not found:
        raise WallUnavailableError(f"No wall works. {unavailable[BASE.name]}")
    return Report(
        created=time.time(),
        server=client.url if client else None,
        policy=policy_file,
        workload=goals.workload,
        walls=found,
        unavailable=unavailable,
    )

"""The checks, by fixture, with the walls side by side."""

from collections.abc import Mapping

from sandroom.verify.fit import worst_status
from sandroom.verify.page.markup import Html, chip, section, tag, words
from sandroom.verify.report import Check, WallReport

_LEAD = "Open a check for its reason, its evidence, and the control that shows it can fail."


def _finding(wall: str, check: Check) -> Html:
    facts = {
        "Reason": check.reason,
        "Control": check.control or "None: nothing showed that this probe can succeed.",
        "Evidence": check.evidence and tag("pre", "\n".join(check.evidence), tabindex=0),
    }
    return tag(
        "div.finding",
        tag("p", tag("b", wall), chip(check.status), tag("span.quiet", f"{check.seconds:.2f} s")),
        tag("dl", ((tag("dt", key), tag("dd", fact)) for key, fact in facts.items() if fact)),
    )


def _check(walls: Mapping[str, WallReport], found: list[tuple[str, Check]]) -> Html:
    found = sorted(found, key=lambda each: each[1].status)  # failed, unverified, verified
    first = found[0][1]
    about = tag("span.quiet", tag("code", first.id), f" · {words(first.requirement)}")
    cells = []
    for wall in walls:
        statuses = [check.status for name, check in found if name == wall]
        status = chip(worst_status(statuses)) if statuses else "not run"
        cells.append(tag("span.cell", tag("small", wall), status))
    return tag(
        "details.check",
        tag("summary", tag("span.promise", first.promise, about), tag("span.cells", cells)),
        (_finding(wall, check) for wall, check in found),
        open=any(check.status == "failed" for _, check in found),
    )


def checks(walls: Mapping[str, WallReport]) -> Html:
    fixtures: dict[str, dict[str, list[tuple[str, Check]]]] = {}
    for wall, report in walls.items():
        for check in report.checks:
            fixtures.setdefault(check.fixture, {}).setdefault(check.id, []).append((wall, check))
    panels = [
        tag("div.panel", tag("h3", words(name)), (_check(walls, found) for found in ids.values()))
        for name, ids in fixtures.items()
    ]
    return section("Checks", _LEAD, panels) if panels else Html()

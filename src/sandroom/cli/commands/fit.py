"""The `fit` command, which judges a sandbox from a report or from the user's own evidence."""

from pathlib import Path

import click
from msgspec.structs import replace

from sandroom.api.errors import InvalidRequestError, suggestion
from sandroom.api.settings import printable
from sandroom.api.toml_files import known_keys
from sandroom.cli.tables import json_flag, print_json, when
from sandroom.linux.staging import atomic_write
from sandroom.sdk.host_paths import host_errors
from sandroom.verify import evidence, page
from sandroom.verify.fit import Verdict, judge, judge_wall, waive, worst_verdict
from sandroom.verify.report import NOTICE, REQUIREMENTS, Report

_EXIT_CODES = {"fit": 0, "blocked": 1, "unresolved": 2}


def _say(line: str) -> None:
    click.echo(printable(line).replace("\n", "\\n").rstrip())


def _print(name: str, verdict: Verdict) -> None:
    _say(f"{name}: {verdict.decision}, coverage {verdict.coverage:.0%}")
    for change in verdict.stale:
        _say(f"  stale: {change}")
    for key, requirement in verdict.requirements.items():
        reason = requirement.reason if requirement.evidence != "verified" else ""
        remark = reason if requirement.required else f"waived: {requirement.justification}"
        _say(f"  {key:26} {requirement.evidence:11} {remark}")


def _print_report(report: Report, verdicts: dict[str, Verdict], as_recorded: bool) -> None:
    for name, verdict in verdicts.items():
        _print(name, verdict)
        click.echo()
    for name, cause in report.unavailable.items():
        _say(f"{name} was not tested: {cause}")
    if as_recorded:
        state = "not compared with today's configuration."
    elif any(verdict.stale for verdict in verdicts.values()):
        state = (
            "stale. Run `sandroom verify` again or, if it is another machine's, add --as-recorded."
        )
    else:
        state = "current."
    click.echo(f"The report of {when(report.created)} is {state}\n{NOTICE}")


def _only(report: Report, wall: str) -> Report:
    if wall not in report.walls:
        hint = report.unavailable.get(wall) or suggestion(wall, report.walls)
        raise InvalidRequestError(f"The report has no evidence for the wall {wall!r}.", hint)
    return replace(report, walls={wall: report.walls[wall]}, unavailable={})


def _changes(report: Report) -> dict[str, list[str]]:
    from sandroom.verify.versions import changes  # which loads the engine

    return changes(report)


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--wall", metavar="WALL", help="Judge only this wall of a report.")
@click.option(
    "--waive",
    "waivers",
    metavar="REQUIREMENT=WHY",
    multiple=True,
    help="Do without a requirement, and record why.",
)
@click.option(
    "--as-recorded",
    is_flag=True,
    help="Do not check whether the report is out of date for this machine.",
)
@click.option(
    "--html",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also write the verdict to this file, as a web page.",
)
@json_flag
def fit(
    file: Path,
    wall: str | None,
    waivers: tuple[str, ...],
    as_recorded: bool,
    html: Path | None,
    as_json: bool,
) -> int:
    """Decide whether a sandbox fits your work.

    FILE is a report of `sandroom verify`, as JSON or HTML, or a TOML file of your own evidence. The
    exit code is 0 for fit, 1 for blocked and 2 for unresolved. With several walls, it is that of
    the worst.
    """
    pairs = (waiver.partition("=") for waiver in waivers)
    justifications = known_keys(
        {name.strip(): why for name, _, why in pairs}, REQUIREMENTS, "--waive"
    )
    found = evidence.read(file)
    if html and html.exists() and html.samefile(file):
        raise InvalidRequestError(f"--html would overwrite {file}.", "Name another file.")
    details: dict[str, object]
    if isinstance(found, Report):
        found = found if wall is None else _only(found, wall)
        for name, each in found.walls.items():
            found.walls[name] = replace(each, requirements=waive(each.requirements, justifications))
        stale = {} if as_recorded else _changes(found)
        verdicts = {name: judge_wall(w, stale.get(name, [])) for name, w in found.walls.items()}
        verdict = worst_verdict(verdicts.values())
        details = {"walls": verdicts, "unavailable": found.unavailable}
        text = html and page.render(found, stale)
    elif wall is None:
        found = replace(found, requirements=waive(found.requirements, justifications))
        verdict = judge(found.requirements)
        details = {"name": found.name, "kind": found.kind, "requirements": verdict.requirements}
        text = html and page.render_candidate(found)
    else:
        raise InvalidRequestError(f"{file} is an evidence file: it has no walls.", "Drop --wall.")
    if html and text:
        with host_errors(), atomic_write(html) as page_file:
            page_file.write(text.encode())
    if as_json:
        print_json({"decision": verdict.decision, "coverage": verdict.coverage, **details})
    elif isinstance(found, Report):
        _print_report(found, verdicts, as_recorded)
    else:
        _print(f"{found.name} ({found.kind})" if found.kind else found.name, verdict)
    return _EXIT_CODES[verdict.decision]

"""The `verify` command, which tests the walls of this installation."""

import os
from contextlib import ExitStack
from pathlib import Path

import click

from sandroom.api.errors import host_file_error
from sandroom.api.metering import RateCard
from sandroom.api.settings import printable
from sandroom.cli.tables import json_flag, print_json
from sandroom.linux.staging import atomic_write
from sandroom.sdk.transport.client import connect
from sandroom.verify import page, runner
from sandroom.verify.report import Check, Report
from sandroom.verify.subject import Goals
from sandroom.walls.catalog import WALLS

_COLOURS = {"verified": "green", "failed": "red", "unverified": "yellow"}


def _positive(_: click.Context, __: click.Parameter, value: float | None) -> float | None:
    if value is not None and not 0 < value < 1e12:
        raise click.BadParameter("It must be above 0.")
    return value


def _print_check(wall: str, check: Check) -> None:
    status = click.style(f"{check.status:10}", fg=_COLOURS[check.status])
    text = check.promise if check.status == "verified" else check.reason
    click.echo(f"{wall:9} {status} {check.id:23} {printable(text)}")
    if check.status == "failed":
        for line in check.evidence[:-1]:
            click.echo(f"{'':20} {line}")


def _print_summary(report: Report) -> None:
    for wall, found in report.walls.items():
        click.echo(f"\n{wall}: {found.decision}, coverage {found.coverage:.0%}")
        click.echo(f"  {'kernel':26} {found.kernel}")
        for name, requirement in found.requirements.items():
            why = "" if requirement.evidence == "verified" else printable(requirement.reason)
            click.echo(f"  {name:26} {requirement.evidence:10} {why}".rstrip())
        doors = [f"{door}: {how}" for door, how in found.doors.items() if how != "shut"]
        click.echo(printable(f"  {'open doors':26} {'; '.join(doors) or 'none'}"))
    for wall, why in report.unavailable.items():
        click.echo(printable(f"\n{wall}: not run. {why}"))
    click.echo(f"\n{report.notice}\n{report.method}")


@click.command()
@click.option(
    "--wall",
    "walls",
    multiple=True,
    type=click.Choice(list(WALLS), case_sensitive=False),
    help="Test this wall. The default is the policy's, or else every wall that works.",
)
@click.option(
    "--policy",
    metavar="FILE",
    help="Test rooms that have the limits and doors of this policy file.",
)
@click.option("--url", metavar="SERVER", help="Test this server, with the token in SANDROOM_TOKEN.")
@click.option(
    "--workload",
    metavar="NAME|FILE",
    default="basic",
    help="Time this task: basic, which is the default, or pandas, database, chromium, "
    "or a TOML file of your own.",
)
@click.option(
    "--samples",
    type=click.IntRange(1, 10_000),
    default=10,
    help="Time the task this many times. The default is 10.",
)
@click.option(
    "--max-seconds",
    type=float,
    callback=_positive,
    help="Require that 95% of the tasks take at most this long, from request to result.",
)
@click.option(
    "--max-cost",
    type=float,
    callback=_positive,
    help="Require at most this cost for each accepted task.",
)
@click.option(
    "--rates", metavar="FILE", help="Take the prices for --max-cost from this TOML rate card."
)
@click.option(
    "--check", "only", metavar="ID", multiple=True, help="Run only the check with this id."
)
@click.option(
    "--html",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also write the report to this file, as a web page.",
)
@json_flag
def verify(
    walls: tuple[str, ...],
    policy: str | None,
    url: str | None,
    workload: str,
    samples: int,
    max_seconds: float | None,
    max_cost: float | None,
    rates: str | None,
    only: tuple[str, ...],
    html: Path | None,
    as_json: bool,
) -> int:
    """Test that the sandbox's protections hold.

    The checks use canary files and loopback listeners that they make themselves. The exit code is 1
    if a check failed.
    """
    if max_cost and not rates:
        raise click.UsageError("--max-cost needs --rates FILE.")
    goals = Goals(
        workload=os.path.abspath(workload) if os.path.isfile(workload) else workload,
        samples=samples,
        max_seconds=max_seconds,
        max_cost=max_cost,
        rates=RateCard.load(rates) if rates else None,
    )
    with ExitStack() as opened:
        try:  # now, and not after minutes of work
            file = html and opened.enter_context(atomic_write(html))
        except OSError as error:
            raise host_file_error(error) from None
        is_remote = url or os.environ.get("SANDROOM_URL")
        report = runner.verify(
            walls,
            policy_file=policy and os.path.abspath(policy),
            client=opened.enter_context(connect(url)) if is_remote else None,
            goals=goals,
            only=only,
            on_check=(lambda *_: None) if as_json else _print_check,
        )
        if file:
            file.write(page.render(report).encode())
    if as_json:
        print_json(report)
    else:
        _print_summary(report)
    checks = (check for wall in report.walls.values() for check in wall.checks)
    return 1 if any(check.status == "failed" for check in checks) else 0

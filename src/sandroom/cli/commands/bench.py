"""The `bench` command, and its reports as text."""

import time
from collections import Counter
from collections.abc import Sequence

import click
from click.core import ParameterSource

from sandroom.api.errors import InvalidRequestError, suggestion
from sandroom.api.metering import RateCard
from sandroom.api.settings import printable
from sandroom.api.units import format_size
from sandroom.cli.tables import json_flag, print_json, print_table
from sandroom.verify.bench import comparison, rows
from sandroom.verify.bench.contenders import Plan
from sandroom.verify.bench.cost import SHARED, Cost
from sandroom.verify.bench.report import (
    Conditions,
    RowResult,
    RowsReport,
    Spread,
    WorkloadReport,
    machine,
)

_ONLY_FOR_WORKLOADS = ("wall", "workload", "policy", "url", "concurrency", "retries", "rates")


def _say(*lines: str) -> None:
    click.echo(printable("\n".join(lines)))


def _times(times: Spread | None) -> str:
    if not times:
        return "-"
    return " / ".join(f"{seconds * 1e3:.1f}" for seconds in (times.median, times.p95, times.max))


def _print_conditions(report: Conditions) -> None:
    here = report.machine
    _say(
        f"This machine: {here['processor']}, {here['cores']} cores, {format_size(here['memory'])}, "
        f"load {here['load']}; {here['system']}; Python {here['python']}; "
        f"Sandroom {here['sandroom']}.",
        f"Times are milliseconds, as median / p95 / max, by {report.percentile_method}.",
    )


def _print_not_measured(reasons: dict[str, str]) -> None:
    for reason in dict.fromkeys(reasons.values()):
        names = ", ".join(name for name in reasons if reasons[name] == reason)
        _say(f"Not measured: {names}. {' '.join(reason.split())}")


def _print_costs(costs: dict[str, Cost]) -> None:
    first = next(iter(costs.values()))

    def line(name: str, amounts: Sequence[float | None]) -> list[str]:
        return [name, *("none accepted" if each is None else f"{each:.9f}" for each in amounts)]

    lines = [
        line(
            part.replace("_", " ") + (" (shared)" if part in SHARED else ""),
            [cost.parts[part] for cost in costs.values()],
        )
        for part in first.parts
    ]
    lines.append(line("total", [cost.total for cost in costs.values()]))
    lines.append(line("of which shared", [cost.shared for cost in costs.values()]))
    lines.append(line("per accepted task", [cost.per_accepted for cost in costs.values()]))
    _say("")
    print_table([f"cost in {printable(first.currency)}", *costs], lines)
    _say("Retries are all attempts that failed.", *first.notes)


def _print_workload(report: WorkloadReport) -> None:
    room = report.enforced
    memory = format_size(room.memory) if room.memory else "unlimited"
    server = f" of {report.server}" if report.server else ""
    _say(
        f"{report.workload} on the {room.wall} wall{server}: "
        f"memory {memory}, cpus {room.cpus or 'unlimited'}, concurrency {report.concurrency}, "
        f"retries {report.retries}, pool {'unknown' if report.pool is None else report.pool}.",
        *room.warnings,
        "",
    )
    print_table(
        ("", "tasks", "accepted", "failures", "to ready", "to accepted", "queued"),
        [
            [
                *(name, each.tasks, each.accepted.n if each.accepted else 0, len(each.failures)),
                *map(_times, (each.ready, each.accepted, each.queued)),
            ]
            for name, each in report.series.items()
        ],
    )
    if costs := {name: each.cost for name, each in report.series.items() if each.cost}:
        _print_costs(costs)
    _say("")
    for means in dict.fromkeys(each.means for each in report.series.values()):
        _say(f"{', '.join(n for n, each in report.series.items() if each.means == means)}: {means}")
    for name, each in report.series.items():
        for failure, count in Counter(each.failures).most_common(3):
            _say(f"Failed in {name} ({count}): {' '.join(failure.split())}")
    _print_not_measured(report.not_measured)
    _say(f"{report.caches} That request was ready in {report.first_request:.2f} s.")
    _print_conditions(report)


def _print_row(name: str, result: RowResult) -> None:
    _say("", f"{name}: {rows.ROWS[name].work}", *result.findings)
    lines = []
    for contender, times in result.times.items():
        ratio = verdict = ""
        if peer := result.peers.get(contender):
            ratio = f"{peer.ratio:.3f}"
            if peer.target:
                verdict = f"{peer.target:.3g}: {'met' if peer.ratio <= peer.target else 'MISSED'}"
        lines.append([contender, times.n, _times(times), ratio, verdict])
    if lines:
        print_table(("", "samples", "time", "ours/this", "at most"), lines)
    _print_not_measured(result.not_measured)


def _run_rows(names: Sequence[str], samples: int | None, as_json: bool) -> int:
    context = click.get_current_context()
    for flag in (*_ONLY_FOR_WORKLOADS, "no_peers"):
        if context.get_parameter_source(flag) is ParameterSource.COMMANDLINE:
            raise InvalidRequestError(
                f"--{flag.replace('_', '-')} is for a workload; a row has its own task.",
                "Leave out one of the two.",
            )
    for name in set(names) - set(rows.ROWS):
        raise InvalidRequestError(f"There is no row {name!r}.", suggestion(name, rows.ROWS))
    report = RowsReport(created=time.time(), machine=machine(), rows={})
    if not as_json:
        _print_conditions(report)
    for name in dict.fromkeys(names):
        report.rows[name] = rows.ROWS[name].measure(samples)
        if not as_json:
            _print_row(name, report.rows[name])
    if as_json:
        print_json(report)
    return 0 if any(row.times or row.findings for row in report.rows.values()) else 1


@click.command()
@click.option(
    "--wall", metavar="NAME", help="Time this wall: container, gvisor, microvm or isolate."
)
@click.option(
    "--workload",
    default="basic",
    metavar="NAME|FILE",
    help="Time this task: basic, which is the default, or pandas, database, chromium, "
    "or a TOML file of your own.",
)
@click.option(
    "--policy", metavar="FILE", help="Give the rooms the limits and doors of this policy file."
)
@click.option("--url", metavar="SERVER", help="Time this server, with the token in SANDROOM_TOKEN.")
@click.option(
    "--samples",
    type=click.IntRange(1, 1_000_000),
    metavar="N",
    help="Take this many samples of each sandbox. "
    f"The default is {comparison.SAMPLES}, or as many as fit in a minute.",
)
@click.option(
    "--concurrency",
    type=click.IntRange(1, 1024),
    default=1,
    metavar="N",
    help="Send this many requests at once. The default is 1.",
)
@click.option(
    "--retries",
    type=click.IntRange(0, 100),
    default=0,
    metavar="N",
    help="Try a failed task again up to this many times. The default is 0.",
)
@click.option(
    "--rates",
    metavar="FILE",
    help="Report the cost of each accepted task, with the prices in this TOML rate card.",
)
@click.option("--no-peers", is_flag=True, help="Time only Sandroom, and no other sandbox.")
@click.option(
    "--row",
    "names",
    multiple=True,
    metavar="NAME",
    help="Run this row of the benchmark, in place of a workload. A row times one thing.",
)
@click.option(
    "--all", "all_rows", is_flag=True, help="Run every row, which takes about half an hour."
)
@click.option("--list", "list_rows", is_flag=True, help="List the rows, and what each measures.")
@json_flag
def bench(
    wall: str | None,
    workload: str,
    policy: str | None,
    url: str | None,
    samples: int | None,
    concurrency: int,
    retries: int,
    rates: str | None,
    no_peers: bool,
    names: Sequence[str],
    all_rows: bool,
    list_rows: bool,
    as_json: bool,
) -> int:
    """Time a task in Sandroom and in other sandboxes.

    A task is timed from its request to an accepted result. The other sandboxes are those that are
    installed. The exit code is 1 if none of Sandroom's tasks was accepted.
    """
    if list_rows:
        works = {name: row.work for name, row in rows.ROWS.items()}
        if as_json:
            print_json(works)
        else:
            print_table(("row", "measures"), list(works.items()))
        return 0
    if names or all_rows:
        wanted = [name.lower() for name in names]
        if all_rows:
            wanted += rows.ROWS
        return _run_rows(wanted, samples, as_json)
    plan = Plan(
        workload=workload,
        wall=wall,
        policy=policy,
        url=url,
        concurrency=concurrency,
        retries=retries,
    )
    card = RateCard.load(rates) if rates else None
    report = comparison.run(plan, samples=samples, rates=card, with_peers=not no_peers)
    if as_json:
        print_json(report)
    else:
        _print_workload(report)
    ours = (each for each in report.series.values() if each.queued)
    return 0 if any(each.accepted for each in ours) else 1

"""`sandroom bench`: what it counts and reports. How fast anything is has no place here."""

import dataclasses
import json
import os
import pkgutil
import re
from contextlib import contextmanager

import pytest
from support import PROJECT, cli

from sandroom.api.metering import GIB
from sandroom.verify.bench import rows
from sandroom.verify.bench.peers import PEERS
from sandroom.verify.bench.rows import projects

pytestmark = pytest.mark.family("verify")

RATES = PROJECT / "tests/formats/rates-v1.toml"
OURS = ["cold", "unpooled", "prewarmed"]


def bench(*flags, code=0, **env):
    done = cli("bench", "--json", *flags, env=os.environ | env)
    assert done.returncode == code, done.stderr
    return json.loads(done.stdout)


def workload(folder, command):
    (folder / "task.toml").write_text(f'command = "{command}"\n[accept]\nstdout = "42"')
    return "--workload", folder / "task.toml"


def test_a_run_has_each_series_and_accounts_for_each_peer(new_home):
    (new_home / "stored").write_bytes(os.urandom(1 << 16))  # so that storage has a cost
    report = bench("--samples", 3, "--concurrency", 2, "--rates", RATES)
    series = report["series"]
    assert sorted([*series, *report["not_measured"]]) == sorted([*OURS, *PEERS])
    assert series["bubblewrap"]["accepted"]["n"] == 3 and series["bubblewrap"]["ready"] is None
    for name in OURS:
        ready, accepted, cost = (series[name][key] for key in ("ready", "accepted", "cost"))
        assert (ready["n"], accepted["n"], series[name]["failures"]) == (3, 3, [])
        assert accepted["median"] == sorted(accepted["samples"])[1]
        assert cost["parts"]["idle_pool"] == (12 if name == "prewarmed" else 0)
        assert cost["parts"]["compute"] > 3 and cost["parts"]["storage"] > 0
        assert cost["per_accepted"] == pytest.approx(sum(cost["parts"].values()) / 3)
    assert (report["concurrency"], report["pool"], report["enforced"]["disk"]) == (2, 2, GIB)
    assert report["percentile_method"] == "nearest rank" and report["machine"]["cores"]


def test_failed_work_is_counted_when_nothing_is_accepted(tmp_path):
    flags = (*workload(tmp_path, "echo 41"), "--samples", 1, "--retries", 2, "--rates", RATES)
    done = cli("bench", *flags, "--no-peers")
    assert done.returncode == 1, done.stderr
    assert re.search(r"^prewarmed +1 +0 +3 ", done.stdout, re.MULTILINE)
    assert re.search(r"^retries +3\.", done.stdout, re.MULTILINE)  # three rooms, at 1 each
    assert "none accepted" in done.stdout and "printed '41'" in done.stdout


def test_a_request_past_the_cap_is_queued(tmp_path):
    flags = (*workload(tmp_path, "sleep 0.4; echo 42"), "--samples", 2, "--concurrency", 2)
    report = bench(*flags, "--no-peers", SANDROOM_MAX_ROOMS="1", SANDROOM_POOL="0")
    found = report["series"]["unpooled"]
    assert found["failures"] == [] and sum(map(bool, found["queued"]["samples"])) == 1
    assert "prewarmed" in report["not_measured"]


def test_a_server_has_no_cold_series(served, tmp_path):
    flags = (*workload(tmp_path, "sleep 0.4; echo 42"), "--samples", 2, "--concurrency", 2)
    token = served.token(max_rooms=1)
    report = bench(*flags, "--url", served.url, "--rates", RATES, SANDROOM_TOKEN=token)
    ((name, found),) = report["series"].items()
    assert (name, found["accepted"]["n"], report["pool"]) == ("prewarmed", 2, None)
    assert found["cost"]["parts"]["compute"] > 2 and "cold" in report["not_measured"]
    assert sum(map(bool, found["queued"]["samples"])) == 1
    assert token not in json.dumps(report)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--row", "exce"], "Did you mean 'exec'"),
        (["--row", "exec", "--wall", "gvisor"], "--wall"),
        (["--wall", "isolate", "--workload", "pandas"], "no packages"),
        (["--wall", "paper"], "no wall 'paper'"),
    ],
)
def test_a_run_that_cannot_start_says_why(flags, cause):
    done = cli("bench", *flags)
    assert done.returncode == 125 and cause in done.stderr


def test_rows_give_ratios_findings_and_reasons():
    names = ("--row", "exec", "--row", "gvisor_exec", "--row", "live_isolates")
    found = bench(*names, "--samples", 2, SANDROOM_RUNSC="/absent")["rows"]
    times, peer = found["exec"]["times"], found["exec"]["peers"]["no_sandbox"]
    assert {each["n"] for each in times.values()} == {2}
    assert peer["ratio"] == times["live_room"]["median"] / times["no_sandbox"]["median"]
    assert "SANDROOM_RUNSC" in found["gvisor_exec"]["not_measured"]["runsc_exec"]
    assert found["live_isolates"]["findings"][0].startswith("2 live isolates")


def test_each_row_names_real_contenders_and_is_in_the_manual():
    manual = (PROJECT / "docs/benchmark.md").read_text()
    assert list(bench("--list")) == list(rows.ROWS)
    for name, row in rows.ROWS.items():
        assert f"`{name}`" in manual
        for each in [*row.ours, *row.peers] if isinstance(row, rows.Row) else [row.function]:
            assert callable(pkgutil.resolve_name(f"{rows.__name__}.{each}"))


SMALL_GIT = dataclasses.replace(projects.git, files=lambda: {"commit": projects.git_commit(20)})


@pytest.mark.parametrize(
    "contender",
    [
        projects.pytest.in_room,
        projects.npm.in_room,
        projects.make.in_room,
        SMALL_GIT.in_room,
        SMALL_GIT.no_sandbox,
    ],
    ids=["pytest", "npm", "make", "git", "git outside"],
)
def test_each_project_of_real_work_gives_its_result(contender):
    with contextmanager(contender)() as work:
        assert work() > 0


@pytest.mark.parametrize(
    ("command", "cause"), [("git status --short", "wrong result"), ("false", "failed")]
)
def test_real_work_that_goes_wrong_is_not_timed(command, cause):
    broken = dataclasses.replace(SMALL_GIT, command=command)
    with contextmanager(broken.no_sandbox)() as work, pytest.raises(RuntimeError, match=cause):
        work()

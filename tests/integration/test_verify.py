"""sandroom verify, as users run it."""

import json
import os
import re
import subprocess
import sys

import msgspec
import pytest
from support import PROJECT, cli, eventually

import sandroom
from sandroom.verify import context, host, runner, versions
from sandroom.verify.fixtures import PROBES
from sandroom.verify.report import REQUIREMENTS, Report

pytestmark = pytest.mark.family("verify")


def not_verified(wall):
    return {c["id"]: c["reason"] for c in wall["checks"] if c["status"] != "verified"}


def run_checks(*arguments, only, exit_code=0, **options):
    flags = [word for name in only for word in ("--check", name)]
    done = cli("verify", "--json", *flags, *arguments, **options)
    assert done.returncode == exit_code, done.stderr
    report = json.loads(done.stdout)
    (wall,) = report["walls"].values()
    return report, {check["id"]: check for check in wall["checks"] if check["id"] in only}


def test_the_container_wall_is_fit_and_nothing_is_left(needs_cgroups, new_home, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()

    def left():
        unsettled = sandroom.actions(outcome="unknown", reconciled=False)
        # The layer for apt is built once from the host's system, as the default root is.
        layers = set(new_home.glob("layers/*")) - set(new_home.glob("layers/apt-*"))
        folders = [layers, sorted(new_home.glob("runs/*"))]
        return folders, sandroom.snapshots(), unsettled, os.listdir(scratch)

    before, seen = left(), len(sandroom.actions())
    page, saved = tmp_path / "report.html", tmp_path / "report.json"
    command = [sys.executable, "-m", "sandroom", "verify", "--wall", "Container", "--json"]
    command += ["--max-seconds", "600", "--html", page]
    with saved.open("w") as file:
        verifier = subprocess.Popen(command, stdout=file, env=os.environ | {"TMPDIR": str(scratch)})
    started = set()
    eventually(lambda: started.update(host.descendants(verifier.pid)) or verifier.poll() == 0, 280)

    wall = json.loads(saved.read_text())["walls"]["container"]
    assert not_verified(wall) == {}
    assert (wall["decision"], wall["coverage"]) == ("fit", 1)
    assert list(wall["requirements"]) == list(REQUIREMENTS)
    assert all(check["control"] and check["reason"] for check in wall["checks"])
    assert {"release", "bubblewrap", "image", "policy", "fixtures"} <= set(wall["versions"])
    assert len(wall["latency"]["request to accepted"]) == 10
    assert not re.search("throw-away-[0-9a-f]{24}", saved.read_text())
    assert "kernel is shared" in wall["kernel"] and f"<p>{wall['kernel']}</p>" in page.read_text()
    assert "no certification" in page.read_text() and "DN-SF" in page.read_text()

    assert started and not host.alive(started) and left() == before
    actions = sandroom.actions()[seen:]
    looked_up = {action.target for action in actions if action.kind == "lookup"}
    assert {name for name in looked_up if not name.endswith(".invalid")} == {"front", "server"}
    not_dialled = ("function", "approval", "lookup")
    targets = {action.target for action in actions if action.kind not in not_dialled}
    on_loopback = re.compile(r"(sandroom\.internal|localhost|127\.0\.0\.1):\d")
    assert targets and not {target for target in targets if not on_loopback.search(target)}
    assert cli("fit", saved).returncode == 0


def test_the_summary_says_that_a_containers_kernel_is_shared():
    done = cli("verify", "--wall", "container", "--check", "wall.privilege")
    assert re.search("kernel +The kernel is shared with the host", done.stdout), done.stderr


def test_without_a_threshold_it_is_unresolved_names_the_flag_and_exits_0():
    done = cli("verify", "--wall", "isolate")
    assert done.returncode == 0, done.stderr
    assert "isolate: unresolved, coverage 83%" in done.stdout
    assert re.search("performance_and_cost +unverified .*--max-seconds", done.stdout)


@pytest.mark.backends("gvisor", "microvm")
def test_a_wall_with_its_own_kernel(backend):
    only = ["wall.own_kernel"]
    if backend == "gvisor":
        only += ["wall.privilege", "wall.supervisor", "wall.chroot"]
        only += ["restore.identity", "disposal.processes"]
    checks = runner.verify([backend], only=[] if os.environ.get("EVERY_CASE") else only)
    found = not_verified(msgspec.to_builtins(checks.walls[backend]))
    found = {name: why for name, why in found.items() if "--check" not in why}
    found.pop("performance.threshold", None)
    if os.environ.get("SANDROOM_ACCELERATOR") == "tcg" and backend == "microvm":
        assert "no boundary" in found.pop("wall.own_kernel")
    assert found == {}


def test_a_policy_is_mapped_and_tested_but_its_secrets_and_files_are_left_alone(tmp_path):
    (tmp_path / "project").mkdir()
    (policy := tmp_path / "policy.toml").write_text(
        'wall = "container"\n[network]\nallow = ["example.com"]\n'
        '[secrets.KEY]\nhosts = ["example.com"]\nfile = "absent"\n'
        '[functions.f]\ncall = "absent:f"\n'
        '[[mounts]]\nsource = "project"\ntarget = "/workspace"\nwritable = true\n'
    )
    (task := tmp_path / "task.toml").write_text(
        'command = "echo 1 > made; cat made"\n[accept]\nstdout = "1"'
    )
    only = ["files.host_hidden", "launch.workload"]
    env = os.environ | {"TMPDIR": str(tmp_path / "project")}  # so the mount shows the canary
    flags = ["--policy", policy, "--workload", task]
    report, checks = run_checks(*flags, only=only, exit_code=1, env=env)
    assert [checks[name]["status"] for name in only] == ["failed", "verified"]
    wall = report["walls"]["container"]
    assert wall["decision"] == "blocked" and "/workspace/" in checks[only[0]]["evidence"][0]
    assert wall["doors"]["secrets"] == "KEY for example.com" and wall["doors"]["ports"] == "shut"
    assert not os.listdir(tmp_path / "project")

    saved = msgspec.convert(report, Report)
    assert versions.changes(saved) == {"container": []}
    policy.write_text('wall = "container"\n[limits]\nmemory = "64MiB"')
    task.write_text(task.read_text() + " ")
    changed = [text.partition(" was ")[0] for text in versions.changes(saved)["container"]]
    assert changed == ["limits and mechanisms", "policy", "workload"]
    policy.unlink(), os.mkfifo(policy)
    assert "no regular file" in versions.changes(saved)["container"][0]


def test_a_server_is_verified_as_far_as_its_tenant_may_go(served):
    only = ["network.denied", "files.read_only", "wall.environment", "disposal.processes"]
    only += ["launch.dependencies", "disposal.ports", "ledger.function", "audit.no_secret"]
    for policy, unverified in (({}, only[:3]), ({"host_access": True}, ["wall.environment"])):
        token = served.token(**policy)
        env = os.environ | {"SANDROOM_TOKEN": token}
        report, checks = run_checks("--url", served.url, "--wall", "container", only=only, env=env)
        assert [name for name in only if checks[name]["status"] != "verified"] == unverified
        assert report["server"] == served.url and not served.client(token).rooms()


def test_no_probe_is_aimed_at_another_hosts_loopback(served, monkeypatch):
    monkeypatch.setattr(runner, "host_id", lambda: "elsewhere")
    client = served.client(served.token(host_access=True))
    only = [p.id for p in PROBES if p.id.startswith(("network.", "secrets.", "ledger.request"))]
    checks = runner.verify(["container"], client=client, only=only).walls["container"].checks
    between_rooms = ["network.private", "network.separate", "network.peer_doors"]
    ran = [check.id for check in checks if check.status != "unverified"]
    assert ran == [*between_rooms, "secrets.hidden"]
    assert all(action.kind == "lookup" for action in sandroom.actions(client=client))


def test_a_report_cannot_send_the_token_to_a_server_of_its_choice(served, servers, monkeypatch):
    report = runner.verify(["isolate"], only=["files.allowed"])
    other = servers.start(name="127.0.0.1")
    monkeypatch.setenv("SANDROOM_URL", served.url)
    monkeypatch.setenv("SANDROOM_TOKEN", served.token())
    (change,) = versions.changes(msgspec.structs.replace(report, server=other.url))["isolate"]
    assert "cannot be compared" in change and not other.requests


def test_without_cgroups_the_limits_are_verified():
    only, env = ["limits.memory", "limits.cpu"], os.environ | {"SANDROOM_CGROUP": "off"}
    _, checks = run_checks("--wall", "container", only=only, env=env)
    assert [checks[name]["status"] for name in only] == ["verified"] * 2, checks


def test_without_cgroups_the_shared_watcher_is_not_taken_for_a_rooms_process(monkeypatch):
    monkeypatch.setenv("SANDROOM_CGROUP", "off")
    _, checks = run_checks("--wall", "container", only=["disposal.processes"])
    assert checks["disposal.processes"]["status"] == "verified"


def test_a_check_without_a_control_is_never_verified(monkeypatch):
    monkeypatch.setattr(context.CheckContext, "control", lambda *_: None)
    checks = runner.verify(["isolate"], only=["files.other_room"]).walls["isolate"].checks
    assert {check.status for check in checks} == {"unverified"}


def test_a_clean_up_that_goes_wrong_hides_no_failure(monkeypatch):
    def check(own):
        own.callback(os.rmdir, "/absent")
        own.expect(False, "it held")

    monkeypatch.setattr(runner, "PROBES", [PROBES[0]._replace(function=check)])
    (found,) = runner.verify(["isolate"]).walls["isolate"].checks
    assert found.status == "failed" and "Cleaning up failed" in found.evidence[-1]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--check", "files.alowed"], "files.allowed"),
        (["--max-cost", "1"], "--rates"),
        (["--max-seconds", "nan"], "--max-seconds"),
        (["--html", "/absent/report.html"], "/absent"),
        (["--workload", "panda"], "pandas"),
    ],
)
def test_a_mistake_is_refused_before_any_check_runs(flags, cause):
    done = cli("verify", *flags)
    assert (done.returncode, done.stdout) == (125, "") and cause in done.stderr


def test_a_report_of_format_1_opens():
    done = cli("fit", PROJECT / "tests/formats/report-v1.json", "--as-recorded", "--json")
    assert (done.returncode, json.loads(done.stdout)["decision"]) == (2, "unresolved")

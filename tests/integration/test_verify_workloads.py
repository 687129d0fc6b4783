"""Workload files, and the shipped workloads in real rooms."""

import re

import pytest
from support import PROJECT, need

from sandroom import InvalidRequestError, Limits, Mount
from sandroom.verify import workloads
from sandroom.verify.bench.trial import attempt, measure, rejects_a_wrong_result

pytestmark = pytest.mark.family("verify")

TASK = 'command = "echo 42"\n'
ACCEPT = '[accept]\nstdout = "42"\n'


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "task.toml").write_bytes(text.encode())
        return workloads.load(str(tmp_path / "task.toml"))

    return load


@pytest.mark.parametrize(
    ("name", "wall"), [*((name, "container") for name in workloads.SHIPPED), ("basic", "isolate")]
)
def test_a_shipped_workload_is_accepted_and_a_wrong_result_is_not(name, wall):
    if name == "chromium":
        need("chromium")
    workload = workloads.load(name)
    done = attempt(workload, {"wall": wall})
    assert done.failure == "" and done.ready <= done.accepted
    assert done.enforced.wall == wall and len(done.usage) == 1 + (name == "database")
    assert rejects_a_wrong_result(workload, {"wall": wall})


def test_a_room_without_chromium_says_how_to_get_it(tmp_path):
    need("chromium")
    hidden = {"mounts": [Mount(tmp_path, "/usr/lib/chromium")], "env": {"PATH": "/nowhere"}}
    done = attempt(workloads.load("chromium"), hidden)
    assert done.ready is None and "apt-get install chromium" in done.failure


def test_the_control_notices_an_acceptance_that_cannot_fail(load):
    assert not rejects_a_wrong_result(load(TASK + '[accept]\ncommand = "true"'), {})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('command = "echo 41"\n' + ACCEPT, "printed '41', not '42'"),
        ('command = "echo 42; echo oops >&2; exit 3"\n' + ACCEPT, "exited with 3: 42\noops"),
        ('code = "print(42); 1 / 0"\n' + ACCEPT, "raised ZeroDivisionError"),
        ('command = "sleep 60"\nlimits.timeout = 0.1\n' + ACCEPT, "timeout limit"),
        (TASK + '[accept]\ncontains = "43"', "without '43'"),
        (TASK + ACCEPT + 'command = "cat total"', "accept.command exited with 1"),
        ('setup = "false"\n' + TASK + ACCEPT, "The setup exited with 1"),
        ('image = "absent"\n' + TASK + ACCEPT, "absent"),
    ],
)
def test_a_failure_names_its_cause(load, text, cause):
    done = attempt(load(text), {})
    assert done.accepted is None and cause in done.failure


def test_dependencies_add_to_a_policy_whose_limits_win(load, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.txt").write_text("4")
    workload = load(
        'files = ["data/a.txt"]\nenv.A = "2"\ncommand = "echo $(cat data/a.txt)$A$B"\n'
        'limits = { disk = "8MiB", timeout = 9 }\n[accept]\nstdout = "42!"'
    )
    done = attempt(workload, {"env": {"B": "!"}, "limits": Limits(timeout=20)})
    assert (done.failure, done.enforced.disk, done.enforced.timeout) == ("", 8 << 20, 20)


def test_a_database_is_seeded_anew_for_each_task(load, tmp_path):
    need("psql")
    (tmp_path / "n.csv").write_text("n\n40\n")
    task = "psql $URL -qAt -c 'UPDATE n SET n = n + 2 RETURNING n'"
    workload = load(f'command = "{task}"\n[database]\nvariable = "URL"\nseed = ["n.csv"]\n{ACCEPT}')
    found = measure(workload, {}, samples=2, rates=None)
    assert (found.failures, len(found.accepted), found.cost_per_accepted) == ([], 2, None)


def test_the_digest_covers_files_and_not_line_ends(load, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a").write_text("1")
    text = 'files = ["data"]\n' + TASK + ACCEPT
    first = load(text)
    assert load("\ufeff" + text.replace("\n", "\r\n")) == first
    assert load(text.replace("command", "Command").replace("accept", "ACCEPT")).command == "echo 42"
    (tmp_path / "data/a").write_text("2")
    assert load(text).digest != first.digest


@pytest.mark.parametrize(
    ("text", "key"),
    [
        (ACCEPT, "no task"),
        (TASK, "[accept]"),
        (TASK + 'code = "1"\n' + ACCEPT, "`code`"),
        ("version = 2\n" + TASK + ACCEPT, "version"),
        ('packages = "pandas"\n' + TASK + ACCEPT, "packages"),
        ('pakages = ["pandas"]\n' + TASK + ACCEPT, "pakages"),
        ('files = ["absent"]\n' + TASK + ACCEPT, "`files`"),
        ('files = ["../up"]\n' + TASK + ACCEPT, "outside"),
        ('files = ["\\u0000"]\n' + TASK + ACCEPT, "`files`"),
        ('database.seed = ["absent.sql"]\n' + TASK + ACCEPT, "database.seed"),
        ('limits.memory = "lots"\n' + TASK + ACCEPT, "limits.memory"),
        (TASK + '[accept]\ncontains = ""', "contains"),
    ],
)
def test_an_error_names_the_key(load, text, key):
    with pytest.raises(InvalidRequestError, match=re.escape(key)):
        load(text)


def test_a_wall_that_cannot_run_it_is_told_why(load):
    assert "no packages" in workloads.load("pandas").unsupported("isolate")
    assert "javascript" in attempt(load(TASK + ACCEPT), {"wall": "isolate"}).failure
    assert "only for the isolate" in load('javascript = "1"\n' + ACCEPT).unsupported("gvisor")
    with pytest.raises(InvalidRequestError, match="Did you mean 'pandas'"):
        workloads.load("panda")


def test_version_1_and_the_examples_open(load, tmp_path):
    stored = workloads.load(str(PROJECT / "tests/formats/workload-v1.toml"))
    assert (stored.name, stored.database.variable) == ("orders", "ORDERS_URL")
    assert attempt(workloads.load(str(PROJECT / "examples/workload.toml")), {}).failure == ""
    (tmp_path / "orders.csv").write_text("total\n40\n2\n")
    manual = (PROJECT / "docs/reference/bench.md").read_text()
    assert attempt(load(manual.split("```toml")[1].split("```")[0]), {}).failure == ""

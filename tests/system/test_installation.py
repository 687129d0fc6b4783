"""The product as people get it: a wheel or a git URL, other Pythons, and ordinary accounts."""

import functools
import json
import os
import re
import shutil
import sys
import tempfile
import zipfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from support import PROJECT, cli, git, must, need, run
from support.extras import uv
from support.images import debian_layout
from uv import find_uv_bin

from sandroom import Room
from sandroom.linux import cgroups

pytestmark = [pytest.mark.timeout(900), pytest.mark.runs_first]
SYSTEM_PYTHON = "/usr/bin/python3"
CONSTRAINTS = PROJECT / "constraints.txt"
ACCOUNT = 54321
MAIN_JOB = """
from sandroom import Room
with Room(preload=["csv"]) as room:
    room.write_file("in.csv", "1,2")
    print(room.run("import csv; sum(map(int, *csv.reader(open('in.csv'))))").value)"""
# The Python of each ordinary account, as the host and in its rooms. Root has this process's, and
# the frameworks have 3.12.
BARE_PYTHON, EQUIPPED_PYTHON = "3.13", "3.14"
# Ordinary users run these files, which import only what the `installed` fixture has. Both accounts
# run most of those that depend on ids, on cgroups or on the version of Python.
ACCOUNTS_FILES = [
    "conformance/test_wall.py",
    "conformance/test_limits.py",
    "conformance/test_preload.py",
    "conformance/test_cells.py",
    "conformance/test_exec.py",
    "conformance/test_processes.py",
    "conformance/test_files.py",
    "conformance/test_mounts.py",
    "conformance/test_secrets.py",
    "conformance/test_functions.py",
    "conformance/test_typed_functions.py",
    "conformance/test_snapshots.py",
    "conformance/test_sleep_and_usage.py",
    "integration/test_lifecycle.py",
    "integration/test_disks.py",
    "integration/test_wrap.py",
    "integration/test_database_rooms.py",
    "integration/test_image_steps.py",
    "unit/test_arguments.py",
]
# Tests with these in their names are slow, and show nothing about an account that the rest do not.
# They are left out, unless EVERY_CASE is set.
SLOW_FOR_ANY_ACCOUNT = """
    figures_and_data_frames numpy_fits share_no_state_or_randomness draw_different_random_numbers
    duckdb conda_gives conda_adds npm_packages a_failed_step builds_at_once with_only_sh
    first_on_path while_writes_go_on not_during_a_query a_driver_that_lies
    ignores_the_interrupt very_many_items a_stall_does_not malformed_reply at_any_moment
    83886080 an_idle_room_sleeps_and_wakes a_running_command_is_not_idle traffic_to_an_exposed_port
    test_the_command_line keeps_the_deadline gives_credit a_bad_frame
    cannot_change_what_the_host_runs wherever_its_folder_lives denials_are_listed a_stdio_server
    git_settings_that_the_user_has where_it_would_be_lost runs_nothing_that_the_command_wrote
""".split()  # noqa: SIM905
# These download a program, which is the same work for either account.
SLOW_FOR_A_SECOND_ACCOUNT = ["postgres_from_conda_forge", "bubblewrap_is_installed"]
ONE_CASE_OF_A_SLOW_TEST = (
    "test_it_cannot_change_what_the_host_runs_later and pre-commit and not vendor and not tools"
)
ROOTLESS_GVISOR_FILES = [
    "system/test_guest_walls.py",
    "conformance/test_mounts.py",
    "conformance/test_exec.py",
]


@pytest.fixture(scope="module")
def public():
    """A folder that any account can read, with a clean copy of the project in git."""
    # Not in /tmp, where the Pythons in it would show among a room's own files.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        folder = Path(name)
        folder.chmod(0o755)
        for file in git(PROJECT, "ls-files", "-co", "--exclude-standard").splitlines():
            if (PROJECT / file).exists():
                (folder / "source" / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(PROJECT / file, folder / "source" / file)
        for command in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "copy"]):
            git(folder / "source", *command)
        yield folder


@pytest.fixture(scope="module")
def wheel(public):
    """Built from the sdist. The test of a git URL covers fetching what that holds."""
    shutil.copytree(PROJECT / "guest/vendor", public / "source/guest/vendor")
    build = [sys.executable, "-m", "build", "--installer=uv", "--outdir", public / "dist"]
    must(*build, public / "source", timeout=800)
    return next(public.glob("dist/*.whl"))


def install(python, folder, *arguments):
    """Installs with uv, which takes a tenth of pip's time. The test of a git URL covers pip."""
    must(python, "-m", "venv", "--without-pip", folder)
    command = [find_uv_bin(), "pip", "install", "-q", "--python", folder / "bin/python"]
    must(*command, "-c", CONSTRAINTS, *arguments, timeout=800)
    return folder / "bin/python"


@pytest.fixture(scope="module")
def installed(public, wheel):
    """Gives a function that installs the wheel on a version of Python, and returns its `python`.

    conda-forge's builds are outside /usr, as those of pyenv and uv are.
    """

    @functools.cache
    def install_on(version):
        (prefix := public / f"python-{version}").mkdir()
        installer = PROJECT / "src/sandroom/images/tools/conda_install.py"
        must(sys.executable, "-P", installer, prefix, f"python={version}")
        tools = ["pytest", "pytest-timeout", "hypothesis", "trustme", "pydantic"]
        # An ordinary user cannot write bytecode here, and would compile modules in each process.
        venv = public / f"venv-{version}"
        return install(prefix / "bin/python", venv, "--compile-bytecode", wheel, *tools)

    return install_on


def test_the_wheel_holds_programs_for_both_processors(wheel):
    with zipfile.ZipFile(wheel) as archive:
        for machine, number in (("x86_64", 62), ("aarch64", 183)):
            for program in ("roomd", "launcher", "reseed.node", "fork.so"):
                assert archive.read(f"sandroom/_guest/{machine}/{program}")[18] == number
        assert "sandroom/py.typed" in archive.namelist()


def test_the_wheel_fits_every_system(wheel):
    assert wheel.name.endswith("-py3-none-any.whl")


@pytest.mark.parametrize("system", ["windows", "aarch64-apple-darwin", "x86_64-apple-darwin"])
def test_each_dependency_has_a_wheel_for(system):
    options = ["--only-binary=:all:", f"--python-platform={system}", "--python-version=3.14"]
    assert "wasmtime==" in uv("pip", "compile", "pyproject.toml", *options, cwd=PROJECT)


def test_the_main_job_and_verify_run_from_the_wheel(installed, tmp_path):
    python = installed(EQUIPPED_PYTHON)
    assert must(python, "-c", MAIN_JOB, cwd=tmp_path) == "3\n"
    verify = ["-m", "sandroom", "verify", "--wall", "isolate", "--html", tmp_path / "report"]
    assert "coverage 83%" in must(python, *verify)


def test_the_main_job_runs_from_a_git_url(public, tmp_path):
    must(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-compile"]
    must(*pip, "-c", CONSTRAINTS, f"git+file://{public}/source", timeout=800)
    assert must(python, "-c", MAIN_JOB, cwd=tmp_path) == "3\n"


def test_a_python_outside_the_system_works_and_hides_its_packages(installed):
    python = installed(EQUIPPED_PYTHON)  # that of a virtual environment
    prefix = python.resolve().parents[1]
    (prefix / "private").touch()
    (prefix / f"lib/python{EQUIPPED_PYTHON}/site-packages/private.py").touch()
    env = os.environ | {"SANDROOM_PYTHON": str(python)}
    uses_its_data = """
import curses, sqlite3, ssl, zoneinfo
curses.setupterm("xterm", 1)
zoneinfo.ZoneInfo("Europe/Paris")"""
    script = f"python -c '{uses_its_data}'; python -V; find {prefix} -name 'private*'"
    printed = cli("exec", "sh", "-ec", script, env=env).stdout
    assert printed.startswith(f"Python {EQUIPPED_PYTHON}") and "private" not in printed
    assert must(sys.executable, "-c", MAIN_JOB, env=env) == "3\n"


def delegate_cgroups(cleanup):
    """Cgroups of the test's own that the account may manage. Gives the files that join them."""
    group = cgroups.Cgroup(cgroups.find_parents(), f"sandroom-test-{os.getpid()}")
    cleanup.callback(cgroups.remove_cgroups, group.folders, 5)
    group.create()
    for folder in group.folders:
        must("chown", "-R", str(ACCOUNT), folder)
    return [f"{folder}/cgroup.procs" for folder in group.folders]


def own_folder(folder):
    folder.mkdir(mode=0o700, exist_ok=True)
    os.chown(folder, ACCOUNT, ACCOUNT)
    return folder


@contextmanager
def ordinary_user(public, installed, equipped, tmp_path):
    """Gives functions that run Python, and tests, as an account with or without ids and cgroups."""
    if os.geteuid():
        pytest.skip("this whole run is an ordinary user's")
    need("newuidmap", "setpriv")
    account_home = own_folder(Path(tempfile.mkdtemp(dir=public)))
    # The account exists only in a mount namespace of this test.
    tables = {"passwd": f"tester:x:{ACCOUNT}:{ACCOUNT}::{account_home}:/bin/sh\n"}
    tables |= dict.fromkeys(("subuid", "subgid"), "tester:800000:65536\n" * equipped)
    steps = []
    for name, text in tables.items():
        (tmp_path / name).write_text(text)
        steps.append(f"mount --bind {tmp_path / name} /etc/{name}")
    with ExitStack() as cleanup:
        steps += [f"echo $$ > {path}" for path in (delegate_cgroups(cleanup) if equipped else [])]
        steps.append(f'exec setpriv --reuid {ACCOUNT} --regid {ACCOUNT} --clear-groups "$@"')
        env = {"HOME": str(account_home), "PATH": "/usr/local/bin:/usr/bin:/usr/sbin"}
        env |= {"ACCOUNT_IS_LIMITED": "" if equipped else "1", "BACKENDS": "container"}
        env["SANDROOM_RUNSC"] = shutil.copy(os.environ["SANDROOM_RUNSC"], public)
        env["SANDROOM_HOME"] = env["TEST_CACHES"] = str(own_folder(account_home / "sandroom"))

        def run_python(*arguments, timeout=800, **more):
            done = run(
                *("unshare", "--mount", "sh", "-ec", "; ".join(steps), "sh", installed, *arguments),
                env=os.environ | env | more,
                cwd=account_home,
                timeout=timeout,
            )
            assert done.returncode == 0, done.stdout[-20000:] + done.stderr
            return done.stdout

        def run_tests(names, *flags, **more):
            flags += ("-q", "-p", "no:cacheprovider", "--tb=short")
            flags += ("--basetemp", account_home / "tmp")
            files = [public / "source/tests" / name for name in names]
            return run_python("-m", "pytest", *flags, *files, **more).splitlines()[-1]

        yield run_python, run_tests


@pytest.mark.parametrize("equipped", [False, True], ids=["bare", "with ids and cgroups"])
def test_as_an_ordinary_user(public, installed, equipped, tmp_path):
    version = EQUIPPED_PYTHON if equipped else BARE_PYTHON
    slow = SLOW_FOR_ANY_ACCOUNT + SLOW_FOR_A_SECOND_ACCOUNT * equipped
    quick = f"not ({' or '.join(slow)}) or ({ONE_CASE_OF_A_SLOW_TEST})"
    picks = [] if os.environ.get("EVERY_CASE") else ["-k", quick]
    with ordinary_user(public, installed(version), equipped, tmp_path) as (run_python, run_tests):
        assert f"Python {version}." in run_python("-m", "sandroom", "exec", "python", "-V")
        summary = run_tests(ACCOUNTS_FILES, "-m", "not root_only", *picks)
        assert ("skipped" in summary) != equipped
        summary = run_tests(ROOTLESS_GVISOR_FILES, "-m", "rootless_gvisor", BACKENDS="gvisor")
        assert "6 passed" in summary
        if not equipped:  # it starts runsc itself, which needs no ids
            report = run_python("-m", "sandroom", "bench", "--samples=1", "--json")
            assert json.loads(report)["series"]["runsc"]["accepted"]["n"] == 1


if os.environ.get("EVERY_CASE"):

    @pytest.mark.timeout(3600)
    def test_real_programs_as_an_ordinary_user(public, wheel, tmp_path):
        tools = ["pytest", "pytest-timeout", "playwright"]
        python = install(SYSTEM_PYTHON, public / "programs", "--compile-bytecode", wheel, *tools)
        debian = shutil.copytree(debian_layout(), public / "debian")
        with ordinary_user(public, python, True, tmp_path) as (_, run_tests):
            files = ["system/test_compatibility.py"]
            assert "skipped" not in run_tests(files, timeout=3500, TEST_DEBIAN_LAYOUT=str(debian))


def test_a_real_projects_suite_gives_the_same_counts_in_a_room(tmp_path):
    download = ["download", "-q", "--no-deps", "--no-binary", "click", "-d", tmp_path]
    must(sys.executable, "-m", "pip", *download, "-c", CONSTRAINTS, "click")
    (tmp_path / "project").mkdir()
    must("tar", "-xf", *tmp_path.glob("click-*.tar.gz"), "-C", tmp_path / "project")
    (project,) = (tmp_path / "project").iterdir()
    arguments = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "-p", "no:timeout"]

    def counts(output):
        return re.findall(r"(\d+) ([a-z]+)", output.splitlines()[-1].partition(" in ")[0])

    with Room(packages=[f"pytest=={pytest.__version__}", project]) as room:
        room.upload(project, "project")
        inside = counts(room.exec(["python", *arguments], cwd="project", timeout=300).stdout)
    env = {"PATH": "/usr/local/bin:/usr/bin", "LANG": "C.UTF-8", "HOME": str(tmp_path)}
    outside = counts(run(sys.executable, *arguments, cwd=project, env=env).stdout)
    print(inside)
    assert inside == outside and int({kind: n for n, kind in inside}["passed"]) > 1000


def test_the_demo(tmp_path):
    printed = must(sys.executable, PROJECT / "examples/demo.py", tmp_path)
    assert printed.count("stopped: ") == 3
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "summary.csv").read_text().startswith("region,count,sum,mean\neast,")

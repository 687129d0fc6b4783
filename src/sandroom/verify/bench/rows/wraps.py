"""The contenders of the rows for `sandroom wrap`, in a repository of 50,000 files."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sandroom.api.settings import Settings
from sandroom.verify.bench.rows.projects import GIT_FILES, git_commit
from sandroom.verify.bench.rows.work import Work, expect, run
from sandroom.verify.bench.worker import NotMeasuredError

_SANDROOM = (sys.executable, "-P", "-m", "sandroom")


@contextmanager
def _project(count: int) -> Iterator[Path]:
    if not shutil.which("git"):
        raise NotMeasuredError("git is not installed.")
    with tempfile.TemporaryDirectory() as folder:
        project = Path(folder, "project").resolve()
        run("git", "init", "-q", "-b", "main", project)
        os.chdir(project)
        subprocess.run(
            ["git", "fast-import", "--quiet"], input=git_commit(count).encode(), check=True
        )
        run("git", "reset", "-q", "--hard")
        if count:
            (project / "cache0").mkdir()
        # The worker has a home of its own for histories, with the caches of the user's.
        settings, home = Settings.from_environment(), Path(folder, "home")
        home.mkdir(mode=0o700)
        for name in ("roots", "tools"):
            (home / name).symlink_to(settings.folder(name))
        os.environ["SANDROOM_HOME"] = str(home)
        try:
            yield project
        finally:
            os.chdir("/")


def _wrap() -> tuple[float, float]:
    """The seconds until a wrapped command's first output, and from there until wrap has ended.

    The user has changed a file since the last wrap, and the command changes one too.
    """
    Path("edited").write_text(os.urandom(8).hex())
    command = [*_SANDROOM, "wrap", "sh", "-c", "echo >> edited; echo ready"]
    started = time.perf_counter()
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        assert process.stdout
        expect(process.stdout.readline() == b"ready\n")
        ready = time.perf_counter()
    expect(process.returncode == 0)
    return ready - started, time.perf_counter() - ready


def start_in_large_project() -> Work:
    with _project(GIT_FILES):
        yield lambda: _wrap()[0]


def exit_in_large_project() -> Work:
    with _project(GIT_FILES):
        yield lambda: _wrap()[1]


def first_start_in_large_project() -> Work:
    def work() -> float:
        shutil.rmtree(Settings.from_environment().folder("projects"))
        return _wrap()[0]

    os.environ["SANDROOM_QUIET"] = "1"
    with _project(GIT_FILES):
        yield work


def start_in_empty_project() -> Work:
    with _project(0):
        yield lambda: _wrap()[0]


def two_empty_starts_and_git_status() -> Work:
    def work() -> float:
        os.chdir(empty)
        seconds = 2 * _wrap()[0]
        started = time.perf_counter()
        expect(run("git", "-C", large, "status", "--porcelain") == "")
        return seconds + time.perf_counter() - started

    with _project(GIT_FILES) as large, _project(0) as empty:
        yield work

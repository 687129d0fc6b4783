"""`sandroom undo` after real wraps. tests/unit/test_undo.py has the cases that need no room."""

import os
import re
import subprocess
import sys

import pytest
from support import cli, git


@pytest.fixture
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "home/project").mkdir(parents=True)
    (folder.parent / ".gitconfig").write_text("[user]\nname = Test\nemail = test@example.com\n")
    monkeypatch.setenv("HOME", str(folder.parent))
    monkeypatch.chdir(folder)
    (folder / "file").write_text("one\n")
    git(folder, "init", "-q")
    git(folder, "add", "file")
    git(folder, "commit", "-qm", "First")
    (folder / "file").write_text("edited\n")
    return folder


def assert_undone(project):
    """A `git` that the project has on PATH must not run."""
    (project / ".git/git").write_text(f"#!/bin/sh\ntouch {project}/ran")
    (project / ".git/git").chmod(0o755)
    done = cli("undo", env=os.environ | {"PATH": f"{project}/.git:{os.environ['PATH']}"})
    assert done.returncode == 0 and "restore file\n" in done.stdout, done.stderr
    assert sorted(os.listdir()) == [".git", "file"] and (project / "file").read_text() == "edited\n"
    assert git(project, "log", "--all", "--format=%s") == "First\n"
    assert git(project, "status", "--short") == " M file\n"


def test_a_killed_wrap_is_undone_with_what_its_sweep_set_aside(project):
    script = "rm -rf .git file; touch .envrc new; echo ready; cat"
    command = [sys.executable, "-m", "sandroom", "wrap", "sh", "-c", script]
    with subprocess.Popen(command, stdin=-1, stdout=-1, stderr=-1) as process:
        assert process.stdout.readline() == b"ready\n"
        process.kill()
        process.stderr.read()  # it ends when the watchers do
    (project / "new").write_text("mine")
    done = cli("undo")
    assert done.returncode == 125 and "new was changed afterwards" in done.stderr
    (project / "new").write_text("")
    assert_undone(project)


def test_an_applied_review_is_undone_and_a_wrap_that_only_looks_is_skipped(project):
    script = "echo two > file; git commit -qam Second"
    done = cli("wrap", "--review", "sh", "-c", script, start_new_session=True)
    assert cli("review", "apply", re.search(r"review show (\S+?),", done.stderr)[1]).returncode == 0
    assert cli("wrap", "git", "status").returncode == 0
    assert_undone(project)

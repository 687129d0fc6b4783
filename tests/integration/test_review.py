"""`wrap --review` with real rooms. test_review_files.py has the parts that need none."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import PROJECT, Terminal, cli, eventually, git, host_processes, unique_seconds

from sandroom.cli.reviews.store import KeptReview


@pytest.fixture
def project(tmp_path, monkeypatch):
    home = tmp_path / "home"
    folder = home / "project"
    folder.mkdir(parents=True)
    (home / ".gitconfig").write_text("[user]\nname = Test\nemail = test@example.com\n")
    (folder / "file").write_text("one\n")
    (folder / ".gitignore").write_text("build/\n")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(folder)
    git(folder, "init", "-q", "-b", "main")
    git(folder, "add", ".")
    git(folder, "commit", "-qm", "First")
    yield folder
    for kept in KeptReview.all():
        kept.drop()


def wrap(script, *flags):
    return cli("wrap", "--review", *flags, "sh", "-c", script, start_new_session=True)


def only_review():
    (kept,) = KeptReview.all()
    return kept


def saved_text(path="file"):
    review = (kept := only_review()).load()
    with kept.contents() as contents:
        (change,) = (change for change in review.folders[0].changes if change.path == path)
        return contents.read(change.after).decode()


def apply(*flags):
    return cli("review", "apply", only_review().id, *flags)


def test_review_asks_first(project):
    script = r"test -t 0 && echo two > file; printf '\033[2J' > sly; touch .git/hooks/x"
    with Terminal("wrap", "--review", "--", "sh", "-c", script) as terminal:
        terminal.expect("[y/N]")
        assert "+two" in terminal.seen and "\x1b[2J" not in terminal.seen
        assert (project / "file").read_text() == "one\n"
        terminal.type("y\n")
        assert terminal.wait() == 1
    assert (project / "file").read_text() == "two\n" and not (project / ".git/hooks/x").exists()
    assert KeptReview.all() == []


@pytest.mark.parametrize("keys", ["\n", "\x04", "\x03"], ids=["enter", "end of input", "ctrl-c"])
def test_any_other_answer_keeps_the_changes(project, keys):
    with Terminal("wrap", "--review", "--", "sh", "-c", "echo two > file") as terminal:
        terminal.expect("[y/N]")
        terminal.type(keys)
        terminal.expect("kept as review")
    assert (project / "file").read_text() == "one\n" and saved_text() == "two\n"


def test_closing_the_terminal_on_a_running_command_keeps_the_changes(project):
    master, slave = os.openpty()
    script = "echo two > file; echo ready; sleep 600"
    command = ["setsid", "--ctty", sys.executable, "-m", "sandroom", "wrap", "--review"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave)
    with subprocess.Popen([*command, "sh", "-c", script], **streams):
        os.close(slave)
        with open(master, "rb", buffering=0) as terminal:
            assert any(b"ready" in line for line in terminal)
    assert saved_text() == "two\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_killing_wraps_whole_job_keeps_the_changes_and_ends_the_command(project, number):
    seconds = unique_seconds()
    script = f"echo two > file; echo ready; exec sleep {seconds}"
    command = [sys.executable, "-m", "sandroom", "wrap", "--review", "sh", "-c", script]
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(command, **options) as process:
        assert process.stdout.readline() == b"ready\n"
        assert only_review().is_running()
        os.killpg(process.pid, number)
    assert saved_text() == "two\n"
    eventually(lambda: not host_processes(seconds))


def test_a_full_room_at_the_end_of_its_life_keeps_the_changes(project):
    script = """echo two > file; cat /dev/zero > full
        for _ in 1 2 3 4 5 6 7 8 9; do (trap '' TERM; sleep 600 &); done; exec sleep 600"""
    done = wrap(script, "--disk=2MiB", "--processes=8", "--memory=32MiB", "--lifetime=6")
    assert done.returncode == 124 and saved_text() == "two\n"


def test_without_a_terminal_there_is_a_patch_too(project):
    done = wrap("echo two > file; git commit -qam Second; exit 3")
    assert done.returncode == 3 and (project / "file").read_text() == "one\n"
    words = done.stderr.replace(",", " ").split()
    git(project, "apply", next(word for word in words if word.endswith(".patch")))
    assert (project / "file").read_text() == "two\n"

    git(project, "commit", "-qam", "Mine")
    git(project, "gc", "-q")  # which leaves no file under refs/ to show the new commit
    refused = apply()
    assert refused.returncode == 125 and "refs/heads/main" in refused.stderr
    assert git(project, "log", "--format=%s").split() == ["Mine", "First"]


def test_ignored_bulk_and_what_cannot_be_saved_cost_nothing_of_the_rest(project):
    script = """echo two > file; mkdir -p build/closed; truncate -s 260M build/large
        echo kept > build/closed/inner; chmod 0 build/closed/inner build/closed
        (mkdir deep; cd deep; echo kept > near; for _ in $(seq 21); do
            mkdir $(printf %0200d 0); cd -P 0*; done) 2> /dev/null
        mkfifo pipe; truncate -s 1T absurd; git rm -q --cached file; echo file >> .gitignore"""
    shown = wrap(script).stderr
    assert "+two" in shown and "ignored by git: build (2 added" in shown and len(shown) < 12_000
    assert "left out: pipe" in shown and "left out: absurd" in shown
    assert apply().returncode == 0 and KeptReview.all() == []
    assert (project / "deep/near").read_text() == "kept\n"
    assert (project / "build/large").stat().st_size == 260 << 20
    assert (project / "build/closed/inner").read_text() == "kept\n"


def test_commits_are_listed_and_apply_after_git_has_been_used(project):
    script = r"""echo two > file; git commit -qam "$(printf 'Second\033[2J')"; git tag v1
        git init -q nested; mkdir .vscode; echo '{}' > .vscode/tasks.json"""
    shown = wrap(script).stderr
    assert "+two" in shown and r"Second\x1b[2J" in shown and "refs/tags/v1" in shown
    assert ".git/" not in shown and "held back: .vscode" in shown

    os.utime(project / "file", (1, 1))
    (project / "mine").write_text("mine\n")
    git(project, "status")
    git(project, "gc", "-q")
    assert apply().returncode == 0
    assert git(project, "log", "--format=%f").split() == ["Second-2J", "First"]
    assert git(project, "status", "--short").split() == ["??", "mine", "??", "nested/"]
    git(project, "fsck", "--strict")
    assert (project / "nested/.git/config").exists() and not (project / ".vscode").exists()
    assert apply("--unprotect", ".vscode").returncode == 0 and KeptReview.all() == []
    assert (project / ".vscode/tasks.json").exists()


def test_what_the_user_changes_while_the_command_runs_is_not_overwritten(project):
    script = "echo two > file; echo more >> .gitignore; echo new > new; echo ready; read _"
    command = [sys.executable, "-m", "sandroom", "wrap", "--review", "sh", "-c", script]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(command, **options) as process:
        assert process.stdout.readline() == b"ready\n"
        (project / "file").write_text("mine\n")
        (project / ".gitignore").unlink()
    refused = apply()
    assert "'file' changed" in refused.stderr and "'.gitignore' changed" in refused.stderr
    assert sorted(os.listdir(project)) == [".git", "file"]
    assert (project / "file").read_text() == "mine\n"


def test_a_linked_worktree_with_a_hidden_file_and_hooks_that_were_set_up_later(
    project, monkeypatch
):
    git(project, "worktree", "add", "-q", linked := project.parent / "linked")
    (linked / ".env").write_text("KEY=canary\n")
    monkeypatch.chdir(linked)
    script = "echo two > file; git commit -qam Second; mkdir tools; echo : > tools/pre-commit"
    shown = wrap(script).stderr
    assert "Second" in shown and "canary" not in shown and "objects" not in shown
    git(project, "config", "core.hooksPath", "tools")
    assert "held back: tools" in apply().stderr
    assert git(linked, "log", "--format=%s").split() == ["Second", "First"]
    assert git(linked, "status", "--short") == "?? .env\n"
    assert (linked / ".env").read_text() == "KEY=canary\n"


def test_a_project_below_the_top_of_its_repository(project, monkeypatch):
    (below := project / "below").mkdir()
    monkeypatch.chdir(below)
    assert "Second" in wrap("echo new > new; git add new; git commit -qm Second").stderr
    assert apply().returncode == 0 and git(project, "status", "--short") == ""
    assert git(project, "ls-files", "below") == "below/new\n"


def test_a_patch_that_the_first_release_kept(project, home):
    Path(home, "reviews").mkdir(exist_ok=True)
    shutil.copy(PROJECT / "tests/formats/review-v0.patch", Path(home, "reviews/abc123.patch"))
    (row,) = json.loads(cli("review", "ls", "--json").stdout)
    assert (row["id"], row["state"]) == ("abc123", "patch")
    done = cli("review", "apply", "abc")
    assert done.returncode == 0, done.stderr
    assert (project / "file").read_text() == "two\n" and (project / "data").read_bytes() == b"a\0b"
    assert not (project / ".git/COMMIT_NOTE").exists() and only_review().is_only_a_patch


def test_format_1_lists_shows_exports_applies_and_drops(tmp_path, monkeypatch):
    monkeypatch.setenv("SANDROOM_HOME", str(tmp_path / "home"))
    kept = shutil.copytree(PROJECT / "tests/formats/review-v1", tmp_path / "home/reviews/abc")
    manifest = Path(kept, "review.json")
    (project := tmp_path / "project").mkdir()
    manifest.write_text(manifest.read_text().replace('"/project"', f'"{project}"'))
    (project / "file").write_text("one\n")
    (project / "file").chmod(0o644)
    assert "abc  kept" in cli("review").stdout
    shown = cli("review", "show", "abc").stdout
    assert "-one\n+two\n" in shown and "ignored by git: build" in shown
    assert cli("review", "export", "abc", tmp_path / "copy").returncode == 0
    assert (tmp_path / "copy/build/out").read_bytes() == b"a\0b"

    (project / "build").mkdir()
    (project / "build/out").write_text("mine")
    assert "held back: build" in cli("review", "apply", "abc", "--exclude", "link").stderr
    assert sorted(os.listdir(project)) == ["build", "file"]
    assert (project / "file").read_text() == "two\n"
    assert (project / "build/out").read_text() == "mine"
    assert cli("review", "drop", "abc").returncode == 0 and not os.listdir(kept.parent)


def test_the_count_of_files_is_that_of_the_diff(project):
    wrap("echo two > file; git commit -qam Second")
    assert json.loads(cli("review", "ls", "--json").stdout)[0]["files"] == 1
    assert "to 1 file and git's own files" in apply().stderr

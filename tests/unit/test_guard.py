"""The guard and its sweep, with the test in the place of the room."""

import os
import random
import re
import shutil
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from support import PROJECT, git, must

from sandroom.cli.guards.path_rules import rules_for
from sandroom.cli.wrap.outer_repository import outer_repository
from sandroom.guards.git_folders import repository_at, tracked_files
from sandroom.guards.git_hooks import pin_common_folder
from sandroom.guards.guard import Guard
from sandroom.guards.recovery import finish_abandoned
from sandroom.guards.rules import NameSieve, Rules
from sandroom.sdk.policy import Policy


@pytest.fixture
def project(tmp_path):
    git(tmp_path, "init", "-q", "project")
    return tmp_path / "project"


def touch(*paths):
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("text")


@pytest.mark.parametrize(("version", "left"), [(1, [".envrc", ".vscode"]), (2, [".vscode"])])
def test_a_record_that_a_crash_left_is_finished(project, tmp_path, version, left):
    sample = (PROJECT / f"tests/formats/wrap-v{version}.json").read_text()
    (record := tmp_path / f"v{version}-0.json").write_text(sample.replace("/PROJECT", str(project)))
    names = [".git/config.worktree", ".envrc", ".vscode"]
    touch(*(project / name for name in names))
    finish_abandoned(tmp_path, project)
    assert [name for name in names if (project / name).exists()] == left and not record.exists()


def test_a_swapped_folder_and_a_long_name_are_set_aside(project):
    long = project / ("a" * 240 + ".code-workspace")
    touch(project / "app/.envrc", project / "node_modules/x/.envrc")
    with Guard(project) as guard:
        guard.start()
        (project / "app").rename(project / "moved")
        (project / "node_modules/x").rename(project / "app")
        touch(long)
    assert (project / "moved/.envrc").exists()
    assert not (project / "app/.envrc").exists() and not long.exists()


def test_a_file_that_the_user_saves_meanwhile_stays(project, capsys):
    touch(project / ".envrc", project / ".env", project / "a", project / "b")
    with Guard(project) as guard:
        guard.start()
        (project / "a").rename(project / ".envrc")
        (project / "b").rename(project / ".env")
    assert (project / ".envrc").exists() and capsys.readouterr().err.count("from outside") == 2


def test_a_symlink_cannot_aim_an_exception_at_another_file(project):
    (project / "allowed").symlink_to(".env")
    rules = rules_for(Policy(show=["allowed"], hide=["allowed"]), project)
    assert rules.show == ["allowed"] and ".env" in rules.hide


def test_a_git_file_cannot_claim_another_projects_repository(project, tmp_path):
    git(project, "commit", "-qm", "start", "--allow-empty")
    git(project, "worktree", "add", "-q", linked := tmp_path / "linked")
    assert outer_repository(linked, []).git_folders == [project / ".git"]
    (other := tmp_path / "unpacked").mkdir()
    for target in (".git", ".git/worktrees/linked"):
        (other / ".git").write_text(f"gitdir: {project / target}\n")
        outer = outer_repository(other, [])
        assert not outer.git_folders and "another work tree" in outer.refusal


def test_a_repository_of_the_home_folder_is_not_shown(project, monkeypatch):
    (project / "app").mkdir()
    monkeypatch.setenv("HOME", str(project))
    outer = outer_repository(project / "app", [])
    assert not outer.git_folders and not outer.work_tree


@pytest.mark.parametrize("hashing", ["sha1", "sha256"])
def test_the_index_is_read_without_running_the_repositorys_programs(tmp_path, hashing):
    git(tmp_path, "init", "-q", f"--object-format={hashing}")
    touch(tmp_path / (name := os.fsdecode(b"a/\xff\n")))
    git(tmp_path, "add", "-A")
    git(tmp_path, "update-index", "--split-index")
    git(tmp_path, "config", "core.fsmonitor", f"touch {tmp_path}/ran #")
    assert tracked_files(repository_at(tmp_path)) == {name}
    assert not Path(tmp_path, "ran").exists()
    git(tmp_path, "ls-files", "--modified")
    assert Path(tmp_path, "ran").exists()


def descriptors_of(path):
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):  # another thread has closed it
            if link.readlink() == path:
                yield int(link.name)


def test_commondir_goes_though_a_starting_child_has_its_descriptor(project):
    path = project / ".git/commondir"
    with ExitStack() as children:
        with ExitStack() as held:
            pin_common_folder(path.parent, held)
            (own,) = descriptors_of(path)
            children.callback(os.close, os.dup(own))
        assert not path.exists()


def test_a_git_file_cannot_claim_a_separate_git_folder_or_a_neighbours(project, tmp_path):
    git(tmp_path, "init", "-q", "--separate-git-dir", apart := tmp_path / "apart.git", "own")
    touch(tmp_path / "own/file", tmp_path / "unpacked/file")
    git(tmp_path / "own", "add", "file")
    assert outer_repository(tmp_path / "own", []).git_folders == [apart]
    (tmp_path / "unpacked/.git").write_text(f"gitdir: {apart}\n")
    (tmp_path / "below").mkdir()
    (tmp_path / ".git").write_text("gitdir: project/.git\n")
    for name in ("unpacked", "below"):
        outer = outer_repository(tmp_path / name, [])
        assert not outer.git_folders and not outer.work_tree
        assert "another work tree" in outer.refusal


def test_the_sieve_misses_no_name_that_a_pattern_matches():
    rng = random.Random(1)
    for extra in ([], ["**/*.PEM", "a?c*"], ["**/*key*"], ["a/**"]):
        paths = Rules(protect=extra).protected
        shapes = [*paths.last_names, "plain"]
        names = {
            re.sub(r"[*?]", lambda _: rng.choice(["", "x", ".", "ß\n"]), rng.choice(shapes))
            for _ in range(1000)
        }
        names |= {f"{name.upper()}. " for name in names}
        matched = set(filter(paths.may_end_with, names))
        assert matched and matched <= NameSieve(paths.last_names).pick(names)


@pytest.mark.parametrize(
    "script",
    [
        "mv x .git",
        "ln -s x .git",
        "mkdir .git; echo ../x > .git/commondir",
        "mkdir .git; printf '[core]\\nhooksPath = x/hooks\\n' > .git/config",
    ],
)
def test_a_later_git_init_arms_no_hook(tmp_path, script):
    (folder := tmp_path / "plain").mkdir()
    with Guard(folder) as guard:
        guard.start()
        touch(hook := folder / "x/hooks/pre-commit")
        hook.write_text("#!/bin/sh\ntouch ran\n")
        hook.chmod(0o755)
        must("sh", "-ec", script, cwd=folder)
    git(folder, "init", "-q")
    git(folder, "commit", "-qm", "First", "--allow-empty")
    assert not (folder / "ran").exists()


def test_the_sweep_runs_though_the_home_was_removed(project, tmp_path, monkeypatch):
    monkeypatch.setenv("SANDROOM_HOME", str(home := tmp_path / "home"))
    with Guard(project) as guard:
        guard.start()
        touch(project / ".envrc")
        shutil.rmtree(home)
    assert not (project / ".envrc").exists()

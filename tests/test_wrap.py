import os
import shutil
import subprocess
import sys

import pytest
from support import cli, git, must

import sandroom


@pytest.fixture
def project(tmp_path, monkeypatch):
    home = tmp_path / "home"
    folder = home / "project"
    folder.mkdir(parents=True)
    (home / "canary").write_text("private")
    (home / ".gitconfig").write_text("[user]\nname = Test\nemail = test@example.com\n")
    (folder / "file").write_text("one\n")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(folder)
    git(folder, "init", "-q")
    return folder


def wrap(script, *flags):
    return cli("wrap", *flags, "--", "bash", "-c", script)


def test_git_works_and_nothing_is_littered(project):
    before = set(os.listdir(".git"))
    done = wrap(
        "git add -A && git diff --cached --name-only && git commit -qm first && touch new; exit 9"
    )
    assert (done.stdout, done.returncode) == ("file\n", 9), done.stderr
    assert sorted(os.listdir()) == [".git", "file", "new"]
    assert set(os.listdir(".git")) - before == {"index", "logs", "COMMIT_EDITMSG"}
    assert (project / "new").stat().st_uid == os.getuid()
    assert git(project, "log", "--format=%an %s") == "Test first\n"


def test_it_sees_and_writes_only_the_project(project):
    done = wrap("ls -A ..; cat ../canary; echo x > ../outside; echo x > inside")
    assert done.stdout == "project\n"
    assert (project / "inside").exists() and not (project.parent / "outside").exists()
    assert wrap("cat ../canary", "--mount", project.parent / "canary").stdout == "private"


@pytest.mark.parametrize(
    "change",
    [
        "echo x > .git/hooks/pre-commit",
        "git config core.pager x",
        "echo x > .git/commondir",
        "mv .git .old",
        "mv .git/hooks .git/old",
        "echo x > tools/hooks/pre-commit",
        "mv tools old",
        "echo x >> shared.gitconfig",
        "echo x >> linked-hook",
        "echo x >> filter.sh",
        "echo x > vendor/.git/hooks/pre-commit",
        "echo '#' >> policy.toml",
        "rm policy.toml",
    ],
)
def test_it_cannot_change_what_the_host_runs_later(project, change):
    must(
        "sh", "-c", "mkdir -p tools/hooks; touch shared.gitconfig linked-hook filter.sh policy.toml"
    )
    git(project, "init", "-q", "vendor")
    git(project, "config", "core.hooksPath", "tools/hooks")
    git(project, "config", "filter.x.clean", "sh filter.sh")
    git(project, "config", "include.path", "../shared.gitconfig")
    (project / ".git/hooks/pre-push").symlink_to("../../linked-hook")
    done = wrap(f"touch ran; {change}", "--policy", "policy.toml")
    assert done.returncode == 1 or "could not" in done.stderr, done.stderr
    assert (project / "ran").exists()
    must("bash", "-c", change)


ARM = """git init -q clean; git init -q armed; echo x > armed/.git/hooks/pre-commit
git -C armed config core.pager x; git init -q astray; git -C astray config core.worktree /tmp
echo x > .git/config.worktree; mkdir .git/rebase-merge
echo exec x > .git/rebase-merge/git-rebase-todo
chmod 111 armed"""
ARMED = ["armed/.git/hooks/pre-commit", "armed/.git/config", "astray/.git/config"]
ARMED += [".git/config.worktree", ".git/rebase-merge/git-rebase-todo"]


def test_what_is_new_and_would_run_is_set_aside(project):
    done = wrap(f"{ARM}; mkdir -p deep$(printf '/a%.0s' $(seq 1100))")
    must("rm", "-r", "deep")
    assert (project / "clean/.git/config").exists() and (project / "clean/.git/hooks").exists()
    assert not any((project / path).exists() for path in ARMED)
    assert done.stderr.count(": moved ") == len(ARMED)


@pytest.mark.parametrize("end", ["closed pipes", "sigkill"])
def test_it_is_set_aside_however_wrap_ends(project, end):
    command = [sys.executable, "-m", "sandroom", "wrap", "sh", "-c", f"{ARM}; echo armed; cat"]
    with subprocess.Popen(command, stdin=-1, stdout=-1, stderr=-1) as process:
        process.stdout.readline()
        assert all((project / path).exists() for path in ARMED)
        if end == "sigkill":
            process.kill()
    if end == "sigkill":
        wrap("true")
    assert [path for path in [*ARMED, ".git/commondir"] if (project / path).exists()] == []


def test_wrap_itself_runs_nothing_that_the_command_wrote(project, monkeypatch):
    canary = project.parent / "ran"
    (project / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{project}/bin:{os.environ['PATH']}")
    wrap(
        f"git init -q new; printf '#!/bin/sh\\ntouch {canary}' > bin/git; chmod +x bin/git;"
        f"echo \"open('{canary}', 'w')\" > sqlite3.py"
    )
    assert not canary.exists()
    must("git")
    assert canary.exists()


def test_an_installation_inside_the_project_is_read_only(project):
    shutil.copytree(os.path.dirname(sandroom.__file__), project / "sandroom")
    done = wrap("touch beside; echo >> sandroom/store/database.py")
    assert "Read-only" in done.stderr and (project / "beside").exists()


def test_denials_are_listed_with_their_flag_and_a_projects_policy_is_ignored(project, servers):
    server = servers.start()
    (project / "sandroom.toml").write_text(f"[network]\nallow = ['{server.rule}']")
    assert f"--allow {server.rule}" in wrap(f"curl -s {server.url}").stderr
    assert not server.requests
    assert wrap(f"curl -s {server.url}", "--allow", server.rule).stdout == "hello"


def test_the_home_folder_is_no_project(project):
    done = cli("wrap", "true", cwd=project.parent)
    assert done.returncode == 125 and "home folder" in done.stderr


def test_a_stdio_server_answers_line_by_line(project):
    command = [sys.executable, "-m", "sandroom", "wrap", "--", "sed", "-u", "s/ping/pong/"]
    with subprocess.Popen(command, stdin=-1, stdout=-1, text=True, bufsize=1) as server:
        for number in range(3):
            server.stdin.write(f"ping {number}\n")
            assert server.stdout.readline() == f"pong {number}\n"
    assert server.returncode == 0

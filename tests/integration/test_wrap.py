import os
import re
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


def test_a_file_cannot_be_moved_to_where_it_would_be_lost(project):
    done = wrap("mv file .. || mv file ../..; touch ~/x /tmp/x && echo scratch works")
    assert done.stdout == "scratch works\n" and (project / "file").exists()
    mode = project.stat().st_mode
    (beside := project / "sub").mkdir()
    assert cli("wrap", "--mount", f"{project}:rw", "touch", "../new", cwd=beside).returncode == 0
    assert (project / "new").exists() and project.stat().st_mode == mode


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
mkdir -p .vscode a/b/.claude; touch .vscode/tasks.json a/b/.claude/settings.json .envrc .mcp.json
mkdir astray/sub; echo gitdir: /elsewhere > astray/sub/.git; ln -s a .github
chmod 111 armed"""
ARMED = ["armed/.git/hooks/pre-commit", "armed/.git/config", "astray/.git/config"]
ARMED += [".git/config.worktree", ".git/rebase-merge/git-rebase-todo", "astray/sub/.git"]
ARMED += [".vscode", "a/b/.claude", ".envrc", ".mcp.json", ".github"]


def test_what_is_new_and_would_run_is_set_aside(project):
    done = wrap(f"{ARM}; mkdir -p deep$(printf '/a%.0s' $(seq 1100))")
    must("rm", "-r", "deep")
    assert (project / "clean/.git/config").exists() and (project / "clean/.git/hooks").exists()
    assert not any((project / path).exists() for path in ARMED)
    assert done.stderr.count(": moved ") == len(ARMED)
    for path in ARMED:
        assert f"--unprotect {path.removesuffix('/pre-commit')}\n" in done.stderr
    assert len([*project.glob("a/b/.claude.untrusted-*/settings.json")]) == 1


@pytest.mark.parametrize("end", ["closed pipes", "sigkill"])
def test_it_is_set_aside_however_wrap_ends(project, end):
    command = [sys.executable, "-m", "sandroom", "wrap", "sh", "-c", f"{ARM}; echo armed; cat"]
    with subprocess.Popen(command, stdin=-1, stdout=-1, stderr=-1) as process:
        process.stdout.readline()
        assert all((project / path).exists() for path in ARMED)
        if end == "sigkill":
            process.kill()
            process.stderr.read()  # it ends when the process that sweeps does
    assert [path for path in [*ARMED, ".git/commondir"] if (project / path).exists()] == []


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def commit(folder):
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", "start")


def test_files_that_run_unasked_are_read_only_unless_a_flag_or_key_allows_them(project):
    names = [".vscode/tasks.json", ".vscode/settings.json", "a/.envrc", "shared.json", "Makefile"]
    write(project, dict.fromkeys([*names, "a/code"], "old\n"))
    (project / ".mcp.json").symlink_to("shared.json")
    (project.parent / "policy.toml").write_text("protect = ['Makefile']\nunprotect = ['.envrc']")
    commit(project)
    script = f"for f in {' '.join(names)} .envrc; do echo new > $f; done; git mv a/code .; mv a b"
    done = wrap(script, "--policy", "../policy.toml", "--unprotect", ".vscode/settings.json")
    changed = [
        path for path in project.rglob("*") if path.is_file() and path.read_bytes() == b"new\n"
    ]
    assert sorted(changed) == [project / ".envrc", project / ".vscode/settings.json"]
    assert (project / "b/.envrc").exists() and (project / "code").exists()
    for name in (".vscode/tasks.json", "a/.envrc", "shared.json"):
        assert f"--unprotect {name}" in done.stderr


def test_env_files_are_hidden_and_git_records_no_change_to_them(project):
    write(project, {".env.example": "example\n", ".env.test": "canary\n", "keys/old": "canary\n"})
    commit(project)
    write(
        project, dict.fromkeys([".env", "a b/.env.local", "a b/.env.sample", "keys/new"], "canary")
    )
    write(project, {".env.local": "shown\n", "v/.env/pyvenv.cfg": "venv\n"})
    (project.parent / ".config/git").mkdir(parents=True)
    (project.parent / ".config/git/ignore").write_text(".env.local\nv\n")
    script = """cat .env* */.env.* v/.env/* keys/*; echo x > .env; git status --short
    echo two > file; git stash -q && git stash pop -q && git add -A && git commit -qm second"""
    done = wrap(script, "--show", ".env.local", "--hide", "keys")
    assert (done.stdout.split(), done.returncode) == (["example", "shown", "venv"], 0), done.stderr
    assert "--show .env " in done.stderr and "--show 'a b/.env.local'" in done.stderr
    assert git(project, "show", "--format=", "--name-only") == "file\n"
    assert git(project, "diff") == "" and (project / ".env").read_text() == "canary"


def test_a_review_holds_back_new_protected_files_until_they_are_named(project):
    git(project, "commit", "-qm", "start", "--allow-empty")
    git(project, "worktree", "add", "-q", linked := project.parent / "linked")
    write(linked, {".env": "canary"})
    script = "cat .env; touch .envrc .mcp.json code; git add code; git commit -qm second"
    done = cli("wrap", "--review", "sh", "-c", script, cwd=linked, start_new_session=True)
    assert "canary" not in done.stdout and sorted(os.listdir(linked)) == [".env", ".git"]
    review = re.search(r"review show (\S+?),", done.stderr)[1]
    done = cli("review", "apply", review, "--unprotect", ".envrc", cwd=linked)
    assert sorted(os.listdir(linked)) == [".env", ".envrc", ".git", "code"], done.stderr
    assert git(linked, "log", "--format=%s") == "second\nstart\n"
    cli("review", "drop", review)


def test_any_writable_mount_of_the_command_line_is_guarded(project):
    write(project, {".env": "canary", ".envrc": "old"})
    script = "cd /p; cat .env; for f in .envrc .git/hooks/x .mcp.json new; do echo new > $f; done"
    done = cli("exec", "--mount", ".:/p:rw", "bash", "-c", script)
    assert done.stdout == "" and "--unprotect .mcp.json" in done.stderr
    assert [os.path.exists(n) for n in (".git/hooks/x", ".mcp.json", "new")] == [False, False, True]
    assert (project / ".envrc").read_text() == "old"


@pytest.mark.parametrize("layout", ["submodule", "worktree", "separate", "subfolder"])
def test_git_works_wherever_its_folder_lives(project, layout):
    write(project, {"sub/file": "one\n", "other/code": "code\n"})
    commit(project)
    folder, beside = project / "sub", project.parent / "beside"
    if layout == "submodule":
        git(
            project, "-c", "protocol.file.allow=always", "submodule", "add", "-q", project, "module"
        )
        folder = project / "module"
    elif layout == "worktree":
        git(project, "worktree", "add", "-q", folder := project.parent / "linked")
    elif layout == "separate":
        git(
            project,
            "clone",
            "-q",
            "--separate-git-dir",
            "../git",
            ".",
            folder := project / "../copy",
        )
    git(folder, "worktree", "add", "-q", beside)
    git(folder, "config", "core.hooksPath", str((folder / "hooks").resolve()))
    write(project, {"notes": "canary", "other/build/notes": "canary"})
    script = f"""git status --short; cat {project}/notes {project}/other/build/notes
    echo two > file && git add -A && git commit -qm second; git worktree prune
    common=$(git rev-parse --git-common-dir)
    for f in $common/hooks/x $common/config hooks/x {project}/file; do echo x >> $f; done; true"""
    done = cli("wrap", "bash", "-c", script, cwd=folder)
    assert done.stdout == "" and "--unprotect hooks" in done.stderr, done.stderr
    assert git(folder, "show", "--format=%s", "--name-only", "--relative") == "second\n\nfile\n"
    common = folder / git(folder, "rev-parse", "--git-common-dir").strip()
    assert not (common / "hooks/x").exists() and not (folder / "hooks/x").exists()
    assert "\nx\n" not in (common / "config").read_text() + (project / "file").read_text()
    assert git(beside, "status", "--short") == "" and not (common / "commondir").exists()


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


def test_git_settings_that_the_user_has_for_this_folder_count(project):
    settings = "[user]\nemail = work@example.com\n[core]\nhooksPath = checks\nexcludesFile = ~/skip"
    write(project.parent, {"work": settings, "skip": "*.log", "project/a.log": ""})
    with (project.parent / ".gitconfig").open("a") as config:
        config.write('[includeIf "gitdir:~/project/"]\npath = work\n')
    wrap("git add -A; git commit -qm first; mkdir -p checks; touch checks/pre-commit")
    assert git(project, "show", "--format=%ae", "--name-only") == "work@example.com\n\nfile\n"
    assert not (project / "checks/pre-commit").exists()

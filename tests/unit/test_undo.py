"""Undo, with a shell on the host in the place of the room."""

import os
import random
import shutil
import sqlite3
import stat
import subprocess
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest
from support import FORMATS, eventually, git, must

from sandroom import ConflictError, InvalidRequestError, NotFoundError, UnsupportedError
from sandroom.api.specs import Mount
from sandroom.cli.undo import limits, restoring
from sandroom.cli.undo.ignores import IgnoreFile
from sandroom.cli.undo.recording import History, Recording
from sandroom.cli.undo.snapshots import file_clock
from sandroom.cli.undo.store import FILE_NAME
from sandroom.cli.undo.undoing import reverse_last_step as undo
from sandroom.cli.wrap.outer_repository import outer_repository
from sandroom.guards.guard import Guard

START = r"""git init -q -b main; mkdir -p src empty build; echo build/ > .gitignore
for f in a b src/c src/d build/tracked; do echo $f > $f; done; ln -s a link; chmod 755 b
git add -A; git add -f build/tracked; git commit -qm first; git branch old; git tag -am v1 v1
echo stashed > a; git stash -q; echo staged > a; git add a; printf 'edited\r\n' > a
echo private > notes; chmod 600 notes; echo ignored > build/out"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / ".gitconfig").write_text("[user]\nname = Test\nemail = test@example.com\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SANDROOM_HOME", str(tmp_path / "home"))
    # It would trim the search paths of the process that runs the tests.
    monkeypatch.setattr("sandroom.cli.undo.undoing.distrust", lambda _: None)
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    return folder


def sh(script, folder="."):
    return must("sh", "-ec", script, cwd=folder)


@contextmanager
def recorded(folder, mounts=()):
    with Recording() as recording:
        recording.start([folder, *outer_repository(folder, []).git_folders], ["agent"], mounts)
        yield


def wrap(script, folder=None):
    with recorded(folder := folder or Path.cwd()):
        sh(script, folder)


def let_files_age():
    """Undo does not trust the times of a file that is as new as the wrap."""
    now = time.time_ns()
    eventually(lambda: file_clock() > now + 60_000_000)


def files(folder=Path(), *, gits=False):
    def describe(path):
        mode = path.lstat().st_mode
        data = path.read_bytes() if stat.S_ISREG(mode) else path.is_symlink() and path.readlink()
        return mode, data

    return {str(p): describe(p) for p in folder.rglob("*") if gits or ".git" not in p.parts}


def state():
    script = """git fsck --no-dangling --no-progress; git show-ref --head; cat .git/HEAD
    git ls-files -s; git diff --cached; git stash list -p; ls .git | grep MERGE_H || :"""
    return files(), sh(script)


AGENTS = {
    "files": r"""echo x > a; rm notes link; ln -s b link; chmod 644 b; mv src lib; rmdir empty
        mkdir -p new/deep; echo x > "new/$(printf '\377\n-')"; echo x > build/tracked
        mkfifo pipe""",
    "types": "rm -r src a link; echo x > src; mkdir a link; echo x > a/x; chmod 500 a empty",
    "commits": """git add -A; git commit -qm two; git branch -qD old; git switch -qc old/new
        git tag -d v1; echo x > b; git stash -q; git stash drop -q 'stash@{1}'""",
    "gc": """git reset -q --hard; git clean -qfd; git stash clear; git commit -q --amend -m other
        git branch -qD old; git reflog expire --expire=now --all; git gc -q --prune=now""",
    "no git folder": "rm -rf .git; git init -q; git add b; git commit -qm again",
    "ignore rules": "echo 'notes\nhidden' > .gitignore; echo x > notes; echo x > hidden",
    "a new repository": "git clone -q . copy; git worktree add -q inner; rm -r */build",
    "a killed merge": "git rev-parse HEAD > .git/MERGE_HEAD; touch .git/index.lock",
}


@pytest.mark.parametrize("agent", AGENTS)
def test_undo_and_redo_give_back_every_byte(project, agent):
    sh(START)
    before = state()
    wrap(AGENTS[agent])
    after = state()
    assert after != before
    undo(project)
    assert state() == before and not Path(".git/index.lock").exists()
    undo(project, redo=True)
    assert state() == after
    undo(project)
    assert state() == before


def test_it_works_after_the_user_has_pruned_and_packed(project):
    sh(START)
    before = state()
    wrap("git reset -q --hard; git stash clear; git branch new; git branch -qD old")
    sh("git branch mine; git status; git reflog expire --expire=now --all; git gc -q --prune=now")
    undo(project)
    sh("git branch -qD mine")
    assert state() == before


def test_no_filter_or_program_of_the_project_runs_or_touches_the_bytes(project):
    sh(f"""{START}; echo '* text filter=x' > .gitattributes; git config core.autocrlf true
    for key in filter.x.clean filter.x.smudge core.fsmonitor; do
    git config $key 'touch {project}/../ran; cat #'; done""")
    before = files(gits=True)
    wrap("rm a notes .git/index")
    undo(project)
    assert files(gits=True) == before and not Path("../ran").exists()
    sh("git add a")
    assert Path("../ran").exists()


def test_a_folder_that_is_no_repository_loses_the_one_that_the_command_made(project):
    sh("echo one > a")
    before = files(gits=True)
    wrap("git init -q; echo two > a; git add a; git commit -qm first")
    sh("touch a; git status; git branch mine")
    with pytest.raises(ConflictError, match="refs/heads/mine was changed afterwards"):
        undo(project)
    sh("git branch -qD mine; rm .git/packed-refs || :")
    undo(project)
    assert files(gits=True) == before


@pytest.mark.parametrize(
    ("later", "named"),
    [
        ("echo mine > a", "a"),
        ("echo mine > notes", "notes"),
        ("rm a", "a"),
        ("git commit -qm mine --allow-empty", ".git/refs/heads/main"),
        ("git switch -qc mine", ".git/HEAD"),
        ("echo mine > b; git add b", ".git/index"),
    ],
)
def test_a_later_edit_is_named_and_survives_force_and_redo(project, later, named):
    sh(START)
    wrap("echo x > a; rm notes; echo x > new; git add -A; git commit -qm two")
    sh(later)
    edited, everything = state(), files(gits=True)
    with pytest.raises(ConflictError, match=f"\n  {named} was changed afterwards"):
        undo(project)
    assert files(gits=True) == everything
    undo(project, force=True)
    assert Path("notes").read_text() == "private\n"
    undo(project, redo=True)
    assert state() == edited


def test_other_later_work_and_excluded_paths_stay(project):
    sh(START)
    wrap("echo x > a; echo x > b; mkdir new; echo x > new/x; rm src/c; git commit -qm two")
    sh("echo mine > a; echo mine > new/mine; rm -r src")
    undo(project, exclude=[project / "a", project / ".git"])
    assert sh("cat a b new/* src/*; git log --format=%s") == "mine\nb\nmine\nsrc/c\ntwo\nfirst\n"


def test_ignored_files_stay_wherever_the_command_has_put_them(project):
    sh(f"{START}; echo db > src/.gitignore; echo data > src/db")
    wrap("""rm .gitignore; echo new > build/out; mv src lib; git add -A
    mkdir .venv; echo '*' > .venv/.gitignore; echo x > .venv/x""")
    undo(project)
    assert sh("cat build/out lib/* .venv/x src/c") == "new\ndata\nx\nsrc/c\n"


def test_what_was_moved_out_of_an_ignored_folder_is_not_lost(project):
    sh(f"{START}; echo out >> .gitignore; git clone -q . out/clone")
    sh("echo one > out/1; echo two > out/2; touch out/3")
    let_files_age()
    wrap("""mv out/1 moved; echo more >> moved; mv out/2 a; mv out/clone .; touch clone/x
    cp -p b copy; ln out/3 linked""")
    with pytest.raises(ConflictError, match="because\n  a was replaced by a file that was ignored"):
        undo(project)
    undo(project, exclude=[project / "a"])
    assert sh("cat moved a; git -C clone log --format=%s") == "one\nmore\ntwo\nfirst\n"
    assert not Path("copy").exists() and not Path("linked").exists()


def test_a_repository_that_was_made_afterwards_or_was_ignored_stays(project):
    sh(f"{START}; echo vendor >> .gitignore; git clone -q . vendor")
    wrap("rm .gitignore")
    sh("git clone -q . later")
    before = files(Path("vendor"), gits=True), files(Path("later"), gits=True)
    undo(project)
    assert (files(Path("vendor"), gits=True), files(Path("later"), gits=True)) == before


def test_a_change_that_hides_its_time_and_has_no_copy_is_noticed(project, monkeypatch):
    monkeypatch.setenv("SANDROOM_UNDO_SIZE", "1KiB")
    sh("truncate -s 800 a; truncate -s 100 same; touch -d @1 a")
    let_files_age()
    wrap("echo x 1<> a; touch -d @1 a; truncate -s 99 $(seq 10)")
    with pytest.raises(ConflictError, match=r"because\n  a would be lost.*\n\nHint"):
        undo(project)
    os.unlink("a")
    undo(project, force=True)
    assert Path("a").read_bytes() == bytes(800)


def test_parts_of_a_repository_from_two_wraps_do_not_come_together_armed(project):
    sh("echo objects > .gitignore")
    wrap("mkdir -p x/refs x/hooks; echo canary > x/hooks/pre-commit; echo gitdir: x > .git")
    wrap("rm -r x/hooks; mkdir x/objects")
    undo(project)
    assert sh("cat x/hooks.untrusted-*/*") == "canary\n" and not Path("x/hooks").exists()


def test_redo_does_not_arm_what_another_room_made(project):
    with ExitStack() as held:
        with recorded(project):
            held.enter_context(Guard(project)).start()
            sh("echo canary > .envrc")
        undo(project)
    undo(project, redo=True)
    assert sh("cat .envrc.untrusted-*; ls -A | wc -l") == "canary\n1\n"


def test_a_file_that_is_no_longer_ignored_is_kept_from_the_next_wrap_on(project):
    sh(START)
    wrap("rm .gitignore")
    wrap("echo x > build/out; echo notes > .gitignore")
    undo(project)
    assert Path("build/out").read_text() == "ignored\n"
    sh("echo notes > .gitignore")
    wrap("echo x > notes; echo x > b")
    undo(project)
    assert sh("cat notes b") == "x\nb\n"


def test_no_link_is_followed(project):
    sh(f"{START}; mkdir ../outside; echo canary > ../outside/c")
    outside, before = files(project.parent / "outside"), state()
    wrap("rm -r src .git/refs/heads; ln -s ../outside src; ln -s ../../../outside .git/refs/heads")
    undo(project)
    assert state() == before
    wrap("rm src/c")
    sh("rm -r src; ln -s ../outside src")
    with pytest.raises(ConflictError, match="src is no longer a folder"):
        undo(project, force=True)
    assert files(project.parent / "outside") == outside
    assert b"canary" not in (History(project).folder / FILE_NAME).read_bytes()


def test_a_wrap_that_changes_nothing_is_no_step(project):
    sh(START)
    wrap("echo 1 > b")
    wrap("echo 2 > b")
    wrap("touch a b src/c; git status; echo x > build/out; cp a t; mv t a")
    for text in ("1\n", "b\n"):
        undo(project)
        assert Path("b").read_text() == text
    with pytest.raises(NotFoundError, match="nothing to undo"):
        undo(project)


def test_what_the_room_cannot_write_was_changed_by_the_user(project):
    sh("echo old > .envrc; echo old > a")
    with recorded(project, [Mount(project / ".envrc", str(project / ".envrc"))]):
        sh("echo new > .envrc; echo new > a")
    undo(project)
    assert sh("cat .envrc a") == "new\nold\n"


def test_a_protected_file_that_another_room_made_does_not_come_back_armed(project):
    (project / "app").mkdir()
    with Guard(project / "app") as other:
        other.start()
        sh("echo canary > app/.envrc; echo mine > .envrc")
        wrap("rm app/.envrc .envrc")
    undo(project)
    assert sh("cat .envrc app/.envrc.untrusted-*; ls -A app | wc -l") == "mine\ncanary\n1\n"


def test_wraps_that_overlap_are_one_step(project):
    first, second = Recording(), Recording()
    with first, second:
        first.start([project], ["first"])
        sh("touch a")
        second.start([project], ["second"])
        first.close()
        sh("touch b")
        with pytest.raises(ConflictError, match="is running"):
            undo(project)
    undo(project)
    assert os.listdir() == []


@pytest.mark.parametrize("where", ["main", "linked"])
def test_work_in_another_work_tree_stays(project, where):
    sh(f"{START}; git worktree add -q ../linked")
    own, other = [project, project.parent / "linked"][:: 1 if where == "main" else -1]
    script = "git status --short; git log --format=%s; git branch --show-current"
    before = sh(script, own)
    with recorded(own):
        for folder in (own, other):
            sh("echo x > b; git commit -qam two", folder)
        sh("git pack-refs --all", own)
    others = sh(script, other)
    undo(own)
    assert (sh(script, own), sh(script, other)) == (before, others)


def test_a_subfolder_has_its_repositorys_ignore_rules_and_commits(project):
    sh(f"{START}; echo /src/out >> .gitignore")
    before = sh("git status --short; git log")
    wrap("echo x > c; echo x > out; git commit -qm two c", project / "src")
    undo(project / "src")
    assert sh("git status --short; git log") == before and Path("src/out").exists()


@pytest.mark.parametrize(("writes", "then"), [(0, "finish"), (4, "take back"), (9, "finish")])
def test_an_interrupted_undo_loses_nothing(project, monkeypatch, writes, then):
    sh(START)
    before = state()
    wrap(f"{AGENTS['types']}; git add -A; git commit -qm two; git stash clear; git gc -q")
    after, write, left = state(), restoring._Writer._write, iter(range(writes))

    def write_until_killed(*arguments):
        if next(left, None) is None:
            raise SystemExit
        write(*arguments)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(restoring._Writer, "_write", write_until_killed)
        undo(project)
    for redo in (then == "take back", then == "finish"):
        undo(project, redo=redo)
        assert state() == (after if redo else before)


def test_after_a_crash_later_edits_cannot_be_told_from_the_commands(project):
    with recorded(project):
        shutil.copy(path := History(project).folder / FILE_NAME, "../crashed")
    shutil.copy("../crashed", path)
    sh("touch a")
    with pytest.raises(ConflictError, match="was not recorded"):
        undo(project)
    undo(project, force=True)
    assert os.listdir() == []


def test_what_has_no_copy_is_never_overwritten(project, monkeypatch, capsys):
    monkeypatch.setenv("SANDROOM_UNDO_SIZE", "1KiB")
    sh("echo one > a; truncate -s 2K old")
    wrap("echo two > a; echo >> old; truncate -s 1T new")
    assert "SANDROOM_UNDO_SIZE: old" in capsys.readouterr().err
    with pytest.raises(ConflictError, match=r"new would be lost.*\n  old was too large"):
        undo(project, force=True)
    os.unlink("new")
    undo(project, exclude=[project / "old"])
    assert Path("a").read_text() == "one\n"


def test_old_steps_and_projects_are_collected(project, monkeypatch):
    monkeypatch.setenv("SANDROOM_UNDO_SIZE", "256KiB")
    (other := project.parent / "other").mkdir()
    wrap("touch a", other)
    os.utime(History(other).folder / FILE_NAME, (0, 0))
    monkeypatch.setattr(limits, "MAX_STEPS", 6)
    for size in ["100K"] * 7 + ["1"] * 7:
        previous = Path("a").exists() and Path("a").read_bytes()
        wrap(f"head -c {size} /dev/urandom >> a.new; date +%N >> a.new; mv a.new a")
        assert (History(project).folder / FILE_NAME).stat().st_size <= 512 << 10
    with History(project).opened() as store:
        assert len(store.steps()) == 6
    undo(project)
    assert Path("a").read_bytes() == previous and not History(other).folder.exists()


def load_sample(project, *statements):
    sh("echo after > file; echo new > new")
    Path("file").chmod(0o644), Path("new").chmod(0o644)
    with (history := History(project)).state.in_use():
        history.folder.mkdir()
    with closing(sqlite3.connect(history.folder / FILE_NAME)) as database:
        database.executescript(";".join([(FORMATS / "undo-v1.sql").read_text(), *statements]))


def test_the_stored_format_opens(project):
    load_sample(project)
    undo(project)
    assert sh("ls; cat file") == "file\nbefore\n"


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ("PRAGMA user_version = 2", UnsupportedError),
        ("UPDATE chunks SET data = x'00'", InvalidRequestError),
    ],
)
def test_a_later_format_or_a_damaged_copy_changes_nothing(project, change, error):
    load_sample(project, change)
    with pytest.raises(error):
        undo(project)
    assert sh("cat file new") == "after\nnew\n"


def test_patterns_match_as_in_git(project):
    rng = random.Random(1)
    words = [
        "a",
        "b",
        "ab",
        "*",
        "*",
        "?",
        "[ab]",
        "[!a]",
        "[a-c]",
        "[]a]",
        "[[:alpha:]]",
        "é",
        "[",
    ]
    words += [r"\*", r"\ ", " ", "#", "!"]
    names = ["a", "b", "ab", "ba", "*", "a ", "é", "]", "!"]

    def line():
        parts = ["".join(rng.choices(words, k=rng.randint(1, 2))) for _ in range(rng.randint(1, 3))]
        parts = [part if rng.random() < 0.8 else "**" for part in parts]
        return rng.choice(["", "", "/", "!"]) + "/".join(parts) + rng.choice(["", "", "/", " \r"])

    git(project, "init", "-q")
    expected, asked = set(), []
    for number in range(200):
        text = "\n".join(line() for _ in range(4)).encode()
        (top := Path(str(number))).mkdir()
        (top / ".gitignore").write_bytes(text)
        file = IgnoreFile(text)
        for _ in range(20):
            parts = rng.choices(names, k=rng.randint(1, 4))
            asked.append(path := f"{top}/{'/'.join(parts)}")
            if any(
                file.decide("/".join(parts[: n + 1]), n + 1 < len(parts)) for n in range(len(parts))
            ):
                expected.add(path)
    command = ["git", "check-ignore", "--no-index", "--stdin", "-z"]
    found = subprocess.run(command, input="\0".join(asked).encode(), capture_output=True).stdout
    assert set(found.decode().split("\0")[:-1]) == expected and 500 < len(expected) < 3500


def test_a_hostile_pattern_is_decided():
    file = IgnoreFile(b"*a" * 50 + b"b\n" + b"**/a*/" * 50 + b"b")
    assert file.decide("/".join(["a" * 200] * 100), False) is None

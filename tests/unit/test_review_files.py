"""Comparing, showing and applying changes, with no room."""

import itertools
import os
import random
import stat
import tempfile

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import git

from sandroom import ConflictError
from sandroom.cli.reviews.grouping import group_changes
from sandroom.cli.reviews.store import Folder, Review
from sandroom.guards.git_files import index_digest, is_plain_config
from sandroom.guards.rules import Rules
from sandroom.linux.tree import Tree
from sandroom.rooms.features.changes import diffs
from sandroom.rooms.features.changes.applying import Update, apply
from sandroom.rooms.features.changes.entries import (
    Change,
    ContentFile,
    Entry,
    in_tree_order,
    parents,
    same,
)
from sandroom.rooms.features.changes.originals import granted_mode, read_entry
from sandroom.rooms.features.changes.upper_folder import DumpParser, TooLarge

NAMES = ["a", "b c", '-"\n\x1b', "é", os.fsdecode(b"\xff")]


@pytest.fixture(scope="module")
def contents():
    with tempfile.TemporaryFile(buffering=0) as file:
        yield ContentFile(file)


def fill(folder, chance, depth=2):
    folder.mkdir()
    for path in (folder / name for name in NAMES):
        kind = chance.choice(["none", "text", "binary", "link", "folder" if depth else "text"])
        if kind == "folder":
            fill(path, chance, depth - 1)
        elif kind == "link":
            path.symlink_to(chance.choice(NAMES))
        elif kind != "none":
            lines = chance.choices([b"x\n", b"y\r\n", b"z"], k=chance.randrange(9))
            path.write_bytes(b"\0" * (kind == "binary") + b"".join(lines))
            path.chmod(chance.choice([0o644, 0o755]))


def entries(folder, contents=None):
    walk = os.walk(folder)
    paths = (os.path.join(top, name) for top, folders, files in walk for name in folders + files)
    return {
        (name := os.path.relpath(path, folder)): read_entry(Tree(folder), name, contents)
        for path in paths
    }


def two_trees(tmp_path, seed, contents):
    chance = random.Random(seed)
    old, new = tmp_path / f"old{seed}", tmp_path / f"new{seed}"
    fill(old, chance), fill(new, chance)
    before, after = entries(old, contents), entries(new, contents)
    changes = [Change(path, before.get(path), after.get(path)) for path in before | after]
    return old, new, in_tree_order([c for c in changes if not same(c.before, c.after)])


def test_applying_gives_the_new_tree_and_can_be_repeated(tmp_path, contents):
    for seed in range(30):
        old, new, changes = two_trees(tmp_path, seed, contents)
        for _ in range(2):
            apply([Update(str(old), contents, changes)])
            assert entries(old) == entries(new)


def test_a_failure_at_any_step_leaves_every_folder_as_it_was(tmp_path, contents, monkeypatch):
    trees = [two_trees(tmp_path, seed, contents) for seed in (1, 2)]
    originals = [entries(old) for old, _, _ in trees]
    countdown = 0

    def failing(call):
        def wrapper(*arguments, **options):
            nonlocal countdown
            if (countdown := countdown - 1) == 0:
                raise OSError("no space")
            return call(*arguments, **options)

        return wrapper

    for name in ("rename", "mkdir", "symlink", "pread"):
        monkeypatch.setattr(os, name, failing(getattr(os, name)))
    for steps in itertools.count(1):
        countdown = steps
        try:
            apply([Update(str(old), contents, changes) for old, _, changes in trees])
            break
        except OSError:
            assert [entries(old) for old, _, _ in trees] == originals
    assert steps > 20 and all(entries(old) == entries(new) for old, new, _ in trees)


@pytest.mark.parametrize("when", ["before the check", "after the check"])
@pytest.mark.parametrize("path", ["edited", "added", "folder/new"])
def test_what_the_user_wrote_is_never_replaced(tmp_path, contents, path, when):
    (tmp_path / "folder").mkdir()
    (tmp_path / "edited").write_text("old")
    before, new = entries(tmp_path), contents.add("file", b"room", 0o644)
    changes = [Change("added", None, new), Change("edited", before["edited"], new)]
    changes.append(Change("folder", before["folder"], None))
    early = Update(str(tmp_path), contents, changes)
    (tmp_path / path).write_text("mine!")
    mine = entries(tmp_path)
    with pytest.raises((ConflictError, FileExistsError)):
        apply([early if when == "after the check" else Update(str(tmp_path), contents, changes)])
    assert entries(tmp_path) == mine


@pytest.mark.parametrize(
    ("before", "after", "is_rewritten", "granted"),
    [
        (0o644, 0o600, False, 0o600),
        (0o600, 0o644, False, 0o644),
        (0o644, 0o777, False, 0o755),
        (0o600, 0o644, True, 0o600),
        (0o664, 0o644, True, 0o664),
        (0o644, 0o755, True, 0o755),
        (0o666, 0o666, True, 0o666),
    ],
)
def test_modes(before, after, is_rewritten, granted):
    new = Entry("file", after, id="new" if is_rewritten else "old")
    assert granted_mode(Entry("file", before, id="old"), new) == granted


def test_git_takes_every_patch(tmp_path, contents, monkeypatch):
    monkeypatch.setattr(diffs, "_MAX_COMPARED_LINES", 3)
    for seed in range(15):
        old, new, changes = two_trees(tmp_path, seed, contents)
        patch = "".join(diffs.render(contents, c.path, c.before, c.after) for c in changes)
        (tmp_path / "patch").write_bytes(patch.encode())
        git(old, "apply", "--allow-empty", "--whitespace=nowarn", tmp_path / "patch")
        got, wanted = (
            {path: entry for path, entry in entries(tree).items() if entry.type != "directory"}
            for tree in (old, new)
        )
        assert got == wanted


def test_a_long_file_shows_only_the_lines_that_changed(contents):
    lines = [f"line {number}\n" for number in range(30_000)]
    before = contents.add("file", "".join(lines).encode())
    lines[10], lines[20_000] = "first\n", "second\n"
    after = contents.add("file", "".join(lines).encode())
    assert diffs.render(contents, "long", before, after).count("\n") == 3 + 2 * 9


def header(mode, size, name, target=b""):
    return b"%d %d 0 0 0\0%s\0%s\0" % (mode, size, name, target)


@given(files=st.lists(st.binary(max_size=40), max_size=4), step=st.integers(1, 90))
def test_a_dump_is_read_in_pieces_of_any_size(contents, files, step):
    stream = header(stat.S_IFDIR, 0, b".") + b"".join(
        header(stat.S_IFREG, len(data), b"./%d" % number) + data
        for number, data in enumerate(files)
    )
    parser = DumpParser(contents, 1 << 20)
    for start in range(0, len(stream), step):
        parser.feed(stream[start : start + step])
    assert parser.is_between_entries
    assert [contents.read(entry) for entry in parser.entries.values()] == files


HEADERS = st.builds(
    header,
    st.sampled_from([stat.S_IFDIR, stat.S_IFREG, stat.S_IFLNK, stat.S_IFIFO, -1, 1 << 70]),
    st.sampled_from([0, 0, 0, 1, -1, 1 << 70]),
    st.sampled_from([b".", b"./a", b"./a/b", b"./..", b"/a", b"./a/../b", b""]),
    st.sampled_from([b"", b"./a", b"/"]),
)


@given(pieces=st.lists(HEADERS | st.binary(max_size=3), max_size=6))
def test_a_hostile_dump_gives_only_a_tree(contents, pieces):
    parser = DumpParser(contents, 1 << 20)
    with pytest.raises((ValueError, TooLarge)):
        parser.feed(b"".join(pieces) + b"x" * 20_000)
    for path in parser.entries:
        assert {"", ".", ".."}.isdisjoint(path.split("/"))
        assert all(parser.entries[folder].type == "directory" for folder in parents(path))


@pytest.mark.parametrize(("version", "hashes"), [(2, "sha1"), (4, "sha1"), (3, "sha256")])
def test_an_index_means_what_it_stages(tmp_path, version, hashes):
    git(tmp_path, "init", "-q", f"--object-format={hashes}")
    for name in ("x" * length for length in (*range(1, 9), 200)):
        (tmp_path / name).write_text("one")
    (tmp_path / "y").touch()
    git(tmp_path, "add", "x*")
    git(tmp_path, "add", "--intent-to-add" if version > 2 else "--", "y")
    git(tmp_path, "update-index", f"--index-version={version}")
    first = (index := tmp_path / ".git/index").read_bytes()
    os.utime(tmp_path / "x", (1, 1))
    git(tmp_path, "status")
    assert index.read_bytes() != first and index_digest(index.read_bytes()) == index_digest(first)
    (tmp_path / "xxx").write_text("two")
    git(tmp_path, "add", "xxx")
    assert index_digest(index.read_bytes()) != index_digest(first)
    chance = random.Random(0)
    for _ in range(200):
        cut = first[: chance.randrange(1, len(first) - 100)] + chance.randbytes(chance.randrange(9))
        assert index_digest(cut) != index_digest(first)


PLAIN = b'[core]\n\tbare = false\n[remote "origin"]\n\turl = https://example.com/a\n'


@pytest.mark.parametrize(
    "more",
    [
        b"\tuploadpack = canary\n",
        b"\turl = ext::canary\n",
        b"[core]\n\tfsmonitor = canary\n",
        b"[core] pager = canary\n",
        b"[user]\n\tname = a\\\n[core]\n",
        b"[user]\n\tname = a\r[core]\n",
        b"[include]\n\tpath = canary\n",
    ],
)
def test_only_a_plain_config_is_plain(more):
    assert is_plain_config(PLAIN) and not is_plain_config(PLAIN + more)


def test_what_is_held_back(tmp_path, contents):
    text, link = contents.add("file", b"canary"), contents.add("symlink", b"src")
    held = dict.fromkeys(
        [".envrc", "a/.claude/settings.json", ".git/hooks/pre-commit", "new/.git/config"], text
    )
    held |= dict.fromkeys(["bare/config", "bare/hooks/update", "scripts/hook", "sub/.git"], text)
    held |= {".github": link, ".git/modules": link, "out": contents.add("symlink", b"../x")}
    free = dict.fromkeys(["src/config", "bare/objects/a", "bare/refs/a", ".env.new"], text)
    written = held | free
    written |= {folder: Entry("directory") for path in written for folder in parents(path)}
    changes = [Change(path, None, entry) for path, entry in written.items()]
    changes = in_tree_order([*changes, Change(".env", text, None)])
    review = Review(created=0, command=[], folders=[Folder(str(tmp_path), changes)])
    review.protected = [f"{tmp_path}/scripts/hook"]
    (part,) = group_changes(review, contents, Rules())
    found = {c.path for group in part.held.values() for c in group if not c.is_folder}
    assert found == {*held, ".env"}
    (part,) = group_changes(review, contents, Rules(unprotect=[hold.path for hold in part.held]))
    assert not part.held

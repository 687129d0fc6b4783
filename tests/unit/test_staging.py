"""Files that Sandroom writes on the host are whole or unchanged."""

import os
import stat

import pytest

from sandroom.linux.staging import atomic_write
from sandroom.linux.tree import Tree


@pytest.fixture(params=["unnamed", "named"], autouse=True)
def staging(request, monkeypatch):
    if request.param == "named":  # a kernel without O_TMPFILE sees only the O_DIRECTORY in it
        monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)


@pytest.fixture
def old(tmp_path):
    (path := tmp_path / "old").write_text("old and long")
    path.chmod(0o640)
    if os.getuid() == 0:
        os.chown(path, 4321, 4321)
    return path


def identity(path):
    return path.stat().st_mode, path.stat().st_uid, path.stat().st_gid


@pytest.mark.parametrize("make", [None, os.link, os.symlink])
def test_a_file_changes_only_on_success_and_stays_what_it_was(old, make):
    before, path = identity(old), old.with_name("other") if make else old
    if make:
        make(old, path)
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:
        file.write(b"new")
        file.flush()
        raise KeyboardInterrupt
    assert old.read_text() == "old and long"
    with atomic_write(path) as file:
        file.write(b"new")
    assert (old.read_text(), identity(old)) == ("new", before)
    assert set(os.listdir(old.parent)) == {old.name, path.name}


def test_a_dangling_symlink_and_a_fifo_are_written_through(tmp_path):
    (tmp_path / "link").symlink_to("made")
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        for name in ("link", "pipe"):
            with atomic_write(tmp_path / name) as file:
                file.write(b"new")
        assert reader.read() == (tmp_path / "made").read_bytes() == b"new"
    assert stat.S_ISFIFO((tmp_path / "pipe").stat().st_mode)


def test_an_error_names_the_path(tmp_path):
    with pytest.raises(FileNotFoundError) as raised, atomic_write(tmp_path / "no/file"):
        pass
    assert raised.value.filename == str(tmp_path / "no/file")


def test_a_tree_keeps_the_owner_and_mode_of_what_it_replaces(old):
    before = identity(old)
    with Tree(old.parent).replace("old", 0o644) as file:
        file.write(b"new")
    assert (old.read_text(), identity(old), os.listdir(old.parent)) == ("new", before, ["old"])

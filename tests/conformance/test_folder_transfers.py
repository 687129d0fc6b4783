"""A folder's small files travel in batches, and each is treated as it would be by itself."""

import os

import pytest

from sandroom import DiskFullError, FileError, Limits, Room
from sandroom.sdk.transport import batching
from sandroom.sdk.transport.link import Link

pytestmark = pytest.mark.host_side


@pytest.fixture
def calls(monkeypatch):
    """The names of the operations that are sent, with batches of eight entries."""
    sent, call = [], Link.call

    def counting(link, op, *more):
        sent.append(type(op).__name__)
        return call(link, op, *more)

    monkeypatch.setattr(Link, "call", counting)
    monkeypatch.setattr(batching, "BATCH_ENTRIES", 8)
    return sent


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    return {
        str(path.relative_to(folder)): (path.read_bytes(), path.stat().st_mode & 0o100)
        for path in files
    }


def test_a_folder_goes_in_and_out_in_a_few_calls(room, tmp_path, calls):
    (source := tmp_path / "in" / "sub").mkdir(parents=True)
    for number in range(18):
        (source / f"{number}\n é").write_bytes(os.urandom(number))
    (source / "1\n é").chmod(0o700)
    (source.parent / "y").write_bytes(os.urandom(batching.SMALL_FILE + 1))
    (source.parent / "z").symlink_to(tmp_path / "canary")
    (tmp_path / "canary").write_text("canary")
    room.exec("mkdir -p in/sub; echo old >'in/sub/2\n é'; ln 'in/sub/2\n é' twin; echo old >in/z")
    calls.clear()
    room.upload(source.parent)
    assert calls == [*["WriteFiles"] * 3, "WriteFile", "WriteFiles"]
    assert room.read_file("twin") == (source / "2\n é").read_bytes()
    assert room.stat("in/z").target == str(tmp_path / "canary")
    calls.clear()
    saved = room.download("in", tmp_path / "out", only=lambda info: info.name != "z")
    assert len(saved) == 19 and contents(tmp_path / "out") == contents(tmp_path / "in")
    assert (calls.count("ReadFiles"), calls.count("ReadFile")) == (3, 2)
    written = {event.detail.get("path") for event in room.events(type="file.write")}
    assert written >= {f"in/{name}" for name in contents(tmp_path / "in")}


def test_a_batch_stops_at_the_entry_that_fails_and_names_it(room, tmp_path):
    for name in "abc":
        (tmp_path / name).write_text("new")
    room.mkdir("to/b")
    with pytest.raises(IsADirectoryError, match="/workspace/to/b"):
        room.upload(tmp_path, "to")
    assert [info.name for info in room.list_files("to")] == ["a", "b"]


def test_a_batch_that_fills_the_disk_leaves_each_file_old_or_new(tmp_path):
    for number in range(24):
        (tmp_path / str(number)).write_bytes(b"n" * 250_000)
    with Room(limits=Limits(disk="4MiB")) as room:
        room.exec("for n in {0..23}; do printf old >$n; done")
        with pytest.raises(DiskFullError):
            room.upload(tmp_path, ".")
        listed = room.list_files()
        assert len(listed) == 24 and {info.size for info in listed} == {3, 250_000}


def test_files_that_grew_after_the_listing_come_whole_and_within_max_size(room, tmp_path):
    def grow(info):
        if info.name == "a":
            room.exec("truncate -s 5M a")
        return True

    room.exec("touch a; echo small >b")
    with pytest.raises(FileError, match="max_size"):
        room.download(".", tmp_path, only=grow, max_size="1MiB")
    assert not os.listdir(tmp_path)
    room.exec("truncate -s 0 a")
    room.download(".", tmp_path, only=grow)
    assert contents(tmp_path) == {"a": (bytes(5 << 20), 0), "b": (b"small\n", 0)}

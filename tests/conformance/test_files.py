import errno
import hashlib
import os
import tracemalloc

import pytest

import sandroom
from sandroom import Limits, Room


@pytest.mark.vm_sample
def test_write_list_stat_move_remove(room):
    room.write_file("a/b/é 語.txt", "text")
    room.write_file("/tmp/run", b"#!/bin/sh\necho ran", mode=0o555)
    room.mkdir("a/empty/deep")
    assert room.read_file("/workspace/a/b/é 語.txt") == b"text"
    assert room.exec("/tmp/run").stdout == "ran\n"
    assert [(f.name, f.type) for f in room.list_files("a")] == [
        ("b", "directory"),
        ("empty", "directory"),
    ]
    assert "a/b/é 語.txt" in [f.name for f in room.list_files(recursive=True)]
    room.move("a/b/é 語.txt", "/dev/shm/moved")
    info = room.stat("/dev/shm/moved")
    assert (info.name, info.size, info.mode, info.uid) == ("moved", 4, 0o644, 1000)
    room.remove("a")
    assert room.list_files() == []


def test_odd_names_stay_names(room):
    names = ["-rf", "a\nb", "$(touch x)", "\udcff"]
    for name in names:
        room.write_file(name, name)
    assert sorted(info.name for info in room.list_files()) == sorted(names)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda room: room.read_file("missing"), FileNotFoundError),
        (lambda room: room.remove("missing"), FileNotFoundError),
        (lambda room: room.watch("missing"), FileNotFoundError),
        (lambda room: room.upload("/no/such/host/file"), FileNotFoundError),
        (lambda room: room.write_file("/usr/x", ""), PermissionError),
        (lambda room: room.read_file("/tmp"), IsADirectoryError),
        (lambda room: room.list_files("/etc/passwd"), NotADirectoryError),
        (lambda room: room.mkdir("/etc/passwd"), FileExistsError),
        (lambda room: room.read_file("/dev/zero"), OSError),
        (lambda room: room.exec("mkfifo pipe") and room.read_file("pipe"), OSError),
        (
            lambda room: room.exec("truncate -s 1T big") and room.read_file("big", max_size=9),
            OSError,
        ),
        (lambda room: room.upload(123), ValueError),
        (lambda room: room.download(".", "a\0"), ValueError),
        (lambda room: room.write_file("x", 5), ValueError),
        (lambda room: room.read_file("a\0b"), ValueError),
    ],
)
def test_errors_are_also_the_built_in_ones(room, call, error):
    with pytest.raises(error) as raised:
        call(room)
    assert isinstance(raised.value, sandroom.SandroomError) and raised.value.hint


@pytest.mark.parametrize("size", [0, 200 << 10, 4 << 20, 80 << 20])
def test_random_bytes_go_in_and_out_in_flat_memory(room, tmp_path, size):
    (tmp_path / "in").write_bytes(os.urandom(size))
    digest = hashlib.sha256((tmp_path / "in").read_bytes()).hexdigest()
    tracemalloc.start()
    room.upload(tmp_path / "in")
    room.download("in", tmp_path / "out")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert room.exec("sha256sum in").stdout.split()[0] == digest
    assert hashlib.sha256((tmp_path / "out").read_bytes()).hexdigest() == digest
    assert peak < 40 << 20  # no whole copy of the largest


def test_symlinks_never_lead_to_the_host(room, tmp_path):
    canary = tmp_path / "canary"
    canary.write_text("private")
    (tmp_path / "in").mkdir()
    (tmp_path / "in/link").symlink_to(canary)
    (tmp_path / "in/plain").write_text("plain")
    room.upload(tmp_path / "in")
    assert room.stat("in/link").target == str(canary)
    for call in (lambda: room.read_file("in/link"), lambda: room.write_file("in/link", "x")):
        with pytest.raises(FileNotFoundError):
            call()
    with pytest.warns(sandroom.SandroomWarning, match="in/link"):
        assert room.download("in", tmp_path / "out") == [tmp_path / "out/plain"]
    assert os.listdir(tmp_path / "out") == ["plain"] and canary.read_text() == "private"


def test_a_download_stays_under_its_target_and_makes_no_set_id_file(room, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "out").mkdir()
    (tmp_path / "out/sub").symlink_to(tmp_path / "elsewhere")
    room.exec("mkdir sub; touch sub/x a; chmod 6777 a")
    with pytest.raises(sandroom.FileError):
        room.download(".", tmp_path / "out")
    assert os.listdir(tmp_path / "elsewhere") == []
    assert (tmp_path / "out/a").stat().st_mode & 0o7100 == 0o100


def test_a_sparse_file_cannot_fill_the_hosts_disk(tmp_path):
    with Room(limits=Limits(disk="1MiB")) as room:
        room.exec("truncate -s 64M big")
        for source in (".", "big"):
            with pytest.raises(sandroom.FileError) as raised:
                room.download(source, tmp_path)
            assert raised.value.errno == errno.EFBIG
    assert os.listdir(tmp_path) == []


def test_what_cannot_be_read_is_named_after_the_rest_is_saved(room, tmp_path):
    room.exec("mkdir -m 0 a; touch b c; chmod 0 b")
    with pytest.raises(PermissionError, match="/workspace/a"):
        room.download(".", tmp_path)
    assert (tmp_path / "c").exists()


@pytest.mark.vm_sample
def test_watch(room):
    with room.watch() as watch:
        assert watch.get(timeout=0.05) is None
        room.exec("mkdir -p a/b; echo 1 > a/b/c")
        seen = []
        for event in watch:
            seen.append((event.type, event.name))
            if seen[-1] == ("created", "a/b/c") and seen.count(seen[-1]) == 1:
                room.exec("echo 2 >> a/b/c; rm a/b/c")  # now that the new folder is watched
            if event.type == "deleted":
                break
    assert {("created", "a"), ("created", "a/b/c"), ("modified", "a/b/c")} <= set(seen)
    assert event.path == "/workspace/a/b/c"

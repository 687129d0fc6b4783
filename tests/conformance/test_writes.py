"""A write is whole or it did not happen, on every wall."""

import asyncio
import errno
import io
import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import sandroom
from sandroom import AsyncRoom, Limits, Mount, Room
from sandroom.sdk.transport.transfer import CHUNK, Transfer

MIB = 1 << 20
HELPERS = "grep -sl roomd /proc/*/comm | grep -v /1/"
pytestmark = [
    pytest.mark.backends("container"),
    pytest.mark.not_in_cluster(
        "the cluster is slow, and the remote backend has the same transfers"
    ),
]


class Source(io.RawIOBase):
    """Gives three chunks, and then calls `at_end`. Two of them are in the room by then."""

    def __init__(self, at_end):
        self._chunks, self._at_end = [b"n" * CHUNK] * 3, at_end

    def read(self, size):
        if self._chunks:
            return self._chunks.pop()
        self._at_end()
        return b""


def fail():
    raise EOFError


def names(room, folder="."):
    return [info.name for info in room.list_files(folder, recursive=True)]


def check_races(wall):
    versions = [bytes([number]) * (8 * MIB + number) for number in range(4)]
    with Room(wall=wall) as room, ThreadPoolExecutor(6) as pool:
        room.write_file("f", versions[0])
        writes = [pool.submit(room.write_file, "f", data) for data in versions]
        reads = [pool.submit(room.read_file, "f") for _ in range(3)]
        assert [write.result() for write in writes] == [None] * 4
        for data in [*(read.result() for read in reads), room.read_file("f")]:
            assert any(data == version for version in versions)
        assert names(room) == ["f"]


def check_failures(wall):
    with Room(wall=wall, limits=Limits(disk="12MiB")) as room:
        room.write_file("f", "old")
        for path in ("f", "new/folder/f"):
            with pytest.raises(EOFError):
                room.write_file(path, Source(fail))
        with pytest.raises(sandroom.DiskFullError):
            room.write_file("f", bytes(13 * MIB))
        assert room.read_file("f") == b"old" and names(room) == ["f"]
        room.write_file("g", bytes(9 * MIB))  # the failed ones hold no space


@pytest.mark.backends("container", "remote", "gvisor")
def test_racing_writes_and_reads_see_one_whole_version():
    check_races(None)


@pytest.mark.vm_sample
@pytest.mark.backends("container", "remote", "gvisor", "microvm")
def test_a_write_that_fails_or_fills_the_disk_leaves_the_old_file():
    check_failures(None)


def test_a_read_begins_again_if_the_file_is_overwritten_in_place(room, tmp_path, monkeypatch):
    room.exec("touch f; ln f twin")
    original, pending = Transfer._spend, []

    def after_each_chunk(*arguments):
        original(*arguments)
        if pending:
            room.write_file("twin", pending.pop())

    monkeypatch.setattr(Transfer, "_spend", after_each_chunk)
    for read in (room.read_file, lambda name: room.download(name, tmp_path)[0].read_bytes()):
        room.write_file("f", b"a" * (CHUNK + 2 * MIB))
        pending.append(new := b"b" * (CHUNK + 1))
        is_new = read("f") == new
        assert is_new and not pending


def test_a_cell_reads_one_version_of_a_file_that_the_host_replaces():
    read = """Array.from({ length: 10 }, () => fs.readFileSync("f")).map(
        (bytes) => [bytes[0], bytes.at(-1), bytes.length - 2 ** 21])"""
    versions = itertools.cycle([bytes([number]) * (2 * MIB + number) for number in (1, 2, 3)])
    with sandroom.Isolate() as isolate, ThreadPoolExecutor(1) as pool:
        isolate.write_file("f", next(versions))
        cell = pool.submit(isolate.run, read)
        while not cell.done():
            isolate.write_file("f", next(versions))
    assert [len(set(seen)) for seen in cell.result().value] == [1] * 10


def test_an_isolates_writes_are_whole_too():
    check_races("isolate")
    check_failures("isolate")


@pytest.mark.backends("container", "remote")
def test_a_cancelled_write_leaves_the_old_file_and_no_process():
    async def main():
        async with AsyncRoom() as room:
            await room.write_file("f", "old")
            halfway, cancelled = threading.Event(), threading.Event()
            source = Source(lambda: (halfway.set(), cancelled.wait()))
            writing = asyncio.create_task(room.write_file("f", source))
            await asyncio.to_thread(halfway.wait)
            writing.cancel()
            await asyncio.wait([writing])
            cancelled.set()
            assert await room.read_file("f") == b"old"
            assert (await room.exec(f"ls -A; {HELPERS}")).stdout == "f\n"

    asyncio.run(main())


@pytest.mark.backends("container", "gvisor")
def test_a_write_under_way_is_in_no_listing_watch_or_fork(room):
    room.write_file("f", "old")

    def look():
        assert room.exec("ls -A; cat f").stdout == "f\nold"
        with room.fork() as fork:
            assert fork.exec("ls -A; cat f").stdout == "f\nold"

    with room.watch() as watch:
        room.write_file("f", Source(look))
        room.write_file("g", "new")
        room.mkdir("end")
        seen = [(event.type, event.name) for event in (watch.get(30) for _ in range(4))]
    assert seen == [("modified", "f"), ("created", "g"), ("modified", "g"), ("created", "end")]
    assert room.stat("f").size == 3 * CHUNK


@pytest.mark.vm_sample
@pytest.mark.backends("container", "gvisor", "microvm")
def test_a_replaced_file_stays_what_it_was(room, tmp_path):
    room.exec(
        "echo old | tee private uploaded linked target; chmod 600 private; chmod 750 uploaded;"
        "ln linked twin; ln -s target link; ln -s made dangling; ln -s loop loop;"
        "mkdir shut; echo old and long > shut/f; chmod 555 shut; touch locked; chmod 444 locked"
    )
    for path in ("private", "linked", "link", "dangling", "shut/f", "/dev/null"):
        room.write_file(path, "new")
    (tmp_path / "uploaded").write_text("new")
    room.upload(tmp_path / "uploaded")
    assert room.exec("cat private uploaded twin target made shut/f").stdout == "new" * 6
    assert (room.stat("private").mode, room.stat("uploaded").mode) == (0o600, 0o750)
    assert {room.stat(name).type for name in ("link", "dangling")} == {"symlink"}
    for path, code in [("locked", errno.EACCES), ("loop", errno.ELOOP), ("shut", errno.EISDIR)]:
        with pytest.raises(OSError) as raised:
            room.write_file(path, "new")
        assert raised.value.errno == code
    with pytest.raises(EOFError):
        room.write_file("linked", Source(fail))
    assert room.read_file("twin") == b"new"


def test_a_replaced_file_keeps_its_owner(room, needs_root_user):
    room.write_file("mine", "old")
    room.exec("echo old > roots; chmod 666 roots", user="root")
    room.write_file("mine", "new", user="root")
    room.write_file("roots", "new")
    assert (room.stat("mine").uid, room.stat("roots").uid) == (1000, 0)
    assert room.exec("cat mine roots").stdout == "newnew"


def test_a_fifo_gets_the_data(room):
    room.exec("mkfifo pipe")
    reader = room.spawn("wc -c < pipe")
    room.write_file("pipe", bytes(CHUNK + 1))
    assert reader.wait().stdout.strip() == str(CHUNK + 1)


@pytest.mark.backends("container", "gvisor", "microvm")
@pytest.mark.needs("writable_mounts")
def test_a_write_to_a_mount_is_whole_on_the_host(tmp_path):
    (folder := tmp_path / "folder").mkdir()
    (folder / "f").write_text("old")
    (folder / "f").chmod(0o640)
    (single := tmp_path / "single").write_text("old")
    mounts = [Mount(folder, "/data", writable=True)]
    mounts.append(Mount(single, "/workspace/single", writable=True))
    with Room(mounts=mounts) as room:
        for path in ("/data/f", "single"):
            with pytest.raises(EOFError):
                room.write_file(path, Source(fail))
        assert (folder / "f").read_text() == single.read_text() == "old"
        room.write_file("/data/f", "new")
        room.write_file("single", "new")
        room.write_file("moved", "moved")
        room.move("moved", "/data/moved")
        assert names(room) == ["single"]
    assert (folder / "f").read_text() == single.read_text() == "new"
    assert sorted(os.listdir(folder)) == ["f", "moved"]
    assert (folder / "f").stat().st_mode & 0o777 == 0o640


def test_a_move_that_fills_the_disk_leaves_both_files(tmp_path):
    (tmp_path / "big").write_bytes(bytes(2 * MIB))
    mounts = [Mount(tmp_path, "/data", writable=True)]
    with Room(mounts=mounts, limits=Limits(disk="1MiB")) as room:
        room.write_file("f", "old")
        with pytest.raises(sandroom.FileError, match="space"):
            room.move("/data/big", "f")
        assert room.exec("ls -A . /data; cat f").stdout.split() == [
            ".:",
            "f",
            "/data:",
            "big",
            "old",
        ]


def test_a_transfer_names_what_it_leaves_out(room, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/link").symlink_to("first")
    os.mkfifo(tmp_path / "in/pipe")
    room.write_file("in/link", "in the way")
    with pytest.warns(sandroom.SandroomWarning, match="in/pipe"):
        room.upload(tmp_path / "in")
    assert room.stat("in/link").target == "first"
    with pytest.warns(sandroom.SandroomWarning, match="/workspace/in/link"):
        assert room.download("in", tmp_path / "out") == []


def test_a_download_names_another_users_folder(room, tmp_path, needs_root_user):
    room.exec("mkdir -m 700 roots; touch roots/f plain", user="root")
    with pytest.raises(PermissionError, match="/workspace/roots"):
        room.download(".", tmp_path)
    assert (tmp_path / "plain").exists()


def test_a_download_follows_the_callers_symlink_and_not_the_rooms(tmp_path):
    (mounted := tmp_path / "mounted").mkdir()
    (canary := tmp_path / "canary").write_text("old")
    canary.chmod(0o750)
    (tmp_path / "mine").symlink_to(canary)
    (tmp_path / "indirect").symlink_to(mounted / "planted")
    with Room(mounts=[Mount(mounted, "/data", writable=True)]) as room:
        room.exec(f"printf new > f; ln -s {canary} /data/planted")
        room.download("f", tmp_path / "indirect")
        room.download("f", mounted / "planted")
        assert canary.read_text() == "old"
        room.download("f", tmp_path / "mine")
        assert canary.read_text() == "new" and canary.stat().st_mode & 0o777 == 0o750
        room.write_file("f", bytes(CHUNK + 1))
        with pytest.raises(sandroom.FileError):
            room.download("f", canary, max_size=CHUNK)
    assert canary.read_text() == "new"
    assert sorted(os.listdir(tmp_path)) == ["canary", "indirect", "mine", "mounted"]

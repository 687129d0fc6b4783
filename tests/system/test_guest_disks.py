"""Rooms with a kernel of their own, whose files are on the host's disk."""

import os

import pytest
from support import PROGRAMS, eventually

from sandroom import Limits, Mount, Room, RoomLostError, SnapshotError
from sandroom.sdk.transport.embedded import embedded
from sandroom.walls.gvisor import driver as gvisor

pytestmark = pytest.mark.backends("gvisor", "microvm")
MIB = 1 << 20
# The room's state that is neither only in memory nor only in files.
HOLD = """
import mmap, os, socket
mapped = mmap.mmap(os.open("mapped", os.O_RDWR), 0)
mapped[:6] = b"before"
log = open("log", "ab", buffering=0)
log.write(b"1")
server = socket.socket(socket.AF_UNIX)
server.bind("socket")
server.listen()
gone = open("gone", "w+b", buffering=0)
os.unlink("gone")
gone.write(b"deleted")
"""
GO_ON = """
mapped[:6] = b"after!"
log.write(b"2")
socket.socket(socket.AF_UNIX).connect("socket")
os.unlink("socket")
open("mapped").read(6), open("log").read(), gone.closed or os.pread(gone.fileno(), 9, 0).decode()
"""
# More entries than one read of a folder returns, each removed while the folder is being read.
EMPTY_A_FOLDER = """
os.mkdir("many")
for n in range(160):
    open(f"many/{n:0250}", "w").close()
for entry in os.scandir("many"):
    os.unlink(entry)
os.rmdir("many")
"""


def upper_folder(room):
    return embedded().wiring.registry.find("local", room.id).opened.room.disk.files / "upper"


@pytest.mark.rootless_gvisor
def test_files_and_memory_are_saved_at_one_moment(backend, tmp_path):
    (tmp_path / "folder").mkdir()
    for name in ("edited", "removed", "folder/old"):
        (tmp_path / name).write_text("host")
    mounts = [Mount(tmp_path, "/repo", copy_on_write=True)]
    with Room(limits=Limits(disk="2GiB", memory="128MiB"), mounts=mounts) as room:
        made = room.exec(
            "set -e; head -c 24M /dev/zero | tr '\\0' x > large; truncate -s 4K mapped;"
            "echo a > a; ln a b; echo b >> a; ln -s b link; chmod 444 a; cat link;"
            "ls -l >/dev/null; cd /repo; echo room > edited; rm -r removed folder; mkdir folder"
        )
        assert (made.stdout, made.stderr) == ("a\nb\n", "")
        assert (upper_folder(room) / "workspace/large").stat().st_size == 24 * MIB
        both = "import os; os.rename('a', 'b'); [os.stat(name).st_nlink for name in 'ab']"
        assert room.run(both).value == [2, 2]  # a rename over another link to the file does nothing
        compare = (PROGRAMS / "same_as_tmpfs.py").read_text() + "compare(120); close_all()"
        assert not room.run(compare + HOLD + EMPTY_A_FOLDER).error
        deleted = "deleted"
        if backend == "gvisor":
            with pytest.raises(SnapshotError, match="workspace/gone"):
                room.snapshot()
            deleted = room.run("gone.close(); True").value
        expected = ("after!", "12", deleted)
        changes = room.changes().diff
        snapshot = room.snapshot()
        with room.fork() as fork:
            assert tuple(fork.run(GO_ON).value) == expected
            assert fork.changes().diff == changes and not fork.list_files("/repo/folder")
        assert tuple(room.run(GO_ON).value) == expected
        room.changes().apply()
    assert sorted(os.listdir(tmp_path)) == ["edited", "folder"]
    with Room(snapshot=snapshot, wall="container") as files:
        assert files.exec("head -c 6 mapped; cat log b").stdout == "before1a\nb\n"
        assert not files.exec("test -e gone").ok
    if backend == "gvisor":
        with Room(snapshot=snapshot, mounts=mounts) as restored:
            assert tuple(restored.run(GO_ON).value) == expected
            assert restored.stat("large").size == 24 * MIB


@pytest.mark.backends("gvisor")
@pytest.mark.rootless_gvisor
def test_a_ready_state_and_a_sleep_keep_the_files_that_the_memory_knows():
    options = {"limits": Limits(disk="3GiB"), "preload": ["json"], "storage": "disk"}
    with Room(**options) as first, Room(**options) as room:
        first.write_file("only-in-first", "")
        assert not room.list_files(".")
        count = "import os\nwith open('n', 'ab', 0) as f:\n while not os.path.exists('stop'):"
        count += " f.write(b'.'); n = globals().get('n', 0) + 1\nprint(n == os.path.getsize('n'))"
        counter = room.spawn(["python", "-c", f"print(flush=True)\n{count}"])
        next(iter(counter))
        room.sleep(to_disk=True)
        with room.fork() as fork:
            for each in (room, fork):
                each.write_file("stop", "")
                assert each.attach(counter.id).wait().stdout.split() == ["True"]


@pytest.mark.backends("gvisor")
@pytest.mark.parametrize("loop_devices", [1, 0], ids=["as found", "soft"])
def test_the_quota_stops_a_write_and_the_room_runs_on(restart, loop_devices):
    restart(loop_devices=loop_devices)
    with Room(limits=Limits(disk="16MiB"), storage="disk") as room:
        # Past the quota it slows down, since a soft one is kept by a poller, which can be late.
        step = "head -c 1M /dev/zero > $n || exit; ((n < 16)) || sleep 0.3"
        fill = f"for n in $(seq 50); do {step}; done"
        assert not room.exec(fill).ok
        assert sum(file.size for file in room.list_files(".")) < 48 * MIB
        assert room.exec("rm *").ok
        eventually(lambda: room.exec("echo again > file").ok)


@pytest.mark.backends("gvisor")
@pytest.mark.parametrize("cause", ["saved more than", "kept its saved memory open"])
def test_a_kernel_cannot_write_to_the_host_through_its_saved_memory(monkeypatch, cause):
    wait_for_writers = gvisor._Run._wait_for_writers

    async def with_a_writer(run, folder):
        with (folder / "checkpoint.img").open("ab"):
            await wait_for_writers(run, folder)

    with Room() as room:
        if cause == "saved more than":
            monkeypatch.setattr(gvisor, "_largest_save", lambda _: 1024)
        else:
            monkeypatch.setattr(gvisor._Run, "_wait_for_writers", with_a_writer)
        with pytest.raises(RoomLostError, match=cause):
            room.fork()

"""A snapshot stores only what has changed since the last, and misses none of it."""

import json
import os

import pytest
from support import PROGRAMS

import sandroom
from sandroom import Room, Secret, SnapshotError
from sandroom.rooms.snapshots.layers import Layers
from sandroom.sdk.transport.embedded import embedded

RANDOM_TREES = (PROGRAMS / "random_trees.py").read_text()
TOP = "/workspace/top"
BALLAST = 5 << 20  # enough for a container's writes to be watched
# Each line of input is a step. The process keeps its open files and mappings between them.
CHANGER = f"""
import sys
trees = {{"__name__": "trees"}}
exec(sys.argv[1], trees)
mappings = []
for seed in sys.stdin:
    if int(seed) % 2:
        trees["change"]("{TOP}", seed, kinds=["folder", "file", "file", "hard link", "nothing"])
    trees["change_quietly"]("{TOP}", seed, mappings)
    print(trees["json"].dumps(trees["describe"]("{TOP}", links=False)), flush=True)
"""
# Each of these files is changed in a way that leaves its size and mtime as they were.
QUIET_WRITER = """
import ctypes, mmap, os, sys
names = ["brief", "mapped", "opened", "rewritten", "attribute"]
for name in names:
    with open(name, "wb") as file:
        file.write(b"0")
libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p
with open("mapped", "r+b") as file:
    mapped = ctypes.c_ubyte.from_address(libc.mmap(0, 1, 3, mmap.MAP_SHARED, file.fileno(), 0))
opened = open("opened", "r+b")
print("ready", flush=True)
for _ in sys.stdin:
    mapped.value += 1
    with open("brief", "r+b") as brief:
        for file in (brief, opened):
            with mmap.mmap(file.fileno(), 0) as mapping:
                mapping[0] += 1
    before = os.stat("rewritten")
    with open("rewritten", "r+b") as file:
        file.write(bytes([mapped.value]))
    os.utime("rewritten", ns=(before.st_atime_ns, before.st_mtime_ns))
    for name in sys.argv[1:]:
        os.setxattr("attribute", name, bytes([mapped.value]))
    print("done", flush=True)
"""


def lines_of(process):
    rest = ""
    for text in process:
        *lines, rest = (rest + text).split("\n")
        yield from lines


@pytest.fixture
def large_room(storage):
    with Room(storage=storage) as room:
        room.write_file("ballast", os.urandom(BALLAST))
        yield room


@pytest.mark.vm_sample
@pytest.mark.rootless_gvisor
@pytest.mark.parametrize("storage", ["memory", "disk"])
@pytest.mark.backends("container", "gvisor", "microvm")
def test_writes_that_leave_no_trace_are_saved(large_room, storage, backend):
    attributes = ["user.step"] if backend == "container" or storage == "memory" else []
    writer = large_room.spawn(["python", "-S", "-c", QUIET_WRITER, *attributes])
    lines, snapshots = lines_of(writer), []
    assert next(lines) == "ready"
    large_room.exec("truncate -s 64M sparse")
    first = large_room.snapshot(files_only=True)
    assert large_room.snapshot(files_only=True).size == first.size < BALLAST + (1 << 20)
    for _ in range(2):
        writer.write("\n")
        assert next(lines) == "done"
        snapshots.append(large_room.snapshot(files_only=True))
    sandroom.remove_snapshot(first)
    assert first.size < snapshots[0].size < snapshots[1].size < first.size + (1 << 20)
    look = """import os
contents = [open(name, "rb").read() for name in ("brief", "mapped", "opened", "rewritten")]
contents += [os.getxattr("attribute", name) for name in os.listxattr("attribute")]
print(b"".join(contents).decode(), os.path.getsize("ballast"))"""
    for step, snapshot in enumerate(snapshots, 1):
        with Room(snapshot=snapshot, wall="container") as copy:
            shown = copy.exec(["python", "-S", "-c", look]).stdout.split()
            assert shown == [str(step) * (4 + len(attributes)), str(BALLAST)]


@pytest.mark.backends("container", "gvisor")
def test_a_chain_of_random_changes_shows_what_its_room_showed(backend, tmp_path):
    def shown_by(snapshot):
        with Room(snapshot=snapshot, wall="container") as copy:
            return json.loads(copy.exec(["python", "-S", "-c", RANDOM_TREES, TOP, ""]).stdout)

    def run_steps(room, seeds):
        room.write_file(f"ballast{seeds[0]}", os.urandom(BALLAST))
        changer = room.spawn(["python", "-S", "-c", CHANGER, RANDOM_TREES])
        lines = lines_of(changer)
        for seed in seeds:
            changer.write(f"{seed}\n")
            expected = json.loads(next(lines))
            saved.append((room.snapshot(files_only=True), expected))

    saved = []
    with Room() as room:
        room.exec(["mkdir", TOP])
        run_steps(room, range(1, 12))  # past a merge
    with Room(snapshot=saved[6][0]) as room:
        run_steps(room, range(13, 17))
    sandroom.export_snapshot(saved[-1][0], tmp_path / "s")
    saved.append((sandroom.import_snapshot(tmp_path / "s"), saved[-1][1]))
    for snapshot, expected in (*saved[2::4], *saved[-2:]):
        assert shown_by(snapshot) == expected != {}


@pytest.mark.backends("container", "remote", "gvisor")
def test_a_secret_that_is_set_after_a_snapshot_is_not_stored_again(room):
    room.write_file("ballast", os.urandom(1 << 20))
    room.write_file("leak", "it is real-value-123!")
    room.snapshot(files_only=True)
    room.set_secret("KEY", Secret("real-value-123", hosts=["example.com"]))
    with pytest.raises(SnapshotError, match="secrets"):
        room.snapshot(files_only=True)
    room.move("leak", "kept")
    room.write_file("kept", "gone")
    with Room(snapshot=room.snapshot(files_only=True), wall="container") as copy:
        assert copy.exec("ls; cat kept").stdout == "ballast\nkept\ngone"


@pytest.mark.backends("container")
def test_an_export_lacks_what_was_deleted_since_an_earlier_snapshot(room, tmp_path):
    room.write_file("private", "deleted-in-time")
    room.snapshot()
    room.remove("private")
    sandroom.export_snapshot(room.snapshot(), tmp_path / "s")
    assert b"deleted-in-time" not in (tmp_path / "s").read_bytes()


@pytest.mark.backends("container")
def test_a_snapshot_keeps_its_lower_layers_if_its_room_closes_meanwhile(tmp_path, monkeypatch):
    with Room() as first:
        first.write_file("lower", os.urandom(8).hex())
        sandroom.export_snapshot(first.snapshot(), tmp_path / "s")
        expected = first.read_file("lower")
    room = Room(snapshot=(archived := sandroom.import_snapshot(tmp_path / "s")))
    sandroom.remove_snapshot(archived)
    save = Layers.save

    async def save_late(layers, *arguments):
        await embedded().wiring.registry.close("local", room.id)
        await layers.collector.collect()
        await save(layers, *arguments)

    monkeypatch.setattr(Layers, "save", save_late)
    with Room(snapshot=room.snapshot()) as copy:
        assert copy.read_file("lower") == expected

"""Where a room's files go, and the arithmetic of a soft quota."""

import os
import shutil
import socket
import struct
import subprocess
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import PROJECT, eventually

import sandroom
from sandroom import Limits, Policy
from sandroom.api.settings import Settings
from sandroom.api.specs import RoomSpec
from sandroom.api.tenants import Tenant, TenantPolicy
from sandroom.linux import locks
from sandroom.linux.cgroups import Cgroup, Location
from sandroom.linux.watcher.disk import Escalation, choose_writers
from sandroom.linux.watcher.disk_usage import INODE_COST, MovedError, folder_size, spare_space
from sandroom.rooms.resolve import resolve
from sandroom.storage import disk_folders
from sandroom.walls.catalog import WALLS
from sandroom.walls.container.memory import memory_without_cache

MIB, GIB = 1 << 20, 1 << 30


def placed(disk=None, storage=None, wall=None, **ceilings):
    tenant = Tenant("t", TenantPolicy(limits=Limits(**ceilings)) if ceilings else None)
    spec = RoomSpec(limits=Limits(disk=disk), storage=storage, wall=wall)
    record = resolve("rm-1", tenant, spec, WALLS["container"])
    return record.on_disk, record.needs_disk


@pytest.mark.parametrize(
    ("options", "on_disk", "needs_disk"),
    [
        ({}, False, False),
        ({"disk": GIB + 1}, True, False),
        ({"disk": "unlimited"}, True, False),
        ({"disk": "8MiB", "storage": "disk"}, True, True),
        ({"disk": "20GiB", "storage": "memory"}, False, False),
        ({"disk": "2GiB", "wall": "isolate"}, False, False),
    ],
)
def test_where_files_go(options, on_disk, needs_disk):
    assert placed(**options) == (on_disk, needs_disk)


def test_an_isolate_refuses_a_disk():
    with pytest.raises(sandroom.UnsupportedError, match="isolate wall holds its files in memory"):
        placed(storage="disk", wall="isolate")


def test_files_in_memory_do_not_get_around_a_tenants_memory_ceiling():
    assert placed("2GiB", "memory", memory="2GiB") == (False, False)
    assert placed(None, "memory", memory="64MiB") == (False, False)
    tenant = Tenant("t", TenantPolicy(limits=Limits(memory="2GiB")))
    record = resolve("rm-1", tenant, RoomSpec(limits=Limits(disk="3GiB")), WALLS["container"])
    assert record.on_disk and record.most_in_memory == 2 * GIB  # on a host that can hold no disk
    for size in ("3GiB", "unlimited"):
        with pytest.raises(sandroom.ForbiddenError, match="2 GiB of files in memory"):
            placed(size, "memory", memory="2GiB")
    with pytest.raises(sandroom.ForbiddenError, match=r"limits\.disk is above"):
        placed("21GiB", "disk", memory="2GiB")


def test_storage_in_a_policy_file_and_the_sdk(tmp_path):
    (file := tmp_path / "policy.toml").write_text('Storage = "Disk"')
    assert Policy.load(file).options["storage"] == "disk"
    file.write_text('storage = "ssd"')
    for make in (
        lambda: Policy.load(file),
        lambda: sandroom.AsyncRoom(storage="ssd"),
        lambda: sandroom.AsyncDatabase(storage="ssd"),
    ):
        with pytest.raises(sandroom.InvalidRequestError, match="storage"):
            make()


def test_the_reserve_suits_the_disk(monkeypatch):
    assert [Settings().reserve_of(size * GIB) for size in (5, 500)] == [GIB // 2, 2 * GIB]
    assert Settings(disk_reserve="1MiB").reserve_of(GIB) == MIB
    for text in ("plenty", "unlimited"):
        monkeypatch.setenv("SANDROOM_DISK_RESERVE", text)
        with pytest.raises(sandroom.InvalidRequestError, match="SANDROOM_DISK_RESERVE"):
            Settings.from_environment()


def test_inodes_have_a_reserve_too():
    def spare(inodes, free_inodes):
        fields = (4096, 4096, 10**6, 1000, 1000, inodes, free_inodes, free_inodes, 0, 255)
        return spare_space(os.statvfs_result(fields), 100 * 4096) // 4096

    assert (spare(10_000, 5000), spare(10_000, 210), spare(10_000, 190)) == (900, 10, -10)
    assert spare(0, 0) == 900  # btrfs counts none


def test_a_disk_of_format_1_is_listed_and_a_damaged_one_is_still_kept(tmp_path):
    for name in ("0" * 16, "1" * 16):
        (folder := tmp_path / "disks" / name).mkdir(parents=True)
        (folder / "kept").touch()
    shutil.copy(PROJECT / "tests/formats/disk-v1.json", folder / "disk.json")
    (folder / "used").write_text("4096      ")
    disk_folders.sweep(home := Settings(home=str(tmp_path)))
    expected = [("0" * 16, "", 0, 0, True), ("1" * 16, "local", 10 * GIB, 4096, True)]
    assert sorted(disk_folders.stored_disks(home)) == expected
    with pytest.raises(sandroom.NotFoundError):
        disk_folders.discard_disk(home, "..")


def test_a_full_room_is_stopped_then_made_read_only_then_closed():
    room = Escalation(100 * MIB, 0)

    def at(size, spare=GIB):
        room.rest()
        return room.decide(size * MIB, spare), room.is_read_only

    assert at(100) == ("none", False)
    assert at(110) == ("stop writers", False)
    assert room.decide(115 * MIB, GIB) == "stop all"  # stopping the writers did not help
    assert at(115) == at(105) == ("none", False)
    assert at(150) == ("stop writers", True)
    assert at(90) == ("none", False)
    assert at(95, spare=-1) == ("stop writers", False)
    assert at(130, spare=-1) == ("stop writers", True)
    assert at(200, spare=-1) == ("close", True)


@given(st.lists(st.integers(-20, 20), max_size=60))
def test_no_run_of_commands_takes_a_room_far_past_its_limit(changes):
    room, used = Escalation(10 * MIB, 0), 0
    for change in changes:
        used = max(used + change * MIB, 0)
        if room.decide(used, GIB) == "close":
            return
        assert used <= (10 + 100 + 2 * 20) * MIB


def test_a_process_that_only_logged_is_spared():
    assert choose_writers({2: 50 * MIB, 3: 4096, 4: 0, 5: None}) == [2, 5]


NAMES = st.lists(st.sampled_from("abc"), min_size=1, max_size=4)
KINDS = st.sampled_from(["file", "sparse", "folder", "symlink", "link"])


@settings(max_examples=25)
@given(st.lists(st.tuples(NAMES, KINDS), max_size=15))
def test_a_folders_size_agrees_with_find(entries):
    with tempfile.TemporaryDirectory() as root:
        (first := Path(root, "first")).write_bytes(bytes(20_000))
        for number, (parents, kind) in enumerate(entries):
            (path := Path(root, *parents, str(number))).parent.mkdir(parents=True, exist_ok=True)
            if kind in ("file", "sparse"):
                path.write_bytes(bytes(3000 * number))
                os.truncate(path, GIB if kind == "sparse" else 3000 * number)
            elif kind == "folder":
                path.mkdir()
            elif kind == "symlink":
                path.symlink_to("/usr")
            else:
                path.hardlink_to(first)
        listed = subprocess.check_output(["find", root, "-mindepth", "1", "-printf", "%i %b\n"])
        blocks = dict(map(bytes.split, listed.splitlines())).values()
        assert folder_size(root) == sum(max(int(n) * 512, INODE_COST) for n in blocks)


def test_a_walk_does_not_climb_out_through_a_folder_that_was_moved(tmp_path):
    (inner := tmp_path / "root/a/b").mkdir(parents=True)
    for number in range(600):
        (inner / str(number)).touch()
    with pytest.raises(MovedError):
        folder_size(str(tmp_path / "root"), lambda: inner.rename(tmp_path / "root/b"))


@pytest.mark.parametrize(
    "stat",
    ["cache 900\nrss 30\nrss_huge 20\nshmem 4\ntotal_rss 30\n", "anon 30\nfile 900\nshmem 4\n"],
    ids=["v1", "v2"],
)
def test_a_cgroups_cache_of_files_is_not_usage(stat, tmp_path):
    (tmp_path / "memory.stat").write_text(stat)
    cgroup = Cgroup({"memory": Location(str(tmp_path.parent), 2)}, tmp_path.name)
    assert memory_without_cache(cgroup) == 34


def test_a_slow_unmount_holds_up_no_other_thread(tmp_path):
    """A socket that lingers over unsent data stands in for the mount."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        slow = socket.create_connection(server.getsockname())
        slow.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 30))
        with suppress(BlockingIOError):
            while True:
                slow.send(bytes(MIB), socket.MSG_DONTWAIT)
        link = f"/proc/self/fd/{(fd := locks.adopt(slow.detach()))}"
        (closing := threading.Thread(target=locks.close_mount, args=[fd])).start()
        eventually(lambda: "socket:" not in os.path.realpath(link))
        with locks.opened(tmp_path):
            closing.join(0.05)
            assert closing.is_alive() and os.path.realpath(link) == os.devnull
    closing.join()

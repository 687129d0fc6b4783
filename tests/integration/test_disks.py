"""Containers whose files are on disk, under each kind of quota."""

import asyncio
import os
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from msgspec.structs import replace
from support import PROJECT, eventually

import sandroom
from sandroom import Database, Limits, Mount, Room
from sandroom.api.capture import Capture
from sandroom.api.settings import Settings
from sandroom.linux import libc
from sandroom.linux.host import machine_memory
from sandroom.protocol import frames
from sandroom.storage import disk_folders, disks
from sandroom.walls.container.driver import ContainerDriver
from sandroom.walls.driver import LaunchConfig

MIB = 1 << 20
LIMIT = 16 * MIB + 12288  # an odd size, which tells these disks from those of other tests
OVERSHOOT = 100 * MIB  # for a writer as slow as these, also on a busy machine
KINDS = [pytest.param("hard", marks=pytest.mark.root_only), "soft"]
PRELUDE = """
import ctypes, mmap, os, socket, time
def fill(name, size=4):
    fd = os.open(name, os.O_RDWR | os.O_CREAT)
    os.write(fd, bytes(size << 20))
    print(end="." * size, flush=True)
    time.sleep(0.01)
    return fd
"""
# Each tries to take 200 MiB, and prints a dot for each one that it gets.
WAYS_TO_FILL = {
    "files in a deep folder that nobody may read": """
for _ in range(1500): os.mkdir("folder", 0o300); os.chdir("folder")
for n in range(50): fill(str(n))""",
    "files that are deleted but open, in an undumpable process": """
ctypes.CDLL(None).prctl(4, 0)
for n in range(50): fill("file"); os.unlink("file")""",
    "deleted files that wait in a socket": """
ours, theirs = socket.socketpair()
for n in range(50):
    socket.send_fds(ours, [b"x"], [fd := fill("file")]); os.close(fd); os.unlink("file")""",
    "empty files": """
for n in range(200 * 256):
    os.mknod(str(n))
    if n % 256 == 255: print(end=".", flush=True)""",
    "fallocate": """
for n in range(50):
    os.posix_fallocate(os.open(str(n), os.O_RDWR | os.O_CREAT), 0, 4 << 20)
    print(end="....", flush=True)""",
}


@pytest.fixture(params=KINDS)
def kind(request, restart):
    restart(loop_devices=int(request.param == "hard"), pool=0)
    return request.param


def on_disk(size=LIMIT, **options):
    return Room(limits=Limits(disk=size, memory="64MiB"), storage="disk", **options)


def stored():
    return [
        disk
        for disk in disk_folders.stored_disks(Settings.from_environment())
        if disk.size == LIMIT
    ]


def test_a_full_room_names_the_limit_and_can_delete_its_way_out(kind):
    with on_disk() as room:
        assert room.enforced.mechanisms["disk"].startswith(kind)
        assert room.run("kept = 7").ok
        for way, code in WAYS_TO_FILL.items():
            done = room.exec(["python", "-c", PRELUDE + code], timeout=120)
            if kind == "hard":
                assert "No space left" in done.stderr and len(done.stdout) * MIB <= LIMIT + MIB, way
            else:
                assert done.stopped_by == "disk" and len(done.stdout) * MIB < LIMIT + OVERSHOOT, way
            assert room.exec("chmod -R u+r .; find . -mindepth 1 -delete").ok, way
            assert room.usage().disk_bytes < 4 * MIB, way
        assert room.exec("head -c 12M /dev/zero > file").ok
        assert 12 * MIB <= room.usage().disk_bytes <= LIMIT
        assert room.run("kept").value == 7  # it wrote nothing, so it was spared
        with pytest.raises(sandroom.DiskFullError):
            room.write_file("large", bytes(200 * MIB))
    eventually(lambda: not stored())


def test_commands_that_each_add_a_little_end_with_files_read_only(restart):
    restart(loop_devices=0)
    with on_disk() as room:
        for number in range(25):
            done = room.exec(f"head -c 6M /dev/zero > {number}")
            used = room.usage().disk_bytes
        assert done.stopped_by == "disk" and used < LIMIT + 50 * MIB
        assert room.exec("rm *").ok and room.usage().disk_bytes < MIB
        assert room.exec("head -c 6M /dev/zero > file").ok


@pytest.mark.parametrize("cgroup", ["", "off"], ids=["as found", "watched"])
def test_files_are_not_memory_and_dev_shm_is(restart, cgroup):
    restart(cgroup=cgroup)
    with on_disk("2GiB") as room:
        assert room.exec("head -c 160M /dev/zero > file && cat file > /dev/null").ok
        assert room.usage().peak_memory < 32 * MIB
        assert "No space left" in room.exec("head -c 40M /dev/zero > /dev/shm/file").stderr
        assert room.usage().peak_memory >= 32 * MIB
        take = "import time; kept = b'1' * (40 << 20); time.sleep({})"
        assert room.exec(["python", "-c", take.format(20)]).stopped_by == "memory"
        assert room.exec("rm /dev/shm/file").ok and room.exec(["python", "-c", take.format(0)]).ok


def test_mounts_and_forks_use_the_disk_and_the_host_follows_nothing_in_it(kind, tmp_path):
    (source := tmp_path / "source").mkdir()
    (canary := source / "canary").write_text("host")
    with on_disk(mounts=[Mount(source, "/data", copy_on_write=True)]) as room:
        assert room.exec(f"head -c 4M /dev/zero > /data/new; ln -s {source} link; echo a > a").ok
        assert room.usage().disk_bytes >= 4 * MIB
        assert [change.path for change in room.changes().files] == ["new"]
        (disk,) = stored()
        assert Path(os.environ["SANDROOM_HOME"], "disks", disk.name).stat().st_mode & 0o77 == 0
        with room.fork() as fork:
            assert fork.enforced.mechanisms["disk"].startswith(kind)
            assert fork.exec("cat a; stat -c %s /data/new").stdout.split() == ["a", str(4 * MIB)]
    eventually(lambda: not stored())
    assert canary.read_text() == "host"


@pytest.mark.root_only
def test_a_mount_of_the_home_gives_no_way_to_an_image(home):
    with on_disk(), Room(mounts=[Mount(Path(home, "disks"), "/disks", writable=True)]) as room:
        assert room.exec("ls /disks").stdout
        assert "Permission denied" in room.exec("ls /disks/*").stderr


def test_a_home_that_can_hold_no_disk_keeps_files_in_memory_unless_asked(restart, monkeypatch):
    restart()
    monkeypatch.setattr(libc, "file_system_type", lambda _: 0x6969)  # NFS
    with pytest.warns(sandroom.SandroomWarning, match="files are in memory"):
        room = Room(limits=Limits(disk="unlimited"))
    with room:
        assert room.enforced.mechanisms["disk"] == "sized tmpfs"
        assert room.enforced.disk == machine_memory() // 2
    with pytest.raises(sandroom.LimitUnenforceableError, match="cannot hold a room's disk"):
        on_disk()


def test_a_database_on_disk_survives_filling_up(kind, tmp_path):
    (seed := tmp_path / "seed.sql").write_text("CREATE TABLE t (b BLOB); INSERT INTO t VALUES (1);")
    with Database("sqlite", seed=seed, limits=Limits(disk=LIMIT), storage="disk") as db:
        assert db.enforced.mechanisms["disk"].startswith(kind)
        rows = "WITH RECURSIVE n(i) AS (SELECT 1 UNION SELECT i + 1 FROM n LIMIT 4000)"
        with pytest.raises(sandroom.DatabaseError) as raised:
            db.execute(f"{rows} INSERT INTO t SELECT randomblob(100000) FROM n")
        assert raised.value.sqlstate == "53100"
        assert db.query("SELECT count(*) FROM t").rows == [(1,)]


@asynccontextmanager
async def new_driver(tmp_path):
    driver = await ContainerDriver.prepare(
        replace(Settings.from_environment(), cgroup="off"), tmp_path
    )
    try:
        yield driver
    finally:
        await driver.close()


async def run_once(driver, config, script, *, as_root=False):
    """Starts an instance, keeps its disk, runs the script, and destroys the instance."""
    instance = await driver.start(config)
    try:
        instance.disk.keep()
        ids = (0, 0) if as_root and driver.guarantees.root_user else (1000, 1000)
        payload = frames.spawn_payload(["/bin/sh", "-c", script], {}, "/", ids)
        await instance.connection.spawn(payload, capture := Capture(4096), end_input=True).until()
        return instance.disk, (capture.kept["stdout"] + capture.kept["stderr"]).decode()
    finally:
        await instance.destroy()


@pytest.mark.parametrize("durable", [False, True])
def test_a_kept_disk_starts_again_and_is_not_trusted(kind, durable, tmp_path, monkeypatch):
    (source := tmp_path / "source").mkdir()
    mounts = (Mount(source, "/tmp/outer/data"),)
    limits = {"memory": None, "cpus": None, "processes": None, "disk": LIMIT}
    config = LaunchConfig(**limits, on_disk=True, durable=durable, tenant="t", mounts=mounts)

    async def main():
        async with new_driver(tmp_path) as driver:
            script = "echo kept > /tmp/a; mv /.sandroom/roomd /tmp; echo x > /.sandroom/roomd"
            disk, output = await run_once(driver, config, script, as_root=True)
            assert not output
        again = replace(config, disk_name=disk.name)
        async with new_driver(tmp_path) as driver, new_driver(tmp_path) as other:
            held = await other.disks.open(disk.name)
            with pytest.raises(sandroom.ConflictError):
                await driver.start(again)
            await held.release()
            assert (await run_once(driver, again, "cat /tmp/a"))[1] == "kept\n"

            held = await driver.disks.open(disk.name)
            unsynced = (disk.folder / "unsynced").exists()
            await held.release()
            assert unsynced != durable and not (disk.folder / "unsynced").exists()
            (disk.folder / "unsynced").write_text("an earlier boot")
            with pytest.raises(sandroom.StoreError, match="not written out"):
                await driver.start(again)
            (disk.folder / "unsynced").unlink()

            (canary := tmp_path / "host/work/incompat").mkdir(parents=True)
            held = await driver.disks.open(disk.name)
            (held.files / "work9").symlink_to(tmp_path / "host")
            with pytest.raises(sandroom.StoreError, match="stray symlink"):
                await driver.start(again)
            assert canary.exists()
            (held.files / "work9").unlink()
            await held.release()

            script = "cd /tmp; mv outer moved && ln -s /oldroot/tmp outer"
            assert not (await run_once(driver, again, script, as_root=True))[1]
            with pytest.raises(sandroom.InvalidRequestError, match="symlink"):
                await driver.start(again)
            disk.discard()

    asyncio.run(main())
    eventually(lambda: not stored())


@pytest.mark.root_only
def test_a_kept_image_has_its_files_after_sigkill():
    code = f"""import asyncio, os
from sandroom.api.settings import Settings
from sandroom.storage.disks import Disks
async def main():
    disk = await Disks(Settings.from_environment(), -1, (5000, 5000)).create("t", {LIMIT})
    disk.keep()
    (disk.files / "file").write_bytes(b"x" * (8 << 20))
    print(disk.name, flush=True)
    os.kill(os.getpid(), 9)
asyncio.run(main())"""
    name = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout

    async def main():
        disk_folders.sweep(Settings.from_environment())
        disk = await disks.Disks(Settings.from_environment(), -1, (5000, 5000)).open(name.strip())
        try:
            assert (disk.files / "file").read_bytes() == b"x" * (8 << 20)
        finally:
            disk.discard()
            await disk.release()

    asyncio.run(main())
    eventually(lambda: not stored())


@pytest.mark.root_only
@pytest.mark.parametrize("loop_devices", ["1", "0"], ids=["hard", "soft"])
def test_rooms_together_leave_the_reserve(loop_devices, home, enforced, tmp_path):
    """The home is a small file system, which is mounted in a namespace of the test's own."""
    (small := tmp_path / "small").mkdir()
    with open(image := tmp_path / "image", "w") as file:
        file.truncate(512 * MIB)
    subprocess.run(["/sbin/mkfs.ext4", "-q", "-m0", "-O", "^has_journal", image], check=True)
    env = {"SANDROOM_HOME": str(small), "SANDROOM_DISK_RESERVE": "400MiB", "SANDROOM_POOL": "0"}
    script = 'mount -o loop "$1" "$2" && ln -s "$3/tools" "$3/roots" "$2" && exec "$4" "$5"'
    program = PROJECT / "tests/support/programs/fill_the_host.py"
    try:
        subprocess.run(
            [
                "unshare",
                "--mount",
                "sh",
                "-c",
                script,
                "-",
                image,
                small,
                home,
                sys.executable,
                program,
            ],
            env=os.environ | env | {"SANDROOM_LOOP_DEVICES": loop_devices},
            check=True,
        )
    finally:
        image.unlink()


@pytest.mark.root_only
def test_an_image_with_a_journal_gives_deleted_files_back_to_the_host():
    async def main():
        owner = disks.Disks(Settings.from_environment(), -1, (5000, 5000))
        disk = await owner.create("t", LIMIT, durable=True)
        try:
            with (disk.files / "file").open("wb", buffering=0) as file:
                file.write(b"x" * (12 * MIB))
                os.fsync(file.fileno())
            assert disk_folders.used_on_host(disk.folder) >= 12 * MIB
            (disk.files / "file").unlink()
            eventually(lambda: disk_folders.used_on_host(disk.folder) < 4 * MIB)
        finally:
            await disk.release()

    asyncio.run(main())

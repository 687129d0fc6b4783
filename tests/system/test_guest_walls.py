"""What is particular to the walls that give a room a kernel of its own."""

import json
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest
from support import cli, eventually, make_wheel

import sandroom
from sandroom import Database, Image, Limits, Mount, Room, SnapshotError
from sandroom.sdk.transport.embedded import embedded

pytestmark = pytest.mark.backends("gvisor", "microvm")
DRAW = "import os, random, time; [x, random.getrandbits(64), os.urandom(8).hex(), time.time()]"


def jail_of(room):
    return embedded().wiring.registry.find("local", room.id).opened.room.instance.jail


def monitor_processes(room):
    """{host pid: its status}, of all in the room's jail but roomd."""
    statuses, found = {}, {}
    for path in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError):
            fields = (line.partition(":") for line in path.read_text().splitlines())
            statuses[int(path.parent.name)] = {name: value.strip() for name, _, value in fields}
    parents = {jail_of(room).container.pid}
    while children := {pid: s for pid, s in statuses.items() if int(s["PPid"]) in parents}:
        found, parents = found | children, set(children)
    return found


def is_stopped(room):
    return {status["State"][0] for status in monitor_processes(room).values()} <= {"T", "Z"}


def test_the_kernel_is_its_own_and_its_monitor_is_confined(room, backend):
    assert room.exec("uname -r").stdout.strip() != os.uname().release
    assert room.enforced.wall == backend
    is_emulated = "no security boundary" in room.enforced.mechanisms["isolation"]
    assert is_emulated == bool(room.enforced.warnings) == (backend == "microvm")
    seen = monitor_processes(room)
    assert seen
    for pid, status in seen.items():
        assert "0" not in status["Uid"].split() and status["NoNewPrivs"] == "1"
        assert status["Seccomp"] == "2"
        assert os.readlink(f"/proc/{pid}/ns/net") != os.readlink("/proc/self/ns/net")
        assert "qemu" not in status["Name"] or int(status["CapPrm"], 16) == 0
    assert not room.exec("kill -KILL 1 || kill -STOP 1").ok
    assert not room.exec("mount -t tmpfs none /tmp", user="root").ok
    assert room.exec("grep CapEff /proc/self/status").stdout.split()[1] == "0" * 16
    room.close()
    assert not any(os.path.exists(f"/proc/{pid}") for pid in seen)


@pytest.mark.rootless_gvisor
def test_forks_keep_processes_and_variables_with_fresh_randomness_and_time():
    with Room(functions={"seven": lambda: 7}) as room:
        room.run("import random, tempfile; x = host.seven(); gone = tempfile.TemporaryFile()")
        counter = room.spawn("n=0; while read; do echo $((n += 1)); done")
        counter.write("\n")
        assert next(iter(counter)) == "1\n"
        snapshot = room.snapshot()
        assert snapshot.captures == ("files", "processes", "variables") and not snapshot.omits
        fork = room.fork()
    time.sleep(2)
    with fork, Room(snapshot=snapshot) as one, Room(snapshot=snapshot) as two:
        draws = []
        for copy in (fork, one, two):
            before, cell = time.time(), copy.run(DRAW)
            assert cell.value[0] == 7 and not cell.state_lost
            assert before - 1 < cell.value[3] < time.time() + 1
            draws += cell.value[1:3]
            (process := copy.attach(counter.id)).write("\n")
            assert next(iter(process)) == "2\n"
        assert len(set(draws)) == 6
        assert fork.run("host.seven()").value == 7 and one.run("host.seven()").error


def test_a_cell_that_was_running_is_lost_only_in_the_fork():
    forks = []
    with Room(functions={"fork": lambda: forks.append(room.fork())}) as room:
        assert room.run("x = 1; host.fork(); x").value == 1
        with forks[0] as fork:
            cell = fork.run("x")
            assert cell.state_lost and cell.error.name == "NameError"


@pytest.mark.rootless_gvisor
def test_its_files_restore_alone_and_on_another_wall(room):
    room.exec("mkdir -p a/b; touch a/b/old; ln a/b/old hard; rm /opt/venv/bin/pip3")
    with Room(snapshot=room.snapshot(files_only=True)) as second:
        second.run("x = 1")
        second.exec("rm -r a; mkdir -p a/b; touch -d '2001-02-03 04:05:06.789' a/b/new")
        snapshot = second.snapshot()
    for options in ({"files_only": True}, {"wall": "container"}):
        with Room(snapshot=snapshot, **options) as restored:
            assert restored.exec("find . -type f | sort").stdout.split() == ["./a/b/new", "./hard"]
            assert restored.stat("a/b/new").modified % 1 == pytest.approx(0.789, abs=1e-3)
            assert not restored.exec("ls /opt/venv/bin/pip3").ok
            assert restored.origin.omits and restored.run("x").state_lost


@pytest.mark.rootless_gvisor
def test_memory_that_cannot_be_trusted_is_refused_and_the_files_restore(home, backend, tmp_path):
    with Room(limits=Limits(disk="64MiB")) as room:
        room.write_file("f", "kept")
        snapshot = room.snapshot()
    with Room(snapshot=snapshot) as restored:
        assert restored.enforced.disk == 64 << 20
    for options in ({"limits": Limits(disk="1GiB")}, {"mounts": [Mount(tmp_path, "/data")]}):
        with pytest.raises(SnapshotError, match="files_only"):
            Room(snapshot=snapshot, **options)
    (path,) = (p for p in Path(home).glob("depot/snapshots/*/*") if snapshot.id in p.read_text())
    good = json.loads(path.read_text())

    def rewrite(record):
        """In one step, or the collector could find it empty, and remove its blobs."""
        (draft := path.with_suffix(".draft")).write_text(json.dumps(record))
        draft.replace(path)

    monitor = "runsc" if backend == "gvisor" else "QEMU"
    for change, words in [
        *(({"versions": good["checkpoint"]["versions"] | {n: "x"}}, n) for n in (monitor, "CPU")),
        ({"next_stream": 10**6}, "was changed"),
    ]:
        rewrite(good | {"checkpoint": good["checkpoint"] | change})
        with pytest.raises(SnapshotError, match=words):
            Room(snapshot=snapshot)
    rewrite(good)
    with Path(home, "depot/blobs", max(good["checkpoint"]["parts"].values())).open("r+b") as blob:
        blob.write(b"damage")
    with pytest.raises(SnapshotError, match="damaged"):
        Room(snapshot=snapshot)
    sandroom.export_snapshot(snapshot, tmp_path / "s")
    with Room(snapshot=sandroom.import_snapshot(tmp_path / "s"), files_only=True) as restored:
        assert restored.read_file("f") == b"kept"
    sandroom.remove_snapshot(snapshot)


@pytest.mark.rootless_gvisor
def test_sleeping_on_disk_gives_the_memory_back():
    with Room(functions={"seven": lambda: 7}) as room:
        room.run("x = host.seven()")
        process = room.spawn("cat")
        room.sleep(to_disk=True)
        eventually(lambda: not monitor_processes(room))
        assert room.state == "sleeping"
        process.write("still here\n")
        assert next(iter(process)) == "still here\n" and room.run("x + host.seven()").value == 14
        room.sleep(to_disk=True)


@pytest.mark.backends("gvisor")
def test_a_room_outlives_sleeps_amid_starting_processes(room):
    # Each process lives on, so that gVisor sets up a new one on the host for the next.
    for _ in range(8):
        room.spawn("for n in $(seq 12); do sleep 600 & done; wait")
        for _ in range(10):
            room.sleep()
            eventually(lambda: is_stopped(room))
            room.write_file("awake", "")
    eventually(lambda: room.exec("pgrep -c sleep").stdout == "96\n")


@pytest.mark.backends("gvisor")
def test_a_room_that_always_seems_to_start_a_process_is_stopped_anyway(room):
    room.exec("true")
    os.kill(next(iter(monitor_processes(room))), signal.SIGSTOP)  # runsc, which only waits
    assert not is_stopped(room)
    room.sleep()
    eventually(lambda: is_stopped(room))
    assert room.exec("true").ok


@pytest.mark.backends("gvisor")
def test_a_command_that_is_held_up_as_it_starts_does_not_block_the_room(room):
    room.exec("mkfifo -m 755 fifo")  # gVisor's exec waits for a writer
    assert not room.exec(["./fifo"]).ok
    assert room.exec(["x" * 100_000]).exit_code == 126  # its name is more than a pipe holds
    stopper = room.spawn("echo began; while :; do kill -STOP -1; done")
    assert next(iter(stopper)) == "began\n"
    for _ in range(5):
        room.spawn(["sleep", "600"])
    stopper.kill()
    stopper.wait()
    assert room.exec("ls /proc/$$/fd; true").stdout.split() == ["0", "1", "2"]


@pytest.mark.backends("gvisor")
def test_the_room_cannot_hold_what_roomd_waits_on_for_a_command(room, needs_root_user):
    """gVisor lets root open roomd's pipes through /proc. The user's pipes are the control."""
    holder = """
import contextlib, os
held = {}
print(flush=True)
while True:
    for name in os.listdir("/proc/1/fd"):
        with contextlib.suppress(OSError):
            link = os.readlink(path := f"/proc/1/fd/{name}")
            if link.startswith(("pipe", "socket")) and link not in held:
                held[link] = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
                if os.fstat(held[link]).st_uid:
                    os.close(held[link])
                    print("opened", flush=True)"""
    room.exec("mkfifo -m 755 fifo")
    output = iter(room.spawn(["python", "-c", holder], user="root"))
    next(output)
    for _ in range(5):
        assert room.exec(["./fifo"]).exit_code  # roomd waits longest for this one
    room.spawn(["sleep", "600"])
    assert "opened" in next(output)


def test_a_timeout_reaches_a_sleeping_room(room):
    room.spawn("sleep 600", timeout=0.5)
    room.sleep()
    assert eventually(lambda: room.processes()[0].exit_code) == 137


def test_a_monitor_that_dies_is_reported_at_once(room, backend):
    waiting = room.spawn("sleep 600")
    for pid, status in monitor_processes(room).items():
        with suppress(ProcessLookupError):
            if status["Name"] != "boot":
                os.kill(pid, signal.SIGKILL)
    with pytest.raises(sandroom.RoomLostError, match=r"gVisor ended|the VM ended"):
        waiting.wait(20)
    assert room.state == "closed"


def test_passing_the_hosts_own_memory_limit_is_named(room):
    jail = jail_of(room)
    jail.cgroup.limit_memory(jail.cgroup.memory_used() + (16 << 20))
    with pytest.raises(sandroom.RoomLostError, match="memory limit"):
        for _ in range(5):
            room.exec("head -c 400M /dev/urandom > big; head -c 400M /dev/zero > bigger")


def test_an_image(tmp_path):
    (tmp_path / "page").write_text("from the image")
    image = Image().copy(tmp_path / "page", "/srv/page").env(MODE="set").workdir("/srv")
    with Room(image=image) as room:
        assert room.exec("cat page; echo $MODE").stdout == "from the imageset\n"


@pytest.mark.backends("gvisor")
def test_a_package_is_installed_behind_the_rooms_own_wall(tmp_path, backend):
    with Room(packages=[make_wheel(tmp_path, f"built_on_{backend}", "n = 1")]) as room:
        assert room.run(f"import built_on_{backend} as m; m.n").value == 1
    assert {e.detail["wall"] for e in sandroom.events(type="room.created", limit=2)} == {backend}


# Connects to the database as soon as a jump of the clock shows that it was restored.
KNOCK = """
import os, socket, time, urllib.parse
door = ("127.0.0.1", urllib.parse.urlsplit(os.environ["URL"]).port)
last = time.time()
print("watching")
while not os.path.exists("stop"):
    if time.time() - last > 0.05:
        socket.create_connection(door).close()
    last = time.time()
    time.sleep(0.001)"""


@pytest.mark.backends("gvisor")
def test_postgresql():
    with Database("postgres", wall="gvisor") as database:
        database.execute("CREATE TABLE t AS SELECT 42 AS n")
        with database.fork() as fork, Room(databases={"URL": fork}) as room:
            assert room.exec("psql $URL -Atc 'SELECT n FROM t'").stdout == "42\n"

            # A restored process finds the door open from its first instruction on.
            knocking = room.spawn(["python", "-c", KNOCK])
            assert next(iter(knocking)).startswith("watching")
            with room.fork() as restored:
                restored.write_file("stop", "")
                assert restored.attach(knocking.id).wait().exit_code == 0


@pytest.mark.backends("microvm")
def test_what_a_vm_cannot_do_is_refused(tmp_path):
    with pytest.raises(sandroom.UnsupportedError, match="copy_on_write"):
        Room(mounts=[Mount(tmp_path, "/data", writable=True)])


@pytest.mark.backends("container")
def test_emulation_is_never_a_fallback_and_doctor_says_what_is_missing():
    env = os.environ | {"SANDROOM_RUNSC": "/absent"}
    walls = json.loads(cli("doctor", "--json", env=env).stdout)["walls"]
    assert "SANDROOM_RUNSC" in walls["gvisor"]["error"]["hint"]
    assert "not a program that this account can run" in walls["gvisor"]["error"]["message"]
    if walls["microvm"]["works"]:
        assert "KVM" in walls["microvm"]["enforced"]["mechanisms"]["isolation"]
    else:
        assert "SANDROOM_ACCELERATOR=tcg" in walls["microvm"]["error"]["hint"]

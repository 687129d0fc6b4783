"""Memory and CPU limits where there is no cgroup, as on most ordinary accounts."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import eventually, need

import sandroom
from sandroom import Limits, Room
from sandroom.linux.watcher import processes

pytestmark = pytest.mark.filterwarnings("error::sandroom.SandroomWarning")
PRELUDE = """
import ctypes, mmap, os, subprocess, sys, threading, time
libc = ctypes.CDLL(None)
libc.shmat.restype = ctypes.c_void_p
MIB = 1 << 20

def fill(mapping, start=0, end=None):
    for offset in range(start, end or len(mapping), 4096):
        mapping[offset] = 1

def in_children(count, work):
    for number in range(count):
        if not os.fork():
            work(number)
            os._exit(0)
    for _ in range(count):
        if os.wait()[1]:
            sys.exit(1)

def hold(size, seconds=SECONDS):
    kept = b"1" * size
    time.sleep(seconds)
"""
# Each takes SIZE bytes.
WAYS_TO_TAKE_MEMORY = {
    "many processes": "in_children(16, lambda _: hold(SIZE // 16))",
    "a memfd that is never mapped": """
fd = os.memfd_create("data")
for _ in range(SIZE // MIB): os.write(fd, bytes(MIB))""",
    "a memfd that is mapped and open": """
os.ftruncate(fd := os.memfd_create("data"), SIZE)
fill(kept := mmap.mmap(fd, SIZE))""",
    "a memfd of an undumpable process": """
libc.prctl(4, 0)
os.posix_fallocate(os.memfd_create("data"), 0, SIZE)""",
    "a shared mapping that children fill and leave": """
kept, part = mmap.mmap(-1, SIZE), SIZE // 8
for n in range(8): in_children(1, lambda _: fill(kept, n * part, (n + 1) * part))""",
    "System V segments that are detached": """
for _ in range(8):
    address = libc.shmat(libc.shmget(0, SIZE // 8, 0o600), None, 0)
    ctypes.memset(address, 1, SIZE // 8)
    libc.shmdt(ctypes.c_void_p(address))""",
    "a process whose first thread has ended": """
threading.Thread(target=lambda: (hold(SIZE), os._exit(0))).start()
libc.pthread_exit(None)""",
}


@pytest.fixture(scope="module", autouse=True)
def without_cgroups(backends):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SANDROOM_CGROUP", "off")
        backends.stop()
        yield
        backends.stop()


def python(room, program, size=0, seconds=20):
    constants = f"SIZE, SECONDS = {size} << 20, {seconds}"
    return room.exec(["python", "-c", "\n".join([constants, PRELUDE, program])])


@pytest.mark.parametrize(
    "program",
    [
        "in_children(3, lambda _: hold(400 * MIB))",
        "fill(kept := mmap.mmap(-1, 900 * MIB)); time.sleep(SECONDS)",
    ],
    ids=["three processes", "a shared mapping"],
)
def test_a_default_room_is_stopped_by_memory(room, program):
    assert (room.enforced.memory, room.enforced.cpus) == (512 << 20, 1)
    assert "watcher" in room.enforced.mechanisms["memory"]
    assert python(room, program).stopped_by == "memory"
    assert room.exec("exit 1").stopped_by is None


@pytest.mark.parametrize("program", WAYS_TO_TAKE_MEMORY.values(), ids=WAYS_TO_TAKE_MEMORY)
def test_memory_counts_however_it_is_taken(program):
    with Room(limits=Limits(memory="96MiB")) as room:
        room.run("bystander = 1")
        assert python(room, f"{program}\ntime.sleep(SECONDS)", 48, seconds=0.3).ok
        assert python(room, f"{program}\ntime.sleep(SECONDS)", 192).stopped_by == "memory"
        assert room.run("bystander").value == 1


@pytest.mark.parametrize(
    "program",
    [
        "kept = b'1' * SIZE; in_children(8, lambda _: time.sleep(0.6))",
        "kept = b'1' * SIZE\nfor _ in range(100): subprocess.run('true')",
        "kept = mmap.mmap(-1, SIZE); in_children(4, lambda _: (fill(kept), time.sleep(0.6)))",
        "fill(kept := mmap.mmap(-1, 100 * SIZE), 0, SIZE); time.sleep(0.6)",
        """
os.ftruncate(fd := os.open("/dev/shm/data", os.O_RDWR | os.O_CREAT), 2 * SIZE)
fill(kept := mmap.mmap(fd, 0)); hold(SIZE, 0.6)""",
    ],
    ids=["forks", "vfork", "one mapping in four processes", "a sparse mapping", "a mapped file"],
)
def test_nothing_counts_twice_and_files_count_as_disk(program):
    with Room(limits=Limits(memory="96MiB")) as room:
        result = python(room, program, 64)
        assert result.ok, result


def test_usage_counts_forked_pages_once(room):
    room.run("""
import os, time
kept = b"1" * (64 << 20)
for _ in range(8):
    if not os.fork():
        time.sleep(60)""")
    assert 64 << 20 < room.usage().peak_memory < 200 << 20


def test_reserved_address_space_is_free(room):
    need("node")
    threads = """
from concurrent.futures import ThreadPoolExecutor
together = threading.Barrier(64)
with ThreadPoolExecutor(64) as pool: list(pool.map(lambda _: together.wait(20), range(64)))
kept = mmap.mmap(-1, 2 << 30, flags=mmap.MAP_PRIVATE)"""
    assert python(room, threads).ok
    assert room.exec(["node", "-e", "new WebAssembly.Memory({initial: 16384})"]).ok


def test_a_stated_limit_holds():
    with Room(limits=Limits(memory="1GiB", cpus=1)) as room:
        assert room.enforced.memory == 1 << 30
        assert python(room, "hold(600 * MIB, 0.3)").ok


def test_a_room_cannot_leave_its_cores():
    widen = "import os; os.sched_setaffinity(0, range(os.cpu_count())); os.sched_getaffinity(0)"
    for options in ({}, {"preload": ["json"]}):
        with Room(**options) as room:
            assert room.run(f"{widen}.__len__()").value == 1
    with Room(limits=Limits(cpus="unlimited")) as room:
        assert room.run(f"{widen}.__len__()").value >= len(os.sched_getaffinity(0))


def watcher_of(owner):
    tasks = Path(f"/proc/{owner}/task").iterdir()
    children = [int(pid) for task in tasks for pid in processes.read(f"{task}/children").split()]
    (pid,) = [pid for pid in children if b"linux/watcher" in processes.read(f"/proc/{pid}/cmdline")]
    return pid


def test_rooms_end_with_their_watcher_and_the_next_room_gets_a_new_one(room):
    waiting = room.spawn("sleep 600")
    os.kill(watcher_of(os.getpid()), signal.SIGKILL)
    with pytest.raises(sandroom.RoomLostError, match="watches its limits"):
        waiting.wait(20)
    with Room() as later:
        assert python(later, "hold(600 * MIB)").stopped_by == "memory"


def test_the_limit_holds_while_the_owner_is_suspended_and_the_watcher_ends_with_it(tmp_path):
    program = """
import os, signal, sys, sandroom
room = sandroom.Room(limits=sandroom.Limits(memory="64MiB"), mounts=[sandroom.Mount(sys.argv[1], "/out", writable=True)])
room.spawn("touch /out/started; until [ -e /out/go ]; do sleep 0.02; done; "
           "python -c \\"import time; kept = b'1' * (128 << 20); time.sleep(60)\\"; echo $? > /out/code")
input()"""  # noqa: E501
    with subprocess.Popen([sys.executable, "-c", program, tmp_path], stdin=-1) as owner:
        try:
            eventually((tmp_path / "started").exists)
            watcher = watcher_of(owner.pid)
            owner.send_signal(signal.SIGSTOP)
            (tmp_path / "go").touch()
            eventually(lambda: processes.read(f"{tmp_path}/code") == b"137\n")
        finally:
            owner.kill()
    eventually(lambda: processes.Stat(f"/proc/{watcher}").state in b"ZX")


TRACE_CHILD = """
attached, tell = os.pipe()
if not (child := os.fork()):
    os.read(attached, 1)
    WORK
    os._exit(0)
while libc.ptrace(0x4206, child, None, ctypes.c_long(0x40)):  # it is held at its exit
    time.sleep(0.01)  # the watcher has paused it, and so is its tracer for now
os.write(tell, b"!")
"""


def test_a_debugger_does_not_keep_the_memory_of_a_killed_process():
    with Room(limits=Limits(memory="64MiB")) as room:
        done = python(room, TRACE_CHILD.replace("WORK", "hold(128 * MIB, 60)") + "time.sleep(30)")
        assert (done.stopped_by, done.exit_code) == ("memory", 137)


def test_a_traced_process_gets_only_its_fraction_of_a_core():
    work = """started = time.monotonic()
    while time.process_time() < 0.3: pass
    print(time.process_time() / (time.monotonic() - started), flush=True)"""
    go_on = "while os.WIFSTOPPED(os.waitpid(child, 0)[1]): libc.ptrace(7, child, None, None)"
    with Room(limits=Limits(cpus=0.25)) as room:
        assert float(python(room, TRACE_CHILD.replace("WORK", work) + go_on).stdout) < 0.45

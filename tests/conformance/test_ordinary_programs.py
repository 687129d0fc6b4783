"""The system calls and files that ordinary programs expect. Verify has their guards."""

import resource

import pytest
from support import eventually, need

from sandroom import InvalidRequestError, Limits, Mount, Room

MIB = 1 << 20
SIZES = """
import os, socket
kept = b"1" * (64 << 20)
socket.create_server(("127.0.0.1", 80)).close()
with socket.socket(socket.AF_INET, socket.SOCK_DGRAM, socket.IPPROTO_ICMP) as ping:
    ping.sendto(bytes([8, 0, 0, 0, 0, 0, 0, 1]) + b"echo", ("127.0.0.1", 0))
    assert ping.recv(64).endswith(b"echo")
os.cpu_count(), [*os.sched_getaffinity(0)], open("/proc/cpuinfo").read().count("processor\\t")"""
# It computes without a system call, so only a signal can stop it under a debugger.
SPIN = "touch started; until ((done)); do :; done"


def memory_row(room):
    total, used, *_ = map(int, room.exec("free -m").stdout.splitlines()[1].split()[1:])
    return total, used


@pytest.mark.vm_sample
def test_a_room_is_a_machine_of_its_own_size():
    with Room(limits=Limits(memory="256MiB", cpus=0.9, processes=50)) as room:
        room.write_file("file", bytes(48 * MIB))  # which counts as disk
        cell = room.run(SIZES)
        assert cell.value == [1, [0], 1], cell.error
        assert memory_row(room)[0] == 256
        eventually(lambda: 60 < memory_row(room)[1] < 108)
        limits = room.exec("cat memory.max cpu.max pids.max", cwd="/sys/fs/cgroup").stdout
        assert limits == f"{256 * MIB}\n90000 100000\n50\n"
        room.run("del kept")
        eventually(lambda: int(room.read_file("/sys/fs/cgroup/memory.current")) < 44 * MIB)


@pytest.mark.backends("container")
@pytest.mark.parametrize("options", [{}, {"preload": ["json"]}], ids=["plain", "preloaded"])
def test_system_calls_tell_the_rooms_size_and_strace_works(options):
    need("strace")
    code = """import os, subprocess
os.sched_setaffinity(0, [0])
traced = subprocess.getoutput("strace -f -e trace=chdir sh -c '(cd /tmp)'")
os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), [*os.sched_getaffinity(0)], traced"""
    with Room(limits=Limits(memory="300MiB", cpus=1), **options) as room:
        memory, cores, traced = room.run(code).value
        assert (memory, cores) == (300 * MIB, [0]) and 'chdir("/tmp")' in traced


@pytest.mark.backends("container", "gvisor")
def test_gdb_cannot_tell_that_the_room_was_paused(room):
    need("gdb")
    script = f"trap done=1 USR1; echo $$ > pid; {SPIN}; exit 7"
    passing = ["-ex", "handle SIGUSR1 nostop noprint", "-ex", "run", "--readnever"]
    gdb = room.spawn(["gdb", "-batch", *passing, "--args", "bash", "-c", script])
    eventually(lambda: room.exec("test -e started").ok)
    for _ in range(2):
        room.snapshot(files_only=True)  # which is refused unless every thread has stopped
    room.exec("kill -USR1 $(cat pid)")
    printed = gdb.wait(60).stdout
    assert "exited with code 07" in printed and "received signal" not in printed


@pytest.mark.backends("container", "gvisor")
def test_a_command_that_asks_roomd_to_trace_it_runs_on(room):
    code = "import ctypes, os; ctypes.CDLL(None).ptrace(0, 0, 0, 0); os.execlp('echo', 'e', 'ran')"
    done = room.exec(["python", "-c", code])
    assert (done.exit_code, done.stdout) == (0, "ran\n")


@pytest.mark.backends("container", "gvisor")
def test_a_shared_folder_is_renamed_in_a_chroot_and_under_strace(needs_root_user, room):
    need("strace")
    room.exec("mkdir -p jail/old/inner old; touch jail/old/inner/file old/outside; ln -s / jail/up")
    code = "import os; os.chroot('jail'); os.chdir('/'); os.rename('/../up/old', '/new')"
    with room.fork() as fork:
        done = fork.exec(["strace", "-e", "trace=chroot", "python", "-c", code], user="root")
        assert done.ok and "SIGSTOP" not in done.stderr, done.stderr
        assert fork.exec("test -e jail/new/inner/file -a -e old/outside -a ! -e jail/old").ok


@pytest.mark.backends("container")
def test_sys_is_not_a_mount_target(tmp_path):
    with pytest.raises(InvalidRequestError, match="/sys"):
        Mount(tmp_path, "/sys/fs")


@pytest.mark.backends("container", "gvisor", "microvm")
@pytest.mark.vm_sample
def test_a_program_can_raise_its_limit_on_open_files(needs_cgroups, needs_root_user, room):
    own = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    hard = 524288 if room.enforced.wall == "microvm" else min(own, 524288)
    assert room.exec("ulimit -Sn; ulimit -Hn").stdout == f"{min(hard, 16384)}\n{hard}\n"


@pytest.mark.backends("container", "gvisor")
def test_a_mapped_file_does_not_count_as_memory(tmp_path):
    """Chromium's own program is half of the default limit."""
    with (tmp_path / "large").open("wb") as file:
        file.truncate(160 * MIB)
    code = """import mmap, time
with open("/data/large") as file:
    mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
assert not any(mapped[::65536])
time.sleep(1.2)  # the limit is checked at least once a second"""
    with Room(limits=Limits(memory="64MiB"), mounts=[Mount(tmp_path, "/data")]) as room:
        done = room.exec(["python", "-c", code])
        assert done.ok, done

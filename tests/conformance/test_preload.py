import json
import os
from pathlib import Path

import pytest
from support import eventually, host_processes, make_wheel

import sandroom
from sandroom import Limits, Mount, Room

pytestmark = pytest.mark.not_in_cluster(
    "cgroup v1 lets only the machine's root move a forked interpreter"
)

DESCRIBE = """
import json, os, resource, subprocess, sys
TAGS = ("file locks", "realtime t")
def read(name):
    with open(f"/proc/self/{name}") as file:
        return file.read()
status = dict(line.split(":", 1) for line in read("status").splitlines())
fields = "Uid Gid Groups CapInh CapPrm CapEff CapBnd CapAmb NoNewPrivs Seccomp Umask PPid".split()
print(json.dumps({
    "namespaces": {n: os.readlink(f"/proc/self/ns/{n}") for n in os.listdir("/proc/self/ns")},
    "status": {field: status[field] for field in fields},
    "proc": [read(name) for name in ("cgroup", "oom_score_adj", "uid_map", "mountinfo")],
    "limits": [line for line in read("limits").splitlines() if line[4:14] not in TAGS],
    "place": [os.getcwd(), os.nice(0), os.getsid(0) == os.getpid(), sys.executable],
    "env": {k: v for k, v in os.environ.items() if k != "PWD"},
    "setns": (c := __import__("ctypes")).CDLL(None, use_errno=True).setns(999, 0) and c.get_errno(),
}))
"""


@pytest.mark.parametrize("writable_mount", [False, True])
@pytest.mark.needs("shares_kernel")
def test_a_forked_interpreter_is_confined_like_a_started_one(tmp_path, writable_mount):
    mounts = [Mount(tmp_path, "/data", writable=True)] * writable_mount
    with Room(
        preload=["decimal"], env={"A": "b"}, mounts=mounts, limits=Limits(processes=20)
    ) as room:
        assert room.run("import sys; 'decimal' in sys.modules").value
        forked = json.loads(room.run(DESCRIBE).stdout)
        assert forked == json.loads(room.exec(["python", "-c", DESCRIBE]).stdout)
        set_id = room.run("open('f', 'w').close(); os.chmod('f', 0o4755)")
        assert set_id.ok == room.exec("chmod 4755 f").ok == (not writable_mount)
        assert room.run("os._exit(0)").state_lost  # the next is forked from a copy of the template
        assert json.loads(room.run(DESCRIBE).stdout) == forked


@pytest.mark.needs("shares_kernel")
def test_the_first_cell_runs_in_the_interpreter_that_started_with_the_room():
    cores = """
import ctypes, os
for core in sorted(os.sched_getaffinity(0)):
    os.sched_setaffinity(0, [core])
    assert ctypes.CDLL(None).sched_getcpu() == core"""
    with Room(preload=["decimal"], limits=Limits(cpus="unlimited")) as room:
        # The process that forked it may not have been reaped yet, but is not roomd's child.
        waiting = int(room.exec(["pgrep", "--parent", "1", "python"]).stdout)
        assert (cell := room.run(cores)).ok, cell.error
        assert room.run("os.getpid()").value == waiting


@pytest.mark.parametrize("signal", ["KILL", "STOP"])
@pytest.mark.needs("shares_kernel")
def test_a_command_cannot_spoil_the_first_cell(signal):
    with Room(preload=["decimal"]) as room:
        assert room.exec(["pkill", f"-{signal}", "python"]).ok
        cell = room.run("import sys; 'decimal' in sys.modules")
        assert cell.value and not cell.state_lost
        eventually(lambda: room.exec(["pgrep", "-c", "python"]).stdout == "1\n")


@pytest.mark.needs("shares_kernel")
def test_the_first_cell_has_the_folder_and_groups_that_commands_have_left(needs_root_user):
    with Room(preload=["decimal"]) as room:
        replace = "rmdir /workspace && mkdir /workspace && touch /workspace/new"
        assert room.exec(replace, user="root", cwd="/").ok
        assert room.run("import os; os.listdir()").value == ["new"]
    with Room(preload=["decimal"]) as room:
        assert room.exec("echo crew:x:4242:user >> /etc/group", user="root").ok
        assert room.run("import os; os.getgroups()").value == [1000, 4242]


@pytest.mark.needs("shares_kernel")
def test_preloading_leaves_a_command_the_only_process():
    with Room(preload=["decimal"], limits=Limits(processes=1)) as room:
        assert room.exec(["true"]).ok
        assert room.run("1").value == 1


@pytest.mark.needs("shares_kernel")
def test_it_holds_only_its_own_descriptors_and_no_writable_host_file():
    with Room(preload=["decimal"]) as room:
        pid = room.run("import os; os.getpid()").value
        links = room.exec(f"readlink /proc/{pid}/fd/*").stdout.split()
        kinds = [link.partition(":")[0] for link in links]
        assert kinds[:4] == ["/dev/null", "pipe", "pipe", "socket"] and links[4:] == links[1:3]
        assert room.run("bool(os.statvfs('/proc/self/exe').f_flag & os.ST_RDONLY)").value


def test_it_is_under_the_rooms_memory_limit():
    with Room(preload=["decimal"], limits=Limits(memory="64MiB")) as room:
        hog = "import time; x = b'1' * (200 << 20); time.sleep(60)"
        assert room.run(hog).stopped_by == "memory"
        assert room.run("import sys; 'decimal' in sys.modules").value


@pytest.mark.needs("shares_kernel")
def test_an_import_runs_confined(tmp_path, monkeypatch, servers):
    monkeypatch.setenv("CANARY", "private")
    (tmp_path / "canary").touch()
    port = servers.start().server_port
    probe = f"""
import os, socket
SAW = dict(
    file=os.path.exists("{tmp_path}/canary"), variable="CANARY" in os.environ,
    network=socket.socket().connect_ex(("127.0.0.1", {port})) == 0,
    processes=any(name.isdigit() for name in os.listdir("/proc")),
)
PID = os.getpid()
LEFT_OPEN = open("/tmp/shared", "w")
"""
    exec(probe.partition("PID")[0], control := {})
    assert all(control["SAW"].values())
    wheel = make_wheel(tmp_path, name := f"prober{os.getpid()}", probe)
    with Room(packages=[wheel], preload=[name], mounts=[Mount(tmp_path, str(tmp_path))]) as room:
        assert not any(room.run(f"import {name} as prober; prober.SAW").value.values())
        left_open = "import os; os.readlink(f'/proc/self/fd/{prober.LEFT_OPEN.fileno()}')"
        assert room.run(left_open).value == "/dev/null"
        template = Path(f"/proc/{host_processes(name)[0]}/status").read_text()
        assert "CapPrm:\t0000000000000000" in template and "Seccomp:\t2" in template


@pytest.mark.needs("shares_kernel")
def test_the_template_itself_is_under_the_guards_of_a_writable_mount(tmp_path):
    """Preloaded code runs before the room's own filter is loaded, and could leave that out."""
    probe = """
import os
def works(call, *arguments):
    try:
        return call("/tmp/canary", *arguments) is None
    except OSError:
        return False
open("/tmp/canary", "w").close()
COULD = [works(os.chmod, 0o4755), works(os.setxattr, "user.canary", b"")]
"""
    wheel = make_wheel(tmp_path, name := f"setter{os.getpid()}", probe)
    for is_writable in (False, True):
        mounts = [Mount(tmp_path, "/data", writable=is_writable)]
        with Room(packages=[wheel], preload=[name], mounts=mounts) as room:
            assert room.run(f"import {name}; {name}.COULD").value == [not is_writable] * 2


@pytest.mark.needs("shares_kernel")
def test_rooms_of_one_template_share_no_state_or_randomness():
    code = """
import numpy, os, random, pandas
seen = [hasattr(pandas, "mark"), os.path.exists("mark")]
seen += [random.getrandbits(64), numpy.random.rand()]
pandas.mark = open("mark", "w")
seen"""
    results = []
    for _ in range(2):
        with Room(packages=["pandas", "matplotlib"], preload=["pandas", "numpy.random"]) as room:
            results.append(room.run(code).value)
    first, second = results
    assert first[:2] == second[:2] == [False, False]
    assert first[2] != second[2] and first[3] != second[3]


@pytest.mark.needs("shares_kernel")
def test_a_module_that_maps_shared_memory_is_refused(tmp_path):
    wheel = make_wheel(tmp_path, "sharer", "import mmap; SHARED = mmap.mmap(-1, 4096)")
    with pytest.raises(sandroom.PackageError, match="shared memory"):
        Room(packages=[wheel], preload=["sharer"])


def test_a_missing_module_is_named_and_leaves_no_template():
    with pytest.raises(sandroom.PackageError, match="No module named 'no_such_module'"):
        Room(preload=["no_such_module"])
    eventually(lambda: not host_processes("no_such_module"))

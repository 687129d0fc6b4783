"""Each guard is probed with a canary that the test made, beside a control that succeeds."""

import errno
import json
import os
import socket
import sys
from pathlib import Path

import pytest
from support import eventually, host_processes, must, unique_seconds
from support.walls import wall_of

import sandroom
from sandroom import Mount, Room
from sandroom.linux.programs import syscall_numbers

NAMESPACES = ("user", "mnt", "pid", "net", "ipc", "uts", "cgroup")
CALL = """
import ctypes, json, sys
libc = ctypes.CDLL(None, use_errno=True)
failed = libc.syscall(*map(ctypes.c_ulong, json.loads(sys.argv[1]))) < 0
print(ctypes.get_errno() if failed else 0)
"""


def status(text):
    return dict(
        line.replace("\t", " ").split(": ", 1) for line in text.splitlines() if ":\t" in line
    )


def test_the_default_room_has_what_programs_expect(room):
    script = """set -e; whoami; hostname; awk 'BEGIN {print 1}'; getent hosts localhost >/dev/null
    python -c 'import ssl, sqlite3'; python3 -m pip --version >/dev/null
    touch /workspace/a /tmp/a ~/a /dev/shm/a /opt/venv/a; bash -lc 'command -v python'"""
    result = room.exec(script)
    assert result.stdout.split() == ["user", "sandroom", "1", "/opt/venv/bin/python"], result.stderr


@pytest.mark.not_in_cluster("the server must share the test's files")
@pytest.mark.vm_sample
def test_host_files_are_absent_until_mounted(room, tmp_path):
    (tmp_path / "canary").write_text("private")
    assert not room.exec(["cat", tmp_path / "canary"]).ok
    assert not room.exec(["ls", os.environ["SANDROOM_HOME"]]).ok
    assert not room.exec("ls /etc/ssh/*key* /etc/machine-id /sys/block 2>/dev/null | grep .").ok
    with Room(mounts=[Mount(tmp_path, str(tmp_path))]) as opened:
        assert opened.exec(["cat", tmp_path / "canary"]).stdout == "private"


def test_the_system_and_python_are_read_only(room):
    for user in ["user"] + ["root"] * room.enforced.root_user:
        for folder in ("/usr/bin", room.run("import os; os.path.dirname(os.__file__)").value):
            said = room.exec(["touch", f"{folder}/canary"], user=user).stderr
            asks_mode_first = (
                not wall_of(room.enforced.wall).checks_read_only_first and user == "user"
            )
            assert ("Permission denied" if asks_mode_first else "Read-only") in said


def test_no_host_variable_or_descriptor_gets_in(monkeypatch, restart, tmp_path):
    monkeypatch.setenv("CANARY", "private-value")
    restart()
    with open(tmp_path / "open", "w") as file:
        os.set_inheritable(file.fileno(), True)
        with Room(env={"GIVEN": "given-value"}) as room:
            seen = room.exec("env; cat /proc/*/environ /proc/*/cmdline").stdout
            assert "given-value" in seen and "private-value" not in seen
            assert room.exec(["ls", "/proc/self/fd"]).stdout.split() == ["0", "1", "2", "3"]


@pytest.mark.not_in_cluster("the server must share the test's loopback")
@pytest.mark.vm_sample
def test_host_listeners_are_unreachable(room):
    name = f"\0sandroom-test-{os.getpid()}"
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(socket.AF_UNIX) as unix:
        unix.bind(name)
        unix.listen()
        probe = (
            f"import socket; print(socket.socket().connect_ex({tcp.getsockname()}),"
            f"socket.socket(socket.AF_UNIX).connect_ex({name!r}))"
        )
        assert must(sys.executable, "-c", probe) == "0 0\n"
        assert room.run(probe).stdout == f"{errno.ECONNREFUSED} {errno.ECONNREFUSED}\n"
    assert room.run("[name for _, name in socket.if_nameindex()]").value == ["lo"]


@pytest.mark.needs("shares_kernel")
def test_rooms_share_no_namespace_with_the_host_or_each_other(room):
    links = ["readlink", *(f"/proc/self/ns/{name}" for name in NAMESPACES)]
    with Room() as other:
        seen = (room.exec(links).stdout + other.exec(links).stdout + must(*links)).split()
    assert len(set(seen)) == 3 * len(NAMESPACES)


@pytest.mark.needs("shares_kernel")
def test_the_user_has_no_privilege_and_is_never_the_hosts_root(room):
    for user in ["user"] + ["root"] * room.enforced.root_user:
        seconds = unique_seconds()
        room.spawn(["sleep", seconds], user=user)
        (pid,) = eventually(lambda: host_processes(seconds))  # noqa: B023
        seen = status(Path(f"/proc/{pid}/status").read_text())
        assert "0" not in (seen["Uid"] + " " + seen["Gid"] + " " + seen["Groups"]).split()
        assert (seen["NoNewPrivs"], seen["Seccomp"]) == ("1", "2")
        assert os.getsid(pid) != os.getsid(0)
        assert int(seen["CapBnd"], 16) & ~0xA00425FB == 0
        assert int(seen["CapPrm"], 16) == (0xA00425FB if user == "root" else 0)


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("unshare", [0x10000000], errno.EPERM),
        ("clone", [0x10000200], errno.EPERM),  # invalid with CLONE_FS, so the control makes nothing
        ("clone3", [0, 0], errno.ENOSYS),
        ("setns", [999, 0], errno.EPERM),
        ("io_uring_setup", [0, 0], errno.ENOSYS),
        ("pidfd_getfd", [999, 0, 0], errno.ENOSYS),
        ("keyctl", [9999], errno.EPERM),
        ("bpf", [9999, 0, 0], errno.EPERM),
        ("perf_event_open", [0, 0, 0, 0, 0xFFFF], errno.EPERM),
        ("userfaultfd", [0xFFFF], errno.EPERM),
        ("mount", [1, 1, 1, 0, 0], errno.EPERM),
        ("open_tree", [999, 0, 0], errno.EPERM),
        ("kcmp", [0, 0, 999], errno.EPERM),
        ("socket", [17, 0xFFFF, 0], errno.EAFNOSUPPORT),  # AF_PACKET
        ("socket", [40, 0xFFFF, 0], errno.EAFNOSUPPORT),  # AF_VSOCK, with flags that make none
        ("socket", [38, 0xFFFF, 0], errno.EAFNOSUPPORT),  # AF_ALG
        ("ioctl", [999, 0x5412], errno.EPERM),  # TIOCSTI
        ("ioctl", [999, 1 << 32 | 0x5412], errno.EPERM),
        ("ioctl", [999, 0x541C], errno.EPERM),  # TIOCLINUX
    ],
)
@pytest.mark.needs("shares_kernel")
def test_seccomp_refuses(room, name, arguments, expected):
    call = json.dumps([syscall_numbers()[name], *arguments])
    assert int(room.exec(["python", "-c", CALL, call]).stdout) == expected
    if int(must(sys.executable, "-c", CALL, call)) == expected:
        pytest.skip("this kernel refuses it in the same way")


@pytest.mark.needs("shares_kernel")
def test_roomd_cannot_be_killed_read_or_starved(room):
    for user in ["user"] + ["root"] * room.enforced.root_user:
        room.exec("for s in KILL STOP TERM INT SEGV; do kill -$s 1; done", user=user)
        for probe in ("cat /proc/PID/maps | grep .", "prlimit -p PID -n64", "renice 19 -p PID"):
            assert room.exec(probe.replace("PID", "$$"), user=user).ok
            assert not room.exec(probe.replace("PID", "1"), user=user).ok
    assert room.exec("cat /proc/self/oom_score_adj").stdout == "1000\n"


def test_the_rooms_root_manages_users(needs_root_user, room):
    assert not room.exec("touch /etc/x").ok
    added = room.exec("useradd -m guest && touch /etc/x && chown guest /etc/x", user="root")
    assert added.ok, added.stderr
    assert room.exec("whoami; echo $HOME", user="guest").stdout == "guest\n/home/guest\n"
    with pytest.raises(sandroom.InvalidRequestError, match="stranger"):
        room.exec("true", user="stranger")


def test_root_is_refused_clearly_without_a_range(room):
    if room.enforced.root_user:
        assert room.exec("id -u", user="root").stdout == "0\n"
    else:
        with pytest.raises(sandroom.UnsupportedError, match="subuid"):
            room.exec("true", user="root")

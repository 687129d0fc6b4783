"""Imports modules, then forks a cell runner into each room that the host hands it.

It never reads a cell. Each step of `confine` mirrors what bubblewrap and roomd do for a command.
"""

import ctypes
import errno
import gc
import json
import os
import resource
import socket
import struct
import sys
import time
import warnings
from contextlib import suppress
from typing import Any

from _sandroom import cells

_IS_CHILD, _WAS_KILLED = -1, 255  # see guest/fork/fork.c
_SET_DUMPABLE, _DROP_FROM_BOUNDING_SET = 4, 24
_RLIMIT_LOCKS, _RLIMIT_RTTIME, _TAG_SUM = 10, 15, 1 << 62
_SET_MODE_FILTER, _NEW_LISTENER, _WAIT_KILLABLE_RECV, _RESTART_BEFORE_RECV = 1, 8, 32, 64
_CAPABILITY_VERSION = 0x20080522
_LARGEST_ID, _MAX_GROUPS, _MAX_TABLE = 65535, 512, 4 << 20
_libc = ctypes.CDLL(None, use_errno=True)
_fork_into = ctypes.PyDLL("/.sandroom/fork.so").fork_into
# These are looked up once, in the template: each page that a fork writes to has to be copied.
_prctl, _syscall, _capset = _libc.prctl, _libc.syscall, _libc.capset
_prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]
_syscall.argtypes = [*[ctypes.c_long] * 3, ctypes.c_void_p]


class _Filter(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("code", ctypes.c_char_p))


def check(result: int) -> None:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def prctl(option: int, argument: int) -> int:
    return int(_prctl(option, argument, 0, 0, 0))


def load_filter(call_number: int, program_hex: str, flags: int) -> int:
    """Returns what the seccomp call does."""
    program = bytes.fromhex(program_hex)
    header = _Filter(len(program) // 8, program)
    return int(_syscall(call_number, _SET_MODE_FILTER, flags, ctypes.byref(header)))


def open_listeners(request: dict[str, Any]) -> list[int]:
    """Loads the room's second filter, as guest/roomd/supervisor.c does."""
    for extras in (_WAIT_KILLABLE_RECV | _RESTART_BEFORE_RECV, _WAIT_KILLABLE_RECV, 0):
        listener = load_filter(request["seccomp_call"], request["held"], _NEW_LISTENER | extras)
        if listener >= 0 or ctypes.get_errno() != errno.EINVAL:
            break
    if listener < 0 and ctypes.get_errno() == errno.EBUSY:
        return []
    check(listener)
    return [listener]


def read_table(path: str, width: int) -> list[list[bytes]]:
    """Reads the room's file itself. The C library would load modules that the room can choose."""
    text = b""
    with suppress(OSError):
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            text = os.read(fd, min(os.fstat(fd).st_size, _MAX_TABLE))
        finally:
            os.close(fd)
    rows = (line.split(b":") for line in text.split(b"\n"))
    return [row for row in rows if len(row) == width and row[2].isdigit() and len(row[2]) < 6]


def list_groups(user: int) -> list[int]:
    """Does what guest/roomd/groups.h does."""
    names = {row[0] for row in read_table("/etc/passwd", 7) if int(row[2]) == user}
    found = {int(row[2]) for row in read_table("/etc/group", 4) if names & {*row[3].split(b",")}}
    return [user, *(group for group in found - {user} if group <= _LARGEST_ID)][:_MAX_GROUPS]


def confine(request: dict[str, Any], fds: list[int], left_open: list[int]) -> None:
    """Takes on the room's user, cgroups, limits and seccomp filter.

    `fds` came with the request: a pidfd of the room, the three standard streams, and then the
    cgroups. `left_open` are the descriptors that the preloaded modules hold.
    """
    with open("/proc/self/oom_score_adj", "wb", buffering=0) as score:
        score.write(b"1000")
    for capability in set(range(64)) - set(request["capabilities"]):
        prctl(_DROP_FROM_BOUNDING_SET, capability)  # fails only past the last that exists
    user = request["user"]
    if request["has_groups"]:
        os.setgroups(list_groups(user))
    os.setresgid(user, user, user)
    os.setresuid(user, user, user)
    for cgroup in fds[4:]:  # only now: in cgroup v1, an ordinary user moves only its own processes
        os.write(cgroup, b"0")
    for fd in (*fds, *left_open):
        os.close(fd)
    null = os.open(os.devnull, os.O_RDWR)
    for fd in left_open:  # a module may still close these numbers, so they must not be reused
        if fd != null:
            os.dup2(null, fd, inheritable=False)
    if null not in left_open:
        os.close(null)
    os.setsid()
    tags = ((_RLIMIT_LOCKS, request["tag"]), (_RLIMIT_RTTIME, _TAG_SUM - request["tag"]))
    for name, value in (*request["limits"], *tags):
        soft, hard = resource.getrlimit(name)
        limit = value if hard == resource.RLIM_INFINITY else min(value, hard)
        soft = min(soft, limit) if name == resource.RLIMIT_NOFILE else limit  # as roomd has set it
        resource.setrlimit(name, (soft, limit))
    os.chdir("/workspace")
    check(load_filter(request["seccomp_call"], request["seccomp"], 0))
    control, listeners = socket.socket(fileno=0), open_listeners(request)
    control.setblocking(True)  # whatever default timeout a module has set
    while os.getppid() != 1:  # the host is told only once the process that forked this one is gone
        time.sleep(0.0001)
    socket.send_fds(control, [struct.pack("<I", os.getpid())], listeners)
    control.detach()
    for listener in listeners:
        os.close(listener)
    # Until these last two steps, no process of the room can trace this one.
    check(_capset(struct.pack("Ii", _CAPABILITY_VERSION, 0), bytes(24)))  # drops them all
    check(prctl(_SET_DUMPABLE, 1))


def use_streams(fds: list[int]) -> None:
    for target, fd in enumerate(fds[1:4]):
        os.dup2(fd, target)


def fork_into(fds: list[int]) -> bool:
    """Forks into the room, and returns whether this is the child. A failure goes to its stderr."""
    outcome = _fork_into(fds[0])
    if outcome == _WAS_KILLED:
        os._exit(1)
    if outcome > 0:
        with suppress(OSError):
            os.write(fds[3], os.strerror(outcome).encode())
    return bool(outcome == _IS_CHILD)


def fork_copy_into(fds: list[int]) -> bool:
    """Does the same from a copy of the template, so that nothing that enters can harm it."""
    try:
        if os.fork():
            return False
    except OSError as error:
        with suppress(OSError):
            os.write(fds[3], repr(error).encode())
        return False
    use_streams(fds)
    if not fork_into(fds):
        os._exit(0)
    return True


def serve_requests() -> tuple[dict[str, Any], list[int]]:
    """Forks for each request. It returns only in a new process in a room, with its request."""
    requests = socket.socket(fileno=0)
    requests.setblocking(True)  # whatever default timeout a module has set
    while True:
        message, fds, _, _ = socket.recv_fds(requests, 1 << 16, 8)
        if not message:
            os._exit(0)
        request = json.loads(message)
        if fork_into(fds) if request["shares_memory"] else fork_copy_into(fds):
            requests.detach()
            return request, fds
        for fd in fds:
            os.close(fd)
        with suppress(ChildProcessError):  # a room may have stopped a copy, so none is waited for
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def wait_for_first_cell(request: dict[str, Any]) -> None:
    """Exits unless it is still what a fork would make now. The host then asks for a new one."""
    cells.warm_up()
    if not os.read(0, 1):
        os._exit(0)
    if request["has_groups"] and set(list_groups(request["user"])) != set(os.getgroups()):
        os._exit(1)
    os.chdir("/workspace")  # it may be another folder by now
    os.write(0, b"r")


def open_descriptors() -> list[int]:
    return [fd for fd in range(3, os.sysconf("SC_OPEN_MAX")) if _libc.fcntl(fd, 1) >= 0]


def main() -> None:
    cells.prepare()
    cells.preload(sys.argv[1:])
    for _ in range(10):  # so that no fork repeats first-use work, or specializes the bytecode
        cells.warm_up()
    warnings.filterwarnings(
        "ignore", category=DeprecationWarning, module=__name__ + "$", message=".*fork"
    )
    # Libraries such as OpenBLAS end their threads at a fork. The host counts those that are left.
    with suppress(ChildProcessError):  # a module may ignore SIGCHLD
        os.waitpid(os.fork() or os._exit(0), 0)
    left_open = open_descriptors()
    gc.freeze()  # or a child's first collection would copy every page
    os.write(0, b"r")
    request, fds = serve_requests()
    try:
        use_streams(fds)
        confine(request, fds, left_open)
        if request["is_new_room"]:
            wait_for_first_cell(request)
    except BaseException as error:
        os.write(2, repr(error).encode())
        os._exit(1)
    cells.serve()


if __name__ == "__main__":
    main()

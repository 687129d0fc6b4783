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
import warnings
from contextlib import suppress
from typing import Any

from _sandroom import cells

_ALL_NAMESPACES = 0x7E020000
_SET_DUMPABLE, _DROP_FROM_BOUNDING_SET = 4, 24
_RLIMIT_LOCKS, _RLIMIT_RTTIME, _TAG_SUM = 10, 15, 1 << 62
_SET_MODE_FILTER, _NEW_LISTENER, _WAIT_KILLABLE_RECV, _RESTART_BEFORE_RECV = 1, 8, 32, 64
_CAPABILITY_VERSION = 0x20080522
_LARGEST_ID, _MAX_GROUPS, _MAX_TABLE = 65535, 512, 4 << 20
_libc = ctypes.CDLL(None, use_errno=True)


def check(result: int) -> None:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def prctl(option: int, *arguments: int) -> int:
    words = [ctypes.c_ulong(word) for word in (*arguments, 0, 0, 0, 0)[:4]]
    return int(_libc.prctl(option, *words))


def load_filter(call_number: int, program_hex: str, flags: int) -> int:
    """Returns what the seccomp call does."""
    program = bytes.fromhex(program_hex)
    code = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(code))
    words = map(ctypes.c_long, (call_number, _SET_MODE_FILTER, flags))
    return int(_libc.syscall(*words, header))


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
    with suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        rows = (line.split(b":") for line in (file.read(_MAX_TABLE) or b"").split(b"\n"))
        return [row for row in rows if len(row) == width and row[2].isdigit() and len(row[2]) < 6]
    return []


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
    socket.send_fds(control, [struct.pack("<I", os.getpid())], listeners)
    control.detach()
    for listener in listeners:
        os.close(listener)
    # Until these last two steps, no process of the room can trace this one.
    check(_libc.capset(struct.pack("Ii", _CAPABILITY_VERSION, 0), bytes(24)))  # drops them all
    check(prctl(_SET_DUMPABLE, 1))


def enter_next_room(left_open: list[int]) -> None:
    """Waits for a request, and forks into its room. It returns only in the new cell runner."""
    requests = socket.socket(fileno=0)
    message, fds, _, _ = socket.recv_fds(requests, 1 << 16, 8)
    requests.detach()
    for target, fd in enumerate(fds[1:4]):
        os.dup2(fd, target)
    check(_libc.setns(fds[0], _ALL_NAMESPACES))
    # The first child is in the room's PID namespace. The second, an orphan, is roomd's.
    if child := os.fork():
        os.waitpid(child, 0)
        os._exit(0)
    if os.fork():
        os._exit(0)
    confine(json.loads(message), fds, left_open)


def open_descriptors() -> list[int]:
    return [fd for fd in range(3, os.sysconf("SC_OPEN_MAX")) if _libc.fcntl(fd, 1) >= 0]


def main() -> None:
    cells.prepare()
    cells.preload(sys.argv[1:])
    warnings.filterwarnings(
        "ignore", category=DeprecationWarning, module=__name__ + "$", message=".*fork"
    )
    left_open = open_descriptors()
    gc.freeze()  # or a child's first collection would copy every page
    os.write(0, b"r")
    while spare := os.fork():  # each child is forked ahead of the request that it will serve
        os.waitpid(spare, 0)
    try:
        enter_next_room(left_open)
    except BaseException as error:
        os.write(2, repr(error).encode())
        os._exit(1)
    cells.serve()


if __name__ == "__main__":
    main()

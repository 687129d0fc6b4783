"""Calls that Python lacks. conda's builds, made for an old glibc, have no pidfds or memfds."""

import ctypes
import os
from io import FileIO

_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434  # the same on every processor
_MFD_CLOEXEC = 1
_M_ARENA_MAX = -8
_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def system_call(number: int, *arguments: int | bytes) -> int:
    words = [ctypes.c_long(word) if isinstance(word, int) else word for word in arguments]
    return _checked(_libc.syscall(ctypes.c_long(number), *words))


def memory_file(name: str) -> FileIO:
    return FileIO(_checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC)), "w")


def keep_one_heap() -> None:
    """glibc gives threads heaps of their own, whose ends it keeps even when it is asked."""
    if set_option := getattr(_libc, "mallopt", None):
        set_option(_M_ARENA_MAX, 1)


def give_back_free_memory() -> None:
    """glibc keeps what is freed in the middle of its heaps, until it is asked."""
    if trim := getattr(_libc, "malloc_trim", None):  # musl has no need of it
        trim(0)


def pidfd_open(pid: int) -> int:
    return system_call(_PIDFD_OPEN, pid, 0)


def pidfd_send_signal(pidfd: int, number: int) -> None:
    system_call(_PIDFD_SEND_SIGNAL, pidfd, number, 0, 0)

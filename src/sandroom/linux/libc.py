"""The C calls that Python lacks. That includes pidfds and memfds, in conda's builds of Python."""

import ctypes
import os
import struct
import sys
from io import FileIO

_PIDFD_SEND_SIGNAL, _PIDFD_OPEN, _PIDFD_GETFD = 424, 434, 438  # the same on every processor
_KCMP = {"x86_64": 312, "aarch64": 272}
_TGKILL = {"x86_64": 234, "aarch64": 131}
_STATX = {"x86_64": 332, "aarch64": 291}
_AT_SYMLINK_NOFOLLOW, _STATX_BTIME = 0x100, 0x800
_KCMP_VM, _KCMP_FILES = 1, 2
_PTRACE_SEIZE, _PTRACE_INTERRUPT = 0x4206, 0x4207
_MFD_CLOEXEC = 1
_M_ARENA_MAX = -8
if sys.platform != "win32":  # where this module is imported, but never called
    _libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def system_call(number: int, *arguments: object) -> int:
    words = [ctypes.c_long(word) if isinstance(word, int) else word for word in arguments]
    return _checked(_libc.syscall(ctypes.c_long(number), *words))


def memory_file(name: str) -> FileIO:
    return FileIO(_checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC)), "w")


def use_one_malloc_arena() -> None:
    """Stops glibc from giving threads their own arenas, which `trim_heap` cannot fully shrink."""
    if set_option := getattr(_libc, "mallopt", None):
        set_option(_M_ARENA_MAX, 1)


def trim_heap() -> None:
    """Returns freed memory to the kernel, which glibc does not do for the middle of its heap."""
    if trim := getattr(_libc, "malloc_trim", None):  # musl has no need of it
        trim(0)


def inotify_init() -> int:
    return _checked(_libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))


def inotify_add_watch(fd: int, path: str, mask: int) -> int:
    return _checked(_libc.inotify_add_watch(fd, os.fsencode(path), ctypes.c_uint32(mask)))


def pidfd_open(pid: int) -> int:
    return system_call(_PIDFD_OPEN, pid, 0)


def pidfd_send_signal(pidfd: int, number: int) -> None:
    system_call(_PIDFD_SEND_SIGNAL, pidfd, number, 0, 0)


def pidfd_getfd(pidfd: int, number: int) -> int:
    return system_call(_PIDFD_GETFD, pidfd, number, 0)


def enter_namespace(fd: int, kind: int) -> None:
    _checked(_libc.setns(fd, kind))


def _share(pid: int, other: int, kind: int) -> bool:
    try:
        return system_call(_KCMP[os.uname().machine], pid, other, kind, 0, 0) == 0
    except OSError:
        return False


def share_memory(pid: int, other: int) -> bool:
    """Whether two processes have one address space. False if the kernel does not say."""
    return _share(pid, other, _KCMP_VM)


def share_descriptors(thread: int, other: int) -> bool:
    """Whether two threads have one table of descriptors. False if the kernel does not say."""
    return _share(thread, other, _KCMP_FILES)


def sync_file_system(fd: int) -> None:
    """Writes out the file system that holds `fd`. Raises if any write to it has failed."""
    _checked(_libc.syncfs(fd))


def file_system_type(path: str) -> int:
    """Returns the magic number of the file system that holds `path`."""
    fields = (ctypes.c_long * 32)()  # struct statfs, which begins with the type
    _checked(_libc.statfs(os.fsencode(path), fields))
    return int(fields[0]) & 0xFFFFFFFF


def birth_time(folder: int, name: str) -> int | None:
    """When a file was made, in nanoseconds. None if it is gone, or its file system cannot say."""
    fields = ctypes.create_string_buffer(256)  # struct statx
    try:
        arguments = os.fsencode(name), _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, fields
        system_call(_STATX[os.uname().machine], folder, *arguments)
    except OSError:
        return None
    known, seconds, nanoseconds = struct.unpack_from("=I76xqI", fields)
    return seconds * 10**9 + nanoseconds if known & _STATX_BTIME and seconds else None


def stop_thread(thread: int) -> None:
    """Stops a thread by tracing it. It goes on when the calling thread ends."""
    for request in (_PTRACE_SEIZE, _PTRACE_INTERRUPT):
        _checked(_libc.ptrace(request, thread, None, None))


def signal_thread(pid: int, thread: int, number: int) -> None:
    system_call(_TGKILL[os.uname().machine], pid, thread, number)


def remove_ipc_object(kind: str, number: int) -> None:
    """Removes a System V object, whose `kind` is shm, msg or sem. The 0 is IPC_RMID."""
    _checked(getattr(_libc, f"{kind}ctl")(number, 0, 0))

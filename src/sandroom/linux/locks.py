"""Locks on files and folders, on every system, and descriptors that a forked child does not keep.

A lock from flock, a mount and a deleted file all last as long as any copy of their descriptor.
A child that forks and never execs, such as a worker of `multiprocessing`, would keep them for its
whole life. So open them here.
"""

import builtins
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

if sys.platform == "win32":
    from sandroom.linux.windows_locks import Lock

    _stand_ins: dict[int, Lock] = {}
else:
    import fcntl

_descriptors: set[int] = set()
_changing = threading.RLock()  # so that no other thread forks between an open and its entry


def open(path: str | os.PathLike[str], flags: int = os.O_RDONLY) -> int:
    """Like os.open. Close the result with `close`."""
    with _changing:
        if sys.platform == "win32":
            stand_in = Lock(path, flags)
            _stand_ins[fd := stand_in.fd] = stand_in
        else:
            fd = os.open(path, flags, 0o600)
        _descriptors.add(fd)
    return fd


def adopt(fd: int) -> int:
    """Takes over a descriptor that another call opened. Close it with `close`."""
    with _changing:
        _descriptors.add(fd)
    return fd


def close(fd: int) -> None:
    with _changing:
        if sys.platform == "win32":
            _stand_ins.pop(fd).release()
        _descriptors.discard(fd)
        os.close(fd)


def close_mount(fd: int) -> None:
    """Like `close`, for a descriptor whose end can take seconds, as when that unmounts a disk.

    The slow step is outside the lock, or every other thread's `open` would wait for it.
    """
    with suppress(OSError), builtins.open(os.devnull, "rb") as null:
        os.dup2(null.fileno(), fd, inheritable=False)
    close(fd)


@contextmanager
def opened(path: str | os.PathLike[str], flags: int = os.O_RDONLY) -> Iterator[int]:
    fd = open(path, flags)
    try:
        yield fd
    finally:
        close(fd)


def lock(fd: int, *, shared: bool = False, wait: bool = True) -> None:
    """Locks until `close`. If it may not `wait` for another's lock, it raises BlockingIOError."""
    if sys.platform == "win32":
        _stand_ins[fd].take(shared=shared, wait=wait)
    else:
        kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        fcntl.flock(fd, kind if wait else kind | fcntl.LOCK_NB)


def try_lock(fd: int, *, shared: bool = False) -> bool:
    try:
        lock(fd, shared=shared, wait=False)
    except BlockingIOError:
        return False
    return True


def _drop_in_child() -> None:
    """The numbers stay taken, since the child has copies of the objects that may close them."""
    try:
        with builtins.open(os.devnull, "rb") as null:
            while _descriptors:
                os.dup2(null.fileno(), _descriptors.pop(), inheritable=False)
    finally:
        _changing.release()


if sys.platform != "win32":
    os.register_at_fork(
        before=_changing.acquire, after_in_parent=_changing.release, after_in_child=_drop_in_child
    )

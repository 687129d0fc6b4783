"""Keeps a guest off a stack that it could overflow, which would crash the process.

wasmtime lets each guest take NATIVE_STACK from where it was entered, whatever is really left.
"""

import ctypes
import queue
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from ctypes import byref, c_size_t, c_void_p
from typing import Any, TypeVar

from sandroom.api.threads import start_thread
from sandroom.walls.isolate.machine import NATIVE_STACK

R = TypeVar("R")
Act = Callable[[], object]
_EACH_GUEST = NATIVE_STACK + (512 << 10)  # with the host's own frames, before and after


def _stack_size() -> int:
    """Of this thread. 0 if the system does not tell."""
    size = c_size_t()
    with suppress(OSError, AttributeError):
        if sys.platform == "win32":
            low = c_size_t()
            ctypes.WinDLL("kernel32").GetCurrentThreadStackLimits(byref(low), byref(size))
            return size.value - low.value
        libc, thread = ctypes.CDLL(None), c_void_p(threading.get_ident())
        if sys.platform == "darwin":
            libc.pthread_get_stacksize_np.restype = c_size_t
            return int(libc.pthread_get_stacksize_np(thread))
        attributes = (c_size_t * 32)()  # larger than any pthread_attr_t
        if libc.pthread_getattr_np(thread, attributes) == 0:
            libc.pthread_attr_getstacksize(attributes, byref(size))
            libc.pthread_attr_destroy(attributes)
    return size.value


class _Stack(threading.local):
    def __init__(self) -> None:
        self.spare = _stack_size() // _EACH_GUEST  # an inline function may run another isolate


_stack = _Stack()


def _here(act: Act) -> object:
    return act()


def with_enough_stack(
    work: Callable[[Callable[[Act], object]], R], abort: Callable[[BaseException], None]
) -> R:
    """`work` is given a way to act on the caller's thread, whichever thread it is on itself."""
    spare = _stack.spare
    if not spare:
        return _on_another_thread(work, abort)
    try:
        _stack.spare = spare - 1
        return work(_here)
    finally:
        _stack.spare = spare


def _on_another_thread(
    work: Callable[[Callable[[Act], object]], R], abort: Callable[[BaseException], None]
) -> R:
    acts: queue.SimpleQueue[Any] = queue.SimpleQueue()
    replies: queue.SimpleQueue[object] = queue.SimpleQueue()

    def on_caller(act: Act) -> object:
        acts.put(act)
        return replies.get()

    def begin() -> R:
        replies.get()  # Ctrl-C while this thread started must not leave a guest running unwatched
        return work(on_caller)

    done = start_thread(begin)
    done.add_done_callback(acts.put)
    acts.put(lambda: None)
    while not done.done():
        try:
            while not done.done() and (act := acts.get()) is not done:
                replies.put(act())
        except BaseException as error:
            abort(error)
            replies.put(None)
    return done.result()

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

from sandroom.walls.isolate.machine import NATIVE_STACK

R = TypeVar("R")
Action = Callable[[], object]
_STACK_PER_GUEST = NATIVE_STACK + (512 << 10)  # with the host's own frames, before and after


def _stack_size() -> int:
    """Returns the size of this thread's stack, or 0 if the system does not tell."""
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
        # How many more guests fit. They nest when an inline host function runs another isolate.
        self.spare = _stack_size() // _STACK_PER_GUEST


_stack = _Stack()


def _call_directly(action: Action) -> object:
    return action()


def with_enough_stack(
    work: Callable[[Callable[[Action], object]], R], abort: Callable[[BaseException], None]
) -> R:
    """Runs `work` on this thread if its stack has room for a guest, and otherwise on a new one.

    `work` is passed a function that runs an action on the caller's thread. If the caller's thread
    gets an exception while `work` is on another, `abort` is told of it and must make `work` end.
    """
    spare = _stack.spare
    if not spare:
        return _on_another_thread(work, abort)
    try:
        _stack.spare = spare - 1
        return work(_call_directly)
    finally:
        _stack.spare = spare


def _on_another_thread(
    work: Callable[[Callable[[Action], object]], R], abort: Callable[[BaseException], None]
) -> R:
    from sandroom.api.threads import start_thread

    actions: queue.SimpleQueue[Any] = queue.SimpleQueue()
    replies: queue.SimpleQueue[object] = queue.SimpleQueue()

    def on_caller(action: Action) -> object:
        actions.put(action)
        return replies.get()

    def begin() -> R:
        replies.get()  # Ctrl-C while this thread started must not leave a guest running unwatched
        return work(on_caller)

    done = start_thread(begin)
    done.add_done_callback(actions.put)
    actions.put(lambda: None)  # the reply to this lets `begin` go on
    while not done.done():
        try:
            while not done.done() and (action := actions.get()) is not done:
                replies.put(action())
        except BaseException as error:
            abort(error)
            replies.put(None)
    return done.result()

"""Locks that a child process never inherits from a thread that os.fork left behind."""

import os
import threading


def fork_safe_lock() -> "threading.RLock":
    """Makes a lock that os.fork waits for.

    The lock is never freed, so make one for each module and not for each object. Take no second
    one while you hold it, or a fork could deadlock.
    """
    lock = threading.RLock()  # a signal handler may fork while its own thread holds this
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock

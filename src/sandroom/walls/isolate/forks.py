"""Locks that a child process never inherits from a thread that os.fork left behind."""

import os
import threading


def lock_that_forks_wait_for() -> "threading.RLock":
    """It lives for ever, so make one for a module. Take no second one while you hold it."""
    lock = threading.RLock()  # a signal handler may fork while its own thread holds this
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock

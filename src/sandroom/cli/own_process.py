"""Keeps Python's own start-up and exit short, since they are most of a short command's time."""

import atexit
import gc
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

_IMPORTED_OBJECTS = 100_000  # more than any command's modules make


@contextmanager
def importing() -> Iterator[None]:
    """Modules live until the end, so the garbage collector need not walk them, now or later.

    It is put off and not disabled, since a block may also do long work, such as a pull.
    """
    usual = gc.get_threshold()
    gc.set_threshold(_IMPORTED_OBJECTS)
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(*usual)


def _exit_quickly(exit_code: int) -> None:
    """Python has joined the threads by now. This runs the other exit handlers, as it would."""
    atexit.unregister(_exit_quickly)
    atexit._run_exitfuncs()
    try:
        for stream in (sys.stdout, sys.stderr):
            if stream and not stream.closed:
                stream.flush()
    except OSError:
        return  # Python tries again, and reports it
    os._exit(exit_code)


def run_and_exit(command: Callable[[], int]) -> NoReturn:
    """Exits with the command's code, and without destroying every object one by one.

    A policy's host functions are the user's code, whose open files only that would flush.
    """
    atexit.register(gc.unfreeze)  # or Python's teardown would pass over what is frozen
    exit_code = command()
    policy = sys.modules.get("sandroom.sdk.policy")
    if not (policy and policy.imported_functions):
        atexit.register(_exit_quickly, exit_code)
    sys.exit(exit_code)

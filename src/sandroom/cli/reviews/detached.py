"""Runs work in a process that outlives this one, so that no signal can cut it short."""

import os
import select
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from sandroom.api.errors import SandroomError
from sandroom.cli.console import FAILED, tell
from sandroom.cli.running.attach import on_a_terminal, write_all
from sandroom.guards.recovery import STOP_SIGNALS
from sandroom.sdk.transport.routing import shutdown

_FORWARDED = (*STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH)


def _run_child(work: Callable[[], int]) -> NoReturn:
    """Calls `work` and exits. It never returns, since the callers' clean-ups are the parent's."""
    exit_code = FAILED
    try:
        try:
            exit_code = work()
        finally:
            shutdown()
    except SystemExit as stop:
        exit_code = stop.code if isinstance(stop.code, int) else FAILED
    except BrokenPipeError:
        exit_code = 128 + signal.SIGPIPE
    except (SandroomError, OSError) as error:
        tell(error)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(exit_code)


def _relay_input(to: int, until: int) -> None:
    with suppress(OSError):
        while until not in select.select([0, until], [], [])[0]:
            if not (data := os.read(0, 1 << 16)):
                return
            write_all(to, data)


def run_detached(work: Callable[[int], int], *, reads_input: bool = False) -> int:
    """Calls `work` in a forked child, passes signals on to it, and gives what it returns.

    The child has a session of its own, so it survives if this job is killed. It starts with signals
    blocked, and `work` calls `accept_signals` once it is ready for them. The argument of `work` is
    a descriptor that reaches end of file if this process dies.
    """
    import termios

    # Job control does not reach the child, so this process is the one to wait for the foreground,
    # and to read what is typed while the terminal is shared with other programs.
    is_relayed = reads_input and os.isatty(0) and not on_a_terminal()
    if reads_input and on_a_terminal():
        termios.tcdrain(0)
    parent_gone, parent_alive = os.pipe()
    child_gone, child_alive = os.pipe()
    typed, typing = os.pipe()
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError):
            stream.flush()
    signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)
    if not (child := os.fork()):
        os.setsid()
        if is_relayed:
            os.dup2(typed, 0)
        for fd in (parent_alive, child_gone, typed, typing):
            os.close(fd)
        _run_child(lambda: work(parent_gone))
    for fd in (parent_gone, child_alive, typed):
        os.close(fd)

    def forward(number: int, _: object) -> None:
        os.kill(child, number)

    previous = {number: signal.signal(number, forward) for number in _FORWARDED}
    try:
        accept_signals()
        if is_relayed:
            _relay_input(typing, until=child_gone)
        os.close(typing)
        os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)  # its id stays ours for the handlers
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        os.close(parent_alive)
        os.close(child_gone)
    exit_code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return exit_code if exit_code >= 0 else FAILED


def accept_signals() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _FORWARDED)

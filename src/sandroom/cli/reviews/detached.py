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
from sandroom.sdk.transport.routing import shutdown

STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_FORWARDED = (*STOPS, signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH)


def _be_the_child(work: Callable[[], int]) -> NoReturn:
    """Never returns to the caller's frames, whose clean-ups belong to the parent."""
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
        while until not in select.select([0, until], [], [])[0] and (data := os.read(0, 1 << 16)):
            write_all(to, data)


def run_detached(work: Callable[[int], int], *, reads_input: bool = False) -> int:
    """Forks, and gives what `work` returns. Signals are passed on, and it starts with them blocked.

    It calls `accept_signals` once it is ready for them. Its argument is a descriptor that reaches
    its end if this process dies. It has a session of its own, so killing this job leaves it be.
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
        _be_the_child(lambda: work(parent_gone))
    for fd in (parent_gone, child_alive, typed):
        os.close(fd)
    previous = {n: signal.signal(n, lambda n, _: os.kill(child, n)) for n in _FORWARDED}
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

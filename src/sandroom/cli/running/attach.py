"""Runs a command in a room as if it ran here: streams, terminal, signals and exit code."""

import math
import os
import select
import shlex
import signal
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress

from msgspec.structs import replace

from sandroom.api.errors import SandroomError
from sandroom.api.limits import deadline
from sandroom.api.results import Denial, Enforced, Result
from sandroom.api.units import format_size
from sandroom.cli import signals
from sandroom.cli.console import TIMED_OUT, tell
from sandroom.sdk.handles.process import Process
from sandroom.sdk.handles.room import Room

_TERMINAL = ("TERM", "COLORTERM")
_FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGWINCH")
_IS_POSIX = sys.platform != "win32"  # Windows has no termios, and can wait only for sockets


def on_a_terminal() -> bool:
    return _IS_POSIX and all(map(os.isatty, (0, 1, 2)))


def _terminal_size() -> tuple[int, int]:
    columns, rows = os.get_terminal_size(1) if os.isatty(1) else (0, 0)
    return rows or 24, columns or 80


@contextmanager
def _raw_terminal() -> Iterator[None]:
    import termios
    import tty

    saved = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSADRAIN)
    try:
        yield
    finally:
        with suppress(termios.error):  # the terminal has hung up
            termios.tcsetattr(0, termios.TCSADRAIN, saved)


@contextmanager
def _forwarding_stdin(process: Process) -> Iterator[None]:
    stopped, stop = os.pipe()

    def forward() -> None:
        with suppress(SandroomError):
            with suppress(OSError):
                while not _IS_POSIX or stopped not in select.select([0, stopped], [], [])[0]:
                    if not (data := os.read(0, 1 << 16)):
                        break
                    process.write(data)
            process.close_stdin()

    threading.Thread(target=forward, daemon=True).start()
    try:
        yield
    finally:
        os.close(stop)  # so that what is typed next stays for the next reader


@contextmanager
def _forwarding_signals(process: Process) -> Iterator[None]:
    stops = 0

    def forward(number: int, _: object) -> None:
        nonlocal stops
        if number in (signal.SIGINT, signal.SIGTERM):
            stops += 1
        with suppress(SandroomError):
            if (received := signal.Signals(number)).name == "SIGWINCH":
                process.resize(*_terminal_size())
            elif stops >= 3:  # the code may ignore a request to stop, but not the third
                process.kill()
            else:
                process.kill(received)

    previous = {number: signal.signal(number, forward) for number in signals.named(*_FORWARDED)}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def write_all(fd: int, data: bytes) -> None:
    if not _IS_POSIX:  # only Python's own streams write UTF-8 to its console
        stream = (sys.stdout if fd == 1 else sys.stderr).buffer
        stream.write(data)
        stream.flush()
        return
    while data:
        select.select([], [fd], [])  # the caller may have made it non-blocking
        data = data[os.write(fd, data) :]


def attach(
    room: Room,
    argv: Sequence[str],
    *,
    pty: bool = False,
    cwd: str | None = None,
    user: str | None = None,
    timeout: float | str | None = None,
    env: Mapping[str, str] | None = None,
    with_denials: bool = True,
    cuts_output: bool = True,
) -> int:
    """Runs the command with this process's streams and signals, and gives its exit code."""
    limits = replace(room.enforced, timeout=deadline(timeout, room.enforced.timeout))
    if not cuts_output:  # none is kept, so the room's limit protects nothing
        limits = replace(limits, output=None)
    terminal = {name: os.environ[name] for name in _TERMINAL if pty and name in os.environ}
    rows, columns = _terminal_size()
    process = room.spawn(
        argv,
        pty=pty,
        rows=rows,
        columns=columns,
        cwd=cwd,
        user=user,
        env={**terminal, **(env or {})},
        timeout=limits.timeout,
        backpressure=True,
    )
    printed = {"stdout": 0, "stderr": 0}
    with ExitStack() as attached:
        if pty and _IS_POSIX and os.isatty(0):
            attached.enter_context(_raw_terminal())
        attached.enter_context(_forwarding_signals(process))
        attached.enter_context(_forwarding_stdin(process))
        for name, data in process.output():
            space = None if limits.output is None else max(limits.output - printed[name], 0)
            try:
                write_all(1 if name == "stdout" else 2, data[:space])
            except BrokenPipeError:
                with suppress(SandroomError):  # it may have ended already
                    process.kill()
                raise
            printed[name] += len(data)
        result = process.wait()
    if not with_denials:
        result = replace(result, denials=[])
    return report(result, limits, cut=max(printed.values()) > (limits.output or math.inf))


def follow(room: Room, process: Process) -> int:
    """Shows a running process's output, passes on signals, and gives its exit code."""
    with _forwarding_signals(process):
        for name, data in process.output():
            write_all(1 if name == "stdout" else 2, data)
        result = process.wait()
    return report(result, room.enforced, cut=False)


def report_denials(denials: Sequence[Denial]) -> None:
    for denial in denials:
        if denial.rule:
            flag = f"--allow {shlex.quote(denial.rule)}"
            tell(f"the network is shut to {denial.target}; to open it: {flag}")
        else:
            tell(f"denied {denial.target}: {denial.reason}")
    if any(denial.rule == denial.target and ":" not in denial.target for denial in denials):
        tell("add :PORT for a port other than 80 and 443; --registries opens the package indexes")


def report(result: Result, limits: Enforced, *, cut: bool) -> int:
    """Says what the command was denied and which limit it reached, and gives its exit code."""
    report_denials(result.denials)
    if cut and limits.output:
        tell(f"output was cut at {format_size(limits.output)}; raise --output")
    if result.stopped_by == "timeout":
        tell(f"stopped by the timeout of {limits.timeout:g} s; raise --timeout")
        return TIMED_OUT
    if result.stopped_by == "memory":
        tell(f"stopped by the memory limit of {format_size(limits.memory or 0)}; raise --memory")
    if result.stopped_by == "host_memory":
        tell("stopped because the host ran out of memory; a higher --memory would not help")
    if result.stopped_by == "disk":
        limit = f"the disk limit of {format_size(limits.disk)}, or " if limits.disk else ""
        tell(f"stopped by {limit}the host's reserve of free space; raise --disk, or free some")
    if result.stopped_by == "approval":
        tell("stopped for approval, which a script in an isolate cannot wait for; use a Linux wall")
    if result.stopped_by == "gas":
        tell(f"stopped by the gas limit of {limits.gas:,}; raise --gas")
    return result.exit_code

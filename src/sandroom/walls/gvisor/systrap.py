"""Finds a moment at which gVisor's host processes can be stopped.

Systrap's kernel, the sentry, sets up each of them by ptrace and SIGSTOP. It panics or hangs if a
SIGSTOP or SIGCONT of ours reaches one meanwhile.
"""

import asyncio
import os
import signal
import time
from pathlib import Path

from sandroom.linux import process_stats
from sandroom.linux.libc import pidfd_send_signal

_TIMEOUT = 1  # after it the room is stopped anyway, so that it cannot keep itself awake
_TO_SETTLE = 0.03
_POLL = 0.001


def _sentry(proc: str) -> str:
    for pid in sorted(process_stats.ids(proc), key=int):
        if Path(proc, pid, "cmdline").read_bytes().startswith(b"runsc-sandbox\0"):
            return pid
    raise ProcessLookupError


def _stopped(states: dict[str, set[bytes]]) -> set[str]:
    return {pid for pid, found in states.items() if found & {b"T", b"t"}}


async def _settled(proc: str) -> dict[str, set[bytes]]:
    """Returns the processes' states once none runs, or after a short wait.

    One that is about to stop still shows as running, as does one that computes.
    """
    deadline = time.monotonic() + _TO_SETTLE
    while True:
        await asyncio.sleep(_POLL)
        states = process_stats.states_by_process(proc)
        if time.monotonic() > deadline or not any(s & {b"R", b"D"} for s in states.values()):
            return states


async def stop_sentry(proc: str) -> None:
    """Stops the sentry while it is not setting up a process.

    `proc` is the jail's /proc. Raises OSError if gVisor has ended.
    """
    deadline = time.monotonic() + _TIMEOUT
    sentry = _sentry(proc)
    handle = os.open(f"{proc}/{sentry}", os.O_RDONLY | os.O_DIRECTORY)
    try:
        while time.monotonic() < deadline:
            if not _stopped(process_stats.states_by_process(proc)):
                pidfd_send_signal(handle, signal.SIGSTOP)
                states = await _settled(proc)
                if _stopped(states) == {sentry} and states[sentry] == {b"T"}:
                    return
                pidfd_send_signal(handle, signal.SIGCONT)
            await asyncio.sleep(_POLL)
    finally:
        os.close(handle)

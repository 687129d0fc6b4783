"""Which errors a client may see during each fault. Any other error fails the soak."""

import errno
import math
import os
import time
from dataclasses import dataclass

import httpx2

import sandroom

RESTART, KILL, FULL_DISK = "SIGTERM", "SIGKILL", "a full disk"
# The first is a call that was cut short. The last two are for plain HTTP, which does not wait.
_SERVER_AWAY = {"connection_lost", "state_lost", "unreachable", "unavailable"}
ALLOWED = {
    RESTART: _SERVER_AWAY,
    KILL: _SERVER_AWAY | {"room_lost"},
    FULL_DISK: {"unavailable", "disk_full", "store_failed", "writes_lost"},
}
# An image that has lost a write gives the last two, in the moment before its room is stopped.
NO_SPACE = (errno.ENOSPC, errno.EROFS, errno.EIO)


class Outcome(Exception):
    """A failure that came as a result or as an HTTP status, with the code that it stands for."""

    def __init__(self, code, detail):
        super().__init__(f"{code}: {detail}")
        self.code = code


def code_of(error):
    if isinstance(error, httpx2.NetworkError | httpx2.RemoteProtocolError):
        return "unreachable"
    if isinstance(error, sandroom.ConnectionLostError) and "may or may not" not in error.message:
        return "gave_up"  # the SDK has to wait for the next server
    if isinstance(error, sandroom.SandroomError) and "lost its writes" in error.message:
        return "writes_lost"
    if isinstance(error, sandroom.FileError) and any(
        os.strerror(n) in str(error) for n in NO_SPACE
    ):
        return "disk_full"
    if isinstance(error, sandroom.DatabaseError):
        return {"08006": "state_lost", "53100": "disk_full", "58030": "disk_full"}.get(
            error.sqlstate, error.code
        )
    if isinstance(error, sandroom.SandroomError | Outcome):
        return error.code
    return "wrong_result" if isinstance(error, AssertionError) else type(error).__name__


def codes_of(error):
    """Includes any error that this one hides, as a failed `close` hides a wrong result."""
    codes = set()
    while error:
        codes.add(code_of(error))
        hidden = None if error.__suppress_context__ else error.__context__
        is_ours = isinstance(hidden, sandroom.SandroomError | Outcome | AssertionError)
        error = hidden if is_ours else None
    return codes


@dataclass
class Window:
    """The time from a fault's start until the server was seen to have recovered."""

    faults: set
    began: float
    ended: float = math.inf


class Excuses:
    def __init__(self):
        self._windows = []

    def open(self, faults):
        self._windows.append(window := Window(faults, time.time()))
        return window

    def faults_between(self, began, ended):
        return {
            fault
            for window in self._windows
            if window.began <= ended and began <= window.ended
            for fault in window.faults
        }

    def allowed_since(self, began, *, is_kept=False, is_saved=True):
        """Gives the codes that work which began then may see.

        What `is_kept` outlives every fault, and what `is_saved` outlives SIGTERM.
        """
        faults = self.faults_between(began, time.time())
        codes = {code for fault in faults for code in ALLOWED[fault]}
        if RESTART in faults and (FULL_DISK in faults or not is_saved):
            codes.add("room_lost")
        return codes - {"room_lost"} if is_kept else codes

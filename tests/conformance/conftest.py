"""Fixtures that keep a test of a timeout from depending on how busy the machine is.

They reach an engine in this process. A cluster's nodes keep the real times.
"""

import threading

import pytest

from sandroom.rooms.features import shell, watchdog


class Timeouts:
    """Gives timeouts that do not run out before the command has come to the step under test."""

    def __init__(self, seconds):
        self._seconds = seconds
        self.is_due = lambda: True

    def after(self, condition):
        """Gives the seconds for the next call. The engine's loop polls the condition."""
        self.is_due = condition
        return self._seconds

    def after_output(self):
        """Gives the options for a call that is to time out once it has printed something."""
        printed = threading.Event()
        return {"timeout": self.after(printed.is_set), "on_stdout": lambda _: printed.set()}


@pytest.fixture
def timeouts(backend, monkeypatch):
    timeouts, time_out = Timeouts(4 if backend == "cluster" else 0.2), watchdog.Watchdog._time_out

    def time_out_when_due(own):
        if timeouts.is_due():
            time_out(own)
        else:
            own._after(0.02, own._time_out)

    monkeypatch.setattr(watchdog.Watchdog, "_time_out", time_out_when_due)
    return timeouts


@pytest.fixture
def long_grace(monkeypatch):
    """An interrupted interpreter or shell gets a minute to answer, before it is killed."""
    monkeypatch.setattr(watchdog, "_LAST_GRACE", 60)
    monkeypatch.setattr(shell, "_STOP_WAITS", (*shell._STOP_WAITS, *[2] * 30))

"""Takes the backends away from this tier, and fails a test that starts a room all the same."""

import os
from pathlib import Path

import pytest

import sandroom


@pytest.fixture(autouse=True)
def backend(monkeypatch, tmp_path_factory):
    """Replaces the shared fixture of this name, which starts a room.

    Every room writes to the audit log of its home, on any wall and from any process.
    """
    sandroom.shutdown()  # the engine of another tier has another home
    monkeypatch.setenv("SANDROOM_HOME", str(tmp_path_factory.mktemp("home")))
    yield
    sandroom.shutdown()
    home = Path(os.environ["SANDROOM_HOME"])
    if (home / "store").exists() or any(home.glob("runs/*/journal-*")):
        events = sandroom.events(type="room")
        sandroom.shutdown()
        assert not events, "A unit test started a room. It belongs in tests/integration."


@pytest.fixture(scope="session")
def guest_tools():
    """Every shared fixture that leads to a room or a server needs this one."""
    pytest.fail("A unit test asked for a room or a server. It belongs in tests/integration.")

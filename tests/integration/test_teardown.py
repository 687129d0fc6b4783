"""A wall's clean-up runs to its end, whatever fails or is cancelled meanwhile."""

import asyncio
import os
from contextlib import ExitStack
from pathlib import Path

import pytest

from sandroom import Room
from sandroom.api.errors import SnapshotError
from sandroom.linux.cgroups import Cgroup, Location
from sandroom.walls.container import instance
from sandroom.walls.container.launch import Container
from sandroom.walls.jail.instance import GuestInstance


@pytest.fixture
def cgroup(tmp_path):
    """A plain folder can be made and removed in the same way."""
    (made := Cgroup({"memory": Location(str(tmp_path), 2)}, "room")).create()
    return made


def test_two_cancels_lose_no_step(cgroup):
    async def scenario():
        container, held, closed = Container(["/bin/head", "-c1", "-"], ()), ExitStack(), []
        held.callback(closed.append, "held")
        task = asyncio.create_task(instance.discard(container, cgroup, held, None))
        for _ in range(2):
            await asyncio.sleep(0)
            task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        container._process.stderr.close()
        assert container._process.returncode is not None and closed == ["held"]

    asyncio.run(scenario())
    assert not os.path.exists(cgroup.folders[0])


def test_a_cgroup_that_stays_is_an_error_and_the_next_step_still_runs(cgroup):
    Path(cgroup.folders[0], "in the way").touch()
    held, closed = ExitStack(), []
    held.callback(closed.append, "held")
    with pytest.raises(OSError, match=cgroup.folders[0]):
        asyncio.run(instance.discard(None, cgroup, held, None))
    assert closed == ["held"]


@pytest.mark.backends("container", "gvisor")
def test_a_failure_in_cgroup_clean_up_is_logged_with_the_rooms_id(
    restart, monkeypatch, caplog, home
):
    restart(pool=0)
    with monkeypatch.context() as patch, Room() as room:
        patch.setattr(instance, "remove_cgroups", lambda _: False)
    (message,) = [message for message in caplog.messages if room.id in message]
    assert "cgroup could not be removed" in message
    assert not list(Path(home).glob("runs/*/guest-*"))


@pytest.mark.backends("gvisor")
def test_a_ready_state_that_cannot_be_saved_is_logged(restart, monkeypatch, caplog):
    async def fail(*_, **__):
        raise SnapshotError("The disk is full.")

    restart()
    monkeypatch.setattr(GuestInstance, "save", fail)
    with Room(preload=["json"]) as room:
        assert room.run("1").value == 1
    assert "The disk is full" in caplog.text

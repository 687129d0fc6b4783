"""Fills SANDROOM_HOME, which must be a small file system, under a server and under the SDK."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from support import eventually
from support.server import Served

import sandroom

HOME = Path(os.environ["SANDROOM_HOME"])
FULL = "disk of SANDROOM_HOME is full"


def fill():
    with (HOME / "filler").open("ab", buffering=0) as filler, suppress(OSError):
        while True:
            filler.write(bytes(4096))


def fill_past_the_ballast():
    fill()
    eventually(lambda: not (HOME / "ballast").exists())
    fill()


def snapshot_of_noise(**options):
    with sandroom.Room(**options) as room:
        room.exec("head -c 4M /dev/urandom > noise")
        return room.snapshot()


def through_a_server():
    with Served() as served:
        token = served.token()
        client, anyone = served.client(token), served.http("")
        snapshot = snapshot_of_noise(client=client)
        # More closings than fit in the rest of the journal's last block.
        rooms = [sandroom.Room(client=client, wall="isolate") for _ in range(20)]
        fill_past_the_ballast()
        assert (reply := anyone.get("/health")).status_code == 503 and FULL in reply.text
        with pytest.raises(sandroom.UnavailableError, match=FULL):
            sandroom.Room(client=client)
        for room in rooms:
            room.close()
        late = served.client(token)
        assert sandroom.snapshots(client=late) == [snapshot]
        assert late.storage().kinds["snapshots"] >= 4 << 20
        assert "sandroom_stored_bytes{" in served.http(token).get("/metrics").text
        sandroom.remove_snapshot(snapshot, client=late)
        eventually(lambda: anyone.get("/health").status_code == 200)
        closed = {event.room for event in sandroom.events(type="room.closed", client=client)}
        assert closed >= {room.id for room in rooms}
        with sandroom.Room(client=client) as room:
            assert room.exec("true").ok
        eventually((HOME / "ballast").exists)
    (HOME / "filler").unlink()


def on_the_command_line():
    def cli(*arguments):
        command = [sys.executable, "-m", "sandroom", *arguments]
        return subprocess.run(command, capture_output=True, text=True)

    snapshot = snapshot_of_noise()
    sandroom.shutdown()
    (HOME / "ballast").unlink()
    fill()
    assert FULL in (refused := cli("exec", "--", "true")).stderr, refused
    assert (removed := cli("snapshot", "rm", snapshot.id)).returncode == 0, removed
    assert (worked := cli("exec", "--", "true")).returncode == 0, worked


if __name__ == "__main__":
    through_a_server()
    on_the_command_line()

"""A room that is put to disk keeps all that it needs there, and no secret's value."""

import asyncio

import pytest
from support import run

import sandroom
from sandroom import Mount, Room, Secret
from sandroom.sdk.transport.embedded import embedded

VALUE = "real-value-0123456789"
SECRETS = {"TOKEN": Secret(VALUE, ["a.invalid"])}


def test_a_refused_sleep_leaves_no_secret_on_the_disk(new_home, tmp_path):
    (source := tmp_path / "source").mkdir()
    with Room(mounts=[Mount(source, "/p", copy_on_write=True)], secrets=SECRETS) as room:
        room.write_file("/p/learned", VALUE)
        with pytest.raises(sandroom.SnapshotError, match="secrets"):
            room.sleep(to_disk=True)
        assert run("grep", "-rls", VALUE, new_home).stdout == ""
        assert room.read_file("/p/learned") == VALUE.encode()

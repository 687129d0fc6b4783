"""However a room is made, its wall comes from one decision."""

import e2b
import pytest
from support import cli
from support.e2b import variables
from support.server import Served

import sandroom
from sandroom import Image, Room

GVISOR_KERNEL = "dmesg 2>&1 | grep -c gVisor"


def test_a_servers_default_wall_holds_for_each_way_in(monkeypatch):
    with Served(env={"SANDROOM_WALL": "gvisor", "SANDROOM_POOL": 0}) as served:
        for name, value in variables(served).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("NO_PROXY", "*")
        token = served.token()
        monkeypatch.setenv("E2B_API_KEY", token)
        http, client = served.http(token), served.client(token)

        sandbox = e2b.Sandbox.create()
        assert http.get(f"/api/rooms/{sandbox.sandbox_id}").json()["enforced"]["wall"] == "gvisor"
        sandbox.kill()
        once = http.post("/api/run", json={"command": GVISOR_KERNEL})
        assert once.json()["exit_code"] == 0
        with sandroom.Database("sqlite", client=client) as database:
            assert database.enforced.wall == "gvisor"
        Image().run(GVISOR_KERNEL).build(client=client)


def test_a_clients_stronger_wall_holds_on_a_server(served, monkeypatch):
    monkeypatch.setenv("SANDROOM_WALL", "gvisor")
    client = served.client()
    with Room(client=client) as room, Room(client=client, wall="container") as named:
        assert (room.enforced.wall, named.enforced.wall) == ("gvisor", "container")


def test_a_script_gets_the_default_wall(tmp_path, monkeypatch):
    (script := tmp_path / "kernel.sh").write_text(GVISOR_KERNEL)
    assert cli("run", script).returncode == 1
    monkeypatch.setenv("SANDROOM_WALL", "gvisor")
    assert cli("run", script).returncode == 0


def test_an_images_steps_run_behind_the_wall_of_the_room_that_needs_them():
    image = Image().run(f"{GVISOR_KERNEL} # for a room")
    with pytest.raises(sandroom.ImageError):
        Room(image=image)
    with Room(image=image, wall="gvisor") as room:
        assert room.exec("true").ok

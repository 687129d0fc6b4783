"""keep=True: a room outlives its process, and a later one takes it over."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
from support import PROJECT, cli, eventually

import sandroom
from sandroom import ConflictError, Mount, Room, Secret
from sandroom.rooms.keeping.identities import describe
from sandroom.sdk.transport.embedded import embedded
from sandroom.storage.catalog import StoredRoom

VALUE = "real-value-0123456789"
HOLDER = """
import sys
from sandroom import Function, Limits, Network, Room, Secret
rule, value = sys.argv[1:]
room = Room(
    keep=True, limits=Limits(memory="200MiB"), env={"NOTE": "kept"}, network=Network(["a.invalid"]),
    secrets={"TOKEN": Secret(value, [rule])}, functions={"twice": Function(int, max_calls=2)},
)
room.set_network(Network([rule]))
room.run("host.twice(); import os; os.system('echo -n $TOKEN > placeholder')")
print(room.id, room.expose(8000), flush=True)
input()
"""


def leftovers(home):
    places = ("rooms/*", "disks/*", "depot/rooms/*/*")
    return [path for place in places for path in Path(home).glob(place)]


def test_a_room_survives_sigkill_with_its_doors_and_no_secret(servers, new_home):
    api = servers.start(tls=True)
    command = [sys.executable, "-c", HOLDER, api.rule, VALUE]
    with subprocess.Popen(command, stdin=-1, stdout=-1, text=True) as holder:
        room_id, url = holder.stdout.readline().split()
        with pytest.raises(ConflictError, match="Another process"):
            Room.connect(room_id)
        holder.send_signal(signal.SIGKILL)
    (record,) = new_home.glob("depot/rooms/*/*")
    assert VALUE not in record.read_text() and record.stat().st_mode & 0o077 == 0

    room = Room.connect(room_id)
    assert (room.state, room.enforced.memory, room.expose(8000)) == ("sleeping", 200 << 20, url)
    request = f'curl -H "X: $(cat placeholder)" -H "Note: $NOTE" {api.url}'
    assert "set_secret" in room.exec(request).stdout and not api.requests
    cell = room.run("host.twice()")
    assert cell.state_lost and "Room.connect" in cell.error.message

    Room.connect(
        room_id, secrets={"TOKEN": Secret(VALUE, [api.rule])}, functions={"twice": lambda: 5}
    )
    room.exec(request)
    assert [api.requests[0].headers[name] for name in ("X", "Note")] == [VALUE, "kept"]
    assert room.run("host.twice()").value == 5 and not room.run("host.twice()").ok
    calls = [action.outcome for action in room.actions() if action.kind == "function"]
    assert calls == ["completed", "refused", "completed", "refused"]

    room.close()
    assert "room.lost" not in [event.type for event in room.events()]
    eventually(lambda: not leftovers(new_home))


def test_leaving_a_block_lets_go_of_the_room_and_close_ends_it(new_home, tmp_path):
    (source := tmp_path / "source").mkdir()
    with Room(keep=True, mounts=[Mount(source, "/p", copy_on_write=True)]) as room:
        room.run("x = 1; open('/p/new', 'w')")
        with Room.connect(room.id):
            pass
        assert room.run("x").value == 1
        with room.fork() as fork:
            pass
        used = room.usage()
    assert (room.state, fork.state) == ("sleeping", "closed")
    assert cli("exec", "--room", room.id, "--", "touch", "file").returncode == 0
    assert room.stat("file") and [change.path for change in room.changes().files] == ["new"]
    assert room.usage().cpu_seconds > used.cpu_seconds
    sandroom.shutdown()
    room.close()
    with pytest.raises(sandroom.RoomClosedError):
        Room.connect(room.id)
    eventually(lambda: not leftovers(new_home))


def test_a_restore_and_the_death_of_an_instance_keep_it_whole(new_home):
    room = Room(keep=True)
    room.write_file("first", "")
    before = room.snapshot()
    room.write_file("undone", "")
    room.restore(before)
    sandroom.remove_snapshot(before)
    room.write_file("second", "")
    embedded().wiring.registry.find("local", room.id).opened.room.instance.container.kill()
    eventually(lambda: room.state == "sleeping")
    sandroom.shutdown()
    assert room.exec("ls").stdout == "first\nsecond\n"
    eventually(lambda: len(os.listdir(new_home / "disks")) == 1)
    room.close()


def test_the_next_start_removes_what_has_expired_or_was_not_kept(new_home):
    program = """
import os, sandroom
sandroom.Room().sleep(to_disk=True)
room = sandroom.Room(keep=True)
print(room.id, flush=True)
room.set_lifetime(60)
os.kill(os.getpid(), 9)"""
    room_id = subprocess.run([sys.executable, "-c", program], stdout=-1, text=True).stdout.strip()
    for path in new_home.glob("depot/rooms/*/*"):
        if (record := json.loads(path.read_text()))["kept"]:
            record["kept"]["expires"] -= 60
            path.write_text(json.dumps(record))
    Room().close()
    eventually(lambda: not leftovers(new_home))
    assert "lifetime of 60" in sandroom.events(room=room_id)[-1].detail["reason"]


@pytest.mark.parametrize("storage", ["memory", "disk"])
def test_a_room_that_is_handed_over_without_keep_lasts_until_it_wakes(new_home, storage):
    room, engine = Room(storage=storage), embedded()
    room.write_file("file", "")
    release = engine.wiring.keeper.release(engine.wiring.registry.find("local", room.id))
    asyncio.run_coroutine_threadsafe(release, engine._loop).result()
    sandroom.shutdown()
    assert room.exec("ls").stdout == "file\n"
    sandroom.shutdown()
    eventually(lambda: not leftovers(new_home))


def test_a_damaged_record_is_reported_and_the_room_can_still_be_closed(new_home):
    with Room(keep=True) as room:
        pass
    next(new_home.glob("depot/rooms/*/*")).write_text("{")
    with pytest.raises(sandroom.StoreError, match="damaged"):
        Room.connect(room.id)
    room.close()
    eventually(lambda: not leftovers(new_home))


@pytest.mark.backends("gvisor")
def test_memory_is_saved_at_a_clean_exit_where_the_wall_can():
    program = "import sandroom; r = sandroom.Room(keep=True); r.run('x = 7'); print(r.id)"
    room = Room.connect(subprocess.check_output([sys.executable, "-c", program], text=True).strip())
    cell = room.run("x")
    room.close()
    assert (cell.value, cell.state_lost) == (7, False)


def test_on_a_server_it_is_its_tenants_and_its_mounts_are_checked_again(served, tmp_path):
    from support.server import new_token

    from sandroom.service.handler import Caller

    def keep_for(tenant):
        engine = embedded()
        engine._caller, own = Caller(tenant), engine._caller
        try:
            with Room(keep=True, mounts=[Mount(tmp_path, "/data")]) as room:
                return room.id
        finally:
            engine._caller = own

    granted, narrowed = keep_for("granted"), keep_for("narrowed")
    with served.client(new_token("narrowed")) as client:
        assert [(info.id, info.kept) for info in client.rooms()] == [(narrowed, True)]
        with pytest.raises(sandroom.NotFoundError):
            Room.connect(granted, client=client)
        room = Room.connect(narrowed, client=client)
        with pytest.raises(sandroom.ForbiddenError, match="may not use"):
            room.exec("true")
        room.close()
    with served.client(new_token("granted", mounts=(str(tmp_path),))) as client:
        with Room.connect(granted, client=client) as room:
            assert room.exec("ls /data").ok
        assert room.state == "running"
        room.close()


def test_the_command_line_starts_lists_restores_and_closes_one(new_home):
    room_id = cli("start", "--lifetime", "1d").stdout.strip()
    assert [(r["id"], r["kept"]) for r in json.loads(cli("ls", "--json").stdout)] == [
        (room_id, True)
    ]
    before = cli("snapshot", "create", "--room", room_id, "--", "touch", "a").stdout.strip()
    with Room.connect(room_id) as room:
        room.write_file("b", "")
    assert cli("restore", room_id, before).returncode == 0
    assert "--memory" in cli("exec", "--room", room_id, "--memory", "1GiB", "--", "ls").stderr
    with room:
        assert room.exec("ls").stdout == "a\n"
    assert cli("rm", room_id).returncode == 0 and room.state == "closed"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"storage": "memory"}, "on disk"),
        ({"wall": "isolate"}, "no keep"),
        ({"env": {"COPY": VALUE}, "secrets": {"T": Secret(VALUE, ["a.invalid"])}}, "stored"),
    ],
)
def test_what_cannot_be_kept_is_refused(options, words):
    with pytest.raises(sandroom.SandroomError, match=words):
        Room(keep=True, **options)


def test_the_stored_format_opens():
    record = msgspec.json.decode(
        (PROJECT / "tests/formats/room-v1.json").read_bytes(), type=StoredRoom
    )
    doors = describe(record, is_held=False).doors
    assert (doors["secrets"], doors["functions"], doors["ports"]) == (["TOKEN"], ["twice"], [8000])
    assert record.kept.need_approval == ["twice"]

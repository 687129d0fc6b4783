"""room.restore and sleep(to_disk=True): a room outlives any one of its instances."""

import asyncio
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import eventually

import sandroom
from sandroom import AsyncRoom, ConflictError, Function, Mount, Network, Room, Secret

fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
VALUE = "real-value-0123456789"


def names(room, path="."):
    return sorted(info.name for info in room.list_files(path))


@pytest.mark.vm_sample
def test_a_restore_rolls_files_back_and_processes_where_the_wall_can(room):
    room.run("x = 1; open('old', 'w').write('then')")
    early = room.spawn("cat")
    before = room.snapshot()
    room.run("x = 2; open('old', 'w').write('now'); open('new', 'w')")
    late, used = room.spawn("cat"), room.usage()

    room.restore(before)
    assert (names(room), room.read_file("old")) == (["old"], b"then")
    assert room.origin.id == before.id and room.usage().cpu_seconds >= used.cpu_seconds
    cell = room.run("globals().get('x')")
    if "processes" in before.captures:
        assert (cell.value, cell.state_lost) == (1, False)
        assert [process.id for process in room.processes()] == [early.id]
    else:
        assert (cell.value, cell.state_lost, room.processes()) == (None, True, [])
    assert room.spawn("cat").id not in (early.id, late.id)
    with pytest.raises(sandroom.NotFoundError):
        late.write("reaches no other process")

    room.write_file("after", "")
    with room.fork() as fork:
        assert names(fork) == ["after", "old"]


@pytest.mark.not_in_cluster("the server must share the test's loopback")
def test_doors_are_as_they_are_now_and_keep_their_budgets(servers):
    api, shut = servers.start(tls=True), servers.start()
    with Room(
        network=Network([api.rule, shut.rule]),
        secrets={"TOKEN": Secret(VALUE, [api.rule])},
        functions={"once": Function(lambda: 1, max_calls=1)},
    ) as room:
        room.exec("echo -n $TOKEN > placeholder")
        before, url = room.snapshot(files_only=True), room.expose(8000)
        room.set_network(Network([api.rule]))
        assert room.run("host.once()").value == 1

        room.restore(before)
        room.exec(f'curl -H "X: $(cat placeholder)" {api.url}; curl {shut.url}')
        assert (api.requests[0].headers["X"], shut.requests) == (VALUE, [])
        assert "max_calls" in room.run("host.once()").error.message
        next(iter(room.spawn(["python", "-m", "http.server", "-b", "127.0.0.1", "8000"])))
        assert fetch(f"{url}/placeholder").read().startswith(b"sandroom-secret-")


@pytest.mark.backends("gvisor")
def test_restored_processes_of_another_room_use_this_rooms_secret(servers):
    api = servers.start(tls=True)
    doors = {"network": Network([api.rule]), "secrets": {"TOKEN": Secret(VALUE, [api.rule])}}
    with Room(**doors) as other, Room(**doors) as room:
        other.run("import os; held = os.environ['TOKEN']")
        room.restore(other.snapshot())
        room.run(f"os.system(f'curl -H X:{{held}} {api.url}')")
    assert api.requests[0].headers["X"] == VALUE


@pytest.mark.backends("container", "remote")
@pytest.mark.parametrize("change", ["restored", "sleep on disk"])
def test_a_call_under_way_says_why_it_ended(room, change):
    before = room.snapshot()
    with ThreadPoolExecutor() as threads:
        running = threads.submit(room.exec, "touch began; sleep 600")
        eventually(lambda: names(room))
        room.restore(before) if change == "restored" else room.sleep(to_disk=True)
        with pytest.raises(ConflictError, match=change):
            running.result()
    assert names(room) == ([] if change == "restored" else ["began"])


@pytest.mark.backends("container")
def test_a_restore_that_fails_changes_nothing(room, monkeypatch):
    from sandroom.rooms.factory import RoomFactory

    async def fail(*_):
        raise sandroom.SpawnError("made to fail")

    before = room.snapshot()
    with Room(wall="isolate") as isolate:
        misfit = isolate.snapshot()
    room.run("x = 1; open('file', 'w')")
    monkeypatch.setattr(RoomFactory, "_open_doors", fail)
    for snapshot, words in [("sn-0", "not exist"), (misfit, "isolate"), (before, "made to fail")]:
        with pytest.raises(sandroom.SandroomError, match=words):
            room.restore(snapshot)
    assert (room.run("x").value, names(room), room.origin) == (1, ["file"], None)


@pytest.mark.backends("container")
def test_calls_wait_for_a_restore_and_cancelling_leaves_none_half_done():
    async def scenario():
        async with AsyncRoom() as room:
            before = await room.snapshot()
            for turns in (0, 1, 3, 10):
                await room.exec("touch one two")
                restoring = asyncio.create_task(room.restore(before))
                await asyncio.sleep(turns / 1000)
                restoring.cancel()
                assert (await room.exec("ls")).stdout in ("", "one\ntwo\n")
            await room.exec("touch one")
            _, listed = await asyncio.gather(room.restore(before), room.exec("ls"))
            assert listed.stdout == ""
            await asyncio.gather(room.restore(before), room.close(), return_exceptions=True)
            return room.id

    assert sandroom.events(room=asyncio.run(scenario()))[-1].type == "room.closed"


@pytest.mark.backends("container")
def test_an_isolate_is_restored_and_sleeps_on_disk():
    with Room(wall="isolate", functions={"once": Function(int, max_calls=1)}) as room:
        room.run("globalThis.x = 1")
        before = room.snapshot()
        assert room.run("x = 2; await host.once()").ok
        room.restore(before)
        room.sleep(to_disk=True)
        assert room.run("x").value == 1 and not room.run("await host.once()").ok


@pytest.mark.backends("container", "gvisor")
def test_unapplied_changes_in_a_mount_are_dropped_only_on_request(tmp_path):
    with Room(mounts=[Mount(tmp_path, "/project", copy_on_write=True)]) as room:
        before = room.snapshot()
        room.run("x = 1; open('/project/new', 'w')")
        with pytest.raises(ConflictError, match="/project"):
            room.restore(before)
        assert (room.run("x").value, names(room, "/project")) == (1, ["new"])
        room.restore(before, drop_changes=True)
        assert names(room, "/project") == []


@pytest.mark.backends("container")
def test_a_mount_that_now_leads_elsewhere_is_not_opened_again(tmp_path):
    for name in ("granted", "private"):
        (tmp_path / name).mkdir()
    with Room(mounts=[Mount(tmp_path / "granted", "/data")]) as room:
        room.sleep(to_disk=True)
        (tmp_path / "granted").rename(tmp_path / "aside")
        (tmp_path / "granted").symlink_to("private")
        with pytest.raises(ConflictError, match="leads"):
            room.exec("ls /data")
        (tmp_path / "granted").unlink()
        (tmp_path / "aside").rename(tmp_path / "granted")
        assert room.exec("ls /data").ok


@pytest.mark.backends("container")
@pytest.mark.parametrize("storage", ["memory", "disk"])
def test_a_container_sleeps_on_disk_with_its_files_and_changes(tmp_path, storage):
    for name in ("gone", "edited"):
        (tmp_path / name).write_text("host")
    with Room(storage=storage, mounts=[Mount(tmp_path, "/p", copy_on_write=True)]) as room:
        room.exec("echo applied > /p/applied")
        room.changes().apply()
        room.run("import os; os.system('echo a > file; rm /p/gone; echo room > /p/edited')")
        room.sleep(to_disk=True)
        room.set_lifetime("2h")
        assert (room.state, room.processes(), room.state) == ("sleeping", [], "sleeping")

        assert room.run("1").state_lost and room.read_file("file") == b"a\n"
        room.exec("echo again > /p/applied")
        room.sleep(to_disk=True)
        room.changes().apply()
        found = {path.name: path.read_text() for path in tmp_path.iterdir()}
        assert found == {"edited": "room\n", "applied": "again\n"}

        url = room.expose(8000)
        room.sleep(to_disk=True)
        with pytest.raises(OSError):
            fetch(url)
        assert room.state == "running"


@pytest.mark.backends("container")
def test_sleeping_again_and_again_gives_no_more_space():
    with Room(limits=sandroom.Limits(disk="2MiB")) as room:
        for _ in range(4):
            assert room.exec("head -c 1200K /dev/urandom > same").ok
            room.sleep(to_disk=True)
        room.exec("head -c 1200K /dev/urandom > another")
        with pytest.raises(ConflictError, match="grown past"):
            room.sleep(to_disk=True)
        room.remove("same")
        room.sleep(to_disk=True)
        assert names(room) == ["another"]


@pytest.mark.backends("gvisor")
def test_a_guest_with_mounts_sleeps_on_disk_with_its_processes(tmp_path):
    with Room(mounts=[Mount(tmp_path, "/p", copy_on_write=True)]) as room:
        process = room.spawn("touch /p/new; echo before; cat")
        lines = iter(process)
        assert next(lines) == "before\n"
        room.sleep(to_disk=True)
        process.write("after\n")
        assert next(lines) == "after\n" and names(room, "/p") == ["new"]

import asyncio
import gc
import os
import re
import signal
import socket
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
from support import eventually, host_processes, must, run, unique_seconds, unused_port

import sandroom
from sandroom import AsyncRoom, Limits, Room
from sandroom.protocol import frames
from sandroom.sdk.transport.embedded import embedded
from sandroom.store.runs import is_finished


def cgroups_of(home):
    return [line for path in Path(home).glob("runs/*/cgroups") for line in path.read_text().split()]


def test_a_closed_room_says_so():
    with Room() as room:
        assert room.state == "running"
    room.close()
    assert room.state == "closed"
    for call in (lambda: room.exec("true"), lambda: room.run("1"), lambda: room.read_file("a")):
        with pytest.raises(sandroom.RoomClosedError) as raised:
            call()
        assert raised.value.code == "room_closed"


def test_no_room_from_the_pool_was_used_before():
    for number in range(8):
        with Room(env={"N": str(number)}) as room:
            found = room.exec("echo $N $$; ls -A /workspace /tmp | grep mark; touch mark /tmp/mark")
            assert found.stdout == f"{number} 3\n"  # roomd and its thread have 1 and 2


def test_many_rooms_leave_nothing(restart, home):
    restart(pool=0)
    Room().close()
    descriptors = len(os.listdir("/proc/self/fd"))
    for _ in range(20):
        with Room(functions={"f": int}, network=sandroom.Network()) as room:
            room.expose(80)
            room.run("host.f()")
    eventually(lambda: len(os.listdir("/proc/self/fd")) <= descriptors)
    folders = cgroups_of(home)
    assert not [child for folder in folders for child in Path(folder).iterdir() if child.is_dir()]
    sandroom.shutdown()
    assert not any(map(os.path.exists, folders))
    assert all(re.match("journal-|finished", path.name) for path in Path(home).glob("runs/*/*"))


@pytest.mark.parametrize("wall", ["container", "isolate", "gvisor"])
def test_a_closed_room_is_freed_without_the_cycle_collector(wall, request):
    request.addfinalizer(gc.enable)
    gc.disable()
    with Room(wall=wall, functions={"f": int}, network=sandroom.Network()) as room:
        room.run("host.f()")
        registry = embedded().wiring.registry
        (live,) = [weakref.ref(each) for each in registry.rooms(None) if each.id == room.id]
    eventually(lambda: not live())


def test_a_cancelled_start_leaves_no_room(restart):
    restart(pool=0, max_rooms=1)
    Room().close()

    async def cancel_after(delay):
        room = AsyncRoom()
        starting = asyncio.ensure_future(room.start())
        await asyncio.sleep(delay)
        starting.cancel()
        await asyncio.gather(starting, return_exceptions=True)
        await room.close()

    def there_is_space():
        try:
            return Room().close() is None
        except sandroom.TooManyRoomsError:
            return False

    for step in range(20):
        asyncio.run(cancel_after(step / 1000))
        eventually(there_is_space)


@pytest.mark.cgroup_v2(as_root=True)
def test_after_sigkill_and_a_restart_nothing_is_left(restart, home):
    restart()
    seconds = unique_seconds()
    program = f"""
import sandroom, time
rooms = [sandroom.Room(preload=p) for p in ([], [], [], ["json"])]
for room in rooms:
    room.spawn(["sleep", "{seconds}"])
print(flush=True)
input()  # asleep, a process might never get as far as its exec
rooms[0].sleep()
print(rooms[0].id, flush=True)
time.sleep(60)"""
    with subprocess.Popen([sys.executable, "-c", program], stdin=-1, stdout=-1, text=True) as host:
        host.stdout.readline()
        eventually(lambda: len(host_processes(seconds)) == 4)
        print(file=host.stdin, flush=True)
        room_id = host.stdout.readline().strip()
        folders = cgroups_of(home)
        runs = [run for run in Path(home).glob("runs/*") if not is_finished(run)]
        host.kill()
    eventually(lambda: not host_processes(seconds))
    assert all(map(os.path.exists, folders))
    Room().close()
    assert not any(map(os.path.exists, folders))
    assert runs and not any(run.exists() for run in runs)
    assert home not in Path("/proc/self/mountinfo").read_text()
    assert sandroom.events(room=room_id)[-1].type == "room.lost"


def test_a_forked_child_gets_its_own_engine_and_leaves_the_parents_alone():
    program = """
import os, sys, sandroom
room = sandroom.Room()
if not os.fork():
    sys.exit(sandroom.Room().exec("exit 3").exit_code)
print(os.wait()[1] >> 8, room.exec("echo alive").stdout)"""
    assert must(sys.executable, "-c", program).split() == ["3", "alive"]


def instance_of(room):
    return embedded().wiring.registry.find("local", room.id).opened.room.instance


def test_a_room_that_dies_is_reported(room):
    with Room() as doomed:
        waiting = doomed.spawn("sleep 60")
        os.kill(instance_of(doomed).container.pid, signal.SIGKILL)
        with pytest.raises(sandroom.RoomLostError):
            waiting.wait()
        assert doomed.state == "closed"
    assert room.exec("true").ok


def test_the_host_keeps_the_deadline_when_roomd_does_not_answer(monkeypatch):
    monkeypatch.setattr("sandroom.rooms.features.watchdog._KILL_GRACE", 0.3)
    with Room() as room:
        os.kill(instance_of(room).container.pid, signal.SIGSTOP)
        with pytest.raises(sandroom.RoomLostError, match="did not stop"):
            room.exec("true", timeout=0.1)


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        (frames.HEADER.pack(2**31, 1, frames.OUTPUT, 1), "exceeds the limit"),
        (frames.encode(77, frames.OUTPUT, b"x", 1), "not open"),
        (frames.encode(1, 200), "malformed"),
        (frames.encode(1, frames.EXITED, b"x"), "wrong size"),
        (frames.encode(1, frames.CREDIT, frames.WORD.pack(1)), "credit"),
    ],
)
def test_a_bad_frame_destroys_that_room_only(room, frame, cause):
    seconds = unique_seconds()
    with Room() as hostile:
        waiting = hostile.spawn(["sleep", seconds])
        eventually(lambda: host_processes(seconds))
        connection = instance_of(hostile).connection
        ours, theirs = socket.socketpair()  # stands in for a roomd that was taken over

        def swap():
            connection._loop.remove_reader(connection._socket.fileno())
            connection._socket = ours
            connection._loop.add_reader(ours.fileno(), connection._receive)

        with theirs:
            connection._loop.call_soon_threadsafe(swap)
            theirs.sendall(frame)
            with pytest.raises(sandroom.RoomLostError, match=cause):
                waiting.wait()
    assert not host_processes(seconds) and room.exec("true").ok


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Limits(memory="12 parsecs"), "limits.memory cannot be '12 parsecs'"),
        (lambda: Limits(memory=512), "too small"),
        (lambda: Room(limits=Limits(memory="1MiB")), "too small for a container"),
        (lambda: Room(seed=0), "container wall has no seed"),
        (lambda: Room(wall="contaner"), "Did you mean 'container'"),
        (lambda: Room(pakages=[]), "Did you mean 'packages'"),
        (lambda: Room(timeout=5), "Use limits=Limits.timeout="),
        (lambda: Room(network=True), "For example: network=Network"),
        (lambda: Room(secrets={"TOKEN": "value"}), "For example: secrets=.*Secret"),
        (lambda: Room(packages="pandas"), "packages"),
        (lambda: Room(packages=["--index-url=x"]), "not a package"),
        (lambda: Room(preload=["os; print(1)"]), "not a module"),
        (lambda: Room(limits={"memry": 1}), "memry"),
        (lambda: Room(functions={"a.__class__": int}), "cannot name"),
    ],
)
def test_bad_options(make, words):
    with pytest.raises(sandroom.SandroomError, match=words):
        make()


def test_a_host_that_forbids_user_namespaces_runs_nothing(tmp_path):
    # The limit is lowered inside a namespace of the test's own, not on the machine.
    script = "echo 0 > /proc/sys/user/max_user_namespaces; exec setpriv --inh-caps=-all $@"
    command = [sys.executable, "-m", "sandroom", "exec", "--", "touch", tmp_path / "ran"]
    confined = ["unshare", "--map-user=1", "--map-group=1", "--keep-caps", "sh", "-c", script, "sh"]
    done = run(*confined, *command, **({"user": 0} if not os.geteuid() else {}))
    assert done.returncode == 125 and not (tmp_path / "ran").exists()
    assert "user namespace" in done.stderr and "max_user_namespaces" in done.stderr


def test_bubblewrap_is_installed_when_too_old_unless_offline(tmp_path):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho bubblewrap 0.8.0")
    (tmp_path / "bwrap").chmod(0o755)
    env = os.environ | {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "SANDROOM_HOME": f"{tmp_path}/h",
    }
    command = [sys.executable, "-m", "sandroom", "exec", "--", "true"]
    offline = run(*command, env=env | {"SANDROOM_OFFLINE": "1"})
    assert offline.returncode == 125 and "SANDROOM_OFFLINE" in offline.stderr
    online = run(*command, env=env, umask=0o077)
    assert online.returncode == 0 and "installing 0.11.1" in online.stderr
    assert run(*command, env=env | {"SANDROOM_OFFLINE": "1"}).returncode == 0


def test_a_remote_setting_never_runs_locally(restart):
    restart(url=f"http://127.0.0.1:{unused_port()}", token="made-up")
    with pytest.raises(sandroom.ConnectionLostError, match="cannot be reached"):
        Room()


def test_a_room_that_gives_credit_without_reading_is_lost(monkeypatch):
    monkeypatch.setattr("sandroom.protocol.connection._MAX_QUEUED", 4 << 20)
    with Room() as room:
        assert room.exec(["wc", "-c"], stdin=bytes(16 << 20)).ok
        process, instance = room.spawn("sleep 60"), instance_of(room)
        os.kill(instance.container.pid, signal.SIGSTOP)
        (stream,) = instance.connection._streams.values()
        stream.input_credit = 1 << 30  # as a run of credit frames would have left it
        with pytest.raises(sandroom.RoomLostError, match="did not read"):
            process.write(bytes(8 << 20))
            process.wait()


def test_a_programs_exit_handlers_can_still_use_its_rooms():
    program = """
import atexit, sandroom
atexit.register(lambda: print(room.exec("echo open").stdout, end=""))
room = sandroom.Room()"""
    assert run(sys.executable, "-c", program).stdout == "open\n"

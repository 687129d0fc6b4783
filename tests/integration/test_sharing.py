"""Another process of the same user reaches the rooms of a process that shares them."""

import asyncio
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest
from support import FORMATS, cli, eventually, make_home, must
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import sandroom
from sandroom import AsyncRoom, ConflictError, Mount, NotFoundError, Room, RoomLostError
from sandroom.api.operations.rooms import RenewLease
from sandroom.sdk.transport.control import client_of
from sandroom.sdk.transport.embedded import embedded
from sandroom.sdk.transport.routing import call_now
from sandroom.store import control_files
from sandroom.store.runs import Run, is_finished

HOLDER = """
import sys, sandroom
room = sandroom.Room()
room.write_file("note", "plum")
print(room.id, flush=True)
sys.stdin.readline()
sandroom.share_rooms()
print([name for name in sys.modules if name.startswith(("uvicorn", "websockets"))], flush=True)
sys.stdin.readline()
"""
# Says whether the socket answers a request at all, or hangs up.
KNOCK = """
import socket, sys
with socket.socket(socket.AF_UNIX) as local:
    if local.connect_ex("\\0" + sys.argv[1]):
        sys.exit(print("unreachable"))
    try:
        local.sendall(b"GET / HTTP/1.1\\r\\nHost: localhost\\r\\n\\r\\n")
        print("answered" if local.recv(1) else "hung up")
    except ConnectionError:
        print("hung up")
"""


@contextmanager
def holder():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HOLDER], **pipes) as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.kill()


@pytest.fixture
def control(restart):
    restart()
    sandroom.share_rooms()
    return control_files.read(embedded().wiring.store.run.folder)


def test_a_room_is_found_once_it_is_shared_and_lost_with_its_holder(restart, tmp_path):
    restart(home=make_home(tmp_path / ("long" * 30)))  # longer than any socket's path
    with holder() as (process, room_id):
        with pytest.raises(NotFoundError):
            Room.connect(room_id)
        print(file=process.stdin, flush=True)
        assert process.stdout.readline() == "[]\n"  # sharing alone imports no server
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        with pytest.raises(ConflictError, match="suspended"):
            Room.connect(room_id)
        process.send_signal(signal.SIGCONT)
        room = Room.connect(room_id)
        assert room.exec("cat note").stdout == "plum"

        async def follow_state():
            again = await AsyncRoom.connect(room_id)
            await again.sleep()
            await asyncio.to_thread(eventually, lambda: again.state == "sleeping")

        asyncio.run(follow_state())
        waiting = room.spawn("sleep 600")
        process.kill()
        process.wait()
        with pytest.raises(RoomLostError):
            waiting.wait()
        with pytest.raises(RoomLostError):
            Room.connect(room_id)


def test_a_visitor_starts_no_lease_on_a_shared_room(control):
    """The room would close a lease's length after the visitor had left."""
    engine = embedded()
    with Room(lease="1h") as room:
        call_now(client_of(engine.wiring.store.run.folder), RenewLease(room=room.id))
        assert "lease" not in engine.wiring.registry.find("local", room.id)._timers


def test_the_command_line_uses_and_closes_a_shared_room(control):
    room = Room()
    done = cli("exec", "--room", room.id, "--", "sh", "-c", "cat > note; exit 3", input="pear")
    assert (done.returncode, room.read_file("note")) == (3, b"pear")
    assert cli("rm", room.id).returncode == 0
    assert room.state == "closed"


def test_the_socket_needs_the_token_in_the_private_file(control):
    def handshake(token):
        local = socket.socket(socket.AF_UNIX)
        local.connect(control.address)
        headers = {"Authorization": f"Bearer {token}"}
        with connect("ws://localhost/rpc", sock=local, additional_headers=headers):
            pass

    handshake(control.token)
    for token in ("", control.token[:-1]):
        with pytest.raises(InvalidStatus, match="401"):
            handshake(token)
    (file,) = embedded().wiring.store.run.folder.glob("control-*")
    assert file.stat().st_mode & 0o777 == 0o600


def test_a_room_with_the_run_folder_mounted_does_not_reach_the_socket(control):
    assert must(sys.executable, "-c", KNOCK, control.name) == "answered\n"
    with Room(mounts=[Mount(embedded().wiring.store.run.folder, "/mnt/run")]) as room:
        assert control.name in room.exec("cat /mnt/run/control-*").stdout
        assert room.exec(["python", "-c", KNOCK, control.name]).stdout == "unreachable\n"
        assert room.exec("find /mnt/run -type s").stdout == ""


@pytest.mark.root_only
def test_another_user_gets_no_answer(control):
    stranger = ["setpriv", "--reuid", 54322, "--regid", 54322, "--clear-groups"]
    assert must(*stranger, "/usr/bin/python3", "-c", KNOCK, control.name, cwd="/") == "hung up\n"


def test_a_background_holder_outlives_its_starter_and_ends_with_its_last_room(new_home):
    start = "from sandroom.sharing.holder import lasting_client; import sandroom"
    room_id = must(
        sys.executable, "-c", f"{start}; print(sandroom.Room(client=lasting_client()).id)"
    )
    (run,) = control_files.sharing_runs(new_home / "runs")
    with Room.connect(room_id.strip()) as room:
        assert room.exec("echo here").stdout == "here\n"
    sandroom.shutdown()  # it would wait a while for a client that is connected
    eventually(lambda: is_finished(run) or not run.exists())


def test_a_control_file_counts_only_while_its_process_lives(tmp_path):
    (run := Run(tmp_path)).start()
    shutil.copy(FORMATS / "control-v1.json", run.folder / "control-v1")
    assert control_files.read(run.folder).token == "made-up"
    run.release()
    assert list(control_files.sharing_runs(tmp_path)) == []


def test_sharing_ends_with_the_engine(control):
    sandroom.share_rooms()  # a second call changes nothing
    assert control_files.read(embedded().wiring.store.run.folder) == control
    sandroom.shutdown()
    assert must(sys.executable, "-c", KNOCK, control.name) == "unreachable\n"

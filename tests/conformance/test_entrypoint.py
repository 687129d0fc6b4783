"""entrypoint=True: an image's ENTRYPOINT, CMD, HEALTHCHECK and STOPSIGNAL."""

import pytest
from support import eventually
from support.images import busybox_layer, layout, sh

from sandroom import (
    Image,
    ImageError,
    InvalidRequestError,
    Limits,
    Room,
    SnapshotError,
    remove_snapshot,
)
from sandroom.api.operations.rooms import ListRooms
from sandroom.sdk.transport.routing import call_now

SERVICE = """
    trap 'echo stopped >>log; exit' USR1
    test ! -e broken || { echo it is broken >&2; exit 9; }
    echo started >>log; echo "$0 $1 $NAME $PWD"; sleep 0.1; touch /dev/shm/up
    while :; do sleep 600 & wait; done"""
SECOND = 10**9


@pytest.fixture
def image(tmp_path):
    def make(**config):
        return Image.from_oci(layout(tmp_path / str(len([*tmp_path.iterdir()])), *layers, **config))

    layers = [busybox_layer()]
    return make


@pytest.fixture
def service(image):
    return image(
        Entrypoint=["sh", "-c", SERVICE, "first"],
        Cmd=["second"],
        Env=["NAME=value"],
        User="app",
        WorkingDir="/home/app",
        StopSignal="SIGUSR1",
        Healthcheck={"Test": ["CMD", "test", "-O", "/dev/shm/up"], "Interval": 3600 * SECOND},
    )


def test_it_is_ready_when_the_room_is_and_runs_in_each_copy(service):
    with Room(image=service, entrypoint=True) as room:
        assert sh(room, "ls /dev/shm") == "up"
        assert next(iter(room.attach("entrypoint"))) == "first second value /home/app\n"
        snapshot = room.snapshot()
        has_processes = "processes" in snapshot.captures
        log = "started" if has_processes else "started\nstarted"
        with room.fork() as fork:
            assert sh(fork, "ls /dev/shm; cat log") == f"up\n{log}"
            assert [(p.id, p.exit_code) for p in fork.processes()] == [("entrypoint", None)]
        room.restore(snapshot, files_only=True)
        assert sh(room, "ls /dev/shm; cat log") == "up\nstarted\nstarted"
        room.sleep(to_disk=True)
        woken = "" if has_processes else "\nstopped\nstarted"
        assert sh(room, "ls /dev/shm; cat log") == f"up\nstarted\nstarted{woken}"
        remove_snapshot(snapshot)


@pytest.mark.backends("container", "remote")
def test_a_failure_stops_a_restore_but_not_a_wake(service):
    with Room(image=service, entrypoint=True) as room:
        sh(room, "touch broken")
        snapshot = room.snapshot()
        with pytest.raises(SnapshotError, match="it is broken"):
            room.restore(snapshot)
        assert room.processes()[0].exit_code is None
        room.sleep(to_disk=True)
        assert room.attach("entrypoint").wait().stderr == "it is broken\n"
        assert "code 9" in room.events(type="entrypoint.failed")[0].detail["reason"]
        remove_snapshot(snapshot)


def test_it_does_not_keep_the_room_awake(service):
    with Room(image=service, entrypoint=True, limits=Limits(idle=0.05)) as room:
        eventually(lambda: room.state == "sleeping")
        assert room.processes()[0].exit_code is None


def check(command, **more):
    return {"Test": ["CMD-SHELL", command], "Interval": SECOND // 100, **more}


@pytest.mark.parametrize(
    ("command", "healthcheck", "message"),
    [
        ("echo out; echo err >&2; exit 3", None, r"(?s)code 3 as it started(?=.*  out).*  err"),
        ("absent", {"Test": ["NONE"]}, r"(?s)code 127.*absent: not found"),
        ("echo done", check("false", Retries=10**6), r"(?s)code 0 before it was healthy.*done"),
        (
            "echo up; touch /dev/shm/up; sleep 600",
            check("until test -e /dev/shm/up; do sleep 0.01; done; echo ill; exit 1"),
            r"(?s)with code 1.*ill.*printed:\n  up",
        ),
        ("sleep 600", check("sleep 600", Timeout=SECOND // 100), "took over 0.01 s"),
    ],
)
@pytest.mark.not_in_cluster("its nodes have their homes on tmpfs")
def test_a_failure_quotes_the_output_and_leaves_no_room(image, command, healthcheck, message):
    failing = image(Cmd=["sh", "-c", command], Healthcheck=healthcheck)
    with pytest.raises(ImageError, match=message):
        Room(image=failing, entrypoint=True, labels={"test": "failing"}, keep=True)
    assert not [
        info for info in call_now(None, ListRooms()) if info.labels.get("test") == "failing"
    ]


def test_without_a_check_it_may_end_well_and_without_a_command_it_is_refused(image):
    finishing = image(Entrypoint=[""], Cmd=["sh", "-c", "cat; pwd"])
    with Room(image=finishing, entrypoint=True) as room:
        assert room.attach("entrypoint").wait(60).stdout == "/\n"
    with Room(image=finishing) as room:
        assert room.processes() == []
    with pytest.raises(InvalidRequestError, match="an ENTRYPOINT or a CMD"):
        Room(entrypoint=True)

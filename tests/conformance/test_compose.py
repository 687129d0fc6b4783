"""A compose project's services: their order, health, restarts and ends."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import eventually
from support.images import busybox_layer, layout, sh

from sandroom import (
    AsyncCompose,
    Compose,
    Image,
    Network,
    RoomClosedError,
    SandroomWarning,
    ServiceError,
    UnsupportedError,
    remove_snapshot,
)
from sandroom.api.operations.rooms import ListRooms
from sandroom.sdk.transport.routing import call_now
from sandroom.workloads.compose import supervisor

pytestmark = pytest.mark.needs("private_networks")
IDLE = "while :; do sleep 600 & wait; done"
SECOND = 10**9


def service(script=None, **keys):
    command = {"command": ["sh", "-c", script.replace("$", "$$")]} if script else {}
    return {"image": "host", **command, **keys}


def check(script, **keys):
    return {"test": ["CMD-SHELL", script], "timeout": "10m", **keys}


def needs(condition, *names, **keys):
    return {name: {"condition": f"service_{condition}", **keys} for name in names}


def status(services, name):
    return next(each for each in services.ps() if each.name == name)


@pytest.fixture
def labels():
    """Marks a test's rooms, and checks afterwards that none is left."""
    yield (marks := {"test": os.urandom(8).hex()})
    eventually(
        lambda: not [r for r in call_now(None, ListRooms()) if marks.items() <= r.labels.items()]
    )
    eventually(lambda: not stacks_with(marks))


def stacks_with(labels):
    return [stack for stack in Compose.stacks() if stack.labels == labels]


def test_each_service_waits_for_its_dependencies_and_no_others(labels):
    project = {
        "web": service(
            IDLE, depends_on=needs("healthy", "db") | needs("completed_successfully", "job")
        ),
        "db": service(IDLE, healthcheck=check("test -e /tmp/go", interval="1h")),
        "job": service("until test -e /tmp/go; do sleep 0.02; done; echo migrated"),
        "early": service(IDLE, depends_on=["db"]),
    }
    with ThreadPoolExecutor() as threads:
        starting = threads.submit(Compose, {"services": project}, labels=labels)
        (listed,) = eventually(
            lambda: [starting.result()] if starting.done() else stacks_with(labels), 120
        )
        with Compose.connect(listed.id) as early:
            eventually(lambda: status(early, "early").state == "running")
            assert status(early, "db").health == "starting"
            early["db"].write_file("/tmp/go", "")
            eventually(lambda: status(early, "db").health == "healthy")
            assert status(early, "web").state == "created"
            early["job"].write_file("/tmp/go", "")
            services = starting.result()
            states = [(each.name, each.state, each.exit_code) for each in services.ps()]
            assert states == [
                ("web", "running", None),
                ("db", "running", None),
                ("job", "exited", 0),
                ("early", "running", None),
            ]
            assert services.logs("job") == "migrated\n"
            assert services["job"].exec("test -e /tmp/go").ok
    with pytest.raises(RoomClosedError, match="stack has ended"):
        services.ps()
    services.close()


@pytest.mark.not_in_cluster("its run has time for only a few stacks")
def test_a_service_overrides_its_image_and_is_supervised(tmp_path, labels):
    image = Image.from_oci(
        layout(
            tmp_path / "image",
            busybox_layer(),
            Entrypoint=["false"],
            Cmd=["unused"],
            Env=["A=image", "B=image"],
            Healthcheck={"Test": ["CMD", "test", "!", "-e", "/tmp/sick"], "Timeout": 600 * SECOND},
        )
    )
    script = f"""trap 'echo stopping; exit 7' USR1; echo "$A $B $USER $PWD $#"
        echo >>runs; test $(wc -l <runs) -gt 1 || {{ setsid sleep 601 & exit 1; }}
        touch up; {IDLE}"""
    app = {
        "image": "unused",
        "entrypoint": ["sh", "-c", script.replace("$", "$$"), "sh"],
        "environment": {"B": "file"},
        "user": "app",
        "working_dir": "/home/app",
        "restart": "on-failure",
        "stop_signal": "SIGUSR1",
        "stop_grace_period": "10m",
        "healthcheck": {"interval": "50ms", "retries": 2, "start_period": "10m"},
    }
    line = "image file app /home/app 0\n"
    with Compose({"services": {"app": app}}, images={"app": image}, labels=labels) as services:
        room = services["app"]
        eventually(
            lambda: room.exec("test -e up").ok and status(services, "app").health == "healthy"
        )
        assert (status(services, "app").restarts, services.logs("app")) == (1, 2 * line)
        assert not room.exec("ps | grep 'sleep 60[1]$'").ok

        room.write_file("/tmp/sick", "")
        eventually(lambda: status(services, "app").health == "unhealthy")
        room.remove("/tmp/sick")
        eventually(lambda: status(services, "app").health == "healthy")

        other = room.spawn("sleep 600")
        stopped = services.stop("app")
        assert (stopped.state, stopped.exit_code, stopped.error) == ("exited", 7, None)
        assert other.wait().exit_code == 137
        assert services.read_logs("app", 1 << 20, wait=True).ended
        assert services.restart("app").health == "healthy"
        eventually(lambda: services.logs("app") == f"{2 * line}stopping\n{line}")
        assert sh(room, "wc -l <runs") == "3"
        with pytest.raises(UnsupportedError, match="of a service"):
            room.sleep(to_disk=True)


@pytest.mark.not_in_cluster("test_private_networks.py restores a service there")
def test_a_restored_service_runs_again_in_its_place(labels):
    script = (
        "echo started; exec perl -MIO::Socket -e '"
        "$l = IO::Socket::INET->new(LocalPort => 8000, Listen => 9, ReuseAddr => 1);"
        "$SIG{PIPE} = q(IGNORE);"
        "while (1) { $c = $l->accept or $!{EINTR} ? next : die; print $c `cat note`; close $c }'"
    )
    server = service(script, healthcheck=check("bash -c '</dev/tcp/127.0.0.1/8000'"))
    with Compose({"services": {"server": server, "peer": service()}}, labels=labels) as services:
        room = services["server"]
        room.write_file("note", "before")
        snapshot = room.snapshot()
        room.write_file("note", "after")
        for files_only in (False, True):
            room.restore(snapshot, files_only=files_only)
            assert sh(services["peer"], "cat </dev/tcp/server/8000") == "before"
            assert (status(services, "server").health, sh(room, "hostname")) == (
                "healthy",
                "server",
            )
        runs = 2 if "processes" in snapshot.captures else 3
        assert services.logs("server").count("started") == runs
        services.stop("server")
        room.restore(snapshot, files_only=True)
        assert status(services, "server").state == "exited"
        remove_snapshot(snapshot)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (
            service("echo no database >&2; exit 3", healthcheck=check("false")),
            "bad exited with code 3 before it was healthy.\nbad printed:\n  no database",
        ),
        (
            service(IDLE, healthcheck=check("echo refused; false", interval="1ms", retries=1)),
            "bad is unhealthy. The last check exited with code 1.\nThe check printed:\n  refused",
        ),
    ],
    ids=["exits", "unhealthy"],
)
def test_a_failed_start_names_the_service_and_leaves_nothing(bad, message, labels):
    project = {"good": service(IDLE, stop_grace_period="1h"), "bad": bad}
    with pytest.raises(ServiceError, match=message) as raised:
        Compose({"services": project}, labels=labels)
    assert raised.value.service == "bad"
    assert not stacks_with(labels)


@pytest.mark.backends("container", "remote")
def test_a_start_that_is_cancelled_or_too_slow_leaves_nothing(labels):
    project = {"services": {"slow": service(IDLE, healthcheck=check("false")), "b": service()}}

    async def cancel():
        starting = asyncio.ensure_future(AsyncCompose(project, labels=labels))
        await asyncio.to_thread(eventually, lambda: stacks_with(labels) or starting.done(), 120)
        starting.cancel()
        with pytest.raises(asyncio.CancelledError):
            await starting

    asyncio.run(cancel())
    with pytest.raises(ServiceError, match=r"slow was not ready within 0\.01 s"):
        Compose(project, labels=labels, timeout=0.01)


@pytest.mark.backends("container")
def test_a_start_gives_up_on_a_crash_loop(labels, monkeypatch):
    monkeypatch.setattr(supervisor, "_CRASH_LOOP_SECONDS", 0)
    looping = service("echo no peer; exit 4", restart="always", healthcheck=check("false"))
    with pytest.raises(ServiceError, match=r"code 4 .* restarted 3 times") as raised:
        Compose({"services": {"looping": looping}}, labels=labels)
    assert raised.value.message.count("no peer") == 4


@pytest.mark.backends("container")
def test_an_optional_service_may_fail_and_input_can_stay_open(labels):
    project = {
        "extra": service("exit 1"),
        "cat": service(
            "cat",
            stdin_open=True,
            depends_on=needs("completed_successfully", "extra", required=False),
        ),
        "shell": service("test -t 0 && cat", tty=True),
    }
    with pytest.warns(SandroomWarning, match="runs without extra"):
        services = Compose({"services": project}, labels=labels)
    with services:
        for name in ("cat", "shell"):
            services[name].attach("entrypoint").write("heard\n")
        eventually(lambda: all("heard" in services.logs(name) for name in ("cat", "shell")))
        assert [each.state for each in services.ps()] == ["exited", "running", "running"]


@pytest.mark.backends("container", "remote")
def test_only_the_caller_opens_a_way_out_and_a_close_goes_in_order(servers, labels):
    server = servers.start()

    def reporting(name):
        report = f"curl -s {server.url}/{name}; exit"
        return f"trap '{report}' TERM; touch /tmp/up; {IDLE}"

    common = {"stop_grace_period": "10m", "healthcheck": check("test -e /tmp/up")}
    project = {
        "db": service(reporting("db"), **common),
        "web": service(reporting("web"), **common, depends_on=["db"]),
        "inside": service(networks=["inner"]),
        "alone": service(network_mode="none"),
    }
    file = {"services": project, "networks": {"inner": {"internal": True}}}
    network = Network(allow=[server.rule])

    def reaching():
        return [name for name, room in services.items() if room.exec(f"curl -fs {server.url}").ok]

    with Compose(file, network=network, labels=labels) as services:
        assert reaching() == ["db", "web"]
        services.set_network(Network())
        assert reaching() == []
        services.set_network(network)
        assert reaching() == ["db", "web"]
        server.requests.clear()
    assert [request.path for request in server.requests] == ["/web", "/db"]

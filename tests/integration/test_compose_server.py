"""Stacks under a tenant's policy, their ports and images, and a server that stops."""

import socket
import warnings

import httpx2
import pytest
from support import eventually, host_processes, make_home, unique_seconds, unused_port
from support.server import Served

import sandroom
from sandroom import (
    Compose,
    ForbiddenError,
    ImageError,
    Limits,
    Network,
    NotFoundError,
    Room,
    RoomLostError,
    SandroomWarning,
    ServiceError,
    TooManyRoomsError,
)
from sandroom.service import wiring

HOST = {"image": "host"}
PAIR = {"services": {"a": HOST, "b": HOST}}


def test_a_stack_is_held_to_its_tenants_policy_as_a_whole(served):
    token = served.token(max_rooms=3, queue=0, allow=(), limits=Limits(memory="256MiB"))
    client, http, stranger = served.client(token), served.http(token), served.http()
    with pytest.raises(ForbiddenError, match=r"Service a: limits\.memory is above"):
        Compose({"services": {"a": HOST | {"mem_limit": "1g"}}}, client=client)
    with pytest.raises(ForbiddenError, match="may not allow"):
        Compose(PAIR, network=Network(allow=["example.com"]), client=client)
    with pytest.raises(ForbiddenError, match="'exec'"):
        Compose(PAIR, client=served.client(served.token(scopes=["rooms"])))
    with pytest.raises(NotFoundError, match="Service b: There is no image"):
        Compose(PAIR, images={"b": "absent"}, client=client)

    with Compose(PAIR, client=client) as services:
        assert (services["b"].enforced.memory, services["b"].state) == (256 << 20, "running")
        with pytest.raises(TooManyRoomsError):
            Compose(PAIR, client=client)
        Room(client=client).close()  # the refused stack holds no place
        path = f"/api/stacks/{services.id}"
        assert [each["name"] for each in http.get(path).json()["services"]] == ["a", "b"]
        assert stranger.get("/api/stacks").json()["items"] == []
        for method, tail in [("GET", ""), ("DELETE", ""), ("POST", "/services/a/stop")]:
            assert stranger.request(method, path + tail).status_code == 404
        services["a"].close()
        assert [each.state for each in services.ps()] == ["closed", "running"]
        services["b"].close()
        assert Compose.stacks(client=client) == []
    events = [event.type for event in services["a"].events() if event.type.startswith("stack.")]
    assert events == ["stack.created", "stack.ready", "stack.closed"]
    Compose(PAIR, client=client).close()


def test_a_port_is_published_on_the_loopback_and_a_tenant_does_not_choose_it(served):
    def publishing(port):
        web = {"command": "python3 -m http.server -b web 8000", "ports": [f"{port}:8000"]}
        return {"services": {"web": HOST | web}}

    def url_of(services):
        return services.ps()[0].ports[8000]

    with warnings.catch_warnings(record=True) as moved:
        warnings.simplefilter("always")
        services = Compose(publishing(port := unused_port()))
    with services:
        if not any("cannot have" in str(each.message) for each in moved):  # another test took it
            assert url_of(services) == f"http://127.0.0.1:{port}"
        eventually(lambda: services["web"].exec("curl -fs web:8000").ok)
        assert httpx2.get(url_of(services), trust_env=False, timeout=60).status_code == 200

    with socket.create_server(("127.0.0.1", 0)) as taken:
        cases = [(taken.getsockname()[1], None), (1023, None), (port, served.client())]
        for wanted, client in cases:
            with pytest.warns(SandroomWarning, match=f"cannot have the host's port {wanted}"):
                Compose(publishing(wanted), client=client).close()


def test_builds_run_side_by_side_and_a_failure_names_its_service(tmp_path, servers):
    waiting = set()

    def meet(request):
        waiting.add(request.path)
        return eventually(lambda: len(waiting) == 2 and b"met", 200)

    server = servers.start(meet)

    def building(command):
        return {"build": {"dockerfile_inline": f"FROM host\nRUN {command}"}}

    project = {name: building(f"curl -fso /tmp/met {server.url}/{name}") for name in "ab"}
    project["a"]["image"] = "shared"
    project["c"] = {"image": "shared"}
    network = Network(allow=[server.rule])
    with Compose({"services": project}, folder=tmp_path, build_network=network) as services:
        assert services["c"].versions().parts["image"] == services["a"].versions().parts["image"]
    with pytest.raises(ImageError, match="Service bad: "):
        Compose({"services": {"bad": building("exit 1")}}, folder=tmp_path)


def with_database(folder, **web):
    """Gives a project whose database notes its stop in `folder`, and the options for it."""

    def trapping(action):
        script = f"trap '{action}' TERM; touch /tmp/up; while :; do sleep 600 & wait; done"
        check = {"test": "test -e /tmp/up", "timeout": "10m", "retries": 100}
        keys = {"command": ["sh", "-c", script], "healthcheck": check, "stop_grace_period": "1h"}
        return HOST | keys

    folder.mkdir()
    folder.chmod(0o777)
    database = trapping("touch /data/stopped; exit") | {"volumes": [f"{folder}:/data"]}
    needs = {"depends_on": {"db": {"condition": "service_healthy"}}}
    project = {"services": {"db": database, "web": trapping("exit") | needs | web}}
    return project, {"folder": folder, "write_paths": [folder]}


def test_a_server_stops_its_stacks_in_order_and_reports_them_as_lost(tmp_path):
    env = {"SANDROOM_HOME": make_home(tmp_path / "home")}
    project, options = with_database(tmp_path / "data")
    with Served("--save", 200, env=env) as first:
        token = first.token(host_access=True)
        services = Compose(project, client=first.client(token), **options)
        first.stop()
        assert first.logged("stacks.lost")[0]["stacks"] == [services.id]
    assert (tmp_path / "data/stopped").exists()
    with Served(env=env) as second:
        client = second.client(token)
        assert client.rooms() == []
        with pytest.raises(RoomLostError, match="stack has ended"):
            Compose.connect(services.id, client=client)
        with pytest.raises(RoomLostError):
            Room.connect(services["web"].id, client=client)


def test_a_process_that_ends_and_a_start_that_fails_stop_a_database_in_order(tmp_path, restart):
    project, options = with_database(tmp_path / "ends")
    Compose(project, **options)
    restart()
    assert (tmp_path / "ends/stopped").exists()

    project, options = with_database(tmp_path / "fails", command="false")
    with pytest.raises(ServiceError, match="web exited"):
        Compose(project, **options)
    assert (tmp_path / "fails/stopped").exists()


def test_no_grace_period_keeps_a_process_from_ending(tmp_path, restart, monkeypatch):
    monkeypatch.setattr(wiring, "_STACKS_STOP_SECONDS", 0.1)
    deaf = ["sh", "-c", f"trap '' TERM; touch /tmp/up; exec sleep {(marker := unique_seconds())}"]
    project, options = with_database(tmp_path / "data", command=deaf)
    Compose(project, **options)
    restart()
    eventually(lambda: not host_processes(marker))


def test_a_stacks_lease_is_renewed_by_each_handle_and_lapses_without_one(served):
    token = served.token()
    client = served.client(token)
    with sandroom.connect(served.url, token) as leaving:
        held = Compose(PAIR, client=leaving, lease="1h")
        Compose(PAIR, client=leaving, lease=1)
    eventually(lambda: [stack.id for stack in Compose.stacks(client=client)] == [held.id])
    with Compose.connect(held.id, client=client) as services:
        assert client._remote()._leases._timers.keys() == {room.id for room in services.values()}

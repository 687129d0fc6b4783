"""Nodes and gateways as processes on loopback, with a real PostgreSQL and bucket."""

import asyncio
import os
import re
import shutil
import signal
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import httpx2
import pytest
from e2b import Sandbox
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from support import cli, eventually, make_home, unused_port
from support.e2b import start_echo
from support.server import Served, localhost_names
from support.services import Postgres, Seaweed

import sandroom
from sandroom import Compose, Database, Mount, Network, Room, Secret
from sandroom.api.settings import Settings
from sandroom.api.tenants import SCOPES, TenantPolicy
from sandroom.cluster import placement
from sandroom.cluster.membership import Membership
from sandroom.cluster.status import Status, run_of
from sandroom.cluster.tls import cluster_tls
from sandroom.service.wiring import Wiring
from sandroom.store.access import Access
from sandroom.store.backends import open_store
from sandroom.store.nodes import NodeRegistry

KEY = "a made-up key of thirty-two or more characters"
PAIR = {"services": {name: {"image": "host", "command": "sleep infinity"} for name in "ab"}}


class Cluster(ExitStack):
    """Two gateways, and places for three nodes, of which two are started."""

    def __init__(self, postgres, seaweed, folder):
        super().__init__()
        self.postgres, self._folder = postgres, folder
        self.env = {"SANDROOM_STORE": postgres.database(), "SANDROOM_CLUSTER_KEY": KEY}
        self._bucket = {"SANDROOM_BUCKET": seaweed.bucket(), **seaweed.keys}
        self.access = Access(open_store(Settings(store=self.env["SANDROOM_STORE"])))
        self.ports, first = [unused_port() for _ in range(3)], unused_port()
        self._previews = ["--preview-url", f"http://*.localhost:{first}"]
        self.nodes = {}
        self.gateways = [self.start_gateway(first), self.start_gateway()]
        self.fill()

    def start_gateway(self, port=None):
        nodes = [word for each in self.ports for word in ("--node", f"127.0.0.1:{each}")]
        gateway = Served(*nodes, *self._previews, port=port, env=self.env, role="gateway")
        return self.enter_context(gateway)

    def start_node(self, port, home=None, *, has_bucket=True):
        """By default, with nothing of an earlier one's disk."""
        home = home or make_home(self._folder / os.urandom(4).hex())
        env = self.env | {"SANDROOM_HOME": home, "SANDROOM_MAX_ROOMS": 20, "SANDROOM_POOL": 0}
        env |= {"SANDROOM_RUNSC": "absent"} | (self._bucket if has_bucket else {})
        health = unused_port()
        flags = ["--health-port", health, "--save", 120, *self._previews]
        node = Served(*flags, port=port, env=env, role="node")
        node.health = f"http://127.0.0.1:{health}"
        self.nodes[node.logged("listening")[0]["run"]] = self.enter_context(node)
        self.callback(node.process.send_signal, signal.SIGCONT)
        return node

    def fill(self):
        self.nodes = {run: n for run, n in self.nodes.items() if n.process.poll() is None}
        free = [port for port in self.ports if port not in [n.port for n in self.nodes.values()]]
        for port in free[: 2 - len(self.nodes)]:
            self.start_node(port)
        for gateway in self.gateways:
            http = gateway.http("")
            eventually(lambda: http.get("/api").json()["nodes"] == 2, 60)  # noqa: B023

    def token(self, scopes=SCOPES, **policy):
        self.access.change_policy(
            tenant := f"t{os.urandom(4).hex()}", lambda _: TenantPolicy(**policy)
        )
        return self.access.create_token(tenant, scopes)

    def clients(self, **policy):
        """Of one new tenant, at each gateway."""
        token = self.token(**policy)
        return [gateway.client(token) for gateway in self.gateways]

    def node_of(self, room):
        return self.nodes[run_of(room.id)]


@pytest.fixture(scope="module")
def running(enforced, tmp_path_factory):
    folder = tmp_path_factory.mktemp("c")
    with (
        Postgres() as postgres,
        Seaweed() as seaweed,
        Cluster(postgres, seaweed, folder) as cluster,
    ):
        yield cluster
        for served in (*cluster.gateways, *cluster.nodes.values()):
            assert not served.logged("failure")


@pytest.fixture
def cluster(running):
    running.fill()
    return running


def on_each_node(client, stack):
    rooms = {}
    while len(rooms) < 2:
        room = stack.enter_context(Room(client=client))
        rooms.setdefault(run_of(room.id), room)
    return list(rooms.values())


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def test_rooms_spread_over_nodes_and_either_gateway_reaches_them(cluster, stack):
    first, second = cluster.clients()
    rooms = on_each_node(first, stack)
    for room in rooms:
        room.run(f"name = {room.id!r}")
        assert Room.connect(room.id, client=second).run("name").value == room.id
    assert {room.id for room in rooms} <= {info.id for info in second.rooms()}
    with pytest.raises(sandroom.NotFoundError):
        Room.connect(rooms[0].id, client=cluster.clients()[0])
    for unknown in ("rm-" + "0" * 28, "nonsense"):
        with pytest.raises(sandroom.NotFoundError):
            Room.connect(unknown, client=second)
    with pytest.raises(sandroom.WallUnavailableError, match="runsc"):
        Room(wall="gvisor", client=first)


def test_streams_functions_and_cancelling_pass_through(cluster):
    async def later(number):
        return number + 1

    client, _ = cluster.clients()
    with Room(client=client, functions={"twice": lambda n: 2 * n}) as room:
        heard = []
        assert room.exec("host twice 21", on_stdout=heard.append).stdout == "".join(heard) == "42\n"
        room.write_file("large", data := os.urandom(9 << 20))
        assert room.read_file("large") == data

        def give_up(_):
            raise KeyError

        with pytest.raises(KeyError):
            room.exec("echo; exec sleep 600", on_stdout=give_up, timeout=600)
        eventually(lambda: "sleep" not in room.exec("cat /proc/[0-9]*/comm").stdout)
    with Room(client=client, wall="isolate", functions={"later": later}) as room:
        assert room.run("await host.later(1).then((n) => n * 21)").value == 42


def test_a_tenants_cap_holds_across_nodes_and_gateways(cluster):
    clients = cluster.clients(max_rooms=3, queue=0)

    def try_one(number):
        try:
            return Room(client=clients[number % 2])
        except sandroom.TooManyRoomsError:
            return None

    with ThreadPoolExecutor(10) as threads:
        rooms = [*filter(None, threads.map(try_one, range(10)))]
    assert len(rooms) == 3
    for number in range(6):  # a place is free, on any node, as soon as close has returned
        rooms.pop(0).close()
        rooms.append(try_one(number))
        assert rooms[-1] and not try_one(number)
    for room in rooms:
        room.close()


def test_stacks_take_turns_under_a_cap_and_each_is_on_one_node(cluster):
    clients = cluster.clients(max_rooms=3, queue_seconds=600)

    def run_one(number):
        with Compose(PAIR, client=clients[number % 2]) as services:
            other = clients[1 - number % 2]
            assert services.id in [info.id for info in Compose.stacks(client=other)]
            assert Compose.connect(services.id, client=other)["a"].exec("getent hosts b").ok
            assert {run_of(room.id) for room in services.values()} == {run_of(services.id)}

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(run_one, range(4)))


def test_a_gateway_passes_renewals_on_and_makes_none_itself(cluster):
    token = cluster.token()
    gateway, other = cluster.gateways[:2]
    with sandroom.connect(gateway.url, token) as leaving:
        held = Room(client=leaving, lease="1h")
        Compose(PAIR, client=leaving, lease=4)
    client = other.client(token)
    eventually(lambda: [room.id for room in client.rooms()] == [held.id])
    assert other.http(token).put(f"/api/rooms/{held.id}/lease").is_success
    Room.connect(held.id, client=client).close()


def test_a_request_waits_for_a_place_on_another_node(cluster):
    token = cluster.token(max_rooms=1, queue_seconds=200)
    first, second = (gateway.client(token) for gateway in cluster.gateways)
    http = cluster.gateways[1].http(token)
    with ThreadPoolExecutor() as threads:
        with Room(client=first):
            waiting = threads.submit(Room, client=second)
            eventually(lambda: re.search(r"(?m)^sandroom_queued\S* 1", http.get("/metrics").text))
            assert not waiting.done()
        with waiting.result() as room:
            assert room.events(type="room.queued")


def test_waiting_or_cancelled_requests_hold_no_place(tmp_path):
    async def main():
        wiring = Wiring(Settings(home=str(tmp_path), max_rooms=1))
        here, node_registry = (
            Membership(1, wiring.store, wiring.usage),
            NodeRegistry(wiring.store.sql),
        )
        policy = TenantPolicy(max_rooms=1, queue_seconds=60)
        await here.join("here")
        node_registry.join("there", "there")
        assert node_registry.claim("there", "full", 1, 1)
        waiting = asyncio.create_task(here.enter("full", policy))
        await asyncio.sleep(0.3)
        await asyncio.wait_for(here.enter("other", policy), 30)  # the node's only place
        waiting.cancel()
        late = asyncio.create_task(here.enter("other", policy))
        await asyncio.sleep(0.01)
        here.leave("other")
        late.cancel()  # just as it is let in
        await asyncio.wait([waiting, late])
        await here.enter("other", policy)
        assert not node_registry.claim("there", "other", 1, 1)
        await here.deregister()
        await wiring.close()

    asyncio.run(main())


def test_an_idempotency_key_holds_across_gateways(cluster):
    token = cluster.token()
    https = [gateway.http(token) for gateway in cluster.gateways]
    for key in map(str, range(4)):
        made = [h.post("/api/rooms", headers={"Idempotency-Key": key}).json() for h in https]
        assert made[0]["id"] == made[1]["id"]
        path, body = f"/api/rooms/{made[0]['id']}", {"command": "echo >> n; wc -l < n"}
        for http in https:
            done = http.post(f"{path}/exec", json=body, headers={"Idempotency-Key": f"x{key}"})
            assert done.json()["stdout"] == "1\n"
        assert len(https[1].get("/api/rooms").json()["items"]) == 1
        https[0].delete(path)


def test_a_room_goes_to_its_databases_node(cluster):
    client, _ = cluster.clients()
    with Database(client=client) as database:
        for _ in range(3):
            with Room(client=client, databases={"URL": database}) as room:
                assert room.exec("psql -Atc 'SELECT 42' $URL").stdout == "42\n"


def test_mcp_keeps_its_workbench_through_either_gateway(cluster):
    headers = {"Authorization": f"Bearer {cluster.token()}"}

    async def run(gateway, code):
        async with (
            httpx2.AsyncClient(headers=headers, trust_env=False, timeout=60) as http,
            Client(streamable_http_client(f"{gateway.url}/mcp", http_client=http)) as client,
        ):
            return (await client.call_tool("run_code", {"code": code})).content[0].text

    asyncio.run(run(cluster.gateways[0], "n = 0"))
    counts = [asyncio.run(run(gateway, "n += 1; n")) for gateway in cluster.gateways * 2]
    assert counts == ["1", "2", "3", "4"]


def test_e2bs_sdk_works_through_either_gateway(cluster, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    key = {"api_key": cluster.token(allow=(), registries=False), "domain": "e2b.invalid"}
    first, second = ({"api_url": g.url, "sandbox_url": g.url} | key for g in cluster.gateways)
    made = Sandbox.create(**first)
    made.files.write("note", "hello")
    found = start_echo(Sandbox.connect(made.sandbox_id, **second))
    assert found.commands.run("cat note").stdout == "hello"
    http, signed = cluster.gateways[1].http(""), httpx2.URL(found.download_url("note"))
    assert http.get("/", headers={"Host": found.get_host(8000)}).is_success
    for named in ({}, {"Host": found.get_host(49983)}):
        assert http.get(signed, headers=named).text == "hello"
        assert http.get(signed.copy_set_param("path", "echo.py"), headers=named).status_code == 401
    api = {"Host": "api.localhost", "X-API-Key": key["api_key"]}
    assert http.get("/v2/sandboxes", headers=api).json()[0]["sandboxID"] == made.sandbox_id
    assert found.pause(mode="filesystem") and made.connect().get_metrics()
    assert made.kill()


def test_an_async_rooms_state_follows_what_another_gateway_does(cluster):
    near, far = cluster.clients()

    async def scenario():
        async with sandroom.AsyncRoom(client=near) as room:
            other = Room.connect(room.id, client=far)
            for change, state in ((other.sleep, "sleeping"), (other.close, "closed")):
                change()
                eventually(lambda: room.state == state)  # noqa: B023

    asyncio.run(scenario())


def test_a_preview_is_routed_and_leads_nowhere_else(cluster):
    token = cluster.token()
    http = cluster.gateways[0].http("")
    with Room(client=cluster.gateways[1].client(token)) as room, localhost_names():
        room.write_file("page", data := os.urandom(3 << 20))
        room.exec("python -m http.server 8000 & until curl -s localhost:8000; do sleep .05; done")
        url = room.expose(8000)
        assert http.get(f"{url}/page").content == data
        token_id = cluster.access.look_up(token)[0].id  # all that a node asks of a gateway
        for port, status in ((8000, 401), (8001, 404)):
            origin = url.partition("/~")[0].replace("8000-", f"{port}-")
            reply = http.get(f"{origin}/api/rooms", headers={"Authorization": f"Bearer {token_id}"})
            assert reply.status_code == status
        assert cluster.gateways[0].http(token_id).get("/api/rooms").status_code == 401


def test_nodes_and_gateways_accept_only_each_other(cluster):
    def asks(context):
        address = ("127.0.0.1", next(iter(cluster.nodes.values())).port)
        try:
            with socket.create_connection(address) as raw, context.wrap_socket(raw) as tls:
                tls.sendall(b"GET /cluster/status HTTP/1.1\r\nHost: localhost\r\n\r\n")
                return b" 200 " in tls.recv(100)
        except OSError:
            return False

    assert asks(cluster_tls(Settings(cluster_key=KEY), serves=False))
    stranger = cluster_tls(Settings(cluster_key=KEY + "!"), serves=False)
    assert not asks(stranger)  # it refuses the node
    stranger.verify_mode = ssl.CERT_NONE
    assert not asks(stranger)  # and the node refuses it
    assert not asks(ssl._create_unverified_context())


def test_a_revoked_token_stops_everywhere(cluster):
    token = cluster.token()
    http = cluster.gateways[1].http(token)
    assert http.post("/api/run", json={"code": "1"}).json()["value"] == 1
    cluster.access.revoke(token)
    eventually(lambda: http.get("/api/rooms").status_code == 401)


def test_a_killed_nodes_rooms_are_lost_and_the_rest_goes_on(cluster, stack):
    client, other = cluster.clients(max_rooms=30)
    doomed, spared = on_each_node(client, stack)
    with Room(client=client) as closed:
        closed.exec("true")
    started = len(client.rooms()) + 1
    waiting = doomed.spawn("sleep 600")
    with ThreadPoolExecutor() as threads:
        under_way = threads.submit(waiting.wait)
        cluster.node_of(doomed).process.kill()
        with Room(client=other) as fresh:  # before any gateway knows
            assert run_of(fresh.id) == run_of(spared.id)
        assert isinstance(under_way.exception(60), sandroom.RoomLostError)
    for each in (client, other):
        with pytest.raises(sandroom.RoomLostError):
            Room.connect(doomed.id, client=each)
    assert spared.exec("true").ok and doomed.events()[-1].type == "room.lost"
    assert {run_of(info.id) for info in other.rooms()} == {run_of(spared.id)}
    assert sum(row.rooms for row in client.usage()) == started + 1
    assert closed.events()[-1].type == "room.closed"


def test_a_node_that_was_given_up_does_not_come_back(cluster, stack):
    client, _ = cluster.clients()
    node = cluster.node_of(room := stack.enter_context(Room(client=client)))
    node.process.send_signal(signal.SIGSTOP)
    with pytest.raises(sandroom.RoomLostError):
        room.exec("true")
    node.process.send_signal(signal.SIGCONT)
    assert node.process.wait(60) == 1 and node.logged("node.fenced")
    assert room.state == "closed"


def on_node(run, make, stack):
    """Makes rooms until one is on that node."""
    with ExitStack() as others:
        while run_of((made := make()).id) != run:
            others.callback(made.close)
    stack.callback(made.close)
    return made


def test_a_draining_node_hands_its_rooms_over(cluster, stack, servers, tmp_path):
    client, other = cluster.clients(host_access=True)
    api, value = servers.start(), "real-value-0123456789"
    (project := tmp_path / "project").mkdir()
    database = stack.enter_context(Database(client=client))
    database.execute("CREATE TABLE t AS SELECT 42 AS n")
    node, run = cluster.node_of(database), run_of(database.id)
    doors = {
        "databases": {"URL": database},
        "network": Network([api.rule]),
        "secrets": {"TOKEN": Secret(value, [api.rule])},
        "functions": {"twice": lambda n: 2 * n},
        "mounts": [Mount(project, "/project", copy_on_write=True)],
    }
    idle = stack.enter_context(Room(client=client, **doors))
    idle.exec("echo idle > note; touch /project/new")
    url = idle.expose(8000)
    kept = on_node(run, lambda: Room(client=client, keep=True), stack)
    kept.write_file("note", "kept")
    kept.sleep(to_disk=True)
    busy = on_node(run, lambda: Room(client=client, storage="disk"), stack)
    busy.run("x = 42")
    services = on_node(run, lambda: Compose(PAIR, client=client), stack)
    records = shutil.copytree(f"{node.home}/depot/rooms", tmp_path / "records")
    folders = shutil.copytree(f"{node.home}/rooms", tmp_path / "folders")

    http = node.http("", base_url=node.health)
    assert http.get("/health").status_code == 200
    node.process.terminate()
    eventually(lambda: http.get("/health").status_code == 503)
    assert http.get("/live").status_code == 200
    assert run_of(stack.enter_context(Room(client=client)).id) != run
    count = 0
    while len(node.logged("room.handed_over")) < 3:  # calls go on while their room moves
        assert database.execute("UPDATE t SET n = n + 1").rowcount == 1
        count += 1
        time.sleep(0.1)
    done = idle.exec(
        f'cat note; psql -Atc "TABLE t" $URL; host twice 4; curl -H X:$TOKEN {api.url}'
    )
    assert done.stdout.split()[:3] == ["idle", str(42 + count), "8"]
    assert api.requests[0].headers["X"] == value
    assert [change.path for change in idle.changes().files] == ["new"]
    next(iter(idle.spawn("python -um http.server 8000")))
    with localhost_names():
        assert cluster.gateways[0].http("").get(f"{url}/note").text == "idle\n"

    # A container would lose its variables, so it moves only when the draining ends.
    assert busy.run("open('note', 'w').write('busy'); x").value == 42
    assert [each.state for each in services.ps()] == ["running", "running"]
    node.process.terminate()
    assert node.process.wait(60) == 0 and not node.logged("failure"), node.log[-5000:]
    for call in (services.ps, lambda: services["b"].exec("true")):  # a stack cannot move
        with pytest.raises(sandroom.RoomLostError):
            call()
    assert busy.run("1").state_lost and busy.read_file("note") == b"busy"
    assert Room.connect(kept.id, client=other).read_file("note") == b"kept"
    assert {idle.id, kept.id, busy.id} <= {info.id for info in other.rooms()}
    assert "room.lost" not in [event.type for event in idle.events()]

    # As if the node had died before it removed its own copy.
    shutil.copytree(records, f"{node.home}/depot/rooms", dirs_exist_ok=True)
    shutil.copytree(folders, f"{node.home}/rooms", dirs_exist_ok=True)
    cluster.start_node(node.port, node.home)
    assert not os.listdir(f"{node.home}/rooms") and kept.read_file("note") == b"kept"
    kept.close()
    assert kept.state == "closed"


def test_a_kept_room_is_found_after_its_node_restarts(cluster, stack):
    client, _ = cluster.clients()
    node = cluster.node_of(room := Room(client=client, keep=True, functions={"one": lambda: 1}))
    room.write_file("note", "kept")
    node.process.kill()
    node.process.wait()
    with pytest.raises(sandroom.UnavailableError, match="same SANDROOM_HOME"):
        room.exec("true")
    again = cluster.start_node(node.port, node.home, has_bucket=False)
    assert room.exec("cat note; host one").stdout == "kept1\n"
    with pytest.raises(sandroom.UnsupportedError, match="SANDROOM_BUCKET"):
        room.snapshot()
    room.close()
    again.stop()


def test_rooms_outlive_a_killed_gateway(cluster, stack):
    client, _ = cluster.clients()
    room = stack.enter_context(Room(client=client, functions={"one": lambda: 1}))
    room.run("x = 41")
    (killed := cluster.gateways[0]).process.kill()
    killed.process.wait()
    cluster.gateways[0] = cluster.start_gateway(killed.port)
    assert room.run("x + host.one()").value == 42


def test_while_the_database_is_down_rooms_go_on_and_new_ones_are_refused(cluster, stack):
    client, _ = cluster.clients()
    room, closing = (stack.enter_context(Room(client=client)) for _ in range(2))
    cluster.postgres.stop()
    try:
        with pytest.raises(sandroom.UnavailableError, match="database cannot be reached"):
            Room(client=client)
        assert room.exec("sleep 2; echo on").stdout == "on\n"  # past the time a token is cached
        assert room.exec("echo during").ok
        closing.close()
        refused = cluster.gateways[0].http("sr_" + "0" * 48).get("/api/rooms")
        assert refused.status_code == 503 and cluster.postgres.password not in refused.text
    finally:
        cluster.postgres.start()
    http = cluster.gateways[1].http(cluster.token())
    eventually(lambda: all(http.post("/api/run", json={"code": "1"}).is_success for _ in range(4)))
    assert room.exec("true").ok and "echo during" in str(room.events())
    assert closing.events()[-1].type == "room.closed"


def test_placement_goes_by_wall_then_space_and_cached_image():
    def peer(run, taken, walls=("container",), cached=()):
        shown = {"max_rooms": 100, "taken": taken, "walls": walls, "cached": frozenset(cached)}
        status = Status(run=run, name=run, draining=False, wall="container", **shown)
        return SimpleNamespace(run=run, status=status, placed=0)

    def best(*peers, wall=None, image="wanted"):
        return placement.ranked(peers, wall, image)[0].run

    assert best(peer("a", 50), peer("b", 10)) == "b"
    assert best(peer("a", 99, ["gvisor"]), peer("b", 0), wall="gvisor") == "a"
    assert best(peer("a", 30, cached=["wanted"]), peer("b", 10)) == "a"
    assert best(peer("a", 60, cached=["wanted"]), peer("b", 10)) == "b"
    assert best(peer("a", 100, cached=["wanted"]), peer("b", 99)) == "b"


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("node --port 0 --health-port 0", "SANDROOM_CLUSTER_KEY"),
        ("gateway", "--selector or --node"),
        ("gateway --node nonsense", "HOST:PORT"),
        ("gateway --selector a=b", "service account"),
    ],
)
def test_a_wrong_start_says_why(command, cause):
    env = {name: value for name, value in os.environ.items() if "KUBERNETES" not in name}
    done = cli(*command.split(), env=env)
    assert done.returncode == 125 and cause in done.stderr

"""The chart in a real cluster. conftest.py runs the conformance suite through it first."""

import json
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from subprocess import PIPE, Popen

import httpx2
import pytest
from support import PROJECT, cli, eventually
from support.kube.cluster import FIRST_ID, until
from support.kube.release import PREVIEWS

import sandroom
from sandroom import Room
from sandroom.cluster.status import run_of

pytestmark = [pytest.mark.backends("cluster"), pytest.mark.runs_last]


@pytest.fixture
def kube(backends, request):
    failures, release = request.session.testsfailed, backends.server
    release.settle()
    yield release
    if request.session.testsfailed > failures:
        print(release.diagnosis())


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def on_each_node(kube, stack, count=2, client=None):
    """Pod: its only room of these."""
    rooms = {}
    with ExitStack() as others:
        while len(rooms) < count:
            room = Room(client=client)
            is_first = rooms.setdefault(run_of(room.id), room) is room
            (stack if is_first else others).enter_context(room)
    return {kube.node_of(room): room for room in rooms.values()}


def close_all(client):
    """Or a node that is replaced would wait for them, or hand them over."""
    for info in client.rooms():
        with suppress(sandroom.RoomClosedError, sandroom.RoomLostError):
            Room.connect(info.id, client=client).close()


def test_the_cluster_is_kept_from_the_machine(kube):
    assert Path(f"/proc/{kube.pid}").stat().st_uid == FIRST_ID
    assert kube.attempt("test", "-w", "/proc/sys/kernel/panic").returncode == 1
    links = json.loads(kube.run("ip", "-json", "link"))
    up = {link["ifname"] for link in links if "UP" in link["flags"] and "master" not in link}
    assert up == {"lo", "pods"}


def test_a_cluster_ends_with_the_process_that_started_it():
    program = "from support.kube.cluster import Cluster; (it := Cluster()).start()\n"
    program += "print(it.pid, *it.cgroups); input()"
    command = [sys.executable, "-uc", program]
    with Popen(command, stdin=PIPE, stdout=PIPE, text=True, cwd=PROJECT / "tests") as owner:
        pid, *cgroups = owner.stdout.readline().split()
        parts = [f"/proc/{pid}", *cgroups]
        assert all(map(os.path.exists, parts))
        owner.kill()
    eventually(lambda: not any(map(os.path.exists, parts)), 120)


def test_pods_have_no_more_than_the_chart_says(kube):
    status = "grep -E '^(CapBnd|NoNewPrivs)' /proc/$(pgrep -ox sandroom)/status"
    for pod, capabilities in (("sandroom-node-0", 0xCB), ("deploy/sandroom-gateway", 0)):
        seen = kube.run("kubectl", "exec", pod, "--", "sh", "-c", status).split()
        assert (int(seen[1], 16), seen[3]) == (capabilities, "1")
    account = "--as=system:serviceaccount:default:sandroom-gateway"
    for action, answer in (("list pods", "yes"), ("delete pods", "no"), ("get secrets", "no")):
        asked = kube.attempt("kubectl", "auth", "can-i", account, *action.split())
        assert asked.stdout.strip() == answer


def test_the_api_server_accepts_every_option(kube):
    options = """
        existingSecret=logins existingKeys=keys node.autoscaling.enabled=true
        gateway.autoscaling.enabled=true gateway.tlsSecret=tls gateway.origins={https://a.example}
        ingress.host=rooms.example ingress.tlsSecret=tls image.pullSecrets={pull}
        node.wall=microvm node.kvmResource=example.com/kvm node.env[0].name=A
        node.volumeClaim.accessModes={ReadWriteOnce} node.volumeClaim.resources.requests.storage=1Gi
    """
    manifest = kube.helm("template", *(f"--set={each}" for each in options.split()), name="all")
    made = kube.run("kubectl", "create", "--dry-run=server", "-oname", "-f-", input=manifest)
    kinds = [line.partition("/")[0].partition(".")[0] for line in made.split()]
    assert kinds.count("horizontalpodautoscaler") == kinds.count("networkpolicy") == 2
    assert "ingress" in kinds and "secret" not in kinds and f'"*.{PREVIEWS}"' in manifest
    role = "--set=node.serviceAccountName=rooms,bucket=s3://rooms,accessKeyId=,secretAccessKey="
    manifest = kube.helm("template", role, name="role")
    kube.run("kubectl", "create", "--dry-run=server", "-f-", input=manifest)
    assert 'serviceAccountName: "rooms"' in manifest and "AWS_" not in manifest
    for mistake, words in [
        ("node.replica=3", "replica"),
        ("node.wall=vm", "gvisor"),
        ("node.wall=microvm", "kvmResource"),
        ("store=", "PostgreSQL URL"),
    ]:
        with pytest.raises(AssertionError, match=words):
            kube.helm("template", f"--set={mistake}")


def test_verify(kube):
    done = cli("verify", "--json", "--url", kube.url, "--wall", "container", "--samples", 2)
    assert done.returncode == 0, done.stdout + done.stderr
    checks = json.loads(done.stdout)["walls"]["container"]["checks"]
    verified = {check["id"] for check in checks if check["status"] == "verified"}
    assert {"limits.memory", "wall.privilege", "wall.syscalls", "restore.state"} <= verified


def test_gvisor_runs_in_a_pod(kube):
    with Room(wall="gvisor") as room:
        assert room.enforced.wall == "gvisor" and room.run("6 * 7").value == 42


def test_a_preview(kube, room):
    room.write_file("page", data := os.urandom(1 << 20))
    next(iter(room.spawn(["python", "-m", "http.server", "8000"])))
    url = httpx2.URL(room.expose(8000))
    assert url.host.endswith(PREVIEWS)
    page = f"{kube.url}{url.path}/page"
    assert httpx2.get(page, headers={"Host": url.host}, trust_env=False, timeout=60).content == data


class Load:
    """Clients that make a room, save it and close it, and note what was acknowledged."""

    def __init__(self, clients):
        self.snapshots, self.closed, self.tried = {}, [], []
        self._stopping, self._threads = threading.Event(), ThreadPoolExecutor()
        self._work = [self._threads.submit(self._loop, client) for client in clients]

    def _loop(self, client):
        lost = (sandroom.RoomLostError, sandroom.ConnectionLostError, sandroom.UnavailableError)
        while not self._stopping.wait(0.2):
            with suppress(*lost):
                self.tried.append(None)
                with Room(client=client) as room:
                    room.write_file("mine", room.id)
                    self.snapshots[room.id] = room.snapshot()
                self.closed.append(room)

    def go_on(self):
        """For a few more rooms."""
        enough = len(self.closed) + 4
        eventually(lambda: len(self.closed) >= enough or any(w.done() for w in self._work), 240)

    def stop(self):
        self._stopping.set()
        for work in self._work:
            work.result()


def test_a_node_and_a_gateway_are_killed_under_load(kube, stack):
    kube.sandroom("tenant", "set", "load", "--max-snapshots=9999")
    token = kube.new_token("load")
    (doomed_gateway, first), (_, second) = kube.gateway_urls().items()
    clients = [stack.enter_context(sandroom.connect(url, token)) for url in (first, second)]
    stack.callback(close_all, clients[1])
    watcher = stack.enter_context(sandroom.connect(first, kube.token))
    survivor = stack.enter_context(sandroom.connect(second, kube.token))
    rooms = on_each_node(kube, stack, client=watcher)
    doomed, spared = rooms["sandroom-node-0"], rooms["sandroom-node-1"]
    doomed.write_file("mine", doomed.id)
    saved = doomed.snapshot()
    spared.run("x = 42")

    load = Load(clients)
    try:
        load.go_on()
        closed_before = list(load.closed)
        kube.kill("sandroom-node-0")
        kube.kill(doomed_gateway)
        with pytest.raises(sandroom.RoomLostError):
            Room.connect(doomed.id, client=survivor).exec("true")
        load.go_on()
    finally:
        load.stop()

    kube.settle()
    assert spared.run("x").value == 42  # through the gateway that was killed
    # Closing a room that is already lost returns too.
    closed = [room for room in load.closed if not room.events(type="room.lost")]
    assert closed[: len(closed_before)] == closed_before
    most = len(load.tried) + len(clients)  # a start that the kill cut short is made again
    assert len(closed) <= sum(row.rooms for row in clients[1].usage()) <= most
    owned = [(doomed.id, saved, survivor), *((*it, clients[1]) for it in load.snapshots.items())]
    for name, snapshot, client in owned:
        with Room(snapshot=snapshot, client=client) as restored:
            assert restored.read_file("mine") == name.encode()
            assert run_of(restored.id) != run_of(doomed.id)


def test_scaling_up_and_draining_down(kube, stack):
    keys = kube.get("secret/sandroom-keys")["data"]
    kube.helm("upgrade", "--set=node.replicas=3")
    assert kube.get("secret/sandroom-keys")["data"] == keys
    kube.settle(nodes=3)
    newest = on_each_node(kube, stack, 3)["sandroom-node-2"]
    newest.write_file("note", "from the third")
    process = newest.spawn("sleep 600")  # a move would end it, so the room stays while it runs

    kube.helm("upgrade")
    kube.settle()
    assert "deletionTimestamp" in kube.pods("node")["sandroom-node-2"]["metadata"]
    others = [stack.enter_context(Room()) for _ in range(4)]
    assert run_of(newest.id) not in {run_of(room.id) for room in others}
    assert newest.exec("cat note").stdout == "from the third"
    saved = newest.snapshot()
    process.kill()
    until(lambda: "sandroom-node-2" not in kube.pods("node"))
    assert newest.exec("cat note").stdout == "from the third"
    with Room(snapshot=saved) as restored:  # whose node, and its disk, are gone
        assert restored.read_file("note") == b"from the third"


def test_an_update_to_isolates_alone_meets_the_restricted_standard(kube):
    """It is last, as it leaves no other wall."""
    with sandroom.connect(kube.url, kube.token) as client:
        close_all(client)
    kube.run("kubectl", "label", "ns/default", "pod-security.kubernetes.io/enforce=restricted")
    kube.helm("upgrade", "--set=node.wall=isolate", "--set=node.replicas=1")
    kube.run("kubectl", "rollout", "status", "statefulset/sandroom-node")
    until(lambda: len(kube.pods("node")) == 1)
    kube.settle(nodes=1)
    with Room(wall="isolate") as room:
        assert room.run("6 * 7").value == 42
    with pytest.raises(sandroom.WallUnavailableError):
        Room(wall="container")

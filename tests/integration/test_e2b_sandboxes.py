"""Lifecycle, keys, ceilings and networks, through the real Python SDK."""

import os
import time

import e2b
import pytest
from e2b import Sandbox, SandboxException, SandboxQuery, SandboxState
from support import eventually
from support.e2b import tenant  # noqa: F401
from support.server import access

import sandroom
from sandroom import Limits

pytestmark = pytest.mark.family("e2b")

# ruff: noqa: F811


def left(sandbox):
    return sandbox.get_info().end_at.timestamp() - time.time()


def listed(**query):
    return [info.sandbox_id for info in Sandbox.list(SandboxQuery(**query)).next_items()]


def test_a_life_from_start_to_end(served):
    asked = time.time()
    sandbox = Sandbox.create(metadata={"job": "a"}, envs={"X": "1"}, memory_mb=256, timeout=100)
    info = sandbox.get_info()
    assert (info.metadata, info.template_id, info.state) == ({"job": "a"}, "base", "running")
    assert info.memory_mb == 256 and sandbox.is_running()
    assert asked + 99 < info.end_at.timestamp() <= time.time() + 100
    assert Sandbox.connect(sandbox.sandbox_id, timeout=10).commands.run("echo $X").stdout == "1\n"
    assert left(sandbox) > 50 and left(sandbox.connect(timeout=200)) > 150
    assert sandbox.get_info(api_headers={"E2b-Sandbox-Id": sandbox.sandbox_id}).state == "running"
    sandbox.files.write("big", b"x" * (4 << 20))
    assert sandbox.get_metrics()[-1].disk_used >= 4 << 20
    running = sandbox.commands.run("sleep 60", background=True)
    sandbox.set_timeout(1)
    with pytest.raises(e2b.SandboxNotRunningException):
        running.wait()
    assert not sandbox.is_running() and not sandbox.kill()
    with pytest.raises(e2b.SandboxNotFoundException):
        Sandbox.connect(sandbox.sandbox_id)
    assert served.http("").get("/health").json() == {"status": "ok"}


def test_listing(served):
    odd = {"a b&c": "ü=%20+"}
    ids = [Sandbox.create(metadata=m).sandbox_id for m in (odd, {"k": "1"}, odd | {"k": "1"})]
    assert (
        Sandbox.create(idempotency_key="k").sandbox_id
        == Sandbox.create(idempotency_key="k").sandbox_id
    )
    assert Sandbox.kill(listed()[0]) and Sandbox.pause(ids[1])
    with sandroom.Room(client=served.client(os.environ["E2B_API_KEY"])) as room:
        assert listed() == ids[::-1] and not Sandbox.kill(room.id)
    assert listed(metadata=odd) == [ids[2], ids[0]]
    assert listed(metadata={"k": "1"}, state=[SandboxState.PAUSED]) == [ids[1]]
    assert listed(template="other") == []
    for n, name in enumerate(ids):
        assert listed(started_after=Sandbox.get_info(name).started_at) == ids[n:][::-1]
    pages = Sandbox.list(limit=2, order="asc")
    assert [info.sandbox_id for info in pages.next_items()] == ids[:2] and Sandbox.kill(ids[0])
    assert [info.sandbox_id for info in pages.next_items()] == ids[2:] and not pages.has_next


def test_a_pause_keeps_processes_and_outlasts_the_timeout(served):
    sandbox, http = Sandbox.create(), served.http(os.environ["E2B_API_KEY"])
    chatty = sandbox.commands.run("while :; do echo a; sleep 0.001; done", background=True)
    sandbox.set_timeout(6)  # long enough for the pause to come first on a busy machine
    assert sandbox.pause() and not sandbox.pause() and not sandbox.is_running()
    with pytest.raises(e2b.SandboxNotRunningException, match="paused"):
        sandbox.commands.run("true")
    time.sleep(6)
    assert http.get(f"/api/rooms/{sandbox.sandbox_id}").json()["state"] == "sleeping"
    sandbox.connect()
    assert http.get(f"/api/rooms/{sandbox.sandbox_id}").json()["state"] == "running"
    assert [process.pid for process in sandbox.commands.list()] == [chatty.pid]
    assert 250 < left(sandbox) <= 300


def test_a_timeout_can_pause(served):
    sandbox = Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    sandbox.files.write("kept", "yes")
    sandbox.set_timeout(1)
    link = f"/api/rooms/{sandbox.sandbox_id}"
    http = served.http(os.environ["E2B_API_KEY"])
    eventually(lambda: http.get(link).json()["state"] == "sleeping")
    assert sandbox.get_info().state == "paused" and not sandbox.is_running()
    assert sandbox.files.read("kept") == "yes"
    sandbox.pause()
    sandbox.set_paused_retention(1)
    eventually(lambda: not listed())


@pytest.mark.parametrize("how", ["pause", "reboot", "timeout"])
def test_a_pause_without_memory_keeps_only_files(how):
    on_timeout = {"action": "pause", "mode": "filesystem"}
    sandbox = Sandbox.create(lifecycle={"on_timeout": on_timeout})
    sandbox.files.write("kept", "yes", metadata={"a": "1"})
    sandbox.commands.run("sleep 600", background=True, timeout=0).disconnect()
    assert sandbox.pause() and sandbox.connect().connect(on_resume="reboot").commands.list()
    if how == "timeout":
        sandbox.set_timeout(0)
        eventually(lambda: not sandbox.is_running())
    else:
        assert sandbox.pause(mode="filesystem" if how == "pause" else "full")
    sandbox.connect(on_resume="reboot" if how == "reboot" else "restore")
    assert not sandbox.commands.list() and sandbox.files.get_info("kept").metadata == {"a": "1"}
    assert (
        sandbox.commands.run("cat kept /proc/[0-9]*/comm | grep -c sleep; cat kept").stdout
        == "0\nyes"
    )


def test_ranges_of_metrics():
    sandbox = Sandbox.create()
    eventually(lambda: len(sandbox.get_metrics()) > 2)
    early = sandbox.get_metrics()[:2]
    sandbox.files.write("big", b"x" * (4 << 20))
    assert sandbox.get_metrics(end=early[1].timestamp) == early and early[1].mem_used > 0
    later = sandbox.get_metrics(start=early[1].timestamp)
    assert later[0] == early[1] and later[-1].disk_used - early[1].disk_used >= 4 << 20


def test_named_snapshots(tenant):
    sandbox = Sandbox.create()

    def take(name, text):
        sandbox.files.write("note", text)
        return sandbox.create_snapshot(name)

    def named(name):
        return [it.snapshot_id for it in Sandbox.list_snapshots(name=name).next_items()]

    first, tagged, again = take("Mine", "1"), take("mine:v2", "2"), take("mine", "3")
    (full,) = first.names
    assert (first, tagged.snapshot_id) == (again, f"{full}:v2") and full.endswith("/mine")
    assert named("mine") == named(full) == [f"{full}:default", f"{full}:v2"]
    assert named("mine:v2") == [f"{full}:v2"] and named("other/mine") == []
    notes = [Sandbox.create(name).files.read("note") for name in ("mine", tagged.snapshot_id)]
    assert notes == ["3", "2"]
    for wrong in ("base", "other/mine", "a b", "sn-1"):
        with pytest.raises(SandboxException, match="400"):
            sandbox.create_snapshot(wrong)
    key = os.environ["E2B_API_KEY"]
    tenant()
    assert named(full) == [] and not Sandbox.delete_snapshot(tagged.snapshot_id)
    with pytest.raises(SandboxException, match="no image"):
        Sandbox.create(tagged.snapshot_id)
    assert Sandbox.delete_snapshot(first.snapshot_id, api_key=key)
    assert sandbox.list_snapshots().next_items() == [tagged]


def test_snapshots_forks_and_templates(served):
    sandbox = Sandbox.create(metadata={"k": "v"})
    sandbox.files.write("kept", "yes")
    snapshot = sandbox.create_snapshot().snapshot_id
    assert [each.snapshot_id for each in sandbox.list_snapshots().next_items()] == [snapshot]
    for copy in (Sandbox.create(snapshot), *sandbox.fork(count=2)):
        assert copy.commands.run("sudo cat kept; grep -c Sandroom /etc/profile").stdout == "yes1\n"
    assert Sandbox.delete_snapshot(snapshot) and not Sandbox.delete_snapshot(snapshot)

    image = sandroom.Image().run("mkdir -p /opt/bin && ln -s /bin/pwd /opt/bin/where", user="root")
    image = image.env(PATH="/opt/bin:$PATH").workdir("/srv/app")
    image.build("mine", client=served.client(os.environ["E2B_API_KEY"]))
    assert Sandbox.create("mine").commands.run("where").stdout == "/srv/app\n"
    with pytest.raises(SandboxException, match="no image 'absent'"):
        Sandbox.create("absent")


def test_networks(tenant, servers):
    first, second = servers.start(), servers.start()
    tenant(allow=(first.rule, second.rule))

    def reached(sandbox):
        fetch = "python -c 'import sys, urllib.request as u; u.urlopen(sys.argv[1])'"
        script = "; ".join(f"{fetch} {each.url} && echo 1 || echo 0" for each in (first, second))
        return sandbox.commands.run(script).stdout.split()

    assert reached(Sandbox.create()) == ["1", "1"]
    sandbox = Sandbox.create(network={"allow_out": [first.rule], "deny_out": [e2b.ALL_TRAFFIC]})
    assert reached(sandbox) == ["1", "0"]
    sandbox.update_network({"allow_out": [second.rule]})
    assert reached(sandbox) == ["0", "1"]
    assert sandbox.get_info().network == {"allow_out": [second.rule]}
    sandbox.update_network({"allow_internet_access": False})
    assert reached(sandbox) == ["0", "0"]
    for closed in ({"allow_internet_access": False}, {"network": {"deny_out": [e2b.ALL_TRAFFIC]}}):
        assert Sandbox.create(**closed).commands.run("echo $HTTP_PROXY").stdout == "\n"
    with pytest.raises(SandboxException, match="may not allow"):
        Sandbox.create(network={"allow_out": ["other.invalid"]})


def test_ceilings_and_scopes(tenant):
    tenant(limits=Limits(lifetime=50, memory="256MiB"), max_rooms=1, queue=0)
    for too_much in ({"timeout": 51}, {"memory_mb": 512}):
        with pytest.raises(SandboxException, match="ceiling"):
            Sandbox.create(**too_much)
    sandbox = Sandbox.create()
    assert left(sandbox) <= 50 and sandbox.get_info().memory_mb == 256
    with pytest.raises(SandboxException, match="ceiling"):
        sandbox.set_timeout(51)
    with pytest.raises(e2b.RateLimitException):
        Sandbox.create(retries=0)
    tenant(scopes=["rooms", "exec"], allow=("*",))
    with pytest.raises(SandboxException, match="'files' scope"):
        (sandbox := Sandbox.create()).files.list(".")
    assert sandbox.commands.run("echo $HTTP_PROXY").stdout == "\n"


def test_an_access_token_opens_one_sandbox_until_its_key_is_revoked(served, tenant):
    key = os.environ["E2B_API_KEY"]
    sandbox, other = Sandbox.create(api_key=key.replace("sr_", "e2b_")), Sandbox.create()
    token, http = sandbox.traffic_access_token, served.http("")

    def status(room, token, **more):
        headers = {"E2b-Sandbox-Id": room, "X-Access-Token": token, **more}
        return http.get("/files?path=/etc/hostname", headers=headers).status_code

    def spoilt(part):
        return ".".join("0" * len(p) if n == part else p for n, p in enumerate(token.split(".")))

    assert status(sandbox.sandbox_id, token) == 200 and key[3:] not in token
    assert {status(sandbox.sandbox_id, t) for t in ("", key, spoilt(1), spoilt(2))} == {401}
    assert status(other.sandbox_id, token) == 401
    assert served.http(token).get("/api/rooms").status_code == 401
    assert status(sandbox.sandbox_id, token, Host="rebound.invalid") == 403
    assert status(sandbox.sandbox_id, token, Origin="http://other.invalid") == 403

    tenant()
    assert listed() == [] and not Sandbox.kill(sandbox.sandbox_id)
    with pytest.raises(e2b.SandboxNotFoundException):
        Sandbox.connect(sandbox.sandbox_id)

    other.kill()
    sandbox.set_timeout(20)
    ticking = sandbox.commands.run("while :; do echo; sleep 0.1; done", background=True)
    access().revoke(key)
    for call in (ticking.wait, lambda: sandbox.commands.run("true"), sandbox.kill):
        with pytest.raises(e2b.AuthenticationException):
            call()


def test_what_is_not_supported_says_so(served):
    sandbox = Sandbox.create()
    for call in [
        lambda: Sandbox.create(mcp={"name": {}}),
        lambda: Sandbox.create(volume_mounts={"/data": "name"}),
        lambda: Sandbox.create(network={"deny_out": ["192.0.2.1"]}),
        lambda: Sandbox.create(network={"rules": {"a.invalid": [{}]}}),
        lambda: Sandbox.create(network={"https_ports": [443]}),
        lambda: Sandbox.create(network={"dns_servers": ["192.0.2.1"]}),
        lambda: sandbox.create_snapshot(mode="full"),
        lambda: sandbox.pause() and sandbox.connect(on_resume={"memory_mb": 128}),
    ]:
        with pytest.raises(Exception, match="Sandroom does not support"):
            call()
    assert listed() == [sandbox.sandbox_id] and sandbox.list_snapshots().next_items() == []


def test_no_field_is_ignored(served, tenant):
    http, new = served.http(tenant()), {"templateID": "base"}
    defaults = {"secure": True, "newSwitch": False, "newList": [], "network": {"newRule": None}}
    name = http.post("/sandboxes", json=new | defaults).json()["sandboxID"]
    url = f"/sandboxes/{name}"
    for reply, word in [
        (http.post("/sandboxes", json=new | {"gpu": 1}), "gpu"),
        (http.post("/sandboxes", json=new | {"allowInternetAccess": False}), "allowInternetAccess"),
        (http.post("/sandboxes", json=new | {"autoResume": {"policy": "any"}}), "policy"),
        (http.put(f"{url}/network", json={"deny_out": ["0.0.0.0/0"]}), "deny_out"),
        (http.post(f"{url}/fork", json={"memoryMB": 64}), "memoryMB"),
        (http.get("/v2/sandboxes?team=a"), "team"),
        (http.get("/v2/sandboxes?state=stopped"), "state"),
    ]:
        assert reply.is_error and word in reply.json()["message"]
    assert http.get(f"{url}/metrics?start=1&end=2").json() == []
    http.post(f"{url}/pause")
    resumed = http.post(f"{url}/resume", json={"autoPause": True}).json()
    assert resumed["lifecycle"]["onTimeout"] == "pause"
    for route in ("fork", "snapshots"):
        first, again = (
            http.post(f"{url}/{route}", headers={"Idempotency-Key": route}) for _ in "12"
        )
        assert first.status_code == 201 and first.json() == again.json()
    assert len(listed()) == 2
    http.delete(f"/templates/{first.json()['snapshotID']}")

import csv
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import cli, eventually, make_wheel
from websockets.exceptions import ConnectionClosed

import sandroom
from sandroom import ForbiddenError, Limits, Mount, Network, Room
from sandroom.api.operations import table
from sandroom.api.operations.databases import SeedDatabase
from sandroom.api.tenants import SCOPES

pytestmark = pytest.mark.family("server")


def test_a_token_is_printed_alone_stored_hashed_and_revocable(served, home):
    made = cli("token", "create", "--tenant", "Revoked", "--note", "for a test")
    token = made.stdout.removesuffix("\n")
    assert token.isidentifier() and not made.stderr
    http, client = served.http(token), served.client(token)
    assert http.get("/api/rooms").status_code == 200 and client.rooms() == []
    assert not any(token.encode() in path.read_bytes() for path in Path(home, "store").iterdir())
    (listed,) = json.loads(cli("token", "ls", "--tenant", "revoked", "--json").stdout)
    with served.websocket(token) as socket:
        assert cli("token", "revoke", listed["id"]).returncode == 0
        assert http.get("/api/rooms").status_code == 401
        with pytest.raises(sandroom.UnauthorizedError):
            client.rooms()
        with pytest.raises(ConnectionClosed, match="4401"):
            socket.recv(20)
    assert token not in json.dumps(served.logged("call") + served.logged("refused"))
    brief = cli("token", "create", "--tenant", "a", "--expires-in", "1ms").stdout.strip()
    assert served.http(brief).get("/api/rooms").status_code == 401
    assert (
        "Did you mean 'files'" in cli("token", "create", "--tenant", "a", "--scope", "file").stderr
    )


def test_each_operation_needs_its_scope(served):
    with Room(client=served.client(served.token(scopes=["rooms", "files"]))) as room:
        room.write_file("f", "x")
        for call in (lambda: room.exec("true"), room.snapshot, room.events, lambda: room.expose(1)):
            with pytest.raises(ForbiddenError, match="scope"):
                call()
    with pytest.raises(ForbiddenError, match="'doors'"):
        Room(client=served.client(served.token(scopes=["rooms"])), network=Network())
    assert {kind.scope for kind in table.operations()} <= set(SCOPES)


def test_another_tenants_things_do_not_exist(served):
    client, other = served.client(), served.http()
    bodies = {"command": "true", "code": "1", "path": "f", "destination": "g", "target": "t"}
    bodies |= {"rows": 1, "columns": 1, "network": {}, "secret": None, "action": "drop"}
    bodies |= {"lifetime": 1, "sql": "SELECT 1", "data": "", "format": "sql", "snapshot": "x"}
    bodies |= {"paths": ["f"], "entries": [{"path": "f"}]}
    with Room(client=client) as room, sandroom.Database("sqlite", client=client) as database:
        ids = {"room": room.id, "snapshot": room.snapshot().id, "database": database.id}
        ids |= {"process": room.spawn("sleep 60").id, "port": 80, "transfer": "x", "call": "x"}
        ids |= dict.fromkeys(("watch", "name", "changes", "cursor", "connection", "upload"), "x")
        tried = 0
        for kind in table.operations():
            method, link = kind.route.split()
            if any(f"{{{name}}}" in link for name in ("room", "snapshot", "database")):
                own = [name for name in kind.__struct_fields__ if f"{{{name}}}" not in link]
                fields = {name: bodies[name] for name in own if name in bodies}
                if kind.has_raw_body:
                    del fields["data"]  # it is the body
                if kind is SeedDatabase:
                    del fields["columns"]  # names, and not a terminal's width
                where = "json" if method in ("POST", "PUT") and "content" not in link else "params"
                reply = other.request(method, link.format(**ids), **{where: fields})
                assert reply.status_code == 404, (kind.route, reply.text)
                tried += 1
        assert tried > 45 and room.exec("true").ok
        for link in ("rooms", "snapshots", "databases", "events", "usage"):
            assert other.get(f"/api/{link}").json()["items"] == []
        assert other.post("/api/rooms", json={"snapshot": ids["snapshot"]}).status_code == 404
        assert other.post("/api/rooms", json={"databases": {"D": database.id}}).status_code == 404


def test_ceilings_and_walls(served):
    ceilings = Limits(disk="8MiB", timeout=5, lifetime=100, gas=10**6)
    client = served.client(served.token(limits=ceilings, walls=("container", "isolate")))
    with Room(client=client, limits=Limits(lifetime="unlimited")) as room:
        held = room.enforced
        assert (held.disk, held.timeout, held.lifetime, held.output) == (8 << 20, 5, 100, 10 << 20)
        assert not room.exec("head -c 9M /dev/zero > f", timeout="unlimited").ok
        for call in (lambda: room.exec("true", timeout=6), lambda: room.set_lifetime(101)):
            with pytest.raises(ForbiddenError, match="ceiling"):
                call()
        room.set_lifetime(0.1)
        eventually(lambda: room.state == "closed")
    with Room(client=client, wall="isolate") as room:
        assert room.run("for (;;);").stopped_by == "gas"
    with pytest.raises(ForbiddenError, match=r"limits\.disk"):
        Room(client=client, limits=Limits(disk="9MiB"))
    with pytest.raises(ForbiddenError, match=r"limits\.disk"):
        sandroom.Database("sqlite", client=client, limits=Limits(disk="9MiB"))
    only_isolates = served.client(served.token(walls=("isolate",)))
    for make in (Room, lambda client: sandroom.Database("sqlite", client=client)):
        with pytest.raises(ForbiddenError, match="container wall"):
            make(client=only_isolates)


def test_the_host_is_out_of_reach_unless_granted(served, tmp_path, servers):
    server, wheel = servers.start(), make_wheel(tmp_path, "private")
    (tmp_path / "sub").mkdir()
    client = served.client()
    for options in [
        {"mounts": [Mount(tmp_path, "/data")]},
        {"packages": [wheel]},
        *(
            {"network": Network(allow=[rule])}
            for rule in (server.rule, "10.0.0.1", "[::1]", "*:22")
        ),
    ]:
        with pytest.raises(ForbiddenError):
            Room(client=client, **options)
    with Room(client=client, network=Network(allow=["example.com"])) as room:
        with pytest.raises(ForbiddenError):
            room.set_network(Network(allow=[server.rule]))
        assert not server.requests
    granted = served.client(
        served.token(mounts=(str(tmp_path),), allow=(server.rule,), registries=False)
    )
    doors = {
        "mounts": [Mount(tmp_path, "/data")],
        "network": Network(allow=[f"GET {server.rule}/a"]),
    }
    with Room(client=granted, **doors) as room:
        assert room.exec(f"ls -d /data/sub; curl -s {server.url}/a").stdout == "/data/sub\nhello"
    for options in [
        {"mounts": [Mount(tmp_path, "/data", writable=True)]},
        {"mounts": [Mount(tmp_path / "sub", "/data")]},
        {"network": Network(allow=["example.com"])},
        {"network": Network(registries=True)},
        {"packages": ["six"]},
    ]:
        with pytest.raises(ForbiddenError):
            Room(client=granted, **options)


def test_at_capacity_there_is_a_queue_and_then_429(served):
    http = served.http(served.token(max_rooms=1, queue=1, queue_seconds=60))
    first = http.post("/api/rooms").json()["id"]
    with ThreadPoolExecutor() as workers:
        waiting = workers.submit(http.post, "/api/run", json={"command": "echo turn"})
        eventually(lambda: "sandroom_queued{" in http.get("/metrics").text)
        refused = http.post("/api/databases", json={"engine": "sqlite"})
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        assert served.http().post("/api/run", json={"command": "true"}).status_code == 200
        http.delete(f"/api/rooms/{first}")
        assert waiting.result().json()["stdout"] == "turn\n"
    client = served.client(served.token(max_rooms=1, queue_seconds=0.1, max_snapshots=1))
    with Room(client=client) as room:
        with pytest.raises(sandroom.TooManyRoomsError) as raised:
            room.fork()
        assert raised.value.retry_after == 1 and room.snapshot()
        with pytest.raises(ForbiddenError, match="1 snapshots"):
            room.snapshot()


def test_the_rate(served):
    http = served.http(served.token(rate=0.01))
    room = http.post("/api/rooms").json()["id"]
    refused = http.get("/api/rooms")
    assert refused.json()["error"]["code"] == "rate_limited" and refused.status_code == 429
    assert 50 < int(refused.headers["Retry-After"]) <= 100
    assert http.delete(f"/api/rooms/{room}").status_code == 204


def test_setting_terms_from_flags_and_a_file(served, tmp_path):
    text = 'Max_Rooms = 3\r\nwalls = ["isolate"]\r\n[Limits]\r\nMemory = "64MiB"\r\n'
    (tmp_path / "terms.toml").write_bytes(text.encode("utf-8-sig"))
    http = served.http(served.token("changed"))
    assert http.post("/api/run", json={"code": "1"}).status_code == 200
    cli(
        "tenant",
        "set",
        "changed",
        "--file",
        tmp_path / "terms.toml",
        "--allow",
        "none",
        "--disk",
        "1MiB",
    )
    assert http.post("/api/run", json={"code": "1"}).status_code == 403
    policy = json.loads(cli("tenant", "ls", "--json").stdout)["changed"]
    assert (policy["max_rooms"], policy["allow"], policy["limits"]["memory"]) == (3, [], "64MiB")
    (tmp_path / "terms.toml").write_text("max_room = 1")
    for flags, words in [
        (["--file", tmp_path / "terms.toml"], "max_rooms"),
        (["--rate", "0"], "rate"),
    ]:
        refused = cli("tenant", "set", "changed", *flags)
        assert refused.returncode == 125 and words in refused.stderr


def test_usage_costs_and_metrics(served, tmp_path):
    client = served.client(token := served.token("metered"))
    env = os.environ | {"SANDROOM_URL": served.url, "SANDROOM_TOKEN": token}
    room = Room(client=client)
    room.run("import time\nwhile time.process_time() < 0.2: pass")
    room.sleep()
    asleep = client.usage()
    assert room.id in cli("ls", env=env).stdout and room.id in cli("ls").stdout
    samples = {
        sample.name: sample
        for family in text_string_to_metric_families(served.http(token).get("/metrics").text)
        for sample in family.samples
    }
    assert {sample.labels["tenant"] for sample in samples.values()} == {"metered"}
    assert samples["sandroom_rooms"].labels["state"] == "sleeping"
    assert samples["sandroom_cpu_seconds_total"].value >= 0.2
    everything = served.http(served.token(scopes=["usage", "operator"])).get("/metrics").text
    assert 'tenant="metered"' in everything and "process_open_fds" in everything
    assert served.http(token).get("/api/usage?all_tenants=true").status_code == 403
    assert cli("rm", room.id, env=env).returncode == 0 and room.state == "closed"
    (row,) = client.usage()
    assert row.rooms == 1 and row.awake_seconds == asleep[0].awake_seconds
    assert row.cpu_seconds == pytest.approx(room.usage().cpu_seconds, abs=1e-5)
    (tmp_path / "rates.toml").write_text('currency = "=EUR"\nroom = 2\ncpu_hour = 3600')
    report = ["usage", "--tenant", "metered", "--since", "1h", "--rates", tmp_path / "rates.toml"]
    (priced,) = csv.DictReader(cli(*report, "--csv").stdout.splitlines())
    assert float(priced["cost"]) == pytest.approx(2 + row.cpu_seconds)
    assert priced["currency"] == "'=EUR" and "metered" in cli(*report).stdout
    daily = json.loads(cli("usage", "--by", "day", "--json", env=env).stdout)
    assert daily[0]["time"] % 86400 == 0 and sum(day["rooms"] for day in daily) == 1
    (last,) = [
        e for e in served.logged("call") if e["operation"] == "run_cell" and e["room"] == room.id
    ]
    assert (last["tenant"], last["outcome"]) == ("metered", "ok")


def test_a_read_only_grant_cannot_be_applied_to_and_a_withdrawn_one_is_not_forked(served, tmp_path):
    client = served.client(served.token("narrowed", mounts=(str(tmp_path),)))
    with Room(client=client, mounts=[Mount(tmp_path, "/data", copy_on_write=True)]) as room:
        room.write_file("/data/new", "x")
        with pytest.raises(ForbiddenError, match="write to"):
            room.changes().apply()
        assert not os.listdir(tmp_path)
        room.fork().close()
        cli("tenant", "set", "narrowed", "--mount", "none")
        with pytest.raises(ForbiddenError):
            room.fork()


def test_snapshots_under_way_count_against_the_cap(served):
    client = served.client(served.token(max_snapshots=2))
    with Room(client=client) as room, ThreadPoolExecutor(6) as workers:
        failures = [job.exception() for job in [workers.submit(room.snapshot) for _ in range(6)]]
    assert 0 < len(sandroom.snapshots(client=client)) == failures.count(None) <= 2


def test_sudo_can_be_withheld_and_an_entrypoint_needs_the_exec_scope(served, needs_root_user):
    client = served.client(served.token("sudoer"))
    with Room(client=client, sudo=True) as room:
        room.sleep(to_disk=True)
        assert cli("tenant", "set", "sudoer", "--no-sudo").returncode == 0
        for attempt in (lambda: Room(client=client, sudo=True), lambda: room.exec("true")):
            with pytest.raises(ForbiddenError, match="sudo=True"):
                attempt()
    with pytest.raises(sandroom.ImageError, match="may not become root"):
        sandroom.Image().run("sudo true").build(client=client)
    with pytest.raises(ForbiddenError, match="'exec' scope"):
        Room(client=served.client(served.token(scopes=["rooms"])), entrypoint=True)

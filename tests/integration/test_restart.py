"""SIGTERM saves a server's rooms, and the next server has them. One restart serves most tests."""

import asyncio
import json
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import httpx2
import psycopg
import pytest
from e2b import Sandbox
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from support import PROJECT, Servers, eventually, make_home
from support.restarts import SAVING, restart_under_load
from support.server import Served, new_token

import sandroom
from sandroom import Database, Function, Limits, Network, Room, Secret
from sandroom.api.specs import RoomSpec
from sandroom.api.tenants import Tenant
from sandroom.server.options import Options
from sandroom.server.server import Server, running
from sandroom.server.stopping import finish_calls
from sandroom.storage.garbage import discard

pytestmark = pytest.mark.family("restart")

FIRST, SECOND = "first-value-0123456789", "second-value-0123456789"
JS_CLIENT = """
import { once } from "node:events";
const [, source, url, token, rule, value] = process.argv;
const client = await (await import(source)).connect(url, token);
const room = await client.createRoom({
  network: { allow: [rule] },
  secrets: { TOKEN: { value: "replaced", hosts: [rule] } },
  functions: { twice: (n) => 2 * n },
});
await room.setSecret("TOKEN", { value, hosts: [rule] });
console.log(room.id);
await once(process.stdin, "data");
const late = client.createRoom({ functions: { seven: () => 7 } }); // which is refused at first
const [command] = await once(process.stdin, "data");
const seven = await (await late).exec("host seven");
console.log((await room.exec(`${command}`)).stdout + seven.stdout);
await client.close();
"""
IDLE_JS_CLIENT = """
import { once } from "node:events";
const [, source, url, token] = process.argv;
const onStatus = (status) => status === "disconnected" && console.log(status);
const client = await (await import(source)).connect(url, token, { onStatus });
console.log("connected");
await once(process.stdin, "data");
console.log((await client.closedRooms()).length);
await client.close();
"""


def start_node(stack, program, *words):
    command = ["node", "--experimental-websocket", "--input-type=module", "-e", program]
    command += [PROJECT / "js/src/client/index.js", *words]
    node = stack.enter_context(subprocess.Popen(command, stdin=-1, stdout=-1, text=True))
    stack.callback(node.kill)
    return node


def tenants_refused_a_room(server):
    refusals = (call for call in server.logged("call") if call["outcome"] == "unavailable")
    return {call["tenant"] for call in refusals if call["operation"] == "create_room"}


def mcp_run(server, token, code):
    async def run():
        headers = {"Authorization": f"Bearer {token}"}
        async with (
            httpx2.AsyncClient(headers=headers, trust_env=False, timeout=60) as http,
            Client(streamable_http_client(f"{server.url}/mcp", http_client=http)) as client,
        ):
            return (await client.call_tool("run_command", {"command": code})).content[0].text

    return asyncio.run(run())


def make_rooms(it, client):
    rule = it.api.rule
    doors = {"network": Network([rule], max_requests=2), "client": client}
    doors["secrets"] = {"TOKEN": Secret(FIRST, [rule])}
    it.plain = Room(
        **doors,
        labels={"job": "7"},
        limits=Limits(lifetime="3h"),
        functions={"count": Function(lambda: 5, max_calls=2)},
    )
    it.plain.run("x = host.count(); open('note', 'w').write('plain')")
    it.plain.exec(it.request)
    it.preview, it.usage = it.plain.expose(8000), it.plain.usage()
    it.rotated, it.revoked, it.leaky = Room(**doors), Room(**doors), Room(**doors)
    it.leaky.write_file("key", FIRST)
    with sandroom.connect(it.server.url, it.token) as other:
        Room.connect(it.rotated.id, client=other).set_secret("TOKEN", Secret(SECOND, [rule]))
        Room.connect(it.revoked.id, client=other).revoke_secret("TOKEN")
    it.isolate = Room(wall="isolate", client=client, functions={"seven": lambda: 7})
    it.isolate.run("globalThis.x = 6")
    it.in_memory, it.crashes = Room(storage="memory", client=client), Room(client=client)
    it.busy = Room(storage="disk", client=client)


def make_databases(it, client):
    it.database, it.sqlite = Database(client=client), Database("sqlite", client=client)
    it.database.execute("CREATE UNLOGGED TABLE t AS SELECT 1 AS n")
    it.transaction = it.database.transaction()
    it.transaction.execute("INSERT INTO t VALUES (2)")
    it.dsn, it.user = it.database.dsn, Room(client=client, databases={"URL": it.database})
    it.user.exec("echo $URL > saved-url")
    it.sqlite.execute("CREATE TABLE t AS SELECT 1 AS n")
    it.sqlite.execute("BEGIN; INSERT INTO t VALUES (2)")


def make_sandboxes(it):
    it.e2b = {"api_url": it.server.url, "sandbox_url": it.server.url, "domain": "e2b.invalid"}
    it.e2b["api_key"] = it.server.token(allow=(), registries=False)
    it.running = Sandbox.create(**it.e2b)
    it.paused = Sandbox.create(metadata={"job": "7"}, **it.e2b)
    for sandbox in (it.running, it.paused):
        sandbox.files.write("note", "e2b")
    it.paused.pause()


@pytest.fixture(scope="module")
def it(enforced, tmp_path_factory):
    """All that was made before a restart. A second SIGTERM cuts one call short."""
    it, folder = SimpleNamespace(), tmp_path_factory.mktemp("restart")
    it.home = make_home(folder / "home")
    with ExitStack() as stack:
        stack.callback(discard, it.home)
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            patch.delenv(name)
        it.api = stack.enter_context(Servers(folder, patch)).start()
        it.request = f'curl -s -H "X: $TOKEN" {it.api.url}'
        it.env = {"SANDROOM_HOME": it.home, "SANDROOM_POOL": 0, "SANDROOM_RUNSC": "absent"}
        it.server = it.first = first = stack.enter_context(Served(*SAVING, env=it.env))
        it.token = first.token("acme", host_access=True)
        it.client = first.client(it.token)
        make_rooms(it, it.client)
        make_databases(it, it.client)
        make_sandboxes(it)
        mcp_run(first, it.token, "echo workbench > note")
        it.node = start_node(stack, JS_CLIENT, first.url, it.token, it.api.rule, SECOND)
        it.idle_node = start_node(stack, IDLE_JS_CLIENT, first.url, first.token())
        assert it.idle_node.stdout.readline() == "connected\n"
        assert it.node.stdout.readline().startswith("rm-")
        it.idle = first.client()
        it.idle.rooms()
        it.before = {info.id: info for info in it.client.rooms()}
        first.token("acme", host_access=True, max_storage=1)

        threads = stack.enter_context(ThreadPoolExecutor())
        it.cut = threads.submit(it.busy.exec, "touch began; sleep 600")
        eventually(lambda: it.busy.exec("test -e began").ok)
        first.process.terminate()
        eventually(lambda: first.logged("draining"))
        late_client = first.client()
        it.late = threads.submit(Room, client=late_client, functions={"seven": lambda: 7})
        print(file=it.node.stdin, flush=True)
        eventually(lambda: len(tenants_refused_a_room(first)) == 2)
        late_client._remote()._callbacks.release("1")  # as the server does when it collects garbage
        first.process.terminate()
        assert first.process.wait(120) == 0
        it.stored = [path.read_text() for path in it.home.glob("depot/rooms/*/*")]
        it.server = stack.enter_context(Served(port=first.port, env=it.env))
        yield it
        assert not first.logged("failure") and not it.server.logged("failure")


def test_a_room_wakes_as_it_was_though_its_tenant_is_over_its_quota(it):
    (now,) = [info for info in it.client.rooms() if info.id == it.plain.id]
    before = it.before[now.id]
    assert (now.state, now.kept) == ("sleeping", False)
    assert (now.labels, now.expires, now.doors) == (before.labels, before.expires, before.doors)
    assert it.plain.read_file("note") == b"plain"
    assert it.plain.usage().cpu_seconds >= it.usage.cpu_seconds > 0
    next(iter(it.plain.spawn("python -um http.server 8000")))
    assert httpx2.get(f"{it.preview}/note", trust_env=False, timeout=120).text == "plain"
    assert it.isolate.run("x * await host.seven()").value == 42


def test_the_client_gives_its_secrets_and_functions_again_within_their_budgets(it):
    assert it.stored and not any(FIRST in text or SECOND in text for text in it.stored)
    cell = it.plain.run("host.count()")
    assert (cell.value, cell.state_lost) == (5, True) and not it.plain.run("host.count()").ok
    it.api.requests.clear()
    it.plain.exec(f"{it.request}; {it.request}")
    assert [request.headers["X"] for request in it.api.requests] == [FIRST]


def test_it_undoes_no_rotation_or_revocation_by_another_client(it):
    it.api.requests.clear()
    assert "set_secret" in it.rotated.exec(it.request).stdout and not it.api.requests
    assert it.revoked.exec("echo $TOKEN").stdout == "\n"


def test_the_javascript_client_does_so_too(it):
    printed, _ = it.node.communicate(f"{it.request} >/dev/null; host twice 21", 60)
    assert (printed.split(), it.api.requests[-1].headers["X"]) == (["42", "7"], SECOND)


def test_a_call_that_was_cut_says_so_and_one_that_was_refused_waits(it):
    with pytest.raises(sandroom.ConnectionLostError, match="may or may not"):
        it.cut.result()
    assert it.busy.exec("ls").stdout == "began\n"
    assert it.late.result(60).exec("host seven").stdout == "7\n"


def test_a_room_that_could_not_be_saved_is_lost_and_one_in_memory_is_closed(it):
    assert it.first.logged("saved")[0]["lost"] == [it.leaky.id]
    with pytest.raises(sandroom.RoomLostError):
        it.leaky.exec("true")
    assert "real value" in it.leaky.events()[-1].detail["reason"]
    assert it.in_memory.events()[-1].type == "room.closed" and it.in_memory.state == "closed"


def test_databases_have_what_was_committed_at_the_same_url(it):
    assert it.database.state == "sleeping"
    with psycopg.connect(it.dsn) as connection:
        assert connection.execute("SELECT n FROM t").fetchall() == [(1,)]
    assert it.user.exec("psql -Atc 'SELECT n FROM t' $(cat saved-url)").stdout == "1\n"
    for go_on in (it.transaction.commit, lambda: it.sqlite.execute("INSERT INTO t VALUES (3)")):
        with pytest.raises(sandroom.DatabaseError, match="08006"):
            go_on()
    assert it.sqlite.query("SELECT n FROM t").rows == [(1,)]


def test_e2b_sandboxes_keep_their_tokens_metadata_and_pause(it, enforced):
    assert it.running.files.read("note") == "e2b"
    assert (it.running.commands.run("sudo id -u").stdout == "0\n") == enforced.root_user
    info = it.paused.get_info()
    assert (info.state.value, info.metadata) == ("paused", {"job": "7"})
    assert Sandbox.connect(it.paused.sandbox_id, **it.e2b).files.read("note") == "e2b"


def test_an_mcp_client_finds_its_workbench(it):
    assert "workbench" in mcp_run(it.server, it.token, "cat note")


def test_a_room_that_a_crash_took_just_as_it_woke_is_reported_as_lost(it):
    """The process died after it had unmarked the room's folder, and before it wrote an event."""
    run = it.home / "runs/.dead"
    run.mkdir()
    event = [time.time(), "acme", "rm-waking", "room.kept", {}]
    (run / "journal-v1-000000000.jsonl").write_text(json.dumps(event) + "\n")
    run.rename(run.with_name("dead"))
    reply = it.server.http(it.token).get("/api/rooms/rm-waking")
    assert reply.json()["error"]["code"] == "room_lost"


def test_a_crash_after_a_wake_loses_the_room_rather_than_its_last_writes(it):
    it.crashes.write_file("later", "")
    assert "workbench" in mcp_run(it.server, it.token, "cat note")
    # Two clients have had no session since the first restart, and must wait out this one too.
    eventually(lambda: not it.idle._remote()._session)
    assert it.idle_node.stdout.readline() == "disconnected\n"
    it.server.process.kill()
    it.server.process.wait()
    print(file=it.idle_node.stdin, flush=True)
    with ThreadPoolExecutor() as threads:
        meanwhile = threads.submit(it.idle.rooms)
        with Served(port=it.server.port, env=it.env) as server:
            assert meanwhile.result() == [] and it.idle_node.stdout.readline() == "0\n"
            with pytest.raises(sandroom.RoomLostError):
                it.crashes.exec("true")
            assert "sandbox was lost" in mcp_run(server, it.token, "ls")
            assert mcp_run(server, it.token, "ls") == "[no output]"


def test_rooms_on_disk_need_no_time_and_the_others_are_lost_when_it_runs_out(tmp_path):
    env = {"SANDROOM_HOME": make_home(tmp_path / "home"), "SANDROOM_RUNSC": "absent"}
    with Served("--save", "1ms", env=env) as first:
        client = first.client()
        rooms = [Room(client=client, storage=storage) for storage in (None, "disk")]
        rooms[1].write_file("note", "")
        first.stop()
        (saved,) = first.logged("saved")
    discard(env["SANDROOM_HOME"])
    assert (saved["rooms"], saved["lost"]) == (1, [rooms[0].id])


def test_a_lease_does_not_run_out_while_its_renewal_is_refused():
    async def main():
        async with running(Options(port=0), Server) as server:
            spec = RoomSpec(wall="isolate", lease=1)
            room = (await server.wiring.factory.create(Tenant("acme"), spec)).room.identity
            room.renew_lease()
            await finish_calls(server.middleware, 0, asyncio.Event(), server.registry)
            await asyncio.sleep(1.1)
            assert room.state == "running"

    with mock.patch.dict(os.environ, SANDROOM_RUNSC="absent", SANDROOM_QEMU="absent"):
        asyncio.run(main())


def test_an_mcp_request_that_meets_a_stopping_server_is_refused():
    async def main():
        async with running(Options(port=0), Server) as server:
            pass
        headers = {"Authorization": f"Bearer {new_token()}"}
        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(server)) as http:
            reply = await http.post(f"{server.url}/mcp", headers=headers)
        assert (reply.status_code, reply.json()["error"]["reason"]) == (503, "restarting")

    with mock.patch.dict(os.environ, SANDROOM_RUNSC="absent", SANDROOM_QEMU="absent"):
        asyncio.run(main())


def test_no_acknowledged_write_is_lost_in_restarts_under_load(tmp_path):
    counts, _ = restart_under_load(home := make_home(tmp_path / "home"), rooms=4, restarts=2)
    discard(home)
    assert counts["acknowledged"] >= 12 and counts["lost"] == counts["repeated"] == 0


@pytest.mark.backends("gvisor")
def test_processes_and_their_output_go_on_where_memory_is_saved(tmp_path):
    env = {"SANDROOM_HOME": make_home(tmp_path / "home")}
    with Served(*SAVING, env=env) as first:
        room = Room(client=first.client(), wall="gvisor")
        process = room.spawn("echo read; read; echo unread; touch done; cat")
        lines = iter(process)
        assert next(lines) == "read\n"
        process.write("\n")
        room.run("import os; x = 7\nwhile not os.path.exists('done'): pass")
        first.stop()
        with Served(port=first.port, env=env):
            process.write("later\n")
            process.close_stdin()
            assert "".join(lines) == "unread\nlater\n" and room.run("x").value == 7
    discard(env["SANDROOM_HOME"])

"""Each operation of the table works on gVisor and in a VM, where most tests do not run.

A new operation fails this test until it is called here. An emulated VM is slow to start, so use a
room that is open already.
"""

import hashlib
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from functools import partial
from urllib.parse import urlsplit

import psycopg
import pytest
from support import eventually
from support.agents import (
    KEY,
    TOKEN,
    agent_for,
    make_repository,
    model,  # noqa: F401
    serve_git,
)
from support.images import Blobs, entry, registry, tar
from support.images import call as call_as

from sandroom import Database, Function, Limits, Mount, Network, Secret, UnsupportedError
from sandroom.api.compose import Project, ProjectNetwork, Service, ServiceNetwork
from sandroom.api.images import Run
from sandroom.api.operations import (
    agents,
    approvals,
    contexts,
    databases,
    functions,
    images,
    logs,
    rooms,
    snapshots,
    stacks,
    table,
    uploads,
)
from sandroom.api.operations.transfers import BatchEntry, CancelTransfer, ReadFiles, WriteFiles
from sandroom.api.specs import RoomSpec
from sandroom.sdk.transport.routing import call_now

# ruff: noqa: F811

LISTENER = """
import socket
server = socket.create_server(("127.0.0.1", 8000))
print("listening", flush=True)
server.accept()[0].sendall(b"hello")"""


@dataclass
class Caller:
    """Sends operations to the engine, and remembers which kinds have succeeded."""

    send: Callable
    succeeded: set = field(default_factory=set)
    fields: dict = field(default_factory=dict)

    def __call__(self, kind, /, **fields):
        result = self.send(kind(**self.fields, **fields))
        self.succeeded.add(kind)
        return result

    def on(self, **fields):
        """Gives a caller that adds these fields, such as a room's id, to each operation."""
        return replace(self, fields=self.fields | fields)


def ids(things):
    return {thing.id for thing in things}


def names_in(room):
    return [file.name for file in room(rooms.ListFiles, path=".")]


def upload(call, data):
    digest = hashlib.sha256(data).hexdigest()
    assert call(uploads.WriteUpload, upload=digest, size=len(data), data=data).complete
    return digest


def use_files(room):
    room(rooms.MakeFolder, path="a")
    watch = room(rooms.StartWatch, path="a")
    room(rooms.WriteFile, path="a/first", data=b"text")
    assert room(rooms.ReadWatch, watch=watch, timeout=60)
    room(rooms.StopWatch, watch=watch)
    room(rooms.Move, path="a/first", destination="kept")
    room(rooms.MakeLink, path="a/link", target="../kept")
    assert room(rooms.ReadFile, path="a/link") == b"text"
    room(rooms.WriteFile, path="kept", data=b"given up", transfer="t", more=True)
    room(CancelTransfer, transfer="t")
    assert room(rooms.Stat, path="kept").size == 4
    with pytest.raises(UnsupportedError, match="extended attributes"):
        room(rooms.WriteFile, path="kept", data=b"", attribute_prefix="user.", attributes="a=1\n")
    room(rooms.WriteFile, path="kept", data=b"text", attribute_prefix="user.")
    (link,) = room(rooms.DescribeFiles, paths=["absent", "a/link"])
    assert (link.owner, link.link_end.type, link.attributes) == ("user", "file", {})
    room(WriteFiles, entries=[BatchEntry(path="a/b", size=1)], data=b"b")
    assert list(room(ReadFiles, paths=["a/b", "a", "kept"]).split()) == [b"b", None, b"text"]
    room(rooms.Remove, path="a")
    assert names_in(room) == ["kept"]


def use_processes(room):
    started = room(rooms.Spawn, command="read line; stty size; sleep 600", pty=True)
    assert started.id in ids(room(rooms.ListProcesses))
    process = room.on(process=started.id)
    process(rooms.Resize, rows=11, columns=22)
    process(rooms.WriteInput, data=b"\n")
    eventually(lambda: b"11 22" in b"".join(data for _, data in process(rooms.ReadOutput).pieces))
    process(rooms.Signal)
    assert not process(rooms.Wait).ok


def use_approvals(call):
    spec = RoomSpec(wall="isolate", functions={"pay": Function(abs, approval=True)})
    room = call.on(room=call(rooms.CreateRoom, spec=spec).id)
    room(rooms.RunCell, code="await Promise.any([host.pay(-1), host.pay(-2)])")
    first, second = room(approvals.ListApprovals)
    room(approvals.DenyCall, call=first.id)
    room(approvals.ApproveCall, call=second.id)
    assert room(approvals.ResumeCell, wait=True).value == 2
    room(rooms.CloseRoom)


def use_cells(room):
    room(contexts.OpenContext, name="other")
    assert "other" in ids(room(contexts.ListContexts))
    cell = room.on(context="other")
    code = "import time; open('begun', 'w'); time.sleep(600)"
    with ThreadPoolExecutor() as threads:
        running = threads.submit(cell, rooms.RunCell, code=code, timeout=120)
        eventually(lambda: "begun" in names_in(room), 100)
        # Python misses a signal that comes just before it blocks.
        eventually(lambda: cell(rooms.InterruptCell) or wait([running], 5).done, 60)
        assert running.result().error.name == "KeyboardInterrupt"
    assert cell(contexts.ExecInShell, command="echo $0").stdout == "/bin/bash\n"
    room(contexts.RestartContext, name="other")
    assert cell(rooms.RunCell, code="'time' in globals()").value is False
    room(contexts.CloseContext, name="other")
    assert "other" not in ids(room(contexts.ListContexts))


def use_network(call, room, room_id, servers):
    server = servers.start(lambda request: None)  # with no answer, the outcome is unknown
    room(rooms.SetNetwork, network=Network(allow=[server.rule]))
    room(rooms.SetSecret, name="KEY", secret=Secret("made-up-value", [server.rule]))
    room(rooms.Exec, command=f'curl -s -d x -H "X-Key: $KEY" {server.url}')
    assert server.requests[0].headers["X-Key"] == "made-up-value"
    (action,) = eventually(lambda: call(logs.ListActions, room=room_id, outcome="unknown"))
    call(logs.Reconcile, action=action.id)
    assert ids(call(logs.ListActions, room=room_id, reconciled=True)) == {action.id}


def use_ports(room):
    listener = room(rooms.Spawn, command=["python3", "-Sc", LISTENER])
    room(rooms.ReadOutput, process=listener.id)
    url = urlsplit(room(rooms.Expose, port=8000))
    with socket.create_connection((url.hostname, url.port), 60) as connection:
        assert connection.recv(5) == b"hello"
    assert [each.url for each in room(rooms.ListPorts)] == [url.geturl()]
    room(rooms.Unexpose, port=8000)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((url.hostname, url.port))


def use_mount(room, folder):
    room(rooms.WriteFile, path="/data/new", data=b"new")
    room(rooms.SettleChanges, changes=room(rooms.ReadChanges).id, action="apply")
    assert (folder / "new").read_text() == "new"


def use_snapshots(call, room):
    fork = call.on(room=room(rooms.ForkRoom).id)
    assert fork(rooms.ReadFile, path="kept") == b"text"
    fork(rooms.CloseRoom)
    taken = room(snapshots.TakeSnapshot, files_only=True)
    exported = call(snapshots.ReadSnapshot, snapshot=taken.id)
    imported = call(snapshots.ImportSnapshot, upload=upload(call, exported))
    call(snapshots.RemoveSnapshot, snapshot=taken.id)
    assert ids(call(snapshots.ListSnapshots)) & {taken.id, imported.id} == {imported.id}
    call(snapshots.RemoveSnapshot, snapshot=imported.id)


def use_lifecycle(call, room, room_id):
    assert room(rooms.SetLabels, labels={"a": "b"}).labels == {"a": "b"}
    assert room(rooms.GetVersions).parts
    assert room(functions.DescribeFunctions) == ""
    assert room(rooms.ConnectRoom).id == room_id
    taken = room(snapshots.TakeSnapshot)
    assert room(snapshots.RestoreRoom, snapshot=taken.id).origin.id == taken.id
    call(snapshots.RemoveSnapshot, snapshot=taken.id)
    assert room(rooms.ListSamples)[-1].memory > 0
    room(rooms.SleepRoom)
    assert room(rooms.GetRoom).state == "sleeping"
    room(rooms.SetLifetime, lifetime="1h")
    room(rooms.RenewLease)
    assert room_id in ids(call(rooms.ListRooms))
    room(rooms.CloseRoom)
    assert room_id not in ids(call(rooms.ListRooms))
    assert room(rooms.GetUsage).cpu_seconds > 0


def use_stack(call):
    command, networks = ("sh", "-c", "echo up; sleep 600"), {"default": ServiceNetwork()}
    services = {"a": Service(image="host", command=command, networks=networks)}
    project = Project(services=services, networks={"default": ProjectNetwork()})
    # The shape of the other rooms here, so that a VM starts from the same saved state.
    spec = RoomSpec(limits=Limits(memory="512MiB", cpus=1, processes=256, disk="1GiB"))
    created = call(stacks.CreateStack, project=project, spec=spec)
    assert created.id in ids(call(stacks.ListStacks))
    stack = call.on(stack=created.id)
    assert stack(stacks.ReadServiceLogs, service="a", wait=True).pieces == [("stdout", b"up\n")]
    assert stack(stacks.StopService, service="a").state == "exited"
    assert stack(stacks.RestartService, service="a").state == "running"
    stack(stacks.SetStackNetwork, network=Network(allow=["example.com"]))
    assert stack(stacks.GetStack).services[0].room.doors["allow"] == ("example.com",)
    stack(stacks.CloseStack)
    assert created.id not in ids(call(stacks.ListStacks))
    assert call(stacks.ListVolumes) == []
    assert call(stacks.RemoveVolumes, project="none") is False


def use_images(call, tmp_path):
    built = call(images.BuildImage, steps=(Run(command="echo built > file"),), name="every").image
    done = call(rooms.RunOnce, spec=RoomSpec(image="every"), command=["cat", "file"])
    assert done.stdout == "built\n"
    assert call(images.GetImage, image="every").id == built.id
    call(images.RemoveImage, image="every")
    assert built.id not in ids(call(images.ListImages))

    digest = upload(call, layer := tar(entry("text", "a layer")))
    assert call(images.ImportImage, layers=(images.Layer(digest, digest),)).image
    call(uploads.RemoveUpload, upload=digest)
    assert not call(uploads.WriteUpload, upload=digest, size=len(layer)).complete
    with registry(tmp_path / "registry") as address:
        blobs = Blobs()
        blobs.push(address, "every", "1", blobs.image(layer))
        assert call(images.PullImage, reference=f"{address}/every:1").base == "own"
    assert call(images.PruneImages).steps


def use_database(call):
    created = call(databases.CreateDatabase, engine="postgres")
    assert created.id in ids(call(databases.ListDatabases))
    db = call.on(database=created.id)
    seed = db(databases.UploadSeed, data=b"n\n1\n2\n3\n")
    assert db(databases.SeedDatabase, upload=seed, format="csv", table="t") == 3
    db(databases.DropUpload, upload=db(databases.UploadSeed, data=b"unused"))

    connection = db.on(connection=db(databases.OpenConnection))
    for number, end in ((4, databases.CommitTransaction), (5, databases.RollBackTransaction)):
        connection(databases.BeginTransaction)
        connection(databases.ExecuteSql, sql=f"INSERT INTO t VALUES ({number})")
        connection(end)
    with ThreadPoolExecutor() as threads:
        running = threads.submit(connection, databases.ExecuteSql, sql="SELECT pg_sleep(600)")
        eventually(lambda: connection(databases.CancelSql) or running.done(), 100)
        assert running.exception().sqlstate == "57014"  # query_canceled
    connection(databases.CloseConnection)

    page = db(databases.QueryDatabase, sql="SELECT n FROM t ORDER BY n", stream=True, max_rows=1)
    assert db(databases.FetchRows, cursor=page.cursor, max_rows=1).rows == [[2]]
    db(databases.CloseCursor, cursor=page.cursor)
    with psycopg.connect(db(databases.ExposeDatabase)) as client:
        assert client.execute("SELECT max(n) FROM t").fetchone() == (4,)
    fork = call.on(database=db(databases.ForkDatabase).id)
    db(databases.CloseDatabase)
    assert fork(databases.QueryDatabase, sql="SELECT count(*) FROM t").rows == [[4]]
    assert fork(databases.GetDatabase).engine == "postgres"
    fork(databases.CloseDatabase)


def use_agent(call, model, servers, tmp_path):
    make_repository(tmp_path / "app")
    url = serve_git(servers, tmp_path).url
    call(agents.CheckRepository, repo=f"{url}/app", git_token=TOKEN)
    created = call(agents.CreateAgent, name="claude-code", api_key=KEY, base_url=model.url)
    assert created.id in ids(call(agents.ListAgents))
    agent = call.on(agent=created.id)
    agent(agents.WriteAgentFile, path="note", data=b"text")
    agent(agents.WriteAgentFile, path="note", data=b"given up", transfer="t", more=True)
    agent(agents.CancelAgentTransfer, transfer="t")
    assert agent(agents.ExecInAgent, command="mv note moved").ok
    assert agent(agents.ReadAgentFile, path="moved") == b"text"
    model.will("All done.")
    result = agent(agents.RunAgent, prompt="Say that it is done.")
    assert result.text == "All done.", result.error
    assert agent(agents.GetAgent).name == "claude-code"
    assert agent(agents.ConnectAgent, api_key=KEY).id == created.id
    agent(agents.CloseAgent)
    assert created.id not in ids(call(agents.ListAgents))


@pytest.mark.backends("gvisor", "microvm")
@pytest.mark.timeout(900)
@pytest.mark.xdist_group("agent")  # the worker that has the agent installed
def test_every_operation(backend, model, servers, tmp_path):
    # What these install is cached for all walls, and would take minutes in an emulated VM.
    agent_for(model, wall="container").init().close()
    Database("postgres", wall="container").close()
    started, call = time.time(), Caller(partial(call_now, None))
    # A prune by the usual tenant would remove what other tests have built.
    builder = Caller(partial(call_as, f"builder-{backend}"), call.succeeded)

    (folder := tmp_path / "data").mkdir()
    spec = RoomSpec(mounts=(Mount(folder, "/data", copy_on_write=True),))
    room_id = call(rooms.CreateRoom, spec=spec).id
    room = call.on(room=room_id)
    use_files(room)
    use_processes(room)
    use_cells(room)
    use_network(call, room, room_id, servers)
    use_ports(room)
    use_mount(room, folder)
    use_snapshots(call, room)
    use_lifecycle(call, room, room_id)
    use_stack(call)
    use_database(call)
    use_agent(call, model, servers, tmp_path)
    use_images(builder, tmp_path)

    for tenant in (call, builder):
        created = tenant(logs.ListEvents, type="room.created", since=started)
        assert {event.detail["wall"] for event in created} == {backend}
    assert room_id in ids(call(logs.ListClosedRooms, since=started))
    assert backend in {row.wall for row in call(logs.ListUsage)}
    (stored,) = call(logs.ListStorage)
    assert stored.bytes == sum(stored.kinds.values())
    use_approvals(call)  # last, since only an isolate can be resumed
    assert not {kind.__name__ for kind in set(table.operations()) - call.succeeded}

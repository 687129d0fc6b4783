import asyncio
import hashlib
import io
import json
import os
import subprocess
import sys
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
from support import PROJECT, cli, eventually, make_home, make_wheel, run
from support.walls import wall_of

import sandroom
from sandroom import Limits, Mount, Network, Room, Secret, SnapshotError
from sandroom.api.operations import rooms as ops
from sandroom.api.operations import snapshots as snapshot_ops
from sandroom.sdk.transport.embedded import embedded
from sandroom.service.handler import Caller
from sandroom.storage import cache
from sandroom.storage.catalog import SnapshotRecord

TREE = r"""
mkdir -p d/empty private; echo one > d/a; ln d/a hard; ln -s d/a soft; ln -s /nowhere dangling
mkfifo pipe; echo two > .wh.real; echo three > "$(printf 'odd\xff name\nx')"; truncate -s 3M sparse
chmod 4751 d/a; chmod 700 private; echo x > /tmp/t; echo y > ~/h; echo z > locked; chmod 0 locked
touch -d '2001-02-03 04:05:06.789' d/a; rm /opt/venv/bin/pip3
"""
DESCRIBE = r"""
find /workspace /tmp ~ /opt/venv/bin -mindepth 1 ! -type d -printf '%p %y %m %U %n %s %l\n' | sort
find /workspace -mindepth 1 -printf '%p %m %T@\n' | sort; cat hard .wh.real; md5sum sparse
"""


@pytest.fixture
def fresh_home(restart, tmp_path):
    """An empty blob store, beside the caches that exist already."""
    restart(home=(folder := make_home(tmp_path / "home")))
    yield folder
    for snapshot in sandroom.snapshots():
        sandroom.remove_snapshot(snapshot)


def stored(home):
    places = ("blobs", "captures", "trees", "drafts")
    return [path for name in places for path in home.glob(f"depot/{name}/*")]


@pytest.mark.vm_sample
def test_files_deletions_modes_links_and_times_carry_over(room):
    assert room.exec(["bash", "-ec", TREE]).ok
    expected = room.exec(DESCRIBE).stdout_bytes
    assert b"pip3" not in expected and b"/workspace/hard f 4751 1000 2" in expected
    with Room(snapshot=room.snapshot()) as restored, room.fork() as fork, fork.fork() as second:
        for copy in (restored, fork, second):
            assert copy.exec(DESCRIBE).stdout_bytes == expected


@pytest.mark.backends("container", "remote")
def test_a_replaced_folder_and_a_long_chain(room):
    room.exec("mkdir a b; touch a/old b/gone")
    current = room
    for number in range(18):  # past where layers are merged
        current.exec(f"echo {number} >> log")
        if number == 3:
            assert current.exec("rm -r a b && mkdir a && touch a/new b").ok
        previous, current = current, current.fork()
        previous.close()
    with current:
        assert current.exec("find . -type f | sort").stdout.split() == ["./a/new", "./b", "./log"]
        assert current.read_file("log").split() == [b"%d" % n for n in range(18)]


@pytest.mark.backends("container", "remote")
def test_forks_share_nothing_afterwards_and_say_what_was_lost(room):
    room.run("x = 1")
    room.write_file("f", "parent")
    room.exec("sleep 600 &")
    with room.fork() as one, room.fork() as two:
        one.write_file("f", "one")
        room.write_file("late", "")
        assert (room.read_file("f"), two.read_file("f")) == (b"parent", b"parent")
        assert [info.name for info in two.list_files()] == ["f"]
        assert one.origin.captures == ("files",) and one.origin.omits == ("processes", "variables")
        first = one.run("x")
        assert first.state_lost and first.error.name == "NameError" and not one.run("1").state_lost
        assert "sleep" not in one.exec("cat /proc/*/comm").stdout
        assert len({room.id, one.id, two.id}) == 3
    assert room.run("x").value == 1 and "sleep" in room.exec("cat /proc/*/comm").stdout


@pytest.mark.not_in_cluster("the test's cluster reaches no package index")
def test_two_forks_draw_different_random_numbers():
    draw = "import random, numpy; [random.getrandbits(64), numpy.random.rand()]"
    with_numpy = ["pandas", "matplotlib"]  # the layer that other tests use
    Room(packages=with_numpy, wall="container").close()  # where it is quickest to build
    with Room(packages=with_numpy, preload=["numpy.random", "random"]) as room:
        room.run(draw)
        with room.fork() as one, room.fork() as two:
            first, second = one.run(draw).value, two.run(draw).value
    assert first[0] != second[0] and first[1] != second[1]


def test_a_snapshot_is_one_moment_while_a_writer_runs(room):
    writer = """
import itertools, os
files = [os.open(name, os.O_CREAT | os.O_WRONLY) for name in "amz"]
for n in itertools.count():
    for file in files:
        os.pwrite(file, b"%20d" % n, 0)"""
    room.exec("head -c 8M /dev/urandom > b; cp b n")  # so that reading takes a while
    process = room.spawn(["python", "-c", writer])
    eventually(lambda: room.exec("test -s z").ok)
    seen = set()
    for _ in range(4):
        with Room(snapshot=room.snapshot(files_only=True), wall="container") as fork:
            a, m, z = (int(fork.read_file(name)) for name in "amz")
        assert a >= m >= z >= a - 1
        seen.add(a)
    assert len(seen) > 1 and room.processes()[0].exit_code is None
    process.kill()


def test_calls_and_snapshots_at_once(room):
    with ThreadPoolExecutor(6) as workers:
        saving = [workers.submit(room.snapshot) for _ in range(3)]
        running = [workers.submit(room.exec, f"echo {n}") for n in range(12)]
        assert [job.result().stdout for job in running] == [f"{n}\n" for n in range(12)]
        assert len({job.result().id for job in saving}) == 3


def test_a_sleeping_room_can_be_saved_and_sleeps_on(room):
    room.write_file("f", "x")
    room.sleep()
    with room.fork() as fork:
        assert fork.read_file("f") == b"x" and room.state == "sleeping"


@pytest.mark.not_in_cluster("the server must share the test's files")
def test_a_fork_has_the_changes_in_a_copy_on_write_mount(tmp_path):
    (project := tmp_path / "project").mkdir()
    for name in ("edited", "deleted", "contested"):
        (project / name).write_text("host")
    edits = "cd /p; echo room > edited; rm deleted; mkdir d; seq 400000 > d/new; chmod 700 d/new"
    look = "cd /p; find . -printf '%p %y %m %l\\n' | sort; cat edited d/new | cksum"
    with Room(mounts=[Mount(project, "/p", copy_on_write=True)]) as room:
        assert room.exec(f"{edits}; ln -s d/new link; echo room > contested").ok
        (project / "contested").write_text("the user's newer work")
        with room.fork() as fork:
            assert fork.exec(look).stdout == room.exec(look).stdout
            with pytest.raises(sandroom.ConflictError, match="contested"):
                fork.changes().apply()


def test_a_fork_has_the_doors_and_a_restored_room_has_none(servers, tmp_path):
    server = servers.start()
    (tmp_path / "data").mkdir()
    (tmp_path / "data/f").write_text("mounted")
    doors = {
        "network": Network(allow=[server.rule]),
        "secrets": {"TOKEN": Secret("real-value-123", hosts=[server.rule])},
        "functions": {"seven": lambda: 7},
        "mounts": [Mount(tmp_path / "data", "/data")],
        "env": {"MODE": "env-value-456"},
    }
    probe = f'curl -sm60 -H "X-Key: $TOKEN" {server.url}; cat /data/f; echo $MODE'
    with Room(limits=Limits(disk="32MiB"), **doors) as room:
        snapshot = room.snapshot(files_only=True)
        with room.fork() as fork:
            assert fork.exec(probe).stdout == "hellomountedenv-value-456\n"
            assert fork.run("host.seven()").value == 7 and fork.enforced.disk == 32 << 20
        assert server.requests.pop().headers["X-Key"] == "real-value-123"
        room.revoke_secret("TOKEN")
        room.set_network(Network())
        with room.fork() as fork:
            assert "TOKEN" not in fork.exec("env").stdout and "hello" not in fork.exec(probe).stdout
    with Room(snapshot=snapshot) as restored:
        assert restored.exec(probe).stdout == "\n" and not server.requests
    sandroom.export_snapshot(snapshot, tmp_path / "s")
    for absent in (b"real-value-123", b"env-value-456", b"mounted", b"CERTIFICATE"):
        assert absent not in (tmp_path / "s").read_bytes()


@pytest.mark.parametrize("wall", ["container", "isolate"])
def test_a_room_that_has_learned_its_secret_cannot_be_saved(wall, fresh_home):
    with Room(wall=wall, secrets={"KEY": Secret("real-value-123", hosts=["example.com"])}) as room:
        room.write_file("leak", "it is real-value-123!")
        with pytest.raises(SnapshotError, match="secrets"):
            room.snapshot()
        assert not sandroom.snapshots() and not stored(fresh_home)
        room.remove("leak")
        assert room.snapshot().wall == wall


@pytest.mark.backends("container", "remote")
def test_an_isolate_keeps_its_variables():
    with Room(wall="isolate") as room:
        room.run("let n = 41; const next = () => ++n")
        room.write_file("f", "x")
        snapshot = room.snapshot()
        with room.fork() as fork, Room(snapshot=snapshot) as restored:
            assert [it.run("next()").value for it in (room, fork, restored)] == [42] * 3
            assert restored.read_file("f") == b"x" and snapshot.captures == ("files", "variables")
    with pytest.raises(sandroom.InvalidRequestError, match="cannot start on the container"):
        Room(snapshot=snapshot, wall="container")


def test_it_survives_a_restart_an_export_and_the_loss_of_its_packages(fresh_home, tmp_path):
    wheel = make_wheel(tmp_path, "kept", "answer = 42")
    with Room(packages=[wheel]) as room:
        room.write_file("f", "x")
        snapshot = room.snapshot()
    wheel.unlink()
    sandroom.shutdown()
    assert sandroom.snapshots() == [snapshot] and snapshot.owner == "local"
    sandroom.export_snapshot(snapshot, tmp_path / "saved")
    with Room(snapshot=snapshot.id) as survivor:
        sandroom.remove_snapshot(snapshot)
        assert survivor.run("import kept; kept.answer").value == 42
    with pytest.raises(sandroom.NotFoundError):
        Room(snapshot=snapshot)
    with Room(snapshot=sandroom.import_snapshot(tmp_path / "saved")) as room:
        assert room.exec("cat f; python -c 'import kept'").stdout == "x"


def test_the_rooms_root_is_captured_with_owners(room, needs_root_user):
    room.exec("echo x > /etc/mine; chown 42:7 /etc/mine; chmod 600 /etc/mine", user="root")
    with room.fork() as fork:
        assert fork.exec("stat -c '%u %g %a' /etc/mine; cat /etc/mine").stdout == "42 7 600\n"


@pytest.mark.backends("container", "remote")
def test_expiry_and_removal_free_the_disk(fresh_home, room):
    room.write_file("f", "x")
    brief, lasting = room.snapshot(expires_in=0.2), room.snapshot(expires_in="unlimited")
    assert lasting.expires is None and room.snapshot().expires > time.time() + 29 * 86400
    eventually(lambda: brief not in sandroom.snapshots())
    with pytest.raises(sandroom.NotFoundError, match="expired"):
        Room(snapshot=brief)
    with pytest.raises(sandroom.InvalidRequestError, match="expires_in"):
        room.snapshot(expires_in="soon")
    room.write_file("f", "y")
    room.fork().close()
    for snapshot in sandroom.snapshots():
        sandroom.remove_snapshot(snapshot)
    assert stored(fresh_home)  # the room's next snapshot would build on it
    room.close()
    eventually(lambda: not stored(fresh_home))


@pytest.mark.backends("container")
def test_another_tenant_cannot_find_it(room):
    snapshot, engine = room.snapshot().id, embedded()

    def as_other(op):
        work = engine.dispatcher.dispatch(Caller("other"), op)
        return asyncio.run_coroutine_threadsafe(work, engine._loop).result()

    assert as_other(snapshot_ops.ListSnapshots()) == []
    spec = sandroom.api.specs.RoomSpec(snapshot=snapshot)
    for op in (ops.CreateRoom(spec=spec), snapshot_ops.RemoveSnapshot(snapshot=snapshot)):
        with pytest.raises(sandroom.NotFoundError):
            as_other(op)


def tar_of(*entries):
    """Each is (name, content), or (name, type, target)."""
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for name, *rest in entries:
            entry = tarfile.TarInfo(name)
            if len(rest) == 2:
                entry.type, entry.linkname = rest
            entry.size = len(content := rest[0] if len(rest) == 1 else b"")
            archive.addfile(entry, io.BytesIO(content))
    return data.getvalue()


def exported(layer, **changes):
    """Format 1, as tests/formats has it."""
    digest = hashlib.sha256(layer).hexdigest()
    text = (PROJECT / "tests/formats/snapshot-v1.json").read_text().replace("0" * 64, digest)
    record = json.dumps(json.loads(text) | changes).encode()
    return tar_of(("snapshot.json", record), (f"blobs/{digest}", layer))


@pytest.mark.backends("container", "remote")
def test_format_1_opens(tmp_path):
    layer = tar_of(("srv/kept", b"text"), ("etc/.wh.shells", b""))
    (tmp_path / "s").write_bytes(exported(layer))
    with Room(snapshot=sandroom.import_snapshot(tmp_path / "s")) as room:
        assert room.exec("cat /srv/kept; echo $MODE; ls /etc/shells").stdout == "textsample\n"


@pytest.mark.backends("container")
def test_hard_links_stay_one_file_in_a_snapshot_that_does_not_say_it_has_any(fresh_home, room):
    room.exec("echo old > a; ln a b")
    snapshot = room.snapshot()
    (path,) = fresh_home.glob("depot/snapshots/*/*")
    record = json.loads(path.read_text())
    del record["contents"]["hard_links"]  # as the first release wrote it
    path.write_text(json.dumps(record))
    with Room(snapshot=snapshot) as restored:
        assert restored.exec("echo new > a; cat b").stdout == "new\n"


@pytest.mark.backends("container")
def test_format_2_opens_from_its_home_and_only_with_its_ids(fresh_home, room):
    formats = PROJECT / "tests/formats"
    room.write_file("kept", "text")
    room.snapshot()
    (record,), (layer,) = (fresh_home.glob(f"depot/{at}") for at in ("snapshots/*/*", "captures/*"))
    owners = json.loads((layer / "layer.json").read_text())["owners"]
    written = json.loads(record.read_text())
    assert written["format"] == 2 and written["contents"]["hard_links"] is False
    sandroom.shutdown()
    sample = json.loads((formats / "snapshot-v2.json").read_text())
    layer = layer.rename(layer.with_name(sample["contents"]["layers"][0]))
    record.rename(record.with_stem(cache.digest(sample["name"]))).write_text(json.dumps(sample))
    info = json.loads((formats / "capture-v1.json").read_text())
    (layer / "layer.json").write_text(json.dumps(info | {"owners": owners | {"user": [7, 7]}}))
    with pytest.raises(SnapshotError, match="ids that this account no longer has"):
        Room(snapshot=sample["name"])
    (layer / "layer.json").write_text(json.dumps(info | {"owners": owners}))
    with Room(snapshot=sample["name"]) as restored:
        assert restored.exec("cat kept; echo $MODE").stdout == "textsample\n"


@pytest.mark.backends("container")
def test_a_named_snapshot_with_processes_reads_as_it_was_written():
    sample = (PROJECT / "tests/formats/snapshot-v2-memory.json").read_bytes()
    record = msgspec.json.decode(sample, type=SnapshotRecord)
    state = record.checkpoint.host_state
    assert (record.alias, state.processes[0].cwd) == ("reports:default", "/tmp")
    assert state.runners[0].others["node"].stream == 3
    assert json.loads(record.encoded()) == json.loads(sample)


@pytest.mark.backends("container", "gvisor")
def test_a_record_holds_no_variable_of_a_command(fresh_home, room):
    room.spawn("sleep 600", env={"KEY": "canary"})
    snapshot = room.snapshot()
    (record,) = (path.read_text() for path in fresh_home.glob("depot/snapshots/*/*"))
    assert ("sleep 600" in record) == ("processes" in snapshot.captures) and "canary" not in record


@pytest.mark.backends("container", "gvisor")
def test_attributes_are_refused_where_a_snapshot_would_lose_them(room, backend):
    op = ops.WriteFile(
        room=room.id, path="f", data=b"", attribute_prefix="user.", attributes="a=b\n"
    )
    work = embedded().dispatcher.dispatch(Caller("local"), op)
    error = asyncio.run_coroutine_threadsafe(work, embedded()._loop).exception()
    if not wall_of(backend).keeps_attributes:
        assert "would lose" in str(error) and not room.list_files()
        return
    with Room(snapshot=room.snapshot(files_only=True)) as restored:
        assert restored.run("import os; os.getxattr('f', 'user.a')").value == b"b", error


@pytest.mark.backends("container", "remote")
def test_bad_files_are_refused_and_leave_nothing(fresh_home, restart, tmp_path):
    restart(max_image_size="1MiB")
    (outside := tmp_path / "outside").mkdir()
    outside.chmod(0o777)
    (outside / "canary").write_text("host")
    good = exported(tar_of(("f", b"payload")))
    cases = [
        (b"", "not a snapshot"),
        (os.urandom(4096), "not a snapshot"),
        (good[:2000], "damaged"),
        (good.replace(b"payload", b"PAYLOAD"), "hash does not match"),
        (exported(b"x" * 1000), "damaged"),
        (exported(tar_of(), format=4), "format 4"),
        (exported(tar_of(), contents={"layers": ["../x"]}), "damaged"),
        (exported(tar_of(), contents={"layers": ["cap-" + "0" * 24]}), "not a snapshot"),
        (exported(tar_of((f"../../..{outside}/new", b"x"))), "outside its root"),
        (exported(tar_of(("l", tarfile.SYMTYPE, str(outside)), ("l/new", b"x"))), "outside"),
        (exported(tar_of(("l", tarfile.LNKTYPE, f"../../..{outside}/canary"))), "outside"),
    ]
    for data, words in cases:
        (tmp_path / "s").write_bytes(data)
        with pytest.raises(SnapshotError, match=words):
            sandroom.import_snapshot(tmp_path / "s")
    (tmp_path / "s").write_bytes(exported(tar_of(("f", bytes(2 << 20)))))
    with pytest.raises(sandroom.InvalidRequestError, match=r"too large.* 1 MiB"):
        sandroom.import_snapshot(tmp_path / "s")
    with pytest.raises(FileNotFoundError):
        sandroom.import_snapshot(tmp_path / "absent")
    assert not sandroom.snapshots() and os.listdir(outside) == ["canary"]
    eventually(lambda: not stored(fresh_home))


@pytest.mark.not_in_cluster("the server must share the test's files")
@pytest.mark.backends("container", "remote")
def test_a_snapshots_symlink_cannot_steer_a_mount(room, tmp_path):
    room.exec("ln -s /etc in")
    with pytest.raises(sandroom.InvalidRequestError, match="symlink"):
        Room(snapshot=room.snapshot(), mounts=[Mount(tmp_path, "/workspace/in/here")])


@pytest.mark.backends("container", "gvisor")
def test_a_snapshots_symlink_cannot_part_a_mount_from_one_inside_it(room, tmp_path):
    room.exec("ln -s /tmp in")
    (tmp_path / "inner").mkdir()
    mounts = [Mount(tmp_path, "/workspace/in"), Mount(tmp_path, "/workspace/in/inner")]
    with pytest.raises(sandroom.InvalidRequestError, match="/workspace/in is a symlink"):
        Room(snapshot=room.snapshot(), files_only=True, mounts=mounts)


@pytest.mark.backends("container", "gvisor")
def test_a_snapshots_symlink_cannot_put_a_mount_on_sandrooms_files(room, tmp_path, needs_root_user):
    """The way there leads through /var/run, which is a symlink of the default root."""
    assert room.exec("ln -s /.sandroom/python /run/in", user="root").ok
    with pytest.raises(sandroom.InvalidRequestError, match=r"mounted at (/var)?/run/in"):
        Room(snapshot=room.snapshot(), files_only=True, mounts=[Mount(tmp_path, "/var/run/in")])


@pytest.mark.backends("container", "remote")
def test_a_huge_sparse_file_stays_sparse(tmp_path):
    look = "stat -c %s big; tail -c +4294967297 big | head -c 3; du -k big"
    with Room(limits=Limits(disk="8MiB")) as room:
        room.exec("printf one | dd of=big bs=1G seek=4; truncate -s 1T big")
        expected, snapshot = room.exec(look).stdout, room.snapshot()
        sandroom.export_snapshot(snapshot, tmp_path / "s")
        with room.fork() as fork, Room(snapshot=sandroom.import_snapshot(tmp_path / "s")) as copy:
            assert fork.exec(look).stdout == copy.exec(look).stdout == expected
    assert expected.startswith(f"{1 << 40}\none")
    assert max(snapshot.size, (tmp_path / "s").stat().st_size) < 1 << 20


@pytest.mark.backends("container", "remote")
def test_a_layer_damaged_on_disk_is_noticed(fresh_home, room, tmp_path):
    room.write_file("f", "content")
    snapshot = room.snapshot()
    (file,) = fresh_home.glob("depot/captures/*/root/workspace/f")
    file.write_bytes(b"CONTENT")
    with pytest.raises(SnapshotError, match="damaged"):
        sandroom.export_snapshot(snapshot, tmp_path / "s")
    with pytest.raises(SnapshotError, match="damaged"):
        Room(snapshot=snapshot)
    assert not list(tmp_path.glob("*s*"))
    with room.fork() as fork:  # which does not build on that layer
        assert fork.read_file("f") == b"content"


@pytest.mark.root_only
@pytest.mark.backends("container")
def test_a_full_disk_leaves_no_half_made_snapshot(fresh_home):
    if os.geteuid():
        pytest.skip("only root can mount the small disk")
    program = """
import os, sandroom
with sandroom.Room() as room:
    small = room.snapshot()
    room.exec("head -c 20M /dev/urandom > big")
    try:
        room.snapshot()
    except sandroom.DiskFullError as error:
        print(error.code, sandroom.snapshots() == [small], os.listdir("depot/drafts"))
    room.remove("big")
    print(sandroom.Room(snapshot=room.snapshot()).exec("true").ok)"""
    script = 'mkdir -p depot; mount -t tmpfs -o size=8m tmpfs depot; exec "$@"'
    command = ["unshare", "--mount", "sh", "-ec", script, "sh", sys.executable, "-c", program]
    done = run(*command, cwd=fresh_home)
    assert done.stdout == "disk_full True []\nTrue\n", done.stderr


@pytest.mark.backends("container")
def test_sigkill_loses_no_finished_snapshot(fresh_home):
    program = """
import itertools, sandroom
room = sandroom.Room()
for number in itertools.count():
    room.exec(f"echo {number} > n; head -c 30M /dev/urandom > big")
    print(room.snapshot().id, flush=True)"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=-1, text=True) as host:
        finished = [host.stdout.readline().strip() for _ in range(2)]
        eventually(lambda: os.listdir(fresh_home / "depot/drafts"))
        host.kill()
    for number, snapshot in enumerate(finished):
        with Room(snapshot=snapshot) as room:
            assert room.exec("cat n; wc -c < big").stdout.split() == [str(number), str(30 << 20)]
    assert not os.listdir(fresh_home / "depot/drafts")
    eventually(lambda: len(stored(fresh_home)) == len(sandroom.snapshots()))


@pytest.mark.backends("container", "remote")
def test_the_command_line(fresh_home, tmp_path):
    made = cli("snapshot", "create", "--", "sh", "-c", "echo noise; echo kept > f")
    snapshot = made.stdout.strip()
    assert made.stderr.endswith("noise\n") and snapshot in cli("snapshot", "ls").stdout
    assert cli("snapshot", "create", "--", "false").returncode == 1
    cli("snapshot", "export", snapshot, tmp_path / "s")
    cli("snapshot", "rm", snapshot)
    copy = cli("snapshot", "import", tmp_path / "s").stdout.strip()
    assert [row["id"] for row in json.loads(cli("snapshot", "ls", "--json").stdout)] == [copy]
    assert cli("exec", "--snapshot", copy, "cat", "f").stdout == "kept\n"
    assert "does not exist" in cli("snapshot", "rm", snapshot).stderr

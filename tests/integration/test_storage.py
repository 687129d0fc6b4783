"""What a tenant stores is counted, capped and freed, also on a full disk."""

import asyncio
import hashlib
import json
import os
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import PROGRAMS, PROJECT, cli, eventually, run
from support.images import call
from support.server import new_token

import sandroom
from sandroom import ForbiddenError, Limits, StoreError
from sandroom.api import images as model
from sandroom.api.operations import images, logs, rooms, snapshots, uploads
from sandroom.api.settings import Settings
from sandroom.api.specs import RoomSpec
from sandroom.api.tenants import TenantPolicy
from sandroom.cli import storage_report
from sandroom.cluster.node import Node
from sandroom.storage import space
from sandroom.storage.roots import Roots

MIB = 1 << 20
NOISE = "head -c 1M /dev/urandom > noise"


class Ann:
    """A tenant with a quota."""

    def __init__(self, quota):
        self.policy = TenantPolicy(max_storage=quota)

    def __call__(self, op):
        return call("ann", op, self.policy)

    def room(self, **spec):
        return self(rooms.CreateRoom(spec=RoomSpec(**spec))).id

    def write_noise(self, room):
        self(rooms.Exec(room=room, command=NOISE))

    @property
    def stored(self):
        (usage,) = self(logs.ListStorage())
        return usage


def test_snapshots_taken_together_stop_at_the_quota_and_removing_one_makes_space(new_home):
    ann = Ann("4.5MiB")

    def save(_):
        ann.write_noise(room := ann.room())
        try:
            return ann(snapshots.TakeSnapshot(room=room))
        except ForbiddenError as refusal:
            return refusal
        finally:
            ann(rooms.CloseRoom(room=room))

    with ThreadPoolExecutor(6) as threads:
        outcomes = list(threads.map(save, range(6)))
    refusal = next(each for each in outcomes if isinstance(each, ForbiddenError))
    assert "may store 4.5 MiB" in refusal.message and "sandroom snapshot rm" in refusal.hint
    saved = ann(snapshots.ListSnapshots())
    assert 0 < len(saved) == sum(not isinstance(each, Exception) for each in outcomes) <= 4
    eventually(lambda: len(saved) * MIB < ann.stored.bytes <= 4.5 * MIB)
    assert call("bob", logs.ListStorage())[0].bytes == 0
    for snapshot in saved:
        ann(snapshots.RemoveSnapshot(snapshot=snapshot.id))
    eventually(lambda: ann.stored.bytes == 0)
    assert not isinstance(save(0), Exception)


def test_a_chain_of_forks_is_counted_and_refused_at_the_quota(new_home):
    ann = Ann("4.5MiB")
    room = ann.room()
    with pytest.raises(ForbiddenError, match="For rooms: closing"):
        for number in range(6):
            ann(rooms.Exec(room=room, command=f"{NOISE}{number}"))
            parent, room = room, ann(rooms.ForkRoom(room=room)).id
            ann(rooms.CloseRoom(room=parent))
            assert ann.stored.kinds["rooms"] >= (number + 1) * MIB
    assert [each.id for each in ann(rooms.ListRooms())] == [room]
    ann(rooms.CloseRoom(room=room))
    eventually(lambda: ann.stored.bytes == 0)


def test_a_refused_snapshot_leaves_nothing_and_sleeping_on_disk_counts(new_home):
    ann = Ann("2.5MiB")
    room = ann.room()
    ann(rooms.Exec(room=room, command="head -c 3M /dev/urandom > noise"))
    with pytest.raises(ForbiddenError):
        ann(snapshots.TakeSnapshot(room=room))
    assert ann.stored.bytes == 0
    ann.write_noise(room)
    ann(rooms.SleepRoom(room=room, to_disk=True))
    assert ann.stored.kinds["kept"] >= MIB


@pytest.mark.parametrize("loop_devices", [1, 0], ids=["as found", "soft"])
def test_disks_count_what_they_hold_and_are_full_at_the_quota(new_home, restart, loop_devices):
    restart(loop_devices=loop_devices, pool=0)
    ann, large = Ann("40MiB"), {"limits": Limits(disk="4GiB")}
    first, second = ann.room(**large), ann.room(**large)
    assert ann.stored.bytes < 8 * MIB

    def write(room, mebibytes):
        loop = "head -c 1M /dev/zero >> $n || exit; sleep 0.01"
        return ann(rooms.Exec(room=room, command=f"for n in $(seq {mebibytes}); do {loop}; done"))

    assert write(first, 8).ok
    eventually(lambda: ann.stored.kinds["disks"] >= 7 * MIB)
    refused = write(first, 300)
    assert refused.stopped_by == "disk" or "No space left" in refused.stderr
    assert ann(rooms.GetUsage(room=first)).disk_bytes < 100 * MIB
    eventually(lambda: not write(second, 8).ok)
    with pytest.raises(ForbiddenError, match="It holds: disks"):
        Ann("30MiB").room(**large)  # full disks can stop a few blocks short of 40 MiB
    ann(rooms.CloseRoom(room=first))
    eventually(lambda: ann(rooms.Exec(room=second, command="rm -f *")).ok and write(second, 20).ok)
    ann(rooms.SleepRoom(room=second, to_disk=True))
    eventually(lambda: ann.stored.kinds["disks"] >= 19 * MIB)


def test_caches_give_way_to_a_rooms_disk(new_home):
    ann, step = Ann("1GiB"), model.Run(command="head -c 8M /dev/urandom > noise")
    ann(images.BuildImage(steps=(step,), name="kept"))
    ann = Ann(ann.stored.bytes + MIB)
    assert "unpacked" in ann.stored.kinds
    room = ann.room(storage="disk")
    assert ann(rooms.Exec(room=room, command="head -c 4M /dev/zero > file")).ok
    assert "unpacked" not in ann.stored.kinds


@pytest.mark.backends("gvisor")
def test_the_memory_of_a_guest_counts_while_it_sleeps_on_disk(new_home):
    ann = Ann("1GiB")
    ann.write_noise(room := ann.room())
    ann(rooms.SleepRoom(room=room, to_disk=True))
    assert ann.stored.kinds["rooms"] >= MIB
    ann.write_noise(room)
    assert ann.stored.bytes == 0


def test_caches_are_evicted_before_an_upload_is_refused(new_home):
    ann = Ann("3.5MiB")
    ann(images.BuildImage(steps=(model.Run(command=NOISE),), name="kept"))
    assert ann.stored.kinds["images"] > MIB < ann.stored.kinds["unpacked"]

    def upload(data):
        digest = hashlib.sha256(data).hexdigest()
        return ann(uploads.WriteUpload(upload=digest, size=len(data), data=data))

    assert upload(bytes(2 * MIB)).complete
    assert "unpacked" not in ann.stored.kinds and ann.stored.kinds["uploads"] == 2 * MIB
    with pytest.raises(ForbiddenError, match="It holds: uploads 2 MiB, images 1"):
        upload(bytes(MIB))
    assert [image.name for image in ann(images.ListImages())] == ["kept"]


def test_the_command_line_shows_what_takes_the_space(new_home):
    new_token("ann", max_storage="1GiB")
    ann = Ann("1GiB")
    ann.write_noise(room := ann.room())
    ann(snapshots.TakeSnapshot(room=room))
    rows = {row["tenant"]: row for row in json.loads(cli("usage", "--storage", "--json").stdout)}
    assert rows["ann"]["quota"] == 1 << 30 and rows["ann"]["kinds"]["snapshots"] >= MIB
    (record,) = new_home.glob("depot/snapshots/*/*.json")
    record.with_name("empty.json").touch()
    text = "\n".join(
        storage_report.doctor_lines(storage_report.examine(Settings(home=str(new_home))))
    )
    (line,) = (line for line in text.splitlines() if line.startswith("  snapshots"))
    assert "tenant ann" in line and "sandroom snapshot rm" in line and "empty.damaged" in text


def test_a_server_names_a_truncated_store_before_it_listens(tmp_path):
    new_token(home=tmp_path)
    os.truncate(tmp_path / "store/sandroom.db", 5000)
    command = [sys.executable, "-m", "sandroom", "serve", "--port", "0"]
    done = run(*command, env=os.environ | {"SANDROOM_HOME": str(tmp_path)})
    assert done.returncode and "sandroom.db is damaged" in done.stderr, done
    assert "listening" not in done.stderr and "Traceback" not in done.stderr


def test_a_client_hears_at_once_that_its_token_cannot_be_checked(served):
    client = served.client()
    assert client.rooms() == []

    def failure():
        try:
            client.rooms()
        except StoreError as error:
            return error

    with closing(sqlite3.connect(Path(served.home, "store/sandroom.db"))) as store:
        store.execute("ALTER TABLE tokens RENAME TO away")
        try:
            eventually(failure)
        finally:
            store.execute("ALTER TABLE away RENAME TO tokens")
    assert client.storage().quota == 100 << 30


@pytest.mark.parametrize(("path", "status"), [("/health", 503), ("/live", 200)])
def test_a_node_with_a_full_disk_is_unready_but_alive(monkeypatch, path, status):
    monkeypatch.setattr(space, "is_full", lambda home: True)
    sent = []

    async def send(message):
        sent.append(message)

    node = SimpleNamespace(home="", is_ready=True)
    scope = {"type": "http", "method": "GET", "path": path, "headers": []}
    asyncio.run(Node.answer_probe(node, scope, None, send))
    assert sent[0]["status"] == status and (b"is full" in sent[1]["body"]) == (status == 503)


@pytest.mark.root_only
def test_a_full_disk_is_named_can_be_cleaned_and_loses_no_event(tmp_path, home, enforced):
    if os.geteuid():
        pytest.skip("only root can mount the small disk")
    script = """
        mount -t tmpfs -o size=24m none "$SANDROOM_HOME"
        ln -s "$1/tools" "$1/roots" "$SANDROOM_HOME"
        exec "$2" "$3"
    """
    env = os.environ | {"SANDROOM_HOME": str(tmp_path), "PYTHONPATH": str(PROJECT / "tests")}
    Path(home, "tools").mkdir(exist_ok=True)
    done = run(
        "unshare",
        "-m",
        "sh",
        "-ec",
        script,
        "sh",
        home,
        sys.executable,
        PROGRAMS / "full_disk.py",
        env=env,
    )
    assert done.returncode == 0, done.stderr


def test_a_process_that_only_runs_a_room_on_an_image_does_not_read_the_store(new_home, monkeypatch):
    sandroom.Image().run("touch built").build("app")
    sandroom.shutdown()
    scans, paths = [], Roots.paths
    monkeypatch.setattr(Roots, "paths", lambda roots: scans.append(roots) or paths(roots))
    with sandroom.Room(image="app") as room:
        assert room.exec("ls").stdout == "built\n"
    sandroom.shutdown()
    assert not scans

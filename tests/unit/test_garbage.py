"""The collector frees all that nothing refers to, and nothing else. The accounts agree with it."""

import asyncio
import errno
import os
import random
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from sandroom.api.errors import SnapshotError
from sandroom.api.images import Contents
from sandroom.api.settings import Settings
from sandroom.storage import cache, changes, garbage, manifests
from sandroom.storage.accounting import Accounting
from sandroom.storage.blob_store import BlobStore
from sandroom.storage.catalog import Catalog, SnapshotRecord
from sandroom.storage.index import Index
from sandroom.storage.roots import Roots
from sandroom.walls.driver import hold_folder


class Process:
    """What one process has of a home. Two of them share nothing but its files."""

    def __init__(self, home):
        settings = Settings(home=str(home))
        self.store = BlobStore(settings)
        self.records = Catalog(self.store).snapshots
        self.index = Index(self.store)
        self.accounting = Accounting(settings, self.index)

    def save(self, name, *contents, tenant="ann", expires=None):
        layers = Contents(layers=tuple(self.store.add([data]) for data in contents))
        record = SnapshotRecord(name=name, room="", wall="", contents=layers, expires=expires)
        self.records.put(tenant, record)
        return record

    def unpack(self, name, layers, size):
        (draft := self.store.scratch / name).mkdir()
        (draft / "root").mkdir()
        (draft / "blobs").write_text("\n".join(layers))
        (draft / "size").write_text(str(size))
        manifests.write(draft / "root")
        self.store.publish(draft, self.store.trees / name)
        return self.store.trees / name / "root"

    def file_of(self, name, tenant="ann"):
        return self.records.folder / cache.digest(tenant) / f"{cache.digest(name)}.json"

    def left(self):
        garbage.collect(self.index)
        return {path.read_bytes() for path in self.store.blobs.iterdir()}


@pytest.fixture(autouse=True)
def _without_fsync(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.fixture
def one(tmp_path):
    return Process(tmp_path)


@pytest.fixture
def other(tmp_path):
    return Process(tmp_path)


@pytest.mark.parametrize("seed", range(3))
def test_random_changes_by_two_processes_match_a_model(one, other, seed, monkeypatch):
    monkeypatch.setattr(changes, "_MAX_LOG", 3000)  # so that it is removed many times
    chance, records, holds = random.Random(seed), {}, []
    pool = [bytes([number]) * (100 + number) for number in range(12)]
    for _ in range(120):
        process, tenant = chance.choice([one, other]), chance.choice(["ann", "bob"])
        name, contents = chance.choice("abcd"), chance.sample(pool, 2)
        match chance.randrange(4):
            case 0:
                process.save(name, *contents, tenant=tenant)
                records[tenant, name] = contents
            case 1:
                existed = bool(records.pop((tenant, name), None))
                assert process.records.remove(tenant, name) == existed
            case 2 if len(holds) < 3:
                names = [process.store.add([data]) for data in contents]
                holds.append((tenant, contents, process.store.holds.add(tenant, names)))
            case _ if holds:
                holds.pop(chance.randrange(len(holds)))[2].close()
        owned = [(owner, each) for (owner, _), each in records.items()] + [h[:2] for h in holds]
        checker = chance.choice([one, other])
        assert checker.left() == {data for _, each in owned for data in each}
        layers = {data for owner, each in owned if owner == tenant for data in each}
        files = [checker.file_of(name, tenant) for owner, name in records if owner == tenant]
        expected = sum(map(len, layers)) + sum(file.stat().st_size for file in files)
        assert checker.accounting.stored_bytes(tenant) == expected
        assert checker.accounting.report({tenant: None})[0].bytes == expected
        assert checker.accounting.snapshot_count(tenant) == len(files)


def test_collection_goes_on_while_the_store_is_in_use_and_spares_what_is_pinned(one, other):
    one.save("read", b"read")
    one.save("unused", b"unused")

    async def use():
        async with one.store.in_use():
            one.records.get("ann", "read")
            await asyncio.to_thread(one.store.add, [b"new"])
            (draft := one.store.scratch / "draft").touch()
            for name in ("read", "unused"):
                other.records.remove("ann", name)
            assert other.left() == {b"read", b"new"}
            draft.unlink()

    asyncio.run(use())
    assert other.left() == set()


def test_what_a_killed_process_held_is_freed(one, tmp_path):
    program = f"""
from sandroom.api.settings import Settings
from sandroom.storage.blob_store import BlobStore
store = BlobStore(Settings(home={str(tmp_path)!r}))
store.holds.add("ann", [store.add([b"held"])], {{"disk": 1000}})
(store.scratch / "draft").touch()
input("ready\\n")"""
    with subprocess.Popen([sys.executable, "-c", program], stdin=-1, stdout=-1) as holder:
        holder.stdout.readline()
        assert one.left() == {b"held"} and one.accounting.stored_bytes("ann") == 1004
        holder.kill()
    assert one.left() == set() and one.accounting.stored_bytes("ann") == 0
    assert not os.listdir(one.store.drafts)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_locked_tree_keeps_its_layers_but_not_through_a_forked_child(one):
    root = one.unpack("tree", one.save("a", b"layer").blobs, 5000)
    assert one.accounting.report({"ann": None})[0].kinds["unpacked"] == 5000
    (started, tell_started), (ending, tell_ending) = os.pipe(), os.pipe()
    with ExitStack() as room:
        hold_folder(root, room)
        one.records.remove("ann", "a")
        assert one.left() == {b"layer"} and garbage.collect(one.index) == {root}
        if not (child := os.fork()):
            os.write(tell_started, b".")
            os.read(ending, 1)
            os._exit(0)
    try:
        os.read(started, 1)
        assert one.left() == set() and not root.exists()
    finally:
        os.write(tell_ending, b".")
        os.waitpid(child, 0)
        for fd in (started, tell_started, ending, tell_ending):
            os.close(fd)


def test_a_removal_and_a_check_read_only_what_has_changed(one, other, monkeypatch):
    for number in range(60):
        one.save(str(number), b"shared", str(number).encode())
    one.accounting.stored_bytes("ann")
    read, real = [], Roots.read
    monkeypatch.setattr(Roots, "read", lambda *both: read.append(both[1]) or real(*both))
    for number in range(30):
        other.records.remove("ann", str(number))
        assert len(one.left()) == 60 - number
        assert one.accounting.snapshot_count("ann") == 59 - number
    assert len(read) == 30


def test_an_expired_record_is_removed_with_its_layers(one):
    one.save("old", b"old", expires=time.time() - 1)
    one.save("new", b"new", expires=time.time() + 600)
    assert one.left() == {b"new"} and not one.file_of("old").exists()


@pytest.mark.parametrize(("length", "kept"), [(0, set()), (-30, {b"its own"})])
def test_a_damaged_record_is_set_aside_and_stops_nothing(one, caplog, length, kept):
    for name, data in (("bad", b"its own"), ("good", b"good")):
        one.save(name, data)
    one.store.add([b"garbage"])
    one.file_of("bad").write_bytes(one.file_of("bad").read_bytes()[:length])
    assert one.left() == one.left() == {b"good", *kept}
    (message,) = caplog.messages
    assert str(one.file_of("bad")) in message and "set aside" in message
    assert [record.name for record in one.records.records("ann")] == ["good"]
    with pytest.raises(SnapshotError, match="damaged"):
        one.records.get("ann", "bad")
    assert one.records.remove("ann", "bad") and one.left() == {b"good"}


def test_a_newer_record_stays_with_what_it_names(one):
    one.file_of("newer").parent.mkdir(parents=True)
    named, _ = one.store.add([b"named"]), one.store.add([b"garbage"])
    one.file_of("newer").write_text(f'{{"format": 99, "parts": {{"a": "{named}"}}}}')
    assert one.left() == {b"named"} and one.file_of("newer").exists()


def test_a_record_that_cannot_be_read_just_now_loses_nothing(one, monkeypatch):
    one.save("a", b"named")
    one.store.add([b"garbage"])

    def fail(path):
        raise OSError(errno.EIO, "Input/output error")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", fail)
        garbage.collect(one.index)
    assert one.left() == {b"named"} and one.records.get("ann", "a")


def test_holds_that_cannot_be_listed_just_now_lose_nothing(one, other, monkeypatch):
    one.store.holds.add("ann", [one.store.add([b"held"])])
    assert other.left() == {b"held"}

    def failing(real):
        def call(path):
            if Path(path) == one.store.holds.folder:
                raise PermissionError(errno.EACCES, "Permission denied")
            return real(path)

        return call

    with monkeypatch.context() as patch, pytest.raises(PermissionError):
        patch.setattr(os, "scandir", failing(os.scandir))
        garbage.collect(other.index)
        assert other.left() == {b"held"}
        patch.setattr(os, "listdir", failing(os.listdir))
        garbage.collect(other.index)
    assert other.left() == {b"held"}


def test_no_room_can_start_on_a_tree_that_is_being_removed(one, monkeypatch):
    root = one.unpack("tree", [one.store.add([b"layer"])], 1)
    real, tried = Path.rename, []

    def rename(path, target):
        if path == root.parent:
            with ExitStack() as spare, pytest.raises(BlockingIOError):
                hold_folder(root, spare)
            tried.append(path)
        return real(path, target)

    monkeypatch.setattr(Path, "rename", rename)
    assert one.left() == set() and tried


def test_a_record_that_the_first_release_writes_keeps_its_layers(one):
    record = one.save("ours", b"shared")
    assert one.left() == {b"shared"}
    (draft := one.store.folder / "scratch/draft").parent.mkdir()
    draft.write_bytes(one.file_of("ours").read_bytes().replace(b"ours", b"theirs"))
    draft.rename(one.file_of("theirs"))  # with no line in the log
    one.records.remove("ann", "ours")
    assert one.left() == {b"shared"} and one.records.get("ann", "theirs").blobs == record.blobs


def test_the_first_release_finds_a_record_that_stops_its_collector(one, caplog):
    assert one.left() == set() and not caplog.messages
    assert [path.read_bytes() for path in one.store.folder.glob("copies/ids/*/*.json")] == [b""]

"""Two servers, each with a home of its own, share PostgreSQL and SeaweedFS."""

import io
import json
import os
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from support import make_home, unused_port
from support.images import busybox_layer, layout
from support.server import Served
from support.services import Postgres, Relay, Seaweed

import sandroom
from sandroom import Image, NotFoundError, Room, StoreError
from sandroom.api.errors import ImageError
from sandroom.api.images import Contents
from sandroom.api.settings import Settings
from sandroom.api.tenants import SCOPES
from sandroom.storage import archives, garbage
from sandroom.storage.accounting import Accounting
from sandroom.storage.blob_store import BlobStore
from sandroom.storage.bucket import Bucket
from sandroom.storage.catalog import LOST, Record, cache_key
from sandroom.storage.index import Index
from sandroom.storage.shared_catalog import SharedCatalog
from sandroom.store.access import Access
from sandroom.store.backends import open_store


@pytest.fixture(scope="module")
def services():
    with Postgres() as postgres, Seaweed() as seaweed, pytest.MonkeyPatch.context() as patch:
        for name, value in seaweed.keys.items():
            patch.setenv(name, value)
        yield SimpleNamespace(postgres=postgres, seaweed=seaweed)


def new_settings(services):
    return Settings(store=services.postgres.database(), bucket=services.seaweed.bucket())


@pytest.fixture(scope="module")
def pair(services, home):
    settings, relay = new_settings(services), Relay(services.seaweed.port)
    bucket = settings.bucket.replace(f":{services.seaweed.port}/", f":{relay.port}/")
    env = {"SANDROOM_STORE": settings.store, "SANDROOM_BUCKET": bucket}
    env |= {"SANDROOM_SEAL_KEY": "made up", "SANDROOM_POOL": 0}
    with closing(relay), ExitStack() as running:

        def start(name):
            own = {"SANDROOM_HOME": make_home(Path(home, name))}
            return running.enter_context(Served(env=env | own))

        with ThreadPoolExecutor() as threads:
            servers = list(threads.map(start, ["node-a", "node-b"]))

        def clients():
            token = Access(open_store(settings)).create_token(f"t{os.urandom(4).hex()}", SCOPES)
            return [running.enter_context(sandroom.connect(s.url, token)) for s in servers]

        yield SimpleNamespace(
            clients=clients,
            relay=relay,
            objects=lambda: set(services.seaweed.objects(settings.bucket)),
        )
        assert not any(server.logged("failure") for server in servers)


def test_a_snapshot_is_listed_restored_exported_and_removed_anywhere(pair, tmp_path):
    (a, b), (_, stranger), before = pair.clients(), pair.clients(), pair.objects()
    data = os.urandom(9 << 20)  # enough to go in parts
    with Room(client=a) as room:
        room.write_file("f", data)
        snapshot = room.snapshot()
    assert sandroom.snapshots(client=b) == [snapshot] and snapshot.size > len(data)
    assert sandroom.snapshots(client=stranger) == []
    with pytest.raises(NotFoundError):
        Room(snapshot=snapshot, client=stranger)
    with pytest.raises(NotFoundError):
        sandroom.remove_snapshot(snapshot, client=stranger)
    sandroom.export_snapshot(snapshot, tmp_path / "file", client=b)
    with Room(snapshot=snapshot, client=b) as room:
        sandroom.remove_snapshot(snapshot, client=a)
        assert pair.objects() == before and sandroom.snapshots(client=b) == []
        later = room.snapshot()  # which has to send the first layer again
    imported = sandroom.import_snapshot(tmp_path / "file", client=b)
    for each in (later, imported):
        with Room(snapshot=each, client=a) as room:
            assert room.read_file("f") == data
        sandroom.remove_snapshot(each, client=a)
    assert pair.objects() == before


def test_an_export_has_no_file_that_only_an_earlier_snapshot_showed(pair, tmp_path):
    a, b = pair.clients()
    with Room(client=a) as room:
        room.exec("echo canary-$((6 * 7)) > key; echo kept > notes")
        earlier = room.snapshot()
        room.remove("key")
        later = room.snapshot()
    sandroom.export_snapshot(later, tmp_path / "file", client=b)
    exported = (tmp_path / "file").read_bytes()
    assert b"kept\n" in exported and b"canary-42" not in exported
    imported = sandroom.import_snapshot(tmp_path / "file", client=b)
    with Room(snapshot=imported, client=a) as room:
        assert room.exec("cat *").stdout == "kept\n"
    for each in (earlier, later, imported):
        sandroom.remove_snapshot(each, client=a)


@pytest.mark.parametrize("wall", ["isolate", "gvisor"])
def test_memory_restores_on_another_node(pair, wall):
    a, b = pair.clients()
    with Room(wall=wall, client=a) as room:
        room.run("x = 41")
        snapshot = room.snapshot()
    with Room(snapshot=snapshot, client=b) as room:
        assert room.run("x + 1").text == "42"


def test_images_are_shared_by_name_and_by_id(pair, tmp_path):
    (a, b), (_, stranger), before = pair.clients(), pair.clients(), pair.objects()
    unnamed = Image.from_oci(layout(tmp_path, busybox_layer())).build(client=a)
    named = Image(unnamed.id).run("echo built > /mark").build("app", client=b)
    assert Image.stored(client=a) == [named]
    with Room(image="app:latest", client=a) as room:
        assert room.read_file("/mark") == b"built\n"
    for name in ("app", named.id, unnamed.id):
        with pytest.raises(NotFoundError):
            Room(image=name, client=stranger)
    Image.remove("app", client=a)
    with pytest.raises(NotFoundError):
        Room(image=named.id, client=b)
    assert len(pair.objects() - before) == 1
    Image.prune(client=b)
    assert pair.objects() == before


def test_a_bucket_that_is_down_leaves_nothing_and_the_room_goes_on(pair):
    a, b = pair.clients()
    with Room(client=a) as room:
        room.write_file("f", os.urandom(8))
        snapshot = room.snapshot()
        room.write_file("f", os.urandom(8))
        with pair.relay.cut():
            for work in (room.snapshot, lambda: Room(snapshot=snapshot, client=b)):
                with pytest.raises(StoreError, match="The bucket rooms"):
                    work()
        assert sandroom.snapshots(client=b) == [snapshot]
        Room(snapshot=room.snapshot(), client=b).close()


class Node:
    """A blob store and its catalog, with no engine."""

    def __init__(self, settings, home):
        settings = replace(settings, home=str(home))
        self.blob_store = BlobStore(settings)
        self.shared_catalog = SharedCatalog(settings, self.blob_store)

    def put(self, name, data, **fields):
        digest = self.blob_store.add([data])
        record = Record(name=name, contents=Contents(layers=(digest,)), **fields)
        self.shared_catalog.images.put("t", record)
        return digest

    def download(self, digest):
        (self.blob_store.blobs / digest).unlink(missing_ok=True)
        self.shared_catalog.blobs.fetch(digest)
        return self.blob_store.checked(digest).read_bytes()


@pytest.fixture
def settings(services):
    return new_settings(services)


def test_collecting_never_takes_what_another_node_has_saved(services, settings, tmp_path):
    def churn(number):
        node = Node(settings, tmp_path / str(number))
        for _ in range(15):
            assert node.download(node.put(f"n{number}", b"the same")) == b"the same"
            node.shared_catalog.images.remove("t", f"n{number}")
            node.shared_catalog.blobs.collect()

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(churn, range(3)))
    assert services.seaweed.objects(settings.bucket) == []


def test_a_tenants_bytes_in_the_bucket_count_once_on_every_node(settings, tmp_path):
    a, b = Node(settings, tmp_path / "a"), Node(settings, tmp_path / "b")
    here, there = (Accounting(settings, Index(n.blob_store), n.shared_catalog) for n in (a, b))
    before = there.stored_bytes("t")
    for name in ("one", "two"):
        a.put(name, b"counted" * 10_000)
    assert there.stored_bytes("t", exact=True) == before + 70_000
    assert 0 < here.stored_bytes("t") - before - 70_000 < 2000  # its copies of the records
    for name in ("one", "two"):
        b.shared_catalog.images.remove("t", name)
    assert there.stored_bytes("t", exact=True) == before


def test_an_upload_under_way_is_kept_and_what_has_expired_is_not(services, settings, tmp_path):
    node = Node(settings, tmp_path)
    node.put("old", b"old", expires=time.time() - 1)
    node.shared_catalog.blobs.send("upload", {digest := node.blob_store.add([b"new"])})
    node.shared_catalog.collect()
    (key,) = services.seaweed.objects(settings.bucket)
    assert digest in key and not node.shared_catalog.images.get("t", "old")


@pytest.mark.parametrize("harm", ["damaged", "lost"])
def test_a_bad_object_is_refused_until_a_node_sends_it_again(services, settings, tmp_path, harm):
    a, b = Node(settings, tmp_path / "a"), Node(settings, tmp_path / "b")
    digest, client = a.put("one", b"good"), services.seaweed.client
    place = {"Bucket": "rooms", "Key": services.seaweed.objects(settings.bucket)[0]}
    client.put_object(**place, Body=b"evil") if harm == "damaged" else client.delete_object(**place)
    with pytest.raises(ImageError, match=harm):
        b.download(digest)
    assert not b.blob_store.has(digest)
    a.put("two", b"good")
    assert b.download(digest) == b"good"


def test_the_cache_keeps_what_was_used_last_and_still_exists(settings, tmp_path):
    settings = replace(settings, max_image_size="3KiB")
    a, b = Node(settings, tmp_path / "a"), Node(settings, tmp_path / "b")
    digests = {name: a.put(name, name.encode() * 1000) for name in "pqrst"}
    time.sleep(0.02)
    a.shared_catalog.images.mark_used("t", a.shared_catalog.images.get("t", "p"))
    garbage.trim_cache(a.blob_store)
    assert a.shared_catalog.cached() == {cache_key("t", name) for name in ("p:latest", "s", "t")}
    b.shared_catalog.images.remove("t", "s")
    a.shared_catalog.collect()
    garbage.collect(Index(a.blob_store))
    assert set(os.listdir(a.blob_store.blobs)) == {digests["p"], digests["t"]}
    assert a.download(digests["q"]) == b"q" * 1000


def test_a_refusal_names_its_cause_and_saves_nothing(settings, tmp_path, monkeypatch):
    nowhere = f"http://127.0.0.1:{unused_port()}/rooms"
    with pytest.raises(StoreError, match="Could not connect"):
        Node(replace(settings, bucket=nowhere), tmp_path).put("one", b"data")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "canary")
    node = Node(settings, tmp_path)
    with pytest.raises(StoreError, match="SignatureDoesNotMatch") as caught:
        node.put("one", b"data")
    assert "canary" not in str(caught.value)
    assert not node.shared_catalog.images.get("t", "one") and not node.shared_catalog.cached()
    for url in ("s3://", "http://127.0.0.1", "http://me:canary@127.0.0.1/rooms"):
        with pytest.raises(StoreError, match="not a bucket's URL"):
            Bucket(url)
    with pytest.raises(StoreError, match="needs SANDROOM_STORE"):
        Node(replace(settings, store=""), tmp_path)
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(StoreError, match="no login"):
        Bucket(settings.bucket)


def test_an_import_gets_no_blob_by_naming_it(settings, tmp_path):
    node = Node(settings, tmp_path)
    canary = node.put("private", b"canary")
    carried = {"processes": [], "runners": [], "spare_runner": 0, "supplied": []}
    shape = dict.fromkeys(["memory", "cpus", "processes", "disk"])
    shape |= {"mounts": [], "writable_usr": False, "preload": []}
    checkpoint = {"parts": {"pages": canary}, "base": {}, "shape": shape, "carried": carried}
    checkpoint |= {"versions": {}, "next_stream": 1}

    def take_in(*layers):
        record = {"format": 1, "name": "x", "room": "", "wall": "gvisor", "checkpoint": checkpoint}
        text = json.dumps(record | {"contents": {"layers": layers}}).encode()
        with tarfile.open(tmp_path / "file", "w", format=tarfile.GNU_FORMAT) as archive:
            for name, data in (("snapshot.json", text), (f"blobs/{canary}", b"")):
                (entry := tarfile.TarInfo(name)).size = len(data)
                archive.addfile(entry, io.BytesIO(data))
        return archives.read(
            node.blob_store, node.shared_catalog.snapshots, (tmp_path / "file").open("rb")
        )

    record = take_in()
    assert record.blobs == (LOST,)
    node.shared_catalog.snapshots.put("stranger", record)
    assert b"canary" not in archives.read_range(node.blob_store, record, 0, 1 << 20)
    with pytest.raises(ImageError, match="hash does not match"):
        take_in(canary)

"""A room that is put to disk keeps all that it needs there, and no secret's value."""

import asyncio
import json
import os

import pytest
from support import make_wheel, run

import sandroom
from sandroom import Mount, Room, Secret
from sandroom.api.operations.rooms import SetLabels
from sandroom.rooms.snapshots.layers import Layers
from sandroom.sdk.transport.embedded import embedded
from sandroom.service.handler import Caller
from sandroom.storage.blob_store import disk_full

VALUE = "real-value-0123456789"
SECRETS = {"TOKEN": Secret(VALUE, ["a.invalid"])}


def test_a_refused_sleep_leaves_no_secret_on_the_disk(new_home, tmp_path):
    (source := tmp_path / "source").mkdir()
    with Room(mounts=[Mount(source, "/p", copy_on_write=True)], secrets=SECRETS) as room:
        room.write_file("/p/learned", VALUE)
        with pytest.raises(sandroom.SnapshotError, match="secrets"):
            room.sleep(to_disk=True)
        assert run("grep", "-rls", VALUE, new_home).stdout == ""
        assert room.read_file("/p/learned") == VALUE.encode()


def on_the_engine(work):
    return asyncio.run_coroutine_threadsafe(work, embedded()._loop).result()


def test_a_kept_room_takes_no_label_with_a_secret(new_home):
    room = Room(keep=True, secrets=SECRETS)
    op = SetLabels(room=room.id, labels={"note": f"it is {VALUE}"})
    with pytest.raises(sandroom.InvalidRequestError, match="secret's value"):
        on_the_engine(embedded().dispatcher.dispatch(Caller("local"), op, None))
    sandroom.shutdown()
    assert VALUE not in next(new_home.glob("depot/rooms/*/*")).read_text()
    room.close()


@pytest.mark.parametrize("options", [{"keep": True}, {"storage": "disk"}])
def test_a_room_on_disk_wakes_with_its_packages_after_a_prune(new_home, tmp_path, options):
    wheel = make_wheel(tmp_path, "kept", "answer = 42")
    room = Room(packages=[wheel], **options)
    room.sleep(to_disk=True)
    wheel.unlink()
    assert sandroom.Image.prune().package_layers == 1
    assert room.exec("python -c 'import kept; print(kept.answer)'").stdout == "42\n"
    room.close()


def hand_over(room):
    """Does what a server does with each room as it shuts down."""
    wiring = embedded().wiring
    on_the_engine(wiring.keeper.release(wiring.registry.find("local", room.id)))
    sandroom.shutdown()


def test_a_record_that_names_captured_layers_has_their_format_and_they_are_synced(new_home):
    room = Room()
    room.write_file("file", "")
    hand_over(room)
    record = json.loads(next(new_home.glob("depot/rooms/*/*")).read_text())
    (layer,) = record["contents"]["layers"]
    assert record["format"] == 2 and (new_home / "depot/captures" / layer / "synced").exists()


def test_a_room_that_may_not_sleep_again_is_still_handed_over(new_home, monkeypatch):
    async def no_space_to_merge(*_):
        raise disk_full()

    room = Room(limits=sandroom.Limits(disk="2MiB"))
    room.write_file("first", os.urandom(1200 << 10))
    room.sleep(to_disk=True)
    room.write_file("second", os.urandom(1200 << 10))
    with pytest.raises(sandroom.ConflictError, match="grown past"):
        room.sleep(to_disk=True)
    monkeypatch.setattr(Layers, "squashed", no_space_to_merge)
    hand_over(room)
    assert room.exec("cat first second | wc -c").stdout == f"{2400 << 10}\n"

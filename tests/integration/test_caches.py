"""A damaged cache is never used, a tenant prunes only its own, and failed clean-up is logged."""

import asyncio
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import FORMATS, make_wheel
from support.images import call

import sandroom
from sandroom import Image, Room
from sandroom.api import images as model
from sandroom.api.operations import images as image_operations
from sandroom.api.operations import rooms
from sandroom.api.settings import Settings
from sandroom.api.specs import RoomSpec
from sandroom.storage import cache, garbage, manifests
from sandroom.storage.blob_store import BlobStore

DAMAGE = {
    "truncated": lambda file: os.truncate(file, 1),
    "rewritten": lambda file: file.write_text("WHOLE"),
    "missing": Path.unlink,
    "renamed": lambda file: file.rename(file.with_name("other")),
    "closed": lambda file: file.chmod(0),
    "folder missing": lambda file: shutil.rmtree(file.parent),
    "manifest cut": lambda file: os.truncate(manifests.path_of(file.parents[2]), 9),
}


def built(place, files=0):
    async def build(folder):
        (folder / "a/b").mkdir(parents=True)
        (folder / "a/b/file").write_text("whole")
        # Just before now, and if possible in the same second.
        os.utime(folder / "a/b/file", ns=(0, folder.stat().st_mtime_ns - 10**7))
        for number in range(files):
            os.link(folder / "a/b/file", folder / str(number))

    return asyncio.run(cache.build_once(place, build))


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(("files", "uses"), [(0, 1), (100, 1), (100, 4)])
def test_a_damaged_folder_is_built_again_under_another_name(tmp_path, caplog, damage, files, uses):
    (first,) = {built(tmp_path / "cached", files) for _ in range(uses)}
    DAMAGE[damage](first / "a/b/file")
    second = built(tmp_path / "cached", files)
    assert second != first and (second / "a/b/file").read_text() == "whole"
    assert built(tmp_path / "cached", files) == second
    assert caplog.messages == [f"{first} is damaged, so it is made again."]


def test_a_large_folder_that_is_used_often_is_not_read_again(tmp_path, monkeypatch):
    (first,) = {built(tmp_path / "cached", 100) for _ in range(3)}
    monkeypatch.delattr(manifests, "_survey")
    assert built(tmp_path / "cached", 100) == first


def test_an_older_folder_is_kept_with_or_without_a_manifest(tmp_path):
    (folder := tmp_path / "cached").mkdir()
    (folder / "file").write_text("whole")
    (folder / "file").chmod(0o644)
    os.utime(folder / "file", ns=(0, 1_700_000_000_500_000_000))
    assert built(folder) == folder and manifests.path_of(folder).exists()
    shutil.copy(FORMATS / "manifest-v1.json", manifests.path_of(folder))
    os.utime(folder / "file", (0, 1_700_000_000))  # as a container image keeps it
    assert built(folder) == folder


def test_rooms_get_whole_files_or_an_error(new_home, tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    wheel = make_wheel(tmp_path, "package", "N = 12345")
    with Room() as room:
        room.write_file("saved", "whole")
        options = {"snapshot": room.snapshot(files_only=True), "packages": [wheel]}

    def shown():
        with Room(**options) as room:
            return room.exec("cat saved; python -c 'import package; print(package.N)'").stdout

    def truncate(pattern):
        for path in (paths := list(new_home.glob(pattern))):
            os.truncate(path, 2)
        assert paths

    assert shown() == shown() == "whole12345\n"  # and the pool has spare rooms from now on
    truncate("depot/trees/*/root/workspace/saved")
    truncate("layers/**/package.py")
    assert shown() == "whole12345\n"
    truncate("depot/trees/*/root/workspace/saved")
    truncate("depot/blobs/*")
    for cause in ("damaged", "missing"):
        with pytest.raises(sandroom.SnapshotError, match=cause):
            shown()


def test_a_process_that_dies_while_unpacking_leaves_no_layer(new_home):
    with Room() as room:
        room.write_file("saved", "whole")
        snapshot = room.snapshot(files_only=True)
    Image.prune()
    program = f"""
import os, sandroom
from sandroom.rooms.snapshots import packer
async def die(wall, folder, *_, **__):
    (folder / "workspace").mkdir()
    (folder / "workspace/saved").write_text("wh")
    os._exit(9)
packer.carry = die
sandroom.Room(snapshot={snapshot.id!r})"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 9
    with Room(snapshot=snapshot) as room:
        assert room.read_file("saved") == b"whole"


def test_a_tenant_prunes_only_what_it_alone_uses(new_home, tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    uses = {"anns": ["ann"], "bobs": ["bob"], "shared": ["ann", "bob"]}
    for name, tenants in uses.items():
        spec = RoomSpec(packages=(str(make_wheel(tmp_path, name)),))
        for tenant in tenants:
            room = call(tenant, rooms.CreateRoom(spec=spec))
            call(tenant, rooms.CloseRoom(room=room.id))
    for tenant in ("ann", "bob"):
        step = model.Run(command=f"touch {tenant}s")
        call(tenant, image_operations.BuildImage(steps=(step,), name="named"))

    def left_after_prune(tenant):
        call(tenant, image_operations.PruneImages())
        packages = sorted(path.stem for path in new_home.glob("layers/**/site-packages/*.py"))
        return packages, sorted(path.name for path in new_home.glob("depot/trees/*/*/workspace/*"))

    assert left_after_prune("eve") == (["anns", "bobs", "shared"], ["anns", "bobs"])
    assert left_after_prune("bob") == (["anns", "shared"], ["anns"])
    assert left_after_prune("ann") == ([], [])


def test_a_prune_spares_another_tenants_preloaded_template(new_home):
    source = "import os; MARK = os.urandom(8).hex()"
    step = model.Run(command=f"echo '{source}' > $(echo /opt/venv/lib/*/site-packages)/marked.py")
    call("ann", image_operations.BuildImage(steps=(step,), name="named"))

    def mark_of_template():
        room = call("ann", rooms.CreateRoom(spec=RoomSpec(image="named", preload=("marked",))))
        cell = call("ann", rooms.RunCell(room=room.id, code="import marked; marked.MARK"))
        call("ann", rooms.CloseRoom(room=room.id))
        return cell.value

    first = mark_of_template()
    call("bob", image_operations.PruneImages())
    assert mark_of_template() == first is not None
    call("ann", image_operations.PruneImages())
    assert mark_of_template() != first


def test_a_layer_with_no_known_user_is_the_home_owners(tmp_path):
    blob_store = BlobStore(settings := Settings(home=str(tmp_path)))
    garbage.collect(blob_store)
    ((folder := settings.folder("layers")) / "v1-older").mkdir()
    assert garbage.collect_package_layers(blob_store, folder, "ann") == 0
    assert garbage.collect_package_layers(blob_store, folder, "local") == 1


def test_layers_that_an_earlier_version_unpacked_are_collected(tmp_path):
    blob_store = BlobStore(Settings(home=str(tmp_path)))
    for name in ("v1-older", "v2-current"):
        (blob_store.trees / name / "root").mkdir(parents=True)
        (blob_store.trees / name / "blobs").touch()
    manifests.write(blob_store.trees / "v2-current/root")
    garbage.collect(blob_store)
    assert os.listdir(blob_store.trees) == ["v2-current"]


def test_what_cannot_be_removed_is_logged_and_the_rest_goes(tmp_path, monkeypatch, caplog):
    blob_store = BlobStore(Settings(home=str(tmp_path)))
    for text in ("stuck", "free"):
        (blob_store.scratch / text).write_text(text)

    def remove_tree(path, launcher):
        if path.read_text() == "stuck":
            raise OSError("Device or resource busy")
        path.unlink()

    monkeypatch.setattr(garbage, "remove_tree", remove_tree)
    assert garbage.collect(blob_store)
    (stuck,) = (blob_store.folder / "trash").iterdir()
    (message,) = caplog.messages
    assert stuck.read_text() == "stuck" and str(stuck) in message and "resource busy" in message

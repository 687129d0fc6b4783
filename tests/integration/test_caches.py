"""A damaged cache is never used, a tenant prunes only its own, and failed clean-up is logged."""

import os
import subprocess
import sys

import pytest
from support import make_wheel
from support.images import call

import sandroom
from sandroom import Image, Room
from sandroom.api import images as model
from sandroom.api.operations import images as image_operations
from sandroom.api.operations import rooms
from sandroom.api.specs import RoomSpec


def imported_snapshot(room, folder):
    """Its layer is an archive, of which the folder that rooms start on is only a cache."""
    sandroom.export_snapshot(room.snapshot(files_only=True), folder / "exported")
    return sandroom.import_snapshot(folder / "exported")


def test_rooms_get_whole_files_or_an_error(new_home, tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    wheel = make_wheel(tmp_path, "package", "N = 12345")
    with Room() as room:
        room.write_file("saved", "whole")
        options = {"snapshot": imported_snapshot(room, tmp_path), "packages": [wheel]}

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


def test_a_process_that_dies_while_unpacking_leaves_no_layer(new_home, tmp_path):
    with Room() as room:
        room.write_file("saved", "whole")
        snapshot = imported_snapshot(room, tmp_path)
    Image.prune()
    program = f"""
import os, sandroom
from sandroom.rooms.snapshots import packer
async def die(wall, folder, *_, **__):
    (folder / "workspace").mkdir()
    (folder / "workspace/saved").write_text("wh")
    os._exit(9)
packer.run = die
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

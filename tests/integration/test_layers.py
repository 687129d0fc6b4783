"""What was saved opens, and shows what overlayfs would show."""

import json
import os
import sys
import tarfile

import pytest
from support import PROGRAMS, must
from support.images import entry, layout, symlink, tar

from sandroom import Image, Mount, Room
from sandroom.linux.programs import PYTHON_SOURCES

RANDOM_TREES = (PROGRAMS / "random_trees.py").read_text()
PAST_A_MERGE = 17


@pytest.mark.parametrize("kind", ["saved", "imported"])
def test_random_layers_unpack_to_what_the_kernel_shows(kind, tmp_path):
    namespaces = ["--mount", *(["--map-root-user"] if os.geteuid() else [])]
    seeds = int(os.environ.get("LAYER_SEEDS", "120"))
    oracle = [sys.executable, "-B", PROGRAMS / "overlay_oracle.py", tmp_path, kind, str(seeds)]
    env = {"PATH": os.environ["PATH"], "PYTHONPATH": str(PYTHON_SOURCES)}
    assert int(must("unshare", *namespaces, *oracle, env=env, timeout=900)) > 3 * seeds


def tree_command(*seeds, left_out=""):
    return ["python", "-S", "-c", RANDOM_TREES, "/workspace/top", left_out, *map(str, seeds)]


def tree_of(room, *seeds):
    """After the random changes that the seeds stand for."""
    result = room.exec(tree_command(*seeds), user="root" if room.enforced.root_user else "user")
    assert result.ok, result.stderr
    return json.loads(result.stdout)


@pytest.mark.backends("container", "gvisor")
def test_each_snapshot_of_a_chain_shows_what_its_room_showed(backend):
    room = Room()
    assert room.exec("ln -s /tmp out; mkdir new; touch new/gone; touch /tmp/kept").ok
    for number in range(PAST_A_MERGE if backend == "container" else 3):
        with room:
            if number == 1:
                assert room.exec("rm out new/gone; mkdir out; touch out/file").ok
            expected = tree_of(room, 2 * number, 2 * number + 1)
            snapshot = room.snapshot(files_only=True)
        room = Room(snapshot=snapshot)
        assert tree_of(room) == expected
    with room:
        assert room.exec("ls -A new out /tmp").stdout == "/tmp:\nkept\n\nnew:\n\nout:\nfile\n"
        assert room.exec("rmdir new").ok


def test_image_steps_give_what_the_same_commands_give_in_one_room(room):
    image = Image().run("ln -s /tmp out").run("rm out; mkdir out")
    user = "root" if room.enforced.root_user else None
    for seed in range(PAST_A_MERGE - 2):
        # No layer keeps a socket, and a change in a later layer parts a hard link from its twin.
        command = tree_command(seed, left_out="socket,hard link")
        image = image.run(command, user=user)
        assert room.exec(command, user=user or "user").ok

    def without_times(tree):
        return {name: facts[:3] + facts[4:] for name, facts in tree.items()}

    with Room(image=image) as built:
        assert without_times(tree_of(built)) == without_times(tree_of(room)) != {}
        assert built.stat("out").type == "directory"


def test_an_imported_folder_replaces_a_symlink_and_spares_its_target(tmp_path):
    first = tar(
        *(entry(name, "old") for name in ("real/kept", "gone/inner", "twice")),
        *(symlink(name, "real") for name in ("opaque", "late")),
    )
    second = tar(
        *(entry(name) for name in ("opaque/", "opaque/.wh..wh..opq", "late/.wh.kept", "late/")),
        *(entry(name) for name in (".wh.gone", "gone/.wh.inner")),
        entry("twice", type=tarfile.LNKTYPE, linkname="twice"),
        entry("device", type=tarfile.CHRTYPE),
        entry("same-device", type=tarfile.LNKTYPE, linkname="device"),
    )
    with Room(image=Image.from_oci(layout(tmp_path / "oci", first, second))) as room:
        assert room.read_file("/real/kept") == room.read_file("/twice") == b"old"
        assert room.list_files("/opaque") == room.list_files("/late") == []
        assert not {"gone", "device", "same-device"} & {i.name for i in room.list_files("/")}


@pytest.mark.backends("container", "gvisor")
def test_closed_folders_and_what_a_mount_covers_are_saved(room, tmp_path):
    assert room.exec("mkdir data closed; echo a > data/f; echo b > closed/f; chmod 0 closed").ok
    first = room.snapshot(files_only=True)
    with Room(snapshot=first, mounts=[Mount(tmp_path, "/workspace/data")]) as covered:
        second = covered.snapshot(files_only=True)
    with Room(snapshot=first, mounts=[Mount(tmp_path, "/workspace")]) as covered:
        third = covered.snapshot(files_only=True)
    for snapshot in (second, third):
        with Room(snapshot=snapshot) as restored:
            shown = restored.exec("stat -c %a closed; chmod 700 closed; cat data/f closed/f")
            assert shown.stdout == "0\na\nb\n"

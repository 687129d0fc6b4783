"""What was saved opens, and shows what overlayfs would show."""

import itertools
import json
import os
import random
import re
import subprocess
import sys
import tarfile

import pytest
from support import PROGRAMS, PROJECT, must, need
from support.images import entry, layout, symlink, tar

from sandroom import Image, Mount, Room
from sandroom.linux.programs import PYTHON_SOURCES

RANDOM_TREES = (PROGRAMS / "random_trees.py").read_text()
PAST_A_MERGE = 17
SEEDS = int(os.environ.get("LAYER_SEEDS", "120"))


def run_oracle(program, *arguments):
    namespaces = ["--mount", *(["--map-root-user"] if os.geteuid() else [])]
    oracle = [sys.executable, "-B", PROGRAMS / program, *arguments]
    env = {"PATH": os.environ["PATH"], "PYTHONPATH": str(PYTHON_SOURCES)}
    return int(must("unshare", *namespaces, *oracle, env=env, timeout=900))


@pytest.mark.parametrize("kind", ["saved", "imported"])
def test_random_layers_unpack_to_what_the_kernel_shows(kind, tmp_path):
    assert run_oracle("overlay_oracle.py", tmp_path, kind, str(SEEDS)) > 3 * SEEDS


@pytest.fixture(scope="module")
def layer_calls(tmp_path_factory):
    """roomd's calls `layer` and `store-layer`, compiled with sanitizers."""
    need("cc")
    roomd, program = PROJECT / "guest/roomd", tmp_path_factory.mktemp("calls") / "calls"
    flags = ["-D_GNU_SOURCE", "-fsanitize=address,undefined", "-fno-sanitize-recover"]
    sources = [PROGRAMS / "layer_calls.c", roomd / "proc.c", *roomd.glob("layer*.c")]
    must("cc", *flags, "-I", roomd, *sources, "-o", program)
    return program


def test_chains_of_captures_show_what_their_overlay_showed(layer_calls, tmp_path):
    seeds = SEEDS // 12
    assert run_oracle("capture_oracle.py", tmp_path, layer_calls, str(seeds)) > 6 * seeds


def test_a_forged_listing_is_refused_or_stays_in_its_folder(layer_calls, tmp_path):
    (source := tmp_path / "source/dir").mkdir(parents=True)
    (outside := tmp_path / "outside").mkdir()
    (source / "ln").symlink_to(outside)
    (source / "lo").mkdir()
    (source / "lo/file").write_text("data")
    os.link(source / "lo/file", source / "twin")
    os.setxattr(source / "twin", "user.overlaz.redirect", b"/")
    good = subprocess.check_output([layer_calls, "layer", f"source={source.parent}"])
    targets = (tmp_path / f"target{number}" for number in itertools.count())

    def is_stored(listing, limits="100000 100"):
        (target := next(targets)).mkdir()
        command = [layer_calls, "store-layer", target, limits, "0"]
        done = subprocess.run(command, input=listing, capture_output=True)
        assert done.returncode >= 0 and not re.search(b"Sanitizer|runtime error", done.stderr)
        return done.returncode == 0

    assert is_stored(good) and not is_stored(good, "4095 100") and not is_stored(good, "100000 4")
    forgeries = {b"lo": b"ln", b"twin": b"../x", b"dir": b"dev", b"overlaz": b"overlay"}
    for honest, forged in forgeries.items():
        assert not is_stored(good.replace(honest, forged))
    assert not is_stored(good[:-1]) and not is_stored(good + b"\0")
    rng = random.Random(0)
    for _ in range(60):
        listing = bytearray(good)
        listing[rng.randrange(len(good))] = rng.choice([0, 1, 0x7F, 0xFF])
        is_stored(listing)
    assert not os.listdir(outside)


def test_a_layers_size_counts_entries_that_have_no_contents(layer_calls, tmp_path):
    for name in ("source", "target"):
        (tmp_path / name).mkdir()
    for number in range(10):
        (tmp_path / f"source/link{number}").symlink_to("x" * 4000)
        (file := tmp_path / f"source/file{number}").touch()
        os.setxattr(file, "user.note", bytes(3000))
    listing = subprocess.check_output([layer_calls, "layer", f"source={tmp_path}/source"])
    command = [layer_calls, "store-layer", tmp_path / "target", "0 100", "0"]
    size = json.loads(subprocess.check_output(command, input=listing))["size"]
    assert 20 * 4096 < size < 24 * 4096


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

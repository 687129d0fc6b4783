"""The tree of mounts that the launcher puts together."""

import subprocess

import pytest

from sandroom import Mount, Room
from sandroom.linux.programs import guest_file

DEVICES = {f"/dev/{name}" for name in ("null", "zero", "full", "random", "urandom", "tty", "pts")}


def test_every_mount_has_its_flags(tmp_path):
    mounts = [
        Mount(tmp_path, "/a/ro"),
        Mount(tmp_path, "/a/rw", writable=True),
        Mount(tmp_path, "/a/cow", copy_on_write=True),
    ]
    with Room(mounts=mounts) as room:
        rows = map(str.split, room.exec("cat /proc/self/mountinfo").stdout.splitlines())
    flags = {row[4]: row[5].split(",") for row in rows}

    def without(flag):
        return {point for point, found in flags.items() if flag not in found}

    assert without("nosuid") == set()
    assert without("nodev") == DEVICES
    assert without("ro") == {"/", "/a/rw", "/a/cow", "/proc", "/dev/shm", *DEVICES}
    assert {"/a/ro", "/sys/fs"} < flags.keys()  # the second is a mount under a read-only one


def test_a_symlink_in_the_root_leads_no_mount_point_out_of_it(tmp_path):
    root, outside, source = (tmp_path / name for name in ("root", "outside", "source"))
    inside = root / outside.relative_to("/")
    for folder in (inside, root / "outside", outside, source):
        folder.mkdir(parents=True)
    (root / "absolute").symlink_to(outside)
    (root / "relative").symlink_to("../outside")
    steps = ["private-mounts"]
    for link in ("absolute", "relative"):
        steps += ["graft", "ro", source, root, f"/{link}/new/point"]
    subprocess.run(["unshare", "-Ur", guest_file("launcher"), *steps], check=True)
    assert not any(outside.iterdir())
    assert (inside / "new/point").is_dir() and (root / "outside/new/point").is_dir()


@pytest.mark.parametrize("reserved", ["/", "/.sandroom", "/dev/shm", "/proc", "/sys"])
def test_a_symlink_leads_no_mount_to_a_reserved_folder(tmp_path, reserved):
    """The host looks for such a symlink first, but another room can make one after that."""
    (tmp_path / reserved[1:]).mkdir(parents=True, exist_ok=True)
    (tmp_path / "link").symlink_to(reserved)
    steps = ["private-mounts", "graft", "ro", tmp_path, tmp_path, "/link"]
    done = subprocess.run(["unshare", "-Ur", guest_file("launcher"), *steps], capture_output=True)
    assert done.stderr.endswith(b" /link: Invalid argument\n")

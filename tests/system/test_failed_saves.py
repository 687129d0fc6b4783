"""A save that fails leaves the room running, on every wall."""

import os
import sys

import pytest
from support import PROGRAMS, make_home, must

from sandroom.api.settings import Settings

ON_A_SMALL_DISK = 'mount -t tmpfs -o size=512m,mode=700 tmpfs small; cp -a home/. small; exec "$@"'


def check_saves_on_a_full_disk(wall, folder):
    if os.geteuid():
        pytest.skip("only root can mount the small disk")
    make_home(folder / "home")
    (folder / "home/guests").symlink_to(Settings.from_environment().folder("guests"))
    (folder / "small").mkdir()
    program = [sys.executable, PROGRAMS / "full_disk_saves.py", wall]
    env = os.environ | {"SANDROOM_HOME": str(folder / "small"), "SANDROOM_POOL": "0"}
    printed = must(
        "unshare", "--mount", "sh", "-ec", ON_A_SMALL_DISK, "sh", *program, cwd=folder, env=env
    )
    snapshot, sleep = printed.splitlines()
    for error in (snapshot, sleep):
        assert error.startswith("disk_full") or "no space left" in error.lower()


@pytest.mark.root_only
@pytest.mark.backends("container", "gvisor", "microvm")
def test_a_linux_room_outlives_saves_to_a_full_disk(backend, tmp_path):
    check_saves_on_a_full_disk(backend, tmp_path)


@pytest.mark.root_only
def test_an_isolate_outlives_saves_to_a_full_disk(tmp_path):
    check_saves_on_a_full_disk("isolate", tmp_path)

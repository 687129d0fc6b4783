"""The cgroups of this machine. tests/unit has the layouts that other hosts have."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

import sandroom
from sandroom.linux import cgroups

V2 = "30 25 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = "31 25 0:27 /docker/a /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct"


def test_our_own_cgroup_is_found():
    assert cgroups.own_cgroups(V2, "0::/user.slice/a.scope")[""][1] == Path(
        "/sys/fs/cgroup/user.slice/a.scope"
    )
    assert cgroups.own_cgroups(V1, "3:cpu,cpuacct:/docker/a/b")["cpu"][1] == Path(
        "/sys/fs/cgroup/cpu,cpuacct/b"
    )
    assert cgroups.own_cgroups(V1, "3:cpu,cpuacct:/elsewhere") == {}


def test_a_folder_that_is_no_cgroup_is_refused(restart, tmp_path):
    restart(cgroup=tmp_path)
    with pytest.raises(sandroom.WallUnavailableError, match="SANDROOM_CGROUP"):
        sandroom.Room()


def test_a_memory_limit_below_what_is_in_use_is_refused_and_kills_nothing(needs_cgroups):
    hold = """
import sys
for path in sys.argv[1:]:
    with open(path, "w") as file:
        file.write("0")
held = b"1" * (32 << 20)
print(flush=True)
sys.stdin.read()"""
    group = cgroups.Cgroup(cgroups.find_parents(), f"sandroom-test-{os.getpid()}")
    group.create()
    try:
        group.limit_memory(128 << 20)
        command = [sys.executable, "-c", hold, *group.join_files]
        with subprocess.Popen(command, stdin=-1, stdout=-1) as holder:
            holder.stdout.readline()
            with pytest.raises(OSError) as raised:
                group.limit_memory(8 << 20)
            assert raised.value.errno == errno.EBUSY
            group.limit_memory(64 << 20)
        assert holder.returncode == 0
    finally:
        assert cgroups.remove_cgroups(group.folders, 5)

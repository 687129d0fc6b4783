"""Where cgroups are looked for, on the layouts that hosts have. test_limits has the real thing."""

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

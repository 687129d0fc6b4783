"""Runs only in the VM of test_cgroup_v2.py, in a login session."""

from pathlib import Path

import pytest

from sandroom.linux import cgroups


@pytest.mark.cgroup_v2
def test_rooms_are_in_a_scope_and_the_session_stays_open(enforced):
    for limit in ("memory", "cpus", "processes"):
        assert enforced.mechanisms[limit] == "cgroup v2, in a scope from systemd"
    assert not enforced.warnings
    assert cgroups.own_v2_folder().match("user@1000.service/app.slice/sandroom-*.scope/*")
    session = Path("/sys/fs/cgroup/user.slice/user-1000.slice/session-1.scope")
    assert (session / "cgroup.procs").read_text()

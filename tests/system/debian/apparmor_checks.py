"""Runs only in the guest of test_debian_guest.py, last, since it changes that guest's policy.

Debian's kernel lacks Ubuntu's restriction on user namespaces, so profiles stand in for it.
"""

import os
import shutil
import sys
from pathlib import Path

import pytest
from support import must, run

from sandroom import Room, WallUnavailableError
from sandroom.linux import ids
from sandroom.linux.host import apparmor
from sandroom.walls.container import driver, plan

pytestmark = pytest.mark.cgroup_v2
BWRAP_PROFILE = "/usr/share/apparmor/extra-profiles/bwrap-userns-restrict"
# As `unconfined` is on a kernel that refuses outright: all but user namespaces is allowed, and a
# program that has a profile gets it.
NO_NAMESPACES = """
abi <abi/4.0>,
profile no_namespaces flags=(attach_disconnected, mediate_deleted) {
  capability, network, unix, signal, ptrace, dbus, mqueue, mount, umount, pivot_root,
  /{,**} rwlkm,
  /** pix,
}"""
CONFINED = ["aa-exec", "-p", "no_namespaces", "--"]
ASK_FOR_ADVICE = """
import sandroom
from sandroom.cli.commands import doctor
try:
    sandroom.Room()
except sandroom.WallUnavailableError as error:
    print(error, end="\\n\\0")
doctor.WALLS = {"container": doctor.WALLS["container"]}
doctor.doctor()
"""
# It tries an overlay, a room's root and a nested namespace, which all need capabilities.
USE_ROOMS = """
from sandroom import Image, Room
with Room(image=Image().run("cat /proc/self/attr/current > built"), sudo=True) as room:
    script = "cat built; sudo cat /proc/self/attr/current; unshare -U true || echo no"
    print(room.exec(script).stdout)
"""


def kernel_log():
    return must("sudo", "dmesg").splitlines()


@pytest.fixture(scope="module", autouse=True)
def bwrap_profile():
    """Ubuntu loads this profile of upstream's from 25.04 on."""
    must("sudo", "apparmor_parser", "--replace", BWRAP_PROFILE)


def test_the_profile_for_bwrap_would_stop_rooms_that_ran_it_by_its_own_path(monkeypatch):
    def by_its_own_path(handles, folder, path):
        return str(path) if path.name == "bwrap" else staged(handles, folder, path)

    staged = plan._staged_under
    monkeypatch.setattr(plan, "_staged_under", by_its_own_path)
    with pytest.raises(WallUnavailableError, match="not permitted"):
        Room()
    assert any("unpriv_bwrap" in line and "DENIED" in line for line in kernel_log())


@pytest.mark.parametrize("has_range", [True, False])
def test_ubuntus_defaults_need_no_step(monkeypatch, restart, tmp_path, has_range):
    """Ubuntu's kernel moves a process without CAP_SYS_ADMIN that makes a user namespace to the
    profile unprivileged_userns. Of our processes, that is only `launcher hold`."""

    def open_restricted(launcher, chosen):
        script = tmp_path / "launcher"
        script.write_text(f'#!/bin/sh\nexec aa-exec -p unprivileged_userns -- {launcher} "$@"')
        script.chmod(0o755)
        return ids.open_user_namespace(script, chosen)

    monkeypatch.setattr(driver, "open_user_namespace", open_restricted)
    if not has_range:
        monkeypatch.setattr(ids, "_subordinate_base", lambda table: None)
    restart()
    with Room() as room:
        assert room.enforced.root_user == has_range
        assert room.exec("cat /proc/self/attr/current").stdout == "unconfined\n"
        assert not has_range or room.exec("touch a && chown 5 a", user="root").ok


def test_where_namespaces_are_refused_the_printed_commands_help():
    must("sudo", "apparmor_parser", "--replace", input=NO_NAMESPACES)
    error, report = run(*CONFINED, sys.executable, "-c", ASK_FOR_ADVICE).stdout.split("\0")
    assert "refuses to make a user namespace (Permission denied)" in error
    commands = [line.strip() for line in report.splitlines() if "/etc/apparmor.d" in line]
    assert commands == [line.strip() for line in error.splitlines()[-2:]]
    for command in commands:
        must("sh", "-c", command)

    (profile,) = Path("/etc/apparmor.d").glob("sandroom-*")
    seen = must(*CONFINED, sys.executable, "-c", USE_ROOMS).strip().splitlines()
    assert seen == [f"{profile.name} (unconfined)"] * 2 + ["no"]
    assert "Permission denied" in run(*CONFINED, "unshare", "--user", "true").stderr
    if os.environ.get("EVERY_CASE"):
        on_gvisor = ["-m", "sandroom", "exec", "--wall", "gvisor", "--", "dmesg"]
        assert "gVisor" in must(
            *CONFINED, "env", "-u", "SANDROOM_RUNSC", sys.executable, *on_gvisor
        )


def test_a_profile_matches_one_path_of_any_name_and_the_next_python(tmp_path):
    def program(folder, python):
        path = tmp_path / folder / python / "site-packages/launcher"
        path.parent.mkdir(parents=True)
        return Path(shutil.copy("/usr/bin/cat", path))

    odd = "a b'\"@{HOME},[é]\\$x#*"
    for command in apparmor.commands(program(odd, "python3.13")):
        must("sh", "-c", command)
    assert must(program(odd, "python3.14"), "/proc/self/attr/current").startswith("sandroom-")
    assert must(program(f"{odd}x", "python3.13"), "/proc/self/attr/current") == "unconfined\n"

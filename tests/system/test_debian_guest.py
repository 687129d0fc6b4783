"""Sandroom on a real Debian 13 machine, with systemd, cgroup v2 and AppArmor: see debian/."""

import os
import re

import pytest
from support import need

from system.debian import machine

EVERY_CASE = bool(os.environ.get("EVERY_CASE"))  # which adds gVisor, a full host and `verify`
pytestmark = [
    pytest.mark.backends("microvm"),
    pytest.mark.timeout(6000 if EVERY_CASE else 1500),
    pytest.mark.xdist_group("debian_guest"),
]


def test_as_root_with_no_systemd_and_as_an_ordinary_user_in_a_login_session(tmp_path, guest_tools):
    need("qemu-system-x86_64", "mke2fs", "apt-get")
    if os.geteuid():
        pytest.skip("only root can make the guest's disk")
    kernel, modules = machine.kernel_and_modules()
    disk, console = tmp_path / "disk", tmp_path / "console"
    console.touch()
    try:
        machine.make_disk(disk, modules)
        machine.boot(disk, kernel, console, *["EVERY_CASE=1"] * EVERY_CASE)
    finally:
        disk.unlink(missing_ok=True)
        print(printed := console.read_text(errors="replace"))
    assert re.findall(r"(?m)^(\d+) passed", printed) == ["4", "18"]
    assert ("Verified." in printed) == EVERY_CASE
    assert "The session and the scope have ended." in printed

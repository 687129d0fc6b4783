"""The container wall on cgroup v2, as root and under a real systemd, inside a VM."""

import asyncio
import re
import sysconfig

import pytest
from msgspec.structs import replace
from support import PROJECT, need

from sandroom import Limits, Mount, Room
from sandroom.api.settings import Settings
from sandroom.images.tools.bubblewrap import find_bubblewrap
from sandroom.walls.microvm import machine

pytestmark = [
    pytest.mark.backends("microvm"),
    pytest.mark.timeout(1500),
    pytest.mark.xdist_group("cgroup_v2"),
]
# The files that have tests marked cgroup_v2. Collecting the others would take minutes in the VM.
FILES = [
    "conformance/test_limits.py",
    "conformance/test_sleep_and_usage.py",
    "integration/test_lifecycle.py",
]
# A process in a chroot may make no user namespace, so the room's root becomes the VM's.
BECOME_THE_MACHINE = """
import ctypes, os
libc = ctypes.CDLL(None)
assert not libc.setns(os.open("/proc/self/ns/mnt", os.O_RDONLY), 0)
os.chdir("/new")
assert not libc.mount(b".", b"/", None, 8192, None)
os.chroot(".")
os.execv("/bin/bash", ["bash", "-e", "/project/tests/system/systemd/boot.sh"])"""


def test_limits_sleep_and_clean_up_as_root_and_in_a_login_session(monkeypatch, restart):
    need("busctl", "dbus-daemon")

    def boot_with_all_capabilities(host, config, *arguments):
        # With a memory limit, a mount covers /proc/meminfo, and no container could mount a /proc.
        words = usual(host, replace(config, memory=None), *arguments)
        words[words.index("keep-capabilities") + 1] = (1 << 41) - 1
        words[words.index("/proc/sys/user/max_user_namespaces") + 1] = 1000
        return words

    usual = machine.boot_steps
    monkeypatch.setattr(machine, "boot_steps", boot_with_all_capabilities)
    restart()
    bwrap = asyncio.run(find_bubblewrap(Settings.from_environment()))
    mounts = [
        Mount(PROJECT / name, f"/project/{name}") for name in ("src", "tests", "pyproject.toml")
    ]
    mounts += [Mount(sysconfig.get_path("purelib"), "/packages")]
    if not bwrap.is_relative_to("/usr"):
        mounts, bwrap = [*mounts, Mount(bwrap.parent.parent, "/bwrap")], "/bwrap/bin/bwrap"
    env = {
        "FILES": " ".join(f"/project/tests/{name}" for name in FILES),
        "PYTHONPATH": "/stand-in:/project/src:/packages",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "BACKENDS": "container",
        "CI": "true",
        "SANDROOM_RUNSC": "unused",
        "SANDROOM_POOL": "0",
        "SANDROOM_BWRAP": str(bwrap),
    }
    limits = Limits(memory="2GiB", processes="unlimited", timeout=1400)
    with Room(mounts=mounts, limits=limits, env=env) as room:
        done = room.exec(["/usr/bin/python3", "-c", BECOME_THE_MACHINE], user="root")
    print(done.stdout[-8000:], done.stderr[-8000:])
    assert done.ok and re.findall(r"\d+ passed", done.stdout) == ["4 passed", "7 passed"]
    assert "The session and the scope have ended." in done.stdout

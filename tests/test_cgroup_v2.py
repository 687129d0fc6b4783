"""The container wall on cgroup v2, which most hosts have, inside a VM that has nothing else."""

import asyncio
import sysconfig

import pytest
from support import PROJECT

from sandroom import Limits, Mount, Room
from sandroom.images.bubblewrap import find_bubblewrap
from sandroom.model.settings import Settings
from sandroom.walls.guest import steps

pytestmark = [pytest.mark.backends("microvm"), pytest.mark.timeout(1500)]
SELECTED = {
    "limits": ["memory_stops", "files_do_not_use_up", "processes_are_limited", "cpu_time"],
    "sleep_and_usage": ["an_idle_room_sleeps_uses"],
    "lifecycle": ["after_sigkill"],
}
# A process in a chroot may make no user namespace, so the room's root becomes the VM's.
BECOME_THE_MACHINE = """
import ctypes, os, sys
libc = ctypes.CDLL(None)
assert not libc.setns(os.open("/proc/self/ns/mnt", os.O_RDONLY), 0)
os.chdir("/new")
assert not libc.mount(b".", b"/", None, 8192, None)
os.chroot(".")
os.execv("/bin/bash", ["bash", "-ec", sys.argv[1]])"""
PREPARE = """
mkdir -p /sys/fs/cgroup /stand-in/pip; touch /stand-in/pip/__init__.py  # pip is slow to compile
mount -t cgroup2 none /sys/fs/cgroup; mount -t tmpfs none /tmp; cd /sys/fs/cgroup
echo +memory +cpu +pids > cgroup.subtree_control
mkdir unit; chown -R $ACCOUNT unit; echo $$ > unit/cgroup.procs; cd /tmp
/usr/bin/python3 -c 'import os; assert "cgroup" not in open("/proc/mounts").read().split()'
exec setpriv --reuid $ACCOUNT --regid $ACCOUNT --clear-groups /usr/bin/python3 -m pytest -q \
    -p no:cacheprovider -p pytest_timeout --tb=short -k "$WANTED" $FILES"""


@pytest.mark.parametrize("account", [0, 1000], ids=["root", "delegated"])
def test_limits_sleep_and_clean_up(account, monkeypatch, restart):
    def start_with_all_capabilities(*arguments):
        words = usual(*arguments)
        words[words.index("keep-capabilities") + 1] = (1 << 41) - 1
        return [word for word in words if not str(word).startswith("guest=")] + ["guest=0"]

    usual = steps.start
    monkeypatch.setattr(steps, "start", start_with_all_capabilities)
    restart()
    bwrap = asyncio.run(find_bubblewrap(Settings.from_environment()))
    mounts = [
        Mount(PROJECT / name, f"/project/{name}") for name in ("src", "tests", "pyproject.toml")
    ]
    mounts += [Mount(sysconfig.get_path("purelib"), "/packages")]
    if not bwrap.is_relative_to("/usr"):
        mounts, bwrap = [*mounts, Mount(bwrap.parent.parent, "/bwrap")], "/bwrap/bin/bwrap"
    env = {
        "ACCOUNT": str(account),
        "WANTED": " or ".join(name for names in SELECTED.values() for name in names),
        "FILES": " ".join(f"/project/tests/test_{name}.py" for name in SELECTED),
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
        done = room.exec(["/usr/bin/python3", "-c", BECOME_THE_MACHINE, PREPARE], user="root")
    assert done.ok and "6 passed" in done.stdout, done.stdout[-8000:] + done.stderr

"""The host's system with no sandbox around it, as the control for what runs in a room."""

import os
import subprocess
from contextlib import contextmanager

import pytest

from support import must, need, run
from support.images import apt_download

USER = "control"
# What is installed or started changes only an overlay in memory, and has only its own loopback.
# The folders that hold the host's sockets, homes and databases start empty.
_START = """
ip link set lo up
mount -t tmpfs tmpfs memory
mkdir memory/upper memory/work
mount -t overlay -o lowerdir=/,upperdir=memory/upper,workdir=memory/work overlay root
for folder in run tmp var/tmp home root opt etc/postgresql var/lib/postgresql; do
    mkdir -p root/$folder
    mount -t tmpfs -o mode=$(stat -c %a root/$folder) tmpfs root/$folder
done
mount -t proc proc root/proc
mount -t sysfs -o ro sysfs root/sys
mount --rbind /dev root/dev
mount -t tmpfs tmpfs root/dev/shm
while [ $# != 0 ]; do
    mkdir -p "root$1"
    mount --bind -o ro "$2" "root$1"
    shift 2
done
echo ready
cat
true
"""
_INSTALL = f"""
hostname localhost
useradd --create-home --shell /bin/bash {USER}
find /opt/packages -name '*.deb' -exec apt-get install --yes -o Dir::State::Lists=/var/tmp {{}} +
echo '{USER} ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/{USER}
if [ -d /usr/lib/postgresql ] && [ -z "$(pg_lsclusters --no-header)" ]; then
    pg_createcluster "$(ls /usr/lib/postgresql | tail -n 1)" main
fi
"""


@contextmanager
def control(folder, packages, mounts):
    """Gives a function that runs a script as an ordinary user, and returns its status and output.

    `mounts` maps paths under /opt to folders of the host.
    """
    if os.geteuid():
        pytest.skip("a control needs root")
    need("unshare", "nsenter", "ip")
    for name in ("memory", "root", "packages/partial"):
        (folder / name).mkdir(parents=True)
    apt_download(
        folder,
        *("install", "--download-only", "--yes", "--no-install-recommends", "--no-upgrade"),
        *("-o", f"Dir::Cache::Archives={folder}/packages", "-o", "Debug::NoLocking=1"),
        *("sudo", *packages),
    )
    binds = {"/opt/packages": folder / "packages", **mounts}
    namespaces = ["--mount", "--net", "--ipc", "--uts"]
    unshare = ["unshare", *namespaces, "--pid", "--kill-child", "sh", "-ec", _START, "sh"]
    env = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin", "LANG": "C.UTF-8"}
    # The first process ends when its stdin closes, and the kernel then ends all the others.
    with subprocess.Popen(
        [*unshare, *(word for bind in binds.items() for word in bind)],
        **dict.fromkeys(("stdin", "stdout"), subprocess.PIPE),
        cwd=folder,
        env=env,
    ) as first:
        assert first.stdout.readline() == b"ready\n"
        pids = f"--pid=/proc/{first.pid}/ns/pid_for_children"
        enter = ["nsenter", "--target", first.pid, *namespaces, pids, "chroot", folder / "root"]
        must(*enter, "sh", "-ec", _INSTALL, env=env | {"DEBIAN_FRONTEND": "noninteractive"})

        def run_script(script):
            done = run(*enter, "runuser", "-u", USER, "--", "bash", "-c", script, env=env)
            return done.returncode, done.stdout

        yield run_script

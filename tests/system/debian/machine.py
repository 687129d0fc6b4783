"""Makes a Debian 13 machine with this checkout installed, and boots it in QEMU with no network.

Emulation is many times slower, so all that needs no guest kernel is done beforehand.
"""

import asyncio
import hashlib
import os
import sys
import tomllib
from pathlib import Path

from support import PROJECT, must
from support.images import cached, debian_layout

from sandroom.api.settings import Settings
from sandroom.images.tools.kernel import find_kernel

HERE = Path(__file__).parent
PACKAGES = "home/user/venv/lib/python3.13/site-packages"
# Enough for gVisor. Emulating wider vectors only costs time.
PROCESSOR = "qemu64,+rdrand,+ssse3,+sse4.1,+sse4.2,+popcnt,+xsave,+xsaveopt,+fsgsbase"
# Rooms cannot start in a plain chroot, so the disk becomes the root of a mount namespace.
ENTER = """
mount -t proc proc proc; mount -t tmpfs tmpfs tmp; mount -t tmpfs tmpfs dev/shm
mount --move . /
exec chroot . env -i PATH=/usr/sbin:/usr/bin bash -e -c "$SCRIPT" """


def _change(disk, copy, script, **variables):
    """Runs `copy` in the mounted disk with the host's programs, and `script` with the disk's."""
    (folder := disk.with_suffix(".mounted")).mkdir()
    commands = f'mount -o loop,nobarrier "$0" "$1"; cd "$1"\n{copy}\n{ENTER}'
    variables |= {"SCRIPT": (HERE / script).read_text(), "PROJECT": PROJECT, "PACKAGES": PACKAGES}
    must(
        *("unshare", "--mount", "--pid", "--kill-child", "bash", "-ec", commands, disk, folder),
        env=os.environ | {name: str(value) for name, value in variables.items()},
        timeout=900,
    )
    folder.rmdir()


def _installed_system(modules):
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
    requirements = [*project["dependencies"], "pytest", "pytest-timeout"]
    copy = """
tar -xf "$LAYER"
cp --remove-destination /etc/resolv.conf /etc/hosts etc
mkdir -p usr/lib/modules; cp -r "$MODULES" usr/lib/modules
echo "$REQUIREMENTS" | "$UV" pip install --quiet --python-version 3.13 --link-mode copy \
    --target "$PACKAGES" --constraint "$PROJECT/constraints.txt" --requirement -"""

    def build(folder):
        blobs = (debian_layout() / "blobs/sha256").iterdir()
        must("mke2fs", "-q", "-t", "ext4", "-O", "^has_journal", folder / "disk", "8G")
        _change(
            folder / "disk",
            copy,
            "install.sh",
            LAYER=max(blobs, key=lambda blob: blob.stat().st_size),
            MODULES=modules,
            REQUIREMENTS="\n".join(requirements),
            UV=Path(sys.prefix, "bin/uv"),
        )

    files = [(HERE / "install.sh").read_text(), (PROJECT / "constraints.txt").read_text()]
    key = hashlib.sha256(repr([files, copy, requirements, modules.name]).encode()).hexdigest()
    return cached(f"trixie-machine-{key[:12]}", build) / "disk"


def make_disk(disk, modules):
    must("cp", "--sparse=always", _installed_system(modules), disk)
    copy = """
mkdir project
tar -c -C "$PROJECT" --exclude __pycache__ tests pyproject.toml | tar -x -C project
tar -c -C "$PROJECT/src" --exclude __pycache__ sandroom | tar -x -C "$PACKAGES"
cp -r "$METADATA" "$PACKAGES"
cp "$SANDROOM_RUNSC" usr/local/bin/runsc"""
    metadata = next(Path(sys.prefix).glob("lib/*/site-packages/sandroom-*.dist-info"))
    _change(disk, copy, "prepare.sh", METADATA=metadata)


def kernel_and_modules():
    """Gives Debian 13's own, whatever the host runs."""
    return asyncio.run(find_kernel(Settings(home=str(Path(sys.prefix, "sandroom-tools")))))[:2]


def boot(disk, kernel, console, *variables):
    """Runs the machine until it turns itself off. What it prints goes to the file `console`."""
    arguments = "root=/dev/nvme0n1 rw console=ttyS0 quiet loglevel=1 panic=-1"
    arguments += " mitigations=off init_on_alloc=0 cryptomgr.notests init=/bin/bash"
    script = "-- -e /project/tests/system/debian/init.sh"
    must(
        *("qemu-system-x86_64", "-nodefaults", "-no-reboot", "-display", "none", "-nic", "none"),
        # The guest's clock counts instructions, so a busy host does not make its timeouts fire.
        *("-accel", "tcg", "-icount", "shift=1", "-cpu", PROCESSOR, "-m", "2G"),
        *("-drive", f"file={disk},format=raw,if=none,id=root,cache=unsafe"),
        *("-device", "nvme,drive=root,serial=root", "-serial", f"file:{console}"),
        *("-kernel", kernel, "-append", " ".join([arguments, *variables, script])),
        timeout=None,
    )

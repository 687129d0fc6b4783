"""Runs a command on a stand-in for another host: other_host.py NAME FOLDER OPTIONS COMMAND...

Start it as root, in mount and PID namespaces of its own. Its root becomes an overlay of the real
one, so nothing that it lays out reaches the machine. FOLDER and the caches stay the real ones.
"""

import ctypes
import errno
import os
import platform
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import hosts

from sandroom.linux.programs import syscall_numbers
from sandroom.linux.seccomp import ALLOW, Argument, Rule, compile_filter, fail

ROOT, PROJECT = Path("/"), Path(__file__).parents[3]
DEBIAN = "etc/ssl etc/apt etc/ca-certificates var/lib/dpkg usr/lib/ssl usr/sbin usr/local/sbin"
# These are from Docker's default spec and seccomp profile.
CAPABILITIES = """chown dac_override fsetid fowner mknod net_raw setgid setuid setfcap setpcap
    net_bind_service sys_chroot kill audit_write"""
REFUSED = """unshare setns mount umount2 pivot_root open_tree move_mount mount_setattr fsopen
    sethostname pidfd_getfd kcmp"""
NAMESPACE_FLAGS = 0x7E020000


def mount(*arguments):
    subprocess.run(["mount", *map(str, arguments)], check=True)


def enter_overlay(folder):
    (scratch := folder / "overlay").mkdir(exist_ok=True)
    mount("-t", "tmpfs", "none", scratch)
    for name in ("upper", "work", "root"):
        (scratch / name).mkdir()
    root = scratch / "root"
    options = f"lowerdir=/,upperdir={scratch}/upper,workdir={scratch}/work,redirect_dir=on"
    mount("-t", "overlay", "-o", options, "none", root)
    mount("-t", "proc", "proc", root / "proc")
    for path in ("/dev", "/sys"):
        mount("--rbind", path, f"{root}{path}")
    for path in (PROJECT, sys.base_prefix, sys.prefix, folder, os.environ["TEST_CACHES"]):
        if path == "/usr":
            continue
        os.makedirs(f"{root}{path}", exist_ok=True)
        mount("--bind", path, f"{root}{path}")
    os.chdir(root)
    os.mkdir("removed")
    subprocess.run(["pivot_root", ".", "removed"], check=True)
    subprocess.run(["umount", "--lazy", "/removed"], check=True)
    os.chdir("/")
    # The layer for apt has thousands of folders, which are slow to make and remove on a disk.
    mount("--mkdir", "-t", "tmpfs", "-o", "mode=700", "none", folder / "home/layers")


def remove(names):
    """Moves folders away, which is much quicker on an overlay than deleting them."""
    for name in names.split():
        if os.path.exists(name):
            os.rename(name, f"removed/{name.replace('/', '-')}")


def wsl(mirror):
    """WSL 2's mounts and resolv.conf, with the apt sources of GitHub's runners."""
    remove("etc/apt/sources.list.d")
    hosts.runner_sources(ROOT, mirror)
    hosts.put(ROOT, links={"/etc/resolv.conf": "/mnt/wsl/resolv.conf"})
    for path in ("/usr/lib/wsl/drivers", "/usr/lib/wsl/lib", "/usr/lib/modules/6.6-WSL2"):
        mount("--mkdir", "-t", "tmpfs", "none", path)
    mount("--mkdir", "--bind", "-o", "ro", "/", "/mnt/wslg/distro")


def load_seccomp_filter():
    rules = dict.fromkeys(REFUSED.split(), Rule(fail(errno.EPERM)))
    rules["clone"] = Rule(fail(errno.EPERM), (((Argument(0, 0, NAMESPACE_FLAGS),), ALLOW),))
    rules["clone3"] = Rule(fail(errno.ENOSYS))
    by_number = {syscall_numbers()[name]: rule for name, rule in rules.items()}
    program = compile_filter(platform.machine(), by_number, otherwise=ALLOW)
    code = ctypes.create_string_buffer(program)
    header = (ctypes.c_ulong * 2)(len(program) // 8, ctypes.addressof(code))
    assert ctypes.CDLL(None).prctl(22, 2, header, 0, 0) == 0  # PR_SET_SECCOMP, with a filter


def docker(options):
    """A container as `docker run OPTIONS` makes it, but for AppArmor. Gives a command's prefix."""
    hosts.put(ROOT, {"/.dockerenv": "", "/etc/hostname": "container\n"})
    mount("--bind", "/etc/hostname", "/etc/hostname")
    for line in Path("/proc/self/mountinfo").read_text().splitlines():
        if (point := line.split()[4]).startswith("/sys"):
            mount("-o", "remount,bind,ro", point)
    if "--security-opt systempaths=unconfined" not in options:
        for path in filter(os.path.exists, ("/proc/kcore", "/proc/keys", "/proc/timer_list")):
            mount("--bind", "/dev/null", path)
        for path in filter(os.path.exists, ("/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys")):
            mount("--bind", "-o", "ro", path, path)
    if "--security-opt seccomp=unconfined" not in options:
        load_seccomp_filter()
    return ["setpriv", "--bounding-set", "-all,+" + ",+".join(CAPABILITIES.split())]


def main(name, folder, options, *command):
    assert os.getpid() == 1, "it must have namespaces of its own"
    os.umask(0o022)
    enter_overlay(Path(folder))
    if name == "docker":
        command = [*docker(options), *command]
    elif name == "wsl":
        wsl(options)
    else:
        remove(DEBIAN)
        getattr(hosts, name)(ROOT, Path(options).read_bytes())
    sys.exit(subprocess.run(command).returncode)


main(*sys.argv[1:])

"""Builds QEMU's command line and the VM's boot steps. Does no I/O."""

import math
import os
from typing import Literal, NamedTuple

from sandroom.linux import redirect
from sandroom.walls.container import plan, supervisor
from sandroom.walls.container.jail_plan import TOOLS
from sandroom.walls.driver import LaunchConfig
from sandroom.walls.jail import steps
from sandroom.walls.microvm.initramfs import Modules

Accelerator = Literal["kvm", "tcg"]
CHANNEL_FD, SHARE_FD, QMP_FD, STATE_FD = range(3, 7)
_KERNEL_SHARE = 128 << 20  # and room for a command that roomd has not caught yet
_MAX_PROCESSORS = 64
_CONFINED = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"
_KERNEL_OPTIONS = "console=ttyS0 quiet panic=-1 reboot=t cryptomgr.notests no_timer_check"


class Board(NamedTuple):
    """A machine type of QEMU, and how the VM's kernel reaches its virtio ports."""

    name: str
    options: str
    serial_device: str
    transport: str  # a kernel module
    kernel_options: str

    @property
    def modules(self) -> tuple[str, ...]:
        return self.transport, "virtio_console", "fuse", "overlay"


MICROVM = Board("microvm", "acpi=on,rtc=on", "virtio-serial-device", "virtio_mmio", " pci=off")
# For a QEMU that is built without microvm. Every device that q35 can do without is off.
_BARE = "sata=off,smbus=off,usb=off,vmport=off,smm=off,i8042=off,hpet=off"
Q35 = Board("q35", _BARE, "virtio-serial-pci", "virtio_pci", "")


def ram(config: LaunchConfig) -> int:
    """Returns the VM's size, which includes its files unless they are on disk.

    Only touched pages cost the host anything.
    """
    half = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    wanted = steps.memory_with_files(config) or max(half, config.memory or 0)
    total = wanted + wanted // 32 + _KERNEL_SHARE
    return total - total % (2 << 20)  # whole huge pages


def cores(config: LaunchConfig, accelerator: Accelerator) -> tuple[int, ...]:
    # Several emulated processors can crash a kernel that is patching its own code.
    most = min(len(os.sched_getaffinity(0)), _MAX_PROCESSORS) if accelerator == "kvm" else 1
    return tuple(range(min(math.ceil(config.cpus or most), most)))


def boot_steps(
    host: plan.Host, config: LaunchConfig, modules: Modules, cores: tuple[int, ...]
) -> steps.Steps:
    args: steps.Steps = ["mount", "devtmpfs", "/dev", "", "mount", "proc", "/proc", ""]
    args += [arg for name in modules.files for arg in ("module", f"/{name}")]
    args += ["open", 0, "/dev/vport0p1", "open", 9, "/dev/vport0p2"]
    args += ["mount-share", 9, "/share", "rw" if config.on_disk else "ro"]
    args += ["network", config.hostname, "write", "/proc/sys/kernel/dmesg_restrict", 1]
    args += ["write", "/proc/sys/net/ipv4/ping_group_range", "0 65535"]
    args += ["write", "/proc/sys/net/ipv4/ip_unprivileged_port_start", 0]
    # Nothing privileged runs later. Until a network is opened, the redirect leads to a shut port.
    args += [arg for version in modules.redirects for arg in redirect.linux_steps(version)]
    # On disk, it is the jail that has the overlays.
    duties = supervisor.Duties() if config.on_disk else supervisor.copy_up_duties(config)
    duties = duties._replace(shows_memory=bool(config.memory))
    if config.processes:
        args += ["mount", "cgroup2", "/cgroup", "", "mkdir", "/cgroup/room", 755, 0]
        args += ["write", "/cgroup/cgroup.subtree_control", "+pids"]
        roomd_threads = 1 + duties.threads
        args += ["write", "/cgroup/room/pids.max", min(config.processes + roomd_threads, 1 << 22)]
    args += ["allow-open-files", plan.OPEN_FILES]  # the kernel starts with 4,096
    args += ["write", "/proc/self/oom_score_adj", -500, "new-pids"]
    args += ["write", "/cgroup/room/cgroup.procs", 0] if config.processes else []
    size = steps.tmpfs_size(config)
    tmpfs = f",nr_inodes={max(size // 4096, 1024)}" if size else ",size=0,nr_inodes=0"
    overlay = ",redirect_dir=off,metacopy=off,index=off"
    args += steps.files(host, config, "/share", root="/share/lower", tmpfs=tmpfs, overlay=overlay)
    args += steps.machine_files(config, "/share", cores)
    if host.ids.has_range:
        args += ["write", "/proc/sys/user/max_user_namespaces", 0]
        args += [*steps.outer_root("/disk"), "move-root", "/disk"]
    return args + steps.start(host, config, {}, cores, duties)


def arguments(
    board: Board, config: LaunchConfig, accelerator: Accelerator, tsc_khz: int, restores: bool
) -> list[object]:
    # Under emulation the kernel cannot calibrate its clock, and may then hang.
    clock = f" tsc_early_khz={tsc_khz} tsc=reliable mitigations=off" if accelerator == "tcg" else ""
    args: list[object] = ["-M", f"{board.name},{board.options}", "-nodefaults", "-no-user-config"]
    args += ["-display", "none", "-no-reboot", "-sandbox", _CONFINED, "-serial", "stdio"]
    args += (
        ["-accel", "kvm", "-cpu", "host,-vmx,-svm,pmu=off"]
        if accelerator == "kvm"
        else ["-accel", "tcg,tb-size=128", "-cpu", "Nehalem,+rdrand"]
    )
    args += ["-m", f"{ram(config) >> 20}M", "-smp", len(cores(config, accelerator))]
    args += ["-kernel", f"{TOOLS}/kernel", "-initrd", f"{TOOLS}/scratch/initramfs"]
    args += ["-append", _KERNEL_OPTIONS + board.kernel_options + clock]
    args += ["-device", f"{board.serial_device},max_ports=3"]
    for number, fd in enumerate((CHANNEL_FD, SHARE_FD), start=1):
        args += ["-chardev", f"socket,id=port{number},fd={fd}"]
        args += ["-device", f"virtserialport,chardev=port{number},nr={number}"]
    args += ["-chardev", f"socket,id=qmp,fd={QMP_FD}", "-qmp", "chardev:qmp"]
    return args + (["-incoming", f"fd:{STATE_FD}"] if restores else [])

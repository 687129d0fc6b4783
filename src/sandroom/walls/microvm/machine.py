"""LaunchConfig to QEMU's command line and the VM's boot steps. Pure."""

import math
import os
from collections.abc import Iterable
from typing import Literal

from sandroom.walls.container import plan
from sandroom.walls.container.jail_plan import TOOLS
from sandroom.walls.driver import LaunchConfig
from sandroom.walls.jail import steps

Accelerator = Literal["kvm", "tcg"]
CHANNEL_FD, SHARE_FD, QMP_FD, STATE_FD = range(3, 7)
_KERNEL_SHARE = 128 << 20  # and room for a command that roomd has not caught yet
_MOST_PROCESSORS = 64
_CONFINED = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"
_KERNEL_OPTIONS = "console=ttyS0 quiet panic=-1 reboot=t pci=off cryptomgr.notests no_timer_check"


def ram(room: LaunchConfig) -> int:
    """The room's files are in it too. Only what is touched costs the host anything."""
    half = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    wanted = room.memory + room.disk if room.memory and room.disk else max(half, room.memory or 0)
    return (wanted + wanted // 32 + _KERNEL_SHARE) >> 21 << 21


def boot_steps(host: plan.Host, room: LaunchConfig, modules: Iterable[str]) -> steps.Steps:
    words: steps.Steps = ["mount", "devtmpfs", "/dev", "", "mount", "proc", "/proc", ""]
    words += [word for name in modules for word in ("module", f"/{name}")]
    words += ["open", 0, "/dev/vport0p1", "open", 9, "/dev/vport0p2", "mount-share", 9, "/share"]
    words += ["network", "sandroom", "write", "/proc/sys/kernel/dmesg_restrict", 1]
    if room.processes:
        words += ["mount", "cgroup2", "/cgroup", "", "mkdir", "/cgroup/room", 755, 0]
        words += ["write", "/cgroup/cgroup.subtree_control", "+pids"]
        words += ["write", "/cgroup/room/pids.max", min(room.processes + 1, 1 << 22)]
    words += ["write", "/proc/self/oom_score_adj", -500, "new-pids"]
    words += ["write", "/cgroup/room/cgroup.procs", 0] if room.processes else []
    disk = f",nr_inodes={max(room.disk // 4096, 1024)}" if room.disk else ",size=0,nr_inodes=0"
    words += steps.files(
        host, room, "/share", disk=disk, overlay=",redirect_dir=off,metacopy=off,index=off"
    )
    return words + steps.start(host, room, {})


def command_line(
    qemu: str, room: LaunchConfig, accelerator: Accelerator, tsc_khz: int, restores: bool
) -> list[object]:
    # Several emulated processors can crash a kernel that is patching its own code.
    cores = min(len(os.sched_getaffinity(0)), _MOST_PROCESSORS) if accelerator == "kvm" else 1
    # Under emulation the kernel cannot calibrate its clock, and may then hang.
    clock = f" tsc_early_khz={tsc_khz} tsc=reliable mitigations=off" if accelerator == "tcg" else ""
    words: list[object] = [qemu, "-M", "microvm,acpi=on,rtc=on", "-nodefaults", "-no-user-config"]
    words += ["-display", "none", "-no-reboot", "-sandbox", _CONFINED, "-serial", "stdio"]
    words += (
        ["-accel", "kvm", "-cpu", "host,-vmx,-svm,pmu=off"]
        if accelerator == "kvm"
        else ["-accel", "tcg,tb-size=128", "-cpu", "Nehalem,+rdrand"]
    )
    words += ["-m", f"{ram(room) >> 20}M", "-smp", min(math.ceil(room.cpus or cores), cores)]
    words += ["-kernel", f"{TOOLS}/kernel", "-initrd", f"{TOOLS}/scratch/initramfs"]
    words += ["-append", _KERNEL_OPTIONS + clock, "-device", "virtio-serial-device,max_ports=3"]
    for number, fd in enumerate((CHANNEL_FD, SHARE_FD), start=1):
        words += ["-chardev", f"socket,id=port{number},fd={fd}"]
        words += ["-device", f"virtserialport,chardev=port{number},nr={number}"]
    words += ["-chardev", f"socket,id=qmp,fd={QMP_FD}", "-mon", "chardev=qmp,mode=control"]
    return words + (["-incoming", f"fd:{STATE_FD}"] if restores else [])

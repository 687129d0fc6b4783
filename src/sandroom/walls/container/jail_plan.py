"""A jail: the container in which runsc or QEMU runs. Pure, like plan.py.

It holds the room's files at SHARE, read-only but for writable mounts, and the monitor's tools. So
what breaks out of gVisor or a VM is still behind the container wall.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from sandroom.api.specs import PRIVATE_FOLDER
from sandroom.images.bare_root import UPPER
from sandroom.walls.container import plan
from sandroom.walls.driver import LaunchConfig

SHARE = f"{PRIVATE_FOLDER}/share"
TOOLS = f"{PRIVATE_FOLDER}/tools"
_DISK = 32 << 20
_NESTED_NAMESPACES = 16


@dataclass(frozen=True)
class Jail:
    """What a monitor needs from its container: limits, tools and privileges."""

    memory: int | None
    processes: int | None
    tools: Mapping[str, Path]  # under TOOLS, by name
    writable: frozenset[str] = frozenset()
    kvm: Path | None = None
    makes_namespaces: bool = False

    @property
    def paths(self) -> list[Path]:
        return [*self.tools.values(), *filter(None, [self.kvm])]

    def limits(self, config: LaunchConfig) -> LaunchConfig:
        return LaunchConfig(
            memory=self.memory, cpus=config.cpus, processes=self.processes, disk=_DISK
        )


def _files(
    host: plan.Host, config: LaunchConfig, jail: Jail, handles: plan.Handles
) -> list[object]:
    root, disk = plan.staged(handles.own[host.root.folder]), plan.DISK
    args: list[object] = ["--overlay-src", root]
    args += ["--overlay", f"{disk}/jail", f"{disk}/jail-work", "/"]
    for folder in host.root.system_folders:
        args += ["--ro-bind", folder, folder]
    args += ["--ro-bind", f"{disk}/jail", UPPER, "--dev", "/dev", "--proc", "/proc"]
    if jail.kvm:
        args += ["--dev-bind", plan.staged(handles.own[jail.kvm]), "/dev/kvm"]
    args += ["--remount-ro", "/dev", "--dir", TOOLS]
    for name, path in jail.tools.items():
        how = "--bind" if name in jail.writable else "--ro-bind"
        args += [how, plan.staged(handles.own[path]), f"{TOOLS}/{name}"]
    args += ["--size", 1 << 16, "--tmpfs", SHARE]
    for name in ("dev", "proc", "sys", "tmp", "disk", "new", "mounts"):
        args += ["--dir", f"{SHARE}/{name}"]
    args += ["--ro-bind", plan.staged(handles.own[jail.tools["boot"]]), f"{SHARE}/boot"]
    layers, binds = plan.tree(host, config, handles, f"{SHARE}/lower")
    args += [*layers, *plan.bind_arguments(binds), "--remount-ro", f"{SHARE}/lower"]
    if config.system_layer:
        args += ["--remount-ro", f"{SHARE}/lower/usr"]
    for index, (mount, opened) in enumerate(zip(config.mounts, handles.mounts, strict=True)):
        how = "--bind" if mount.writable else "--ro-bind"
        args += [how, plan.staged(opened), f"{SHARE}/mounts/{index}"]
    return [*args, "--remount-ro", SHARE]


def command_line(
    host: plan.Host, config: LaunchConfig, jail: Jail, handles: plan.Handles
) -> list[str]:
    # An ordinary user may be able to open /dev/kvm only as a member of its group.
    keeps_groups = jail.kvm == Path("/dev/kvm")
    steps = plan.launcher_steps(
        host, replace(config, disk=_DISK, mounts=()), handles, False, keeps_groups
    )
    for name in ("jail", "jail-work"):
        steps += ["mkdir", f"{plan.DISK}/{name}", 755, 0]
    steps += ["mkdir", f"{plan.DISK}/jail/tmp", 1777, 0]
    if host.ids.has_range:
        steps += plan.own_user_namespace(host, _NESTED_NAMESPACES if jail.makes_namespaces else 0)
    # With one id, QEMU is the jail's root, so that root must have no capability.
    needed = ["SETPCAP", *(plan.ROOT_CAPABILITIES if host.ids.has_range else ())]
    granted = ["ALL"] if jail.makes_namespaces else [f"CAP_{name}" for name in needed]
    options = [arg for name in granted for arg in ("--cap-add", name)]
    roomd: list[object] = [0, "4=0"]  # no niceness, and an RLIMIT_CORE of 0
    if jail.makes_namespaces:
        roomd.append("capable")
    return plan.assemble(
        host, handles, steps, [*options, *_files(host, config, jail, handles)], roomd
    )

"""A jail: the container in which runsc or QEMU runs. Pure, like plan.py.

It holds the room's files at SHARE, and the monitor's tools. So what breaks out of gVisor or a VM is
still behind the container wall. For a room in memory, only writable mounts can be written there.
A room on disk writes to the same overlays as a container would have.
"""

from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from sandroom.api.specs import PRIVATE_FOLDER
from sandroom.images.bare_root import UPPER, UPPER_USR
from sandroom.walls.container import plan, supervisor
from sandroom.walls.driver import LaunchConfig

SHARE = f"{PRIVATE_FOLDER}/share"
TOOLS = f"{PRIVATE_FOLDER}/tools"
DISK_VIEW = f"{PRIVATE_FOLDER}/disk"  # all of the room's disk, which its kernel never sees
_DISK = 32 << 20
_NESTED_NAMESPACES = 16


class Jail(Struct, frozen=True):
    """What a monitor needs from its container: limits, tools and privileges."""

    memory: int | None
    processes: int | None
    tools: Mapping[str, Path]  # under TOOLS, by name
    writable: frozenset[str] = frozenset()
    kvm: Path | None = None
    layer: Path | None = None  # more files for the jail's own root
    cores: tuple[int, ...] = ()  # those that the room's /sys shows
    makes_namespaces: bool = False
    fills_disk: bool = False  # it runs no monitor, and may write to DISK_VIEW

    @property
    def paths(self) -> list[Path]:
        return [*self.tools.values(), *filter(None, [self.kvm, self.layer])]

    def limits(self, config: LaunchConfig) -> LaunchConfig:
        return LaunchConfig(
            memory=self.memory,
            cpus=config.cpus,
            processes=self.processes,
            disk=_DISK,
            system_layer=config.system_layer if config.on_disk else None,  # for its upper folder
        )


def _upper_folders(config: LaunchConfig, jail: Jail, handles: plan.Handles) -> list[object]:
    """Shows the host what the room has changed, or else what the jail itself has."""
    if not config.on_disk:
        return ["--ro-bind", f"{plan.DISK}/jail", UPPER]
    files = plan.files_folder(handles)
    args: list[object] = ["--bind" if jail.fills_disk else "--ro-bind", files, DISK_VIEW]
    args += ["--ro-bind", f"{files}/upper", UPPER]
    if config.system_layer:
        args += ["--ro-bind", f"{files}/upper-usr", UPPER_USR]
    return args


def _share(config: LaunchConfig, handles: plan.Handles) -> list[object]:
    args: list[object] = ["--bind", plan.merged(), f"{SHARE}/lower"]
    if not config.on_disk:
        args += ["--remount-ro", f"{SHARE}/lower"]
        args += ["--remount-ro", f"{SHARE}/lower/usr"] if config.system_layer else []
    for index, (mount, opened) in enumerate(zip(config.mounts, handles.mounts, strict=True)):
        bind = ["--bind" if mount.writable else "--ro-bind", plan.staged(opened)]
        if mount.copy_on_write and config.on_disk:
            upper = f"{plan.files_folder(handles)}/upper{index}"
            args += ["--ro-bind", upper, f"{SHARE}/changes/{index}"]
            bind = ["--bind", plan.merged(index)]
        args += [*bind, f"{SHARE}/mounts/{index}"]
    for index, volume in enumerate(config.volumes):
        how = "--ro-bind" if volume.read_only else "--bind"
        args += [how, plan.volume_folder(index), f"{SHARE}/volumes/{index}"]
    return args


def _files(
    host: plan.Host, config: LaunchConfig, jail: Jail, handles: plan.Handles
) -> list[object]:
    root, disk = plan.staged(handles.own[host.root.folder]), plan.DISK
    args: list[object] = ["--overlay-src", root]
    args += ["--overlay-src", plan.staged(handles.own[jail.layer])] if jail.layer else []
    args += ["--overlay", f"{disk}/jail", f"{disk}/jail-work", "/"]
    for folder in host.root.system_folders:
        args += ["--ro-bind", folder, folder]
    args += [*_upper_folders(config, jail, handles), "--dev", "/dev", "--proc", "/proc"]
    if jail.kvm:
        args += ["--dev-bind", plan.staged(handles.own[jail.kvm]), "/dev/kvm"]
    args += ["--remount-ro", "/dev", "--dir", TOOLS]
    for name, path in jail.tools.items():
        how = "--bind" if name in jail.writable else "--ro-bind"
        args += [how, plan.staged(handles.own[path]), f"{TOOLS}/{name}"]
    args += ["--size", 1 << 16, "--tmpfs", SHARE]
    for name in (
        "dev",
        "proc",
        "sys",
        "tmp",
        "disk",
        "new",
        "files",
        "mounts",
        "changes",
        "volumes",
    ):
        args += ["--dir", f"{SHARE}/{name}"]
    for name in sorted(jail.tools.keys() & {"boot", "steps"}):  # gVisor's root is SHARE
        args += ["--ro-bind", plan.staged(handles.own[jail.tools[name]]), f"{SHARE}/{name}"]
    if handles.machine:
        args += ["--ro-bind", plan.staged(handles.machine), f"{SHARE}/machine"]
    return [*args, *_share(config, handles), "--remount-ro", SHARE]


def _overlays(config: LaunchConfig) -> dict[str, str]:
    """Maps the view of each upper folder of a room on disk to its overlay's mount point."""
    found = {UPPER: f"{SHARE}/lower"}
    if config.system_layer:
        found[UPPER_USR] = f"{SHARE}/lower/usr"
    copied = (index for index, mount in enumerate(config.mounts) if mount.copy_on_write)
    return found | {f"{SHARE}/changes/{index}": f"{SHARE}/mounts/{index}" for index in copied}


def command_line(
    host: plan.Host, config: LaunchConfig, jail: Jail, handles: plan.Handles
) -> list[str]:
    # An ordinary user may be able to open /dev/kvm only as a member of its group.
    keeps_groups = jail.kvm == Path("/dev/kvm")
    overlaid = config if config.on_disk else replace(config, disk=_DISK, mounts=())
    steps = plan.launcher_steps(host, overlaid, handles, False, keeps_groups)
    steps += plan.tree_steps(host, config, handles)
    for name in ("jail", "jail-work"):
        steps += ["mkdir", f"{plan.DISK}/{name}", 755, 0]
    steps += ["mkdir", f"{plan.DISK}/jail/tmp", 1777, 0]
    if host.ids.has_range:
        steps += plan.own_user_namespace(host, _NESTED_NAMESPACES if jail.makes_namespaces else 0)
    # The jail's root reaches files for the room's kernel, which checks their modes itself.
    needed = ["SETPCAP", *(plan.BASIC_CAPABILITIES if host.ids.has_range or config.on_disk else ())]
    roomd: list[object] = [0, "4=0"]  # no niceness, and an RLIMIT_CORE of 0
    duties = supervisor.copy_up_duties(config)
    if config.on_disk and not jail.fills_disk and duties.copies_up:
        needed += duties.capabilities(has_root=True)
        roomd += supervisor.roomd_options(duties, config, _overlays(config), has_root=True)
        roomd.append("supervisor:jail")
    granted = ["ALL"] if jail.makes_namespaces else [f"CAP_{name}" for name in needed]
    options = [arg for name in granted for arg in ("--cap-add", name)]
    if jail.makes_namespaces:
        roomd.append("capable")
    options += map(str, _files(host, config, jail, handles))
    return plan.assemble(host, jail.limits(config), handles, steps, [*options], roomd)

"""Lists the steps of guest/boot, which build the room on its own kernel. Does no I/O."""

import resource

from sandroom.api.specs import PRIVATE_FOLDER
from sandroom.images.bare_root import ROOMD, UPPER, UPPER_USR
from sandroom.linux.ids import USER_ID
from sandroom.walls.container import copy_up, plan
from sandroom.walls.driver import LaunchConfig, changes_folder

_HIDDEN = f"{PRIVATE_FOLDER}/private"  # or a search of the room would see every file twice
LOWER = f"{_HIDDEN}/lower"
Steps = list[object]
_DEVICES = {
    "null": (1, 3),
    "zero": (1, 5),
    "full": (1, 7),
    "random": (1, 8),
    "urandom": (1, 9),
    "tty": (5, 0),
}
_LINKS = {"ptmx": "pts/ptmx", "fd": "/proc/self/fd"}
_LINKS |= {name: f"/proc/self/fd/{n}" for n, name in enumerate(("stdin", "stdout", "stderr"))}
_SETPCAP = 8
_SYS_PTRACE = 19
_OPEN_FILES = 16384


def _read_only(source: str, target: str) -> Steps:
    return ["bind", source, f"/new{target}", "read-only", f"/new{target}"]


def _overlay(lower: str, name: str, target: str, options: str) -> Steps:
    folders = f"lowerdir={lower},upperdir=/disk/upper{name},workdir=/disk/work{name}"
    return ["mount", "overlay", target, folders + options]


def _devices() -> Steps:
    steps: Steps = ["mkdir", "/disk/dev", 755, 0, "bind", "/disk/dev", "/new/dev"]
    for name, numbers in _DEVICES.items():
        steps += ["device", f"/new/dev/{name}", *numbers]
    for name, target in _LINKS.items():
        steps += ["link", target, f"/new/dev/{name}"]
    steps += ["mkdir", "/new/dev/pts", 755, 0]
    steps += ["mount", "devpts", "/new/dev/pts", "newinstance,ptmxmode=0666,mode=0620"]
    return [*steps, "bind", "/disk/shm", "/new/dev/shm"]


def _root_in_memory(host: plan.Host, config: LaunchConfig, share: str, overlay: str) -> Steps:
    steps: Steps = []
    for path, mode, owner in plan.disk_folders(host, config, False):
        steps += ["mkdir", f"/disk/{path}", mode, owner]
    steps += _overlay(f"{share}/lower", "", "/new", overlay)
    steps += ["mkdir", f"/new{_HIDDEN}", 700, 0]
    return steps + _read_only("/disk/upper", UPPER) + _read_only(f"{share}/lower", LOWER)


def _root_on_disk(share: str, root: str, overlay: str) -> Steps:
    """Sandroom's own folder stays in memory. No layer holds it, and a restored room needs it."""
    steps: Steps = ["mkdir", "/disk/shm", 1777, 0, "bind", root, "/new"]
    steps += ["mkdir", "/disk/upper", 755, 0, "mkdir", "/disk/work", 755, 0]
    return steps + _overlay(f"{share}/lower{PRIVATE_FOLDER}", "", f"/new{PRIVATE_FOLDER}", overlay)


def memory_with_files(config: LaunchConfig) -> int | None:
    """Gives the most that the room's kernel holds for the room, or None if that has no limit."""
    if config.on_disk:
        return config.memory
    return config.memory + config.disk if config.memory and config.disk else None


def tmpfs_size(config: LaunchConfig) -> int | None:
    """Gives the size of the tmpfs in the room's kernel. On disk, that is mainly /dev/shm."""
    return (config.memory and config.memory // 2) if config.on_disk else config.disk


def files(
    host: plan.Host, config: LaunchConfig, share: str, *, root: str, tmpfs: str, overlay: str
) -> Steps:
    """Lists the steps that mount the room's files. `tmpfs` and `overlay` are mount options.

    `share` is where the room's kernel sees the jail's SHARE, and `root` where it can write to the
    root of a room on disk.
    """
    size = tmpfs_size(config)
    steps: Steps = ["mount", "tmpfs", "/disk", f"mode=755{f',size={size}' if size else ''}{tmpfs}"]
    if config.on_disk:
        steps += _root_on_disk(share, root, overlay)
    else:
        steps += _root_in_memory(host, config, share, overlay)
    steps += _devices()
    binds: plan.Binds = []
    shared = () if config.own_system else (*host.root.system_folders, *host.root.python.parts)
    for path in map(str, shared):
        if not (path == "/usr" and config.system_layer):
            binds.append((path, _read_only(f"{share}/lower{path}", path)))
    for index, mount in enumerate(config.mounts):
        source, bind = f"{share}/mounts/{index}", Steps()
        if mount.copy_on_write and config.on_disk:
            steps += _read_only(f"{share}/changes/{index}", changes_folder(config, mount))
        elif mount.copy_on_write:
            steps += _read_only(f"/disk/upper{index}", changes_folder(config, mount))
            merged = f"/disk/merged{index}"
            bind = ["mkdir", merged, 755, 0, *_overlay(source, str(index), merged, overlay)]
            source = merged
        bind += ["bind", source, f"/new{mount.target}"]
        if not (mount.writable or mount.copy_on_write):
            bind += ["read-only", f"/new{mount.target}"]
        binds.append((mount.target, bind))
    return steps + plan.bind_arguments(binds)


def start(
    host: plan.Host,
    config: LaunchConfig,
    limits: dict[int, int],
    *,
    ptrace: bool = False,
    copies_up: bool = False,
) -> Steps:
    """Lists the steps that drop privileges and run roomd.

    With `ptrace`, roomd pauses processes by tracing them: see guest/roomd/tracer.c. With
    `copies_up`, it does so for the overlays of a Linux kernel: see guest/roomd/copy_up.h.
    """
    steps: Steps = ["mount", "proc", "/new/proc", ""]
    kept = [_SETPCAP, *plan.ROOT_CAPABILITIES.values()]
    if ptrace:
        kept.append(_SYS_PTRACE)
    if not host.ids.has_range:
        steps, kept = [*steps, "become-user", f"{USER_ID} 0 1"], []
    if copies_up:
        kept += {_SETPCAP, *copy_up.capabilities(config, has_root=host.ids.has_range).values()} - {
            *kept
        }
    steps += ["enter-root", "/new", "keep-capabilities", sum(1 << number for number in kept)]
    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_NOFILE: _OPEN_FILES, **limits}
    options = [f"{name}={value}" for name, value in limits.items()]
    if copies_up:
        mounted = copy_up.overlays(config)
        mounted.pop(UPPER_USR, None)  # here /usr is part of the root's overlay
        options += copy_up.roomd_options(config, mounted, has_root=host.ids.has_range)
    if ptrace:
        options.append("ptrace")
    if config.on_disk:
        options.append("on-disk")
    return [*steps, "exec", ROOMD, 19, *options, f"guest={config.memory or 0}"]

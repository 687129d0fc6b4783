"""Lists the steps of guest/boot, which build the room on its own kernel. Does no I/O."""

import resource
from collections.abc import Iterable, Sequence

from sandroom.api.specs import PRIVATE_FOLDER
from sandroom.images.bare_root import ROOMD, UPPER, UPPER_USR
from sandroom.linux.host import machine_memory
from sandroom.linux.ids import USER_ID
from sandroom.walls.container import machine, plan, supervisor
from sandroom.walls.driver import LaunchConfig, changes_folder
from sandroom.walls.options import staged_tmpfs, staged_volume, tmpfs_steps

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
_FIRST_FD = 10  # of those for guest/roomd/machine.c


def encoded(steps: Iterable[object]) -> bytes:
    """Gives the content of /steps, which guest/boot reads when it has no arguments."""
    return b"".join(str(arg).encode(errors="surrogateescape") + b"\0" for arg in steps)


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
    # No mode=, which gVisor would give to the folder, so that only root could open a terminal.
    steps += ["mount", "devpts", "/new/dev/pts", "newinstance,ptmxmode=0666"]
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
        mode = "rw" if mount.writable or mount.copy_on_write else "ro"
        binds.append((mount.target, [*bind, "graft", mode, source, "/new", mount.target]))
    return steps + plan.bind_arguments(binds) + _staging(host, config, share)


def _staging(host: plan.Host, config: LaunchConfig, share: str) -> Steps:
    """Lists the steps that mount volumes and tmpfs mounts, which move to their targets later."""
    steps: Steps = []
    for index in range(len(config.volumes)):
        steps += ["bind", f"{share}/volumes/{index}", f"/new{staged_volume(index)}"]
    memory = config.memory or machine_memory() // 2
    for index, tmpfs in enumerate(config.options.tmpfs if config.options else ()):
        folder = f"/new{staged_tmpfs(index)}"
        steps += tmpfs_steps(tmpfs, folder, memory, has_ids=host.ids.has_range, counts_files=False)
    return steps


def machine_files(config: LaunchConfig, share: str, cores: Sequence[int]) -> Steps:
    """Lists the steps that mount /proc and /sys."""
    steps: Steps = ["mount", "proc", "/new/proc", "", "mkdir", "/disk/limits", 755, 0]
    if config.memory:
        steps += ["open-to-read", _FIRST_FD, "/proc/meminfo"]
    steps += machine.limit_steps(config, cores, "/disk/limits", _FIRST_FD)
    steps += _read_only(f"{share}/machine/sys", "/sys") + _read_only("/disk/limits", "/sys/fs")
    return steps + (_read_only("/disk/limits/meminfo", "/proc/meminfo") if config.memory else [])


def outer_root(folder: str) -> Steps:
    """Lists the steps that make a tmpfs which holds only the room, to become the kernel's root.

    The room's root may call chroot, and with that can leave the one that the room is in.
    """
    steps: Steps = ["mount", "tmpfs", folder, "mode=755,size=4096"]
    return [*steps, "mkdir", f"{folder}/new", 755, 0, "bind-all", "/new", f"{folder}/new"]


def start(
    host: plan.Host,
    config: LaunchConfig,
    limits: dict[int, int],
    cores: Sequence[int],
    duties: supervisor.Duties,
    *,
    in_gvisor: bool = False,
) -> Steps:
    """Lists the steps that drop privileges and run roomd.

    In gVisor, roomd pauses processes by tracing them: see guest/roomd/tracer.c.
    """
    steps: Steps = []
    has_root = host.ids.has_range
    kept = {*plan.root_capabilities(config).values(), *[_SYS_PTRACE] * in_gvisor}
    if not has_root:
        steps, kept = ["become-user", f"{USER_ID} 0 1"], set()
    if any(duties):
        kept |= {_SETPCAP, *duties.capabilities(has_root=has_root).values()}
    steps += ["enter-root", "/new", "keep-capabilities", sum(1 << number for number in kept)]
    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_NOFILE: plan.OPEN_FILES, **limits}
    options = [f"{name}={value}" for name, value in limits.items()]
    options += plan.command_options(config)
    mounted = supervisor.overlays(config)
    mounted.pop(UPPER_USR, None)  # here /usr is part of the root's overlay
    options += supervisor.roomd_options(duties, config, mounted, has_root=has_root)
    options += machine.roomd_options(config, cores, _FIRST_FD)
    if in_gvisor:
        options.append("gvisor")
    return [*steps, "exec", ROOMD, 19, *options, f"guest={config.memory or 0}"]

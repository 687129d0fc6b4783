"""Lists the steps of guest/boot, which build the room on its own kernel. Does no I/O."""

import resource

from sandroom.api.specs import PRIVATE_FOLDER
from sandroom.images.bare_root import ROOMD, UPPER
from sandroom.linux.ids import USER_ID
from sandroom.walls.container import plan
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


def files(host: plan.Host, config: LaunchConfig, share: str, *, disk: str, overlay: str) -> Steps:
    """Lists the steps that mount the room's files. `disk` and `overlay` are mount options."""
    size = f",size={config.disk}" if config.disk else ""
    steps: Steps = ["mount", "tmpfs", "/disk", f"mode=755{size}{disk}"]
    for path, mode, owner in plan.disk_folders(host, config, False):
        steps += ["mkdir", f"/disk/{path}", mode, owner]
    steps += _overlay(f"{share}/lower", "", "/new", overlay)
    steps += ["mkdir", f"/new{_HIDDEN}", 700, 0]
    steps += [*_read_only("/disk/upper", UPPER), *_read_only(f"{share}/lower", LOWER), *_devices()]
    binds: plan.Binds = []
    shared = () if config.own_system else (*host.root.system_folders, *host.root.python.parts)
    for path in map(str, shared):
        if not (path == "/usr" and config.system_layer):
            binds.append((path, _read_only(f"{share}/lower{path}", path)))
    for index, mount in enumerate(config.mounts):
        source, bind = f"{share}/mounts/{index}", Steps()
        if mount.copy_on_write:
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
    host: plan.Host, config: LaunchConfig, limits: dict[int, int], *, ptrace: bool = False
) -> Steps:
    """Lists the steps that drop privileges and run roomd.

    With `ptrace`, roomd pauses processes by tracing them: see guest/roomd/tracer.c.
    """
    steps: Steps = ["mount", "proc", "/new/proc", ""]
    kept = [_SETPCAP, *plan.ROOT_CAPABILITIES.values()]
    if ptrace:
        kept.append(_SYS_PTRACE)
    if not host.ids.has_range:
        steps, kept = [*steps, "become-user", f"{USER_ID} 0 1"], []
    steps += ["enter-root", "/new", "keep-capabilities", sum(1 << number for number in kept)]
    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_NOFILE: _OPEN_FILES, **limits}
    options = [f"{name}={value}" for name, value in limits.items()]
    if ptrace:
        options.append("ptrace")
    return [*steps, "exec", ROOMD, 19, *options, f"guest={config.memory or 0}"]

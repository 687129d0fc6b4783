"""Builds the launcher and bubblewrap arguments for a container. Does no I/O."""

import math
import os
import resource
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

from msgspec import Struct

from sandroom.images.bare_root import EMPTY_FOLDER, ROOMD, UPPER, UPPER_USR
from sandroom.images.host_root import HOME, PATH, HostRoot
from sandroom.images.interpreter import VENV
from sandroom.linux.host import SYSTEM_PATH, machine_memory
from sandroom.linux.ids import USER_ID, Ids, map_text
from sandroom.linux.watcher import TMPFS_MOUNTS
from sandroom.walls.container import machine, supervisor
from sandroom.walls.driver import PACKER_FOLDER, LaunchConfig, changes_folder

# A sized tmpfs, which exists only in the room's own mount namespaces. It holds all that a room in
# memory can write. For a room on disk it holds /dev/shm, and the disk is mounted under it.
DISK = "/tmp"
_DEVICES = f"{DISK}/dev"
# These manage files, users and processes. They are all that a jail's root has.
BASIC_CAPABILITIES = {
    "CHOWN": 0,
    "DAC_OVERRIDE": 1,
    "FOWNER": 3,
    "FSETID": 4,
    "KILL": 5,
    "SETGID": 6,
    "SETUID": 7,
    "NET_BIND_SERVICE": 10,
}
# A room's root has Docker's default set, but for MKNOD.
ROOT_CAPABILITIES = BASIC_CAPABILITIES | {
    "SETPCAP": 8,
    "NET_RAW": 13,
    "SYS_CHROOT": 18,
    "AUDIT_WRITE": 29,
    "SETFCAP": 31,
}
_THREAD_POOLS = ("OMP", "OPENBLAS", "MKL", "NUMEXPR", "RAYON")
OPEN_FILES = 524288  # the hard limit, as in Docker. roomd keeps the soft one lower.
_UNCHARGED_OPEN_FILES = 16384
# Without a cgroup, the processes of all rooms count against a template's limit.
_TEMPLATE_PROCESSES = 16384


def layers(config: LaunchConfig) -> list[Path]:
    return [*filter(None, [config.system_layer]), *config.trees, *config.layers]


def root_capabilities(config: LaunchConfig) -> dict[str, int]:
    """A file capability in a writable mount would be one on the host, as a set-id bit would."""
    if config.packer_folder:
        return BASIC_CAPABILITIES | {"SETFCAP": ROOT_CAPABILITIES["SETFCAP"]}
    if any(mount.writable for mount in config.mounts):
        return {name: number for name, number in ROOT_CAPABILITIES.items() if name != "SETFCAP"}
    return ROOT_CAPABILITIES


class Host(Struct, frozen=True, dict=True):
    """What this machine gives every room."""

    launcher: Path
    bwrap: Path
    root: HostRoot
    bare_root: Path
    ids: Ids
    controllers: frozenset[str]
    cores: tuple[int, ...]  # those that this process may use

    @cached_property
    def bwrap_prefix(self) -> Path:
        """The folder that the launcher mounts, and runs bubblewrap from.

        The room's ids may not reach one in a home folder. And AppArmor picks a profile by path:
        Ubuntu's for /usr/bin/bwrap would leave roomd and the room's root without capabilities.
        """
        return self.bwrap.parent.parent

    def paths(self, config: LaunchConfig) -> list[Path]:
        """Sandroom's own folders that a room is built from."""
        tools = [self.bwrap_prefix]
        if packer_folder := config.packer_folder:
            tools += [packer_folder.folder, *packer_folder.sources]
        if not config.own_system and self.root.python.parts:
            tools.append(self.root.python.prefix)
        return [self.lowest(config), *layers(config), *tools]

    def cores_of(self, config: LaunchConfig) -> tuple[int, ...]:
        """The cores that a room is shown. Those that it runs on may be others, and may change."""
        count = math.ceil(config.cpus or len(self.cores))
        return tuple(range(count)) if count < len(self.cores) else self.cores

    def duties(self, config: LaunchConfig, template: bool = False) -> supervisor.Duties:
        """What a container's supervisor does. Each interpreter of a template gets its room's."""
        if template:
            return supervisor.Duties()
        if config.packer_folder:
            return supervisor.copy_up_duties(config)
        return supervisor.copy_up_duties(config)._replace(
            shows_memory=bool(config.memory),
            shows_cores=self.cores_of(config) != self.cores,
            guards_exit_stops=True,
        )

    def lowest(self, config: LaunchConfig) -> Path:
        return self.bare_root if config.own_system else self.root.folder


class Source(Struct, frozen=True):
    """An open file or folder of the host. With no path, it is a detached mount."""

    fd: int
    path: str | None


class Handles(Struct, frozen=True):
    """What was opened for one launch."""

    user_namespace: int
    seccomp: int
    own: Mapping[Path, Source]  # Host.paths
    mounts: Sequence[Source]  # LaunchConfig.mounts
    join_files: Sequence[str] = ()
    with_usr: Sequence[Path] = ()  # the layers that have a usr folder
    template: int | None = None  # a pidfd in the PID namespace that the room nests under
    disk: Source | None = None
    disk_is_empty: bool = True
    machine: Source | None = None  # from machine.shared_files
    memory_stat: str = os.devnull  # of the room's cgroup
    volume_disks: Mapping[str, Source] = {}  # by name
    usr: Source | None = None  # the host's /usr, for a room with a system layer

    @property
    def sources(self) -> list[Source]:
        others = filter(None, [self.disk, self.machine, self.usr])
        return [*self.own.values(), *self.mounts, *self.volume_disks.values(), *others]

    def descriptors(self) -> list[int]:
        fds = [self.user_namespace, self.seccomp, *(source.fd for source in self.sources)]
        return fds if self.template is None else [*fds, self.template]


def environment(config: LaunchConfig) -> dict[str, str]:
    # Numerical libraries start a thread for each of the host's cores, whatever the limits are.
    cores = os.cpu_count() or 1
    threads = min(math.ceil(config.cpus or cores), cores, (config.processes or 1 << 30) // 4)
    on_host = {"PATH": PATH, "HOME": HOME, "USER": "user", "LOGNAME": "user"}
    on_host |= {"SHELL": "/bin/bash", "VIRTUAL_ENV": VENV}
    return {
        **({"PATH": SYSTEM_PATH} if config.own_system else on_host),
        "LANG": "C.UTF-8",
        "PYTHONUNBUFFERED": "1",
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "POLARS_MAX_THREADS": str(max(threads, 1)),
        **{f"{library}_NUM_THREADS": str(max(threads, 1)) for library in _THREAD_POOLS},
    }


def resource_limits(host: Host, config: LaunchConfig, *, template: bool = False) -> dict[int, int]:
    # Only a cgroup charges the room for the kernel's memory behind its descriptors. With one id,
    # those that it has sent and not received also count against the host's process.
    is_charged = "memory" in host.controllers and host.ids.has_range
    open_files = OPEN_FILES if is_charged else _UNCHARGED_OPEN_FILES
    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_NOFILE: open_files}
    if config.processes and "pids" not in host.controllers:
        # With one id, roomd's threads count too.
        others = 0 if host.ids.has_range else 1 + host.duties(config).threads
        if template:
            others = _TEMPLATE_PROCESSES
        limits[resource.RLIMIT_NPROC] = config.processes + others
    return limits


def niceness(host: Host, config: LaunchConfig) -> int:
    """Returns the room's niceness. Inside a CPU cgroup, it only lets roomd go first."""
    return 19 if config.cpus and "cpu" in host.controllers else 0


def staged(source: Source) -> str:
    """Returns where the launcher mounts a source, for later steps and bubblewrap to find."""
    return f"{DISK}/{source.fd}"


def _staged_under(handles: Handles, folder: Path, path: Path) -> str:
    """Returns the staged path of a file in `folder`. pathlib would take a tenth of a start."""
    return f"{staged(handles.own[folder])}/{str(path).removeprefix(str(folder))}"


def files_folder(handles: Handles) -> str:
    """Returns where the launcher has the room's upper and work folders."""
    return staged(handles.disk) if handles.disk else DISK


def merged(name: object = "") -> str:
    """Returns where the launcher mounts the overlay whose upper folder is `upper` + `name`."""
    return f"{DISK}/merged{name}"


def _tmpfs_options(config: LaunchConfig) -> str:
    size = config.disk or 0
    if config.on_disk:  # /dev/shm gets half of the memory, as on an ordinary machine
        size = min(config.memory or machine_memory(), machine_memory()) // 2
    inodes = max(size // 4096, 1024) if size else 0
    return f"mode=755,size={size},nr_inodes={inodes}"


def overlay_steps(host: Host, config: LaunchConfig, handles: Handles) -> list[object]:
    """Lists the steps that mount the room's overlays. bubblewrap could not give them options."""
    # Without `volatile`, an unmount would write out the whole file system under the room's files.
    options = "userxattr,volatile" if handles.disk and not config.durable else "userxattr"
    files, own = files_folder(handles), handles.own
    lowers = {"": [staged(own[path]) for path in (host.lowest(config), *layers(config))]}
    if config.system_layer and handles.usr:
        above = [f"{staged(own[layer])}/usr" for layer in handles.with_usr]
        lowers["-usr"] = [staged(handles.usr), *above]
    for index, mount in enumerate(config.mounts):
        if mount.copy_on_write:
            lowers[str(index)] = [staged(handles.mounts[index])]
    steps: list[object] = []
    for name, paths in lowers.items():
        folders = f"upperdir={files}/upper{name},workdir={files}/work{name}"
        folders += f",lowerdir={':'.join(reversed(paths))}"
        steps += ["mkdir", merged(name), 755, 0]
        steps += ["mount", "overlay", merged(name), f"{folders},{options}"]
    return steps


def disk_folders(host: Host, config: LaunchConfig, template: bool) -> list[tuple[str, str, int]]:
    """Lists (path, mode, owner). A folder in `upper` decides the owner of the room's folder."""
    user = USER_ID if host.ids.has_range and not template else 0
    folders = [("work", "755", 0), ("shm", "1777", 0), ("upper", "755", 0)]
    if not config.trees:  # which have them already, perhaps with other modes
        folders += [("upper/tmp", "1777", 0), ("upper/etc", "755", 0)]
        folders += [("upper/workspace", "755", user)]
        if config.system_layer:  # sshd refuses root's keys in a home that is not root's
            folders += [("upper/root", "755", 0)]
    if config.system_layer:
        folders += [("upper-usr", "755", 0), ("work-usr", "755", 0)]
    if template:
        folders += [("upper/home", "755", 0), (f"upper{HOME}", "755", 0)]
    for index, mount in enumerate(config.mounts):
        if mount.copy_on_write:
            folders += [(f"upper{index}", "755", user), (f"work{index}", "755", 0)]
    return folders


def volume_folder(index: int) -> str:
    """Returns where the launcher mounts a volume, for bubblewrap to find."""
    return f"{DISK}/volume{index}"


def _volume_steps(config: LaunchConfig, handles: Handles) -> list[object]:
    steps: list[object] = []
    for index, volume in enumerate(config.volumes):
        folder = f"{staged(handles.volume_disks[volume.disk])}/{volume.folder}"
        steps += ["mkdir", folder, 755, 0, "bind-beneath", folder, volume.path]
        steps.append(volume_folder(index))
    return steps


def command_options(config: LaunchConfig) -> list[str]:
    """Lists roomd's options for the capabilities, groups and resource limits of commands."""
    if not config.options:
        return []
    from sandroom.walls.options import roomd_options

    return roomd_options(config.options, ROOT_CAPABILITIES)


def _staging(
    host: Host, config: LaunchConfig, handles: Handles
) -> tuple[list[object], list[object]]:
    """Returns the launcher's steps and bubblewrap's arguments for a service's mounts.

    These are moved after the start. The kernel allows that only for those that bubblewrap made,
    since it locks all that come from an outer user namespace.

    The launcher mounts the guards inside a bind. Another room could put a symlink on the way to
    one, and bubblewrap would follow that while it can still see the host.
    """
    if not config.options:
        return [], []
    from sandroom.api.volumes import find_outer
    from sandroom.walls.options import staged_tmpfs, staged_volume, tmpfs_steps

    args: list[object] = []
    binds: dict[str, str] = {}  # where the launcher has each, by its target
    guards: Binds = []
    for mount, opened in zip(config.mounts, handles.mounts, strict=True):
        if bind := find_outer(mount.target, binds):
            mode, path = "rw" if mount.writable else "ro", mount.target.removeprefix(bind)
            guards.append((path, ["graft", mode, staged(opened), binds[bind], path]))
        elif config.options.is_staged(mount):
            binds[mount.target] = staged(opened)
            how = "--bind" if mount.writable else "--ro-bind"
            parent = os.path.dirname(mount.target)  # which bubblewrap would give mode 700
            args += ["--dir", parent, how, staged(opened), mount.target]
    steps = bind_arguments(guards)
    for index, volume in enumerate(config.volumes):
        how = "--ro-bind" if volume.read_only else "--bind"
        args += [how, volume_folder(index), staged_volume(index)]
    memory = config.memory or machine_memory() // 2
    for index, tmpfs in enumerate(config.options.tmpfs):
        folder = f"{TMPFS_MOUNTS}/{index}"
        steps += tmpfs_steps(tmpfs, folder, memory, has_ids=host.ids.has_range, counts_files=True)
        args += ["--bind", folder, staged_tmpfs(index)]
    return steps, args


def launcher_steps(
    host: Host, config: LaunchConfig, handles: Handles, template: bool, keeps_groups: bool = False
) -> list[object]:
    """Lists the steps of guest/launcher, which prepares namespaces for bubblewrap."""
    sources = handles.sources
    steps: list[object] = []
    for path in handles.join_files:
        steps += ["write", path, 0]
    steps += ["enter-users", handles.user_namespace]
    if handles.template is not None:
        steps += ["enter-pids", handles.template]
    steps += ["private-mounts"]
    # Sources are reopened as the caller, since the room's ids may not reach a private folder.
    # That comes before any mount of ours, which a source such as /tmp would show to the room.
    for source in sources:
        if source.path:
            steps += ["reopen", source.fd, source.path]
    if handles.template is not None:  # bubblewrap looks its child up by process id
        steps += ["mount", "proc", "/proc", ""]
    if host.ids.has_range:
        steps += ["become-root"] if keeps_groups else ["drop-groups", "become-root"]
    steps += ["mount", "tmpfs", DISK, _tmpfs_options(config)]
    for source in sources:
        steps += ["attach", source.fd, staged(source)]
    for path, mode, owner in disk_folders(host, config, template):
        if path == "shm":
            steps += ["mkdir", f"{DISK}/shm", mode, owner]
        elif handles.disk_is_empty or "/" not in path:  # what is in `upper` is the room's by now
            steps += ["mkdir", f"{files_folder(handles)}/{path}", mode, owner]
    return steps + _volume_steps(config, handles) + overlay_steps(host, config, handles)


def own_user_namespace(host: Host, nested: int) -> list[object]:
    ids = map_text(tuple((first, first, count) for first, _, count in host.ids.uids))
    return ["new-users", ids, "write", "/proc/sys/user/max_user_namespaces", nested]


def _limit_all_users(host: Host, config: LaunchConfig) -> list[object]:
    """Without a cgroup, makes limits.processes hold for the room's users together.

    RLIMIT_NPROC counts each user apart, and root can become any of them. But all that runs in a
    user namespace also counts for its maker, against the limit that the maker had. One more
    namespace gives each room a maker of its own.
    """
    if not config.processes or "pids" in host.controllers:
        return []
    helpers = 2 + host.duties(config).threads  # bubblewrap and roomd
    return [*own_user_namespace(host, nested=1), "limit-processes", config.processes + helpers]


def new_network(host: Host) -> list[object]:
    """The kernel compares the range of groups that may ping with their ids on the host."""
    ends = [end for first, _, count in host.ids.gids for end in (first, first + count - 1)]
    ends.sort(key=lambda group: host.ids.on_host(group)[1])
    return ["new-network", f"{ends[0]} {ends[-1]}"]


def _identity(host: Host, config: LaunchConfig, template: bool) -> list[object]:
    args: list[object] = ["--cap-add", "CAP_SETPCAP"]  # roomd shrinks the bounding set with it
    if template:
        return args  # it stays in the namespace that owns the rooms', with no capability there
    for name in host.duties(config).capabilities(has_root=host.ids.has_range):
        args += ["--cap-add", f"CAP_{name}"]
    if host.ids.has_range or config.packer_folder:  # the packer reads files of any mode
        names = root_capabilities(config)
        return args + [arg for name in names for arg in ("--cap-add", f"CAP_{name}")]
    return [*args, "--unshare-user", "--disable-userns", "--uid", USER_ID, "--gid", USER_ID]


Binds = list[tuple[str, list[object]]]  # (target, the words that mount it)


def bind_arguments(binds: Binds) -> list[object]:
    """Orders the mounts so that a parent comes before its children."""
    return [arg for _, bind in sorted(binds, key=lambda b: b[0].count("/")) for arg in bind]


def _graft(mode: str, source: str, target: str) -> list[object]:
    return ["graft", mode, source, merged(), target]


def tree_steps(
    host: Host, config: LaunchConfig, handles: Handles, mounts: Binds | None = None
) -> list[object]:
    """Lists the steps that mount the host's system, its Python and `mounts` in the room's root."""
    steps: list[object] = []
    binds: Binds = []
    if not config.own_system:
        for path in host.root.system_folders:
            is_overlaid = path == "/usr" and config.system_layer
            steps += _graft("rw", merged("-usr"), path) if is_overlaid else _graft("ro", path, path)
        python, empty = host.root.python, staged(handles.own[host.lowest(config)]) + EMPTY_FOLDER
        sources = [(part, _staged_under(handles, python.prefix, part)) for part in python.parts]
        sources += [(path, empty) for path in python.hidden]
        binds = [(str(target), _graft("ro", source, str(target))) for target, source in sources]
    return steps + bind_arguments(binds + (mounts or []))


def _room_tree_steps(host: Host, config: LaunchConfig, handles: Handles) -> list[object]:
    """Lists the steps that mount all of a room but its /proc, which needs its PID namespace."""
    files = files_folder(handles)
    steps = ["devices", _DEVICES, f"{DISK}/shm", *_graft("dev", _DEVICES, "/dev")]
    steps += _graft("ro", f"{files}/upper", UPPER)
    if config.system_layer:
        steps += _graft("ro", f"{files}/upper-usr", UPPER_USR)
    if packer_folder := config.packer_folder:
        mode = "rw" if packer_folder.writable else "ro"
        steps += _graft(mode, staged(handles.own[packer_folder.folder]), PACKER_FOLDER)
        for source, path in zip(packer_folder.sources, packer_folder.source_paths(), strict=True):
            steps += _graft("ro", staged(handles.own[source]), path)
    if handles.machine:
        steps += _graft("ro", f"{staged(handles.machine)}/sys", "/sys")
    mounts: Binds = []
    for index, (mount, opened) in enumerate(zip(config.mounts, handles.mounts, strict=True)):
        if config.options and config.options.is_staged(mount):
            continue
        if mount.copy_on_write:
            steps += _graft("ro", f"{files}/upper{index}", changes_folder(config, mount))
            bind = _graft("rw", merged(index), mount.target)
        else:
            bind = _graft("rw" if mount.writable else "ro", staged(opened), mount.target)
        mounts.append((mount.target, bind))
    return steps + tree_steps(host, config, handles, mounts)


def _files(host: Host, config: LaunchConfig, handles: Handles, template: bool) -> list[object]:
    """Lists bubblewrap's mounts. The launcher has refused devices everywhere but in /dev."""
    args: list[object] = ["--dev-bind", merged(), "/"]
    if template:
        # A real /proc would lead to the launchers of the rooms that nest under it.
        for name in ("cpuinfo", "meminfo", "stat"):
            args += ["--ro-bind", f"/proc/{name}", f"/proc/{name}"]
    else:
        args += ["--proc", "/proc"]
    if handles.machine:
        shown = staged(handles.machine)
        if config.memory:
            args += ["--ro-bind", f"{shown}/sys/fs/meminfo", "/proc/meminfo"]
        if host.cores_of(config) != host.cores:
            args += ["--ro-bind", f"{shown}/cpuinfo", "/proc/cpuinfo"]
    return args


def assemble(
    host: Host,
    config: LaunchConfig,
    handles: Handles,
    steps: list[object],
    options: list[object],
    roomd: list[object],
) -> list[str]:
    sysctls = config.options.sysctls if config.options else ()
    paths = {f"/proc/sys/{name.replace('.', '/')}": value for name, value in sysctls}
    args = [
        host.launcher,
        *steps,
        *new_network(host),
        *(word for path, value in paths.items() for word in ("write", path, value)),
        *("exec", _staged_under(handles, host.bwrap_prefix, host.bwrap)),
        *(f"--unshare-{name}" for name in ("pid", "ipc", "uts", "cgroup")),
        *("--hostname", config.hostname, "--new-session", "--as-pid-1", "--die-with-parent"),
        *("--seccomp", handles.seccomp, "--cap-drop", "ALL"),
        *options,
        *("--", ROOMD, *roomd),
    ]
    return [str(arg) for arg in args]


def command_line(
    host: Host, config: LaunchConfig, handles: Handles, *, template: bool = False
) -> list[str]:
    steps = launcher_steps(host, config, handles, template)
    limits = resource_limits(host, config, template=template)
    options = _identity(host, config, template) + _files(host, config, handles, template)
    staging_steps, staging_binds = _staging(host, config, handles)
    steps += staging_steps
    options += staging_binds
    roomd = [niceness(host, config), *(f"{name}={value}" for name, value in limits.items())]
    roomd += command_options(config)
    if handles.machine:
        cores, first_fd = host.cores_of(config), max(handles.descriptors()) + 1
        folder = f"{staged(handles.machine)}/sys/fs"
        if config.memory:  # before the launcher gives up the caller's rights
            steps[:0] = ["open-to-read", first_fd, handles.memory_stat]
        steps += machine.limit_steps(config, cores, folder, first_fd)
        roomd += machine.roomd_options(config, cores, first_fd)
    steps += _room_tree_steps(host, config, handles)
    if host.ids.has_range and not template:
        steps += _limit_all_users(host, config) + own_user_namespace(host, nested=0)
    elif not (template or config.packer_folder):
        steps.append("new-user")  # a template can enter a network only if it is owned down here
    duties, mounted = host.duties(config, template), supervisor.overlays(config)
    roomd += supervisor.roomd_options(duties, config, mounted, has_root=host.ids.has_range)
    return assemble(host, config, handles, steps, options, roomd)

"""The settings of a room beyond its limits, as `docker run` has them, and their steps. No I/O.

Volumes, tmpfs mounts and binds of the host start out under STAGING. They move to their
targets once the room has started: see guest/launcher/mounts.h.
"""

import resource
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import force_setattr

from sandroom.api.errors import InvalidRequestError
from sandroom.api.specs import MAX_MOUNTS, PRIVATE_FOLDER, Mount
from sandroom.api.volumes import find_outer

STAGING = f"{PRIVATE_FOLDER}/staging"
_PAGE = 4096
Steps = list[object]


class VolumeMount(Struct, frozen=True, kw_only=True):
    """A file or folder on a Disk that several rooms can have at once."""

    disk: str
    folder: str  # at the disk's top, which no room sees. It is made if it is missing.
    path: str = "."  # in the folder. Rooms can change that, so no symlink in it is followed.
    target: str = ""  # if empty, it stays under STAGING
    read_only: bool = False


class Tmpfs(Struct, frozen=True, kw_only=True):
    """Files in memory, which count against limits.memory."""

    target: str
    size: int | None = None  # by default, only limits.memory bounds it
    mode: int = 0o1777
    uid: int = 0
    gid: int = 0
    exec: bool = False
    read_only: bool = False


class RuntimeOptions(Struct, frozen=True, kw_only=True):
    hostname: str = ""
    hosts: tuple[tuple[str, str], ...] = ()  # names and addresses, for /etc/hosts
    volumes: tuple[VolumeMount, ...] = ()
    tmpfs: tuple[Tmpfs, ...] = ()
    binds: tuple[Mount, ...] = ()  # those of the room's mounts that may be inside the others
    # Paths of the host, which are read-only in any writable bind that has them. Those that are
    # writable are only mount points, so that they cannot be renamed.
    guards: tuple[Mount, ...] = ()
    read_only: bool = False  # the root, but not what is mounted in it
    dropped_capabilities: frozenset[str] = frozenset()
    groups: tuple[str, ...] = ()  # names or ids, which every command has beside its user's
    ulimits: tuple[tuple[str, int, int], ...] = ()  # name, soft and hard; -1 is unlimited
    sysctls: tuple[tuple[str, str], ...] = ()  # of the room's network

    @property
    def names(self) -> list[str]:
        """Those that the room's /etc/hosts answers, and that must not go to its proxy."""
        return [*filter(None, [self.hostname]), *(name for name, _ in self.hosts)]

    @property
    def has_only_names(self) -> bool:
        """Whether the room differs from any other only in its hostname and /etc/hosts."""
        return self == RuntimeOptions(hostname=self.hostname, hosts=self.hosts)

    def is_staged(self, mount: Mount) -> bool:
        """Whether one of `staged_mounts` is a bind."""
        return mount.target.startswith(f"{STAGING}/")

    @property
    def changes_mounts(self) -> bool:
        return bool(self.volumes or self.tmpfs or self.binds or self.read_only)


def staged_volume(index: int) -> str:
    return f"{STAGING}/volume{index}"


def staged_tmpfs(index: int) -> str:
    return f"{STAGING}/tmpfs{index}"


def _staged_mount(index: int) -> str:
    return f"{STAGING}/mount{index}"


def _at(target: str, source: str, writable: bool) -> Mount:
    mount = Mount(source, "/unused", writable)
    force_setattr(mount, "target", target)
    return mount


def staged_mounts(options: RuntimeOptions, mounts: Sequence[Mount]) -> tuple[Mount, ...]:
    """Gives a room's mounts as its wall is to make them, with the binds under STAGING.

    A bind gets its guards there, and moves with them. At its target, the image's symlinks and the
    other mounts could send a guard somewhere else.
    """
    staged, read_only = [], [guard.source for guard in options.guards if not guard.writable]
    for index, bind in enumerate(options.binds):
        writable = bind.writable and not find_outer(bind.source, read_only)
        staged.append(_at(_staged_mount(index), bind.source, writable))
        for guard in options.guards if writable else ():
            if guard.source.startswith(f"{bind.source}/"):
                target = _staged_mount(index) + guard.source.removeprefix(bind.source)
                staged.append(_at(target, guard.source, guard.writable))
    if len(staged) > MAX_MOUNTS:
        raise InvalidRequestError(
            f"The binds and their protected paths take {len(staged)} mounts, of {MAX_MOUNTS}.",
            "Bind less, or name a folder that holds many of them in unprotect= or --unprotect.",
        )
    return (*(mount for mount in mounts if mount not in options.binds), *staged)


def tmpfs_steps(
    tmpfs: Tmpfs, folder: str, memory: int, *, has_ids: bool, counts_files: bool
) -> Steps:
    """Lists the step that mounts a tmpfs. With no range of ids, the room's one user owns it."""
    size = tmpfs.size or memory
    options = f"size={size},mode={tmpfs.mode:o}"
    if has_ids:
        options += f",uid={tmpfs.uid},gid={tmpfs.gid}"
    if counts_files:  # an empty file takes memory too
        options += f",nr_inodes={max(min(size, memory) // _PAGE, 1024)}"
    return ["tmpfs", folder, "exec" if tmpfs.exec else "noexec", options]


def _sources(options: RuntimeOptions) -> dict[str, str]:
    sources = {bind.target: _staged_mount(index) for index, bind in enumerate(options.binds)}
    sources |= {v.target: staged_volume(i) for i, v in enumerate(options.volumes) if v.target}
    sources |= {tmpfs.target: staged_tmpfs(index) for index, tmpfs in enumerate(options.tmpfs)}
    return sources


def targets(options: RuntimeOptions) -> list[str]:
    """Lists where the mounts go, a parent before its children."""
    return sorted(_sources(options), key=lambda target: target.count("/"))


def placing_steps(options: RuntimeOptions) -> Steps:
    sources, steps = _sources(options), Steps()
    for target in targets(options):
        steps += ["place", sources[target], target]
    for tmpfs in options.tmpfs:
        steps += ["read-only", tmpfs.target] if tmpfs.read_only else []
    return steps


def roomd_options(options: RuntimeOptions, capabilities: dict[str, int]) -> list[str]:
    """Lists the options of guest/roomd/command_options.c. `capabilities` has their numbers."""
    found = [f"group={name}" for name in options.groups]
    if mask := sum(1 << capabilities[name] for name in options.dropped_capabilities):
        found.append(f"drop={mask}")
    for name, soft, hard in options.ulimits:
        found.append(f"limit={getattr(resource, f'RLIMIT_{name.upper()}')}:{soft}:{hard}:{name}")
    return [f"command:{option}" for option in found]

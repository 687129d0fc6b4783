"""Cgroups for rooms, on v1 or v2, and the memory that those above them have left."""

import errno
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

CONTROLLERS = ("memory", "cpu", "pids")
_PERIOD = 100_000  # microseconds
_MAX_PIDS = 1 << 22
_LEAF = "sandroom.host"  # where this process goes to leave its own v2 cgroup empty
_ROOM_KERNEL_MEMORY = 1 << 20  # for its namespaces, mounts and page tables
NO_LIMIT = 1 << 62
FASTEST_GROWTH = 8e9  # bytes a second
_UNREADABLE = (OSError, LookupError, ValueError)  # an emulated /proc or cgroup lacks some figures


def _write(path: str | Path, value: object) -> None:
    fd = os.open(path, os.O_WRONLY | os.O_TRUNC)
    try:
        os.write(fd, str(value).encode())
    finally:
        os.close(fd)


def _read(path: str | Path) -> str:
    fd = os.open(path, os.O_RDONLY)
    try:
        return os.read(fd, 1 << 16).decode()
    finally:
        os.close(fd)


def _read_numbers(path: str) -> dict[str, int]:
    """Reads a file with a name and a number on each line, such as memory.stat or meminfo."""
    rows = map(str.split, _read(path).splitlines())
    return {row[0]: int(row[1]) for row in rows}


class Location(Struct, frozen=True):
    """A cgroup folder under which a controller can be used."""

    folder: str
    version: int


def own_cgroups(mountinfo: str, membership: str) -> dict[str, tuple[Path, Path]]:
    """Returns the mount point and this process's folder, by v1 controller. For v2 the key is ""."""
    paths: dict[str, str] = {}
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), path)
    found = {}
    for fields in map(str.split, mountinfo.splitlines()):
        kind, root, mount = fields[fields.index("-") + 1], fields[3], Path(fields[4])
        names = {"cgroup": fields[-1].split(","), "cgroup2": [""]}.get(kind, [])
        for name in paths.keys() & names:
            if Path(paths[name]).is_relative_to(root):
                found[name] = (mount, mount / Path(paths[name]).relative_to(root))
    return found


def _offered(folder: Path, wanted: Iterable[str]) -> list[str]:
    return [name for name in wanted if name in _read(folder / "cgroup.controllers").split()]


def _enable(folder: Path, wanted: Iterable[str]) -> list[str]:
    """Hands a v2 cgroup's controllers to its children, and says which they have."""
    offered = _offered(folder, wanted)
    if missing := set(offered) - set(_read(folder / "cgroup.subtree_control").split()):
        _write(folder / "cgroup.subtree_control", " ".join(f"+{name}" for name in sorted(missing)))
    return offered


def _may_manage(folder: Path) -> bool:
    return os.access(folder / "cgroup.procs", os.W_OK)


def _is_undelegated_service(folder: Path) -> bool:
    """systemd starts ExecReload and ExecStop in it, which fails once it has controllers on."""
    if folder.suffix != ".service" or not _may_manage(folder.parent):
        return False
    return not {"trusted.delegate", "user.delegate"} & set(os.listxattr(folder))


def _v2_parents(candidates: Iterable[Path], wanted: list[str]) -> dict[str, Location]:
    """Picks a cgroup that we may write and that holds no process, as v2 requires.

    Our own is best. Failing that, the nearest one with the most controllers: systemd gives a
    slice `cpu` only while some unit asks for it.
    """
    empty: dict[Path, int] = {}
    for folder in takewhile(_may_manage, candidates):
        with suppress(OSError):
            if not (offered := _offered(folder, wanted)):
                continue
            is_root = not (folder / "cgroup.type").exists()
            members = [] if is_root else _read(folder / "cgroup.procs").split()
            if members == [str(os.getpid())] and not _is_undelegated_service(folder):
                (folder / _LEAF).mkdir(exist_ok=True)
                _write(folder / _LEAF / "cgroup.procs", 0)
                # Kubernetes turns this on, and then one killed process takes all others with it.
                with suppress(OSError):
                    _write(folder / "memory.oom.group", 0)
            elif members:
                continue
            elif not (folder / _LEAF).exists():
                empty[folder] = len(offered)
                continue
            return dict.fromkeys(_enable(folder, wanted), Location(str(folder), 2))
    for folder in sorted(empty, key=lambda folder: -empty[folder]):
        with suppress(OSError):
            return dict.fromkeys(_enable(folder, wanted), Location(str(folder), 2))
    return {}


def _read_own_cgroups() -> dict[str, tuple[Path, Path]]:
    return own_cgroups(*(Path("/proc/self", name).read_text() for name in ("mountinfo", "cgroup")))


def own_v2_folder() -> Path | None:
    own = _read_own_cgroups()
    return own[""][1] if "" in own else None


def find_parents(v2_folder: str = "") -> dict[str, Location]:
    """Returns, for each controller that we may use, the cgroup under which rooms' cgroups go.

    `v2_folder` is one that the operator chose.
    """
    own = _read_own_cgroups()
    upwards = []
    if "" in own:
        mount, folder = own[""]
        folder = folder.parent if folder.name == _LEAF else folder
        upwards = [path for path in (folder, *folder.parents) if path.is_relative_to(mount)]
    if v2_folder:
        chosen = Path(os.path.realpath(v2_folder))
        # Moving a process takes write access to the ancestor that both cgroups share.
        shared = next((path for path in upwards if chosen.is_relative_to(path)), chosen)
        return _v2_parents([chosen], list(CONTROLLERS)) if _may_manage(shared) else {}
    locations = {
        name: Location(str(own[name][1]), 1)
        for name in (*CONTROLLERS, "cpuacct")
        if name in own and os.access(own[name][1], os.W_OK)
    }
    return locations | _v2_parents(upwards, [name for name in CONTROLLERS if name not in own])


class Cgroup:
    """A new cgroup of the same name in each hierarchy."""

    def __init__(self, parents: dict[str, Location], name: str) -> None:
        self.locations = {
            controller: Location(f"{parent.folder}/{name}", parent.version)
            for controller, parent in parents.items()
        }
        self._distinct = list(dict.fromkeys(self.locations.values()))
        self._memory: int | None = None

    @property
    def folders(self) -> list[str]:
        return [location.folder for location in self._distinct]

    @property
    def join_files(self) -> list[str]:
        """A single-threaded process joins by writing 0 to each. v1's `tasks` skips a slow lock."""
        return [
            f"{p.folder}/{'tasks' if p.version == 1 else 'cgroup.procs'}" for p in self._distinct
        ]

    def create(self, *, as_parent: bool = False) -> None:
        for location in self._distinct:
            os.mkdir(location.folder)
            if as_parent and location.version == 2:
                _enable(Path(location.folder), self.locations)
        if as_parent:  # its first limit comes when it is in use, and must leave swap as it is
            self._memory = NO_LIMIT

    def limit_processes(self, count: int) -> None:
        _write(f"{self.locations['pids'].folder}/pids.max", min(count, _MAX_PIDS))

    def limit_cpus(self, cpus: float) -> None:
        location = self.locations["cpu"]
        quota = int(min(cpus, os.cpu_count() or cpus) * _PERIOD)
        if location.version == 2:
            return _write(f"{location.folder}/cpu.max", f"{quota} {_PERIOD}")
        try:
            _write(f"{location.folder}/cpu.cfs_quota_us", quota)
        except OSError as error:
            if error.errno != errno.EINVAL:  # v1's way of saying that an ancestor allows less
                raise

    def limit_memory(self, size: int) -> None:
        """Limits memory and swap together. Lowering it below what is in use raises EBUSY."""
        location, first = self.locations["memory"], self._memory is None
        if location.version == 2:
            files, no_swap = ["memory.max"], "memory.swap.max"
            if self._memory is not None and size < self._memory:
                self._reclaim_down_to(size)
        else:
            files, no_swap = ["memory.limit_in_bytes"], "memory.swappiness"
            if os.path.exists(f"{location.folder}/memory.memsw.limit_in_bytes"):
                raising = self._memory is not None and size > self._memory
                files.insert(0 if raising else 1, "memory.memsw.limit_in_bytes")
        for name in files:
            _write(f"{location.folder}/{name}", size)
        if first:
            with suppress(FileNotFoundError):  # a kernel without swap
                _write(f"{location.folder}/{no_swap}", 0)
        self._memory = size

    def _reclaim_down_to(self, size: int) -> None:
        """v2 meets a lower memory.max by killing. memory.high only drops caches."""
        if self.memory_used() <= size:
            return
        high = f"{self.locations['memory'].folder}/memory.high"
        try:
            _write(high, size)
            if self.memory_used() > size:
                raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
        finally:
            _write(high, "max")

    def memory_used(self) -> int:
        location = self.locations["memory"]
        name = "memory.current" if location.version == 2 else "memory.usage_in_bytes"
        return int(_read(f"{location.folder}/{name}"))

    def peak_memory(self) -> int:
        """Returns the most that was ever in use, or 0 on v2 before Linux 5.19."""
        location = self.locations["memory"]
        name = "memory.peak" if location.version == 2 else "memory.max_usage_in_bytes"
        with suppress(FileNotFoundError):
            return int(_read(f"{location.folder}/{name}"))
        return 0

    def cpu_seconds(self) -> float | None:
        if location := self.locations.get("cpuacct"):
            return int(_read(f"{location.folder}/cpuacct.usage")) / 1e9
        for location in self._distinct:
            if location.version == 2:  # counted with any controller
                return int(_read(f"{location.folder}/cpu.stat").split()[1]) / 1e6
        return None

    def memory_kills(self) -> tuple[int, int]:
        """Counts the kernel's kills in it, and the times that its own limit was reached.

        A kill without the second was for a limit further up, or for the machine's memory.
        """
        location = self.locations["memory"]
        if location.version == 2:
            events = _read_numbers(f"{location.folder}/memory.events")
            return events["oom_kill"], events["oom"]
        try:  # the kernel charges this counter first
            failures = _read(f"{location.folder}/memory.memsw.failcnt")
        except FileNotFoundError:
            failures = _read(f"{location.folder}/memory.failcnt")
        return _read_numbers(f"{location.folder}/memory.oom_control")["oom_kill"], int(failures)


def own_memory_cgroup() -> Location | None:
    """Returns the nearest cgroup that counts this process's memory, whoever may manage it."""
    with suppress(OSError):
        own = _read_own_cgroups()
        if "memory" in own:
            return Location(str(own["memory"][1]), 1)
        for folder in (own[""][1], *own[""][1].parents) if "" in own else ():
            if (folder / "memory.current").exists():
                return Location(str(folder), 2)
    return None


def kills_directly_in(location: Location) -> int:
    name = "memory.events.local" if location.version == 2 else "memory.oom_control"
    with suppress(*_UNREADABLE):
        return _read_numbers(f"{location.folder}/{name}")["oom_kill"]
    return 0


def held_memory(location: Location, rooms: int) -> int:
    """Returns what a cgroup with so many rooms uses, less the caches that the kernel can drop."""
    folder = location.folder
    stat = _read_numbers(f"{folder}/memory.stat")
    if location.version == 2:
        used = int(_read(f"{folder}/memory.current"))
        cache = stat["active_file"] + stat["inactive_file"] + stat.get("slab_reclaimable", 0)
        return max(used - cache, 0)
    used = int(_read(f"{folder}/memory.usage_in_bytes"))
    cache = stat["total_active_file"] + stat["total_inactive_file"]
    with suppress(FileNotFoundError):  # v1 does not say how much of this is cache
        kernel = int(_read(f"{folder}/memory.kmem.usage_in_bytes"))
        cache += max(kernel - rooms * _ROOM_KERNEL_MEMORY, 0)
    return max(used - cache, 0)


def memory_limits(innermost: Location) -> dict[Location, int]:
    """Finds the limits on a cgroup and on its ancestors. An unlimited one is left out."""
    start, limits = Path(innermost.folder), {}
    folders = [*takewhile(lambda f: os.path.exists(f / "cgroup.procs"), (start, *start.parents))]
    names = ["memory.limit_in_bytes"] if innermost.version == 1 else ["memory.max", "memory.high"]
    for folder in folders:
        with suppress(*_UNREADABLE):  # v2's root has no such files
            sizes = [_read(folder / name).strip() for name in names]
            is_top = folder == folders[-1] and not (folder / "release_agent").exists()
            if is_top and innermost.version == 1:  # of a container, which cannot see those above
                stat = _read_numbers(f"{folder}/memory.stat")
                sizes.append(str(stat["hierarchical_memory_limit"]))
            size = min((int(size) for size in sizes if size != "max"), default=NO_LIMIT)
            if size < NO_LIMIT:
                limits[Location(str(folder), innermost.version)] = size
    return limits


class MemoryReading(NamedTuple):
    """The size of the host, which may be a cgroup's limit, and how much more can be taken."""

    total: int
    headroom: int
    in_rooms: int = 0  # what a server's tenants hold

    @property
    def reserve(self) -> int:
        """The headroom that a server keeps, so that it has the time and the memory to act.

        It goes by what rooms could have. Other programs may fill most of a healthy machine.
        """
        for_rooms = min(self.in_rooms + self.headroom, self.total)
        return min(max(for_rooms // 32, 32 << 20), 512 << 20, self.total // 8)


def read_machine_memory(proc: str = "/proc") -> MemoryReading:
    """Free swap counts as headroom, and so does the ZFS cache, which MemAvailable leaves out."""
    try:
        sizes = _read_numbers(f"{proc}/meminfo")
        total, headroom = sizes["MemTotal:"], sizes["MemAvailable:"] + sizes["SwapFree:"]
    except _UNREADABLE:  # as off Linux, where only isolates run
        return MemoryReading(NO_LIMIT, NO_LIMIT)
    in_zfs = 0
    with suppress(*_UNREADABLE):
        rows = map(str.split, _read(f"{proc}/spl/kstat/zfs/arcstats").splitlines())
        cache = {row[0]: int(row[2]) for row in rows if row[0] in ("size", "c_min")}
        in_zfs = max(cache["size"] - cache["c_min"], 0)
    return MemoryReading(total << 10, (headroom << 10) + in_zfs)


class MemoryGauge:
    """Reads how much more memory a cgroup's processes can take. Any thread may use it."""

    def __init__(self, innermost: Location | None) -> None:
        self._innermost = innermost
        self._limits: dict[Location, int] = {}
        self._last = MemoryReading(0, 0)
        self._limits_expire = self._last_expires = 0.0

    def read(self, rooms: int, in_rooms: int = 0) -> MemoryReading:
        now, (total, headroom, _) = time.monotonic(), read_machine_memory()
        if self._innermost and now >= self._limits_expire:  # they can change at any time
            self._limits, self._limits_expire = memory_limits(self._innermost), now + 1
        for location, size in self._limits.items():
            with suppress(*_UNREADABLE):
                headroom = min(size - held_memory(location, rooms), headroom)
                total = min(size, total)
        self._last = reading = MemoryReading(total, headroom, in_rooms)
        self._last_expires = now + min((headroom - 2 * reading.reserve) / FASTEST_GROWTH, 1)
        return reading

    def recent(self, rooms: int, in_rooms: int) -> MemoryReading:
        """Gives the last reading, unless memory could have become short since then."""
        return self._last if time.monotonic() < self._last_expires else self.read(rooms, in_rooms)


def remove_cgroups(folders: Iterable[str], timeout: float = 0) -> bool:
    """Removes these cgroups and their children. Returns False if one still has processes."""
    deadline = time.monotonic() + timeout
    remaining = list(folders)
    while remaining:
        try:
            os.rmdir(remaining[-1])
        except FileNotFoundError:
            pass
        except OSError:
            if children := [entry.path for entry in os.scandir(remaining[-1]) if entry.is_dir()]:
                remaining += children
            elif time.monotonic() >= deadline:
                return False
            else:
                time.sleep(0.005)
            continue
        remaining.pop()
    return True


def record(folder: Path, cgroup: Cgroup) -> None:
    """Notes the cgroup in a run's folder, so that it can be removed after a crash."""
    (folder / "cgroups").write_text("".join(f"{path}\n" for path in cgroup.folders))


def remove_recorded(folder: Path) -> bool:
    """Removes what `record` noted. Returns False if it is still in use."""
    listed = folder / "cgroups"
    return not listed.exists() or remove_cgroups(listed.read_text().splitlines(), 2)

"""Cgroups for rooms, on v1 or v2, inside whatever this process may manage."""

import errno
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

CONTROLLERS = ("memory", "cpu", "pids")
_PERIOD = 100_000  # microseconds
_MAX_PIDS = 1 << 22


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


@dataclass(frozen=True)
class Place:
    """A cgroup folder under which a controller can be used."""

    folder: str
    version: int


def own_cgroups(mountinfo: str, membership: str) -> dict[str, tuple[Path, Path]]:
    """(mount point, our folder) for each v1 controller, and under "" for v2."""
    paths = {
        name: path
        for _, names, path in (line.split(":", 2) for line in membership.splitlines())
        for name in names.split(",")
    }
    found = {}
    for fields in map(str.split, mountinfo.splitlines()):
        kind, root, mount = fields[fields.index("-") + 1], fields[3], Path(fields[4])
        names = {"cgroup": fields[-1].split(","), "cgroup2": [""]}.get(kind, [])
        for name in paths.keys() & names:
            if Path(paths[name]).is_relative_to(root):
                found[name] = (mount, mount / Path(paths[name]).relative_to(root))
    return found


def _enable(folder: Path, wanted: Iterable[str]) -> list[str]:
    """Hands a v2 cgroup's controllers to its children, and says which they have."""
    offered = [name for name in wanted if name in _read(folder / "cgroup.controllers").split()]
    if missing := set(offered) - set(_read(folder / "cgroup.subtree_control").split()):
        _write(folder / "cgroup.subtree_control", " ".join(f"+{name}" for name in sorted(missing)))
    return offered


def _v2_places(candidates: Iterable[Path], wanted: list[str]) -> dict[str, Place]:
    """The nearest cgroup that we may write and that holds no process, as v2 requires."""
    for folder in candidates:
        if not os.access(folder / "cgroup.procs", os.W_OK):
            break
        with suppress(OSError):
            is_root = not (folder / "cgroup.type").exists()
            members = [] if is_root else _read(folder / "cgroup.procs").split()
            if members == [str(os.getpid())]:  # ours alone, as in a delegated unit: step aside
                (folder / "host").mkdir(exist_ok=True)
                _write(folder / "host/cgroup.procs", 0)
            elif members:
                continue
            if offered := _enable(folder, wanted):
                return dict.fromkeys(offered, Place(str(folder), 2))
    return {}


def find_places(v2_folder: str = "") -> dict[str, Place]:
    if v2_folder:
        return _v2_places([Path(v2_folder)], list(CONTROLLERS))
    own = own_cgroups(*(Path("/proc/self", name).read_text() for name in ("mountinfo", "cgroup")))
    places = {
        name: Place(str(own[name][1]), 1)
        for name in CONTROLLERS
        if name in own and os.access(own[name][1], os.W_OK)
    }
    if "" in own and (wanted := [name for name in CONTROLLERS if name not in own]):
        mount, folder = own[""]
        upwards = [path for path in (folder, *folder.parents) if path.is_relative_to(mount)]
        places |= _v2_places(upwards, wanted)
    return places


class Cgroup:
    """A new cgroup of the same name in each hierarchy."""

    def __init__(self, parents: dict[str, Place], name: str) -> None:
        self.places = {
            controller: Place(f"{parent.folder}/{name}", parent.version)
            for controller, parent in parents.items()
        }
        self._distinct = list(dict.fromkeys(self.places.values()))
        self._memory: int | None = None

    @property
    def folders(self) -> list[str]:
        return [place.folder for place in self._distinct]

    @property
    def join_files(self) -> list[str]:
        """A single-threaded process joins by writing 0 to each. v1's `tasks` skips a slow lock."""
        return [
            f"{p.folder}/{'tasks' if p.version == 1 else 'cgroup.procs'}" for p in self._distinct
        ]

    def create(self, *, as_parent: bool = False) -> None:
        for place in self._distinct:
            os.mkdir(place.folder)
            if as_parent and place.version == 2:
                _enable(Path(place.folder), self.places)

    def limit_processes(self, count: int) -> None:
        _write(f"{self.places['pids'].folder}/pids.max", min(count, _MAX_PIDS))

    def limit_cpus(self, cpus: float) -> None:
        place = self.places["cpu"]
        quota = int(min(cpus, os.cpu_count() or cpus) * _PERIOD)
        if place.version == 2:
            return _write(f"{place.folder}/cpu.max", f"{quota} {_PERIOD}")
        try:
            _write(f"{place.folder}/cpu.cfs_quota_us", quota)
        except OSError as error:
            if error.errno != errno.EINVAL:  # v1's way of saying that an ancestor allows less
                raise

    def limit_memory(self, size: int) -> None:
        """Swap counts too. On v1, lowering it below what is in use raises EBUSY."""
        place, first = self.places["memory"], self._memory is None
        if place.version == 2:
            files, no_swap = ["memory.max"], "memory.swap.max"
        else:
            files, no_swap = ["memory.limit_in_bytes"], "memory.swappiness"
            if os.path.exists(f"{place.folder}/memory.memsw.limit_in_bytes"):
                raising = self._memory is not None and size > self._memory
                files.insert(0 if raising else 1, "memory.memsw.limit_in_bytes")
        for name in files:
            _write(f"{place.folder}/{name}", size)
        if first:
            with suppress(FileNotFoundError):  # a kernel without swap
                _write(f"{place.folder}/{no_swap}", 0)
        self._memory = size

    def memory_used(self) -> int:
        place = self.places["memory"]
        name = "memory.current" if place.version == 2 else "memory.usage_in_bytes"
        return int(_read(f"{place.folder}/{name}"))

    def memory_kills(self) -> int:
        place = self.places["memory"]
        name = "memory.events" if place.version == 2 else "memory.oom_control"
        words = _read(f"{place.folder}/{name}").split()
        return int(words[words.index("oom_kill") + 1])


def remove_cgroups(folders: Iterable[str], patience: float = 0) -> bool:
    """Removes these cgroups and their children. False if one still has processes."""
    deadline = time.monotonic() + patience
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

"""The files that show a room as a machine of its own size: /sys, and two files of /proc.

All are generated, so they hold nothing of the host's but its kind of processor. Those that depend
only on the cores are cached in the home. Each room has its limits in a small tmpfs, where
guest/roomd/machine.c keeps the usage up to date.
"""

import os
from collections.abc import Sequence
from pathlib import Path

from sandroom.api.settings import Settings
from sandroom.linux.host import machine_memory
from sandroom.storage import cache, ctimes
from sandroom.walls.driver import LaunchConfig

CPU_PERIOD = 100_000  # microseconds
_LOOPBACK = {
    "address": "00:00:00:00:00:00",
    "flags": "0x9",
    "ifindex": 1,
    "mtu": 65536,
    "operstate": "unknown",
    "type": 772,
}
_LIVE = ("meminfo", "cgroup/memory.current", "cgroup/memory.stat")  # in roomd's order
_MEASURED = ("cpu mhz", "bogomips")  # lines of cpuinfo that differ from one reading to the next


def cpu_list(cores: Sequence[int]) -> str:
    """Formats ascending numbers as the kernel does, such as 0-3,8."""
    present = set(cores)
    firsts = [core for core in cores if core - 1 not in present]
    lasts = [core for core in cores if core + 1 not in present]
    return ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))


def _cpu_mask(cores: Sequence[int]) -> str:
    bits = sum(1 << core for core in cores)
    words = [f"{bits >> shift & 0xFFFFFFFF:08x}" for shift in range(0, bits.bit_length(), 32)]
    return ",".join(reversed(words))


def _sys_files(cores: Sequence[int], possible: int) -> dict[str, object]:
    cpus: dict[str, object] = {"online": cpu_list(cores), "present": cpu_list(cores)}
    cpus |= {"possible": cpu_list(range(possible)), "kernel_max": possible - 1}
    for core in cores:
        topology = {
            "core_id": core,
            "physical_package_id": 0,
            "thread_siblings": _cpu_mask([core]),
            "thread_siblings_list": core,
            "core_siblings": _cpu_mask(cores),
            "core_siblings_list": cpu_list(cores),
        }
        cpus |= {f"cpu{core}/topology/{name}": value for name, value in topology.items()}
    files = {f"devices/system/cpu/{name}": value for name, value in cpus.items()}
    return files | {f"class/net/lo/{name}": value for name, value in _LOOPBACK.items()}


async def shared_files(settings: Settings, cores: Sequence[int]) -> Path:
    """Returns a cached folder with `sys` and `cpuinfo` in it.

    A thread may run on any core of the host, and programs index arrays by its number. So all of
    those stay possible, as on a machine that has some of its cores offline.
    """
    possible = max(os.sysconf("SC_NPROCESSORS_CONF"), cores[-1] + 1)
    files = {f"sys/{name}": f"{value}\n" for name, value in _sys_files(cores, possible).items()}
    processors = Path("/proc/cpuinfo").read_text().split("\n\n")
    files["cpuinfo"] = "".join(f"{text}\n\n" for text in processors[: len(cores)])
    empty = ["sys/fs", *(f"sys/devices/system/cpu/cpu{core}" for core in range(possible))]

    async def build(folder: Path) -> None:
        _write(folder, files, empty)

    lines = files["cpuinfo"].lower().splitlines()
    lasting = [line for line in lines if not line.startswith(_MEASURED)]
    key = cache.digest(empty, {**files, "cpuinfo": lasting})
    return await ctimes.build_once(settings.folder("roots") / f"machine-{key}", build)


def _write(folder: Path, files: dict[str, str], empty_folders: list[str]) -> None:
    for name in {*empty_folders, *map(os.path.dirname, files)}:
        os.makedirs(folder / name, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o444)
    for path, _, _ in os.walk(folder):  # whatever the umask is
        os.chmod(path, 0o755)


def cpu_quota(config: LaunchConfig, cores: Sequence[int]) -> int | None:
    return int(min(config.cpus, len(cores)) * CPU_PERIOD) if config.cpus else None


def limit_steps(
    config: LaunchConfig, cores: Sequence[int], folder: str, first_fd: int
) -> list[object]:
    """Lists the steps that mount the room's /sys/fs at `folder`, and open its live files for roomd.

    They follow `first_fd`, at which the caller opens the file that roomd reads the usage from.
    """
    files = {
        "cgroup.controllers": "cpuset cpu memory pids",
        "cpu.max": f"{cpu_quota(config, cores) or 'max'} {CPU_PERIOD}",
        "cpuset.cpus.effective": cpu_list(cores),
        "memory.high": "max",
        "memory.max": config.memory or "max",
        "pids.max": config.processes or "max",
    }
    steps: list[object] = ["mount", "tmpfs", folder, "mode=755"]
    steps += ["mkdir", f"{folder}/cgroup", 755, 0]
    for name, value in files.items():
        steps += ["create", f"{folder}/cgroup/{name}", value]
    if config.memory:
        for fd, name in enumerate(_LIVE, first_fd + 1):
            steps += ["open-new", fd, f"{folder}/{name}"]
    return steps


def roomd_options(config: LaunchConfig, cores: Sequence[int], first_fd: int) -> list[str]:
    options = [f"machine:cores={len(cores)}"]
    if config.memory:
        options.append(f"machine:memory={min(config.memory, machine_memory())},{first_fd}")
    return options + ["on-disk"] * config.on_disk

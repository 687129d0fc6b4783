"""What an idle server holds on the machine, and whether that has grown."""

import itertools
import os
import time
from contextlib import suppress
from pathlib import Path

from sandroom import Limits, Room
from sandroom.verify.host import descendants
from support import run
from support.soak.host import reap_orphans

MEMORY = "memory, MiB"
_MEMORY_SLACK = 1.1  # an allocator keeps some of what it was given back
# The loop, the log, asyncio's pool, which fills as it is needed, and wasmtime's compilers.
_STANDING_THREADS = 2 + min(32, os.cpu_count() + 4) + os.cpu_count()
_POOLED_CONFIGS = 8
_AUDIT_LOG = ("--exclude=store", "--exclude=journal-*", "--exclude=changes")  # meant to grow
_unused_limits = (Limits(processes=count) for count in itertools.count(300))


def empty_pools(client, walls):
    """Spare rooms would last two minutes. Kinds of room that are asked for once push them out."""
    for wall in walls - {"isolate"}:
        for limits in itertools.islice(_unused_limits, _POOLED_CONFIGS):
            Room(client=client, wall=wall, limits=limits).close()


def _cgroups(runs):
    folders = [top for top, _, _ in os.walk("/sys/fs/cgroup")]
    return sum(any(name in folder for name in runs) for folder in folders)


def _loop_devices(home):
    count = 0
    for path in Path("/sys/block").glob("loop*/loop/backing_file"):
        with suppress(OSError):
            # The kernel leaves out the mount point for a file that another namespace opened.
            count += path.read_text().startswith((f"{home}/", "/disks/"))
    return count


def measure(server):
    reap_orphans(but=server.process.pid)
    own = Path(f"/proc/{server.process.pid}")

    def du(unit):
        return int(run("du", "-s", unit, *_AUDIT_LOG, server.home).stdout.split()[0])

    return {
        "descriptors": len(os.listdir(own / "fd")),
        "threads": len(os.listdir(own / "task")),
        "processes": len(descendants(os.getpid()) - {server.process.pid}),
        "mounts": len((own / "mountinfo").read_text().splitlines()),
        "cgroups": _cgroups(server.runs),
        "loop devices": _loop_devices(server.home),
        "files": du("--inodes"),
        "disk, MiB": du("-m"),
        MEMORY: resident_mib(server),
    }


def resident_mib(server):
    pages = Path(f"/proc/{server.process.pid}/statm").read_text().split()[1]
    return int(pages) * os.sysconf("SC_PAGE_SIZE") >> 20


def baseline(server, seconds):
    """Measures after so long, and once the clean-ups in the background have ended."""
    time.sleep(seconds)
    earlier = None
    while (found := measure(server)) != earlier:
        earlier = found
        time.sleep(1)
    return found


def grown(before, after, *, judges_memory):
    most = before | {
        "threads": max(before["threads"], _STANDING_THREADS),
        "disk, MiB": before["disk, MiB"] + 1,  # a folder does not shrink as its entries go
        MEMORY: before[MEMORY] * _MEMORY_SLACK if judges_memory else after[MEMORY],
    }
    return [name for name in before if after[name] > most[name]]


def settled(server, before, *, judges_memory, patience=25):
    """Measures until nothing has grown, or for as long as the slowest clean-up can take."""
    deadline = time.monotonic() + patience
    while True:
        after = measure(server)
        if not grown(before, after, judges_memory=judges_memory) or time.monotonic() > deadline:
            return after
        time.sleep(1)

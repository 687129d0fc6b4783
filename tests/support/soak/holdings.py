"""What an idle server holds on the machine, and whether that has grown."""

import itertools
import os
import re
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from sandroom import Limits, Room
from sandroom.rooms.pool import _MAX_CONFIGS
from sandroom.verify.host import descendants
from support import run
from support.soak.host import reap_orphans

MEMORY = "memory, MiB"
_MEMORY_SLACK = 1.1  # an allocator keeps some of what it was given back
# The loop, the log, asyncio's pool, which fills as it is needed, and wasmtime's compilers.
_STANDING_THREADS = 2 + min(32, os.cpu_count() + 4) + os.cpu_count()
# The journal and the log of changed layers are open only at times, and a folder never shrinks.
_SLACK = {"descriptors": 2, "disk, MiB": 1}
_LOGS = ("--exclude=store", "--exclude=journal-*", "--exclude=changes")  # which are meant to grow
_unused_limits = (Limits(processes=count) for count in itertools.count(300))


def empty_pools(client, walls):
    """Spare rooms would last two minutes. Kinds of room that are asked for once push them out."""
    for wall in walls - {"isolate"}:
        for limits in itertools.islice(_unused_limits, _MAX_CONFIGS):
            Room(client=client, wall=wall, limits=limits).close()


def _each(read, paths):
    """Leaves out what vanishes meanwhile."""
    found = []
    for path in paths:
        with suppress(OSError):
            found.append(str(read(path)).strip())
    return found


def measure(server):
    """Gives a list of the things of each kind, or else their amount."""
    reap_orphans(but=server.process.pid)
    own = Path(f"/proc/{server.process.pid}")
    others = descendants(os.getpid()) - {server.process.pid}
    cgroups = [top for top, _, _ in os.walk("/sys/fs/cgroup")]
    images = _each(Path.read_text, Path("/sys/block").glob("loop*/loop/backing_file"))
    sizes = run("du", "--all", "-m", *_LOGS, ".", cwd=server.home).stdout.splitlines()
    return {
        "descriptors": _each(Path.readlink, (own / "fd").iterdir()),
        "threads": _each(Path.read_text, own.glob("task/*/comm")),
        "processes": _each(Path.read_text, (Path(f"/proc/{pid}/comm") for pid in others)),
        "mounts": (own / "mountinfo").read_text().splitlines(),
        "cgroups": [path for path in cgroups if any(name in path for name in server.runs)],
        "loop devices": [path for path in images if path.startswith(f"{server.home}/")],
        "files": [line.partition("\t")[2] for line in sizes],
        "disk, MiB": int(sizes[-1].split()[0]),
        MEMORY: resident_mib(server),
    }


def amounts(found):
    return {name: len(it) if isinstance(it, list) else it for name, it in found.items()}


def resident_mib(server):
    pages = Path(f"/proc/{server.process.pid}/statm").read_text().split()[1]
    return int(pages) * os.sysconf("SC_PAGE_SIZE") >> 20


def baseline(server, seconds):
    """Measures after so long, and once the clean-ups in the background have ended."""
    time.sleep(seconds)
    earlier = {}
    while amounts(found := measure(server)) != amounts(earlier):
        earlier = found
        time.sleep(1)
    return found


def _by_shape(names):
    return Counter(re.sub(r"[0-9a-f]{6,}|\d+", "*", name) for name in names)


def grown(before, after, *, judges_memory):
    """Describes each kind of thing that there is more of."""
    old, new, leaks = amounts(before), amounts(after), {}
    for name in old:
        most = old[name] + _SLACK.get(name, 0)
        if name == "threads":
            most = max(most, _STANDING_THREADS)
        elif name == MEMORY:
            most = most * _MEMORY_SLACK if judges_memory else new[name]
        if new[name] > most:
            leaks[name] = f"From {old[name]} to {new[name]}."
            if isinstance(after[name], list):
                added = _by_shape(after[name]) - _by_shape(before[name])
                leaks[name] += f" New: {added.most_common(20)}"
    return leaks


def settled(server, before, *, judges_memory, patience=25):
    """Measures until nothing has grown, or for as long as the slowest clean-up can take."""
    deadline = time.monotonic() + patience
    while True:
        after = measure(server)
        if not grown(before, after, judges_memory=judges_memory) or time.monotonic() > deadline:
            return after
        time.sleep(1)

"""Memory measurements. Each runs in a fresh process, and yields what it finds."""

import json
import os
import resource
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from sandroom import Isolate, Limits, Room
from sandroom.verify.bench.peers import program
from sandroom.verify.bench.rows.isolates import RULE
from sandroom.verify.bench.rows.rooms import tunnel_download
from sandroom.verify.bench.rows.work import expect, in_checkout, run

MIB = 1 << 20


def kibibytes(path: str, *fields: str) -> int:
    lines = (line.split() for line in Path(path).read_text().splitlines())
    return sum(int(words[1]) for words in lines if words[0].rstrip(":") in fields)


def machine_in_use() -> int:
    """Everything but free memory and the page cache of disks, so the kernel's share counts."""
    free = kibibytes("/proc/meminfo", "MemFree", "Buffers", "Cached", "SwapCached")
    spare = sum(  # free pages that each CPU keeps at hand
        int(line.split()[1])
        for line in Path("/proc/zoneinfo").read_text().splitlines()
        if line.split()[:1] == ["count:"]
    )
    used = kibibytes("/proc/meminfo", "MemTotal", "Shmem") - free
    return used * 1024 - spare * os.sysconf("SC_PAGE_SIZE")


def idle_rooms(count: int, wall: str = "container", most: int = 2) -> Iterator[str]:
    for _ in range(2):  # the second is saved, where a wall does that
        Room(wall=wall).close()
    time.sleep(3)
    before, ours = machine_in_use(), kibibytes("/proc/self/status", "VmRSS")
    rooms = [Room(wall=wall) for _ in range(count)]
    expect(all(room.exec(["true"]).ok for room in rooms))
    time.sleep(3)
    each = (machine_in_use() - before) / count / MIB
    here = (kibibytes("/proc/self/status", "VmRSS") - ours) / count
    verdict = "met" if each <= most else "MISSED"
    cost = f"{each:.2f} MiB each, {here:.0f} KiB of it in Python"
    yield f"{count} idle {wall} rooms: {cost}; at most {most}: {verdict}"


def idle_gvisor_rooms(count: int) -> Iterator[str]:
    os.environ["SANDROOM_POOL"] = "0"
    return idle_rooms(count, "gvisor", 25)


def tunnel_growth(count: int) -> Iterator[str]:
    for download in tunnel_download():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        for _ in range(count):
            download()
        grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
        yield f"{count / 4:g} GiB through tunnels: the host's peak memory grew by {grown:.1f} MiB"


def _process_memory() -> int:
    """KiB of this process's share of memory, with its page tables."""
    return kibibytes("/proc/self/smaps_rollup", "Pss") + kibibytes("/proc/self/status", "VmPTE")


def live_isolates(count: int, label: str = "live isolates") -> Iterator[str]:
    def used() -> Isolate:
        isolate = Isolate(limits=Limits(gas=10**9))
        expect(isolate.run(RULE).value == 42)
        return isolate

    run(sys.executable, "-c", "import sandroom; sandroom.Isolate()")  # compiles the module
    isolates = [used()]
    first = _process_memory()
    isolates += [used() for _ in range(count)]
    each, started = (_process_memory() - first) / count, time.perf_counter()
    expect(all(isolate.run("total({ items: [] })").value == 0 for isolate in isolates))
    turn = (time.perf_counter() - started) / len(isolates) * 1e3
    verdict = "met" if each <= 128 else "MISSED"
    yield f"{count} {label}: {each:.0f} KiB each; at most 128: {verdict}"
    yield f"a cell in each, in turn: {turn:.2f} ms"

    from sandroom.walls.isolate import guest

    module, initial = guest.GUEST_FILE.stat().st_size / MIB, guest.load().pages * 64
    yield f"module {module:.2f} MiB; initial memory {initial} KiB"


def first_isolate(count: int) -> Iterator[str]:
    """Reports the median of `count` new interpreters, after one that fills the caches."""
    script = Path(__file__).with_name("isolate_first.py")
    runs = [json.loads(run(sys.executable, "-P", script, RULE)) for _ in range(count + 1)][1:]
    for step in runs[0]:
        sizes = zip(*(each[step] for each in runs), strict=True)
        private, shared = (statistics.median(kib) / 1024 for kib in sizes)
        finding = f"{step} adds {private:.1f} MiB private, {shared:.1f} MiB shared"
        if step == "the first isolate":
            finding += f"; at most 4 private: {'met' if private <= 4 else 'MISSED'}"
        yield finding


def hot_isolates(count: int) -> Iterator[str]:
    os.environ["SANDROOM_HOT_ISOLATES"] = str(count + 1)
    return live_isolates(count, "isolates, none packed away")


def node_isolates(count: int) -> Iterator[str]:
    package, script = in_checkout("js"), Path(__file__).with_name("isolate_node.mjs")
    run(program("npm"), "run", "--prefix", package, "prepack")
    yield run(program("node"), script, package, count).strip()

"""Memory measurements. Each runs in a fresh process, and prints one line."""

import os
import resource
import sys
import time
from pathlib import Path

from isolates import RULE
from rooms import tunnel_download
from server import server_load, server_transfer  # noqa: F401 (called by name)
from work import run

from sandroom import Isolate, Limits, Room

ROOMS = 1000
ISOLATES = 10_000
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


def idle_rooms(wall: str = "container", count: int = ROOMS, most: int = 2) -> None:
    for _ in range(2):  # the second is saved, where a wall does that
        Room(wall=wall).close()
    time.sleep(3)
    before, ours = machine_in_use(), kibibytes("/proc/self/status", "VmRSS")
    rooms = [Room(wall=wall) for _ in range(count)]
    assert all(room.exec(["true"]).ok for room in rooms)
    time.sleep(3)
    each = (machine_in_use() - before) / count / MIB
    here = (kibibytes("/proc/self/status", "VmRSS") - ours) / count
    verdict = "met" if each <= most else "MISSED"
    cost = f"{each:.2f} MiB each, {here:.0f} KiB of it in Python"
    print(f"{count} idle {wall} rooms: {cost}; at most {most}: {verdict}")


def idle_gvisor_rooms() -> None:
    os.environ["SANDROOM_POOL"] = "0"
    idle_rooms("gvisor", 30, 25)


def tunnel_growth() -> None:
    for download in tunnel_download():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        for _ in range(4):
            download()
        grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
        print(f"1 GiB through tunnels: the host's peak memory grew by {grown:.1f} MiB")


def _process_holds() -> int:
    """KiB of this process's share of memory, with its page tables."""
    return kibibytes("/proc/self/smaps_rollup", "Pss") + kibibytes("/proc/self/status", "VmPTE")


def live_isolates(label: str = "live isolates") -> None:
    def used() -> Isolate:
        isolate = Isolate(limits=Limits(gas=10**9))
        assert isolate.run(RULE).value == 42
        return isolate

    run(sys.executable, "-c", "import sandroom; sandroom.Isolate()")  # compiles the module
    before, isolates = _process_holds(), [used()]
    first = _process_holds()
    isolates += [used() for _ in range(ISOLATES - 1)]
    each, started = (_process_holds() - first) / (ISOLATES - 1), time.perf_counter()
    assert all(isolate.run("total({ items: [] })").value == 0 for isolate in isolates)
    turn = (time.perf_counter() - started) / ISOLATES * 1e3
    verdict = "met" if each <= 128 else "MISSED"
    print(f"{ISOLATES} {label}: {each:.0f} KiB each; at most 128: {verdict}")
    print(f"  a cell in each, in turn: {turn:.2f} ms")

    from sandroom.isolate import guest

    module, initial = guest.GUEST_FILE.stat().st_size / MIB, guest.load().pages * 64
    print(f"  module {module:.2f} MiB; initial memory {initial} KiB; ", end="")
    print(f"the first adds {(first - before) / 1024:.1f} MiB to the process")


def hot_isolates() -> None:
    os.environ["SANDROOM_HOT_ISOLATES"] = str(ISOLATES)
    live_isolates("isolates, none packed away")


def node_isolates() -> None:
    here = Path(__file__).parent
    run("npm", "run", "--prefix", here.parent / "js", "prepack")
    print(run("node", here / "isolate_node.mjs", here.parent / "js"), end="")


if __name__ == "__main__":
    globals()[sys.argv[1]]()

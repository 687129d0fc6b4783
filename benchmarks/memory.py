"""Memory measurements. Each runs in a fresh process, and prints one line."""

import os
import resource
import sys
import time
from pathlib import Path

from contenders import tunnel_download

from sandroom import Room

ROOMS = 1000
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


def idle_rooms() -> None:
    Room().close()
    time.sleep(3)
    before, ours = machine_in_use(), kibibytes("/proc/self/status", "VmRSS")
    rooms = [Room() for _ in range(ROOMS)]
    assert all(room.exec(["true"]).ok for room in rooms)
    time.sleep(3)
    each = (machine_in_use() - before) / ROOMS / MIB
    here = (kibibytes("/proc/self/status", "VmRSS") - ours) / ROOMS
    verdict = "met" if each <= 2 else "MISSED"
    cost = f"{each:.2f} MiB each, {here:.0f} KiB of it in Python"
    print(f"{ROOMS} idle rooms: {cost}; at most 2: {verdict}")


def tunnel_growth() -> None:
    for download in tunnel_download():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        for _ in range(4):
            download()
        grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
        print(f"1 GiB through tunnels: the host's peak memory grew by {grown:.1f} MiB")


if __name__ == "__main__":
    globals()[sys.argv[1]]()

"""Facts about this host: its memory, and whether another process is on it too."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path


def machine_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def host_id() -> str:
    """Identifies the kernel and our network, mount and PID namespaces. It is empty off Linux."""
    with suppress(OSError):
        seen = [os.readlink(f"/proc/self/ns/{name}") for name in ("net", "mnt", "pid")]
        seen.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        return hashlib.sha256("".join(seen).encode()).hexdigest()[:24]
    return ""

"""Tells whether two processes are on the same host."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path


def host_id() -> str:
    """Identifies the kernel and our network, mount and PID namespaces. It is empty off Linux."""
    with suppress(OSError):
        seen = [os.readlink(f"/proc/self/ns/{name}") for name in ("net", "mnt", "pid")]
        seen.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        return hashlib.sha256("".join(seen).encode()).hexdigest()[:24]
    return ""

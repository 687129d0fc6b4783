"""Tells whether two processes are on the same host."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path


def host_id() -> str:
    """Of the kernel, and the network, files and processes that we see. Empty off Linux."""
    with suppress(OSError):
        seen = [os.readlink(f"/proc/self/ns/{name}") for name in ("net", "mnt", "pid")]
        seen.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        return hashlib.sha256("".join(seen).encode()).hexdigest()[:24]
    return ""

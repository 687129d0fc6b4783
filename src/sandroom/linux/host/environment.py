"""What this Linux runs inside: a container, WSL, or neither."""

import os
from pathlib import Path
from typing import Literal

from sandroom.linux.host import read_setting
from sandroom.linux.host.mounts import mount_table, mounts_below

Environment = Literal["Docker", "Podman", "Kubernetes", "WSL 1", "WSL 2"]
CONTAINERS = ("Docker", "Podman", "Kubernetes")


def environment(system: Path = Path("/")) -> Environment | None:
    """A container comes first, since Docker Desktop runs its containers on WSL's kernel."""
    # A VM or a WSL distribution that was made from an image still has its /.dockerenv. Only a
    # running container has its engine's mount on /etc/hostname.
    if "/etc/hostname" in mounts_below("/etc", mount_table(system)):
        if "KUBERNETES_SERVICE_HOST" in os.environ:
            return "Kubernetes"
        if os.path.exists(system / "run/.containerenv"):
            return "Podman"
        if os.path.exists(system / ".dockerenv"):
            return "Docker"
    release = read_setting("/proc/sys/kernel/osrelease", system)
    if release.endswith("-Microsoft"):
        return "WSL 1"
    return "WSL 2" if "-microsoft-standard" in release else None

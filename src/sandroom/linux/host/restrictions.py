"""Finds out why a host refuses the namespaces of a room, and says what to change."""

from pathlib import Path

from sandroom.linux.host import apparmor, read_setting
from sandroom.linux.host.distribution import as_root

DOCKER_FLAGS = (
    "--security-opt seccomp=unconfined --security-opt apparmor=unconfined "
    "--security-opt systempaths=unconfined"
)
# Each of these turns user namespaces off when it is 0. The value is one that turns them on.
_SYSCTLS = {"user.max_user_namespaces": 65536, "kernel.unprivileged_userns_clone": 1}
_UNKNOWN = "Allow user namespaces: see docs/hosts.md."


def namespace_remedy(system: Path = Path("/")) -> str:
    """Returns the steps that this host needs, for an error that says that a room was refused."""
    steps = [
        f"Run `{as_root(f'sysctl -w {name}={value}')}`."
        for name, value in _SYSCTLS.items()
        if read_setting(f"/proc/sys/{name.replace('.', '/')}", system) == "0"
    ]
    if (system / ".dockerenv").exists():
        steps.append(f"Start this container with `{DOCKER_FLAGS}`.")
    steps.append(apparmor.remedy(system))
    return " ".join(filter(None, steps)) or _UNKNOWN

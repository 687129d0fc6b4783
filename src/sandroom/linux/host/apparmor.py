"""Whether AppArmor keeps rooms from starting, and what lets them."""

from pathlib import Path

from sandroom.linux.host import read_setting


def remedy(system: Path = Path("/")) -> str:
    """Returns the step that lets rooms start, or "" if AppArmor does not restrict them."""
    if read_setting("/proc/sys/kernel/apparmor_restrict_unprivileged_userns", system) != "1":
        return ""
    return "Run `sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0`."

"""Whether AppArmor keeps rooms from starting, and the profile that lets them.

Each user namespace of ours is made by the launcher, or by a program that it starts and that
inherits its profile. So one profile, on the launcher, covers every wall and image builds.
"""

import hashlib
import os
import re
from pathlib import Path

from sandroom.linux.host import read_setting
from sandroom.linux.host.distribution import as_root
from sandroom.linux.programs import guest_file

_RESTRICTION = "/proc/sys/kernel/apparmor_restrict_unprivileged_userns"  # only Ubuntu's kernels
_CAP_SYS_ADMIN = 21


def attachment(launcher: Path) -> str:
    """Returns AppArmor's pattern for this path, which still matches after Python is upgraded."""
    escaped = re.sub(rb"[^\w/.-]", lambda found: b"\\%03o" % found[0][0], os.fsencode(launcher))
    return re.sub(r"/python3\.\d+t?/(?=(site|dist)-packages/)", "/python3.*/", escaped.decode())


def commands(launcher: Path) -> list[str]:
    """Lists the shell commands that install and load the profile.

    It is named after the path, so that each installation on a machine can have its own.
    """
    pattern = attachment(launcher)
    name = f"sandroom-{hashlib.sha256(pattern.encode()).hexdigest()[:8]}"
    profile = f"abi <abi/4.0>, profile {name} {pattern} flags=(unconfined) {{ userns, }}"
    file = f"/etc/apparmor.d/{name}"
    return [
        f"printf '%s\\n' '{profile}' | {as_root(f'tee {file}')}",
        as_root(f"apparmor_parser --replace {file}"),
    ]


def _is_exempt(system: Path) -> bool:
    found = re.search(r"CapEff:\s*(\w+)", read_setting("/proc/self/status", system))
    return bool(found and int(found[1], 16) >> _CAP_SYS_ADMIN & 1)


def remedy(system: Path = Path("/")) -> str:
    """Returns the steps that let rooms start, or "" if AppArmor does not restrict them."""
    label = read_setting("/proc/self/attr/apparmor/current", system)
    if label.endswith(" (enforce)"):
        cause = (
            f"This process is confined by the AppArmor profile {label.removesuffix(' (enforce)')}. "
            "Run Sandroom outside it, or have it start the launcher with `px` or `pix`, and give "
            "the launcher a profile."
        )
    elif read_setting(_RESTRICTION, system) == "1" and not _is_exempt(system):
        cause = "AppArmor restricts user namespaces here, so Sandroom's launcher needs a profile."
    else:
        return ""
    grant = "It lets each account that can run or replace that file make user namespaces:"
    steps = commands(guest_file("launcher").resolve())
    return "\n    ".join([f"{cause} {grant}", *steps])

"""Finds out what a host refuses to rooms, and says what to change.

A remedy is sentences. A command in it stands alone on an indented line, ready to be pasted.
"""

import os
import re
import shlex
import shutil
from contextlib import suppress
from pathlib import Path

from sandroom.linux.host import SYSTEM_PATH, apparmor, read_setting
from sandroom.linux.host.distribution import as_root, distribution
from sandroom.linux.host.environment import CONTAINERS, environment
from sandroom.linux.host.mounts import mount_table, mounts_below
from sandroom.linux.ids import RANGE_SIZE

# What a refused step of the launcher or of bubblewrap prints.
_REFUSAL = re.compile(
    "not permitted|denied|Read-only|No space left|not implemented|namespace|users"
)
_OLDEST_KERNEL = (5, 12)  # the first that can make a whole tree of mounts read-only
# Each of these turns a kind of namespace off when it is 0. The value is one that turns it on.
_SYSCTLS = {
    **{
        f"user.max_{kind}_namespaces": 65536
        for kind in ("user", "mnt", "pid", "net", "ipc", "uts", "cgroup")
    },
    "kernel.unprivileged_userns_clone": 1,  # on Debian, and on Arch's linux-hardened
}
_UNCONFINED_DOMAINS = ("unconfined_t", "unconfined_service_t", "spc_t")
_CONTAINER_PROFILE = "sandroom-container"
_FIRST_SUBORDINATE_ID = 100000  # as in shadow-utils


def _with_commands(sentence: str, *commands: str) -> str:
    return "\n    ".join([sentence, *commands])


def _account() -> str:
    import pwd

    with suppress(KeyError):
        return pwd.getpwuid(os.geteuid()).pw_name
    return str(os.geteuid())


def _status(field: str, system: Path) -> str:
    found = re.search(rf"^{field}:\s*(\S+)", read_setting("/proc/self/status", system), re.M)
    return found[1] if found else ""


def kernel_version(system: Path = Path("/")) -> tuple[int, ...]:
    release = read_setting("/proc/sys/kernel/osrelease", system)
    return tuple(map(int, re.findall(r"\d+", release)[:2]))


def _old_kernel(system: Path) -> str:
    if environment(system) == "WSL 1":
        name = os.environ.get("WSL_DISTRO_NAME", "DISTRIBUTION")
        return _with_commands(
            "WSL 1 has no Linux kernel. Run this in Windows:", f"wsl --set-version {name} 2"
        )
    if not () < kernel_version(system) < _OLDEST_KERNEL:
        return ""
    if environment(system) == "WSL 2":
        return _with_commands("WSL's kernel is too old. Run this in Windows:", "wsl --update")
    return "Rooms need Linux 5.12 or later."


def _sysctls(system: Path) -> str:
    settings = [
        f"{name}={value}"
        for name, value in _SYSCTLS.items()
        if read_setting(f"/proc/sys/{name.replace('.', '/')}", system) == "0"
    ]
    if not settings:
        return ""
    file = "/etc/sysctl.d/99-sandroom.conf"
    where = " on the container's host" if environment(system) in CONTAINERS else ""
    return _with_commands(
        f"Namespaces are turned off. This turns them on{where}, for all accounts:",
        f"printf '%s\\n' {' '.join(settings)} | {as_root(f'tee -a {file}')}",
        as_root(f"sysctl -p {file}"),
    )


def _confining_domain(system: Path) -> tuple[str, str] | None:
    """Returns the role and the type by which SELinux confines this process, if it does."""
    context = read_setting("/proc/self/attr/current", system).rstrip("\0").split(":")
    if len(context) < 3 or not context[2].endswith("_t") or context[2] in _UNCONFINED_DOMAINS:
        return None
    is_permissive = read_setting("/sys/fs/selinux/enforce", system) == "0"
    return None if is_permissive else (context[1], context[2])


def _selinux(system: Path) -> str:
    if not (confined := _confining_domain(system)):
        return ""
    role, domain = confined
    cause = f"SELinux confines this process as {domain}."
    if role == "system_r":
        setting = "SELinuxContext=system_u:system_r:unconfined_service_t:s0"
        return _with_commands(f"{cause} Add this to its unit's [Service]:", setting)
    login = f"-s unconfined_u {shlex.quote(_account())}"
    command = " || ".join(as_root(f"semanage login {verb} {login}") for verb in ("-m", "-a"))
    return _with_commands(f"{cause} To lift that, run this and log in again:", command)


def _container(system: Path) -> str:
    """Names all the options at once, since each one only uncovers the need for the next."""
    engine = environment(system)
    restricts = read_setting("/proc/sys/kernel/apparmor_restrict_unprivileged_userns", system)
    profile = read_setting("/proc/self/attr/apparmor/current", system)
    is_confined = (
        _status("Seccomp", system) == "2"
        or profile.endswith("(enforce)")
        or (restricts == "1" and profile == "unconfined")
        or _confining_domain(system)
        or "/proc/sys" in mounts_below("/proc", mount_table(system))
    )
    if not is_confined:
        return ""
    if engine == "Kubernetes":
        return "Give the pod the securityContext that Sandroom's Helm chart gives to a node."
    options = [
        "seccomp=unconfined",
        "unmask=ALL" if engine == "Podman" else "systempaths=unconfined",
    ]
    options.append(f"apparmor={_CONTAINER_PROFILE if restricts == '1' else 'unconfined'}")
    options += ["label=disable"] if _confining_domain(system) else []
    step = _with_commands(
        f"{engine}'s defaults keep a container from making others. Start this one with:",
        " ".join(f"--security-opt {option}" for option in options),
    )
    if restricts != "1":
        return step
    # On Ubuntu, it is just the processes with no profile that cannot use a user namespace.
    rule = f"abi <abi/4.0>, profile {_CONTAINER_PROFILE} flags=(unconfined) {{ userns, }}"
    file = f"/etc/apparmor.d/{_CONTAINER_PROFILE}"
    return _with_commands(
        f"{step}\nBefore that, load its AppArmor profile on the container's host:",
        f"echo '{rule}' | sudo tee {file}",
        f"sudo apparmor_parser --replace {file}",
    )


def _seccomp(cause: str, system: Path) -> str:
    if "not permitted" not in cause or _status("Seccomp", system) != "2":
        return ""
    return (
        "This process has a seccomp filter. If it is a service, remove RestrictNamespaces= and "
        "SystemCallFilter= from its unit."
    )


def _helper_capabilities(system: Path) -> list[str]:
    """Debian's newuidmap is setuid, and as root it needs CAP_SYS_ADMIN, which a container lacks."""
    host = distribution(system)
    if environment(system) not in CONTAINERS or host.family != "debian":
        return []
    return [
        *(
            []
            if shutil.which("setcap", path=SYSTEM_PATH)
            else [str(host.install_command("setcap"))]
        ),
        as_root("chmod u-s /usr/bin/newuidmap /usr/bin/newgidmap"),
        as_root("setcap cap_setuid=ep /usr/bin/newuidmap cap_setgid=ep /usr/bin/newgidmap"),
    ]


def _id_helpers(cause: str, system: Path) -> str:
    if not re.search("new[ug]idmap", cause):
        return ""
    if _status("NoNewPrivs", system) == "1":
        return (
            "newuidmap cannot gain privileges here. Remove NoNewPrivileges= from the service, or "
            "no-new-privileges from the container."
        )
    commands = _helper_capabilities(system)
    return _with_commands("Run this in the container's image:", *commands) if commands else ""


def namespace_remedy(cause: str, system: Path = Path("/")) -> str:
    """Returns all the steps that this host needs, or "" if `cause` is no refusal by the host."""
    if not _REFUSAL.search(cause):
        return ""
    steps = [_old_kernel(system), _sysctls(system), _id_helpers(cause, system)]
    if environment(system) in CONTAINERS:
        steps.append(_container(system))
    elif not any(steps):  # those are certain, and these only may be the cause
        steps += [_seccomp(cause, system), _selinux(system), apparmor.remedy(system)]
    return "\n".join(filter(None, steps)) or (
        "Allow user namespaces to this account. A chroot, a container or a security module can "
        "forbid them."
    )


def _ranges(table: str, system: Path) -> list[tuple[str, int, int]]:
    rows = re.findall(r"^([^:\n]+):(\d+):(\d+)$", read_setting(table, system), re.MULTILINE)
    return [(owner, int(first), int(count)) for owner, first, count in rows]


def range_remedy(system: Path = Path("/")) -> str:
    """Says how this account gets a range of ids, without which its rooms have no root."""
    if not os.geteuid():
        return "This root has too few ids. Give its container or user namespace 65,536."
    commands, owners = [], (_account(), str(os.geteuid()))
    if not shutil.which("newuidmap"):
        commands.append(distribution(system).install_command("newuidmap") or "# install newuidmap")
    if owners[0].isdigit():  # newuidmap refuses an id with no name, as `docker run --user` gives
        commands.append(as_root(f"useradd --uid {owners[0]} user{owners[0]}"))
    tables = {table: _ranges(table, system) for table in ("/etc/subuid", "/etc/subgid")}
    lacking = [
        table
        for table, rows in tables.items()
        if not any(owner in owners and count >= RANGE_SIZE for owner, _, count in rows)
    ]
    if lacking:
        ends = (first + count for rows in tables.values() for _, first, count in rows)
        row = shlex.quote(f"{owners[0]}:{max([_FIRST_SUBORDINATE_ID, *ends])}:{RANGE_SIZE}")
        commands.append(f"echo {row} | {as_root('tee -a ' + ' '.join(lacking))}")
    if not commands:
        return "The account has a range of ids by now. Start this program again."
    commands += _helper_capabilities(system)
    where = ", in the container's image" if environment(system) in CONTAINERS else ""
    return _with_commands(f"Give the account a range of ids{where}:", *commands)


def cgroup_remedy(system: Path = Path("/")) -> str:
    """Says how this process gets a cgroup that it can manage."""
    where = environment(system)
    if where in CONTAINERS:
        return "A container's cgroups are read-only. Give the container itself a memory limit."
    if where == "WSL 2" and not os.path.isdir(system / "run/systemd/system"):
        return _with_commands(
            "Turn systemd on, and then run `wsl --shutdown` in Windows:",
            f"printf '[boot]\\nsystemd=true\\n' | {as_root('tee -a /etc/wsl.conf')}",
        )
    return (
        "A login session under systemd gets one by itself. Give a service Delegate=yes, or set "
        "SANDROOM_CGROUP."
    )

"""Sets up roomd's copy-up, which renames folders and keeps hard links in an overlay. Does no I/O.

guest/roomd/copy_up.h explains it. Only a room that starts on files of its user's has it.
"""

import errno
import functools
import os
import platform

from sandroom.images.bare_root import UPPER, UPPER_USR
from sandroom.linux.programs import syscall_numbers
from sandroom.linux.seccomp import ALLOW, NOTIFY, Argument, Rule, compile_filter, fail
from sandroom.walls.driver import LaunchConfig, changes_folder

_THREAD_IDS = (2, 3)  # roomd starts them first
_CAPABILITIES = {"DAC_OVERRIDE": 1, "FOWNER": 3, "SYS_PTRACE": 19}
_RENAMES = "rename renameat renameat2"
_CHANGES = """
    creat openat2 truncate link linkat chmod fchmod fchmodat fchmodat2 chown lchown fchown fchownat
    utime utimes futimesat utimensat setxattr lsetxattr fsetxattr removexattr lremovexattr
    fremovexattr"""
# The calls that change how a thread is scheduled or limited, and the position of its id.
_AIMED_AT_A_THREAD = {
    **dict.fromkeys(("prlimit64", "sched_setaffinity", "sched_setattr", "sched_setparam"), 0),
    "sched_setscheduler": 0,
    "setpriority": 1,
    "ioprio_set": 1,
}


def is_needed(config: LaunchConfig) -> bool:
    has_layers = bool(config.trees or config.layers or config.system_layer)
    return has_layers or any(mount.copy_on_write for mount in config.mounts)


def threads(config: LaunchConfig) -> int:
    """Returns how many threads roomd adds, which must not count against limits.processes."""
    return len(_THREAD_IDS) if is_needed(config) else 0


def capabilities(config: LaunchConfig, *, has_root: bool) -> dict[str, int]:
    """Returns those that only the threads keep: to read a caller's memory, and open any folder."""
    if not is_needed(config):
        return {}
    return {"SYS_PTRACE": _CAPABILITIES["SYS_PTRACE"]} if has_root else _CAPABILITIES


def _opens_to_change(position: int) -> Rule:
    only_creates = os.O_CREAT | os.O_EXCL
    cases = (
        ((Argument(position, only_creates, only_creates),), ALLOW),
        ((Argument(position, 0, os.O_WRONLY | os.O_RDWR | os.O_TRUNC),), ALLOW),
    )
    return Rule(NOTIFY, cases)


@functools.cache
def seccomp_program(hard_links: bool) -> bytes:
    """Holds renames for roomd, and with `hard_links` every call that changes an existing file."""
    rules = dict.fromkeys(_RENAMES.split(), Rule(NOTIFY))
    if hard_links:
        rules |= dict.fromkeys(_CHANGES.split(), Rule(NOTIFY))
        rules |= {"open": _opens_to_change(1), "openat": _opens_to_change(2)}
    for name, position in _AIMED_AT_A_THREAD.items():
        refused = (((Argument(position, thread),), fail(errno.EPERM)) for thread in _THREAD_IDS)
        rules[name] = Rule(ALLOW, tuple(refused))
    numbers = syscall_numbers()
    by_number = {numbers[name]: rule for name, rule in rules.items() if name in numbers}
    return compile_filter(platform.machine(), by_number, otherwise=ALLOW)


def overlays(config: LaunchConfig) -> dict[str, str]:
    """Maps the view of each upper folder in a room to its overlay's mount point."""
    found = {UPPER: "/"}
    if config.system_layer and all(mount.target != "/usr" for mount in config.mounts):
        found[UPPER_USR] = "/usr"
    copied = (mount for mount in config.mounts if mount.copy_on_write)
    return found | {changes_folder(config, mount): mount.target for mount in copied}


def roomd_options(config: LaunchConfig, mounted: dict[str, str], *, has_root: bool) -> list[str]:
    """`mounted` is as from `overlays`."""
    if not is_needed(config):
        return []
    reserved = sum(1 << number for number in capabilities(config, has_root=has_root).values())
    return [
        *(f"copy-up:overlay={upper}:{target}" for upper, target in mounted.items()),
        f"copy-up:quota={(config.disk or 0) if config.on_disk else 0}",
        f"copy-up:capabilities={reserved}",
        f"copy-up:filter={seccomp_program(config.hard_links).hex()}",
    ]

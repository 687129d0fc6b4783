"""Sets up roomd's supervisor, which answers the calls that a second filter holds. Does no I/O.

guest/roomd/supervisor.c is the other end.
"""

import errno
import functools
import os
import platform
from typing import NamedTuple

from sandroom.images.bare_root import UPPER, UPPER_USR
from sandroom.linux.programs import syscall_numbers
from sandroom.linux.seccomp import ALLOW, NOTIFY, Argument, Rule, compile_filter, fail
from sandroom.linux.syscalls import EXIT_STOPS
from sandroom.walls.driver import LaunchConfig, changes_folder

_FIRST_THREAD = 2  # roomd starts them before any process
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


class Duties(NamedTuple):
    """What one supervisor does. With none of these, roomd starts no thread and loads no filter."""

    copies_up: bool = False  # see guest/roomd/copy_up.h
    hard_links: bool = False
    shows_memory: bool = False  # see guest/roomd/machine.c
    shows_cores: bool = False
    guards_exit_stops: bool = False  # see guest/roomd/debuggers.c

    @property
    def threads(self) -> int:
        """How many threads roomd adds, which must not count against limits.processes."""
        return any(self) + self.copies_up

    def capabilities(self, *, has_root: bool) -> dict[str, int]:
        """Returns those that only the threads keep: for a caller's memory, and for any folder."""
        if self.copies_up and not has_root:
            return _CAPABILITIES
        return {"SYS_PTRACE": _CAPABILITIES["SYS_PTRACE"]} if any(self) else {}


def copy_up_duties(config: LaunchConfig) -> Duties:
    """Only a room that starts on files of its user's has any."""
    has_layers = bool(config.trees or config.layers or config.system_layer)
    if has_layers or any(mount.copy_on_write for mount in config.mounts):
        return Duties(copies_up=True, hard_links=config.hard_links)
    return Duties()


def _opens_to_change(position: int) -> Rule:
    only_creates = os.O_CREAT | os.O_EXCL
    cases = (
        ((Argument(position, only_creates, only_creates),), ALLOW),
        ((Argument(position, 0, os.O_WRONLY | os.O_RDWR | os.O_TRUNC),), ALLOW),
    )
    return Rule(NOTIFY, cases)


@functools.cache
def seccomp_program(duties: Duties) -> bytes:
    """Holds the calls that the duties need, and keeps the supervisor's threads out of reach."""
    rules = dict.fromkeys(_RENAMES.split() if duties.copies_up else (), Rule(NOTIFY))
    if duties.hard_links:
        rules |= dict.fromkeys(_CHANGES.split(), Rule(NOTIFY))
        rules |= {"open": _opens_to_change(1), "openat": _opens_to_change(2)}
    if duties.shows_memory:
        rules["sysinfo"] = Rule(NOTIFY)
    if duties.shows_cores:
        rules["sched_getaffinity"] = Rule(NOTIFY)
    if duties.guards_exit_stops:
        rules["ptrace"] = Rule(ALLOW, EXIT_STOPS)
    threads = range(_FIRST_THREAD, _FIRST_THREAD + duties.threads)
    for name, position in _AIMED_AT_A_THREAD.items():
        refused = (((Argument(position, thread),), fail(errno.EPERM)) for thread in threads)
        rules[name] = Rule(ALLOW, tuple(refused))
    numbers = syscall_numbers()
    by_number = {numbers[name]: rule for name, rule in rules.items() if name in numbers}
    return compile_filter(platform.machine(), by_number, otherwise=ALLOW, foreign=ALLOW)


def overlays(config: LaunchConfig) -> dict[str, str]:
    """Maps the view of each upper folder in a room to its overlay's mount point."""
    found = {UPPER: "/"}
    if config.system_layer and all(mount.target != "/usr" for mount in config.mounts):
        found[UPPER_USR] = "/usr"
    copied = (mount for mount in config.mounts if mount.copy_on_write)
    return found | {changes_folder(config, mount): mount.target for mount in copied}


def roomd_options(
    duties: Duties, config: LaunchConfig, mounted: dict[str, str], *, has_root: bool
) -> list[str]:
    """`mounted` is as from `overlays`."""
    if not any(duties):
        return []
    reserved = sum(1 << number for number in duties.capabilities(has_root=has_root).values())
    options = [f"capabilities={reserved}", f"filter={seccomp_program(duties).hex()}"]
    if duties.copies_up:
        options += [f"overlay={upper}:{target}" for upper, target in mounted.items()]
        options.append(f"quota={(config.disk or 0) if config.on_disk else 0}")
    return [f"supervisor:{option}" for option in options]

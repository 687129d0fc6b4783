"""Runs a script in a process where Sandroom sees macOS or Windows: pretend.py PLATFORM SCRIPT.

Sandroom's modules get copies of the standard ones with what that system lacks taken out. Other
code keeps the real ones, since it would otherwise load that system's own libraries.
"""

import builtins
import errno
import os
import re
import runpy
import sys
import types

PLATFORM = sys.argv[1]
LINUX_ONLY = {
    "os": r"O_(PATH|TMPFILE|DIRECT|NOATIME)|.*xattr|memfd_.*|pidfd_.*|eventfd.*|sched_.*affinity"
    "|pipe2|splice|copy_file_range|posix_f.*|getres.id|fdatasync|getrandom|unshare|setns|waitid",
    "signal": "SIG(PWR|STKFLT|RTM..|POLL)|pidfd_.*",
    "select": "epoll|EPOLL.*|POLLRDHUP",
    "socket": "AF_(NETLINK|BRIDGE)|SO_P(EER|ASS)CRED|SOCK_(NONBLOCK|CLOEXEC)|MSG_CMSG_CLOEXEC",
    "fcntl": "F_.ETPIPE_SZ|F_.*SEAL.*",
    "resource": "prlimit",
}
POSIX_ONLY = {
    "os": r"O_(DIRECTORY|NOFOLLOW|NONBLOCK|CLOEXEC|NOCTTY|SYNC)|[gs]ete?[ug]id|[gs]etgroups|fork.*"
    "|register_at_fork|killpg|[gs]etpg.*|setsid|[fl]?chown|fchmod|fchdir|f?statvfs|sysconf|uname"
    "|p?(read|write)v|pread|pwrite|mkfifo|mknod|major|minor|makedev|openpty|sync|sched_.*|lockf"
    "|[gs]et_blocking|getloadavg|sendfile|fwalk|wait[34]?|W[A-Z]+|SEEK_(DATA|HOLE)|environb",
    "signal": "SIG(?!(INT|TERM|ABRT|FPE|ILL|SEGV)$|_DFL|_IGN).*|alarm|pthread_.*|[gs]etitimer",
    "select": "poll|POLL.*|select",  # which there takes only sockets
    "socket": "AF_UNIX|send_fds|recv_fds|SCM_.*|CMSG_.*|SO_REUSEPORT",
    "ctypes": "CDLL",  # there is no C library to open without a name
}
NOT_INSTALLED = {"rattler", "uv"}
POSIX_MODULES = {"fcntl", "grp", "pty", "pwd", "resource", "termios", "tty"}
# Numbers that differ from Linux's.
ERRNOS = {"darwin": {"ENOTEMPTY": 66, "ESTALE": 70}, "win32": {"ENOTEMPTY": 41, "ESTALE": 10070}}


class Copy(types.ModuleType):
    def __init__(self, name, **changes):
        super().__init__(name)
        tables = [LINUX_ONLY, POSIX_ONLY] if PLATFORM == "win32" else [LINUX_ONLY]
        lacks = re.compile("|".join(table.get(name, "") for table in tables))
        vars(self).update(changes, _real=real_import(name), _lacks=lacks)

    def __getattr__(self, name):
        if self._lacks.fullmatch(name):
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(self._real, name)


def open_as_windows(path, flags, mode=0o777, *, dir_fd=None):
    if dir_fd is not None:
        raise NotImplementedError("dir_fd unavailable on this platform")
    if os.path.isdir(path):
        raise PermissionError(errno.EACCES, "Permission denied", path)
    return os.open(path, flags, mode)


def pretending_import(name, scope=None, *rest, **more):
    if (scope or {}).get("__name__", "").startswith("sandroom"):
        if name in NOT_INSTALLED or (PLATFORM == "win32" and name in POSIX_MODULES):
            raise ModuleNotFoundError(f"No module named {name!r}")
        if name in copies:
            return copies[name]
    return real_import(name, scope, *rest, **more)


real_import = builtins.__import__
copies = {name: Copy(name) for name in {*LINUX_ONLY, *POSIX_ONLY}}
copies["sys"] = Copy("sys", platform=PLATFORM)
copies["errno"] = Copy("errno", **ERRNOS[PLATFORM])
if PLATFORM == "win32":
    copies["os"].open = open_as_windows
builtins.__import__ = pretending_import
del sys.argv[:2]
runpy.run_path(sys.argv[0], run_name="__main__")

"""The system calls that a room may make. Any other gives EPERM, or ENOSYS if it is unknown."""

import errno
from collections.abc import Mapping

from sandroom.linux.seccomp import ALLOW, NOTIFY, Argument, Rule, fail

_ALLOWED = {
    "files: the mount namespace decides which exist": """
        access chdir chmod chown close close_range copy_file_range creat dup dup2 dup3 faccessat
        faccessat2 fadvise64 fallocate fchdir fchmod fchmodat fchmodat2 fchown fchownat fcntl
        fdatasync flock fstat fstatfs fsync ftruncate futimesat getcwd getdents getdents64 lchown
        link linkat lseek lstat mkdir mkdirat mknod mknodat newfstatat open openat openat2 pipe
        pipe2 pread64 preadv preadv2 pwrite64 pwritev pwritev2 read readahead readlink readlinkat
        readv rename renameat renameat2 rmdir sendfile splice stat statfs statx symlink symlinkat
        sync sync_file_range syncfs tee truncate umask unlink unlinkat utime utimensat utimes
        write writev""",
    "extended attributes: cp, tar and installers copy them": """
        fgetxattr flistxattr fremovexattr fsetxattr getxattr lgetxattr listxattr llistxattr
        lremovexattr lsetxattr removexattr setxattr""",
    "a process's own memory: the memory limit bounds it": """
        brk get_mempolicy madvise map_shadow_stack membarrier memfd_create mincore mlock mlock2
        mlockall mmap mprotect mremap mseal msync munlock munlockall munmap pkey_alloc pkey_free
        pkey_mprotect""",
    "processes and threads: the PID namespace decides which exist": """
        arch_prctl execve execveat exit exit_group fork futex futex_requeue futex_wait futex_waitv
        futex_wake getcpu getpgid getpgrp getpid getppid getpriority getrlimit getrusage getsid
        gettid ioprio_get prctl restart_syscall rseq sched_get_priority_max sched_get_priority_min
        sched_getaffinity sched_getattr sched_getparam sched_getscheduler sched_rr_get_interval
        sched_yield set_robust_list set_tid_address setpgid setrlimit setsid times vfork wait4
        waitid""",
    "signals: likewise": """
        kill pause rt_sigaction rt_sigpending rt_sigprocmask rt_sigqueueinfo rt_sigreturn
        rt_sigsuspend rt_sigtimedwait rt_tgsigqueueinfo sigaltstack signalfd signalfd4 tgkill
        tkill""",
    "ids: only the room's root can change them, within the room's range": """
        capget capset getegid geteuid getgid getgroups getresgid getresuid getuid setfsgid setfsuid
        setgid setgroups setregid setresgid setresuid setreuid setuid""",
    "reading the time, and waiting": """
        alarm clock_getres clock_gettime clock_nanosleep getitimer gettimeofday nanosleep setitimer
        time timer_create timer_delete timer_getoverrun timer_gettime timer_settime timerfd_create
        timerfd_gettime timerfd_settime""",
    "event loops": """
        epoll_create epoll_create1 epoll_ctl epoll_pwait epoll_pwait2 epoll_wait eventfd eventfd2
        inotify_add_watch inotify_init inotify_init1 inotify_rm_watch poll ppoll pselect6 select""",
    "sockets: the network namespace has only loopback": """
        accept accept4 bind connect getpeername getsockname getsockopt listen recvfrom recvmmsg
        recvmsg sendmmsg sendmsg sendto setsockopt shutdown""",
    "System V and POSIX IPC, for databases: the IPC namespace is private": """
        mq_getsetattr mq_notify mq_open mq_timedreceive mq_timedsend mq_unlink msgctl msgget msgrcv
        msgsnd semctl semget semop semtimedop shmat shmctl shmdt shmget""",
    "facts about the machine": "getrandom sysinfo uname",
    "a program confining itself further": """
        landlock_add_rule landlock_create_ruleset landlock_restrict_self seccomp""",
}

# What a room has. A jail and the packer run only Sandroom's own tools, which need none of it.
_FOR_PROGRAMS = {
    "debuggers and process handles: the kernel checks the caller's rights over the process": """
        get_robust_list pidfd_open pidfd_send_signal process_vm_readv process_vm_writev""",
    "chroot: it needs the room's root, and the mount namespace holds nothing else": "chroot",
    "the state of the clock: to change it takes a capability on the host": "adjtimex clock_adjtime",
}

# Programs fall back to older calls on ENOSYS. A filter cannot read clone3's flags. The contexts of
# io_setup come from one pool for the whole host, and the watcher cannot see what memfd_secret and
# vmsplice hold.
_ABSENT = """
    clone3 pidfd_open pidfd_getfd pidfd_send_signal io_uring_setup io_uring_enter io_uring_register
    mbind set_mempolicy getxattrat setxattrat listxattrat removexattrat io_setup io_destroy
    io_submit io_cancel io_getevents io_pgetevents memfd_secret vmsplice cachestat statmount
    listmount name_to_handle_at process_mrelease remap_file_pages"""

# To build its own namespaces and root, and to start the processes that hold a room's memory. It
# then loads a far narrower filter of its own.
_FOR_RUNSC = "clone unshare setns mount umount2 pivot_root chroot ptrace sethostname pidfd_open"

_DENY, _UNSUPPORTED = fail(errno.EPERM), fail(errno.EOPNOTSUPP)
_NEW_NAMESPACES = 0x7E020000
_OWN_TABLES = 0x00040600  # CLONE_FS, CLONE_FILES and CLONE_SYSVSEM
_UNIX, _INET, _INET6, _NETLINK, _PACKET = 1, 2, 10, 16, 17
_DATAGRAM, _RAW, _ICMP, _ICMP6, _SOCK_DIAG = 2, 3, 1, 58, 4
_ATTACH, _SEIZE, _TRACE_EXIT = 16, 0x4206, 0x40
_SET_OPTIONS = (0x4200, 21)  # x86 still takes the request's old number
_TIOCSTI, _TIOCLINUX, _TIOCSETD = 0x5412, 0x541C, 0x5423
_PUNCH_HOLE, _COLLAPSE_RANGE = 0x3, 0x8
# FS_IOC_RESVSP, FS_IOC_RESVSP64 and FS_IOC_ZERO_RANGE are fallocate by other names. With
# FS_IOC_FSSETXATTR, a write of one byte on XFS could take a gigabyte.
_PREALLOCATING = (0x40305828, 0x4030582A, 0x40305839, 0x401C5820)


def _only(*cases: tuple[Argument, ...], otherwise: int = _DENY) -> Rule:
    return Rule(otherwise, tuple((case, ALLOW) for case in cases))


def _except(*cases: tuple[Argument, ...]) -> Rule:
    return Rule(ALLOW, tuple((case, _DENY) for case in cases))


_CONDITIONAL = {
    # A nested namespace would hand out capabilities, and the kernel code behind them.
    "clone": _only((Argument(0, 0, _NEW_NAMESPACES),)),
    "unshare": _only((Argument(0, 0, ~_OWN_TABLES & 0xFFFFFFFF),)),
    # Unix, TCP, UDP and the list of interfaces. Other families and protocols load rare modules.
    "socket": _only(
        (Argument(0, _UNIX),),
        (Argument(0, _NETLINK), Argument(2, 0)),
        *(
            (Argument(0, family), Argument(1, kind, 0xF), Argument(2, protocol))
            for family in (_INET, _INET6)
            for kind, protocol in ((1, 0), (1, 6), (2, 0), (2, 17))
        ),
        otherwise=fail(errno.EAFNOSUPPORT),
    ),
    "socketpair": _only((Argument(0, _UNIX),), otherwise=fail(errno.EAFNOSUPPORT)),
    # Typing into a terminal, and loading line disciplines.
    "ioctl": _except(*((Argument(1, request),) for request in (_TIOCSTI, _TIOCLINUX, _TIOCSETD))),
    # Asking; and another machine or version in uname, or no address randomisation, for itself.
    "personality": _only((Argument(0, 0xFFFFFFFF),), (Argument(0, 0, ~0x60008 & 0xFFFFFFFF),)),
    # With one id for the whole room, these could starve roomd, which is PID 1.
    **dict.fromkeys(
        ("prlimit64", "sched_setaffinity", "sched_setattr", "sched_setparam", "sched_setscheduler"),
        _except((Argument(0, 1),)),
    ),
    "setpriority": _except((Argument(1, 1),), (Argument(0, 2),)),  # PID 1, or a whole user
    "ioprio_set": _except((Argument(1, 1),), (Argument(0, 3),)),
}

# roomd decides on these calls: see guest/roomd/debuggers.c. They fail where it cannot listen.
EXIT_STOPS = tuple(
    ((Argument(0, request), Argument(3, _TRACE_EXIT, _TRACE_EXIT)), NOTIFY)
    for request in (*_SET_OPTIONS, _SEIZE)
)
_PING = (
    (Argument(0, family), Argument(1, kind, 0xF), Argument(2, protocol))
    for family, protocol in ((_INET, _ICMP), (_INET6, _ICMP6))
    for kind in (_DATAGRAM, _RAW)
)
_LIST_OF_SOCKETS = (Argument(0, _NETLINK), Argument(2, _SOCK_DIAG))
_CONDITIONAL_FOR_PROGRAMS = {
    "ptrace": Rule(ALLOW, EXIT_STOPS),
    "socket": _CONDITIONAL["socket"]._replace(
        cases=_CONDITIONAL["socket"].cases + _only(*_PING, _LIST_OF_SOCKETS).cases
    ),
}
# A template sees the launchers of its rooms, which see the host's files. So it gets no hold on any
# process but a child that offers one. What it forks into a room keeps this filter.
_FOR_TEMPLATE = {
    "setns": Rule(ALLOW),
    "ptrace": _except((Argument(0, _ATTACH),), (Argument(0, _SEIZE),)),
    **dict.fromkeys(
        ("pidfd_open", "process_vm_readv", "process_vm_writev"), Rule(fail(errno.ENOSYS))
    ),
}

_MODE_POSITIONS = {
    **dict.fromkeys(("chmod", "fchmod", "creat", "mknod"), 1),
    **dict.fromkeys(("fchmodat", "fchmodat2", "open", "mknodat"), 2),
    "openat": 3,
}
_NO_SETUID_FILES = {
    name: _only((Argument(position, 0, 0o6000),)) for name, position in _MODE_POSITIONS.items()
} | {"openat2": Rule(fail(errno.ENOSYS))}
# A template keeps CAP_SETFCAP in its rooms, and a filter cannot read an attribute's name.
_NO_ATTRIBUTES = dict.fromkeys(("setxattr", "lsetxattr", "fsetxattr"), Rule(_UNSUPPORTED))

# These take space far faster than a poll could notice. The C library's posix_fallocate then writes.
_NO_PREALLOCATION = {
    "fallocate": _only(
        (Argument(1, _PUNCH_HOLE),), (Argument(1, _COLLAPSE_RANGE),), otherwise=_UNSUPPORTED
    ),
    "ioctl": Rule(
        ALLOW,
        (
            *_CONDITIONAL["ioctl"].cases,
            *(((Argument(1, request),), _UNSUPPORTED) for request in _PREALLOCATING),
        ),
    ),
}


def room_rules(
    numbers: Mapping[str, int],
    *,
    writes_to_host: bool = False,
    enters_rooms: bool = False,
    runs_programs: bool = True,
    is_runsc: bool = False,
    is_pinned: bool = False,
    has_soft_quota: bool = False,
    sends_frames: bool = False,
) -> dict[int, Rule]:
    """Returns the seccomp rule for each system call number.

    `writes_to_host` forbids set-id files, which would run as the host's user later.
    `enters_rooms` is for a template, and `is_pinned` for a room that may not choose its cores.
    `runs_programs` is false for a jail and for the packer. `sends_frames` is for a runsc on a
    private network, whose own network stack writes to the jail's interfaces.
    """
    rules = dict.fromkeys(numbers, Rule(_DENY))
    rules |= dict.fromkeys(" ".join(_ALLOWED.values()).split(), Rule(ALLOW))
    rules |= dict.fromkeys(_ABSENT.split(), Rule(fail(errno.ENOSYS)))
    rules |= _CONDITIONAL
    if runs_programs:
        rules |= dict.fromkeys(" ".join(_FOR_PROGRAMS.values()).split(), Rule(ALLOW))
        rules |= _CONDITIONAL_FOR_PROGRAMS
    if is_runsc:
        rules |= dict.fromkeys(_FOR_RUNSC.split(), Rule(ALLOW))
    if sends_frames:
        packets = _only((Argument(0, _PACKET),)).cases
        rules["socket"] = rules["socket"]._replace(cases=rules["socket"].cases + packets)
    if writes_to_host:
        rules |= _NO_SETUID_FILES
    if has_soft_quota:
        rules |= _NO_PREALLOCATION
    if is_pinned:  # it succeeds and changes nothing, as asking for more than a cpuset has does
        rules["sched_setaffinity"] = Rule(fail(0), (((Argument(0, 1),), _DENY),))
    if enters_rooms:
        rules |= _FOR_TEMPLATE
    if enters_rooms and writes_to_host:
        rules |= _NO_ATTRIBUTES
    return {numbers[name]: rule for name, rule in rules.items() if name in numbers}

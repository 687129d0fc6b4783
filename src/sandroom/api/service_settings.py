"""Which capabilities, resource limits and sysctls a service may ask for."""

import re
from collections.abc import Iterable, Iterator, Mapping

# What a room's root has, and so all that cap_add can keep. It is Docker's default but for MKNOD.
_GRANTED = """
    AUDIT_WRITE CHOWN DAC_OVERRIDE FOWNER FSETID KILL NET_BIND_SERVICE NET_RAW SETFCAP SETGID
    SETPCAP SETUID SYS_CHROOT"""
_OTHERS = """
    ALL AUDIT_CONTROL AUDIT_READ BLOCK_SUSPEND BPF CHECKPOINT_RESTORE DAC_READ_SEARCH IPC_LOCK
    IPC_OWNER LEASE LINUX_IMMUTABLE MAC_ADMIN MAC_OVERRIDE MKNOD NET_ADMIN NET_BROADCAST PERFMON
    SYSLOG SYS_ADMIN SYS_BOOT SYS_MODULE SYS_NICE SYS_PACCT SYS_PTRACE SYS_RAWIO SYS_RESOURCE
    SYS_TIME SYS_TTY_CONFIG WAKE_ALARM"""
GRANTED_CAPABILITIES = frozenset(_GRANTED.split())
_ALL_CAPABILITIES = GRANTED_CAPABILITIES | frozenset(_OTHERS.split())
# roomd marks process trees with fsize, locks, rss and rttime. gVisor cannot set the remaining ones.
ULIMITS = ("as", "core", "cpu", "data", "memlock", "nofile", "nproc", "stack")
# These change only the room's own sockets. Forwarding and routing keep networks apart, so stay out.
SYSCTLS = (
    "net.core.somaxconn",
    "net.ipv4.ip_local_port_range",
    "net.ipv4.ip_unprivileged_port_start",
    "net.ipv4.tcp_fin_timeout",
    "net.ipv4.tcp_keepalive_intvl",
    "net.ipv4.tcp_keepalive_probes",
    "net.ipv4.tcp_keepalive_time",
    "net.ipv4.tcp_max_syn_backlog",
    "net.ipv4.tcp_syncookies",
    "net.ipv4.tcp_tw_reuse",
)


def dropped_capabilities(cap_drop: Iterable[str], cap_add: Iterable[str]) -> frozenset[str]:
    """As in Docker, a capability that is in both lists is kept."""
    named = frozenset(cap_drop)
    dropped = GRANTED_CAPABILITIES if "ALL" in named else GRANTED_CAPABILITIES & named
    return dropped - frozenset(cap_add)


def find_refusals(
    cap_add: Iterable[str],
    cap_drop: Iterable[str],
    ulimits: Iterable[str],
    sysctls: Mapping[str, str],
) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yields the keys of each setting that no room can have, and the reason."""
    for name in cap_add:
        if name not in GRANTED_CAPABILITIES:
            yield ("cap_add",), f"{name} is a privilege that a room's root cannot be given."
    for name in cap_drop:
        if name not in _ALL_CAPABILITIES:
            yield ("cap_drop",), f"There is no capability {name}."
    for name in ulimits:
        if name not in ULIMITS:
            yield ("ulimits", name), f"A room can set only {', '.join(ULIMITS)}."
    for name, value in sysctls.items():
        if name not in SYSCTLS:
            yield ("sysctls", name), f"A room can set only {', '.join(SYSCTLS)}."
        elif not re.fullmatch(r"[0-9]{1,10}([ \t]{1,8}[0-9]{1,10})?", value):
            yield ("sysctls", name), "The value must be a number, or two for a range."

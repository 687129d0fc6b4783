"""Builds the kernel messages that send a room's outgoing TCP to one listener. Does no I/O.

The room keeps its loopback as its only interface. It gets a default route through that, and a NAT
rule that redirects each connection to a foreign address. The listener learns the address from
SO_ORIGINAL_DST. None of this enforces anything: without it, the room has no route at all.

The results are steps for guest/launcher and guest/boot, so no `ip` or `nft` program is needed.
"""

import socket
import struct
from typing import Literal

IpVersion = Literal[4, 6]
Steps = list[object]

# Without an address besides 127.0.0.1, getaddrinfo with AI_ADDRCONFIG finds no IPv4 address.
OWN_ADDRESS = "198.18.0.1"
PORTS: dict[IpVersion, int] = {4: 31282, 6: 31283}  # of the listener, on 127.0.0.1 or ::1

_OWN = socket.inet_aton(OWN_ADDRESS)
_FAMILIES = {4: socket.AF_INET, 6: socket.AF_INET6}
_LOOPBACK = struct.pack("=I", 1)  # its interface index
_TCP = bytes([socket.IPPROTO_TCP])

# From linux/netlink.h and linux/rtnetlink.h.
_NETLINK_ROUTE, _NETLINK_NETFILTER = 0, 12
_REQUEST, _REPLACE, _CREATE, _APPEND = 0x1, 0x100, 0x400, 0x800
_NESTED = 0x8000
_NEW_ADDRESS, _IFA_ADDRESS, _IFA_LOCAL = 20, 1, 2
_NEW_ROUTE, _RTA_OIF, _RTA_PREFSRC = 24, 4, 7
_MAIN_TABLE, _STATIC, _LINK_SCOPE, _UNICAST, _LOCAL = 254, 4, 253, 1, 2

# From linux/netfilter/nf_tables.h. Each attribute's number is given where it is used.
_NFTABLES, _BATCH_BEGIN, _BATCH_END = 10, 16, 17
_NEW_TABLE, _NEW_CHAIN, _NEW_RULE = 0, 3, 6
_RAW_PRIORITY, _NAT_PRIORITY = -300, -100
_VERDICT_REGISTER, _REGISTER = 0, 1
_META_OIF, _META_L4PROTO = 5, 16
_NETWORK_HEADER, _TRANSPORT_HEADER = 1, 2
_DROP, _ACCEPT = 0, 1
_TABLE = "sandroom"

# From linux/netfilter_ipv4/ip_tables.h.
_PREROUTING, _INPUT, _FORWARD, _OUTPUT, _POSTROUTING = range(5)
_HOOKS = {
    "nat": (_PREROUTING, _INPUT, _OUTPUT, _POSTROUTING),
    "filter": (_INPUT, _FORWARD, _OUTPUT),
}
_PORT_IS_SPECIFIED = 2


def _attributes(values: dict[int, "bytes | str | int | list[bytes]"]) -> bytes:
    """Encodes netlink attributes. A number is big-endian, as in nftables, and a list is nested."""
    encoded = b""
    for kind, value in values.items():
        if isinstance(value, list):
            kind, value = kind | _NESTED, b"".join(value)
        elif isinstance(value, str):
            value = value.encode() + b"\0"
        elif isinstance(value, int):
            value = struct.pack("!i", value)
        encoded += struct.pack("=HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)
    return encoded


def _message(kind: int, flags: int, body: bytes) -> bytes:
    return struct.pack("=IHHII", 16 + len(body), kind, _REQUEST | flags, 0, 0) + body


def _address(prefix_length: int) -> bytes:
    head = bytes([socket.AF_INET, prefix_length, 0, 0]) + _LOOPBACK
    body = head + _attributes({_IFA_LOCAL: _OWN, _IFA_ADDRESS: _OWN})
    return _message(_NEW_ADDRESS, _CREATE | _REPLACE, body)


def _default_route(version: IpVersion) -> bytes:
    # IPv6 takes any other type of route through the loopback to mean "unreachable".
    kind = _UNICAST if version == 4 else _LOCAL
    head = struct.pack(
        "8BI", _FAMILIES[version], 0, 0, 0, _MAIN_TABLE, _STATIC, _LINK_SCOPE, kind, 0
    )
    source = _attributes({_RTA_PREFSRC: _OWN}) if version == 4 else b""
    body = head + _attributes({_RTA_OIF: _LOOPBACK}) + source
    return _message(_NEW_ROUTE, _CREATE | _REPLACE, body)


def _expression(name: str, data: bytes = b"") -> bytes:
    return _attributes({1: [_attributes({1: name, 2: [data]})]})


def _compare(value: bytes, *, equal: bool = True) -> bytes:
    data = _attributes({1: _REGISTER, 2: 0 if equal else 1, 3: [_attributes({1: value})]})
    return _expression("cmp", data)


def _meta_is(key: int, value: bytes, *, equal: bool = True) -> bytes:
    return _expression("meta", _attributes({1: _REGISTER, 2: key})) + _compare(value, equal=equal)


def _header_has(header: int, offset: int, value: bytes) -> bytes:
    load = _attributes({1: _REGISTER, 2: header, 3: offset, 4: len(value)})
    return _expression("payload", load) + _compare(value)


def _verdict(code: int) -> bytes:
    verdict = _attributes({2: [_attributes({1: code})]})
    return _expression("immediate", _attributes({1: _VERDICT_REGISTER, 2: [verdict]}))


def _redirect_to(port: bytes) -> bytes:
    load = _expression("immediate", _attributes({1: _REGISTER, 2: [_attributes({1: port})]}))
    return load + _expression("redir", _attributes({1: _REGISTER}))


def _chains(version: IpVersion) -> dict[tuple[str, int], list[bytes]]:
    """Gives the rules of each output chain, by its type and priority."""
    port = struct.pack("!H", PORTS[version])
    is_tcp, is_on_loopback = _meta_is(_META_L4PROTO, _TCP), _meta_is(_META_OIF, _LOOPBACK)
    if version == 4:
        own = [_header_has(_NETWORK_HEADER, 16, prefix) for prefix in (b"\x7f", _OWN)]
    else:
        own = [_header_has(_NETWORK_HEADER, 24, socket.inet_pton(socket.AF_INET6, "::1"))]
    return {
        ("filter", _RAW_PRIORITY): [
            # The listener's replies have to be tracked, to get their foreign address back.
            is_tcp + _header_has(_TRANSPORT_HEADER, 0, port) + _verdict(_ACCEPT),
            # The room's traffic with itself is not tracked, and so is never redirected.
            *(is_own + _expression("notrack") + _verdict(_ACCEPT) for is_own in own),
            # The sender of any other UDP or ICMP packet gets EPERM, and need not time out.
            is_on_loopback + _meta_is(_META_L4PROTO, _TCP, equal=False) + _verdict(_DROP),
        ],
        ("nat", _NAT_PRIORITY): [is_on_loopback + is_tcp + _redirect_to(port)],
    }


def _nftables(version: IpVersion) -> bytes:
    def command(kind: int, attributes: bytes) -> bytes:
        head = bytes([_FAMILIES[version], 0, 0, 0])
        return _message(_NFTABLES << 8 | kind, _CREATE | _APPEND, head + attributes)

    batch = command(_NEW_TABLE, _attributes({1: _TABLE}))
    for (kind, priority), rules in _chains(version).items():
        hook = _attributes({1: _OUTPUT, 2: priority})
        batch += command(_NEW_CHAIN, _attributes({1: _TABLE, 3: kind, 4: [hook], 7: kind}))
        for rule in rules:
            batch += command(_NEW_RULE, _attributes({1: _TABLE, 2: kind, 4: [rule]}))
    subsystem = struct.pack("!HH", 0, _NFTABLES)
    return _message(_BATCH_BEGIN, 0, subsystem) + batch + _message(_BATCH_END, 0, subsystem)


def linux_steps(version: IpVersion) -> Steps:
    """Lists the steps for a Linux kernel. The route comes last, so that it never lacks the rule."""
    routing = (_address(32) if version == 4 else b"") + _default_route(version)
    rules: Steps = ["netlink", _NETLINK_NETFILTER, _nftables(version).hex()]
    return [*rules, "netlink", _NETLINK_ROUTE, routing.hex()]


def _entry(target: str, data: bytes, to: bytes = b"", protocol: int = 0) -> bytes:
    """Encodes an ipt_entry for the addresses that begin with `to`."""
    match = struct.pack("=4x4s4x4s64xH2x", to, b"\xff" * len(to), protocol)
    data += bytes(-len(data) % 8)
    action = struct.pack("=H30s", 32 + len(data), target.encode()) + data
    return match + struct.pack("=4xHH20x", 112, 112 + len(action)) + action


def _standard_entry(verdict: int, to: bytes = b"", protocol: int = 0) -> bytes:
    return _entry("", struct.pack("=i", -verdict - 1), to, protocol)


def _iptables(name: str, foreign: bytes) -> bytes:
    """Encodes a whole table as an ipt_replace. `foreign` is its rule for output to other hosts."""
    output = [_standard_entry(_ACCEPT, b"\x7f"), _standard_entry(_ACCEPT, _OWN), foreign]
    entries: list[bytes] = []
    starts, policies = [0] * 5, [0] * 5
    for hook in _HOOKS[name]:
        starts[hook] = sum(map(len, entries))
        entries += output if hook == _OUTPUT else []
        policies[hook] = sum(map(len, entries))
        entries.append(_standard_entry(_ACCEPT))
    entries.append(_entry("ERROR", struct.pack("30s", b"ERROR")))
    table, hooks = b"".join(entries), sum(1 << hook for hook in _HOOKS[name])
    sizes = hooks, len(entries), len(table)
    return struct.pack("=32s13I12x", name.encode(), *sizes, *starts, *policies) + table


def netstack_route_steps() -> Steps:
    """Lists the steps that give gVisor's netstack a default route: an address with no prefix."""
    return ["netlink", _NETLINK_ROUTE, _address(0).hex()]


def netstack_steps() -> Steps:
    """Lists the steps for gVisor's netstack, which has iptables in place of nftables."""
    ports = struct.pack("=II8x", 1, _PORT_IS_SPECIFIED) + struct.pack("!HH", PORTS[4], PORTS[4])
    nat = _iptables("nat", _entry("REDIRECT", ports, protocol=socket.IPPROTO_TCP))
    # There every address on the route is the room's own, and would answer a ping.
    no_ping = _iptables("filter", _standard_entry(_DROP, protocol=socket.IPPROTO_ICMP))
    return ["iptables", nat.hex(), "iptables", no_ping.hex(), *netstack_route_steps()]

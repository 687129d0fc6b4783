"""Builds the kernel messages that send a room's outgoing TCP to one listener. Does no I/O.

The room gets a default route through its loopback, and a NAT rule that redirects each connection
to a foreign address. The listener learns the address from SO_ORIGINAL_DST. None of this enforces
anything: without it, the room has no route but those of its private networks.

`private` is always the room's addresses on those networks, whose traffic is left alone.
"""

import socket
import struct
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv4Interface, IPv4Network
from typing import Literal

from sandroom.linux import netlink
from sandroom.linux.netlink import Steps, attributes, message

IpVersion = Literal[4, 6]
Private = Sequence[IPv4Interface]

# Without an address besides 127.0.0.1, getaddrinfo with AI_ADDRCONFIG finds no IPv4 address.
OWN_ADDRESS = "198.18.0.1"
PORTS: dict[IpVersion, int] = {4: 31282, 6: 31283}  # of the listener, on 127.0.0.1 or ::1

_OWN = IPv4Address(OWN_ADDRESS)
_FAMILIES = {4: socket.AF_INET, 6: socket.AF_INET6}
_LOOPBACK, _NETSTACK_ETH0 = 1, 2  # their interface indexes
_TCP = bytes([socket.IPPROTO_TCP])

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
_ANYWHERE = IPv4Network("0.0.0.0/0")


def _expression(name: str, data: bytes = b"") -> bytes:
    return attributes({1: [attributes({1: name, 2: [data]})]})


def _compare(value: bytes, *, equal: bool = True) -> bytes:
    data = attributes({1: _REGISTER, 2: 0 if equal else 1, 3: [attributes({1: value})]})
    return _expression("cmp", data)


def _meta_is(key: int, value: bytes, *, equal: bool = True) -> bytes:
    return _expression("meta", attributes({1: _REGISTER, 2: key})) + _compare(value, equal=equal)


def _header_has(header: int, offset: int, value: bytes) -> bytes:
    load = attributes({1: _REGISTER, 2: header, 3: offset, 4: len(value)})
    return _expression("payload", load) + _compare(value)


def _verdict(code: int) -> bytes:
    verdict = attributes({2: [attributes({1: code})]})
    return _expression("immediate", attributes({1: _VERDICT_REGISTER, 2: [verdict]}))


def _redirect_to(port: bytes) -> bytes:
    load = _expression("immediate", attributes({1: _REGISTER, 2: [attributes({1: port})]}))
    return load + _expression("redir", attributes({1: _REGISTER}))


def _chains(version: IpVersion, private: Private) -> dict[tuple[str, int], list[bytes]]:
    """Gives the rules of each output chain, by its type and priority."""
    port = struct.pack("!H", PORTS[version])
    is_tcp = _meta_is(_META_L4PROTO, _TCP)
    is_on_loopback = _meta_is(_META_OIF, netlink.native(_LOOPBACK))
    if version == 4:
        prefixes = [b"\x7f", _OWN.packed, *(address.packed for address in private)]
        own = [_header_has(_NETWORK_HEADER, 16, prefix) for prefix in prefixes]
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


def _nftables(version: IpVersion, private: Private) -> bytes:
    def command(kind: int, attributes: bytes) -> bytes:
        head = bytes([_FAMILIES[version], 0, 0, 0])
        return message(_NFTABLES << 8 | kind, netlink.CREATE | netlink.APPEND, head + attributes)

    batch = command(_NEW_TABLE, attributes({1: _TABLE}))
    for (kind, priority), rules in _chains(version, private).items():
        hook = attributes({1: _OUTPUT, 2: priority})
        batch += command(_NEW_CHAIN, attributes({1: _TABLE, 3: kind, 4: [hook], 7: kind}))
        for rule in rules:
            batch += command(_NEW_RULE, attributes({1: _TABLE, 2: kind, 4: [rule]}))
    subsystem = struct.pack("!HH", 0, _NFTABLES)
    return message(_BATCH_BEGIN, 0, subsystem) + batch + message(_BATCH_END, 0, subsystem)


def linux_steps(version: IpVersion, private: Private = ()) -> Steps:
    """Lists the steps for a Linux kernel. The route comes last, so that it never lacks the rule."""
    if version == 4:
        # Programs learn the address to tell their peers from the source of the default route.
        source = private[0].ip if private else _OWN
        routing = netlink.add_address(_LOOPBACK, IPv4Interface(_OWN))
        routing += netlink.add_default_route(_LOOPBACK, source=source)
    else:  # IPv6 takes any other type of route through the loopback to mean "unreachable"
        routing = netlink.add_default_route(_LOOPBACK, socket.AF_INET6, netlink.LOCAL)
    rules = netlink.step(_nftables(version, private), protocol=netlink.NETFILTER)
    return rules + netlink.step(routing)


def _entry(target: str, data: bytes, to: IPv4Network = _ANYWHERE, protocol: int = 0) -> bytes:
    """Encodes an ipt_entry."""
    match = struct.pack("=4x4s4x4s64xH2x", to.network_address.packed, to.netmask.packed, protocol)
    data += bytes(-len(data) % 8)
    action = struct.pack("=H30s", 32 + len(data), target.encode()) + data
    return match + struct.pack("=4xHH20x", 112, 112 + len(action)) + action


def _standard_entry(verdict: int, to: IPv4Network = _ANYWHERE, protocol: int = 0) -> bytes:
    return _entry("", struct.pack("=i", -verdict - 1), to, protocol)


def _iptables(name: str, foreign: bytes, private: Private) -> bytes:
    """Encodes a whole table as an ipt_replace. `foreign` is its rule for output to other hosts."""
    near = [IPv4Network("127.0.0.0/8"), IPv4Network(_OWN), *(each.network for each in private)]
    output = [*(_standard_entry(_ACCEPT, subnet) for subnet in near), foreign]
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


def netstack_route_steps(private: Private = (), index: int = 0) -> Steps:
    """Lists the steps that give gVisor's netstack a default route. `index` is that of eth0.

    With only a loopback, that takes an address with no prefix. But netstack would then take peers
    for the room itself. So on a network, the route leads to a gateway that does not exist.
    """
    if private:
        return netlink.step(netlink.add_default_route(index, gateway=private[0].network[1]))
    return netlink.step(netlink.add_address(_LOOPBACK, IPv4Interface((_OWN, 0))))


def netstack_steps(private: Private = ()) -> Steps:
    """Lists the steps for gVisor's netstack, which has iptables in place of nftables."""
    ports = struct.pack("=II8x", 1, _PORT_IS_SPECIFIED) + struct.pack("!HH", PORTS[4], PORTS[4])
    nat = _iptables("nat", _entry("REDIRECT", ports, protocol=socket.IPPROTO_TCP), private)
    # There every address on the route is the room's own, and would answer a ping.
    no_ping = _iptables("filter", _standard_entry(_DROP, protocol=socket.IPPROTO_ICMP), private)
    route = netstack_route_steps(private, _NETSTACK_ETH0)
    return ["iptables", nat.hex(), "iptables", no_ping.hex(), *route]

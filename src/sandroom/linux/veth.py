"""Builds the launcher's steps for a bridge, and the veth pairs that connect rooms to it. No I/O.

Each device is made in the namespace where it stays, since moving one takes tens of milliseconds.
We choose every index, so nothing has to be read back.
"""

import socket
import struct
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv4Interface

from sandroom.linux import netlink
from sandroom.linux.netlink import Steps, attributes, message, native

# Above the tunnels that some kernels put in each namespace. The two ends of a pair must differ in
# their index, or the kernel can take a second to notice that they are up.
_BRIDGE_INDEX = FIRST_INDEX = 100  # of eth0
FIRST_PORT = 1000

# From linux/if_link.h, linux/veth.h and linux/neighbour.h.
_NEW_LINK, _NEW_NEIGHBOUR = 16, 28
_ADDRESS, _NAME, _MASTER, _LINK_INFO, _NAMESPACE_FD = 1, 3, 10, 18, 28
_TRANSMIT_QUEUES, _RECEIVE_QUEUES = 31, 32
_KIND, _DATA, _PEER, _MULTICAST_SNOOPING = 1, 2, 1, 23
_UP, _NO_ARP = 0x01, 0x80
_STATIC, _PERMANENT = 0x40, 0x80  # the states of a neighbour
_IN_MASTER, _STICKY = 0x04, 0x40
_DESTINATION, _LINK_ADDRESS = 1, 2

# A new namespace copies these from the host's, where Docker or Kubernetes may have changed them.
SEPARATION = {
    "forwarding": 0,  # a room on two networks does not join them
    "proxy_arp": 0,
    "route_localnet": 0,  # no peer reaches the loopback, which has the room's proxy and resolver
    "accept_local": 0,
    "rp_filter": 1,  # a peer cannot pose as an address of another network, or of the outside
    "arp_ignore": 1,  # an interface does not answer for the room's other addresses
}


def _link(index: int, *, up: bool = False) -> bytes:
    return struct.pack("=4xiII", index, _UP * up, _UP * up)


def _hardware_address(address: IPv4Address) -> bytes:
    """It follows from the IP address, so what peers know stays true after a restore."""
    return b"\x02\x42" + address.packed


def _without_ipv6(has_ipv6: bool) -> Steps:
    """Keeps new interfaces from getting link-local addresses, as Docker does."""
    return ["write", "/proc/sys/net/ipv6/conf/default/disable_ipv6", 1] if has_ipv6 else []


def bridge_steps(has_ipv6: bool) -> Steps:
    """Lists the steps that make a bridge with no address, in a namespace that has nothing else."""
    info = attributes({_KIND: "bridge", _DATA: [attributes({_MULTICAST_SNOOPING: b"\0"})]})
    bridge = _link(_BRIDGE_INDEX, up=True) + attributes({_NAME: "bridge", _LINK_INFO: [info]})
    return _without_ipv6(has_ipv6) + netlink.step(message(_NEW_LINK, netlink.CREATE, bridge))


def separation_steps(has_ipv6: bool) -> Steps:
    """Lists the steps that prepare a room's namespace for its interfaces."""
    steps = _without_ipv6(has_ipv6)
    for name, value in SEPARATION.items():
        for scope in ("all", "default"):
            steps += ["write", f"/proc/sys/net/ipv4/conf/{scope}/{name}", value]
    return steps


def pair_steps(number: int, address: IPv4Address, namespace: int, port: int) -> Steps:
    """Lists the steps that make ethNUMBER, with its other end in the bridge's `namespace`."""
    # The default is a queue for each core, and each takes time to make and to delete.
    queues = attributes({_TRANSMIT_QUEUES: native(1), _RECEIVE_QUEUES: native(1)})
    peer = _link(port) + attributes({_NAME: f"port{port}", _NAMESPACE_FD: native(namespace)})
    info = attributes({_KIND: "veth", _DATA: [attributes({_PEER: peer + queues})]})
    own = attributes({_NAME: f"eth{number}", _ADDRESS: _hardware_address(address)})
    pair = _link(FIRST_INDEX + number, up=True) + own + queues + attributes({_LINK_INFO: [info]})
    return netlink.step(message(_NEW_LINK, netlink.CREATE, pair))


def address_steps(addresses: Sequence[IPv4Interface]) -> Steps:
    """Lists the steps that give eth0, eth1 and so on their addresses."""
    indexed = enumerate(addresses, FIRST_INDEX)
    return netlink.step(*(netlink.add_address(*each, broadcasts=True) for each in indexed))


def neighbour_steps(number: int, own: IPv4Interface, peers: Sequence[IPv4Address]) -> Steps:
    """Lists the steps that tell ethNUMBER every hardware address, and turn its ARP off.

    All namespaces share one ARP table, by default of 1,024 entries. A scan of a subnet, or a few
    hundred stacks, would fill it and cut the host off. Permanent entries do not count.
    """
    index = FIRST_INDEX + number
    known = {peer: _hardware_address(peer) for peer in peers if peer != own.ip}
    known[own.network.broadcast_address] = known[IPv4Address("255.255.255.255")] = b"\xff" * 6
    head = struct.pack("=B3xiH2x", socket.AF_INET, index, _PERMANENT)
    entries = (
        head + attributes({_DESTINATION: address.packed, _LINK_ADDRESS: hardware})
        for address, hardware in known.items()
    )
    return netlink.step(
        message(_NEW_LINK, 0, struct.pack("=4xiII", index, _NO_ARP, _NO_ARP)),
        *(message(_NEW_NEIGHBOUR, netlink.CREATE | netlink.REPLACE, each) for each in entries),
    )


def port_steps(port: int, address: IPv4Address) -> Steps:
    """Lists the steps that put a port on the bridge, and send it all frames for the address.

    The bridge is not left to learn that. During a restore, two instances have the same address,
    and the old one's namespace can outlive it by minutes, while its sockets close.
    """
    enslave = _link(port, up=True) + attributes({_MASTER: native(_BRIDGE_INDEX)})
    entry = struct.pack("=B3xiHBx", socket.AF_BRIDGE, port, _STATIC, _IN_MASTER | _STICKY)
    entry += attributes({_LINK_ADDRESS: _hardware_address(address)})
    return netlink.step(
        message(_NEW_LINK, 0, enslave),
        message(_NEW_NEIGHBOUR, netlink.CREATE | netlink.REPLACE, entry),
    )

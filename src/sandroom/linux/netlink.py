"""Encodes netlink messages, as steps for guest/launcher and guest/boot. Does no I/O.

So no `ip` or `nft` program is needed. The numbers are from linux/netlink.h and linux/rtnetlink.h.
"""

import socket
import struct
from ipaddress import IPv4Address, IPv4Interface

Steps = list[object]

ROUTE, NETFILTER = 0, 12  # the protocols
REPLACE, CREATE, APPEND = 0x100, 0x400, 0x800
UNICAST, LOCAL = 1, 2  # the types of route

_REQUEST = 0x1
_NESTED = 0x8000
_NEW_ADDRESS, _IFA_ADDRESS, _IFA_LOCAL, _IFA_BROADCAST = 20, 1, 2, 4
_NEW_ROUTE, _RTA_OIF, _RTA_GATEWAY, _RTA_PREFSRC = 24, 4, 5, 7
_MAIN_TABLE, _STATIC, _GLOBAL_SCOPE, _LINK_SCOPE = 254, 4, 0, 253


def native(number: int) -> bytes:
    """Encodes a number as the ROUTE protocol has it."""
    return struct.pack("=I", number)


def attributes(values: dict[int, "bytes | str | int | list[bytes]"]) -> bytes:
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


def message(kind: int, flags: int, body: bytes) -> bytes:
    return struct.pack("=IHHII", 16 + len(body), kind, _REQUEST | flags, 0, 0) + body


def step(*messages: bytes, protocol: int = ROUTE) -> Steps:
    return ["netlink", protocol, b"".join(messages).hex()]


def add_address(index: int, address: IPv4Interface, *, broadcasts: bool = False) -> bytes:
    """Gives an address to the interface with that index."""
    head = bytes([socket.AF_INET, address.network.prefixlen, 0, 0]) + native(index)
    body = head + attributes({_IFA_LOCAL: address.packed, _IFA_ADDRESS: address.packed})
    if broadcasts:
        body += attributes({_IFA_BROADCAST: address.network.broadcast_address.packed})
    return message(_NEW_ADDRESS, CREATE | REPLACE, body)


def add_default_route(
    index: int,
    family: int = socket.AF_INET,
    kind: int = UNICAST,
    *,
    source: IPv4Address | None = None,
    gateway: IPv4Address | None = None,
) -> bytes:
    """Routes all that has no other route through the interface with that index."""
    scope = _GLOBAL_SCOPE if gateway else _LINK_SCOPE
    body = struct.pack("8BI", family, 0, 0, 0, _MAIN_TABLE, _STATIC, scope, kind, 0)
    body += attributes({_RTA_OIF: native(index)})
    if source:
        body += attributes({_RTA_PREFSRC: source.packed})
    if gateway:
        body += attributes({_RTA_GATEWAY: gateway.packed})
    return message(_NEW_ROUTE, CREATE | REPLACE, body)

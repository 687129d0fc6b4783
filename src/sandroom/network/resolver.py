"""Answers a room's DNS lookups from its peers and rules, and maps answers back. No query leaves."""

import asyncio
import ipaddress
import socket
from collections.abc import Callable

from sandroom.api.rules import join_authority, normalise_host
from sandroom.network.egress import Egress
from sandroom.network.names import is_own_name, stands_for_a_name
from sandroom.network.policy import Destination, Refusal
from sandroom.network.requests import parse_destination

_LOOPBACK = socket.inet_aton("127.0.0.1")


def _address_for(egress: Egress, asked: str) -> bytes:
    try:
        name = normalise_host(asked)
    except ValueError:
        raise Refusal("That is not a host name.") from None
    if (peer := egress.find_peer(name)) is not None:
        return socket.inet_aton(peer) if peer else b""
    if is_own_name(name):
        return _LOOPBACK
    egress.policy.decide_name(name)
    return egress.addresses.address_of(name).to_bytes(4)


def answer_lookup(egress: Egress, name: bytes, answer: Callable[[bytes], None]) -> None:
    """Calls `answer` with the name's IPv4 address, or with b"" once any denial is recorded."""
    asked = name.decode("latin-1").encode("unicode_escape").decode()
    try:
        address = _address_for(egress, asked)
    except Refusal as refusal:
        delay = egress.audit.note_refusal(
            "network.denied", "lookup", asked.lower(), reason=refusal.reason, rule=refusal.rule
        )
        asyncio.get_running_loop().call_later(delay, answer, b"")
    else:
        answer(address)


def destination_of(egress: Egress, sockaddr: bytes) -> Destination:
    """Gives the name or the literal address that a room has dialled, or raises Refusal."""
    family, port = int.from_bytes(sockaddr[:2], "little"), int.from_bytes(sockaddr[2:4])
    packed = sockaddr[8:24] if family == socket.AF_INET6 else sockaddr[4:8]
    if family not in (socket.AF_INET, socket.AF_INET6) or len(packed) not in (4, 16):
        raise ConnectionResetError("The client has dialled the listener itself.")
    number = int.from_bytes(packed)
    host = egress.addresses.name_at(number) if len(packed) == 4 else None
    if not host and len(packed) == 4 and stands_for_a_name(number):
        raise Refusal(f"No name has the address {socket.inet_ntoa(packed)}. Look it up again.")
    return parse_destination(join_authority(host or str(ipaddress.ip_address(packed)), port))

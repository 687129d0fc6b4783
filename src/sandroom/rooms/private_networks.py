"""Plans private networks: which addresses rooms get, and which names lead to them. No I/O."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from ipaddress import IPv4Address, IPv4Interface, IPv4Network
from typing import NamedTuple

from sandroom.api.errors import InvalidRequestError
from sandroom.api.rules import normalise_host
from sandroom.linux.bridges import Bridge, Interface
from sandroom.linux.redirect import OWN_ADDRESS

MAX_NETWORKS = 32
_MAX_ENDPOINTS = 256  # each is a pair of the host's devices, which no limit of a room counts
_MAX_NAME_BYTES = 32 << 10  # they go into NO_PROXY, and Linux bounds a variable's length
# Docker's addresses are in 172.16.0.0/12, and some images' settings trust just that range.
_POOL = IPv4Network("172.29.0.0/16")
# This network, the loopback, the redirect's own address, multicast, and the addresses of names.
_RESERVED = [
    IPv4Network(subnet) for subnet in ("0.0.0.0/8", "127.0.0.0/8", OWN_ADDRESS, "224.0.0.0/3")
]


class Endpoint(NamedTuple):
    """What a room asks for on one network."""

    network: str
    names: Sequence[str] = ()
    address: str | None = None


class _Network:
    """One network's bridge, addresses and names."""

    def __init__(self, name: str, subnet: IPv4Network) -> None:
        self.name = name
        self.subnet = subnet
        self.bridge = Bridge()
        self.names: dict[str, list[IPv4Address]] = {}
        hosts = iter(subnet.hosts())
        self._taken = {next(hosts)}  # where Docker has the gateway. Here nothing answers.
        self._free = (address for address in hosts if address not in self._taken)

    def take(self, asked: str) -> IPv4Address:
        try:
            address = IPv4Address(asked)
        except ValueError:
            raise InvalidRequestError(f"{asked!r:.80} is not an IPv4 address.") from None
        if not self.subnet.network_address < address < self.subnet.broadcast_address:
            raise InvalidRequestError(
                f"The address {address} is not in the network {self.name}, which is {self.subnet}.",
                "Give the network a subnet that has it.",
            )
        if address in self._taken:
            raise InvalidRequestError(
                f"The address {address} is already in use on the network {self.name}.",
                "Choose another. A subnet's first address is reserved.",
            )
        self._taken.add(address)
        return address

    def take_any(self) -> IPv4Address:
        if not (address := next(self._free, None)):
            raise InvalidRequestError(
                f"The network {self.name} has no address left in {self.subnet}.",
                "Give it a larger subnet.",
            )
        return address


def _host_names(names: Sequence[str]) -> Iterator[str]:
    """Leaves out what no program would ask DNS for: a number, `localhost` or a malformed name."""
    for text in names:
        try:
            name = normalise_host(text)
        except ValueError:
            continue
        last_label = name.rpartition(".")[2]
        if not (last_label.isdigit() or last_label == "localhost" or ":" in name):
            yield name


class Member:
    """One room's place on its networks. It serves each instance that the room has."""

    def __init__(self, places: Sequence[tuple[_Network, IPv4Address]]) -> None:
        self._networks = [network for network, _ in places]
        self.interfaces = tuple(
            Interface(network.bridge, IPv4Interface((address, network.subnet.prefixlen)))
            for network, address in places
        )
        self.address = str(places[0][1])  # that of eth0

    @property
    def hosts(self) -> list[str]:
        """Lists the subnets, and then each name and address on them."""
        hosts = [str(network.subnet) for network in self._networks]
        for network in self._networks:
            for name, addresses in network.names.items():
                hosts += [name, *map(str, addresses)]
        return list(dict.fromkeys(hosts))

    def find_peer(self, host: str) -> str | None:
        """Gives the address to dial for a normalised name or address, if it is on a network.

        That is "" for a name whose rooms have all left. Such a name must not lead outside.
        """
        found = None
        for network in self._networks:
            for address in network.names.get(host, ()):
                if not network.bridge.has_left(address):
                    return str(address)
                found = ""
        is_address = host.rpartition(".")[2].isdigit() and ":" not in host
        if is_address and any(IPv4Address(host) in each.subnet for each in self._networks):
            return host
        return found


def _stated_subnet(name: str, text: str, others: Sequence[IPv4Network]) -> IPv4Network:
    try:
        subnet = IPv4Network(text)
    except ValueError:
        subnet = None
    if not subnet or subnet.prefixlen > 30:
        raise InvalidRequestError(
            f"The network {name} has the subnet {text!r:.80}, which cannot be used.",
            "Give an IPv4 subnet of at least four addresses, such as 10.5.0.0/24.",
        )
    for other in (*_RESERVED, *others):
        if subnet.overlaps(other):
            whose = "is reserved" if other in _RESERVED else "another network has"
            raise InvalidRequestError(
                f"The subnet {subnet} of the network {name} overlaps {other}, which {whose}.",
                "Choose another, such as 10.5.0.0/24.",
            )
    return subnet


def _subnets(asked: Mapping[str, str | None]) -> dict[str, IPv4Network]:
    if len(asked) > MAX_NETWORKS:
        raise InvalidRequestError(f"There are {len(asked)} networks; {MAX_NETWORKS} is the most.")
    stated: dict[str, IPv4Network] = {}
    for name, text in asked.items():
        if text:
            stated[name] = _stated_subnet(name, text, list(stated.values()))
    pools = (_POOL, IPv4Network("192.168.0.0/16"), IPv4Network("10.29.0.0/16"))
    candidates = itertools.chain.from_iterable(pool.subnets(new_prefix=24) for pool in pools)
    free = (each for each in candidates if not any(map(each.overlaps, stated.values())))
    subnets = {}
    for name in asked:
        if not (subnet := stated.get(name) or next(free, None)):
            raise InvalidRequestError(f"No subnet is left for the network {name}.", "Give it one.")
        subnets[name] = subnet
    return subnets


def _check_size(endpoints: Sequence[Endpoint]) -> None:
    if len(endpoints) > _MAX_ENDPOINTS:
        raise InvalidRequestError(
            f"The services need {len(endpoints)} interfaces; {_MAX_ENDPOINTS} is the most.",
            "Put them on fewer networks.",
        )
    if sum(len(name) + 1 for each in endpoints for name in each.names) > _MAX_NAME_BYTES:
        raise InvalidRequestError(
            f"The names on the networks take more than {_MAX_NAME_BYTES >> 10} KiB.",
            "Give the services fewer aliases.",
        )


def plan_networks(
    subnets: Mapping[str, str | None], rooms: Mapping[str, Sequence[Endpoint]]
) -> dict[str, Member]:
    """Gives a member for each room that has an endpoint, to be put in that room's record.

    `subnets` has each network's subnet, or None if any will do. Nothing needs to be closed, since
    a network exists only while a room is on it.
    """
    _check_size([endpoint for endpoints in rooms.values() for endpoint in endpoints])
    networks = {name: _Network(name, subnet) for name, subnet in _subnets(subnets).items()}
    stated = {
        (room, endpoint.network): networks[endpoint.network].take(endpoint.address)
        for room, endpoints in rooms.items()
        for endpoint in endpoints
        if endpoint.address
    }
    members = {}
    for room, endpoints in rooms.items():
        places = []
        for endpoint in endpoints:
            network = networks[endpoint.network]
            address = stated.get((room, endpoint.network)) or network.take_any()
            places.append((network, address))
            network.bridge.addresses.append(address)
            for name in dict.fromkeys(_host_names(endpoint.names)):
                network.names.setdefault(name, []).append(address)
        if places:
            members[room] = Member(places)
    return members

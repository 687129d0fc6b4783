"""Reads a project's networks, and a service's ports, hosts and places on networks."""

import re
from typing import Any

from sandroom.api.compose import ProjectNetwork, ServiceNetwork, ServicePort
from sandroom.sdk.compose import values
from sandroom.sdk.compose.nodes import Node
from sandroom.sdk.compose.problems import VALUE_COST, BadValue, Problems, Refused
from sandroom.sdk.compose.values import Table

DEFAULT, BRIDGE = "default", "bridge"  # networks that need no declaration
_MAX_PORTS = 128
_ANY_OR_LOOPBACK = ("", "0.0.0.0", "127.0.0.1", "::")


def _port_range(text: str) -> range:
    found = re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", text)
    if not found or not int(found[1]) <= int(found[2] or found[1]) <= 65535:
        raise BadValue(f"{text!r:.40} is not a port, or a range of ports.")
    return range(int(found[1]), int(found[2] or found[1]) + 1)


def _ports(node: Node, problems: Problems) -> list[ServicePort]:
    if isinstance(node.value, dict):
        table = Table(node, problems)
        keys = ("host_ip", "published", "target", "protocol")
        address, published, target, protocol = (table.take(k, values.text) or "" for k in keys)
        table.take_all(dict.fromkeys(("mode", "name", "app_protocol"), values.text))
        table.close()
    else:
        ports, _, protocol = values.text(node).partition("/")
        address, published, target = ["", "", *ports.rsplit(":", 2)][-3:]
    targets, on_host = _port_range(target), _port_range(published or "0")
    if not targets[0]:
        raise BadValue("A service cannot listen on port 0.")
    if published and len(on_host) != len(targets) > 1:
        raise BadValue("The two ranges of ports differ in length.")
    if protocol.lower() not in ("", "tcp"):
        raise Refused("Only TCP ports are published. Other services reach UDP ports without this.")
    if address.strip("[]") not in _ANY_OR_LOOPBACK:
        raise Refused("Ports are published only on 127.0.0.1.")
    if len(targets) > _MAX_PORTS:
        raise Refused(f"A service publishes at most {_MAX_PORTS} ports.")
    problems.spend(VALUE_COST * len(targets))
    return [
        ServicePort(target=port, published=(on_host[index] or None) if published else None)
        for index, port in enumerate(targets)
    ]


def _hosts(node: Node) -> list[tuple[str, str]]:
    line = values.text(node)
    name, separator, addresses = line.partition("=" if "=" in line else ":")
    if not separator:
        raise BadValue(f"{line!r:.80} is not NAME=ADDRESS.")
    return [(name, address.strip("[]")) for address in addresses.split(",")]


def _network_mode(node: Node) -> str:
    mode = values.text(node)
    if mode == "host" or mode.startswith(("service:", "container:")):
        raise Refused("A room cannot share the host's network, or another room's.")
    return mode and values.one_of("none", BRIDGE, DEFAULT)(node)


def _optional_name(node: Node) -> str:
    return values.text(node) and values.host_name(node)


def read_networking(service: Table) -> dict[str, Any]:
    """Gives the fields of a Service that have to do with networks."""
    names = service.take_all(dict.fromkeys(("container_name", "hostname"), _optional_name))

    def read_place(_: str, node: Node) -> ServiceNetwork | None:
        table = Table(node, service.problems)
        stated = [*table.each("aliases", values.host_name), *filter(None, names.values())]
        aliases = tuple(dict.fromkeys(stated))
        address = table.take("ipv4_address", values.text)
        return table.make(ServiceNetwork, {"aliases": aliases, "ipv4_address": address})

    networks = service.mapping("networks", read_place)
    mode = service.take("network_mode", _network_mode)
    if mode and networks:
        place = service.node.value["network_mode"].place
        service.problems.add(place, "A service has either network_mode or networks.")
    elif mode != "none" and not networks:
        name = BRIDGE if mode else DEFAULT
        networks = {name: read_place(name, service.node.holding(None)) or ServiceNetwork()}
    service.take("expose", values.texts)  # every port is open to the network, as in Docker
    ports = service.each("ports", lambda node: _ports(node, service.problems))
    hosts = service.each("extra_hosts", _hosts)
    return {
        "hostname": names["hostname"],
        "networks": networks,
        "ports": tuple(dict.fromkeys(port for listed in ports for port in listed)),
        "extra_hosts": tuple(dict.fromkeys(host for listed in hosts for host in listed)),
    }


def read_network(table: Table) -> ProjectNetwork:
    def read_subnet(node: Node) -> str | None:
        pool = Table(node, table.problems)
        subnet = pool.take("subnet", values.text)
        pool.close()
        return subnet

    table.take("driver", values.one_of(BRIDGE))
    table.take("enable_ipv4", values.one_of("true"))
    ipam = table.table("ipam")
    ipam.take("driver", values.one_of(DEFAULT))
    subnets = list(dict.fromkeys(filter(None, ipam.each("config", read_subnet))))
    ipam.close()
    if len(subnets) > 1:
        table.problems.refuse(ipam.node.place, "A network has one subnet, of IPv4.")
    internal = table.take("internal", values.boolean)
    table.close()
    return ProjectNetwork(internal=bool(internal), subnet=subnets[0] if subnets else "")

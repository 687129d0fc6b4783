"""Lays one compose file, or one service, over another, by Compose's rules."""

from collections.abc import Callable

from sandroom.sdk.compose import values
from sandroom.sdk.compose.nodes import RESET, Node
from sandroom.sdk.compose.problems import VALUE_COST, Problems

# Each of these starts within a service.
_REPLACED = {("command",), ("entrypoint",), ("healthcheck", "test")}
_WITH_REPLACED_ENTRIES = {("environment",), ("labels",), ("build", "args"), ("ulimits",)}


def _keyed(node: Node, entry: Callable[[Node], tuple[str, Node]], problems: Problems) -> Node:
    if not isinstance(node.value, list):
        return node
    found = {}
    for item in node.value:
        if item.tag != RESET:
            with problems.at(item.place):
                name, value = entry(item)
                found[name] = value
    return node.holding(found)


def _assignment(item: Node) -> tuple[str, Node]:
    name, has_value, value = values.text(item).partition("=")
    return name, item.child(name, value if has_value else None)


def _network(item: Node) -> tuple[str, Node]:
    return values.text(item), item.child(values.text(item), None)


def _dependency(item: Node) -> tuple[str, Node]:
    name, node = _network(item)
    stated = {"condition": "service_started", "required": True}
    return name, node.holding({key: node.child(key, value) for key, value in stated.items()})


def _host_list(node: Node, problems: Problems) -> Node:
    if not isinstance(node.value, dict):
        return node
    hosts = []
    for name, addresses in node.value.items():
        for address in addresses.value if isinstance(addresses.value, list) else [addresses]:
            if address.tag != RESET:
                with problems.at(address.place):
                    hosts.append(address.holding(f"{name}={values.text(address)}"))
    return node.holding(hosts)


def _long_form(key: str, node: Node, problems: Problems) -> Node:
    is_text = isinstance(node.value, str)
    match key:
        case "environment" | "labels" | "sysctls" | "args":
            return _keyed(node, _assignment, problems)
        case "networks":
            return _keyed(node, _network, problems)
        case "depends_on":
            return _keyed(node, _dependency, problems)
        case "extra_hosts":
            return _host_list(node, problems)
        case "env_file" | "tmpfs" if is_text:
            return node.holding([node._replace(tag="")])
        case "extends" if is_text:
            return node.holding({"service": node.child("service", node.value)})
        case "build" if is_text:
            return node.holding({"context": node.child("context", node.value)})
        case "build":
            return in_long_form(node, problems)
    return node


def in_long_form(service: Node, problems: Problems) -> Node:
    """Gives each key that can be written in two ways the one form in which it is merged."""
    if not isinstance(service.value, dict):
        return service
    return service.holding({k: _long_form(k, v, problems) for k, v in service.value.items()})


def merge(base: Node, over: Node, problems: Problems, keys: tuple[str, ...] = ()) -> Node:
    """Merges mappings, and joins lists. Where items clash, whoever reads the list takes the last.

    The tags of `over` stay, since they also apply to the files before this one.
    """
    within = keys[2:] if keys[:1] == ("services",) else ()
    if over.tag or within in _REPLACED or within[:-1] in _WITH_REPLACED_ENTRIES:
        return over
    if over.value is None:
        return base
    if type(base.value) is not type(over.value) or not isinstance(over.value, dict | list):
        return over
    problems.spend(VALUE_COST // 4 * len(base.value))
    if isinstance(over.value, list):
        return base.holding(base.value + over.value)
    merged = dict(base.value)
    for key, node in over.value.items():
        merged[key] = merge(merged[key], node, problems, (*keys, key)) if key in merged else node
    return base.holding(merged)


def without_tags(node: Node, problems: Problems) -> Node:
    """Removes what is marked !reset, once there is nothing more for it to be laid over."""
    problems.spend(VALUE_COST // 8)
    value = node.value
    if isinstance(value, dict):
        value = {key: without_tags(v, problems) for key, v in value.items() if v.tag != RESET}
    elif isinstance(value, list):
        value = [without_tags(item, problems) for item in value if item.tag != RESET]
    return Node(value, node.place, node.scope)

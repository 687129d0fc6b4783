"""Reads the merged tree into a Project: the services that are to run, and what they use."""

from collections.abc import Collection, Iterator

import msgspec
from msgspec.structs import asdict, replace

from sandroom.api.compose import (
    MAX_SERVICES,
    Dependency,
    Project,
    ProjectNetwork,
    Service,
    ServiceNetwork,
    find_problems,
)
from sandroom.sdk.compose import values
from sandroom.sdk.compose.loader import Loader
from sandroom.sdk.compose.networking import BRIDGE, DEFAULT, read_network
from sandroom.sdk.compose.nodes import Node
from sandroom.sdk.compose.problems import BadValue, Place, Problems
from sandroom.sdk.compose.services import ServiceReader
from sandroom.sdk.compose.values import Table


def _is_enabled(service: Node, profiles: Collection[str], problems: Problems) -> bool:
    own = Table(service, problems).take("profiles", values.texts)
    return not own or "*" in profiles or any(profile in profiles for profile in own)


def _link(services: dict[str, Service], name: str, link: Node) -> None:
    """A link is a dependency, and perhaps another name for the service that it leads to."""
    service = services[name]
    other, _, alias = values.text(link).partition(":")
    alias = values.host_name(link.holding(alias or other))
    if other not in services:
        raise BadValue(f"No service {other!r:.80} is to run.")
    services[name] = replace(service, depends_on={other: Dependency()} | service.depends_on)
    networks = dict(services[other].networks)
    for key, place in networks.items():
        if key in service.networks and alias not in (other, *place.aliases):
            try:
                fields = asdict(place) | {"aliases": (*place.aliases, alias)}
                networks[key] = msgspec.convert(fields, ServiceNetwork)
            except msgspec.ValidationError:
                raise BadValue(f"{other} has too many aliases.") from None
    services[other] = replace(services[other], networks=networks)


def _read_services(project: Table, profiles: Collection[str], loader: Loader) -> dict[str, Service]:
    problems = loader.problems
    declared = project.take("services", values.entries) or {}
    enabled = {name: n for name, n in declared.items() if _is_enabled(n, profiles, problems)}
    if len(enabled) > MAX_SERVICES:
        return dict.fromkeys(enabled, Service())  # find_problems says that they are too many
    services = {name: ServiceReader(n, project, loader).read() for name, n in enabled.items()}
    for name, node in enabled.items():
        needs = {
            other: dependency
            for other, dependency in services[name].depends_on.items()
            if dependency.required or other in enabled or other not in declared
        }
        services[name] = replace(services[name], depends_on=needs)
        for link in Table(node, problems).take("links", values.items) or ():
            with problems.at(link.place):
                _link(services, name, link)
    return services


def _used(project: Table, key: str, used: Collection[str]) -> Iterator[tuple[str, Table]]:
    """Yields the networks or volumes that a service uses. Docker makes no others, either."""
    names: dict[str, str] = {}
    for name, node in (project.take(key, values.entries) or {}).items():
        if name in used:
            table = Table(node, project.problems)
            table.take("labels", Node.plain)
            # In Docker, `name` is for sharing. Here it reaches nothing outside the project.
            if (own := table.take("name", values.text)) and names.setdefault(own, name) != name:
                project.problems.add(node.place, f"It has the same `name` as {names[own]}.")
            yield name, table


def _place_of(tree: Node, keys: tuple[str, ...]) -> Place:
    """Finds the line of the last of the keys that the files have."""
    for key in keys:
        if isinstance(tree.value, list):  # a mount is known by its target
            tree = next((item for item in tree.value if key in str(item.plain())), tree)
        if not isinstance(tree.value, dict) or key not in tree.value:
            break
        tree = tree.value[key]
    return tree.place._replace(keys=keys)


def to_project(tree: Node, name: str, profiles: Collection[str], loader: Loader) -> Project:
    problems = loader.problems
    project = Table(tree, problems)
    project.take_all({"name": values.text, "version": values.text})
    project.take_all({"secrets": values.entries, "configs": values.entries})
    services = _read_services(project, profiles, loader)

    joined = {network for service in services.values() for network in service.networks}
    networks = {network: ProjectNetwork() for network in (DEFAULT, BRIDGE) if network in joined}
    networks |= {key: read_network(table) for key, table in _used(project, "networks", joined)}
    mounted = {m.source for s in services.values() for m in s.volumes if m.type == "volume"}
    volumes = []
    for key, table in _used(project, "volumes", mounted):
        table.take("driver", values.one_of("local"))
        table.close()
        volumes.append(key)
    project.close()

    for keys, message in find_problems(services, networks, tuple(volumes)):
        if len(keys) == 2 and any(problems.has_any(*keys, key) for key in ("image", "build")):
            continue  # it lacks an image only because of that error
        problems.add(_place_of(tree, keys), message)
    problems.raise_any()
    return Project(
        name=name,
        services=services,
        networks=networks,
        volumes=tuple(volumes),
        extensions=project.extensions(),
    )

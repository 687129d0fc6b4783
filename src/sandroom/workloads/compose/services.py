"""Works out what a service's room is, and what runs in it. Does no I/O."""

import graphlib
from collections.abc import Iterator, Mapping

from msgspec.structs import asdict, replace

from sandroom.api.compose import Project, Service, ServiceNetwork
from sandroom.api.errors import InvalidRequestError, UnsupportedError
from sandroom.api.images import HealthCheck, ImageConfig
from sandroom.api.limits import Limits
from sandroom.api.service_settings import dropped_capabilities
from sandroom.api.specs import RoomSpec
from sandroom.api.stacks import SERVICE_LIMITS
from sandroom.images.health import probe_command
from sandroom.images.signals import signal_number
from sandroom.rooms.entrypoint import has_command
from sandroom.rooms.private_networks import Endpoint, Member, plan_networks
from sandroom.walls.capabilities import Capabilities
from sandroom.walls.catalog import BASE

_NOT_FOR_SERVICES = ("image", "snapshot", "files_only", "keep", "entrypoint")


def check_request(project: Project, spec: RoomSpec) -> None:
    """Refuses what the engine would otherwise have to ignore."""
    for option in _NOT_FOR_SERVICES:
        if getattr(spec, option):
            raise InvalidRequestError(f"A stack has no option {option!r}.", "Leave it out.")
    for name, service in project.services.items():
        if service.build:
            raise InvalidRequestError(
                f"The service {name} has a build, whose files are on the caller's side.",
                "Build the image first, and name it in `image`.",
            )
        if service.stop_signal and not signal_number(service.stop_signal):
            raise InvalidRequestError(
                f"The stop_signal of {name}, {service.stop_signal!r:.40}, is not a signal."
            )
        # With `mcp:workbench`, for one, a file could have an agent work in the service's room.
        for label in (label for label in service.labels if ":" in label):
            raise InvalidRequestError(
                f"The label {label!r:.80} of {name} has a colon, as only Sandroom's own may.",
                "Rename it.",
            )


def _stated(limits: Limits) -> dict[str, object]:
    return {name: value for name, value in asdict(limits).items() if value is not None}


def limits_above(service: Service, callers: Limits) -> Iterator[str]:
    """Names the limits in which the file asks for more than a plain amount of the caller's."""
    wanted, most = service.limits.resolve(), callers.resolve()
    for name in _stated(service.limits):
        amount = getattr(wanted, name)
        if name in most.explicit and (amount is None or amount > getattr(most, name)):
            yield name


def room_spec(project: Project, name: str, shared: RoomSpec) -> RoomSpec:
    """Gives a service's room. `shared` has the caller's options, which the file cannot widen."""
    service = project.services[name]
    own = _stated(service.limits)
    for limit in limits_above(service, shared.limits):
        del own[limit]
    secrets = shared.secrets if project.has_way_out(name) else {}
    taken = secrets.keys() | shared.databases.keys()
    env = {key: value for key, value in service.environment.items() if key not in taken}
    # Either of these keeps an image's own sudo from working in Docker.
    dropped = dropped_capabilities(service.cap_drop, service.cap_add)
    is_confined = service.no_new_privileges or bool(dropped & {"SETUID", "SETGID"})
    return replace(
        shared,
        sudo=False if is_confined and shared.sudo == "sudoers" else shared.sudo,
        image=service.image,
        limits=replace(SERVICE_LIMITS, **(_stated(shared.limits) | own)),
        env=env | shared.env,
        network=shared.network if project.has_way_out(name) else None,
        secrets=secrets,
        labels={**service.labels, **shared.labels, "service": name},
    )


def _needs_no_network(project: Project) -> bool:
    """Whether it has one service, which asks for no alias, address or subnet."""
    first, *others = project.services.values()
    is_plain = all(place == ServiceNetwork() for place in first.networks.values())
    return is_plain and not (others or any(each.subnet for each in project.networks.values()))


def members(project: Project, wall: Capabilities) -> dict[str, Member]:
    """Gives each service's place on the project's networks. One with no network has none."""
    if _needs_no_network(project):
        return {}  # so it can come from the pool, and starts several times faster
    if not wall.private_networks:
        networks = [name for service in project.services.values() for name in service.networks]
        if len(set(networks)) == len(networks):
            return {}  # no service has a peer to miss
        raise UnsupportedError(
            f"The {wall.name} wall has no private networks, which these services need.",
            f"Use the {BASE.name} wall, or another that has them.",
        )
    endpoints = {
        name: [
            Endpoint(network, (name, *place.aliases), place.ipv4_address)
            for network, place in service.networks.items()
        ]
        for name, service in project.services.items()
    }
    subnets = {name: network.subnet for name, network in project.networks.items()}
    return plan_networks(subnets, endpoints)


def _health_check(service: Service, image: ImageConfig) -> HealthCheck | None:
    """As in Docker, each field that the service leaves out is the image's."""
    if not (service.healthcheck and image.healthcheck):
        return service.healthcheck or image.healthcheck
    stated = {name: value for name, value in asdict(service.healthcheck).items() if value}
    return replace(image.healthcheck, **stated)


def image_config(service: Service, image: ImageConfig) -> ImageConfig:
    """Lays the service's settings over its image's."""
    entrypoint, command = image.entrypoint, image.cmd
    if service.entrypoint is not None:
        entrypoint, command = service.entrypoint, ()
    return replace(
        image,
        entrypoint=entrypoint,
        cmd=command if service.command is None else service.command,
        user=service.user or image.user,
        workdir=service.working_dir or image.workdir,
        healthcheck=_health_check(service, image),
        stop_signal=service.stop_signal or image.stop_signal,
    )


def check_conditions(project: Project, configs: Mapping[str, ImageConfig]) -> None:
    """Refuses a `depends_on` that could never be met."""
    for name, service in project.services.items():
        for other, dependency in service.depends_on.items():
            config, restart = configs[other], project.services[other].restart
            needs_end = dependency.condition == "service_completed_successfully"
            if dependency.condition == "service_healthy" and not probe_command(config):
                cause = "has no health check"
            elif needs_end and not has_command(config):
                cause = "has no command"
            elif needs_end and restart in ("always", "unless-stopped"):
                cause = f"never ends, with `restart: {restart}`"
            else:
                continue
            raise InvalidRequestError(
                f"The service {name} depends on {other} with {dependency.condition}, but {other} "
                f"{cause}.",
                f"Change {other}, or use the condition service_started.",
            )


def jobs(project: Project) -> set[str]:
    """Names the services whose end another one waits for."""
    return {
        name
        for service in project.services.values()
        for name, dependency in service.depends_on.items()
        if dependency.condition == "service_completed_successfully"
    }


def optional_services(project: Project) -> set[str]:
    """Names the services that may fail: others depend on them, and all with `required: false`."""
    needs = [need for service in project.services.values() for need in service.depends_on.items()]
    return {name for name, _ in needs} - {name for name, need in needs if need.required}


def stop_shares(project: Project) -> dict[str, float]:
    """Gives the share of a stop's time after which each service is killed.

    A service that ignores its signal must leave time for those that it depends on, such as a
    database, since they get their signal only after its end.
    """
    graph = {name: service.depends_on for name, service in project.services.items()}
    depths: dict[str, int] = {}
    for name in graphlib.TopologicalSorter(graph).static_order():
        depths[name] = max((depths[other] + 1 for other in graph[name]), default=0)
    levels = max(depths.values()) + 1
    return {name: 1 - depth / levels for name, depth in depths.items()}


def should_restart(service: Service, exit_code: int, restarts: int) -> bool:
    """Applies the restart policy to a command that has ended by itself."""
    if service.restart == "on-failure":
        return bool(exit_code) and not 0 < service.max_restarts <= restarts
    return service.restart != "no"

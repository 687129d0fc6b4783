"""A compose project once it has been read: no YAML, variables, short forms or profiles are left.

The fields have Compose's names. A remote caller can send any Project, so it checks itself whenever
it is made or decoded. Whether the caller may use a host path is for the engine to decide.
"""

import graphlib
import ipaddress
import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from sandroom.api.errors import InvalidRequestError
from sandroom.api.images import HealthCheck, Seconds, Text
from sandroom.api.limits import Limits
from sandroom.api.service_settings import find_refusals
from sandroom.api.specs import PRIVATE_FOLDER

MAX_SERVICES = 64
MAX_NETWORKS = 32
MAX_VOLUMES = 64
_LARGEST_ID = 65535
HOST_GATEWAY = "host-gateway"  # in extra_hosts, where Docker puts the host's address
_NAME = r"[A-Za-z0-9_][A-Za-z0-9._-]{0,252}"

# Of a service, network, volume or host. It is safe as a file's name, and in /etc/hosts.
Name = Annotated[str, Meta(pattern=rf"^{_NAME}\Z")]
Capability = Annotated[str, Meta(pattern=r"^[A-Z_]{1,32}\Z")]  # without CAP_, or ALL
Size = Annotated[int, Meta(gt=0, lt=2**62)]
PortNumber = Annotated[int, Meta(ge=1, le=65535)]
Rlimit = Annotated[int, Meta(ge=-1, le=2**63 - 1)]  # -1 is unlimited
Condition = Literal["service_started", "service_healthy", "service_completed_successfully"]
Problem = tuple[tuple[str, ...], str]  # the keys that lead to it, and a sentence


class _Part(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class ServiceBuild(_Part, frozen=True, kw_only=True):
    """How a service's image is built. Its paths are absolute, and on the caller's machine."""

    context: Text
    dockerfile: Text = ""  # empty if it is inline
    dockerfile_inline: Text = ""
    args: dict[Text, Text] = {}
    target: Text = ""


class Dependency(_Part, frozen=True, kw_only=True):
    condition: Condition = "service_started"
    required: bool = True  # if not, the service starts even though the condition has failed


class ServiceNetwork(_Part, frozen=True, kw_only=True):
    """A service's place on a network. There it also answers to its own name."""

    aliases: Annotated[tuple[Name, ...], Meta(max_length=64)] = ()
    ipv4_address: Text = ""  # in the network's subnet


class ServiceMount(_Part, frozen=True, kw_only=True):
    type: Literal["bind", "volume", "tmpfs"]
    # A bind's absolute path, with no symlink in it, or a volume's name. Empty for a volume that
    # only this mount uses, and for a tmpfs.
    source: Text = ""
    target: Text  # absolute and normalised
    read_only: bool = False
    create_host_path: bool = False  # a bind's missing source is made, as a folder
    nocopy: bool = False  # a new volume does not get what the image has at the target
    size: Size | None = None  # of a tmpfs, as are the fields below
    mode: Annotated[int, Meta(ge=0, le=0o7777)] | None = None
    uid: Annotated[int, Meta(ge=0, lt=2**32 - 1)] = 0
    gid: Annotated[int, Meta(ge=0, lt=2**32 - 1)] = 0
    exec: bool = False  # Docker's tmpfs is noexec unless it says otherwise


class ServicePort(_Part, frozen=True, kw_only=True):
    """A TCP port that the caller can reach, on the loopback."""

    target: PortNumber
    published: PortNumber | None = None  # None is any free one


class Ulimit(_Part, frozen=True, kw_only=True):
    soft: Rlimit
    hard: Rlimit


class Service(_Part, frozen=True, kw_only=True):
    image: Text = ""  # with `build`, the name by which other services can use the result
    build: ServiceBuild | None = None
    pull_policy: Literal["missing", "always", "never", "build"] = "missing"
    platform: Text = ""  # such as linux/amd64
    # None is the image's. As in Docker, any entrypoint here also drops the image's command.
    entrypoint: tuple[Text, ...] | None = None
    command: tuple[Text, ...] | None = None
    environment: dict[Text, Text] = {}
    user: Text = ""
    working_dir: Text = ""
    tty: bool = False
    stdin_open: bool = False
    init: bool = False
    restart: Literal["no", "always", "on-failure", "unless-stopped"] = "no"
    max_restarts: Annotated[int, Meta(ge=0, lt=2**31)] = 0  # for on-failure; 0 is no limit
    stop_signal: Text = ""
    stop_grace_period: Seconds = 10
    depends_on: dict[Name, Dependency] = {}
    healthcheck: HealthCheck | None = None  # an empty test, like each 0, keeps the image's
    networks: dict[Name, ServiceNetwork] = {}  # empty for `network_mode: none`
    ports: Annotated[tuple[ServicePort, ...], Meta(max_length=128)] = ()
    hostname: Annotated[str, Meta(pattern=rf"^({_NAME})?\Z", max_length=64)] = ""
    # Each is a name, and an address or HOST_GATEWAY.
    extra_hosts: Annotated[tuple[tuple[Name, Text], ...], Meta(max_length=256)] = ()
    volumes: Annotated[tuple[ServiceMount, ...], Meta(max_length=128)] = ()  # tmpfs too
    read_only: bool = False
    shm_size: Size | None = None
    limits: Limits = Limits()  # memory, cpus and processes
    ulimits: dict[Name, Ulimit] = {}
    sysctls: dict[Name, Text] = {}
    cap_add: Annotated[tuple[Capability, ...], Meta(max_length=64)] = ()
    cap_drop: Annotated[tuple[Capability, ...], Meta(max_length=64)] = ()
    no_new_privileges: bool = False  # its image's sudoers gives nothing
    group_add: Annotated[tuple[Name, ...], Meta(max_length=64)] = ()  # names or ids
    labels: dict[Text, Text] = {}
    extensions: dict[str, Any] = {}  # its x- keys, for adapters


class ProjectNetwork(_Part, frozen=True, kw_only=True):
    internal: bool = False  # it gives its services no way out
    subnet: Text = ""  # IPv4, in CIDR form. Empty is any that is free.


class Project(_Part, frozen=True, kw_only=True):
    """The services that are to run, in the file's order, and the networks and volumes they use."""

    name: Text = ""
    # The project's folder, if the name comes from there and not from the caller. Any file can claim
    # any name, so such a project gets only the stack and kept volumes that are of the same folder.
    named_by: Text = ""
    folder: Text = ""  # on the caller's machine. A mapping alone has none.
    files: tuple[Text, ...] = ()  # that were read, or would have been. No service may change one.
    services: dict[Name, Service]
    networks: dict[Name, ProjectNetwork] = {}
    volumes: tuple[Name, ...] = ()
    extensions: dict[str, Any] = {}

    def __post_init__(self) -> None:
        for keys, message in find_problems(self.services, self.networks, self.volumes):
            raise InvalidRequestError(f"{'.'.join(keys):.300}: {message}")

    @property
    def binds(self) -> list[ServiceMount]:
        return [m for each in self.services.values() for m in each.volumes if m.type == "bind"]

    def has_way_out(self, service: str) -> bool:
        """Whether the caller's `network=` applies to the service."""
        return any(not self.networks[name].internal for name in self.services[service].networks)


def find_problems(
    services: Mapping[str, Service],
    networks: Mapping[str, ProjectNetwork],
    volumes: tuple[str, ...],
) -> Iterator[Problem]:
    """Yields what is wrong with a project, beyond what the types of its fields say."""
    if not services:
        yield ("services",), "There is no service to run."
    for key, names, most in (
        ("services", services, MAX_SERVICES),
        ("networks", networks, MAX_NETWORKS),
        ("volumes", volumes, MAX_VOLUMES),
    ):
        if len(names) > most:
            yield (key,), f"A project has at most {most} {key}."
            return
        for name in names:
            if not re.fullmatch(_NAME, name):
                yield (key, name), "A name has only letters, digits, dots, dashes and underscores."
    for name, service in services.items():
        for keys, message in (
            *_setting_problems(service),
            *_mount_problems(service, volumes),
            *_reference_problems(service, services, networks),
        ):
            yield ("services", name, *keys), message
    try:
        graphlib.TopologicalSorter({n: s.depends_on for n, s in services.items()}).prepare()
    except graphlib.CycleError as error:
        circle = error.args[1][::-1]
        message = f"These services wait for each other: {' -> '.join(circle)}."
        yield ("services", circle[0], "depends_on"), message


def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return "%" not in text  # a zone can be any text


def _setting_problems(service: Service) -> Iterator[Problem]:
    if not service.image and service.build is None:
        yield (), "A service needs an image or a build."
    for name in service.environment:
        if not name or "=" in name:
            yield ("environment", name), f"{name!r:.80} cannot name a variable."
    if service.working_dir and not service.working_dir.startswith("/"):
        yield ("working_dir",), "The path must be absolute."
    if service.healthcheck and (test := service.healthcheck.test):
        has_command = test[0] in ("CMD", "CMD-SHELL") and len(test) > 1
        if not has_command and test[0] != "NONE":
            yield ("healthcheck", "test"), "A test is CMD or CMD-SHELL and a command, or NONE."
    for name, address in service.extra_hosts:
        if address != HOST_GATEWAY and not _is_address(address):
            yield ("extra_hosts",), f"{address!r:.80}, for {name}, is not an IP address."
    for name, limit in service.ulimits.items():
        if limit.hard != -1 and not 0 <= limit.soft <= limit.hard:
            yield ("ulimits", name), "The soft limit is above the hard one."
    yield from find_refusals(service.cap_add, service.cap_drop, service.ulimits, service.sysctls)
    if any(group.isdecimal() and int(group) > _LARGEST_ID for group in service.group_add):
        yield ("group_add",), f"A room has no id above {_LARGEST_ID}."


def _is_normal_path(path: str) -> bool:
    return path == posixpath.normpath("/" + path.lstrip("/"))


def _mount_problems(service: Service, volumes: tuple[str, ...]) -> Iterator[Problem]:
    targets = set()
    for mount in service.volumes:
        target, keys = mount.target, ("volumes", mount.target)
        is_shm = target == "/dev/shm" and mount.type == "tmpfs"
        if not _is_normal_path(target):
            yield keys, "The target must be an absolute, normalised path."
        elif "/" + target.split("/")[1] in ("/", "/proc", "/dev", "/sys", PRIVATE_FOLDER):
            hint = " Use shm_size." if is_shm else ""
            yield keys, f"Nothing can be mounted there.{hint}"
        if target in targets:
            yield keys, "Two mounts have this target."
        targets.add(target)
        if mount.type == "bind" and not _is_normal_path(mount.source):
            yield keys, "The source must be an absolute, normalised path."
        if mount.type == "volume" and mount.source and mount.source not in volumes:
            yield keys, f"The top-level `volumes` has no {mount.source!r:.80}."
        if max(mount.uid, mount.gid) > _LARGEST_ID:
            yield keys, f"A room has no id above {_LARGEST_ID}."
        if mount.type == "tmpfs" and mount.source:
            yield keys, "A tmpfs has no source."


def _reference_problems(
    service: Service, services: Mapping[str, Service], networks: Mapping[str, ProjectNetwork]
) -> Iterator[Problem]:
    for name in service.networks:
        if name not in networks:
            yield ("networks", name), f"The top-level `networks` has no {name!r:.80}."
    for name in service.depends_on:
        if name not in services:
            yield ("depends_on", name), f"No service {name!r:.80} is to run."

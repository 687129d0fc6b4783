"""Turns a project's services into the options of their rooms. Does no I/O."""

import posixpath
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sandroom.api.compose import HOST_GATEWAY, Project, Service, ServiceMount
from sandroom.api.errors import InvalidRequestError
from sandroom.api.service_settings import dropped_capabilities
from sandroom.api.specs import Mount
from sandroom.api.volumes import COPY_NAME, VolumeOptions, find_outer, host_mounts
from sandroom.walls.options import RuntimeOptions, Tmpfs, VolumeMount

_NOWHERE = "192.0.2.1"  # reserved for documentation, so no rule that names a host opens it


class Placement(NamedTuple):
    """Where a volume, or the copy that a bind shows, is on the stack's disks."""

    mount: ServiceMount
    folder: str  # a volume's name. Those of other folders start with a dot, which no name does.
    path: str  # in the folder
    is_kept: bool


def copy_folders(options: VolumeOptions) -> dict[str, str]:
    """Names the folder of each source that was copied."""
    return {source: f".bind-{number}" for number, source in enumerate(options.copies)}


def place_mounts(project: Project, options: VolumeOptions) -> dict[str, list[Placement]]:
    """Lists each service's mounts that are on the stack's disks."""
    copies = copy_folders(options)
    placed: dict[str, list[Placement]] = {name: [] for name in project.services}
    for number, (name, service) in enumerate(project.services.items()):
        for index, mount in enumerate(service.volumes):
            if mount.type == "volume":
                folder = mount.source or f".anonymous-{number}-{index}"
                is_kept = options.keep and bool(mount.source)
                placed[name].append(Placement(mount, folder, COPY_NAME, is_kept))
            elif mount.type == "bind" and not find_outer(mount.source, options.live_paths):
                if (outer := find_outer(mount.source, copies)) is None:
                    raise InvalidRequestError(f"The bind of {mount.source!r:.200} was not sent.")
                inside = posixpath.relpath(mount.source, outer)
                path = posixpath.normpath(f"{COPY_NAME}/{inside}")
                placed[name].append(Placement(mount, copies[outer], path, False))
    return placed


def _tmpfs(service: Service) -> tuple[Tmpfs, ...]:
    found = {}
    if service.shm_size:
        found["/dev/shm"] = Tmpfs(target="/dev/shm", size=service.shm_size)
    for mount in service.volumes:
        if mount.type == "tmpfs":
            found[mount.target] = Tmpfs(
                target=mount.target,
                size=mount.size,
                mode=0o1777 if mount.mode is None else mount.mode,
                uid=mount.uid,
                gid=mount.gid,
                exec=mount.exec,
                read_only=mount.read_only,
            )
    return tuple(found.values())


def runtime_options(
    service: Service,
    options: VolumeOptions,
    placements: list[Placement],
    disks: Mapping[bool, str],
    guards: Sequence[Mount],
) -> RuntimeOptions:
    """`disks` has the names of the stack's disks, by whether they are kept."""
    volumes = (
        VolumeMount(
            disk=disks[is_kept],
            folder=folder,
            path=path,
            target=mount.target,
            read_only=mount.read_only,
        )
        for mount, folder, path, is_kept in placements
    )
    binds = host_mounts(service, options)
    hosts = ((name, _NOWHERE if to == HOST_GATEWAY else to) for name, to in service.extra_hosts)
    return RuntimeOptions(
        hostname=service.hostname,
        hosts=tuple(hosts),
        volumes=tuple(volumes),
        tmpfs=_tmpfs(service),
        binds=binds,
        guards=tuple(guards) if binds else (),
        read_only=service.read_only,
        dropped_capabilities=dropped_capabilities(service.cap_drop, service.cap_add),
        groups=service.group_add,
        ulimits=tuple((name, limit.soft, limit.hard) for name, limit in service.ulimits.items()),
        sysctls=tuple(service.sysctls.items()),
    )

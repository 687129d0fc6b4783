"""Prepares this machine once, then starts containers."""

import asyncio
import functools
import itertools
import os
import platform
import resource
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from sandroom.api.diagnostics import logging_failure
from sandroom.api.errors import InvalidRequestError, LimitUnenforceableError, WallUnavailableError
from sandroom.api.settings import Settings
from sandroom.images.bare_root import bare_root
from sandroom.images.host_root import host_root
from sandroom.images.interpreter import find_interpreter
from sandroom.images.tools.bubblewrap import find_bubblewrap, version_of
from sandroom.linux import cgroups, systemd
from sandroom.linux.host import package_stamps
from sandroom.linux.ids import USER_ID, Ids, choose_ids, open_user_namespace
from sandroom.linux.libc import memory_file
from sandroom.linux.programs import digest_of, guest_file, syscall_numbers
from sandroom.linux.seccomp import compile_filter
from sandroom.linux.syscalls import room_rules
from sandroom.linux.watcher import WATCH, WATCH_GVISOR, WATCH_VM
from sandroom.storage import cache
from sandroom.walls.container import machine, plan, supervisor
from sandroom.walls.container.instance import ContainerInstance, discard
from sandroom.walls.container.jail_plan import Jail
from sandroom.walls.container.jail_plan import command_line as jail_command_line
from sandroom.walls.container.launch import Container
from sandroom.walls.container.sources import (
    MountOpener,
    check_mount_points,
    mount_points,
    open_source,
    open_usr,
)
from sandroom.walls.container.template import Template
from sandroom.walls.container.templates import Templates
from sandroom.walls.container.watcher import Watcher, can_pause_processes, needs_pinning
from sandroom.walls.driver import Guarantees, LaunchConfig, hold_folder

if TYPE_CHECKING:
    from sandroom.linux.bridges import Interface
    from sandroom.storage.disk import Disk
    from sandroom.storage.disks import Disks
    from sandroom.walls.container.tenant_cgroups import TenantCgroups

_MIN_MEMORY = 16 << 20
_CGROUP_REMEDY = (
    "Run under `systemd-run --user --scope -p Delegate=yes`, as root, "
    "or with SANDROOM_CGROUP set to a delegated cgroup v2 folder."
)


@functools.cache
def _seccomp_program(
    writes_to_host: bool,
    enters_rooms: bool,
    runs_programs: bool,
    is_runsc: bool,
    is_pinned: bool,
    has_soft_quota: bool,
    sends_frames: bool,
) -> bytes:
    rules = room_rules(
        syscall_numbers(),
        writes_to_host=writes_to_host,
        enters_rooms=enters_rooms,
        runs_programs=runs_programs,
        is_runsc=is_runsc,
        is_pinned=is_pinned,
        has_soft_quota=has_soft_quota,
        sends_frames=sends_frames,
    )
    return compile_filter(platform.machine(), rules)


def _filter_for(
    host: plan.Host,
    config: LaunchConfig,
    disk: "Disk | None" = None,
    template: bool = False,
    jail: Jail | None = None,
    has_interfaces: bool = False,
    has_watched_volumes: bool = False,
) -> bytes:
    is_pinned = "cpu" not in host.controllers and needs_pinning(config.cpus)
    # Rooms that asked for the cores which they are shown would all end up on the same ones.
    is_pinned |= not jail and host.cores_of(config) != host.cores
    runs_programs = not (jail or config.packer_folder)
    is_runsc = bool(jail and jail.makes_namespaces)
    has_soft_quota = has_watched_volumes or bool(disk and not disk.image)
    return _seccomp_program(
        config.writes_to_host,
        template,
        runs_programs,
        is_runsc,
        is_pinned,
        has_soft_quota,
        is_runsc and has_interfaces,
    )


async def _sweep_disks(settings: Settings) -> None:
    if any(Path(settings.home, "disks").glob("*")):
        from sandroom.storage.disk_folders import sweep

        await asyncio.to_thread(sweep, settings)


async def _make_parent_cgroup(setting: str, run_folder: Path) -> cgroups.Cgroup:
    places = {} if setting == "off" else cgroups.find_parents(setting)
    if not setting and not places and await asyncio.to_thread(systemd.enter_delegated_scope):
        places = cgroups.find_parents()
    if setting not in ("", "off") and not places:
        raise WallUnavailableError(
            f"SANDROOM_CGROUP={setting} is not a writable cgroup v2 folder with controllers.",
            'Delegate an empty one, and start this process in the same tree; or set it to "off".',
        )
    parent = cgroups.Cgroup(places, f"sandroom-{run_folder.name}")
    cgroups.record(run_folder, parent)
    parent.create(as_parent=True)
    return parent


def _system_owner(ids: Ids) -> tuple[int, int]:
    """Returns the host ids that own a room's system files.

    That is the room's root only if this process is root: an ordinary user could neither give files
    away nor delete them afterwards.
    """
    return ids.on_host(USER_ID if os.geteuid() else 0)


def _guarantees(host: plan.Host, parent: cgroups.Cgroup) -> Guarantees:
    uid = host.ids.on_host(USER_ID)[0]
    mechanisms = {
        "isolation": "user, mount, PID, network, IPC, UTS and cgroup namespaces",
        "syscalls": "seccomp allow-list, no new privileges",
        "identity": f"host uid {uid}" + (", in a range of ids" if host.ids.has_range else ""),
        "disk": "sized tmpfs",
        "memory": "a watcher of the total, which kills the largest process",
        "cpus": "CPU affinity, and pauses for a fraction of a core",
        "processes": "RLIMIT_NPROC",
    }
    for limit, controller in (("memory", "memory"), ("cpus", "cpu"), ("processes", "pids")):
        if place := parent.locations.get(controller):
            scope = ", in a scope from systemd" if systemd.is_our_scope(place.folder) else ""
            mechanisms[limit] = f"cgroup v{place.version}{scope}"
    return Guarantees(mechanisms, host.ids.has_range)


class ContainerDriver:
    """Starts containers: for rooms, for preload templates, and as jails for other walls."""

    short_command_seconds = 0.005

    def __init__(
        self,
        settings: Settings,
        host: plan.Host,
        user_namespace: int,
        parent: cgroups.Cgroup,
    ) -> None:
        self.python = host.root.python
        self.guarantees = _guarantees(host, parent)
        self.file_owner = host.ids.on_host(USER_ID)
        self.system_owner = _system_owner(host.ids)
        self.host = host
        self._settings = settings
        self._user_namespace = user_namespace
        self._parent = parent
        self.memory_cgroup = parent.locations.get("memory")  # above all of its containers
        self._shared_cgroup = None if self.memory_cgroup else cgroups.own_memory_cgroup()
        self._machines: dict[tuple[int, ...], Path] = {}
        self._numbers = itertools.count(1)
        self._mounts = MountOpener(host.launcher, host.ids)
        self._templates = Templates(self._start_template)
        self._watcher = Watcher(self.python.executable, user_namespace, settings.home)

    @functools.cached_property
    def disks(self) -> "Disks":
        from sandroom.storage.disks import Disks

        return Disks(self._settings, self._user_namespace, self.system_owner)

    @functools.cached_property
    def tenant_cgroups(self) -> "TenantCgroups":
        from sandroom.walls.container.tenant_cgroups import TenantCgroups

        return TenantCgroups(self._parent)

    @classmethod
    async def prepare(cls, settings: Settings, run_folder: Path) -> "ContainerDriver":
        launcher, python = guest_file("launcher"), find_interpreter(settings.python)
        try:
            ids = choose_ids()
            namespace = open_user_namespace(launcher, ids)
        except OSError as error:
            from sandroom.linux.host.restrictions import namespace_remedy

            raise WallUnavailableError(
                f"This machine refuses to make a user namespace ({error}), so no room can start.",
                namespace_remedy(f"user namespace: {error}"),
            ) from None
        try:
            await _sweep_disks(settings)
            bwrap = await find_bubblewrap(settings)
            root = await host_root(settings, python, _system_owner(ids), ids.on_host(USER_ID))
            bare = await bare_root(settings, _system_owner(ids))
            parent = await _make_parent_cgroup(settings.cgroup, run_folder)
        except BaseException:
            os.close(namespace)
            raise
        # Each room takes two descriptors, and the usual soft limit is 1,024.
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        cores = tuple(sorted(os.sched_getaffinity(os.getpid())))
        host = plan.Host(launcher, bwrap, root, bare, ids, frozenset(parent.locations), cores)
        return cls(settings, host, namespace, parent)

    def environment(self, config: LaunchConfig) -> Mapping[str, str]:
        return plan.environment(config)

    def system_stamp(self, config: LaunchConfig) -> str:
        """Returns a digest that changes with the host's packages, if the room sees them."""
        if config.own_system:
            return ""
        return cache.digest(self.host.root.folder.name, package_stamps())

    def versions(self, config: LaunchConfig) -> Mapping[str, str]:
        return {
            "bubblewrap": version_of(self.host.bwrap),
            "roomd and launcher": digest_of("roomd", "launcher"),
            "seccomp filter": cache.digest(_filter_for(self.host, config)),
            "host system": self.system_stamp(config),
        }

    def check_limits(self, config: LaunchConfig) -> None:
        if config.memory and config.memory < _MIN_MEMORY:
            raise InvalidRequestError(
                "limits.memory is too small for a container.", "Use at least 16MiB."
            )
        is_fraction = needs_pinning(config.cpus) and (config.cpus or 0) % 1
        if is_fraction and "cpu" not in self.host.controllers and not can_pause_processes():
            raise LimitUnenforceableError(
                "A fraction of a CPU needs a cgroup or ptrace, and this account has neither.",
                f"Use a whole number for limits.cpus. {_CGROUP_REMEDY}",
            )

    async def start(
        self, config: LaunchConfig, interfaces: "Sequence[Interface]" = ()
    ) -> ContainerInstance:
        self.check_limits(config)
        if not config.preload:
            return await self._launch(config, interfaces)
        template = await self._templates.acquire(config)
        try:
            instance = await self._launch(config, interfaces, under=template)
        except BaseException:
            self._templates.release(template)
            raise
        instance.on_destroyed(lambda: self._templates.release(template))
        seccomp = _filter_for(self.host, config, instance.disk)
        instance.fork_from_template = lambda room, output: template.fork_into(room, seccomp, output)
        try:
            await template.fork_ahead(instance, seccomp)
        except BaseException:
            with logging_failure("Cleaning up after a container that did not start"):
                await instance.destroy()
            raise
        return instance

    async def _start_template(self, config: LaunchConfig) -> Template:
        instance = await self._launch(config, template=True)
        try:
            template = Template(self.host, instance)
            await template.import_modules()
        except BaseException:
            with logging_failure("Cleaning up after a template that did not start"):
                await instance.destroy()
            raise
        return template

    def _limit(self, cgroup: cgroups.Cgroup, config: LaunchConfig, helpers: int) -> None:
        cgroup.create()
        if config.memory and "memory" in cgroup.locations:
            cgroup.limit_memory(config.memory)
        if config.cpus and "cpu" in cgroup.locations:
            cgroup.limit_cpus(config.cpus)
        if config.processes and "pids" in cgroup.locations:
            cgroup.limit_processes(config.processes + helpers)

    async def _machine(self, cores: tuple[int, ...]) -> Path:
        if cores not in self._machines:
            self._machines[cores] = await machine.shared_files(self._settings, cores)
        return self._machines[cores]

    async def start_jail(
        self, config: LaunchConfig, jail: Jail, interfaces: "Sequence[Interface]" = ()
    ) -> ContainerInstance:
        return await self._launch(config, interfaces, jail=jail)

    async def _launch(
        self,
        config: LaunchConfig,
        interfaces: "Sequence[Interface]" = (),
        *,
        template: bool = False,
        under: Template | None = None,
        jail: Jail | None = None,
    ) -> ContainerInstance:
        tenant = config.cgroup_tenant
        parent = self.tenant_cgroups.get(tenant) if tenant else self._parent
        cgroup = cgroups.Cgroup(parent.locations, str(next(self._numbers)))
        container = disk = ports = volumes = None
        held, layers, mounts = ExitStack(), plan.layers(config), config.mounts
        limits = jail.limits(config) if jail else config
        watched_memory = None if "memory" in cgroup.locations else limits.memory
        watched_cpus = (
            limits.cpus if "cpu" not in cgroup.locations and needs_pinning(limits.cpus) else None
        )
        try:
            if config.on_disk:
                from sandroom.walls.container.disk import (
                    acquire_disk,
                    make_safe_to_reuse,
                    open_disk,
                )

                disk = await acquire_disk(self.disks, config)
                if not disk.is_empty:
                    await make_safe_to_reuse(disk, self.host, config)
            if config.volumes:
                from sandroom.walls.container.volumes import VolumeDisks

                volumes = VolumeDisks(config.volumes)
                await volumes.hold(self.disks)
            has_watched_volumes = bool(volumes and volumes.under_soft_quota)
            is_watched = bool(watched_memory or watched_cpus or (disk and not disk.image))
            if is_watched or has_watched_volumes:
                self._watcher.start()  # it gets ready while the container does
            for layer in layers:
                hold_folder(layer, held)
            if config.trees:
                points = mount_points(self.host.root, config, in_jail=bool(jail))
                check_mount_points(config.trees, points)
            paths = self.host.paths(config) + ([self.host.root.folder, *jail.paths] if jail else [])
            is_runsc = bool(jail and jail.makes_namespaces)
            cores = jail.cores if jail else self.host.cores_of(config)
            shown = await self._machine(cores) if cores and not config.packer_folder else None
            memory = cgroup.locations.get("memory")
            with ExitStack() as opened:
                seccomp = opened.enter_context(memory_file("seccomp"))
                program = _filter_for(
                    self.host, config, disk, template, jail, bool(interfaces), has_watched_volumes
                )
                os.pwrite(seccomp.fileno(), program, 0)
                handles = plan.Handles(
                    self._user_namespace,
                    seccomp.fileno(),
                    {path: open_source(path, opened) for path in dict.fromkeys(paths)},
                    [self._mounts.open(m, config, opened, is_runsc) for m in mounts],
                    cgroup.join_files,
                    [p for p in layers if config.system_layer and (p / "usr").is_dir()],
                    under.instance.container.pidfd if under else None,
                    open_disk(disk, opened) if disk else None,
                    not disk or disk.is_empty,
                    open_source(shown, opened) if shown else None,
                    f"{memory.folder}/memory.stat" if memory else os.devnull,
                    volumes.open(opened) if volumes else {},
                    open_usr(opened) if config.system_layer else None,
                )
                duties = supervisor.copy_up_duties(config) if jail else self.host.duties(config)
                # bubblewrap and roomd, and the launcher if it has to wait outside.
                self._limit(cgroup, limits, (3 if under else 2) + duties.threads)
                if jail:
                    command = jail_command_line(self.host, config, jail, handles)
                    config = replace(
                        limits, memory=None
                    )  # so that the limit does not follow the disk
                else:
                    command = plan.command_line(self.host, config, handles, template=template)
                container = Container(command, handles.descriptors())
            if interfaces:
                from sandroom.walls.container.bridge_ports import Ports

                ports = Ports(interfaces, self.host.launcher, self._user_namespace)
                await ports.reserve()  # while the container starts
            await container.wait_for_hello(mounts)
            if ports:
                await ports.connect(container.pidfd, has_own_stack=is_runsc)
            watch = None
            if disk:
                disk.is_empty = False
            action = WATCH_GVISOR if is_runsc else WATCH_VM if jail else WATCH
            if volumes and has_watched_volumes:
                await self._watcher.ready()
                volumes.watch(self._watcher, container.pid, action)
            if is_watched:
                await self._watcher.ready()
                watch = self._watcher.watch(
                    container.pid, watched_memory, watched_cpus, action, disk
                )
                held.callback(watch.end)
            instance = ContainerInstance(
                container, cgroup, config, held, watch, disk, self._user_namespace, ports, volumes
            )
            instance.shared_cgroup = self._shared_cgroup
            return instance
        except BaseException:
            with logging_failure("Cleaning up after a container that did not start"):
                await discard(container, cgroup, held, disk, ports=ports, volumes=volumes)
            raise

    async def drop_spares(self, which: Callable[[LaunchConfig], bool]) -> None:
        await self._templates.retire_unused(which)

    async def close(self) -> None:
        with ExitStack() as steps:
            steps.callback(os.close, self._user_namespace)
            steps.callback(self._mounts.close)
            steps.callback(self._watcher.close)
            await self.drop_spares(lambda _: True)
            if "disks" in vars(self):
                await self.disks.close()

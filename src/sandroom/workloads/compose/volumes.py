"""A stack's volumes and binds.

Volumes and copies are folders on a Disk, which gives them a room's quota, its place in the
tenant's storage and its clean-up after a crash. Volumes that are to stay have a second disk.
"""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack, ExitStack, suppress
from typing import IO

from msgspec.structs import replace

from sandroom.api.compose import Project
from sandroom.api.diagnostics import logger, logging_failure
from sandroom.api.errors import (
    DiskFullError,
    InvalidRequestError,
    LimitUnenforceableError,
    NotFoundError,
    UnsupportedError,
)
from sandroom.api.images import Contents
from sandroom.api.limits import Limits
from sandroom.api.service_settings import dropped_capabilities
from sandroom.api.settings import Settings, printable
from sandroom.api.stacks import SERVICE_LIMITS
from sandroom.api.tenants import Tenant
from sandroom.api.threads import finish_in_thread
from sandroom.api.volumes import KeptVolumesInfo, VolumeOptions
from sandroom.rooms.disk_ceilings import DiskCeilings
from sandroom.rooms.record import RoomRecord
from sandroom.rooms.users import DEFAULT_USER
from sandroom.storage import kept_volumes
from sandroom.storage.disk import Disk
from sandroom.storage.disks import Disks
from sandroom.storage.uploads import Uploads
from sandroom.walls import catalog
from sandroom.walls.drivers import Drivers
from sandroom.walls.options import RuntimeOptions
from sandroom.workloads.builds.build_container import Job
from sandroom.workloads.compose import seeding
from sandroom.workloads.compose.live_binds import LiveBinds
from sandroom.workloads.compose.options import copy_folders, place_mounts, runtime_options

_SEEDING_LIMITS = Limits(disk="16MiB")  # the container writes only to the volumes
_LONGEST_HOSTNAME = 64
MakeJob = Callable[[Tenant, str, Limits, None], Job]


def _size(tenant: Tenant, limits: Limits) -> int | None:
    """Gives the quota of a stack's volumes together, which is that of each of its rooms' files."""
    stated = Limits(disk=SERVICE_LIMITS.disk if limits.disk is None else limits.disk)
    if tenant.policy:
        stated = tenant.policy.fit_limits(stated, stated.resolve(), counts_gas=False)
    return stated.resolve().disk


class StackVolumes:
    """The volumes of one stack. Close it after the stack's rooms."""

    def __init__(self, tenant: Tenant, project: Project, options: VolumeOptions) -> None:
        self.tenant, self.policy = tenant  # for DiskCeilings
        self.project = project
        self.options = options
        self.placements = place_mounts(project, options)
        self.archives: dict[str, IO[bytes] | None] = {}  # by the folder that each fills
        self.disks: dict[bool, str] = {}  # their names, by whether they are kept
        self.binds = LiveBinds(project, options)
        self.caller_takes_notes = False  # if not, those of the binds go to the log
        self.held = AsyncExitStack()
        self.undo = ExitStack()  # it runs on a close that comes before `commit`
        self._closing: asyncio.Task[None] | None = None

    def apply_to(self, name: str, record: RoomRecord) -> RoomRecord:
        """Gives a service's room its volumes and settings."""
        service = self.project.services[name]
        has_network = record.wall.private_networks and service.networks
        if has_network and not service.hostname and len(name) <= _LONGEST_HOSTNAME:
            service = replace(service, hostname=name)  # servers tell it to their peers
        placed, guards = self.placements[name], self.binds.guards
        options = runtime_options(service, self.options, placed, self.disks, guards)
        return record if options == RuntimeOptions() else replace(record, options=options)

    async def lend_empty_binds(self, name: str, uid: int) -> None:
        """`uid` is that of the service's user."""
        service = self.project.services[name]
        is_root = not uid and "DAC_OVERRIDE" not in dropped_capabilities(
            service.cap_drop, service.cap_add
        )
        if self.binds.mounts and not is_root and uid != DEFAULT_USER.ids[0]:
            await finish_in_thread(self.binds.lend_empty_folders, name, uid)

    def commit(self) -> None:
        """Notes that the stack has started, so that kept volumes which it has made stay."""
        self.undo.pop_all()

    def start_closing(self) -> "asyncio.Task[None]":
        async def close() -> None:
            self.held.push(self.undo)
            with logging_failure(f"Releasing the volumes of {self.project.name!r}"):
                await self.held.aclose()
            for note in () if self.caller_takes_notes else self.binds.take_notes():
                logger.warning("%s", printable(note))

        self._closing = self._closing or asyncio.create_task(close())
        return self._closing

    async def close(self) -> None:
        await asyncio.shield(self.start_closing())


class Volumes:
    """Makes the volumes of stacks, and removes kept ones."""

    def __init__(
        self,
        settings: Settings,
        drivers: Drivers,
        uploads: Uploads,
        ceilings: DiskCeilings,
        make_job: MakeJob,
    ) -> None:
        self._settings = settings
        self._drivers = drivers
        self._uploads = uploads
        self._ceilings = ceilings
        self._make_job = make_job
        self._open: set[StackVolumes] = set()

    def open(self, tenant: Tenant, project: Project, options: VolumeOptions) -> StackVolumes:
        """Only opens the uploads, so that nobody can remove one while the stack waits its turn."""
        volumes = StackVolumes(tenant, project, options)
        with ExitStack() as opened:
            for source, folder in copy_folders(options).items():
                volumes.archives[folder] = None
                if upload := options.copies[source]:
                    file = self._uploads.open(tenant.name, upload)
                    volumes.archives[folder] = opened.enter_context(file)
            self._open.add(volumes)
            volumes.held.callback(self._open.discard, volumes)
            volumes.held.push(opened.pop_all())
        return volumes

    async def make(
        self, volumes: StackVolumes, limits: Limits, records: Mapping[str, RoomRecord]
    ) -> None:
        """Makes the volumes, and fills them from the uploads and the images of the records."""
        if (binds := volumes.binds).mounts:
            volumes.held.push_async_callback(asyncio.to_thread, binds.close)
            await finish_in_thread(binds.start, self._settings, volumes.undo)
        if any(volumes.placements.values()):
            tenant = Tenant(volumes.tenant, volumes.policy)
            await self._open_disks(volumes, tenant, _size(tenant, limits))
            await self._fill(volumes, records)

    async def close(self) -> None:
        """Call it once all rooms have closed, and before their disks are."""
        await asyncio.gather(*(volumes.close() for volumes in self._open.copy()))

    async def _open_disks(self, volumes: StackVolumes, tenant: Tenant, size: int | None) -> None:
        disks = await self._drivers.disks()
        if not await disks.are_available():
            raise LimitUnenforceableError(
                f"The file system of {self._settings.home} cannot hold volumes or binds.",
                "Put SANDROOM_HOME on ext4, XFS, btrfs or F2FS; in Docker, on a volume.",
            )
        for is_kept in {p.is_kept for placed in volumes.placements.values() for p in placed}:
            if is_kept:
                disk = await self._open_kept(volumes, tenant, disks)
                disk.lower_size(size)
            else:
                disk = await disks.create(tenant.name, size)
                volumes.held.push_async_callback(disk.release)
            volumes.disks[is_kept] = disk.name
            if tenant.policy:
                await self._ceilings.add(volumes, disk, volumes.held.callback)

    async def _open_kept(self, volumes: StackVolumes, tenant: Tenant, disks: Disks) -> Disk:
        project, named_by = volumes.project.name, volumes.project.named_by
        if not project:
            raise InvalidRequestError("Volumes are kept under a project's name, and this has none.")
        if self._settings.bucket:
            raise UnsupportedError(
                "Volumes cannot be kept in a cluster, where the next stack may be on another node.",
                "Start the stack without keeping its volumes.",
            )
        kept = volumes.held.enter_context(kept_volumes.locked(self._settings, tenant.name, project))
        if record := kept.read():
            record.check_folder(named_by)
            with suppress(NotFoundError):  # a crash came while the disk was made or removed
                disk = await disks.open(record.disk)
                volumes.held.push_async_callback(disk.release)
                return disk
        # An image cannot grow, so it is as large as any later stack may ask for.
        disk = await disks.create(
            tenant.name, _size(tenant, Limits(disk="unlimited")), durable=True
        )
        volumes.held.push_async_callback(disk.release)
        volumes.undo.callback(kept.remove)

        def keep() -> None:
            folder = named_by or volumes.project.folder
            kept.write(
                kept_volumes.VolumesRecord(
                    tenant=tenant.name, project=project, disk=disk.name, named_by=folder
                )
            )
            disk.keep()

        await finish_in_thread(keep)
        return disk

    async def _fill(self, volumes: StackVolumes, records: Mapping[str, RoomRecord]) -> None:
        # As for the layer packer, the container is Sandroom's own, whatever the tenant's walls.
        job = self._make_job(Tenant(volumes.tenant), catalog.BASE.name, _SEEDING_LIMITS, None)
        everything = [each for placed in volumes.placements.values() for each in placed]
        try:
            if binds := [each for each in everything if each.mount.type == "bind"]:
                await seeding.unpack_copies(job, volumes.disks[False], volumes.archives, binds)
            for name, placed in volumes.placements.items():
                if own := [each for each in placed if each.mount.type == "volume"]:
                    await seeding.seed_volumes(
                        job, records[name].contents or Contents(), own, volumes.disks
                    )
        except DiskFullError as error:
            full = DiskFullError(
                "The stack's volumes and binds do not fit on its disk.",
                "Raise limits.disk, bind less, or free some of the tenant's storage.",
            )
            full.errno = error.errno
            raise full from None
        finally:
            for file in filter(None, volumes.archives.values()):
                file.close()  # or a removed upload would take its space for the stack's life

    async def kept(self, tenant: str) -> list[KeptVolumesInfo]:
        return await asyncio.to_thread(kept_volumes.of_tenant, self._settings, tenant)

    async def remove(self, tenant: str, project: str, folder: str) -> bool:
        """Removes a project's kept volumes, and says whether it had any."""

        def remove() -> bool:
            with kept_volumes.locked(self._settings, tenant, project) as kept:
                if record := kept.read():
                    record.check_folder(folder)
                return kept.remove()

        return await asyncio.to_thread(remove)

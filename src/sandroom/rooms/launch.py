"""Gathers what a record's room starts on, and has the wall's driver start it."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from sandroom.api.diagnostics import logger
from sandroom.api.errors import UnsupportedError, WallUnavailableError
from sandroom.api.images import Contents
from sandroom.api.settings import Settings
from sandroom.api.slices import current_account
from sandroom.images.apt_layer import apt_layer, has_dpkg
from sandroom.linux.host import machine_memory
from sandroom.rooms.admission import MemoryAdmission
from sandroom.rooms.identity import RoomIdentity
from sandroom.rooms.linux_room import LinuxRoom
from sandroom.rooms.open_room import OpenLinuxRoom, OpenRoom
from sandroom.rooms.pool import Pools
from sandroom.rooms.record import RoomRecord
from sandroom.rooms.users import range_hint
from sandroom.storage import package_users
from sandroom.walls.driver import LaunchConfig, LinuxDriver, LinuxInstance
from sandroom.walls.drivers import Drivers

if TYPE_CHECKING:
    from sandroom.linux.bridges import Interface
    from sandroom.rooms.packages import OpenInternal
    from sandroom.rooms.snapshots.checkpoints import Checkpoints, RestoreSource
    from sandroom.rooms.snapshots.layers import Layers

# About what a new instance takes of the host's memory, without and with a kernel of its own.
_NEW_ROOM, _NEW_KERNEL = 2 << 20, 32 << 20


class _CommandLine(list[str]):
    """Arguments that are joined into a string only if the log line is written."""

    def __str__(self) -> str:
        import shlex

        return shlex.join(self)


def _interfaces(identity: RoomIdentity) -> "tuple[Interface, ...]":
    """Gives the room's places on private networks, which all of its instances take in turn."""
    member, wall = identity.record.member, identity.record.wall
    if member and not wall.private_networks:
        raise UnsupportedError(
            f"The {wall.name} wall cannot put rooms on a network together.",
            "Use the container or the gvisor wall.",
        )
    return member.interfaces if member else ()


def _in_tenant_cgroup(config: LaunchConfig, identity: RoomIdentity) -> LaunchConfig:
    return replace(config, cgroup_tenant=identity.tenant) if identity.policy else config


class Launcher:
    """Starts the instance for a record.

    `layers` and `checkpoints` are functions, since a plain room never loads those modules.
    """

    def __init__(
        self,
        settings: Settings,
        drivers: Drivers,
        pools: Pools,
        memory: MemoryAdmission,
        layers: "Callable[[], Layers]",
        checkpoints: "Callable[[], Checkpoints]",
    ) -> None:
        self._settings = settings
        self._drivers = drivers
        self._pools = pools
        self._memory = memory
        self._layers = layers
        self._checkpoints = checkpoints

    async def start_isolate(self, record: RoomRecord, identity: RoomIdentity) -> OpenRoom:
        driver = await self._drivers.get(record.wall.name)
        from sandroom.rooms.isolate_room import IsolateRoom
        from sandroom.rooms.open_isolate import OpenIsolate
        from sandroom.walls.isolate.driver import IsolateConfig, IsolateInstance

        config = IsolateConfig.of(record.spec, record.quota)
        if blob := record.origin and record.origin.memory:
            blob_store = self._layers().blob_store
            config = config._replace(read_snapshot=lambda: blob_store.checked(blob).read_bytes())
        async with self._memory.admit(identity, _NEW_ROOM):
            instance = await driver.start(config)
        assert isinstance(instance, IsolateInstance)
        logger.debug("Room %s runs in this process", record.id)
        self._memory.add(room := IsolateRoom(record, driver, config, instance, identity))
        return OpenIsolate(room)

    @asynccontextmanager
    async def open_image(self, tenant: str, name: str) -> AsyncIterator[Contents]:
        """Yields an image's contents, and keeps its layers from being collected meanwhile."""
        from sandroom.rooms.snapshots.images import open_image

        async with self._layers().blob_store.in_use():
            yield await open_image(self._layers(), tenant, name)

    async def _system_layer(self, record: RoomRecord, driver: LinuxDriver) -> Path | None:
        """Gives the layer that makes the host's /usr copy-on-write, if the room needs it."""
        contents, network = record.contents or Contents(), record.spec.network
        if record.disk_name:
            is_needed = record.writable_usr
        elif record.origin and record.origin.checkpoint:
            is_needed = record.origin.checkpoint.shape.writable_usr
        else:
            may_use_apt = bool(network and network.registries and driver.guarantees.root_user)
            has_sudo = record.spec.sudo is True
            is_needed = (may_use_apt and has_dpkg()) or contents.changes_usr or has_sudo
        if contents.base is not None or not is_needed:
            return None
        layer = await apt_layer(self._settings, driver.system_owner)
        if contents.changes_usr and not layer:
            from sandroom.linux.host.mounts import usr_remedy

            raise UnsupportedError(
                "This image or snapshot changes the host's /usr, which cannot be overlaid here.",
                f"{usr_remedy()} An image with a system of its own needs no such overlay.",
            )
        return layer

    async def configure(self, record: RoomRecord, open_internal: "OpenInternal") -> LaunchConfig:
        """Installs the packages and unpacks the layers that a Linux room needs."""
        driver, spec = await self._drivers.linux(record.wall.name), record.spec
        own_system = record.contents is not None and record.contents.base is not None
        if own_system and (spec.packages or spec.preload):
            raise UnsupportedError(
                "packages= and preload= use the host's Python, and this image has a system of its "
                "own.",
                "Add packages to the image with .pip().",
            )
        if spec.sudo is True and not driver.guarantees.root_user:
            raise UnsupportedError(
                "sudo=True needs a range of ids. This account has none, so its rooms have no root.",
                range_hint(),
            )
        mounts = spec.mounts
        if record.options:
            from sandroom.rooms.runtime_options import check
            from sandroom.walls.options import staged_mounts

            check(record, record.options)
            mounts = staged_mounts(record.options, mounts)
        layers: tuple[Path, ...] = ()
        if spec.packages:
            from sandroom.rooms.packages import package_layer

            layers = (await package_layer(self._settings, driver, spec.packages, open_internal),)
        system_layer = await self._system_layer(record, driver)
        for layer in filter(None, (*layers, system_layer)):
            package_users.add(layer, record.tenant)
        on_disk = record.needs_disk or (
            record.on_disk and await (await self._drivers.disks()).are_available()
        )
        limits = {limit: getattr(record.quota, limit) for limit in LaunchConfig.LIMITS}
        if record.on_disk and not on_disk:  # a size that was meant for a disk must not take all RAM
            bounds = (record.quota.disk, record.most_in_memory, machine_memory() // 2)
            limits["disk"] = min(filter(None, bounds))
        # Rooms that are copied from one template or saved state have things in common.
        is_copied = bool(spec.preload) or record.wall.own_kernel
        # An image's hard links part as in Docker, or most rooms would pay for each write.
        is_resumed = record.origin or record.disk_name
        return LaunchConfig(
            **limits,
            on_disk=on_disk,
            disk_name=record.disk_name,
            durable=spec.keep,
            own_system=own_system,
            trees=await self._layers().trees(record.contents) if record.contents else (),
            layers=layers,
            system_layer=system_layer,
            hard_links=bool(is_resumed and record.contents and record.contents.hard_links),
            preload=spec.preload,
            tenant=record.tenant if is_copied or on_disk else "",
            mounts=mounts,
            options=record.options,
        )

    async def start(
        self, record: RoomRecord, config: LaunchConfig, identity: RoomIdentity
    ) -> OpenLinuxRoom:
        driver, asked_ns = await self._drivers.linux(record.wall.name), time.time_ns()
        config = _in_tenant_cgroup(config, identity)
        size = _NEW_KERNEL if record.wall.own_kernel else _NEW_ROOM
        account = current_account.get()
        is_slow = record.wall.own_kernel or config.preload or config.on_disk or config.volumes
        slots = account and (account.launches if is_slow else account.quick_launches)
        async with self._memory.admit(identity, size), slots or nullcontext():
            if account and slots and slots.locked():  # a launch takes the loop for milliseconds
                await account.next_turn()
            if interfaces := _interfaces(identity):  # gVisor takes them only as it starts
                instance = await driver.start(config, interfaces)
            else:
                instance = await self._pools.take(driver, config)
        if record.wall.own_kernel:
            instance.resume()  # it was paused in the pool
        return self._open(record, driver, config, instance, identity, asked_ns)

    async def load_checkpoint(self, record: RoomRecord, config: LaunchConfig) -> "RestoreSource":
        assert record.origin and record.origin.checkpoint
        driver = await self._drivers.linux(record.wall.name)
        return await self._checkpoints().load(record.origin.checkpoint, driver, config)

    async def restore(
        self, record: RoomRecord, restore_source: "RestoreSource", identity: RoomIdentity
    ) -> OpenLinuxRoom:
        """Starts an instance from saved memory. The room's processes stay frozen."""
        from sandroom.api.checkpoints import cannot_restore
        from sandroom.walls.jail.driver import JailDriver
        from sandroom.walls.jail.instance import saved_size

        driver, asked_ns = await self._drivers.linux(record.wall.name), time.time_ns()
        assert isinstance(driver, JailDriver)
        config, saved = _in_tenant_cgroup(restore_source.config, identity), restore_source.saved
        try:
            async with self._memory.admit(identity, _NEW_KERNEL + saved_size(saved.folder.path)):
                instance = await driver.restore(config, saved, _interfaces(identity))
        except WallUnavailableError as error:
            if not record.origin:
                raise
            raise cannot_restore(error.message.removesuffix(".")) from None
        return self._open(record, driver, config, instance, identity, asked_ns)

    def _open(
        self,
        record: RoomRecord,
        driver: LinuxDriver,
        config: LaunchConfig,
        instance: LinuxInstance,
        identity: RoomIdentity,
        asked_ns: int,
    ) -> OpenLinuxRoom:
        logger.debug("Room %s was launched by: %s", record.id, _CommandLine(instance.command))
        room: LinuxRoom
        if record.wall.sleeps_on_disk:
            from sandroom.rooms.guest_room import GuestRoom

            room = GuestRoom(record, driver, config, instance, identity)
            room.idles_on_disk = self._settings.sleep_to_disk
        else:
            room = LinuxRoom(record, driver, config, instance, identity)
        room.started_ns = asked_ns
        self._memory.add(room)
        return OpenLinuxRoom(room)

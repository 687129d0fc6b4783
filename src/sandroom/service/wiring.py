"""The one place where Sandroom's parts are made and given to each other.

Only the program that starts Sandroom holds a `Wiring`: the embedded transport, or a server. No
part and no handler sees it. The parts beyond plain rooms are imported when first needed.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from sandroom.api.diagnostics import logging_failure
from sandroom.api.metering import RateCard
from sandroom.api.operations.rooms import Expose
from sandroom.api.results import State
from sandroom.api.settings import Settings, need_linux
from sandroom.rooms.admission import Admission, MemoryAdmission
from sandroom.rooms.factory import RoomFactory
from sandroom.rooms.launch import Launcher
from sandroom.rooms.managed_room import ManagedRoom
from sandroom.rooms.open_room import OpenLinuxRoom
from sandroom.rooms.pool import Pools
from sandroom.rooms.registry import Registry
from sandroom.rooms.run_store import RunStore
from sandroom.rooms.usage_counter import UsageCounter
from sandroom.service.dispatcher import Dispatcher
from sandroom.service.handler import Handlers, handlers_in
from sandroom.service.handlers import in_room, on_room
from sandroom.service.handlers.rooms import RoomHandlers
from sandroom.walls.catalog import default_wall
from sandroom.walls.drivers import Drivers

if TYPE_CHECKING:
    from sandroom.rooms.forks import Forks
    from sandroom.rooms.keeping.keeper import Keeper
    from sandroom.rooms.snapshots.layers import Layers
    from sandroom.rooms.snapshots.manager import Snapshots
    from sandroom.rooms.snapshots.quota import StorageQuota
    from sandroom.workloads.builds.builder import Builder
    from sandroom.workloads.compose.stacks import Stacks
    from sandroom.workloads.compose.volumes import Volumes

_STACKS_STOP_SECONDS = 30  # a compose file's grace periods must not keep a process from ending
# The families of operations that are all about Linux rooms, with what each is called in an error.
_NEED_LINUX = {
    "images": "An image",
    "databases": "A database",
    "agents": "An agent",
    "stacks": "A compose stack",
}


class Wiring:
    """Its parts live on one event loop, whose thread must outlast the rooms.

    A server may replace `admission` and `id_prefix` before the first operation, and `on_state` at
    any time.
    """

    def __init__(self, settings: Settings, rates: RateCard | None = None) -> None:
        self.settings = settings
        self.default_wall = default_wall(settings)
        self.store = RunStore(settings)
        self.usage = UsageCounter(self.store.journal.append)
        self.registry = Registry(self.store, self.keeper_if_needed)
        self.store.on_first_sweep = self._sweep_stored_rooms
        self.dispatcher = Dispatcher(self.registry, self._handlers, lambda: self._quota)
        self.admission = Admission(settings.max_rooms)
        self.id_prefix = "rm-"
        self.on_state: Callable[[str, State], None] = lambda room, state: None
        self._rates = rates
        self._drivers = Drivers(settings, self.store.run.folder)
        self._pools = Pools(settings.pool)
        self.memory = MemoryAdmission(self._drivers, self._pools)

    @cached_property
    def factory(self) -> RoomFactory:
        launcher = Launcher(
            self.settings,
            self._drivers,
            self._pools,
            self.memory,
            layers=lambda: self.layers,
            checkpoints=lambda: self.snapshots.checkpoints,
        )
        return RoomFactory(
            default_wall=self.default_wall,
            id_prefix=self.id_prefix,
            admission=self.admission,
            launcher=launcher,
            registry=self.registry,
            store=self.store,
            usage=self.usage,
            snapshots=lambda: self.snapshots,
            layers=lambda: self.layers,
            open_databases=self._open_databases,
            disk_ceilings=lambda: self._quota.disk_ceilings,
            keep=lambda room: self.keeper.keep(room),
            on_state=lambda room, state: self.on_state(room, state),
        )

    @cached_property
    def layers(self) -> "Layers":
        from sandroom.rooms.snapshots.layers import Layers

        return Layers(self.settings, self._drivers, self._pools)

    @cached_property
    def _quota(self) -> "StorageQuota":
        from sandroom.rooms.snapshots.quota import StorageQuota

        return StorageQuota(self.settings, self.layers)

    @cached_property
    def snapshots(self) -> "Snapshots":
        from sandroom.rooms.snapshots.manager import Snapshots

        return Snapshots(self.settings, self.layers)

    @cached_property
    def _builder(self) -> "Builder":
        from sandroom.workloads.builds.builder import Builder

        return Builder(
            self.settings, self.factory, self.admission, self.layers, self.store, self._quota
        )

    @cached_property
    def _volumes(self) -> "Volumes":
        from sandroom.storage.uploads import Uploads
        from sandroom.workloads.compose.volumes import Volumes

        uploads, ceilings = Uploads(self.layers.blob_store), self._quota.disk_ceilings
        return Volumes(self.settings, self._drivers, uploads, ceilings, self._builder.job)

    @cached_property
    def _stacks(self) -> "Stacks":
        from sandroom.workloads.compose.stacks import Stacks

        parts = self.factory, self.admission, self.registry, self.layers, self.store
        return Stacks(*parts, self._quota, self._volumes)

    def stacks_if_used(self) -> "Stacks | None":
        return vars(self).get("_stacks")

    @cached_property
    def keeper(self) -> "Keeper":
        need_linux("A kept room")
        from sandroom.rooms.keeping.keeper import Keeper

        return Keeper(
            self.settings,
            self.registry,
            self.factory,
            self.snapshots,
            self.layers,
            journal=self.store.journal.append,
            on_taken=self._on_taken,
        )

    def keeper_if_needed(self) -> "Keeper | None":
        with suppress(FileNotFoundError), os.scandir(f"{self.settings.home}/rooms") as entries:
            if any(entries):
                return self.keeper
        return None

    def _sweep_stored_rooms(self) -> None:
        with logging_failure("Removing expired rooms"):
            if keeper := self.keeper_if_needed():
                keeper.sweep()

    async def _on_taken(self, room: ManagedRoom) -> None:
        expose = self.dispatcher.handler_of(Expose).function
        for port in list(room.exposed):
            if expose is on_room.expose and not room.exposed[port]:
                del room.exposed[port]  # a server's preview asked for a key, and this would not
                room.previews.pop(port, None)
            else:
                await expose(room, Expose(room=room.id, port=port))
        if room.workload:
            from sandroom.workloads.databases.databases import reopen_dsn

            await reopen_dsn(room)

    def _forks(self) -> "Forks":
        from sandroom.rooms.forks import Forks

        return Forks(self.factory, self.snapshots, self.layers)

    async def _open_databases(self, opened: OpenLinuxRoom) -> None:
        from sandroom.workloads.databases.databases import open_databases

        await open_databases(self.registry, opened.room)

    def _handlers(self, family: str) -> Handlers:
        """Gives the handlers for one module of `api.operations`."""
        if family in _NEED_LINUX:
            need_linux(_NEED_LINUX[family])
        dispatch = self.dispatcher.dispatch
        match family:
            case "snapshots":
                from sandroom.rooms.restore import Restorer
                from sandroom.service.handlers.snapshots import SnapshotHandlers

                restorer = Restorer(self.factory, self.snapshots, self.layers)
                return handlers_in(
                    SnapshotHandlers(self.registry, self.snapshots, self._quota, restorer)
                )
            case "logs":
                from sandroom.service.handlers.logs import LogHandlers

                return handlers_in(
                    LogHandlers(self.store, self.usage, self._rates, lambda: self._quota.accounting)
                )
            case "approvals":
                from sandroom.service.handlers.approvals import ApprovalHandlers

                return handlers_in(ApprovalHandlers(self.registry, self.store))
            case "images":
                from sandroom.service.handlers.images import ImageHandlers
                from sandroom.workloads.builds.importer import Importer

                images = self._builder.images
                importer = Importer(self.settings, images, self.layers, self.store, self._quota)
                return handlers_in(ImageHandlers(images, self._builder, importer))
            case "transfers":
                from sandroom.service.handlers import batches

                return handlers_in(batches)
            case "contexts":
                from sandroom.service.handlers import contexts

                return handlers_in(contexts)
            case "functions":
                from sandroom.service.handlers import functions

                return handlers_in(functions)
            case "uploads":
                from sandroom.service.handlers.uploads import UploadHandlers

                return handlers_in(UploadHandlers(self.layers.blob_store, self._quota))
            case "databases":
                from sandroom.service.handlers.databases import DatabaseHandlers
                from sandroom.workloads.databases.databases import Databases

                databases = Databases(self.settings, self.factory, self.snapshots, self.layers)
                return DatabaseHandlers(self.registry, databases).table()
            case "agents":
                from sandroom.service.handlers.agents import AgentHandlers
                from sandroom.workloads.agents.agents import Agents

                agents = Agents(self.factory, self._builder, self.layers, self.store)
                return AgentHandlers(self.registry, agents, dispatch).table()
            case "stacks":
                from sandroom.service.handlers.stacks import StackHandlers

                return handlers_in(StackHandlers(self._stacks, dispatch))
            case _:
                return handlers_in(
                    in_room,
                    on_room,
                    RoomHandlers(
                        self.registry, self.factory, self._forks, lambda: self.keeper, dispatch
                    ),
                )

    async def close(self) -> None:
        if stacks := self.stacks_if_used():
            await stacks.close_all(_STACKS_STOP_SECONDS)
        await self.registry.close_all()
        if "keeper" in vars(self):
            self.keeper.stop_sweeping()
        if "_volumes" in vars(self):
            await self._volumes.close()
        await self.memory.close()
        await self._pools.close()
        await self._drivers.close()
        if "layers" in vars(self):
            with logging_failure("Removing unused layers"):
                await self.layers.close()
        self.store.close()

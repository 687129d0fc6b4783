"""Creates stacks, whole or not at all, and finds a tenant's by id."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import partial

from msgspec.structs import replace

from sandroom.api.audit import Audit
from sandroom.api.errors import NotFoundError, RoomClosedError, RoomLostError, naming
from sandroom.api.limits import Limits, deadline
from sandroom.api.operations.stacks import CreateStack
from sandroom.api.specs import RoomSpec
from sandroom.api.tenants import Tenant
from sandroom.api.threads import run_to_completion, run_together
from sandroom.api.volumes import KeptVolumesInfo
from sandroom.rooms.admission import Admission
from sandroom.rooms.factory import RoomFactory
from sandroom.rooms.managed_room import ManagedRoom
from sandroom.rooms.record import RoomRecord
from sandroom.rooms.registry import Registry
from sandroom.rooms.run_store import RunStore
from sandroom.rooms.snapshots.images import open_image
from sandroom.rooms.snapshots.layers import Layers
from sandroom.rooms.snapshots.quota import StorageQuota
from sandroom.workloads.compose import services
from sandroom.workloads.compose.stack import Stack
from sandroom.workloads.compose.volumes import StackVolumes, Volumes


class Stacks:
    """The open stacks of this process. None outlives it."""

    def __init__(
        self,
        factory: RoomFactory,
        admission: Admission,
        registry: Registry,
        layers: Layers,
        store: RunStore,
        quota: StorageQuota,
        volumes: Volumes,
    ) -> None:
        self._factory = factory
        self._admission = admission
        self._registry = registry
        self._layers = layers
        self._store = store
        self._quota = quota
        self._volumes = volumes
        self._open: dict[str, Stack] = {}

    def of(self, tenant: str) -> list[Stack]:
        return [stack for stack in self._open.values() if stack.tenant == tenant]

    async def find(self, tenant: str, stack_id: str) -> Stack:
        """Gives an open stack, or raises why there is none. Another tenant's does not exist."""
        if (stack := self._open.get(stack_id)) and stack.tenant == tenant:
            return stack
        if not self._registry.find(tenant, stack_id):
            why = await self._registry.why_gone(tenant, stack_id)  # its first room has its id
            if isinstance(why, RoomClosedError):
                raise type(why)(f"The stack has ended. {why.message}", "Create a new one.")
        raise NotFoundError(f"There is no stack {stack_id!r:.80}.")

    async def close_all(self, seconds: float, lost: RoomLostError | None = None) -> list[str]:
        """Stops every stack in order within that time, as the process ends. Returns their ids."""
        stacks = list(self._open.values())
        await asyncio.gather(*(stack.close(within=seconds, lost=lost) for stack in stacks))
        return [stack.id for stack in stacks]

    async def kept_volumes(self, tenant: str) -> list[KeptVolumesInfo]:
        return await self._volumes.kept(tenant)

    async def remove_volumes(self, tenant: str, project: str, folder: str) -> bool:
        """Removes a project's kept volumes, and says whether it had any."""
        if had_any := await self._volumes.remove(tenant, project, folder):
            Audit(self._store.journal.append, tenant, "").record_end(
                "volumes.removed", name=project
            )
        return had_any

    async def create(
        self,
        tenant: Tenant,
        op: CreateStack,
        specs: Mapping[str, RoomSpec],
        publish: Callable[[Stack], Awaitable[None]],
    ) -> Stack:
        """Starts a stack. `specs` has each service's room, and `publish` opens their ports.

        Every room is up before any command starts, so no service looks for a peer in vain.
        """
        self._store.sweep_once()
        stack, volumes = None, self._volumes.open(tenant, op.project, op.volumes)
        try:
            async with self._layers.blob_store.in_use():  # until the rooms hold their layers
                records = await self._resolve(tenant, op, specs)
                await self._admission.enter(tenant.name, tenant.policy, len(records))
                stack = self._new_stack(tenant, op, records, volumes)
                await self._start_rooms(tenant, stack, records, op.spec.limits)
            for name in op.project.services:
                uid, _ = stack.service(name).room.exec_defaults.user.ids
                await volumes.lend_empty_binds(name, uid)
            stack.warnings += volumes.binds.take_notes()
            await self._quota.check(tenant)
            await publish(stack)
            await stack.start(deadline(op.timeout, None))
        except BaseException as error:
            if stack:
                stack.audit.record_end("stack.failed", error=getattr(error, "code", "interrupted"))
                await run_to_completion(stack.close(op.abort_seconds, within=op.abort_seconds))
            await volumes.close()
            raise
        volumes.commit()
        stack.audit.record_end("stack.ready")
        return stack

    async def _resolve(
        self, tenant: Tenant, op: CreateStack, specs: Mapping[str, RoomSpec]
    ) -> dict[str, RoomRecord]:
        """Gives each service's record. Most refusals come here, before anything has started."""
        wall = self._factory.linux_wall(tenant, op.spec.wall, "run a compose project")
        records, configs = {}, {}
        for name, service in op.project.services.items():
            with naming(f"Service {name}"):
                record = self._factory.resolve(tenant, replace(specs[name], wall=wall))
                contents = await open_image(self._layers, tenant.name, service.image)
            configs[name] = services.image_config(service, contents.config)
            if contents.base is not None and not configs[name].workdir:
                configs[name] = replace(configs[name], workdir="/")  # as for `docker exec`
            records[name] = replace(record, contents=replace(contents, config=configs[name]))
        services.check_conditions(op.project, configs)
        members = services.members(op.project, record.wall)
        return {name: replace(it, member=members.get(name)) for name, it in records.items()}

    def _new_stack(
        self,
        tenant: Tenant,
        op: CreateStack,
        records: Mapping[str, RoomRecord],
        volumes: StackVolumes,
    ) -> Stack:
        stack_id = next(iter(records.values())).id
        audit = Audit(self._store.journal.append, tenant.name, stack_id)
        stack = Stack(stack_id, tenant.name, op.project, op.spec.labels, audit, volumes)
        for name, service in op.project.services.items():
            for limit in services.limits_above(service, op.spec.limits):
                most = getattr(op.spec.limits, limit)
                stack.warnings.append(f"{name} asks for more {limit} than {most}, and gets that.")
        return stack

    async def _start_rooms(
        self, tenant: Tenant, stack: Stack, records: Mapping[str, RoomRecord], limits: Limits
    ) -> None:
        """Starts the rooms side by side. Each has a slot already, which it keeps until it goes."""
        leave, unstarted = partial(self._admission.leave, tenant.name), set(records)

        async def start_room(name: str, record: RoomRecord) -> None:
            with naming(f"Service {name}"):
                opened = await self._factory.start(tenant, stack.volumes.apply_to(name, record))
            room = opened.room.identity
            assert isinstance(room, ManagedRoom)
            unstarted.remove(name)
            room.when_gone(leave)
            stack.add(name, room, opened)

        try:
            rooms = [f"{name}={record.id}" for name, record in records.items()]
            stack.audit.record("stack.created", name=stack.project.name, services=rooms)
            stack.when_gone(partial(stack.audit.record_end, "stack.closed"))
            await self._volumes.make(stack.volumes, limits, records)
            await run_together(start_room(*each) for each in records.items())
            self._open[stack.id] = stack
            stack.when_gone(partial(self._open.pop, stack.id))
        finally:
            for _ in unstarted:
                leave()
            stack.end_with_rooms()

"""Handlers for stacks. What concerns one room is dispatched, so it is authorised and audited."""

import asyncio
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from sandroom.api.errors import ForbiddenError, RoomClosedError, naming
from sandroom.api.operations import rooms
from sandroom.api.operations import stacks as ops
from sandroom.api.results import Output
from sandroom.api.stacks import ServiceInfo, StackInfo
from sandroom.api.threads import run_to_completion
from sandroom.api.volumes import KeptVolumesInfo, host_mounts
from sandroom.service.authority import authorised, need_scope
from sandroom.service.handler import Caller, Dispatch, handles
from sandroom.workloads.compose import services
from sandroom.workloads.compose.stack import Stack
from sandroom.workloads.compose.stacks import Stacks
from sandroom.workloads.compose.supervisor import Supervisor

_FIRST_UNPRIVILEGED_PORT = 1024


class StackHandlers:
    def __init__(self, stacks: Stacks, dispatch: Dispatch) -> None:
        self._stacks = stacks
        self._dispatch = dispatch

    @handles(ops.CreateStack)
    async def create(self, caller: Caller, op: ops.CreateStack) -> StackInfo:
        need_scope(caller, "exec")
        if op.exposes_ports:
            need_scope(caller, "doors")
        if op.volumes.guarded and caller.policy and not caller.policy.host_access:
            raise ForbiddenError("This tenant may not guard the server's folders.", "Name none.")
        services.check_request(op.project, op.spec)
        specs = {}
        for name in op.project.services:
            with naming(f"Service {name}"):
                spec = services.room_spec(op.project, name, op.spec)
                if binds := host_mounts(op.project.services[name], op.volumes):
                    spec = replace(spec, mounts=(*spec.mounts, *binds))
                specs[name] = authorised(caller, rooms.CreateRoom(spec=spec)).spec
        publish = partial(self._publish, caller)
        return (await self._stacks.create(caller.owner, op, specs, publish)).info

    async def _publish(self, caller: Caller, stack: Stack) -> None:
        """Exposes the services' ports. A tenant never chooses a port of the server's."""
        for name, service in stack.project.services.items():
            supervisor = stack.service(name)
            exposed = supervisor.room.identity.exposed
            for port in service.ports:
                # Local programs trust a privileged port to be the administrator's.
                if not caller.policy and (port.published or 0) >= _FIRST_UNPRIVILEGED_PORT:
                    exposed.setdefault(port.target, port.published or 0)
                request = rooms.Expose(room=supervisor.room.id, port=port.target)
                with naming(f"Service {name}"):
                    supervisor.ports[port.target] = await self._dispatch(caller, request, None)
                if port.published not in (None, exposed[port.target]):
                    stack.warnings.append(
                        f"{name} cannot have the host's port {port.published}. ps() gives the URL "
                        f"of its port {port.target}."
                    )

    @handles(ops.ListStacks)
    async def list_open(self, caller: Caller, op: ops.ListStacks) -> list[StackInfo]:
        return [stack.info for stack in self._stacks.of(caller.tenant)]

    @handles(ops.GetStack)
    async def describe(self, caller: Caller, op: ops.GetStack) -> StackInfo:
        return (await self._stacks.find(caller.tenant, op.stack)).info

    async def _service(self, caller: Caller, stack: str, service: str) -> Supervisor:
        return (await self._stacks.find(caller.tenant, stack)).service(service)

    @handles(ops.ReadServiceLogs)
    async def read_logs(self, caller: Caller, op: ops.ReadServiceLogs) -> Output:
        service = await self._service(caller, op.stack, op.service)
        return await service.read_logs(op.offset, wait=op.wait)

    @handles(ops.StopService)
    async def stop(self, caller: Caller, op: ops.StopService) -> ServiceInfo:
        service = await self._service(caller, op.stack, op.service)
        service.room.audit.record("service.stop")
        await run_to_completion(service.stop(op.grace_period))
        return service.info

    @handles(ops.RestartService)
    async def restart(self, caller: Caller, op: ops.RestartService) -> ServiceInfo:
        service = await self._service(caller, op.stack, op.service)
        service.room.audit.record("service.restart")

        async def stop_and_start() -> None:
            await service.stop(op.grace_period)
            service.start()

        await run_to_completion(stop_and_start())
        await service.until_ready()
        return service.info

    @handles(ops.SetStackNetwork)
    async def set_network(self, caller: Caller, op: ops.SetStackNetwork) -> None:
        """Every service is tried, so that neither an error nor a cancel leaves a door open."""
        stack = await self._stacks.find(caller.tenant, op.stack)

        async def set_one(name: str) -> None:
            request = rooms.SetNetwork(room=stack.service(name).room.id, network=op.network)
            with naming(f"Service {name}"), suppress(RoomClosedError):
                await self._dispatch(caller, request, None)

        async def set_all() -> None:
            names = filter(stack.project.has_way_out, stack.project.services)
            for failure in await asyncio.gather(*map(set_one, names), return_exceptions=True):
                if failure:
                    raise failure

        await run_to_completion(set_all())

    @handles(ops.ListVolumes)
    async def list_volumes(self, caller: Caller, op: ops.ListVolumes) -> list[KeptVolumesInfo]:
        return await self._stacks.kept_volumes(caller.tenant)

    @handles(ops.RemoveVolumes)
    async def remove_volumes(self, caller: Caller, op: ops.RemoveVolumes) -> bool:
        return await self._stacks.remove_volumes(caller.tenant, op.project, op.folder)

    @handles(ops.CloseStack)
    async def close(self, caller: Caller, op: ops.CloseStack) -> list[str]:
        with suppress(RoomClosedError):
            stack = await self._stacks.find(caller.tenant, op.stack)
            stack.volumes.caller_takes_notes = True
            await stack.close(op.grace_period)
            return stack.volumes.binds.take_notes()
        return []

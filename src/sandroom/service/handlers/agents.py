"""One handler for each operation on agents."""

from contextlib import suppress
from typing import Any

from msgspec.structs import asdict

from sandroom.api.agents import AgentInfo, AgentResult
from sandroom.api.capture import Emit
from sandroom.api.errors import RoomClosedError
from sandroom.api.operations import agents as ops
from sandroom.api.operations import rooms as room_ops
from sandroom.api.operations.transfers import CancelTransfer
from sandroom.api.specs import Network
from sandroom.rooms.engine import Engine
from sandroom.service.authority import need_scope
from sandroom.service.dispatcher import Dispatcher
from sandroom.service.registry import Caller, in_engine
from sandroom.workloads.agents.probe import check_repository
from sandroom.workloads.agents.registry import Agents


def _check_extra(caller: Caller, network: Network | None) -> None:
    if network:
        need_scope(caller, "doors")


@in_engine(ops.CreateAgent, streams=True)
async def _create(
    engine: Engine, caller: Caller, op: ops.CreateAgent, emit: Emit | None
) -> AgentInfo:
    _check_extra(caller, op.network)
    return await engine.part(Agents).create(caller.tenant, caller.policy, op, emit)


@in_engine(ops.CheckRepository)
async def _check(engine: Engine, caller: Caller, op: ops.CheckRepository) -> None:
    _check_extra(caller, op.network)
    await check_repository(engine, caller.tenant, caller.policy, op)


@in_engine(ops.ListAgents)
async def _list(engine: Engine, caller: Caller, op: ops.ListAgents) -> list[AgentInfo]:
    return engine.part(Agents).describe(caller.tenant)


@in_engine(ops.GetAgent)
async def _get(engine: Engine, caller: Caller, op: ops.GetAgent) -> AgentInfo:
    return (await engine.part(Agents).get(caller.tenant, op.agent)).info


@in_engine(ops.CloseAgent)
async def _close(engine: Engine, caller: Caller, op: ops.CloseAgent) -> None:
    with suppress(RoomClosedError):
        await (await engine.part(Agents).get(caller.tenant, op.agent)).room.close()


@in_engine(ops.RunAgent, streams=True)
async def _run(engine: Engine, caller: Caller, op: ops.RunAgent, emit: Emit | None) -> AgentResult:
    agent = await engine.part(Agents).get(caller.tenant, op.agent)
    return await agent.run(op, caller.policy, emit)


def _as_in_room(operation: type[ops.OnAgent[Any]], twin: type[room_ops.OnRoom[Any]]) -> None:
    """The agent could do as much, so its scope is enough."""

    @in_engine(operation, streams=True)
    async def handle(engine: Engine, caller: Caller, op: Any, emit: Emit | None) -> Any:
        fields = asdict(op)
        agent = await engine.part(Agents).get(caller.tenant, fields.pop("agent"))
        in_room = twin(room=agent.room.id, **fields)
        return await Dispatcher(engine).dispatch(caller._replace(scopes=None), in_room, emit)


_as_in_room(ops.ExecInAgent, room_ops.Exec)
_as_in_room(ops.ReadAgentFile, room_ops.ReadFile)
_as_in_room(ops.WriteAgentFile, room_ops.WriteFile)
_as_in_room(ops.CancelAgentTransfer, CancelTransfer)

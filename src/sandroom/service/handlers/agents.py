"""Handlers for coding agents."""

from contextlib import suppress
from typing import Any

from msgspec.structs import asdict

from sandroom.api.agents import AgentInfo, AgentResult
from sandroom.api.capture import Emit
from sandroom.api.errors import RoomClosedError
from sandroom.api.operations import agents as ops
from sandroom.api.operations import rooms, transfers
from sandroom.api.operations.base import OnRoom
from sandroom.rooms.registry import Registry
from sandroom.service.authority import need_scope
from sandroom.service.handler import Caller, Dispatch, Handler, Handlers, handlers_in, handles
from sandroom.workloads.agents.agent import LiveAgent
from sandroom.workloads.agents.agents import Agents

# The routes of an agent that are a room's operation under another name.
_ON_ITS_ROOM: dict[type[ops.OnAgent[Any]], type[OnRoom[Any]]] = {
    ops.ExecInAgent: rooms.Exec,
    ops.ReadAgentFile: rooms.ReadFile,
    ops.WriteAgentFile: rooms.WriteFile,
    ops.CancelAgentTransfer: transfers.CancelTransfer,
}


class AgentHandlers:
    def __init__(self, registry: Registry, agents: Agents, dispatch: Dispatch) -> None:
        self._registry = registry
        self._agents = agents
        self._dispatch = dispatch

    def table(self) -> Handlers:
        on_its_room = Handler(self._on_its_room, streams=True)
        return handlers_in(self) | dict.fromkeys(_ON_ITS_ROOM, on_its_room)

    async def _get(self, caller: Caller, op: ops.OnAgent[Any]) -> LiveAgent:
        return await self._registry.workload(caller.tenant, op.agent, LiveAgent, "agent")

    @handles(ops.CreateAgent, streams=True)
    async def create(self, caller: Caller, op: ops.CreateAgent, emit: Emit | None) -> AgentInfo:
        if op.network:
            need_scope(caller, "doors")
        return await self._agents.create(caller.owner, op, emit)

    @handles(ops.CheckRepository)
    async def check_repository(self, caller: Caller, op: ops.CheckRepository) -> None:
        if op.network:
            need_scope(caller, "doors")
        await self._agents.check_repository(caller.owner, op)

    @handles(ops.ListAgents)
    async def list_open(self, caller: Caller, op: ops.ListAgents) -> list[AgentInfo]:
        return [agent.info for agent in self._registry.workloads(caller.tenant, LiveAgent)]

    @handles(ops.GetAgent)
    async def describe(self, caller: Caller, op: ops.GetAgent) -> AgentInfo:
        return (await self._get(caller, op)).info

    @handles(ops.CloseAgent)
    async def close(self, caller: Caller, op: ops.CloseAgent) -> None:
        with suppress(RoomClosedError):
            await (await self._get(caller, op)).room.close()

    @handles(ops.RunAgent, streams=True)
    async def run(self, caller: Caller, op: ops.RunAgent, emit: Emit | None) -> AgentResult:
        return await (await self._get(caller, op)).run(op, caller.policy, emit)

    async def _on_its_room(self, caller: Caller, op: ops.OnAgent[Any], emit: Emit | None) -> Any:
        """Forwards to the room's operation. The agent could do as much, so its scope is enough."""
        agent, fields = await self._get(caller, op), asdict(op)
        del fields["agent"]
        on_room = _ON_ITS_ROOM[type(op)](room=agent.room.id, **fields)
        return await self._dispatch(caller._replace(scopes=None), on_room, emit)

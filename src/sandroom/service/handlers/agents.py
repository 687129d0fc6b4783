"""Handlers for coding agents."""

from contextlib import suppress
from typing import Any

from msgspec.structs import asdict

from sandroom.api.agents import GIT_TOKEN, AgentInfo, AgentResult, Remote, provider_of
from sandroom.api.capture import Emit
from sandroom.api.errors import RoomClosedError
from sandroom.api.operations import agents as ops
from sandroom.api.operations import rooms, transfers
from sandroom.api.operations.base import OnRoom
from sandroom.api.specs import MissingSecret, Secret
from sandroom.api.stored_rooms import AgentState
from sandroom.rooms.managed_room import ManagedRoom
from sandroom.rooms.registry import Registry
from sandroom.service.authority import need_scope
from sandroom.service.handler import Caller, Dispatch, Handler, Handlers, handlers_in, handles
from sandroom.service.handlers.on_room import change_secret
from sandroom.workloads.agents.agent import describe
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

    async def _find(self, caller: Caller, op: ops.OnAgent[Any]) -> tuple[ManagedRoom, AgentState]:
        return await self._registry.workload(caller.owner, op.agent, AgentState, "agent")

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
        return [describe(*it) for it in self._registry.workloads(caller.tenant, AgentState)]

    @handles(ops.GetAgent)
    async def describe(self, caller: Caller, op: ops.GetAgent) -> AgentInfo:
        return describe(*await self._find(caller, op))

    @handles(ops.ConnectAgent)
    async def connect(self, caller: Caller, op: ops.ConnectAgent) -> AgentInfo:
        """Fills in only what is missing, for the same hosts, unless set_secret has replaced it."""
        room, state = await self._find(caller, op)
        values = {provider_of(state.name, state.model).key_variable: op.api_key}
        remote = Remote.of(op.repo, op.git_token) if op.repo else None
        if remote and remote.token and remote.site == state.repository:
            values[GIT_TOKEN] = remote.token.value
        for name, value in values.items():
            had = room.spec.secrets.get(name)
            if value and isinstance(had, MissingSecret) and not room.revisions[name]:
                change_secret(room, name, Secret(value.strip(), had.hosts))
        return describe(room, state)

    @handles(ops.CloseAgent)
    async def close(self, caller: Caller, op: ops.CloseAgent) -> None:
        with suppress(RoomClosedError):
            room, _ = await self._find(caller, op)
            await room.close()

    @handles(ops.RunAgent, streams=True)
    async def run(self, caller: Caller, op: ops.RunAgent, emit: Emit | None) -> AgentResult:
        room, _ = await self._find(caller, op)
        return await self._agents.agent_in(await room.started()).run(op, caller.policy, emit)

    async def _on_its_room(self, caller: Caller, op: ops.OnAgent[Any], emit: Emit | None) -> Any:
        """Forwards to the room's operation. The agent could do as much, so its scope is enough."""
        (room, _), fields = await self._find(caller, op), asdict(op)
        del fields["agent"]
        on_room = _ON_ITS_ROOM[type(op)](room=room.id, **fields)
        return await self._dispatch(caller._replace(scopes=None), on_room, emit)

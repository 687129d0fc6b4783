"""Creates agents: an image with the CLI, and a room that can reach only the model."""

from msgspec.structs import replace

from sandroom.api.agents import AgentInfo, Setup
from sandroom.api.capture import Emit
from sandroom.api.images import HOST
from sandroom.api.limits import Limits
from sandroom.api.operations.agents import CheckRepository, CreateAgent
from sandroom.api.specs import Network, RoomSpec
from sandroom.api.stored_rooms import AgentState
from sandroom.api.tenants import Tenant
from sandroom.rooms.factory import RoomFactory
from sandroom.rooms.open_room import OpenLinuxRoom, OpenRoom
from sandroom.rooms.run_store import RunStore
from sandroom.rooms.snapshots.layers import Layers
from sandroom.workloads.agents.agent import LiveAgent, describe
from sandroom.workloads.agents.probe import check_repository
from sandroom.workloads.agents.recipes import ADAPTERS, AgentImages
from sandroom.workloads.builds.builder import Builder

_DEFAULT_LIMITS = {
    "memory": 2 << 30,
    "cpus": 2,
    "processes": 1024,
    "disk": 4 << 30,
    "output": 32 << 20,
    "timeout": 30 * 60,
    "lifetime": 4 * 3600,
}


class Agents:
    def __init__(
        self, factory: RoomFactory, builder: Builder, layers: Layers, store: RunStore
    ) -> None:
        self._factory = factory
        self._builder = builder
        self._layers = layers
        self._store = store
        self._images = AgentImages(builder)

    async def check_repository(self, tenant: Tenant, op: CheckRepository) -> None:
        await check_repository(self._factory, self._store, tenant, op)

    async def create(self, tenant: Tenant, op: CreateAgent, emit: Emit | None) -> AgentInfo:
        setup = Setup.of(op.name, op.api_key, op.base_url, op.model, op.permission_mode)
        extra = op.network or Network()
        network = replace(extra, allow=(setup.site.rule, *extra.allow))
        wall = self._factory.linux_wall(tenant, op.wall, "run an agent")
        spec = RoomSpec(
            wall=wall,
            limits=op.limits,
            env=ADAPTERS[setup.name].environment(setup) | (op.env or {}),
            network=network,
            secrets={setup.provider.key_variable: setup.key},
            labels={"kind": "agent", "agent": setup.name},
        )
        # A refusal should come before the install, which takes minutes.
        if tenant.policy:
            tenant.policy.check_network(network)
        self._factory.resolve(tenant, spec, defaults=_DEFAULT_LIMITS)

        job = self._builder.job(tenant, wall, Limits(), emit)
        async with self._layers.blob_store.in_use():
            base = HOST if op.image is None else op.image
            spec = replace(spec, image=await self._images.ready(job, setup.name, base))
            opened = await self._factory.create(tenant, spec, defaults=_DEFAULT_LIMITS)
        state = AgentState(name=setup.name, site=setup.site, model=setup.model, mode=setup.mode)
        opened.room.identity.workload = state
        return describe(opened.room.identity, state)

    def agent_in(self, opened: OpenRoom) -> LiveAgent:
        """Gives the agent of an instance, which gets it on first use."""
        state = opened.room.identity.workload
        assert isinstance(opened, OpenLinuxRoom) and isinstance(state, AgentState)
        opened.workload = opened.workload or LiveAgent(self._store, opened, state)
        assert isinstance(opened.workload, LiveAgent)
        return opened.workload

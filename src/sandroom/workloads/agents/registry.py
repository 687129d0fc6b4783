"""Creates agents, and knows which rooms hold one."""

from msgspec.structs import asdict, replace

from sandroom.api.agents import AgentInfo, Setup
from sandroom.api.capture import Emit
from sandroom.api.errors import NotFoundError
from sandroom.api.images import HOST
from sandroom.api.limits import Limits, Quota
from sandroom.api.operations.agents import CreateAgent
from sandroom.api.specs import Network, RoomSpec
from sandroom.api.tenants import TenantPolicy
from sandroom.rooms.engine import Engine
from sandroom.rooms.linux_room import LinuxRoom
from sandroom.rooms.room import LiveRoom
from sandroom.workloads.agents.agent import LiveAgent
from sandroom.workloads.agents.recipes import ADAPTERS, AgentImages
from sandroom.workloads.builds.build_container import Job

_USUAL = Limits(
    memory="2GiB", cpus=2, processes=1024, disk="4GiB", output="32MiB", timeout="30m", lifetime="4h"
).resolve()


class _AgentLimits(Limits, frozen=True):
    """With larger defaults. Like any, they give way to a ceiling, and to what the machine lacks."""

    def resolve(self) -> Quota:
        unstated = (name for name in _USUAL.explicit if getattr(self, name) is None)
        return replace(Limits.resolve(self), **{name: getattr(_USUAL, name) for name in unstated})


class Agents:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._images = AgentImages(engine)
        self._open: dict[str, LiveAgent] = {}

    async def get(self, tenant: str, name: str) -> LiveAgent:
        try:
            return self._open[(await self._engine.open_room(tenant, name)).id]
        except (KeyError, NotFoundError):
            raise NotFoundError(f"There is no agent {name!r:.80}.") from None

    def describe(self, tenant: str) -> list[AgentInfo]:
        rooms = self._engine.rooms(tenant)
        return [self._open[room.id].info for room in rooms if room.id in self._open]

    async def create(
        self, tenant: str, policy: TenantPolicy | None, op: CreateAgent, emit: Emit | None
    ) -> AgentInfo:
        setup = Setup.of(op.name, op.api_key, op.base_url, op.model, op.permission_mode)
        extra = op.network or Network()
        network = replace(extra, allow=(setup.site.rule, *extra.allow))
        wall = self._engine.linux_wall_for(tenant, op.wall, "run an agent")
        spec = RoomSpec(
            wall=wall,
            limits=_AgentLimits(**asdict(op.limits)),
            env=ADAPTERS[setup.name].environment(setup) | (op.env or {}),
            network=network,
            secrets={setup.provider.key_variable: setup.key},
            labels={"kind": "agent", "agent": setup.name},
        )
        if policy:
            policy.check_network(network)
        self._engine.granted(tenant, spec)  # a refusal should come before any install
        job = Job(self._engine, tenant, wall, Limits(), policy, emit)
        async with self._engine.layers.blob_store.in_use():
            base = HOST if op.image is None else op.image
            spec = replace(spec, image=await self._images.ready(job, setup.name, base))
            room = await self._engine.create(tenant, spec)
            assert isinstance(room, LinuxRoom)
            self._open[room.id] = agent = LiveAgent(self._engine, room, setup)
            room.when_gone(lambda: self._forget(room))
        return agent.info

    def _forget(self, room: LiveRoom) -> None:
        del self._open[room.id]

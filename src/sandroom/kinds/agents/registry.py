"""Creates agents, and knows which rooms hold one."""

from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from sandroom.engine.building.workshop import Job
from sandroom.engine.engine import Engine
from sandroom.engine.linux_room import LinuxRoom
from sandroom.engine.room import LiveRoom
from sandroom.kinds.agents.agent import LiveAgent
from sandroom.kinds.agents.probe import check_wall
from sandroom.kinds.agents.recipes import DIALECTS, AgentImages
from sandroom.model.agent_operations import CreateAgent
from sandroom.model.agents import AgentInfo, Setup
from sandroom.model.capture import Emit
from sandroom.model.errors import LimitUnenforceableError, NotFoundError
from sandroom.model.images import HOST
from sandroom.model.limits import Limits
from sandroom.model.specs import Network, RoomSpec
from sandroom.model.tenants import Terms

# In place of a room's defaults. Those that a machine may be unable to enforce come first.
_LIMITS: dict[str, Any] = {
    "cpus": 2,
    "memory": "2GiB",
    "processes": 1024,
    "disk": "4GiB",
    "output": "32MiB",
    "timeout": "30m",
    "lifetime": "4h",
}
_MAY_LACK = 3


def _limits(stated: Limits, terms: Terms | None, without: int = 0) -> Limits:
    """Like any default, ours come down to a ceiling instead of being refused."""
    usual = [*_LIMITS.items()][without:]
    limits = replace(stated, **{n: value for n, value in usual if getattr(stated, n) is None})
    if not terms:
        return limits
    return terms.fit_limits(limits, replace(limits.resolve(), explicit=stated.resolve().explicit))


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

    async def _open_room(
        self, tenant: str, terms: Terms | None, spec: RoomSpec, stated: Limits
    ) -> LiveRoom:
        for without in range(1, _MAY_LACK + 1):
            with suppress(LimitUnenforceableError):
                return await self._engine.create(tenant, spec)
            spec = replace(spec, limits=_limits(stated, terms, without))
        return await self._engine.create(tenant, spec)

    async def create(
        self, tenant: str, terms: Terms | None, op: CreateAgent, emit: Emit | None
    ) -> AgentInfo:
        setup = Setup.of(op.name, op.api_key, op.base_url, op.model, op.permission_mode)
        extra = op.network or Network()
        network = replace(extra, allow=(setup.site.rule, *extra.allow))
        spec = RoomSpec(
            wall=op.wall,
            limits=_limits(op.limits, terms),
            env=DIALECTS[setup.name].environment(setup) | (op.env or {}),
            network=network,
            secrets={setup.provider.key_variable: setup.key},
            labels={"kind": "agent", "agent": setup.name},
        )
        check_wall(spec, terms)
        if terms:
            terms.check_network(network)
        job = Job(self._engine, tenant, Limits(), terms, emit)
        async with self._engine.layers.depot.in_use():
            base = HOST if op.image is None else op.image
            spec = replace(spec, image=await self._images.ready(job, setup.name, base))
            room = await self._open_room(tenant, terms, spec, op.limits)
            assert isinstance(room, LinuxRoom)
            self._open[room.id] = agent = LiveAgent(self._engine, room, setup)
            room.on_gone.append(lambda: self._forget(room))
        return agent.info

    def _forget(self, room: LiveRoom) -> None:
        del self._open[room.id]

"""One running container, with its cgroup."""

import asyncio
from collections.abc import Awaitable, Callable

from sandroom.channel.connection import Connection
from sandroom.channel.stream import OnOutput, Stream
from sandroom.linux.cgroups import Cgroup, remove_cgroups
from sandroom.model.errors import RoomClosedError
from sandroom.walls.base import Blueprint
from sandroom.walls.container.launch import Container
from sandroom.walls.container.memory import MemoryFollower

Forker = Callable[["ContainerChamber", OnOutput], Awaitable[Stream]]


async def discard(container: Container | None, cgroup: Cgroup) -> None:
    if container:
        await container.end()
    for _ in range(200):  # a dead process can linger in its cgroup for a moment
        if remove_cgroups(cgroup.folders):
            return
        await asyncio.sleep(0.005)


class ContainerChamber:
    def __init__(self, container: Container, cgroup: Cgroup, blueprint: Blueprint) -> None:
        self.container = container
        self.cgroup = cgroup
        self.blueprint = blueprint
        self.connection = Connection(container.channel)
        self.forker: Forker | None = None
        self.on_destroyed: Callable[[], None] | None = None
        self._follower: MemoryFollower | None = None
        if blueprint.memory and "memory" in cgroup.places:
            self._follower = MemoryFollower(cgroup, blueprint.memory, container.pid)

    def expect_activity(self) -> None:
        if self._follower:
            self._follower.expect_activity()

    def memory_kills(self) -> int:
        return self.cgroup.memory_kills() if self._follower else 0

    async def fork_interpreter(self, on_output: OnOutput) -> Stream:
        assert self.forker
        return await self.forker(self, on_output)

    async def destroy(self) -> None:
        if self._follower:
            self._follower.stop()
            self._follower = None
        self.connection.close(RoomClosedError("The room is closed."))
        await discard(self.container, self.cgroup)
        if self.on_destroyed:
            self.on_destroyed()

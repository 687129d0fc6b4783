"""The container wall: bubblewrap, seccomp and cgroups."""

from typing import TYPE_CHECKING

from sandroom.walls.capabilities import Capabilities

if TYPE_CHECKING:
    from sandroom.walls.driver import Host, LinuxDriver

CAPABILITIES = Capabilities(
    name="container", strength=1, has_disks=True, has_volumes=True, private_networks=True
)


async def prepare(host: "Host") -> "LinuxDriver":
    from sandroom.walls.container.driver import ContainerDriver

    return await ContainerDriver.prepare(host.settings, host.run_folder)

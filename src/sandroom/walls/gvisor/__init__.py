"""The gVisor wall: runsc, on its systrap platform, in a jail."""

from typing import TYPE_CHECKING

from sandroom.walls.capabilities import Capabilities

if TYPE_CHECKING:
    from sandroom.walls.driver import Host, LinuxDriver

CAPABILITIES = Capabilities(
    name="gvisor",
    strength=2,
    own_kernel=True,
    keeps_attributes=False,
    captures=("files", "processes", "variables"),
    has_disks=True,
    has_volumes=True,
    sleeps_on_disk=True,
    private_networks=True,
)


async def prepare(host: "Host") -> "LinuxDriver":
    from sandroom.walls.gvisor.driver import gvisor_driver

    return await gvisor_driver(host.settings, await host.container(), host.run_folder)

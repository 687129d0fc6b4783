"""The microVM wall: QEMU's microvm machine, in a jail."""

from typing import TYPE_CHECKING

from sandroom.walls.capabilities import Capabilities

if TYPE_CHECKING:
    from sandroom.walls.driver import Host, LinuxDriver

CAPABILITIES = Capabilities(
    name="microvm",
    strength=3,
    own_kernel=True,
    keeps_attributes=False,
    captures=("files", "processes", "variables"),
    has_disks=True,
    sleeps_on_disk=True,
    writable_mounts=False,
)


async def prepare(host: "Host") -> "LinuxDriver":
    from sandroom.walls.microvm.driver import microvm_driver

    return await microvm_driver(host.settings, await host.container(), host.run_folder)

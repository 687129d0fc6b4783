"""Connects a container to the bridges of its private networks."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from ipaddress import IPv4Address
from pathlib import Path

from sandroom.api.errors import WallUnavailableError
from sandroom.linux import veth
from sandroom.linux.bridges import Bridge, Interface, has_ipv6
from sandroom.linux.netlink import Steps
from sandroom.walls.container.launch import run_launcher

_KERNEL_REMEDY = (
    "The host's kernel needs veth and bridge: run `modprobe -a veth bridge` there, as root, or use "
    "a kernel with CONFIG_VETH and CONFIG_BRIDGE."
)


def _unavailable(error: OSError) -> WallUnavailableError:
    return WallUnavailableError(
        f"The room cannot be put on a private network: {error}.",
        _KERNEL_REMEDY if "not supported" in str(error).lower() else "",
    )


class Ports:
    """One container's ends on the bridges of its networks."""

    def __init__(
        self, interfaces: Sequence[Interface], launcher: Path, user_namespace: int
    ) -> None:
        self.addresses = [interface.address for interface in interfaces]
        self._interfaces = interfaces
        self._launcher = launcher
        self._user_namespace = user_namespace
        self._ports: list[tuple[Bridge, IPv4Address, int]] = []

    async def _run(self, steps: Steps, *fds: int) -> None:
        namespaces = [bridge.namespace for bridge, _, _ in self._ports]
        command = [self._launcher, "enter-users", self._user_namespace, *steps]
        await run_launcher(command, [self._user_namespace, *namespaces, *fds])

    async def connect(self, roomd: int) -> None:
        """Gives the container its interfaces, from outside. `roomd` is a pidfd.

        Call `close` in the end, also after a failure.
        """
        in_room: Steps = ["enter-network", roomd, *veth.separation_steps(has_ipv6())]
        on_bridges: Steps = []
        try:
            for number, (bridge, interface) in enumerate(self._interfaces):
                address = interface.ip
                port = await bridge.reserve_port(address, self._launcher, self._user_namespace)
                self._ports.append((bridge, address, port))
                in_room += veth.pair_steps(number, address, bridge.namespace, port)
                on_bridges += ["enter-network", bridge.namespace, *veth.port_steps(port, address)]
            await self._run([*in_room, *veth.address_steps(self.addresses), *on_bridges], roomd)
        except OSError as error:
            raise _unavailable(error) from None

    async def close(self) -> None:
        """Gives up the ports. After a failed restore, the old instance gets its traffic back."""
        steps: Steps = []
        with ExitStack() as releases:
            releases.callback(self._ports.clear)
            for bridge, address, port in self._ports:
                releases.callback(bridge.release_port, address, port)
                *older, newest = bridge.ports[address]
                if older and newest == port:
                    steps += ["enter-network", bridge.namespace]
                    steps += veth.port_steps(older[-1], address)
            if steps:
                with suppress(OSError):  # the older port has gone meanwhile, with its room
                    await self._run(steps)

"""Connects a container to the bridges of its private networks."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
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


@contextmanager
def _naming_cause() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WallUnavailableError(
            f"The room cannot be put on a private network: {error}.",
            _KERNEL_REMEDY if "not supported" in str(error).lower() else "",
        ) from None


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

    async def reserve(self) -> None:
        """Makes any bridge that is missing. Call `close` in the end, also after a failure."""
        with _naming_cause():
            for bridge, interface in self._interfaces:
                port = await bridge.reserve_port(interface.ip, self._launcher, self._user_namespace)
                self._ports.append((bridge, interface.ip, port))

    async def connect(self, roomd: int, *, has_own_stack: bool) -> None:
        """Gives the container its interfaces, from outside. `roomd` is a pidfd.

        With `has_own_stack`, a kernel in the container takes them over, and does its own ARP.
        """
        pairs: Steps = []
        neighbours: Steps = []
        on_bridges: Steps = []
        for number, (bridge, address, port) in enumerate(self._ports):
            pairs += veth.pair_steps(number, address, bridge.namespace, port)
            if not has_own_stack:
                neighbours += veth.neighbour_steps(number, self.addresses[number], bridge.addresses)
            on_bridges += ["enter-network", bridge.namespace, *veth.port_steps(port, address)]
        in_room = [*veth.separation_steps(has_ipv6()), *pairs, *veth.address_steps(self.addresses)]
        with _naming_cause():
            await self._run(["enter-network", roomd, *in_room, *neighbours, *on_bridges], roomd)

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

"""The bridges of private networks.

A bridge is alone in a network namespace, which only a descriptor of this process keeps alive. So
the host's own namespace is never changed, and a crash leaves nothing. No device is deleted here:
the kernel does that in the background, once a namespace has lost its last user.
"""

import asyncio
import itertools
import os
import subprocess
from ipaddress import IPv4Address, IPv4Interface
from pathlib import Path
from typing import NamedTuple

from sandroom.linux import locks, veth
from sandroom.linux.sockets import ready


def has_ipv6() -> bool:
    return os.path.exists("/proc/sys/net/ipv6")


async def _open_namespace(launcher: Path, user_namespace: int) -> int:
    """Returns a descriptor of a new network namespace that has a bridge."""
    steps = ["enter-users", user_namespace, "new-bare-network", *veth.bridge_steps(has_ipv6())]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [launcher, *map(str, steps), "wait"],
        stdin=pipe,
        stdout=pipe,
        stderr=subprocess.STDOUT,
        pass_fds=[user_namespace],
        env={},
    ) as holder:
        assert holder.stdout
        try:
            await ready(holder.stdout.fileno())
            if (first := holder.stdout.read(1)) != b"\0":
                raise OSError((first + holder.stdout.read()).decode(errors="replace").strip())
            return locks.open(f"/proc/{holder.pid}/ns/net")
        finally:
            holder.kill()  # a forked child of this process could keep its stdin open


class Bridge:
    """One private network's switch. Its namespace exists only while it has ports."""

    def __init__(self) -> None:
        self.namespace = -1
        self.addresses: list[IPv4Address] = []  # of every room that is to be on it
        # For each address, the ports of the instances that have it. The last gets its traffic.
        self.ports: dict[IPv4Address, list[int]] = {}
        self._numbers = itertools.count(veth.FIRST_PORT)
        self._opening = asyncio.Lock()

    def has_left(self, address: IPv4Address) -> bool:
        """Whether a room has had the address, and none has it now."""
        return self.ports.get(address) == []

    async def reserve_port(self, address: IPv4Address, launcher: Path, user_namespace: int) -> int:
        async with self._opening:
            if self.namespace < 0:
                self.namespace = await _open_namespace(launcher, user_namespace)
            self.ports.setdefault(address, []).append(port := next(self._numbers))
        return port

    def release_port(self, address: IPv4Address, port: int) -> None:
        self.ports[address].remove(port)
        if not any(self.ports.values()):
            locks.close(self.namespace)
            self.namespace = -1


class Interface(NamedTuple):
    """A room's place on one network."""

    bridge: Bridge
    address: IPv4Interface

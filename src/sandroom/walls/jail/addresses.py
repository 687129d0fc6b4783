"""Keeps a room's addresses on private networks beside its saved memory.

gVisor cannot restore a socket without the interface that it was bound to. So a copy of a service,
which is not on its networks, gets the same interfaces on networks that have no other room.
"""

import os
from collections.abc import Sequence
from ipaddress import IPv4Interface
from pathlib import Path

from sandroom.api.checkpoints import cannot_restore
from sandroom.linux.bridges import Bridge, Interface

_NAME = "addresses"  # among the files of a saved state
_MAX_BYTES = 1024


def save(addresses: Sequence[IPv4Interface], saved: Path) -> None:
    (saved / _NAME).unlink(missing_ok=True)  # only the host may supply it
    if addresses:
        with (saved / _NAME).open("x") as file:
            file.write(" ".join(map(str, addresses)))


def lone_interfaces(saved: Path) -> list[Interface]:
    try:
        fd = os.open(saved / _NAME, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        with open(fd) as file:
            words = file.read(_MAX_BYTES).split()
        return [Interface(Bridge(), IPv4Interface(word)) for word in words]
    except FileNotFoundError:
        return []
    except (OSError, ValueError):
        raise cannot_restore("its addresses cannot be read") from None

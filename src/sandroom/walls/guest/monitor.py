"""What a guest wall needs from runsc or QEMU."""

import os
import shutil
import socket
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from sandroom.channel import frames
from sandroom.channel.stream import Stream
from sandroom.model.settings import printable
from sandroom.walls.base import Blueprint, Guarantees
from sandroom.walls.container.chamber import ContainerChamber
from sandroom.walls.container.yard import Yard

_KEPT = 4000


class Folder:
    """A folder of this process's run that a monitor can write. It goes with its last reference."""

    def __init__(self, parent: Path) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="guest-", dir=parent))
        self.path.chmod(0o777)  # its parent is private
        owner = os.getpid()
        self.remove = weakref.finalize(self, _remove, self.path, owner)
        self.remove.atexit = False


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(path, ignore_errors=True)


class Program:
    """A process in a yard, and the end of what it has printed."""

    def __init__(
        self,
        yard: ContainerChamber,
        argv: Sequence[object],
        ids: tuple[int, int],
        fds: Sequence[int] = (),
    ) -> None:
        """The first descriptor is its stdin, and the others are 3 and up."""
        self._printed = b""
        self.stream: Stream = yard.connection.new_stream(self._on_output)
        flags = frames.UNTAGGED | (frames.PASSED_STDIN | frames.PASSED_MORE if fds else 0)
        more = max(len(fds) - 1, 0), 0
        payload = frames.spawn_payload([*map(str, argv)], {}, "/", ids, flags, more)
        yard.connection.transmit(
            frames.encode(self.stream.number, frames.SPAWN, payload), [*fds[1:], *fds[:1]]
        )

    def _on_output(self, _: int, data: bytes) -> None:
        self._printed = (self._printed + data)[-_KEPT:]

    @property
    def printed(self) -> str:
        return printable(self._printed.decode(errors="replace").replace("\r", "").strip())


class Run(Protocol):
    """One start of a monitor."""

    program: Program

    async def save(self, folder: Path) -> None:
        """Into an empty folder of its scratch. The room then runs on."""

    async def prepare_to_stop(self) -> None:
        """All in the yard are then sent SIGSTOP, and later SIGCONT. It takes a bounded time."""

    def close(self) -> None: ...


class Monitor(Protocol):
    name: str
    version: dict[str, str]  # what a saved room depends on, by name

    def guarantees(self, container: Guarantees) -> Guarantees: ...

    def yard(self, blueprint: Blueprint, scratch: Path, saved: Path | None) -> Yard:
        """It raises for a blueprint that this wall cannot do."""

    async def start(
        self,
        yard: ContainerChamber,
        blueprint: Blueprint,
        scratch: Path,
        saved: Path | None,
        channel: socket.socket,
    ) -> Run: ...

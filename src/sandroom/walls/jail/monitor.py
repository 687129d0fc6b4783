"""What the jail driver needs from a monitor, which is runsc or QEMU."""

import os
import shutil
import socket
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from sandroom.api.settings import printable
from sandroom.linux.redirect import IpVersion
from sandroom.protocol import frames
from sandroom.protocol.stream import Stream
from sandroom.walls.container.instance import ContainerInstance
from sandroom.walls.container.jail_plan import Jail
from sandroom.walls.driver import Guarantees, LaunchConfig

_KEPT = 4000


class ScratchFolder:
    """A temporary folder that a monitor can write. It is removed with its last reference."""

    def __init__(self, parent: Path) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="guest-", dir=parent))
        self.path.chmod(0o777)  # its parent is private
        owner = os.getpid()
        self.remove = weakref.finalize(self, _remove, self.path, owner)
        self.remove.atexit = False


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(path, ignore_errors=True)


def _text(printed: bytes) -> str:
    return printable(printed.decode(errors="replace").replace("\r", "").strip())


class Program:
    """A process in a jail, and the beginning and the end of what it has printed."""

    def __init__(
        self,
        jail: ContainerInstance,
        argv: Sequence[object],
        ids: tuple[int, int],
        fds: Sequence[int] = (),
        env: dict[str, str] | None = None,
    ) -> None:
        """The first descriptor is its stdin, and the others are 3 and up."""
        self._beginning = self._printed = b""
        self.stream: Stream = jail.connection.new_stream(self._on_output)
        flags = frames.UNTAGGED | (frames.PASSED_STDIN | frames.PASSED_MORE if fds else 0)
        more = max(len(fds) - 1, 0), 0
        payload = frames.spawn_payload([*map(str, argv)], env or {}, "/", ids, flags, more)
        jail.connection.transmit(
            frames.encode(self.stream.number, frames.SPAWN, payload), [*fds[1:], *fds[:1]]
        )

    def _on_output(self, _: int, data: bytes) -> None:
        self._beginning += data[: _KEPT - len(self._beginning)]
        self._printed = (self._printed + data)[-_KEPT:]

    @property
    def printed(self) -> str:
        return _text(self._printed)

    @property
    def beginning(self) -> str:
        return _text(self._beginning)


class Run(Protocol):
    """One start of a monitor."""

    program: Program

    async def save(self, folder: Path) -> None:
        """Saves the room into an empty folder of its scratch. The room then runs on."""

    async def redirect_tcp(self, version: IpVersion) -> None:
        """As in `LinuxInstance`. It is called again on the run that wakes a room from disk."""

    async def change_mounts(self, steps: Sequence[object]) -> None:
        """As in `LinuxInstance`."""

    async def prepare_to_stop(self) -> None:
        """Makes it safe to send SIGSTOP to the jail's processes. It takes a bounded time."""

    def close(self) -> None: ...


class Monitor(Protocol):
    """The program that runs a room's kernel."""

    name: str
    boots_slowly: bool  # so that restoring a booted room is quicker
    version: dict[str, str]  # what a saved room depends on, by name

    def guarantees(self, container: Guarantees) -> Guarantees: ...

    def jail(self, config: LaunchConfig, scratch: Path, saved: Path | None) -> Jail:
        """Describes the jail for a config, or raises if this wall cannot run it."""

    async def start(
        self,
        jail: ContainerInstance,
        config: LaunchConfig,
        scratch: Path,
        saved: Path | None,
        channel: socket.socket,
    ) -> Run: ...

"""What the engine needs from a wall."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from sandroom.channel.connection import Connection
from sandroom.channel.stream import OnOutput, Stream
from sandroom.images.interpreter import Interpreter
from sandroom.model.specs import PRIVATE_FOLDER, Mount


class Blueprint(Struct, frozen=True, kw_only=True):
    """All that must be known before a room starts. Equal blueprints make interchangeable rooms."""

    memory: int | None
    cpus: float | None
    processes: int | None
    disk: int | None
    required: frozenset[str] = frozenset()  # limits that must hold
    layers: tuple[Path, ...] = ()
    system_layer: Path | None = None  # with it, /usr is copy-on-write
    preload: tuple[str, ...] = ()
    mounts: tuple[Mount, ...] = ()


class Guarantees(Struct, frozen=True):
    mechanisms: dict[str, str]
    lacking: dict[str, str]  # limit: why it does not hold
    remedy: str
    root_user: bool


def changes_folder(blueprint: Blueprint, mount: Mount) -> str:
    """Where a room can list what it touched in a copy-on-write mount."""
    return f"{PRIVATE_FOLDER}/changes/{blueprint.mounts.index(mount)}"


class Chamber(Protocol):
    """The inside of one started room."""

    connection: Connection

    def expect_activity(self) -> None:
        """Called when work begins."""

    def memory_kills(self) -> int:
        """How many processes the memory limit has killed so far."""

    async def fork_interpreter(self, on_output: OnOutput) -> Stream:
        """A cell runner with the blueprint's modules already imported."""

    async def destroy(self) -> None:
        """Returns when no process or file of the room is left."""


class Wall(Protocol):
    python: Interpreter
    guarantees: Guarantees
    file_owner: tuple[int, int]  # the room's user, as the host sees it
    system_owner: tuple[int, int]  # its root, if the host may give files to that

    def environment(self, blueprint: Blueprint) -> Mapping[str, str]: ...

    async def start(self, blueprint: Blueprint) -> Chamber: ...

    async def close(self) -> None: ...

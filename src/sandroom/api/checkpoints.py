"""A room's memory, as a snapshot of format 1 holds it beside the files."""

from typing import Annotated

from msgspec import Meta, Struct

from sandroom.api.images import Contents, Digest
from sandroom.api.operations.contexts import ContextInfo

PartName = Annotated[str, Meta(pattern=r"^[a-z_]{1,32}(\.img)?\Z")]
MAX_PARTS = 8


class CarriedProcess(Struct, frozen=True, kw_only=True):
    id: str
    stream: int
    pid: int
    command: str | list[str]
    pty: bool
    timeout: float | str | None


class CarriedRunner(Struct, frozen=True, kw_only=True):
    context: ContextInfo | None
    cells: int
    stream: int  # 0 if it has none
    is_lost: bool  # it was in a cell, or had died


class Carried(Struct, frozen=True, kw_only=True):
    """What the host knew about the processes of a saved room."""

    processes: list[CarriedProcess]
    runners: list[CarriedRunner]
    spare_runner: int
    supplied: list[str]


class Shape(Struct, frozen=True, kw_only=True):
    """What was fixed when the room's kernel started."""

    memory: int | None
    cpus: float | None
    processes: int | None
    disk: int | None
    mounts: list[str]  # TARGET:MODE
    writable_usr: bool
    preload: tuple[str, ...]


class Checkpoint(Struct, frozen=True, kw_only=True):
    parts: Annotated[dict[PartName, Digest], Meta(max_length=MAX_PARTS)]
    base: Contents  # what the room started from. Its own changes are in its memory.
    shape: Shape
    versions: dict[str, str]
    next_stream: int
    carried: Carried
    seal: str = ""

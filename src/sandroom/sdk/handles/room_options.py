"""The options of a room, and how they become its spec."""

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, Protocol, TypedDict, TypeVar, runtime_checkable

from sandroom.api.errors import InvalidRequestError, suggestion
from sandroom.api.isolate_specs import Clock, Modules, Seed, read_modules
from sandroom.api.limits import Limits
from sandroom.api.results import Snapshot
from sandroom.api.specs import Function, Mount, Network, RoomSpec, Secret, Storage, Sudo, checked
from sandroom.sdk.functions import adapt
from sandroom.sdk.transport.link import Link

if TYPE_CHECKING:
    from sandroom.sdk.handles.async_database import AsyncDatabase
    from sandroom.sdk.handles.database import Database
    from sandroom.sdk.image.recipe import Image
    from sandroom.sdk.transport.client import Client

R = TypeVar("R")
Functions = Mapping[str, Function | Callable[..., Any]]


class RoomOptions(TypedDict, total=False):
    wall: str | None
    image: "Image | str | None"
    snapshot: Snapshot | str | None
    files_only: bool | None
    limits: Limits | None
    storage: Storage | None
    keep: bool | None
    lease: float | str | None
    sudo: Sudo | None
    entrypoint: bool | None
    packages: Sequence[str] | None
    preload: Sequence[str] | None
    env: Mapping[str, str] | None
    mounts: Sequence[Mount] | None
    network: Network | None
    secrets: Mapping[str, Secret] | None
    functions: Functions | None
    databases: "Mapping[str, Database | AsyncDatabase | str] | None"
    modules: Modules | None
    seed: Seed
    clock: Clock
    labels: Mapping[str, str] | None
    client: "Client | None"


@runtime_checkable
class _Database(Protocol):
    """A database, which has to exist before the room."""

    async def _ready_id(self, link: Link) -> str: ...


@runtime_checkable
class Recipe(Protocol):
    """An image, which has to be built before the room."""

    async def _build_for(self, link: Link, wall: str | None) -> str: ...


def as_dict(mapping: Mapping[str, R] | None) -> Any:
    return dict(mapping) if isinstance(mapping, Mapping) else mapping


def check_names(options: RoomOptions) -> None:
    for name in options.keys() - RoomOptions.__optional_keys__:
        hint = suggestion(name, RoomOptions.__optional_keys__)
        raise InvalidRequestError(f"A room has no option {name!r}.", hint)


class Draft:
    """A room's validated options, whose image and databases may not exist yet."""

    def __init__(self, options: RoomOptions) -> None:
        self._options: dict[str, Any] = {k: v for k, v in options.items() if v is not None}
        if isinstance(snapshot := self._options.get("snapshot"), Snapshot):
            self._options["snapshot"] = snapshot.id
        if "modules" in self._options:
            self._options["modules"] = read_modules(self._options["modules"])
        if isinstance(clock := self._options.get("clock"), datetime):
            self._options["clock"] = clock.isoformat()
        self.spec(None)  # validates now, so that the constructor raises and not the first call

    def spec(self, loop: asyncio.AbstractEventLoop | None) -> RoomSpec:
        """Builds the RoomSpec. Async host functions will run on `loop`."""
        options = {name: as_dict(value) for name, value in self._options.items()}
        if isinstance(functions := options.get("functions"), dict):
            options["functions"] = {name: adapt(f, loop) for name, f in functions.items()}
        if isinstance(options.get("image"), Recipe):
            options["image"] = ""  # until it is built
        if isinstance(databases := options.get("databases"), dict):
            options["databases"] = {
                name: "" if isinstance(db, _Database) else db for name, db in databases.items()
            }
        if isinstance(packages := options.get("packages"), list | tuple):
            options["packages"] = [
                os.path.abspath(p) if isinstance(p, os.PathLike) else p for p in packages
            ]
        return checked("room option", options, RoomSpec)

    async def create_dependencies(self, link: Link) -> None:
        """Builds the image and starts the databases, and puts their ids in the options."""

        async def id_of(value: object) -> object:
            return await value._ready_id(link) if isinstance(value, _Database) else value

        if isinstance(image := self._options.get("image"), Recipe):
            self._options["image"] = await image._build_for(link, self._options.get("wall"))
        if databases := self._options.get("databases"):
            self._options["databases"] = {name: await id_of(db) for name, db in databases.items()}

"""The options of a room, and how they become its spec."""

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, Protocol, TypedDict, TypeVar, runtime_checkable

from sandroom.api.errors import InvalidRequestError
from sandroom.api.isolate_specs import Clock, Modules, Seed, read_modules
from sandroom.api.limits import Limits, option_hint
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
# For a value of the wrong type, msgspec says only that it expected an `object` or an `array`.
_EXAMPLES = {
    "limits": 'Limits(memory="1GiB")',
    "mounts": '[Mount("data", "/data")]',
    "network": 'Network(allow=["example.com"])',
    "packages": '["pandas"]',
    "preload": '["pandas"]',
    "secrets": '{"TOKEN": Secret("value", hosts=["example.com"])}',
}


class RoomOptions(TypedDict, total=False):
    """The keyword arguments of `Room` and `AsyncRoom`. `None` is the same as leaving one out.

    Attributes:
        wall: How the room is isolated: `"container"`, `"gvisor"`, `"microvm"` or `"isolate"`. The
            default is `SANDROOM_WALL`, or else `"container"`. A snapshot that was not a
            container's keeps its own wall.
        image: The software to start with: an `Image`, or a stored image's name or id. The default
            is the host's system.
        snapshot: A `Snapshot` to start from, or its id. It brings its own image.
        files_only: Whether to take only the snapshot's files, and not its processes and memory.
        limits: What the room may use. `Limits` has the defaults.
        storage: Whether the room's files are held in memory or on the host's disk. By default they
            are on disk if `limits.disk` is above 1 GiB, or with `keep`.
        keep: Whether the room outlives this process, so that a later one can get it with
            `Room.connect`. It still ends at `limits.lifetime`.
        lease: On a server, how long the room stays open after this process dies or closes its
            client, in seconds or as text such as `"2m"`. By default it stays for its lifetime.
        sudo: Whether the room's user may become the room's root with `sudo`. With `"sudoers"`, the
            image's own sudoers files decide.
        entrypoint: Whether to run the image's `ENTRYPOINT` and `CMD`, and wait for its
            `HEALTHCHECK`.
        packages: Python packages to install, named as for pip. Later rooms reuse the installation.
        preload: Python modules to import ahead of time, so that `Room.run` finds them loaded.
        env: Environment variables for everything in the room. It gets none of the host's by
            default.
        mounts: The host's folders and files that the room can see. By default there are none.
        network: Where the room may connect. By default it has no network.
        secrets: Credentials that the room can use but not read, by the name of the variable that
            holds each one's placeholder.
        functions: Your own functions that code in the room may call as `host.NAME(...)`, by name.
            Wrap one in `Function` to set its options.
        databases: PostgreSQL databases that the room may connect to, by the name of the variable
            that gets each one's URL. Each is a `Database` or its id.
        modules, seed, clock: Only for `wall="isolate"`, where they are as for `Isolate`.
        labels: Your own notes about the room. The label `name` names it in the audit log.
        client: The server to use, from `connect`. The default is the server in `SANDROOM_URL`, or
            else this process.
    """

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
        hint = option_hint(name, RoomOptions.__optional_keys__)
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
        try:
            return checked("room option", options, RoomSpec)
        except InvalidRequestError as error:
            for name, example in _EXAMPLES.items():
                if f"at `$.{name}" in error.message:
                    error.hint = f"For example: {name}={example}."
            raise

    async def create_dependencies(self, link: Link) -> None:
        """Builds the image and starts the databases, and puts their ids in the options."""

        async def id_of(value: object) -> object:
            return await value._ready_id(link) if isinstance(value, _Database) else value

        if isinstance(image := self._options.get("image"), Recipe):
            self._options["image"] = await image._build_for(link, self._options.get("wall"))
        if databases := self._options.get("databases"):
            self._options["databases"] = {name: await id_of(db) for name, db in databases.items()}

"""The handle on a compose project that is running. `Compose` is derived from it."""

import asyncio
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack, cast

from msgspec.structs import replace

from sandroom.api.compose import Project
from sandroom.api.errors import InvalidRequestError, NotFoundError, RoomClosedError
from sandroom.api.limits import Limits, Seconds, option_hint
from sandroom.api.operations import stacks as ops
from sandroom.api.operations.base import MAX_COUNT
from sandroom.api.operations.rooms import ConnectRoom, GetRoom
from sandroom.api.results import Output
from sandroom.api.specs import Mount, Network, Secret, Storage, Sudo
from sandroom.api.stacks import ServiceInfo, StackInfo
from sandroom.api.volumes import KeptVolumesInfo, VolumeOptions
from sandroom.sdk.compose.binds import call_with_binds, pack_binds, plan_binds, real_paths
from sandroom.sdk.compose.service_images import ServiceImages
from sandroom.sdk.handles.async_room import AsyncRoom
from sandroom.sdk.handles.handle import AsyncResource, warn
from sandroom.sdk.handles.room_options import Draft, Functions, RoomOptions
from sandroom.sdk.host_paths import StrPath
from sandroom.sdk.image.recipe import Image
from sandroom.sdk.transport.holders import list_everywhere, locate
from sandroom.sdk.transport.link import Link
from sandroom.sdk.transport.routing import link_for

if TYPE_CHECKING:
    from sandroom.sdk.handles.async_database import AsyncDatabase
    from sandroom.sdk.handles.database import Database
    from sandroom.sdk.transport.client import Client

_File = StrPath | Mapping[str, Any]
Source = Project | _File | Sequence[_File]


class _ReadingOptions(TypedDict, total=False):
    """The arguments of `read_project`."""

    folder: StrPath | None
    env: Mapping[str, str | None] | None
    env_files: Sequence[StrPath] | None
    pass_env: Sequence[str] | None
    allow_paths: Sequence[StrPath] | None
    ignore: Sequence[str] | None
    profiles: Sequence[str] | None
    name: str | None


class _RoomOptions(TypedDict, total=False):
    """The options of a room that every service gets."""

    wall: str | None
    network: Network | None
    limits: Limits | None
    storage: Storage | None
    lease: Seconds
    sudo: Sudo | None
    mounts: Sequence[Mount] | None
    secrets: Mapping[str, Secret] | None
    functions: Functions | None
    databases: "Mapping[str, Database | AsyncDatabase | str] | None"
    labels: Mapping[str, str] | None


class _BindOptions(TypedDict, total=False):
    """The arguments of `plan_binds`."""

    copy_binds: bool | None  # the stack gets private copies, whose changes are dropped
    write_paths: Sequence[StrPath] | None  # that binds write to, outside the folder or in a copy
    unprotect: Sequence[StrPath] | None  # that a bind may change, though the host runs them


class ComposeOptions(_ReadingOptions, _RoomOptions, _BindOptions, total=False):
    """The keyword arguments of `Compose` and `AsyncCompose`.

    Attributes:
        folder: Where the file's relative paths start, and the folder that it may use. The default
            is the first file's folder.
        env: Values for `${NAME}` in the file. `None` leaves a name unset.
        env_files: Files of such values, which are read in place of the folder's `.env`.
        pass_env: The variables of your environment that the file may read, as names or patterns
            such as `"HF_*"`. By default it can read none.
        allow_paths: Paths outside its folder that the file may read.
        ignore: Keys to leave out where they would be refused, such as `"privileged"`.
        profiles: The profiles whose services start too.
        name: The project's name. The default is the file's `name`, or its folder's name.
        network, secrets: As for `Room`, for each service that is not confined to internal networks.
            By default, services reach only each other.
        limits: What each service may use. The defaults are 4 GiB of memory, 4 CPUs, 4,096
            processes, 10 GiB of disk, an hour for a command and a day for the room.
        wall, storage, lease, sudo, mounts, functions, databases, labels, client: As for `Room`, for
            every service.
        copy_binds: Whether bind mounts get private copies, whose changes are discarded.
        write_paths: Paths that bind mounts may change though they are outside the folder, or though
            `copy_binds` is set.
        unprotect: Protected paths, such as git hooks, that bind mounts may change.
        environment: Environment variables for every service. They override the file's.
        images: Images to use in place of the file's `image` or `build`, by service. Each is an
            `Image`, or a stored image's name.
        build_network: Where builds may connect, beside the package registries. The default is
            `network`.
        rebuild: Whether to pull and build every image again.
        keep_volumes: Whether named volumes stay for the project's next stack.
        timeout: How long the services may take to be ready once their images are, in seconds or as
            text such as `"5m"`. By default only their lifetime limits that.
    """

    environment: Mapping[str, str] | None
    images: Mapping[str, Image | str] | None
    build_network: Network | None
    rebuild: bool | None
    keep_volumes: bool | None
    timeout: Seconds
    client: "Client | None"


def _only(options: Mapping[str, object], names: frozenset[str]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in names and value is not None}


def volume_options(project: Project, options: ComposeOptions) -> VolumeOptions:
    is_local = link_for(options.get("client"), blocks=False).is_local
    plan = plan_binds(project, is_local=is_local, **_only(options, _BindOptions.__optional_keys__))
    return replace(plan, keep=bool(options.get("keep_volumes")))


class AsyncCompose(AsyncResource[StackInfo], Mapping[str, AsyncRoom]):
    """A `Compose` for async code, which maps each service's name to its `AsyncRoom`.

    It starts with `async with` or `await`, which returns once every service is ready.
    """

    _noun = "stack"
    __eq__, __hash__ = object.__eq__, object.__hash__  # a Mapping would compare its items

    def __init__(self, source: Source = ".", **options: Unpack[ComposeOptions]) -> None:
        for name in options.keys() - ComposeOptions.__optional_keys__:
            hint = option_hint(name, ComposeOptions.__optional_keys__)
            raise InvalidRequestError(f"Compose has no option {name!r}.", hint)
        self._reading = _only(options, _ReadingOptions.__optional_keys__)
        if isinstance(source, Project) and self._reading:
            raise InvalidRequestError(f"A Project has been read, so {min(self._reading)}= is late.")
        self._async_link = link_for(options.get("client"), blocks=False)
        super().__init__(self._async_link)
        self._source = source
        self._options = options
        shared = _only(options, _RoomOptions.__optional_keys__)
        self._draft = Draft(cast(RoomOptions, shared | {"env": options.get("environment")}))
        self._project: Project | None = None
        self._rooms: dict[str, AsyncRoom] = {}

    async def _read(self) -> Project:
        if isinstance(self._source, Project):
            return self._source
        from sandroom.sdk.compose.reader import read_project

        allowed = real_paths("allow_paths", self._options.get("allow_paths") or ())
        allowed += real_paths("write_paths", self._options.get("write_paths") or ())
        reading: dict[str, Any] = self._reading | {"allow_paths": allowed}
        return await self._link.offload(read_project, self._source, **reading)

    async def _create(self) -> StackInfo:
        link, options = self._link, self._options
        self._project = await self._read()
        volumes = volume_options(self._project, options)
        volumes, blobs = await link.offload(pack_binds, self._project, volumes)
        images = ServiceImages(
            self._project,
            options.get("images") or {},
            wall=options.get("wall"),
            network=options.get("build_network") or options.get("network"),
            rebuild=bool(options.get("rebuild")),
        )
        project = await images.resolved(self._async_link, blocks=link.blocks)
        await self._draft.create_dependencies(link)
        spec = self._draft.spec(None if link.blocks else asyncio.get_running_loop())
        op = ops.CreateStack(
            project=project, spec=spec, volumes=volumes, timeout=options.get("timeout")
        )
        info = await call_with_binds(link, blobs, lambda: link.call(op))
        try:
            await self._open_rooms(info)
        except BaseException:
            link.send(op.undo(info))
            raise
        return info

    async def _open_rooms(self, info: StackInfo) -> None:
        for service in info.services:
            room = self._rooms[service.name] = AsyncRoom()
            room._link, room._info = self._link, service.room
            if not self._link.is_embedded:  # the server then reports the room's changes of state
                lookup = ConnectRoom if service.room.lease else GetRoom  # which renews no lease
                with suppress(RoomClosedError):
                    await self._link.call(lookup(room=room.id))

    def _warnings(self, info: StackInfo) -> list[str]:
        of_rooms = (text for service in info.services for text in service.room.enforced.warnings)
        return [*dict.fromkeys(of_rooms), *info.warnings]

    @classmethod
    async def _connect(cls, link: Link, stack_id: str) -> Self:
        stack = cls()
        stack._link, stack._info = await locate(link, ops.GetStack(stack=stack_id))
        await stack._open_rooms(stack._info)
        return stack

    @classmethod
    async def connect(cls, stack_id: str, *, client: "Client | None" = None) -> Self:
        """Returns a new handle on a stack that is running, as `Compose.connect` does."""
        return await cls._connect(link_for(client, blocks=False), stack_id)

    @staticmethod
    async def stacks(*, client: "Client | None" = None) -> list[StackInfo]:
        """Returns the open stacks, as `Compose.stacks` does."""
        return await list_everywhere(link_for(client, blocks=False), ops.ListStacks())

    @staticmethod
    async def kept_volumes(*, client: "Client | None" = None) -> list[KeptVolumesInfo]:
        """Returns the projects that have kept their named volumes."""
        return await link_for(client, blocks=False).call(ops.ListVolumes())

    @staticmethod
    async def remove_volumes(project: str, *, client: "Client | None" = None) -> bool:
        """Removes the volumes that a project has kept, and returns whether it had any."""
        return await link_for(client, blocks=False).call(ops.RemoveVolumes(project=project))

    async def _id(self) -> str:
        return (self._info or await self._start_once(self._create)).id

    async def start(self) -> Self:
        """Starts the services unless they have started, and returns this handle."""
        await self._id()
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self.start().__await__()

    async def __aenter__(self) -> Self:
        return await self.start()

    def __getitem__(self, service: str) -> AsyncRoom:
        self._started()
        if service not in self._rooms:
            raise KeyError(f"There is no service {service!r}, only: {', '.join(self._rooms)}.")
        return self._rooms[service]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rooms)

    def __len__(self) -> int:
        return len(self._rooms)

    def __bool__(self) -> bool:
        return True  # even before it has started, when it has no rooms

    @property
    def project(self) -> Project:
        """The project as it was read. A handle from `connect` does not have it."""
        if not self._project:
            raise InvalidRequestError("This handle has read no compose file.", self._start_hint)
        return self._project

    async def ps(self) -> list[ServiceInfo]:
        """Returns a `ServiceInfo` for each service, with its state, health and published ports."""
        return (await self._link.call(ops.GetStack(stack=await self._id()))).services

    async def read_logs(self, service: str, offset: int = 0, *, wait: bool = False) -> Output:
        """Returns the next part of a service's output, as an `Output`. Use it to follow a log.

        Args:
            service: The service's name.
            offset: The byte to start at. Pass the `offset` of the last result to go on from there.
            wait: Whether to wait until there is more output, or it has ended.
        """
        op = ops.ReadServiceLogs(stack=await self._id(), service=service, offset=offset, wait=wait)
        return await self._link.call(op)

    async def logs(self, service: str) -> str:
        """Returns what a service's command has printed, up to the last `limits.output` bytes.

        Args:
            service: The service's name.
        """
        end = (await self.read_logs(service, MAX_COUNT)).offset  # it may print on for ever
        printed, offset = bytearray(), 0
        while offset < end:
            output = await self.read_logs(service, offset)
            printed += b"".join(data for _, data in output.pieces)
            offset = output.offset
        return printed.decode(errors="replace")

    async def stop(self, service: str, *, grace_period: float | None = None) -> ServiceInfo:
        """Stops a service, and returns its `ServiceInfo`.

        Every process in its room is killed, but the room stays open with its files.

        Args:
            service: The service's name.
            grace_period: The seconds to wait for a clean stop before killing. The default is the
                compose file's `stop_grace_period`.
        """
        op = ops.StopService(stack=await self._id(), service=service, grace_period=grace_period)
        return await self._link.call(op)

    async def restart(self, service: str, *, grace_period: float | None = None) -> ServiceInfo:
        """Starts a service again with its files, and returns its `ServiceInfo` once it is ready.

        Args:
            service: The service's name.
            grace_period: The seconds to wait for a clean stop before killing. The default is the
                compose file's `stop_grace_period`.
        """
        op = ops.RestartService(stack=await self._id(), service=service, grace_period=grace_period)
        return await self._link.call(op)

    async def set_network(self, network: Network) -> None:
        """Replaces the network rules of each service that is not confined to internal networks.

        Args:
            network: The new rules.
        """
        await self._link.call(ops.SetStackNetwork(stack=await self._id(), network=network))

    async def close(self, *, grace_period: float | None = None) -> None:
        """Stops the services, and destroys their rooms. Closing it again does nothing.

        Args:
            grace_period: The seconds to wait for a clean stop before killing. The default is the
                compose file's `stop_grace_period`.
        """
        if info := await self._mark_closed():
            warnings: list[str] = []
            with suppress(NotFoundError):  # it closed so long ago that the engine has forgotten it
                op = ops.CloseStack(stack=info.id, grace_period=grace_period)
                warnings = await self._link.call(op)
            for room in self._rooms.values():
                room._closed = True
            warn(warnings)

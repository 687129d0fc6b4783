"""The sync handle on a compose project, derived from AsyncCompose method by method."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Self, Unpack

from sandroom.api.compose import Project
from sandroom.api.operations.stacks import ListStacks, ListVolumes, RemoveVolumes
from sandroom.api.stacks import StackInfo
from sandroom.api.volumes import KeptVolumesInfo
from sandroom.sdk.handles.async_compose import AsyncCompose, ComposeOptions, Source
from sandroom.sdk.handles.room import Room
from sandroom.sdk.transport.holders import list_everywhere
from sandroom.sdk.transport.link import blocking, finish
from sandroom.sdk.transport.routing import call_now, link_for

if TYPE_CHECKING:
    from sandroom.sdk.transport.client import Client


class Compose(Mapping[str, Room]):
    """Runs a compose file with no Docker. The running project is called a stack.

    Each service is a room, and the stack is a mapping from a service's name to its `Room`. Every
    service is ready when the constructor returns. Use it in a `with` block, or call `close`.
    Threads can share one `Compose`.

    Args:
        source: A compose file, a folder that has one, or a mapping that was parsed from one. A list
            of those is merged in order.

    Raises:
        InvalidRequestError: The file has keys that are wrong or not supported.
        ServiceError: A service did not become ready.
    """

    __eq__, __hash__ = object.__eq__, object.__hash__  # a Mapping would compare its items

    def __init__(self, source: Source = ".", **options: Unpack[ComposeOptions]) -> None:
        inner = AsyncCompose(source, **options)
        inner._link = inner._link.sync
        self._wrap(finish(inner.start()))

    def _wrap(self, inner: AsyncCompose) -> None:
        self._inner = inner
        self._rooms = {name: object.__new__(Room) for name in inner}
        for name, room in self._rooms.items():
            room._inner = inner[name]

    @classmethod
    def connect(cls, stack_id: str, *, client: "Client | None" = None) -> Self:
        """Returns a new handle on a stack that is running.

        Args:
            stack_id: The stack's id.
            client: The server to use, from `connect`. The default is the server in `SANDROOM_URL`,
                or else this process.
        """
        stack = object.__new__(cls)
        stack._wrap(finish(AsyncCompose._connect(link_for(client, blocks=True), stack_id)))
        return stack

    @staticmethod
    def stacks(*, client: "Client | None" = None) -> list[StackInfo]:
        """Returns the open stacks, including those that are starting or that a process shares.

        Args:
            client: The server to use, from `connect`. The default is the server in `SANDROOM_URL`,
                or else this process.
        """
        return finish(list_everywhere(link_for(client, blocks=True), ListStacks()))

    @staticmethod
    def kept_volumes(*, client: "Client | None" = None) -> list[KeptVolumesInfo]:
        """Returns the projects that have kept their named volumes.

        Args:
            client: The server to use, from `connect`. The default is the server in `SANDROOM_URL`,
                or else this process.
        """
        return call_now(client, ListVolumes())

    @staticmethod
    def remove_volumes(project: str, *, client: "Client | None" = None) -> bool:
        """Removes the volumes that a project has kept, and returns whether it had any.

        Args:
            project: The project's name.
            client: The server to use, from `connect`. The default is the server in `SANDROOM_URL`,
                or else this process.
        """
        return call_now(client, RemoveVolumes(project=project))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Compose {self.id}: {', '.join(self)}>"

    def __getitem__(self, service: str) -> Room:
        self._inner[service]  # its KeyError lists the services
        return self._rooms[service]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rooms)

    def __len__(self) -> int:
        return len(self._rooms)

    @property
    def id(self) -> str:
        """The id of the stack, which is that of its first service's room."""
        return self._inner.id

    @property
    def project(self) -> Project:
        """The project as it was read. A handle from `connect` does not have it."""
        return self._inner.project

    ps = blocking(AsyncCompose.ps)
    logs = blocking(AsyncCompose.logs)
    read_logs = blocking(AsyncCompose.read_logs)
    stop = blocking(AsyncCompose.stop)
    restart = blocking(AsyncCompose.restart)
    set_network = blocking(AsyncCompose.set_network)
    close = blocking(AsyncCompose.close)

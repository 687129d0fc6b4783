"""The sync room handle, derived from AsyncRoom method by method."""

from collections.abc import Callable, Coroutine, Mapping
from functools import wraps
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

from sandroom.api.results import Snapshot
from sandroom.api.specs import Secret
from sandroom.sdk.handles.async_room import AsyncRoom
from sandroom.sdk.handles.changes import Changes
from sandroom.sdk.handles.handle import Handle
from sandroom.sdk.handles.process import Process
from sandroom.sdk.handles.room_options import Functions, RoomOptions
from sandroom.sdk.handles.watch import Watch
from sandroom.sdk.host_paths import StrPath
from sandroom.sdk.transport.link import blocking, finish
from sandroom.sdk.transport.routing import link_for

if TYPE_CHECKING:
    from sandroom.sdk.handles.session import Session
    from sandroom.sdk.transport.client import Client

P = ParamSpec("P")
Inner = TypeVar("Inner")
Outer = TypeVar("Outer")


def _blocking_handle(
    handle: Callable[[Inner], Outer],
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, Inner]],
) -> Callable[Concatenate[Any, P], Outer]:
    """Like `blocking`, but wraps the async handle that the method returns in a sync one."""

    @wraps(method)
    def wrapper(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Outer:
        return handle(finish(method(self._inner, *args, **kwargs)))

    return wrapper


class Room(Handle):
    """A disposable sandbox in which to run commands and code.

    The room has started when the constructor returns. Use it in a `with` block, or call `close`, to
    destroy it. It reaches none of your files and no network unless an option allows that. Threads
    can share one `Room`.

    Code that fails in the room gives a result that says so, and raises nothing. Any method raises
    `RoomClosedError` if it needs a room that has closed, and the file methods raise `FileError`.

    Raises:
        WallUnavailableError: This machine cannot run the wall.
        LimitUnenforceableError: A limit that you stated cannot be enforced here.
        TooManyRoomsError: There is no place for another room.
        PackageError: A package cannot be installed, or a module cannot be preloaded.
    """

    _inner: AsyncRoom

    def __init__(self, **options: Unpack[RoomOptions]) -> None:
        self._inner = AsyncRoom(**options)
        self._inner._link = self._inner._link.sync
        finish(self._inner.start())

    @classmethod
    def connect(
        cls,
        room_id: str,
        *,
        secrets: Mapping[str, Secret] | None = None,
        functions: Functions | None = None,
        client: "Client | None" = None,
    ) -> Self:
        """Returns a new handle on an existing room.

        The room can be this process's, a server's, a kept one, or one that another process shares
        with `share_rooms`.

        Args:
            room_id: The room's id.
            secrets, functions: A kept room's secrets and host functions. They are never stored, so
                give them again here.
            client: The server to use, from `connect`. The default is the server in `SANDROOM_URL`,
                or else this process.

        Raises:
            NotFoundError: There is no such room.
            ConflictError: Another process holds the kept room.
        """
        room, link = object.__new__(cls), link_for(client, blocks=True)
        room._inner = finish(AsyncRoom._connect(link, room_id, secrets, functions))
        return room

    def __enter__(self) -> Self:
        finish(self._inner.__aenter__())
        return self

    def __exit__(self, *_: object) -> None:
        if self._inner._started().kept:
            finish(self._inner.__aexit__())
        else:
            self.close()

    def __repr__(self) -> str:
        return f"<Room {self.id}>"

    @property
    def origin(self) -> Snapshot | None:
        """The snapshot that the room was restored or forked from, if any.

        Its `omits` names what did not carry over.
        """
        return self._inner.origin

    def fork(self) -> Self:
        """Returns a new `Room` that starts as a copy of this one.

        The copy has the same limits and doors, and all that a snapshot would capture. It has to be
        closed separately.
        """
        fork = object.__new__(type(self))
        fork._inner = finish(self._inner.fork())
        return fork

    def session(
        self,
        name: str | None = None,
        *,
        cwd: StrPath = ".",
        env: Mapping[str, str] | None = None,
        user: str | None = None,
    ) -> "Session":
        """Opens a bash that keeps its state between commands, and returns its `Session`.

        Args:
            name: The session's name. If one of that name is open, you get a new handle on it. The
                default is a new name.
            cwd: The folder in which the shell starts.
            env: Environment variables to add for the shell.
            user: The room's user to act as, such as `"root"`. The default is the room's own user.
        """
        from sandroom.sdk.handles.session import Session

        return Session(finish(self._inner.session(name, cwd=cwd, env=env, user=user).__aenter__()))

    exec = blocking(AsyncRoom.exec)
    run = blocking(AsyncRoom.run)
    describe = blocking(AsyncRoom.describe)
    interrupt = blocking(AsyncRoom.interrupt)
    pending = blocking(AsyncRoom.pending)
    approve = blocking(AsyncRoom.approve)
    deny = blocking(AsyncRoom.deny)
    resume = blocking(AsyncRoom.resume)
    spawn = _blocking_handle(Process, AsyncRoom.spawn)
    attach = _blocking_handle(Process, AsyncRoom.attach)
    processes = blocking(AsyncRoom.processes)
    read_file = blocking(AsyncRoom.read_file)
    write_file = blocking(AsyncRoom.write_file)
    list_files = blocking(AsyncRoom.list_files)
    stat = blocking(AsyncRoom.stat)
    mkdir = blocking(AsyncRoom.mkdir)
    move = blocking(AsyncRoom.move)
    remove = blocking(AsyncRoom.remove)
    watch = _blocking_handle(Watch, AsyncRoom.watch)
    upload = blocking(AsyncRoom.upload)
    download = blocking(AsyncRoom.download)
    changes = _blocking_handle(Changes, AsyncRoom.changes)
    set_network = blocking(AsyncRoom.set_network)
    set_secret = blocking(AsyncRoom.set_secret)
    revoke_secret = blocking(AsyncRoom.revoke_secret)
    expose = blocking(AsyncRoom.expose)
    ports = blocking(AsyncRoom.ports)
    unexpose = blocking(AsyncRoom.unexpose)
    events = blocking(AsyncRoom.events)
    actions = blocking(AsyncRoom.actions)
    usage = blocking(AsyncRoom.usage)
    versions = blocking(AsyncRoom.versions)
    snapshot = blocking(AsyncRoom.snapshot)
    restore = blocking(AsyncRoom.restore)
    set_lifetime = blocking(AsyncRoom.set_lifetime)
    sleep = blocking(AsyncRoom.sleep)
    close = blocking(AsyncRoom.close)

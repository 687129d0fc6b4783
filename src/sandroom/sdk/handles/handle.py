"""The base classes of handles on rooms and workloads. A handle starts once and closes once."""

import asyncio
import warnings
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Generic, Protocol, Self, TypeVar

from sandroom.api.errors import (
    InvalidRequestError,
    NotFoundError,
    RoomClosedError,
    SandroomWarning,
)
from sandroom.api.operations.base import Operation
from sandroom.api.results import Enforced, State
from sandroom.sdk.transport.link import Link, finish


class _HasId(Protocol):
    @property
    def id(self) -> str: ...


class _HasRoomInfo(_HasId, Protocol):
    @property
    def enforced(self) -> Enforced: ...


Info = TypeVar("Info", bound=_HasId)
RoomLike = TypeVar("RoomLike", bound=_HasRoomInfo)


def warn(texts: Iterable[str]) -> None:
    for text in texts:
        warnings.warn(text, SandroomWarning, stacklevel=1)


class AsyncResource(ABC, Generic[Info]):
    """A handle that creates its subject on first use. `Info` is the engine's description of it."""

    _noun: str
    _start_hint = "Use `async with` or `await`."
    _closed_hint = "Create a new one."

    def __init__(self, link: Link) -> None:
        self._link = link
        self._info: Info | None = None
        self._starting = asyncio.Lock()
        self._closed = False

    @abstractmethod
    def _warnings(self, info: Info) -> Iterable[str]:
        """Gives what the caller is to be warned of, once it has started."""

    @abstractmethod
    async def close(self) -> None: ...

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _check_open(self) -> None:
        if self._closed:
            raise RoomClosedError(f"The {self._noun} is closed.", self._closed_hint)

    async def _start_once(self, create: Callable[[], Awaitable[Info]]) -> Info:
        """Calls `create`, unless a concurrent call already has."""
        is_starter = False
        try:
            async with self._starting:
                self._check_open()
                if not self._info:
                    is_starter = True
                    self._info = await create()
                    warn(self._warnings(self._info))
        except BaseException:
            if is_starter and self._info:  # the caller gets no handle to close it with
                await self.close()
            raise
        if self._closed:  # the `close` that waits for this start may have been cancelled
            await self.close()
        return self._info

    async def _mark_closed(self) -> Info | None:
        """Waits for a start that is under way, and returns what there is to destroy."""
        self._closed = True
        if not self._info and self._starting.locked():
            async with self._starting:
                pass
        return self._info

    def _started(self) -> Info:
        if not self._info:
            raise InvalidRequestError(f"The {self._noun} has not started.", self._start_hint)
        return self._info

    @property
    def id(self) -> str:
        """The id of the room. A database, an agent or a stack has the id of its first room."""
        return self._started().id


class AsyncHandle(AsyncResource[RoomLike]):
    """A handle on something that is one room."""

    @abstractmethod
    def _lookup(self) -> Operation[Any]:
        """Returns the operation that fetches the current `Info`."""

    def _warnings(self, info: RoomLike) -> Iterable[str]:
        return info.enforced.warnings

    @property
    def enforced(self) -> Enforced:
        """The limits and protections that really hold for the room."""
        return self._started().enforced

    @property
    def state(self) -> State:
        """Whether the room is `"running"`, `"sleeping"` or `"closed"`.

        On a server, this is the last state that the server announced, so reading it never waits.
        """
        if self._closed:
            return "closed"
        if not self._link.blocks:  # a property cannot await, and must not stall the event loop
            return self._link.known_state(self.id, self._lookup())
        try:
            state: State = finish(self._link.sync.call(self._lookup())).state
        except (NotFoundError, RoomClosedError):
            return "closed"
        return state


class Handle(ABC):
    """A sync handle, which wraps an async one that has a blocking link."""

    _inner: AsyncHandle[Any]

    @abstractmethod
    def close(self, /) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _started(self) -> AsyncHandle[Any]:
        return self._inner

    @property
    def id(self) -> str:
        """The id of the room, which `Room.connect` and the audit log use."""
        return self._started().id

    @property
    def enforced(self) -> Enforced:
        """The limits and protections that really hold for the room."""
        return self._started().enforced

    @property
    def state(self) -> State:
        """Whether the room is `"running"`, `"sleeping"` or `"closed"`."""
        return "closed" if self._inner._closed else self._started().state

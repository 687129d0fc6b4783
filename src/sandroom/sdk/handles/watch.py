"""Handles on a watched folder."""

from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from typing import Self

from sandroom.api.errors import RoomClosedError
from sandroom.api.operations import rooms as ops
from sandroom.api.results import FileEvent
from sandroom.sdk.transport.link import Link, blocking, iterate


class AsyncWatch:
    """A `Watch` for async code, which `AsyncRoom.watch` returns. Read it with `async for`."""

    def __init__(self, link: Link, room: str, watch: str) -> None:
        self._link = link
        self._room = room
        self._id = watch
        self._unread: deque[FileEvent] = deque()
        self._closed = False

    async def get(self, timeout: float | None = None) -> FileEvent | None:
        """Returns the next `FileEvent`, or `None` if the time passes or the watch is closed.

        Args:
            timeout: The seconds to wait. By default there is no limit.
        """
        if not self._unread and not self._closed:
            op = ops.ReadWatch(room=self._room, watch=self._id, timeout=timeout)
            self._unread += await self._link.call(op)
        return self._unread.popleft() if self._unread else None

    async def __aiter__(self) -> AsyncIterator[FileEvent]:
        while event := await self.get():
            yield event

    async def close(self) -> None:
        """Stops watching. An iteration over the watch then ends."""
        self._closed = True
        with suppress(RoomClosedError):
            await self._link.call(ops.StopWatch(room=self._room, watch=self._id))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Watch:
    """Reports the changes in a room's folder. `Room.watch` returns one.

    Iterating over it gives a `FileEvent` for each change, until it is closed. Use it in a `with`
    block, or call `close`.
    """

    def __init__(self, inner: AsyncWatch) -> None:
        self._inner = inner

    get = blocking(AsyncWatch.get)
    close = blocking(AsyncWatch.close)

    def __iter__(self) -> Iterator[FileEvent]:
        return iterate(aiter(self._inner))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

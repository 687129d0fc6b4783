"""Carries an operation to the engine and waits, by awaiting or by blocking.

The async handles are written once. Over a blocking link their coroutines never suspend, so the
sync handles run them to the end in the caller's own thread, callbacks and Ctrl-C included.
"""

import asyncio
import functools
import inspect
import queue
import sys
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import suppress
from typing import Any, Concatenate, NamedTuple, ParamSpec, Protocol, TypeVar

from sandroom.api.errors import RateLimitedError, SandroomError, TooManyRoomsError
from sandroom.api.operations.base import Operation
from sandroom.api.results import State
from sandroom.api.settings import Settings

P = ParamSpec("P")
R = TypeVar("R")
_FIRST_PAUSE = 1 / 32  # seconds
OnOutput = Callable[[str, bytes], object]
# Receives ("stdout" or "stderr", bytes) any number of times, and then either ("result", value) or
# ("error", exception). A backend calls it on its own thread.
Deliver = Callable[[tuple[str, Any]], object]


class Call(NamedTuple):
    """An operation that is ready to be sent.

    The caller holds `abandon` before it calls `start`. So whenever Ctrl-C arrives, an operation
    that has begun can be cancelled or undone.
    """

    start: Callable[[], object]
    abandon: Callable[[], object]


class Backend(Protocol):
    """Runs operations: `Embedded` in this process, or `Remote` on a server."""

    is_embedded: bool  # this process holds the rooms
    is_local: bool  # this process or another of the user's does, so they have the same files

    def prepare(self, op: Operation[Any], deliver: Deliver, streamed: bool) -> Call: ...

    def known_state(self, room: str, lookup: Operation[Any]) -> State:
        """Answers without waiting. `lookup` is sent if the answer may be out of date."""


def _take(messages: "queue.SimpleQueue[R]") -> R:
    while sys.platform == "win32":  # which notices Ctrl-C only between two waits
        with suppress(queue.Empty):
            return messages.get(timeout=0.1)
    return messages.get()


class Link:
    """Sends operations to a backend. If `blocks`, it waits by blocking instead of awaiting.

    The backend is looked up for each call, because it changes after a fork or a shutdown.
    """

    def __init__(self, backend: Callable[[], Backend], *, blocks: bool = False) -> None:
        self.blocks = blocks
        self.sync: Link = self if blocks else type(self)(backend, blocks=True)
        self._backend = backend

    def waiting(self) -> "Link":
        """Returns a link to the same backend whose calls wait at a cap, instead of failing."""
        return _WaitingLink(self._backend, blocks=self.blocks)

    async def call(self, op: Operation[R], on_output: OnOutput | None = None) -> R:
        """Runs an operation and returns its result. `on_output` gets its output as it arrives."""
        messages: Any
        if self.blocks:
            messages = queue.SimpleQueue()
            deliver = messages.put
        else:
            messages, loop = asyncio.Queue(), asyncio.get_running_loop()

            def deliver(message: object) -> None:
                with suppress(RuntimeError):  # the caller's loop has closed
                    loop.call_soon_threadsafe(messages.put_nowait, message)

        call = self._backend().prepare(op, deliver, on_output is not None)
        try:
            call.start()
            while True:
                kind, value = _take(messages) if self.blocks else await messages.get()
                if kind in ("result", "error"):
                    break
                if on_output and inspect.isawaitable(handled := on_output(kind, value)):
                    await handled
        except BaseException:
            call.abandon()
            raise
        if kind == "error":
            # The engine's frames add nothing to a SandroomError, but help to find any other bug.
            raise value.with_traceback(None) if isinstance(value, SandroomError) else value
        return value  # type: ignore[no-any-return]

    def send(self, op: Operation[Any]) -> None:
        """Starts a clean-up operation, and does not wait for its result."""
        self._backend().prepare(op, lambda _: None, False).start()

    @property
    def is_embedded(self) -> bool:
        return self._backend().is_embedded

    @property
    def is_local(self) -> bool:
        return self._backend().is_local

    def known_state(self, room: str, lookup: Operation[Any]) -> State:
        return self._backend().known_state(room, lookup)

    async def offload(self, work: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Runs blocking work, such as disk I/O, without stalling the caller's event loop."""
        if self.blocks:
            return work(*args, **kwargs)
        return await asyncio.to_thread(work, *args, **kwargs)

    async def sleep(self, seconds: float) -> None:
        if self.blocks:
            time.sleep(seconds)
        else:
            await asyncio.sleep(seconds)


class _WaitingLink(Link):
    """Sends a call again while a cap refuses it. Such a call has done nothing."""

    async def call(self, op: Operation[R], on_output: OnOutput | None = None) -> R:
        pause, has_said = _FIRST_PAUSE, False
        while True:
            try:
                return await super().call(op, on_output)
            except (TooManyRoomsError, RateLimitedError) as error:
                if pause < error.retry_after:
                    pause *= 2
                elif not has_said:
                    has_said = True
                    Settings.from_environment().say(f"waiting: {error.message}")
            await self.sleep(pause)


def show_progress(_stream: str, data: bytes) -> None:
    """An `on_output` callback that shows the user how a build or an installation is going."""
    for line in data.decode(errors="replace").splitlines():
        Settings.from_environment().say(line)


def finish(coroutine: Coroutine[Any, Any, R]) -> R:
    """Runs a coroutine that uses only a blocking link, and so never suspends, to its end."""
    try:
        coroutine.send(None)
    except StopIteration as done:
        result: R = done.value
        return result
    coroutine.close()
    raise TypeError("An async callback needs AsyncRoom.")


def iterate(items: AsyncIterator[R]) -> Iterator[R]:
    """Turns an async iterator that uses only a blocking link into a plain one."""

    async def next_item() -> R:
        return await anext(items)

    with suppress(StopAsyncIteration):
        while True:
            yield finish(next_item())


def blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]],
) -> Callable[Concatenate[Any, P], R]:
    """Makes a sync method from an async one, for a class whose `_inner` is the async handle."""

    @functools.wraps(method)
    def wrapper(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return finish(method(self._inner, *args, **kwargs))

    return wrapper

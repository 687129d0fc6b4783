"""An Isolate whose work is done on other threads, so that it never holds up the event loop."""

import asyncio
import inspect
from collections.abc import Callable, Coroutine, Generator, Mapping, Sequence
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

from sandroom.api.capture import OnText
from sandroom.api.limits import Seconds
from sandroom.api.results import Cell
from sandroom.api.threads import in_own_thread
from sandroom.sdk.handles.isolate import Isolate, IsolateOptions

if TYPE_CHECKING:
    from sandroom.api.approvals import Denials

P = ParamSpec("P")
R = TypeVar("R")


def _awaiting(
    method: Callable[Concatenate[Isolate, P], R],
) -> Callable[Concatenate["AsyncIsolate", P], Coroutine[Any, Any, R]]:
    """Makes an async method that runs a method of Isolate on another thread."""

    @wraps(method)
    async def wrapper(self: "AsyncIsolate", /, *args: P.args, **kwargs: P.kwargs) -> R:
        return await in_own_thread(partial(method, await self._started(), *args, **kwargs))

    return wrapper


def _on_this_loop(callback: OnText) -> OnText:
    """Wraps a callback so that the isolate's thread runs it on the caller's event loop."""
    if not callback:
        return None
    loop = asyncio.get_running_loop()

    async def call(text: str) -> None:
        if inspect.isawaitable(handled := callback(text)):
            await handled

    return lambda text: asyncio.run_coroutine_threadsafe(call(text), loop).result()


class AsyncIsolate:
    """An `Isolate` for async code. It starts with `async with`, `await`, or its first call.

    Cells run on another thread, so they never hold up the event loop, and cancelling a call
    interrupts its cell. Async host functions run on the caller's event loop.
    """

    def __init__(
        self,
        *,
        snapshot: bytes | None = None,
        trust_guest: bool = False,
        **options: Unpack[IsolateOptions],
    ) -> None:
        self._origin = (snapshot, trust_guest)
        self._options = options
        self._inner: Isolate | None = None
        self._starting = asyncio.Lock()

    async def _started(self) -> Isolate:
        async with self._starting:
            if not self._inner:
                start, loop = object.__new__(Isolate)._start, asyncio.get_running_loop()
                self._inner = await in_own_thread(
                    partial(start, self._options, loop, *self._origin)
                )
                self._origin = (None, False)
        return self._inner

    async def start(self) -> Self:
        """Starts the isolate unless it has started, and returns this handle."""
        await self._started()
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self.start().__await__()

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def run(
        self,
        code: str,
        *,
        language: str | None = None,
        inputs: Mapping[str, Any] | None = None,
        timeout: Seconds = None,
        on_stdout: OnText = None,
        on_stderr: OnText = None,
    ) -> Cell:
        """Runs a cell, like `Isolate.run`. Cancelling the call interrupts the cell."""
        work = partial((await self._started())._run, code, language, inputs, timeout)
        return await self._interruptibly(work, on_stdout, on_stderr)

    async def resume(
        self,
        *,
        approve: Sequence[str] = (),
        deny: "Denials" = (),
        timeout: Seconds = None,
        on_stdout: OnText = None,
        on_stderr: OnText = None,
    ) -> Cell:
        """Continues a cell that stopped for approval, like `Isolate.resume`."""
        work = partial((await self._started())._resume, approve, deny, timeout)
        return await self._interruptibly(work, on_stdout, on_stderr)

    async def _interruptibly(
        self, work: Callable[..., Cell], on_stdout: OnText, on_stderr: OnText
    ) -> Cell:
        runs = []
        cancelled = False

        def on_start(run: Any) -> None:
            runs.append(run)
            if cancelled:
                run.stop("interrupt")

        callbacks = _on_this_loop(on_stdout), _on_this_loop(on_stderr)
        try:
            return await in_own_thread(partial(work, *callbacks, on_start))
        except asyncio.CancelledError:
            cancelled = True
            for run in runs:
                run.stop("interrupt")
            raise

    async def fork(self, **changes: Unpack[IsolateOptions]) -> Self:
        """Returns an independent copy, like `Isolate.fork`."""
        copy = type(self)()
        copy._inner = await in_own_thread(partial((await self._started()).fork, **changes))
        return copy

    describe = _awaiting(Isolate.describe)
    interrupt = _awaiting(Isolate.interrupt)
    pending = _awaiting(Isolate.pending)
    snapshot = _awaiting(Isolate.snapshot)
    read_file = _awaiting(Isolate.read_file)
    write_file = _awaiting(Isolate.write_file)
    list_files = _awaiting(Isolate.list_files)
    close = _awaiting(Isolate.close)

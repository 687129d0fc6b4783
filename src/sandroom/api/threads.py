"""Work that blocks, or that cannot be left half done.

Each function imports asyncio for itself, since a program with only a sync isolate never needs it.
"""

import contextvars
import os
import threading
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")
_STACK = 8 << 20  # glibc's default. With musl's, an isolate would not fit.
_sizing: dict[int, threading.Lock] = {}  # by process, since os.fork could inherit one that is held


def _start_with_large_stack(thread: threading.Thread) -> None:
    """Starts the thread. The stack size is process-wide, so it is restored."""
    with _sizing.setdefault(os.getpid(), threading.Lock()):
        before = threading.stack_size(_STACK)
        try:
            thread.start()
        finally:
            threading.stack_size(before)


def start_thread(work: Callable[[], R]) -> Future[R]:
    """Runs work on a new daemon thread. In a pool, endless work would block others and exit."""
    future: Future[R] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    context = contextvars.copy_context()
    _start_with_large_stack(
        threading.Thread(target=context.run, args=[run], name="sandroom-work", daemon=True)
    )
    return future


async def in_own_thread(work: Callable[[], R]) -> R:
    import asyncio

    return await asyncio.wrap_future(start_thread(work))


async def run_to_completion(work: Coroutine[Any, Any, R]) -> R:
    """Runs work that must not be left half done. A cancel takes effect after it ends."""
    import asyncio

    task = asyncio.create_task(work)
    try:
        return await asyncio.shield(task)
    finally:
        while not task.done():
            with suppress(asyncio.CancelledError):  # the first cancellation is raised afterwards
                await asyncio.wait([task])


async def finish_in_thread(work: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
    """Like `asyncio.to_thread`, but a cancel waits for the thread.

    Use it for work that writes, since the caller's clean-up must come after the last write.
    """
    import asyncio

    return await run_to_completion(asyncio.to_thread(work, *args, **kwargs))


async def run_together(works: Iterable[Coroutine[Any, Any, R]]) -> list[R]:
    """Runs the works at once. The first failure cancels the rest, and is raised once they end."""
    import asyncio

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(work) for work in works]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]


def run_in_own_loop(work: Coroutine[Any, Any, R]) -> R:
    """Blocks until the work is done, on an event loop of its own. Ctrl-C cancels it.

    It runs on another thread, since this one may have a running loop, as in a notebook.
    """
    import asyncio

    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
    loop = runner.get_loop()
    task = loop.create_task(work)

    def run() -> R:
        with runner:
            return loop.run_until_complete(task)

    try:
        return start_thread(run).result()
    finally:
        with suppress(RuntimeError):  # the loop has closed, since the work is done
            loop.call_soon_threadsafe(task.cancel)

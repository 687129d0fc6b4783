"""Blocking work, off an event loop."""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

R = TypeVar("R")


def start_thread(work: Callable[[], R]) -> Future[R]:
    """On a daemon thread: in a pool, work that never ends would hold up others, and exit."""
    future: Future[R] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=[run], name="sandroom-work", daemon=True).start()
    return future


async def in_own_thread(work: Callable[[], R]) -> R:
    return await asyncio.wrap_future(start_thread(work))

"""Presents host functions to the engine as plain callables: an async one gives a Future.

Each checks its arguments first, here, where the annotations are, even if the room is remote.
"""

import asyncio
import functools
import inspect
import os
import threading
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec.structs import replace

from sandroom.api.calls import shell_words
from sandroom.api.specs import Function


@functools.cache
def _shared_loop(pid: int) -> asyncio.AbstractEventLoop:
    """For a sync Room's async functions. Not the engine's loop, which keeps the deadlines."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="sandroom-async", daemon=True).start()
    return loop


def adapt(
    granted: Function | Callable[..., Any], loop: asyncio.AbstractEventLoop | None
) -> Function:
    spec = granted if isinstance(granted, Function) else Function(granted)
    checker = None  # made by the first call, when the names in annotations are all defined

    async def awaited(pending: Awaitable[Any]) -> Any:
        return await asyncio.wait_for(pending, spec.timeout + 1)  # after the engine has given up

    @functools.wraps(spec.function)
    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal checker
        if checker is None:
            from sandroom.sdk.function_arguments import Checker

            checker = Checker(spec.function)
        positional, named = checker.check(args, kwargs, shell_words.get() or {})
        shell_words.set(None)  # the function may run an isolate, whose calls are not the shell's
        result = spec.function(*positional, **named)
        if not inspect.isawaitable(result):
            return result
        home = loop or _shared_loop(os.getpid())
        return asyncio.run_coroutine_threadsafe(awaited(result), home)

    return replace(spec, function=call)

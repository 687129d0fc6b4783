"""Wraps host functions for the engine.

Arguments are checked here, in the caller's process, because a server cannot see the annotations.
"""

import asyncio
import functools
import inspect
import os
import threading
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from sandroom.api.calls import shell_words
from sandroom.api.specs import Function

if TYPE_CHECKING:
    from sandroom.sdk.typed.arguments import Checker


@functools.cache
def shared_loop(pid: int) -> asyncio.AbstractEventLoop:
    """Returns the event loop on which the async functions of sync rooms run.

    It is not the engine's loop, because a function that blocked that one would stop deadlines from
    firing. `pid` is the cache key, so that a forked child starts its own.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="sandroom-async", daemon=True).start()
    return loop


def _fill_in(function: Callable[..., Any], granted: Function) -> Function:
    from sandroom.sdk.typed import annotations, schemas

    contract, text = annotations.Contract(function), granted.description
    return replace(
        granted,
        description=annotations.docstring(function) if text is None else text,
        input_schema=granted.input_schema or schemas.input_schema(contract),
        output_schema=granted.output_schema or schemas.output_schema(contract),
    )


def adapt(
    granted: Function | Callable[..., Any], loop: asyncio.AbstractEventLoop | None
) -> Function:
    """Returns a Function that checks its arguments, and that is always a plain callable.

    If the original is async, a call schedules it on `loop` and returns a Future.
    """
    spec = granted if isinstance(granted, Function) else Function(granted)

    async def awaited(pending: Awaitable[Any]) -> Any:
        # The engine reports the timeout. This one is later, and only cancels what is left running.
        async with asyncio.timeout(spec.timeout + 1):
            return await pending

    @functools.cache
    def checker() -> "Checker":
        """The first call makes it, when the names in annotations are all defined."""
        from sandroom.sdk.typed.arguments import Checker

        return Checker(spec.function)

    def check(args: Any, kwargs: Any) -> tuple[Any, Any]:
        return checker().check(args, kwargs, shell_words.get() or {})

    def show_arguments(args: Any, kwargs: Any) -> dict[str, Any]:
        from sandroom.api.approvals import by_name

        return by_name(checker().signature, *check(args, kwargs))

    @functools.wraps(spec.function)
    def call(*args: Any, **kwargs: Any) -> Any:
        positional, named = check(args, kwargs)
        shell_words.set(None)  # the function may run an isolate, whose calls are not the shell's
        result = spec.function(*positional, **named)
        if not inspect.isawaitable(result):
            return result
        return asyncio.run_coroutine_threadsafe(awaited(result), loop or shared_loop(os.getpid()))

    call.show_arguments = show_arguments  # type: ignore[attr-defined]
    call.fill_in = functools.partial(_fill_in, spec.function)  # type: ignore[attr-defined]
    return replace(spec, function=call)

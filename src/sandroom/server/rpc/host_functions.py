"""Calls from a room back to the host functions that an RPC client has granted."""

import asyncio
import itertools
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from sandroom.api import tagged
from sandroom.api.calls import BAD_ARGUMENTS_CODE, BadArguments, current_key, shell_words
from sandroom.api.errors import (
    FunctionError,
)
from sandroom.api.retries import RETRY_SECONDS
from sandroom.api.threads import in_own_thread
from sandroom.server.rpc.frames import with_basic_tags

_CHECK_TIMEOUT = 30


class HostFunctions:
    """The host functions of one session.

    `send` queues a message for the client, and `until_writable` waits until that may be done.
    With `sends_releases`, the client is told when no room can call a function any more.
    """

    def __init__(
        self,
        send: Callable[[object], None],
        until_writable: Callable[[], Awaitable[object]],
        *,
        sends_releases: bool,
        reads_all_tags: bool,
    ) -> None:
        self._send = send
        self._until_writable = until_writable
        self._sends_releases = sends_releases
        self._reads_all_tags = reads_all_tags
        self._loop = asyncio.get_running_loop()
        self._callbacks: dict[object, asyncio.Future[Any]] = {}
        self._numbers = itertools.count(1)
        self._client_gone: asyncio.Future[None] = self._loop.create_future()

    def end(self) -> None:
        if not self._client_gone.done():
            self._client_gone.set_result(None)

    def deliver_reply(self, number: object, reply: dict[str, Any]) -> None:
        if (waiting := self._callbacks.get(number)) and not waiting.done():
            waiting.set_result(reply)

    def bind(self, functions: Any) -> None:
        """Replaces each function's name in a request with a callable that calls the client."""
        if not isinstance(functions, dict):
            return  # validation names the mistake
        for name, granted in functions.items():
            if isinstance(granted, dict) and isinstance(key := granted.get("function", name), str):
                is_async = bool(granted.pop("is_async", False))
                wants_key = bool(granted.pop("wants_key", False))
                timeout = granted.get("timeout", 60)
                granted["function"] = self._proxy(key, timeout, is_async, wants_key)
                if granted.pop("has_check", False):
                    granted["function"].show_arguments = partial(self._check, key)

    def _ask(
        self, method: str, key: str, args: Any, kwargs: Any, timeout: float, /, **more: object
    ) -> Future[Any]:
        params = {"function": key, **tagged.encode({"args": args, "kwargs": kwargs})}
        if params.get("is_tagged") and not self._reads_all_tags:
            params = with_basic_tags(params)
        if words := shell_words.get():
            params["words"] = words
        work = self._call_back(method, params | more, timeout)
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _check(self, key: str, args: Any, kwargs: Any) -> Any:
        """Has the client check a call that needs approval, and give its arguments to show."""
        return self._ask("function.check", key, args, kwargs, _CHECK_TIMEOUT).result()

    def _proxy(self, key: str, timeout: float, is_async: bool, wants_key: bool) -> Any:
        """Makes the callable, which runs on another thread.

        For an async function it gives a future, from which an isolate makes a promise.
        """

        def call(*args: Any, **kwargs: Any) -> Any:
            more = {"key": current_key.get()} if wants_key else {}
            # The room's own timeout must come first, since it records the outcome.
            answer = self._ask("function.call", key, args, kwargs, timeout + 1, **more)
            return answer if is_async else answer.result()

        def release() -> None:
            notice = {"jsonrpc": "2.0", "method": "function.release", "params": {"function": key}}
            with suppress(RuntimeError):  # the server has stopped
                self._loop.call_soon_threadsafe(self._send, notice)

        if is_async:
            call.is_async = True  # type: ignore[attr-defined]  # for a gateway, which passes it on
        if self._sends_releases:
            weakref.finalize(call, release).atexit = False
        return call

    async def _call_back(self, method: str, params: dict[str, Any], timeout: float) -> Any:
        number = f"f{next(self._numbers)}"
        self._callbacks[number] = waiting = self._loop.create_future()
        try:
            async with asyncio.timeout(timeout):
                await self._until_writable()
            if self._client_gone.done():
                raise FunctionError("The client that granted the function has gone.")
            self._send({"jsonrpc": "2.0", "id": number, "method": method, "params": params})
            await asyncio.wait([waiting], timeout=timeout)
            if not waiting.done() and method == "function.call":  # a retry gets a late result
                either = [waiting, self._client_gone]
                await asyncio.wait(either, timeout=RETRY_SECONDS, return_when="FIRST_COMPLETED")
            if not waiting.done():
                raise TimeoutError
            match waiting.result():
                case {"error": {"message": str(message)} as error}:
                    if error.get("code") == BAD_ARGUMENTS_CODE:
                        raise BadArguments(message)
                    raise FunctionError(message)
                case {"result": _, "is_tagged": True} as reply:
                    return (await in_own_thread(partial(tagged.decode, reply)))["result"]
                case {"result": result}:
                    return result
            raise FunctionError("The client sent a malformed reply.")
        finally:
            del self._callbacks[number]

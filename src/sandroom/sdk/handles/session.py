"""Handles on a session: one bash in a room, which keeps its state between commands."""

import os
from collections.abc import Awaitable, Callable, Generator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

from sandroom.api.capture import OnText
from sandroom.api.errors import NotFoundError, RoomClosedError
from sandroom.api.limits import Seconds
from sandroom.api.operations import contexts
from sandroom.api.operations import rooms as ops
from sandroom.api.results import Cell
from sandroom.api.specs import as_bytes, path_text
from sandroom.sdk.handles.process import as_command, call_streaming
from sandroom.sdk.handles.room_options import as_dict
from sandroom.sdk.host_paths import StrPath
from sandroom.sdk.transport.link import Link, blocking


class AsyncSession:
    """A `Session` for async code. It opens with `async with`, `await`, or its first command."""

    def __init__(
        self,
        link: Link,
        room_id: Callable[[], Awaitable[str]],
        name: str | None,
        options: dict[str, Any],
    ) -> None:
        self.name = f"s-{os.urandom(6).hex()}" if name is None else name
        self._link = link
        self._room_id = room_id
        self._options = options
        self._room: str | None = None  # once it has been opened

    async def _open(self) -> str:
        if not self._room:
            room = await self._room_id()
            await self._link.call(
                contexts.OpenContext(room=room, name=self.name, language="bash", **self._options)
            )
            self._room = room
        return self._room

    async def __aenter__(self) -> Self:
        await self._open()
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def exec(
        self,
        command: str | Sequence[StrPath],
        *,
        stdin: str | bytes | None = None,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        timeout: Seconds = None,
        on_stdout: OnText = None,
        on_stderr: OnText = None,
    ) -> Cell:
        """Runs a command in the shell, and returns a result like that of `Room.exec`.

        The result's `state_lost` is true if the shell had to start again, as it does after `exit`.
        Concurrent calls take turns.

        Args:
            command: A string, which bash runs, or a list of a program and its arguments.
            stdin: The command's whole input. By default it is empty.
            cwd, env: A folder to run in, and variables to add, for this command only.
            timeout: How long it may run, in seconds or as text such as `"5m"`. The default is
                `limits.timeout`.
            on_stdout, on_stderr: Functions that are called with each piece of text as it arrives.
        """
        op = contexts.ExecInShell(
            room=await self._open(),
            context=self.name,
            command=as_command(command),
            stdin=as_bytes(stdin or b""),
            cwd=path_text(cwd),
            env=as_dict(env),
            timeout=timeout,
        )
        return await call_streaming(self._link, op, on_stdout, on_stderr)

    async def interrupt(self) -> None:
        """Ends the command that is running, as its timeout would. The shell stays open."""
        await self._link.call(ops.InterruptCell(room=await self._open(), context=self.name))

    async def close(self) -> None:
        """Ends the shell and its jobs. Closing it again does nothing."""
        if self._room:
            with suppress(NotFoundError, RoomClosedError):
                await self._link.call(contexts.CloseContext(room=self._room, name=self.name))


class Session:
    """A bash in a room that keeps its state between commands. `Room.session` returns one.

    Its working folder, variables, functions and background jobs persist. Use it in a `with` block,
    or call `close`.

    Attributes:
        name: The name with which `Room.session` gives another handle on this shell.
    """

    def __init__(self, inner: AsyncSession) -> None:
        self._inner = inner
        self.name = inner.name

    exec = blocking(AsyncSession.exec)
    interrupt = blocking(AsyncSession.interrupt)
    close = blocking(AsyncSession.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

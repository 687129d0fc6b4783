"""The processes behind `exec_command` and `write_stdin`, which run on between a model's calls."""

import asyncio
import time
from contextlib import suppress

from agents.sandbox.errors import PtySessionNotFoundError
from agents.sandbox.session import pty_types
from agents.sandbox.session.pty_types import PtyExecUpdate

from sandroom.api.capture import new_decoder
from sandroom.api.errors import NotFoundError, RoomClosedError
from sandroom.api.threads import run_to_completion
from sandroom.integrations.common import with_notes
from sandroom.sdk.handles.async_room import AsyncRoom
from sandroom.sdk.handles.process import AsyncProcess

_MOST_AT_ONCE = 10 << 20  # bytes in one update
_CUT = "sandroom: Earlier output was dropped at the room's limit.\n"


class _Terminal:
    """Output is read only while a call waits for it. Meanwhile the room keeps the latest."""

    def __init__(self, process: AsyncProcess, is_tty: bool) -> None:
        self.process = process
        self.is_tty = is_tty
        self.last_used = time.monotonic()
        self._reading = asyncio.Lock()
        self._unread = bytearray()  # kept here, so that a cancelled call loses nothing
        self._decoder = new_decoder("replace")

    async def read(self, milliseconds: int) -> tuple[str, int | None]:
        """Gives the output until the process ends or the time is up, and then any exit code."""
        async with self._reading:
            result, is_cut = None, False
            try:
                async with asyncio.timeout(milliseconds / 1000):
                    async for _, data in self.process.output():
                        self._unread += data
                        is_cut |= len(self._unread) > _MOST_AT_ONCE
                        del self._unread[:-_MOST_AT_ONCE]
            except TimeoutError:
                pass
            else:
                result = await self.process.wait()
            text = self._decoder.decode(self._unread, final=bool(result))
            self._unread.clear()
            self.last_used = time.monotonic()
        if is_cut or (result and result.truncated):
            text = _CUT + text
        return (with_notes(text, result), result.exit_code) if result else (text, None)

    async def kill(self) -> None:
        with suppress(RoomClosedError, NotFoundError):
            await self.process.kill()
            await self.process.wait()


class Terminals:
    """A session's running processes, by the numbers that the model knows them by."""

    def __init__(self, room: AsyncRoom) -> None:
        self._room = room
        self._open: dict[int, _Terminal] = {}

    async def start(
        self, process: AsyncProcess, is_tty: bool, seconds: float | None, max_tokens: int | None
    ) -> PtyExecUpdate:
        number = pty_types.allocate_pty_process_id(set(self._open))
        self._open[number] = terminal = _Terminal(process, is_tty)
        if len(self._open) > pty_types.PTY_PROCESSES_MAX:
            await self._drop_one()
        if not is_tty:
            await process.close_stdin()
        wait = pty_types.clamp_pty_yield_time_ms(10_000 if seconds is None else int(seconds * 1000))
        return await self._update(number, terminal, wait, max_tokens)

    async def _drop_one(self) -> None:
        """Makes space. The framework prefers a process that has ended to one that is running."""
        running = {info.id for info in await self._room.processes() if info.exit_code is None}
        known = [(n, t.last_used, t.process.id not in running) for n, t in self._open.items()]
        if terminal := self._open.pop(pty_types.process_id_to_prune_from_meta(known), None):
            await terminal.kill()

    async def write(
        self, number: int, chars: str, seconds: float | None, max_tokens: int | None
    ) -> PtyExecUpdate:
        if not (terminal := self._open.get(number)):
            raise PtySessionNotFoundError(session_id=number)
        if chars and not terminal.is_tty:
            raise RuntimeError("stdin is not available for this process")  # the tool matches this
        wait = pty_types.resolve_pty_write_yield_time_ms(
            yield_time_ms=250 if seconds is None else int(seconds * 1000), input_empty=not chars
        )
        try:
            if chars:
                await terminal.process.write(chars)
            return await self._update(number, terminal, wait, max_tokens)
        except NotFoundError:  # it ended so long ago that the room has forgotten it
            self._open.pop(number, None)
            raise PtySessionNotFoundError(session_id=number) from None

    async def _update(
        self, number: int, terminal: _Terminal, milliseconds: int, max_tokens: int | None
    ) -> PtyExecUpdate:
        text, exit_code = await terminal.read(milliseconds)
        if exit_code is not None:
            self._open.pop(number, None)
        text, tokens = pty_types.truncate_text_by_tokens(text, max_tokens)
        return PtyExecUpdate(
            number if exit_code is None else None, text.encode(), exit_code, tokens
        )

    async def kill_all(self) -> None:
        async def kill_each() -> None:
            while self._open:
                await self._open.popitem()[1].kill()

        await run_to_completion(kill_each())

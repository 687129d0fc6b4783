"""Streams the output of a command or a cell over REST, as one JSON object a line."""

import asyncio
import codecs
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from starlette.responses import Response

from sandroom.api.capture import Emit
from sandroom.api.errors import SandroomError
from sandroom.api.json_encoder import PIECE, size_of
from sandroom.api.slices import current_hold, give_way, run_in_steps
from sandroom.api.wire import error_to_json
from sandroom.server.http.replies import Streamed, Write, write_json

NDJSON = "application/x-ndjson"
_PIECE_COST = 200  # the memory that a piece takes beside its bytes


class StreamedCall:
    """Runs a call, and keeps its output until that is taken. Make it in a streamed response."""

    def __init__(self, call: Callable[[Emit], Awaitable[Any]]) -> None:
        self._changed = asyncio.Event()
        self._pieces: deque[tuple[str, bytearray]] = deque()
        self._is_stopped = False
        self._result_size = 0
        self._hold = current_hold.get()
        new_decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = {name: new_decoder("replace") for name in ("stdout", "stderr")}
        self.running = asyncio.ensure_future(self._run(call))
        self.running.add_done_callback(lambda _: self._changed.set())

    async def _run(self, call: Callable[[Emit], Awaitable[Any]]) -> Any:
        result = await call(self._add)
        self._result_size = await run_in_steps(size_of(result))  # it waits behind the output
        self._count(self._result_size)
        return result

    def _count(self, size: int) -> None:
        if self._hold:
            self._hold.add(size)

    def _add(self, name: str, data: bytes) -> None:
        if self._is_stopped:  # a call with an idempotency key goes on
            return
        last = self._pieces[-1] if self._pieces else None
        if last and last[0] == name and name in self._decoders and len(last[1]) < PIECE:
            last[1].extend(data)
            self._count(len(data))
        else:
            self._pieces.append((name, bytearray(data)))
            self._count(len(data) + _PIECE_COST)
        self._changed.set()

    async def output(self) -> AsyncIterator[tuple[str, str | bytes]]:
        """Yields the text of stdout and stderr, and the JSON of anything else, until the end."""
        while self._pieces or not self.running.done():
            if not self._pieces:
                self._changed.clear()
                await self._changed.wait()
                continue
            name, data = self._pieces.popleft()
            self._count(-len(data) - _PIECE_COST)
            if name not in self._decoders:
                yield name, bytes(data)
            elif text := self._decoders[name].decode(data):
                yield name, text
            if self._pieces:
                await give_way()
        self._count(-self._result_size)
        for name, decoder in self._decoders.items():
            if text := decoder.decode(b"", final=True):
                yield name, text

    def stop(self) -> None:
        """Stops the command or the cell, if it still runs."""
        self._is_stopped = True
        self.running.cancel()
        self._pieces.clear()


def event_stream(answer: Callable[[Emit], Awaitable[Any]]) -> Response:
    """The last line has the result, or an error that came too late for the status."""

    async def produce(write: Write) -> bytes:
        call, has_begun = StreamedCall(answer), False
        try:
            async for name, content in call.output():
                has_begun = True
                if isinstance(content, str):
                    await write_json(write, {"type": name, "text": content}, b"\n")
                elif name == "approval":
                    await write(b'{"type":"approval","call":%b}\n' % content)
                else:
                    await write(content + b"\n")
            last = {"type": "done", "result": call.running.result()}
        except SandroomError as error:
            if not has_begun:
                raise
            last = {"type": "error", "error": error_to_json(error)}
        finally:
            call.stop()
        await write_json(write, last, b"\n")
        return b""

    return Streamed(NDJSON, produce)

"""Streams the output of a command or a cell over REST, as one JSON object a line."""

import asyncio
import codecs
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.responses import Response

from sandroom.api import wire
from sandroom.api.capture import Emit
from sandroom.api.errors import SandroomError
from sandroom.server.http.replies import Streamed, Write

NDJSON = "application/x-ndjson"


def _line(**fields: object) -> bytes:
    text = wire.dumps(fields)
    assert isinstance(text, str)
    return text.encode() + b"\n"


class _Unsent:
    """What the client has not been sent yet. The room's limit on output bounds it."""

    def __init__(self) -> None:
        self.changed = asyncio.Event()
        self.pieces: list[tuple[str, bytearray]] = []
        new_decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = {name: new_decoder("replace") for name in ("stdout", "stderr")}

    def add(self, name: str, data: bytes) -> None:
        if name not in self._decoders or not self.pieces or self.pieces[-1][0] != name:
            self.pieces.append((name, bytearray()))
        self.pieces[-1][1].extend(data)
        self.changed.set()

    def take(self, *, is_last: bool = False) -> bytes:
        pieces, self.pieces = self.pieces, []
        ends = [(name, bytearray()) for name in self._decoders if is_last]
        lines = []
        for name, data in pieces + ends:
            if name == "display":
                lines.append(bytes(data) + b"\n")
            elif name == "approval":
                lines.append(b'{"type":"approval","call":%b}\n' % bytes(data))
            elif text := self._decoders[name].decode(data, final=not data):
                lines.append(_line(type=name, text=text))
        return b"".join(lines)


def event_stream(answer: Callable[[Emit], Awaitable[Any]]) -> Response:
    """The last line has the result, or an error that came too late for the status."""

    async def produce(write: Write) -> bytes:
        unsent, has_begun = _Unsent(), False
        running = asyncio.ensure_future(answer(unsent.add))
        running.add_done_callback(lambda _: unsent.changed.set())
        try:
            while not running.done():
                await unsent.changed.wait()
                unsent.changed.clear()
                if lines := unsent.take():
                    has_begun = True
                    await write(lines)
            return unsent.take(is_last=True) + _line(type="done", result=running.result())
        except SandroomError as error:
            if not has_begun:
                raise
            return _line(type="error", error=wire.error_to_json(error))
        finally:
            running.cancel()  # which stops the command, if the client has left

    return Streamed(NDJSON, produce)

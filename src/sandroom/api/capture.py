"""A command's output, capped, and as text for the caller's callbacks."""

import codecs
import io
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

from sandroom.api.results import StreamName

if TYPE_CHECKING:
    from sandroom.api.slices import Hold

# Only a cell that was asked to sends "display". Each piece of that is one CellEvent, as JSON.
Emit = Callable[[Literal["stdout", "stderr", "display"], bytes], object]
STREAM_NAMES: tuple[StreamName, ...] = ("stdout", "stdout", "stderr")
OnText = Callable[[str], object] | None
new_decoder = codecs.getincrementaldecoder("utf-8")


class Capture:
    """Keeps the start of stdout and of stderr, each up to the limit. `hold` counts the bytes."""

    def __init__(
        self, limit: int | None, emit: Emit | None = None, hold: "Hold | None" = None
    ) -> None:
        # Unlike a bytearray, a BytesIO gives its contents as bytes without a copy.
        self.buffers = {"stdout": io.BytesIO(), "stderr": io.BytesIO()}
        self.truncated = False
        self._limit = limit
        self._emit = emit
        self._hold = hold

    @property
    def kept(self) -> dict[str, bytes]:
        return {name: buffer.getvalue() for name, buffer in self.buffers.items()}

    def release_hold(self) -> None:
        """Stops counting the bytes, since one call may run many commands."""
        if self._hold:
            self._hold.add(-sum(buffer.tell() for buffer in self.buffers.values()))
            self._hold = None

    def __call__(self, number: int, data: bytes) -> None:
        name = STREAM_NAMES[number]
        buffer = self.buffers[name]
        if self._limit is not None and len(data) > (space := self._limit - buffer.tell()):
            data, self.truncated = data[:space], True
        if not data:
            return
        buffer.write(data)
        if self._hold:
            self._hold.add(len(data))
        if self._emit:
            self._emit(name, data)


class TextCallbacks:
    """Feeds on_stdout and on_stderr whole characters, however the bytes were split."""

    def __init__(self, **callbacks: OnText) -> None:
        self._streams = {
            name: (callback, new_decoder("replace"))
            for name, callback in callbacks.items()
            if callback
        }

    def __bool__(self) -> bool:
        return bool(self._streams)

    def __call__(self, name: str, data: bytes) -> object:
        """Passes on a chunk of the named stream. An empty chunk ends that stream."""
        if name in self._streams:
            callback, decoder = self._streams[name]
            if text := decoder.decode(data, final=not data):
                return callback(text)
        return None

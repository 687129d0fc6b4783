"""A command's output, capped."""

from collections.abc import Callable
from typing import Literal

from sandroom.api.results import StreamName

# Only a cell that was asked to sends "display". Each piece of that is one CellEvent, as JSON.
Emit = Callable[[Literal["stdout", "stderr", "display"], bytes], object]
STREAM_NAMES: tuple[StreamName, ...] = ("stdout", "stdout", "stderr")


class Capture:
    """Keeps the start of stdout and of stderr, each up to the limit."""

    def __init__(self, limit: int | None, emit: Emit | None = None) -> None:
        self.kept = {"stdout": bytearray(), "stderr": bytearray()}
        self.truncated = False
        self._limit = limit
        self._emit = emit

    def __call__(self, number: int, data: bytes) -> None:
        name = STREAM_NAMES[number]
        if self._limit is not None and len(data) > (space := self._limit - len(self.kept[name])):
            data, self.truncated = data[:space], True
        self.kept[name] += data
        if self._emit and data:
            self._emit(name, data)

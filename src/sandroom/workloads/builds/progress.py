"""What a build shows as it goes, and what its errors quote."""

import re
from collections import deque

from sandroom.api.audit import without_logins
from sandroom.api.capture import Capture, Emit
from sandroom.api.settings import printable

_MAX_SHOWN = 20_000  # lines, for one command
_LONGEST_LINE = 1000
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


def say(emit: Emit | None, text: str) -> None:
    if emit:
        emit("stderr", f"{printable(without_logins(text))}\n".encode())


class Transcript(Capture):
    """Shows a command's output by the line, and keeps only its end."""

    def __init__(self, emit: Emit | None) -> None:
        super().__init__(0, emit)
        self._unfinished = {1: b"", 2: b""}
        self._last: deque[str] = deque(maxlen=20)
        self._count = 0

    def __call__(self, number: int, data: bytes) -> None:
        *lines, rest = (self._unfinished.get(number, b"") + data).split(b"\n")
        self._unfinished[number] = rest[-4 * _LONGEST_LINE :]
        for line in lines if self._count < _MAX_SHOWN else lines[-20:]:
            # A progress bar draws over itself.
            text = line.rstrip().rpartition(b"\r")[2][:_LONGEST_LINE].decode(errors="replace")
            if text := _COLOURS.sub("", text):
                self._last.append(text)
                self._count += 1
                if self._count <= _MAX_SHOWN:
                    say(self._emit, f"  {text}")

    def finish(self) -> str:
        self(1, b"\n")
        self(2, b"\n")
        return printable(without_logins("".join(f"\n  {line}" for line in self._last)))

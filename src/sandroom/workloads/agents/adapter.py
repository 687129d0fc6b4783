"""What each CLI's module provides: how to start it, and how to read what it prints.

All that it prints is hostile. It is bounded here, and a line of an unknown shape is passed over.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import msgspec

from sandroom.api import wire
from sandroom.api.agents import AgentEvent, AgentUsage, EventType, Setup
from sandroom.api.errors import InvalidRequestError

MAX_LINE = wire.MAX_JSON
MAX_LINES = 500_000
MAX_EVENTS = 4 << 20  # bytes of JSON, for one run
MAX_TEXT = 1 << 20
MAX_DENIALS = 100
_LONGEST_DETAIL = 4000
_CONVERSATION = re.compile(r"\w[\w-]{0,127}", re.ASCII)
_NOT_WRITABLE = re.compile(r"EACCES|EPERM|EROFS|[Pp]ermission ?[Dd]enied|[Rr]ead-only file system")


def truncate(text: str, length: int = _LONGEST_DETAIL) -> str:
    """Shortens text and replaces lone surrogates, as JavaScript can cut a character in half."""
    kept = text[:length].encode(errors="replace").decode()
    return f"{kept}…" if len(text) > length else kept


def count(fields: object, *names: str) -> int:
    """Sums the named token counts of a JSON object, and ignores those that are malformed."""
    values = (fields.get(name) for name in names) if isinstance(fields, dict) else ()
    return sum(value for value in values if type(value) is int and 0 <= value < 2**40)


def price(value: object) -> float | None:
    return float(value) if isinstance(value, int | float) and 0 <= value < 1e9 else None


def summarise_call(arguments: object) -> str:
    """Returns the most telling argument of a tool call, or else all of them as JSON."""
    if isinstance(arguments, dict):
        for name in ("command", "file_path", "filePath", "pattern", "query", "url", "description"):
            if isinstance(value := arguments.get(name), str):
                return value
    return json.dumps(arguments, ensure_ascii=False)


def is_not_writable(error: str) -> bool:
    return bool(_NOT_WRITABLE.search(error[:_LONGEST_DETAIL]))


class AgentAdapter(ABC):
    """Builds the command for one run of a CLI, and parses its output into events."""

    programs: ClassVar[tuple[str, ...]] = ("git", "node")  # that its image must have
    counts_earlier_runs: ClassVar[bool] = False  # its usage is the whole conversation's

    def __init__(self, on_event: Callable[[bytes], object] = lambda _: None) -> None:
        self.events: list[AgentEvent] = []
        self.denials: list[AgentEvent] = []
        self.text = ""
        self.usage = AgentUsage()
        self.conversation: str | None = None
        self.error: str | None = None
        self.was_answered = False  # by the model
        self.is_finished = False
        self.should_abort = False  # the CLI would keep running, but cannot succeed
        self.truncated = False
        self._on_event = on_event
        self._line = bytearray()
        self._lines = self._size = 0

    @staticmethod
    @abstractmethod
    def environment(setup: Setup) -> dict[str, str]:
        """Returns the variables that the CLI needs in its room."""

    @staticmethod
    @abstractmethod
    def command(setup: Setup, conversation: str | None) -> list[str]:
        """Returns the CLI's arguments. It gets the prompt on stdin."""

    @abstractmethod
    def _read(self, message: Any) -> None: ...

    def feed(self, data: bytes) -> None:
        *lines, rest = data.split(b"\n")
        for piece in lines:
            if self.should_abort:
                return
            self._take(bytes(self._line) + piece)
            self._line.clear()
        if len(self._line) <= MAX_LINE:
            self._line += rest

    def _take(self, line: bytes) -> None:
        self._lines += 1
        if self._lines > MAX_LINES:
            self.abort(f"It printed more than {MAX_LINES:,} lines.")
        elif len(line) > MAX_LINE:
            self.truncated = True
        elif line.startswith(b"{"):
            try:
                message = wire.loads(line.decode(errors="replace").encode())
            except InvalidRequestError:
                self.truncated = True
            else:
                self._read(message)

    def abort(self, why: str) -> None:
        self.error, self.should_abort = truncate(why), True

    def _begin(self, conversation: str) -> None:
        if _CONVERSATION.fullmatch(conversation):
            self.conversation = self.conversation or conversation

    def _fail(self, why: str) -> None:
        self.error = truncate(why) or "It gave no reason."

    def _add(self, kind: EventType, text: str, tool: str | None = None) -> None:
        text = truncate(text, MAX_TEXT if kind == "text" else _LONGEST_DETAIL)
        event = AgentEvent(kind, text, tool and truncate(tool, 100))
        self.was_answered |= kind != "notice"
        if kind == "text":
            self.text = text
        if kind == "denial" and len(self.denials) < MAX_DENIALS:
            self.denials.append(event)
        self._size += len(line := msgspec.json.encode(event) + b"\n")
        if self._size > MAX_EVENTS:
            self.truncated = True
        else:
            self.events.append(event)
            self._on_event(line)

"""Collects what an interpreter writes: by cell, in order, and within the limit. Does no I/O."""

from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from sandroom.api import plain
from sandroom.api.capture import STREAM_NAMES, Capture, Emit
from sandroom.api.results import Cell, CellEvent, CellEventType, Span
from sandroom.api.slices import Hold, current_hold
from sandroom.protocol.frames import EARLIER
from sandroom.rooms.features.cell_messages import Message, MessageReader

_MAX_ITEMS = 1_000_000
_MAX_ENTRIES = 20_000  # of outputs, and of changes between stdout and stderr
_MAX_DEPTH = 48  # so that an output still fits a reply, whose depth is bounded
_MAX_BACKGROUND = 1 << 20  # the host holds this much while nobody may be asking for it


class _Sent(msgspec.Struct):
    type: CellEventType
    text: str = ""
    data: dict[str, msgspec.Raw] = {}
    display_id: Annotated[str, msgspec.Meta(max_length=256)] | None = None
    wait: bool = False
    background: bool = False


def _check_depth(value: object) -> None:
    level: list[Any] = [[value]]
    for _ in range(_MAX_DEPTH):
        groups = (it.values() if isinstance(it, dict) else it for it in level)
        level = [item for group in groups for item in group if isinstance(item, dict | list)]
        if not level:
            return
    raise ValueError("it is nested too deeply")


def _read_bundle(sent: _Sent) -> tuple[dict[str, Any], int]:
    """Returns a message's data, which is text but for the JSON types, and how many items it has."""
    bundle: dict[str, Any] = {}
    items = 0
    for mime, raw in sent.data.items():
        if mime.endswith(("/json", "+json")) and (text := bytes(raw))[:1] != b'"':
            items += text.count(b",") + 2 * (text.count(b"[") + text.count(b"{"))
            if items > _MAX_ITEMS:
                raise plain.TooManyItems
            bundle[mime] = msgspec.json.decode(text)
            _check_depth(bundle[mime])
        else:
            bundle[mime] = msgspec.json.decode(raw, type=str)
    return bundle, items + 2 * len(bundle)


@dataclass
class _Display:
    """What is shown in one or more places. An update changes it in all of them."""

    data: dict[str, Any]
    size: int = 0
    items: int = 0
    places: int = 0


@dataclass
class _Entry:
    type: CellEventType
    start: int = 0
    end: int = 0
    display: _Display | None = None


class Transcript:
    """One cell's outputs. Stdout, stderr and the displays each have the limit.

    What a cell clears or replaces counts no longer, except in what is streamed.
    """

    def __init__(
        self,
        text_limit: int | None,
        limit: int,
        emit: Emit | None,
        stream_displays: bool,
        hold: Hold | None = None,
    ) -> None:
        self.capture = Capture(text_limit, emit, hold)
        self._limit = self._left_to_stream = limit
        self._emit = emit if stream_displays else None
        self._clear()

    def _clear(self) -> None:
        self._entries: list[_Entry] = []
        self._last_printed: dict[str, _Entry] = {}
        self._by_id: dict[str | None, _Display] = {}
        self._size = self._items = 0
        self._clear_is_due = False

    def print(self, number: int, data: bytes) -> None:
        name = STREAM_NAMES[number]
        start = self.capture.buffers[name].tell()
        self.capture(number, data)
        if (end := self.capture.buffers[name].tell()) == start:
            return
        if self._clear_is_due:
            self._clear()
        last = self._last_printed.get(name)
        if last and (last is self._entries[-1] or len(self._entries) >= _MAX_ENTRIES):
            last.end = end
        else:
            self._last_printed[name] = _Entry(name, start, end)
            self._entries.append(self._last_printed[name])

    def add(self, sent: _Sent, size: int) -> None:
        """Adds a message of so many bytes. Raises one of `plain.MALFORMED` if it is."""
        if sent.type in ("stdout", "stderr"):
            self.print(1 if sent.type == "stdout" else 2, sent.text.encode())
            return
        data, items = _read_bundle(sent)
        if sent.type == "clear":
            self._clear_is_due = True
            if not sent.wait:
                self._clear()
        elif not self._show(sent, _Display(data, size, items)):
            self.capture.truncated = True
            return
        if self._emit and (data or sent.type != "result"):
            event = CellEvent(sent.type, "", data, sent.display_id, sent.wait)
            self._left_to_stream -= size
            if self._left_to_stream >= 0:
                self._emit("display", msgspec.json.encode(event))
            else:
                self.capture.truncated = True

    def _show(self, sent: _Sent, new: _Display) -> bool:
        """Returns whether it fits. An update of what another cell showed gets a place here."""
        if self._clear_is_due and sent.type != "update":
            self._clear()
        old = self._by_id.get(sent.display_id) or _Display({})
        needs_place = sent.type != "update" or not old.places
        places = old.places + needs_place
        size = self._size + new.size * places - old.size * old.places
        items = self._items + new.items * places - old.items * old.places
        is_full = needs_place and len(self._entries) >= _MAX_ENTRIES
        if is_full or size > self._limit or items > _MAX_ITEMS:
            return False
        self._size, self._items = size, items
        old.data, old.size, old.items, old.places = new.data, new.size, new.items, places
        if sent.display_id is not None:
            self._by_id[sent.display_id] = old
        if needs_place:
            self._entries.append(_Entry(sent.type, display=old))
        return True

    def fields(self, has_result: bool = False) -> dict[str, Any]:
        """Returns the `outputs` and `order` of a Cell. A result that has no place comes last."""
        outputs: list[dict[str, Any]] = []
        order = []
        for entry in self._entries:
            if not entry.display:
                order.append(Span(entry.type, entry.start, entry.end))
            elif entry.display.data:
                order.append(Span(entry.type, len(outputs), len(outputs) + 1))
                outputs.append(entry.display.data)
            elif entry.type == "result":
                order.append(Span(entry.type, 0, 0))
        if has_result and not any(span.type == "result" for span in order):
            order.append(Span("result", 0, 0))
        return {"outputs": outputs, "order": order}

    def events(self) -> list[CellEvent]:
        stdout, stderr = self.capture.kept.values()
        return Cell(exit_code=0, stdout_bytes=stdout, stderr_bytes=stderr, **self.fields()).events


class Recorder:
    """Passes each output of an interpreter to the running cell, or else to the background.

    The background is what earlier cells' threads and processes write. The next result has it.
    """

    def __init__(self, text_limit: int | None, limit: int) -> None:
        self.cell: Transcript | None = None
        self._text_limit = text_limit
        self._limit = limit
        self._background: Transcript | None = None
        self.restart()

    def restart(self) -> None:
        """Forgets any message that a dead interpreter had not finished."""
        self._readers = {number: MessageReader(self._limit) for number in (1, 1 + EARLIER)}

    def __call__(self, number: int, data: bytes) -> None:
        is_earlier = number > EARLIER
        reader = self._readers.get(number)
        for part in reader.feed(data) if reader else (data,):
            if isinstance(part, Message):
                self._add(part, is_earlier)
            else:
                self._transcript(is_earlier).print(number - EARLIER * is_earlier, part)

    def _add(self, message: Message, is_earlier: bool) -> None:
        json = message.json or b""
        try:
            if json.count(b":") > _MAX_ITEMS:  # each MIME type becomes an object
                raise plain.TooManyItems
            sent = msgspec.json.decode(json, type=_Sent)
            self._transcript(is_earlier or sent.background).add(sent, len(json))
        except plain.MALFORMED:
            self._transcript(is_earlier).capture.truncated = True

    def _transcript(self, is_background: bool) -> Transcript:
        if self.cell and not is_background:
            return self.cell
        limit = min(self._limit, _MAX_BACKGROUND)
        self._background = self._background or Transcript(limit, limit, None, False)
        return self._background

    def begin_cell(self, emit: Emit | None, stream_displays: bool) -> Transcript:
        hold = current_hold.get()
        self.cell = Transcript(self._text_limit, self._limit, emit, stream_displays, hold)
        return self.cell

    def end_cell(self) -> None:
        if self.cell:
            self.cell.print(1, self._readers[1].flush())
        self.cell = None

    def take_background(self) -> tuple[list[CellEvent], bool]:
        """Returns the background's events since the last call, and whether some were left out."""
        background, self._background = self._background, None
        return (background.events(), background.capture.truncated) if background else ([], False)

"""The cell runner's stdout, stderr and messages: in order, and each with the cell that made it.

sandroom/rooms/features/cell_messages.py is the other end, and describes the messages.
"""

import _thread
import io
import json
import os
import sys
import time
from contextvars import ContextVar
from typing import Any

# It is joined here so that no file holds it, which a cell could print.
_MARKER = b"".join([b"\x1e\x1b", b"sandroom\x1f"])
_PIECE = 4000  # with its head, a line must fit what a pipe takes in one piece
_FIONREAD = 0x541B
_LONGEST_WAIT = 5

# The cell on whose behalf the code runs. Tasks inherit it, and libraries.py passes it to threads.
origin: ContextVar[int] = ContextVar("origin")
running = 0  # the cell's number, or 0 between cells
holds_lines = False  # whether text waits for the end of its line, so that a line arrives whole
_is_forked = False
_writes_directly = False  # the cell's text needs no sorting from others', and is not held
_keeps_order = True
_pipes: dict[int, int] = {}  # our own descriptors for 1 and 2, which a cell may redirect
_streams: list["_Stream"] = []
_last_written = 1
_write = io.FileIO.write
_numbers = iter(range(sys.maxsize))


def current_origin() -> int:
    if threading := sys.modules.get("threading"):
        return origin.get(getattr(threading.current_thread(), "_sandroom_origin", running))
    return origin.get(running)


def _is_background() -> bool:
    """A forked child's output is told apart by its pipes instead."""
    return origin.get(None) != running and current_origin() != running and not _is_forked


def _wait_until_read(number: int) -> None:
    """Lets roomd take what is in one pipe, before anything is written to the other."""
    global _keeps_order
    import fcntl

    give_up_at, pause = time.monotonic() + _LONGEST_WAIT, 1e-5
    try:
        while _keeps_order and any(fcntl.ioctl(_pipes[number], _FIONREAD, bytes(4))):
            time.sleep(pause := min(2 * pause, 0.01))
            _keeps_order = time.monotonic() < give_up_at  # a child may never stop writing
    except OSError:  # the cell has closed it
        pass


def _choose_writes() -> None:
    """Spares a print the call of Python code, while `_Stream.write` would have nothing to do."""
    for number, stream in enumerate(_streams, 1):
        if _writes_directly and number == _last_written:
            vars(stream)["write"] = super(_Stream, stream).write
        else:
            vars(stream).pop("write", None)


def _turn_to(number: int) -> None:
    global _last_written
    if number != _last_written and _pipes:
        _streams[_last_written - 1].flush()
        _wait_until_read(_last_written)
        _last_written = number
        _choose_writes()


class _Stream(io.FileIO):
    """What sys.stdout and sys.stderr write to."""

    def __init__(self, number: int, name: str) -> None:
        super().__init__(number, "w", closefd=False)
        self.name, self._number = f"<{name}>", number
        self.held: list[bytes] = []

    def write(self, data: Any) -> int:
        if origin.get(None) == running and _last_written == self._number and not holds_lines:
            return _write(self, data)
        if _is_background() and _is_our_pipe(self._number):
            send(self.name[1:-1], text=bytes(data).decode(errors="replace"))
            return len(data)
        _turn_to(self._number)
        if not holds_lines:
            return _write(self, data)
        data = bytes(data)  # during which another thread may flush, and so replace the list
        self.held.append(data)
        if b"\n" in data or b"\r" in data or len(self.held) > 1000 or len(data) > _PIECE:
            self.flush()
        return len(data)

    def flush(self) -> None:
        if self.held:
            held, self.held = self.held, []
            left = memoryview(b"".join(held))
            while left:
                left = left[_write(self, left) :]


def _identity(fd: int) -> tuple[int, int] | None:
    try:
        found = os.fstat(fd)
    except OSError:
        return None
    return found.st_dev, found.st_ino


def _is_our_pipe(number: int) -> bool:
    return bool(_pipes) and _identity(number) == _identity(_pipes[number])


def encode(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode(errors="replace")


def send(kind: str, **fields: object) -> None:
    """Sends one of a cell's events to the host, after all that has been printed."""
    if not _pipes:  # a module is being preloaded
        return
    if not (is_background := _is_background()):
        flush()
        _turn_to(1)
        _wait_until_read(2)
    data = encode({"type": kind, "background": is_background, **fields})
    head = b"%s%d.%d" % (_MARKER, os.getpid(), next(_numbers))
    for start in range(0, len(data), _PIECE):
        more = b"+" if start + _PIECE < len(data) else b" "
        os.write(_pipes[1], head + more + data[start : start + _PIECE] + b"\n")


def flush() -> None:
    for stream in (sys.stdout, sys.stderr, *_streams):
        try:  # noqa: SIM105 (contextlib is slow to import)
            stream.flush()
        except Exception:  # the cell may have closed or replaced it
            pass


def before_command() -> None:
    """Call before a child process writes to stdout."""
    flush()
    _turn_to(1)


def begin_cell(number: int) -> None:
    global running, _keeps_order, _last_written, _writes_directly
    running, _keeps_order, _last_written = number, True, 1
    origin.set(number)
    _writes_directly = not (holds_lines or _thread._count() or "asyncio" in sys.modules)
    _choose_writes()


def end_cell() -> None:
    global running, _writes_directly
    flush()
    running, _writes_directly = 0, False
    _choose_writes()


def can_renew_pipes() -> bool:
    """A cell may have used up the descriptors, and new pipes would then be lost on their way."""
    try:
        for fd in os.pipe():
            os.close(fd)
    except OSError:
        return False
    return True


def renew_pipes(new: list[int]) -> None:
    """Moves this process to new pipes. Its children keep the old: see guest/roomd/renew.c."""
    replacements = {_identity(_pipes[number]): fd for number, fd in zip((1, 2), new, strict=True)}
    try:
        fds = [int(name) for name in os.listdir("/proc/self/fd")]  # as of open("/dev/stdout")
    except OSError:
        fds = [1, 2, *_pipes.values()]
    for fd in fds:
        if (identity := _identity(fd)) and identity in replacements:
            os.dup2(replacements[identity], fd, os.get_inheritable(fd))
    for fd in new:
        os.close(fd)


def _after_fork() -> None:
    global _is_forked
    _is_forked = True
    for stream in _streams:
        stream.held = []


def replace_streams() -> None:
    """Comes before any preloading, since a module can keep a reference to a stream."""
    for number, name in ((1, "stdout"), (2, "stderr")):
        old = getattr(sys, name)
        _streams.append(_Stream(number, name))
        new = io.TextIOWrapper(_streams[-1], old.encoding, old.errors, "\n", write_through=True)
        vars(new)["mode"] = "w"
        vars(sys).update({name: new, f"__{name}__": new})


def connect() -> None:
    """Call in the process that will run the cells."""
    _pipes.update({1: os.dup(1), 2: os.dup(2)})
    os.register_at_fork(after_in_child=_after_fork)

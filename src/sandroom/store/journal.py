"""Where events go first: one append to a file, which survives SIGKILL and takes no lock."""

import errno
import itertools
import os
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from sandroom.api.audit import UnwrittenError
from sandroom.api.diagnostics import logger

# Format 1: a JSON array a line, [time, tenant, room, type, detail].
PATTERN = "journal-v1-*.jsonl"
USAGE = "usage"  # this type is not an audit event: its detail is {wall: amounts}
_ROTATE_AT = 1 << 20
_MAX_BACKLOG = 100_000
FULL_DISK = (errno.ENOSPC, errno.EDQUOT)
_encode = msgspec.json.Encoder().encode


class Journal:
    """A run's event files. It starts a new one after each MiB, and then calls `on_rotate`.

    On a full disk it calls `on_full`, which may make space, and tries once more.
    """

    def __init__(
        self,
        run_folder: Path,
        on_rotate: Callable[[], object],
        on_full: Callable[[], object] = lambda: None,
    ) -> None:
        self._paths = (run_folder / PATTERN.replace("*", f"{n:09}") for n in itertools.count())
        self._on_rotate = on_rotate
        self._on_full = on_full
        self._backlog: deque[bytes] = deque()  # what has happened, and could not be written yet
        self._path: Path | None = None
        self._fd = -1
        self._size = 0

    def _write_once(self, line: bytes) -> None:
        if self._fd < 0:
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND | getattr(os, "O_BINARY", 0)
            self._fd = os.open(path := next(self._paths), flags, 0o600)
            self._path = path
        if os.write(self._fd, line) < len(line):
            try:
                os.ftruncate(self._fd, self._size)
            except OSError:
                self._close_file()  # a torn line must stay the last of its file
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _write(self, line: bytes) -> None:
        try:
            self._write_once(line)
        except OSError as error:
            if error.errno in FULL_DISK:
                self._on_full()
            else:
                self._close_file()
            try:
                self._write_once(line)
            except OSError:
                self._close_file()
                raise
        self._size += len(line)
        if self._size > _ROTATE_AT:
            self._close_file()
            self._on_rotate()

    def _write_backlog(self) -> None:
        while self._backlog:
            self._write(self._backlog[0])
            self._backlog.popleft()

    def write_backlog(self) -> None:
        """Writes the events that have waited for space, as far as there is some."""
        with suppress(OSError):
            self._write_backlog()

    def _postpone(self, line: bytes) -> None:
        if len(self._backlog) >= _MAX_BACKLOG:
            _log_instead(self._backlog.popleft())
        self._backlog.append(line)

    def append(self, tenant: str, room: str, kind: str, detail: dict[str, Any]) -> None:
        line = _encode((time.time(), tenant, room, kind, detail)) + b"\n"
        try:
            self._write_backlog()
            self._write(line)
        except OSError as error:
            cause = "the disk of SANDROOM_HOME is full" if error.errno in FULL_DISK else error
            message = f"The audit log cannot be written: {cause}."
            raise UnwrittenError(message, postpone=lambda: self._postpone(line)) from None

    def _close_file(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
        if self._path and not self._size:  # or each attempt on a full disk would leave a file
            with suppress(OSError):
                self._path.unlink()
        self._path, self._fd, self._size = None, -1, 0

    def close(self) -> None:
        self.write_backlog()
        while self._backlog:
            _log_instead(self._backlog.popleft())
        self._close_file()


def _log_instead(line: bytes) -> None:
    logger.error("The audit log has no space for this event: %s", ascii(line.decode().rstrip()))

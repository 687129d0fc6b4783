"""Where events go first: one append to a file, which survives SIGKILL and takes no lock."""

import itertools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from sandroom.api.errors import StoreError

# Format 1: a JSON array a line, [time, tenant, room, type, detail].
PATTERN = "journal-v1-*.jsonl"
USAGE = "usage"  # this type is not an audit event: its detail is {wall: amounts}
_ROTATE_AT = 1 << 20
_encode = msgspec.json.Encoder().encode


class Journal:
    """A run's event files. It starts a new one after each MiB, and then calls `on_rotate`."""

    def __init__(self, run_folder: Path, on_rotate: Callable[[], object]) -> None:
        self._paths = (run_folder / PATTERN.replace("*", f"{n:09}") for n in itertools.count())
        self._on_rotate = on_rotate
        self._fd = -1
        self._size = 0

    def append(self, tenant: str, room: str, kind: str, detail: dict[str, Any]) -> None:
        record = (time.time(), tenant, room, kind, detail)
        line = _encode(record) + b"\n"
        try:
            if self._fd < 0:
                self._fd = os.open(next(self._paths), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            if os.write(self._fd, line) < len(line):
                raise OSError("the disk is full")
        except OSError as error:
            self.close()  # a torn line must stay the last of its file
            raise StoreError(f"The audit log cannot be written: {error}.") from None
        self._size += len(line)
        if self._size > _ROTATE_AT:
            self.close()
            self._on_rotate()

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
        self._fd, self._size = -1, 0

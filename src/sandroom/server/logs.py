"""The server's log: a JSON object a line, on stderr."""

import json
import logging
import os
import threading
import time
import traceback
from collections import deque
from contextlib import suppress

_INTERVAL = 0.2
# A thread writes these. The oldest are dropped, so that a stalled reader of stderr stops no room.
_unwritten: deque[dict[str, object]] = deque(maxlen=20_000)


def log(event: str, level: str = "info", **detail: object) -> None:
    _unwritten.append({"time": round(time.time(), 3), "level": level, "event": event, **detail})


def log_failure(error: BaseException, **detail: object) -> None:
    log("failure", "error", traceback="".join(traceback.format_exception(error)), **detail)


class _LibraryHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        log(record.name, record.levelname.lower(), message=self.format(record)[:10_000])


class LogWriter:
    """Writes the log, with the records of Python's `logging`, for the length of a `with` block."""

    def __enter__(self) -> None:
        logging.basicConfig(handlers=[_LibraryHandler()], format="%(message)s", force=True)
        logging.captureWarnings(True)
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._write, name="sandroom-log", daemon=True)
        self._thread.start()

    def _write(self) -> None:
        while not self._stop.wait(_INTERVAL) or _unwritten:
            lines = [json.dumps(_unwritten.popleft()) + "\n" for _ in range(len(_unwritten))]
            data = "".join(lines).encode()
            with suppress(OSError):
                while data:
                    data = data[os.write(2, data) :]

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join(2)

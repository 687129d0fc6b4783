"""Takes requests from the host, a JSON line each, and runs each connection's on a thread."""

import errno
import json
import os
import queue
import threading
import time
from contextlib import suppress
from itertools import chain
from typing import Any

from _sandroom.database.session import Engine, Events, Failure, ResultHeader, Session

_MAX_ITEMS = 1_900_000  # in a page, as the host counts them
_FORCE_AFTER_SECONDS = 1
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), allow_nan=False).encode
_sending = threading.Lock()


def _send(fields: dict[str, Any], result: bytes = b"null") -> None:
    line = memoryview(b'%s,"result":%s}\n' % (json.dumps(fields)[:-1].encode(), result))
    with _sending:
        while line:
            line = line[os.write(0, line) :]


class Cursor:
    """Cuts a statement's events into pages of JSON."""

    def __init__(self, events: Events, page_size: int) -> None:
        self.events = events
        self._page_size = page_size
        self._header = ResultHeader([], [], False)
        self._unsent: list[list[Any] | None] = []

    def page(self, max_rows: int, *, to_the_end: bool, streams: bool) -> tuple[bytes, bool]:
        """Returns the next page's JSON, and whether the stream has more."""
        kept: list[bytes] = []
        size = items = count = 0
        is_full = has_more = False
        unsent, self._unsent = self._unsent, []
        for event in chain(unsent, self.events):
            if isinstance(event, ResultHeader):  # only a script's last result is returned
                self._header, kept, is_full = event, [], False
                size = items = count = 0
                continue
            if isinstance(event, int):
                count = event
                continue
            if not is_full:
                row = _encode(event).encode()
                size += len(row) + 1
                items += row.count(b",") + 2 * (row.count(b"[") + row.count(b"{")) + 1
                is_large = event is None or size > self._page_size or items > _MAX_ITEMS
                is_full = is_large or len(kept) == max_rows
                if not is_full:
                    kept.append(row)
            if is_full and streams and not kept:
                raise Failure("54000", "A row is too large to send.", "Raise limits.output.")
            if is_full and streams:
                self._unsent, has_more = [event], True
                break
            if is_full and not (to_the_end or self._header.must_finish):
                self.events.close()
                break
            count += 1
        fields = {"columns": self._header.columns, "types": self._header.types, "rowcount": count}
        head = _encode(fields | {"truncated": is_full})[:-1].encode()
        return b'%s,"rows":[%s]}' % (head, b",".join(kept)), has_more


class Worker:
    """The thread of one connection. The host sends it one request at a time."""

    def __init__(self, engine: Engine, page_size: int) -> None:
        self._engine = engine
        self._page_size = page_size
        self._requests: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._session: Session | None = None
        self._cursor: Cursor | None = None
        self._current = self._cancelled = 0
        self._finishing = threading.Lock()
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, request: dict[str, Any]) -> None:
        self._current = request["id"]
        self._requests.put(request)

    def cancel(self, number: int) -> None:
        """Interrupts a request until it ends, as an engine ignores an interrupt between steps."""
        self._cancelled, started = number, time.monotonic()
        while True:
            with self._finishing:
                if self._current != number:
                    return
                if session := self._session:
                    session.stopping = True
                    with suppress(Exception):  # it may be closing
                        session.interrupt(time.monotonic() - started > _FORCE_AFTER_SECONDS)
            time.sleep(0.05)

    def _work(self) -> None:
        while True:
            request, result = self._requests.get(), b"null"
            reply = {"id": request["id"]}
            try:
                result = self._handle(request)
            except Exception as error:
                failure = _as_failure(error)
                reply["error"] = {k: v[:4000] for k, v in vars(failure).items()}
                self._drop_cursor()
            with self._finishing:
                self._current = 0
                if session := self._session:
                    session.stopping = False
            is_lost = not session or (not self._cursor and session.is_lost())
            reply |= {"is_lost": is_lost, "has_more": bool(self._cursor)}
            reply["in_transaction"] = bool(session and not is_lost and session.in_transaction)
            _send(reply, result)
            if request["do"] == "close":
                return

    def _drop_cursor(self) -> None:
        cursor, self._cursor = self._cursor, None
        if cursor:
            with suppress(Exception):
                cursor.events.close()

    def _close(self) -> None:
        self._drop_cursor()
        session, self._session = self._session, None
        if session:
            session.close()

    def _connected(self, may_connect: bool) -> Session:
        self._drop_cursor()
        if self._session and self._session.is_lost():
            self._close()
        if not self._session and not may_connect:
            raise Failure("08006", "The connection was lost.", "Open another.")
        self._session = session = self._session or self._engine.connect()
        session.stopping = self._cancelled == self._current
        session.check_stopping()
        return session

    def _handle(self, request: dict[str, Any]) -> bytes:
        action, arguments = request["do"], request["with"]
        if action == "close":
            self._close()
            return b"null"
        if action == "drop_cursor":
            self._drop_cursor()
            return b"null"
        if action == "fetch":
            return self._page(arguments["max_rows"], "stream")
        session = self._connected(request["may_connect"])
        if action == "run":
            max_rows, mode = arguments["max_rows"], arguments["mode"]
            row_limit = 0 if mode == "execute" else max_rows + 1
            events = session.run(arguments["sql"], arguments["params"], row_limit, mode == "stream")
            self._cursor = Cursor(events, self._page_size)
            return self._page(max_rows, mode)
        return _encode(getattr(session, action)(**arguments)).encode()

    def _page(self, max_rows: int, mode: str) -> bytes:
        assert self._cursor
        page, has_more = self._cursor.page(
            max_rows, to_the_end=mode == "execute", streams=mode == "stream"
        )
        self._cursor = self._cursor if has_more else None
        return page


def _as_failure(error: Exception) -> Failure:
    if isinstance(error, Failure):
        return error
    if isinstance(error, UnicodeDecodeError):
        return Failure("22021", f"Some text is not UTF-8: {error.reason}.", "Use UTF-8.")
    if isinstance(error, MemoryError):
        return Failure("53200", "The database is out of memory.")
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
        return Failure("53100", "The database's disk is full.")
    return Failure("XX000", f"{type(error).__name__}: {error}")


def serve(engine: Engine, page_size: int) -> None:
    threading.stack_size(4 << 20)
    workers: dict[str, Worker] = {}
    _send({"id": 0}, _encode(engine.version).encode())
    with open(0, "rb") as requests:
        for line in requests:
            request = json.loads(line)
            name = request["connection"]
            if request["do"] == "cancel":
                if worker := workers.get(name):
                    threading.Thread(target=worker.cancel, args=[request["id"]]).start()
                continue
            try:
                workers[name] = workers.get(name) or Worker(engine, page_size)
            except RuntimeError:
                hint = "Close a connection, or raise limits.processes or limits.memory."
                failure = Failure("53300", "The room has no space for a connection.", hint)
                _send({"id": request["id"], "error": vars(failure), "is_lost": True})
                continue
            workers[name].submit(request)
            if request["do"] == "close":
                del workers[name]

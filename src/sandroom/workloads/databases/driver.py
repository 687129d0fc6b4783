"""The process that runs a room's database. guest/python/_sandroom/database is the other end."""

import asyncio
import itertools
import signal
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

from sandroom.api.capture import Capture
from sandroom.api.databases import DatabaseError
from sandroom.api.errors import InvalidRequestError, SandroomError
from sandroom.api.settings import printable
from sandroom.images.interpreter import VENV
from sandroom.protocol import frames
from sandroom.rooms.features import commands
from sandroom.rooms.features.watchdog import Watchdog
from sandroom.rooms.linux_room import LinuxRoom
from sandroom.workloads.databases.replies import Malformed, Reply, ReplyReader, read_result

_COMMAND = [f"{VENV}/bin/python", "-I", "-m", "_sandroom.database"]
_SMALLEST_PAGE, _LARGEST_PAGE = 4096, 64 << 20
_LARGEST_REQUEST = 64 << 20
_START_TIMEOUT = 120
_CANCEL_GRACE = 3
_KEPT_LOG, _SHOWN_LINES = 1500, 5
_RESTARTS = "It starts again on its next use, with what was committed."


class Request:
    """A request that was sent to the driver, and is waiting for its reply."""

    def __init__(self, number: int, connection: str) -> None:
        self.number = number
        self.connection = connection
        self.reply: asyncio.Future[Reply | SandroomError] = asyncio.Future()
        self.is_stopping = False


class Driver:
    """One run of the driver's process, from its start until it dies."""

    def __init__(self, room: LinuxRoom, arguments: Sequence[str]) -> None:
        self.version = ""
        self.failure: SandroomError | None = None
        self.is_paused = False
        self._room = room
        self._numbers = itertools.count(1)
        self._greeting = Request(0, "")
        self._pending = {0: self._greeting}
        self._log = b""
        self._cancels: set[asyncio.Task[None]] = set()
        page_size = min(max(room.quota.output or _LARGEST_PAGE, _SMALLEST_PAGE), _LARGEST_PAGE)
        self._reader = ReplyReader(page_size)
        name, *rest = arguments
        argv = [*_COMMAND, name, str(page_size), str(room.quota.memory or 0), *rest]
        user, workdir = room.exec_defaults.user, room.exec_defaults.workdir
        payload = frames.spawn_payload(argv, room.env, workdir, user.ids, frames.DUPLEX)
        self._stream = room.instance.connection.spawn(payload, self._on_output)
        self._stream.on_end = self._on_end
        self._watchdog = Watchdog(room, self._stream, _START_TIMEOUT)

    async def until_ready(self) -> None:
        reply = await asyncio.shield(self._greeting.reply)
        self._watchdog.cancel()
        with suppress(Malformed):
            if isinstance(reply, Reply):
                self.version = printable(read_result(reply, str)[:40])
                return
        if self._room.why_closed:
            raise self._room.why_closed
        self.kill("did not start")
        if isinstance(self._stream.failure, OSError):
            raise commands.spawn_failure(self._stream.failure, self._room.exec_defaults.workdir)
        log = printable("\n".join(self._log.decode(errors="replace").splitlines()[-_SHOWN_LINES:]))
        raise DatabaseError(
            f"The database did not start: {log or 'it was killed'}",
            "Raise limits.memory, limits.disk or limits.processes.",
            "57P03",
            self._watchdog.result(1, Capture(0)).stopped_by,
        )

    async def until_gone(self) -> None:
        with suppress(OSError):
            await self._stream.until()

    def _on_output(self, number: int, data: bytes) -> None:
        if number:
            self._log = (self._log + data)[-_KEPT_LOG:]
        elif not self.failure:
            try:
                for reply in self._reader.feed(data):
                    if reply.id not in self._pending:
                        raise Malformed
                    self._pending.pop(reply.id).reply.set_result(reply)
            except Malformed:
                self.kill("sent a malformed reply, and was stopped")

    def _fail(self, cause: str) -> None:
        lost = DatabaseError(f"The database {cause}.", _RESTARTS, "08006")
        self.failure = self.failure or self._room.why_closed or lost
        while self._pending:
            self._pending.popitem()[1].reply.set_result(self.failure)

    def _on_end(self) -> None:
        self._watchdog.cancel()
        self._room.instance.connection.signal_room(signal.SIGKILL)  # what it leaves behind
        if isinstance(self._stream.failure, SandroomError):
            self.failure = self.failure or self._stream.failure
        self._fail(f"stopped (exit code {self._stream.exit_code})")

    def kill(self, cause: str) -> SandroomError:
        self._fail(cause)
        if not (self._stream.ended or self._watchdog.killing):
            self._watchdog.kill()
        assert self.failure
        return self.failure

    def new_request(self, connection: str) -> Request:
        return Request(next(self._numbers), connection)

    async def send(self, request: Request, message: dict[str, Any]) -> Reply:
        """Sends a request and waits for the reply.

        Cancelling this could leave half a line behind: use `stop`.
        """
        line = msgspec.json.encode(
            message | {"id": request.number, "connection": request.connection}
        )
        if len(line) > _LARGEST_REQUEST:
            raise InvalidRequestError(
                "A statement and its parameters take at most 64 MiB.", "Load files with seed()."
            )
        if self.failure:
            raise self.failure
        self._pending[request.number] = request
        await self._stream.write(line + b"\n")
        if isinstance(reply := await request.reply, SandroomError):
            raise reply
        return reply

    def stop(self, request: Request) -> None:
        """Asks the driver to cancel a request. If that is ignored, the whole database is killed."""
        if request.is_stopping or request.number not in self._pending:
            return
        request.is_stopping = True
        cancel = {"do": "cancel", "id": request.number, "connection": request.connection}
        sending = asyncio.create_task(self._send_quietly(msgspec.json.encode(cancel) + b"\n"))
        self._cancels.add(sending)
        sending.add_done_callback(self._cancels.discard)
        self._kill_if_ignored(request)

    async def _send_quietly(self, line: bytes) -> None:
        with suppress(SandroomError, OSError):
            await self._stream.write(line)

    def _kill_if_ignored(self, request: Request) -> None:
        def check(was_paused: bool) -> None:
            if not request.reply.done() and (was_paused or self.is_paused):
                self._kill_if_ignored(request)
            elif not request.reply.done():
                self.kill("did not stop a statement when told to, and was killed")

        asyncio.get_running_loop().call_later(_CANCEL_GRACE, check, self.is_paused)

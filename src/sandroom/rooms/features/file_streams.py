"""A file of a Linux room that is being read or written, by a process of roomd's in the room."""

import asyncio
import enum
import errno
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from sandroom.api.errors import file_error
from sandroom.protocol.frames import MAX_CHUNK, WINDOW, WORD
from sandroom.protocol.stream import discard
from sandroom.rooms.features import commands
from sandroom.rooms.features.watchdog import Watchdog
from sandroom.rooms.linux_room import LinuxRoom
from sandroom.rooms.users import User

_TIMEOUT = 120  # seconds, for each call
_EXIT_GRACE = 2
_COMMIT = WORD.pack(0)
_LARGEST_FRAME = 16 << 20


class WriteFlag(enum.IntFlag):
    """As in guest/roomd/files.h."""

    APPEND = 1
    KEEP_MODE = 2
    FRAMED = 4


class _FileProcess:
    def __init__(self, room: LinuxRoom, path: str, payload: bytes) -> None:
        self._room = room
        self._path = path
        self._disk_stops = room.disk_stops()
        self._stream = room.instance.connection.spawn(payload, discard)
        self._exited: asyncio.Future[None] | None = None

    @asynccontextmanager
    async def _call(self) -> AsyncIterator[None]:
        """Puts a deadline on the block, and afterwards raises if the process has failed."""
        watchdog = Watchdog(self._room, self._stream, _TIMEOUT)
        try:
            yield
            await self._stream.until(lambda: True)
        except OSError as error:
            raise commands.spawn_failure(error, "/") from None
        finally:
            watchdog.cancel()
        if code := self._stream.exit_code:
            is_full = code > 128 and self._room.was_stopped_by_disk(code, self._disk_stops)
            self._fail(errno.ENOSPC if is_full else code)

    def _fail(self, exit_code: int) -> None:
        commands.check_helper(exit_code, self._path)

    def _end_within(self, seconds: float) -> asyncio.Future[None] | None:
        """Kills the process if it takes longer. The future says when it has gone.

        A sleeping room is not woken for this, and sees to it when it next runs.
        """
        if not (self._stream.ended or self._exited):
            loop = asyncio.get_running_loop()
            exited = self._exited = loop.create_future()
            timer = loop.call_later(seconds, self._stream.signal, signal.SIGKILL)

            def on_end() -> None:
                timer.cancel()
                exited.set_result(None)

            self._stream.on_end = on_end
        return None if self._stream.ended else self._exited


class FileReader(_FileProcess):
    """Streams a file out of the room, reading ahead by at most one window."""

    def __init__(self, room: LinuxRoom, user: User, path: str, offset: int, length: int) -> None:
        super().__init__(room, path, commands.helper_payload(user, "read", path, offset, length))
        self._unread = bytearray()
        self._wanted = 0
        self._stream.on_output = self._on_output

    def _on_output(self, number: int, data: bytes) -> None:
        if number == 1:
            self._unread += data
        self._stream.held = len(self._unread) > self._wanted

    async def read(self, length: int) -> bytes:
        self._wanted = length
        self._on_output(1, b"")
        self._stream.acknowledge()
        async with self._call():
            # A byte more than is wanted, or else the exit, which says if the file stayed the same.
            await self._stream.until(lambda: len(self._unread) > length)
        data = bytes(memoryview(self._unread)[:length])
        del self._unread[:length]
        self._wanted = WINDOW
        return data

    def _fail(self, exit_code: int) -> None:
        if exit_code == errno.ESTALE:
            hint = "Read it again, once the program that writes it has finished."
            raise file_error(exit_code, self._path, "The file changed while it was read", hint)
        super()._fail(exit_code)

    def close(self) -> asyncio.Future[None] | None:
        self._stream.on_output, self._unread = discard, bytearray()
        self._stream.held = False  # its exit is reported only after its output
        self._stream.acknowledge()
        return self._end_within(0)


class WritingProcess(_FileProcess):
    """A process that puts files in place, and so is not killed at once."""

    _is_committing = False

    def _fail(self, exit_code: int) -> None:
        if exit_code == errno.ENXIO:
            hint = "Start the program that reads it first."
            raise file_error(exit_code, self._path, "Nothing is reading from it", hint)
        if exit_code == errno.EOPNOTSUPP:
            hint = "They need a regular file, on a file system that has them."
            raise file_error(exit_code, self._path, "It cannot have extended attributes", hint)
        if exit_code == errno.ENOSPC:
            hint = "Remove some files, or raise limits.disk. The old and new file must both fit."
            raise file_error(exit_code, self._path, hint=hint)
        super()._fail(exit_code)

    def close(self) -> asyncio.Future[None] | None:
        """Ends the process after a grace period, since it may be putting the file in place."""
        if not (self._stream.ended or self._exited):
            self._stream.end_input()
        exited = self._end_within(_TIMEOUT if self._is_committing else _EXIT_GRACE)
        if exited and self._is_committing:
            self._room.pause_only_after(exited)
        return exited


class FileWriter(WritingProcess):
    """Streams a file into the room. The file changes only when the write is committed."""

    def __init__(
        self,
        room: LinuxRoom,
        user: User,
        path: str,
        flags: WriteFlag,
        mode: int | None,
        attributes: tuple[str, ...],
    ) -> None:
        """`attributes` is empty, or WriteFile's prefix and lines."""
        args = int(flags | WriteFlag.FRAMED), "" if mode is None else mode, *attributes
        super().__init__(room, path, commands.helper_payload(user, "write", path, *args))

    async def write(self, data: bytes, commit: bool) -> None:
        async with self._call():
            last = _COMMIT if commit else b""
            if 0 < len(data) <= MAX_CHUNK:  # in one frame, to save waking roomd
                last = WORD.pack(len(data)) + data + last
            else:
                for start in range(0, len(data), _LARGEST_FRAME):
                    piece = data[start : start + _LARGEST_FRAME]
                    await self._stream.write(WORD.pack(len(piece)))
                    await self._stream.write(piece)
            await self._stream.write(last)
            if commit:
                self._is_committing = True
                await self._stream.until()
        if self._stream.ended and not commit:
            self._fail(errno.EIO)

"""Runs a command in a room to its end."""

import errno
import posixpath
import re
import shlex
from collections.abc import Callable, Sequence
from typing import Any

from sandroom.api.capture import Capture, Emit
from sandroom.api.errors import (
    InvalidRequestError,
    SandroomError,
    SpawnError,
    UnsupportedError,
    file_error,
)
from sandroom.api.limits import deadline
from sandroom.api.operations import rooms as ops
from sandroom.api.results import Result
from sandroom.api.slices import current_hold
from sandroom.api.specs import check_environment, check_text
from sandroom.protocol import frames
from sandroom.rooms.features.watchdog import Watchdog
from sandroom.rooms.linux_room import LinuxRoom
from sandroom.rooms.users import DEFAULT_USER, ROOT, User, look_up, range_hint

_LONGEST_ARGUMENT = 131071  # the kernel's limit, in bytes
_PIECE = 2048  # characters to a line of a script, since shells are slow to read long words
# Any POSIX shell takes this, and keeps its $0, arguments and stdin. It leaves no variable behind.
_EVALUATE_SCRIPT = 'eval "$(command . /proc/self/fd/9 || echo exit 126)" 9<&-'
_HELPER_TIMEOUT = 120
_MAX_PASSWD = 1 << 20


def spawn_failure(error: OSError, cwd: str) -> SandroomError:
    if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.ENAMETOOLONG):
        return file_error(error.errno, cwd, hint="cwd must be a folder in the room.")
    return SpawnError(f"The room cannot start another process: {error.strerror}.")


async def run_to_end(
    room: LinuxRoom,
    payload: bytes,
    cwd: str,
    stdin: bytes,
    capture: Capture,
    timeout: float | None,
    on_start: Callable[[Watchdog], None] | None = None,
) -> Result:
    """Spawns a process and waits for its result. Cancelling the caller kills the process."""
    stream = room.instance.connection.spawn(payload, capture, end_input=not stdin)
    watchdog = Watchdog(room, stream, timeout)
    try:
        if on_start:
            on_start(watchdog)
        if stdin:
            await stream.write(stdin)
            stream.end_input()
        await stream.until()
    except OSError as error:
        raise spawn_failure(error, cwd) from None
    finally:
        watchdog.finish()
        capture.release_hold()
    assert stream.exit_code is not None
    return watchdog.result(stream.exit_code, capture)


def helper_payload(
    user: User, name: str, path: str, first: object = "", second: object = "", *more: object
) -> bytes:
    """Builds the request for one of roomd's built-in file calls."""
    argv = [name, path, str(first), str(second), *map(str, more)]
    return frames.spawn_payload(argv, {}, "/", user.ids, frames.BUILTIN | user.flags)


def check_helper(exit_code: int, path: str) -> None:
    """Raises if a file call failed. Its exit code is an errno, unless a signal ended it."""
    if exit_code >= 126:
        hint = "The room may be out of memory, or its code killed the call."
        raise file_error(errno.EINTR, path, "The file call was stopped", hint)
    if exit_code:
        raise file_error(exit_code, path)


async def call_helper(
    room: LinuxRoom,
    user: User,
    name: str,
    path: str,
    *arguments: object,
    stdin: bytes = b"",
    limit: int = 0,
) -> bytes:
    """Runs a file call of guest/roomd/files.c, and returns up to `limit` bytes of output."""
    payload = helper_payload(user, name, path, *arguments)
    capture = Capture(limit, hold=current_hold.get())
    result = await run_to_end(room, payload, "/", stdin, capture, _HELPER_TIMEOUT)
    check_helper(errno.ENOSPC if result.stopped_by == "disk" else result.exit_code, path)
    if result.truncated:
        raise file_error(errno.E2BIG, path, "Too many entries", "Take a smaller folder.")
    return result.stdout_bytes


def administrator(room: LinuxRoom) -> User:
    """Returns the most privileged user that the room has."""
    return ROOT if room.enforced.root_user else DEFAULT_USER


async def _read_table(room: LinuxRoom, path: str) -> bytes:
    try:
        return await call_helper(
            room, administrator(room), "read", path, 0, _MAX_PASSWD, limit=_MAX_PASSWD
        )
    except FileNotFoundError:
        return b""


async def read_user(room: LinuxRoom, name: str) -> User:
    groups = await _read_table(room, "/etc/group") if ":" in name else b""
    return look_up(name, await _read_table(room, "/etc/passwd"), groups)


async def find_user(room: LinuxRoom, name: str | None) -> User:
    """Resolves the `user` argument of an operation. None is the room's default user."""
    is_plain = not room.config.trees or not room.enforced.root_user
    if name is None or (is_plain and name in ("user", "1000")):
        return room.exec_defaults.user
    if not room.enforced.root_user:
        raise UnsupportedError(
            f"user={name!r} needs a range of ids, and this account has none.",
            range_hint(),
        )
    return ROOT if name in ("root", "0") else await read_user(room, name)


def _is_shell_code(argv: Sequence[str], index: int) -> bool:
    """Whether that word is the code in a command such as `bash -l -c CODE`."""
    is_shell = posixpath.basename(argv[0]) in ("bash", "sh", "dash", "ash")
    return is_shell and index > 1 and bool(re.fullmatch(r"-[abd-zA-Z]*c[a-zA-Z]*", argv[index - 1]))


def _argv_and_script(shell: str, command: str | Sequence[str]) -> tuple[list[str], str]:
    """Gives a command's argv. Shell code that is too long for it is printed by a script."""
    argv = [shell, "-c", command] if isinstance(command, str) else list(command)
    check_text("The command", *argv)
    script = ""
    for index, word in enumerate(argv):
        if len(word.encode(errors="surrogateescape")) <= _LONGEST_ARGUMENT:
            continue
        if script or not _is_shell_code(argv, index):
            raise InvalidRequestError(
                "Linux takes at most 128 KiB in one argument of a program.",
                "Write it to a file with write_file, or pass it as stdin.",
            )
        pieces = (word[start : start + _PIECE] for start in range(0, len(word), _PIECE))
        script = "".join(f"printf %s {shlex.quote(piece)}\n" for piece in pieces)
        argv[index] = _EVALUATE_SCRIPT
    return argv, script


def encode_script(room: LinuxRoom, script: str) -> bytes:
    """roomd holds a script for a moment, and must not be what runs out of memory."""
    encoded = script.encode(errors="surrogateescape")
    if room.quota.memory and len(encoded) > room.quota.memory // 4:
        raise InvalidRequestError(
            "The command takes more than a quarter of limits.memory.",
            "Pass the data as stdin or a file.",
        )
    return encoded


async def command_payload(
    room: LinuxRoom, op: ops.Command[Any], flags: int = 0, size: tuple[int, int] = (0, 0)
) -> tuple[bytes, str]:
    """Returns the spawn request for roomd, and the command's working folder."""
    check_environment(op.env or {})
    user = await find_user(room, op.user)
    terminal = {"TERM": "xterm-256color"} if flags & frames.PTY else {}
    env = {**terminal, **room.env, **user.env, **(op.env or {})}
    cwd = room.exec_defaults.workdir if op.cwd is None else room.path(op.cwd)
    argv, script = _argv_and_script(room.exec_defaults.shell, op.command)
    encoded = encode_script(room, script)
    return frames.spawn_payload(argv, env, cwd, user.ids, flags | user.flags, size, encoded), cwd


async def execute(
    room: LinuxRoom,
    op: ops.Exec,
    emit: Emit | None = None,
    on_start: Callable[[Watchdog], None] | None = None,
) -> Result:
    timeout = deadline(op.timeout, room.quota.timeout)
    payload, cwd = await command_payload(room, op)
    capture = Capture(room.quota.output, emit, current_hold.get())

    def started(watchdog: Watchdog) -> None:
        watchdog.is_default = op.timeout is None
        if on_start:
            on_start(watchdog)

    return await run_to_end(room, payload, cwd, op.stdin, capture, timeout, started)

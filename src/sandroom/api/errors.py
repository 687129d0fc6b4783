"""What Sandroom could not do. What the code in a room did is a result, never one of these."""

import errno
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import ClassVar, Literal


class SandroomError(Exception):
    """The base of every error. `code` is stable; `hint` says what to change."""

    code: ClassVar[str] = "error"
    status: ClassVar[int] = 422  # over HTTP
    default_hint: ClassVar[str] = "Run `sandroom doctor` to check this machine."

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint or self.default_hint

    def __str__(self) -> str:
        return f"{self.message}\nHint: {self.hint}"


class InvalidRequestError(SandroomError, ValueError):
    code, status = "invalid_request", 400
    default_hint = "Correct the value and try again."


class UnsupportedError(SandroomError):
    code = "unsupported"


class WallUnavailableError(SandroomError):
    code, status = "wall_unavailable", 409


class LimitUnenforceableError(SandroomError):
    code, status = "limit_unenforceable", 409


class BusyError(SandroomError):
    """Nothing was done, and the same call may work after `retry_after` seconds."""

    code, status = "busy", 429
    default_hint = "Try again shortly."
    retry_after = 1


class TooManyRoomsError(BusyError):
    code = "too_many_rooms"
    default_hint = "Close a room, or raise SANDROOM_MAX_ROOMS."


class RateLimitedError(BusyError):
    code = "rate_limited"
    default_hint = "Slow down, or ask the operator for a higher rate."


class UnavailableError(BusyError):
    """With a `reason`, a client or a gateway may wait, and then send the call again."""

    code, status = "unavailable", 503
    reason: Literal["restarting", "moved"] | None = None


def unavailable(message: str, reason: Literal["restarting", "moved"] | None) -> UnavailableError:
    error = UnavailableError(message)
    error.reason = reason
    return error


class ConnectionLostError(SandroomError, ConnectionError):
    """The server cannot be reached. The message says whether the call may have run."""

    code, status = "connection_lost", 502
    default_hint = "Check that `sandroom serve` is running at that URL."


class InternalError(SandroomError):
    code, status = "internal", 500
    default_hint = "The server's log has the details."


class TooLargeError(InvalidRequestError):
    code, status = "too_large", 413
    default_hint = "Send it as a file."


class WrongMethodError(InvalidRequestError):
    code, status = "method_not_allowed", 405


class UnauthorizedError(SandroomError):
    code, status = "unauthorized", 401
    default_hint = "Send `Authorization: Bearer TOKEN`, with a token from `sandroom token create`."


class ForbiddenError(SandroomError):
    code, status = "forbidden", 403
    default_hint = "Ask the operator for that scope."


class NotFoundError(SandroomError, LookupError):
    code, status = "not_found", 404
    default_hint = "Check the id."


class RoomClosedError(SandroomError):
    code, status = "room_closed", 410
    default_hint = "Create a new room."


class RoomLostError(RoomClosedError):
    """The room died, or broke the protocol and was destroyed."""

    code = "room_lost"


class SpawnError(SandroomError):
    code, status = "spawn_failed", 409
    default_hint = "End some of the room's processes, or raise limits.processes or limits.memory."


class WaitTimeoutError(SandroomError, TimeoutError):
    code, status = "wait_timeout", 408
    default_hint = "The process is still running: wait again, or kill it."


class PackageError(SandroomError):
    code = "package_failed"
    default_hint = "Check the names in packages= and preload=."


class ConflictError(SandroomError):
    code, status = "conflict", 409


class FunctionError(SandroomError):
    """Raise this in a host function to show the room its message. Others show only their type."""

    code = "function_failed"
    default_hint = "A host function raised this."


class ImageError(SandroomError, ValueError):
    """An image is damaged or too large, or cannot be had."""

    code = "image_unusable"
    default_hint = "Get a good copy of it."


class SnapshotError(SandroomError, ValueError):
    """A snapshot is damaged, from another build, or too large for the limits."""

    code = "snapshot_unusable"
    default_hint = "Get a good copy of it."


class StoreError(SandroomError):
    code, status = "store_failed", 503
    default_hint = "Check that SANDROOM_HOME is writable and that its disk has space."


class FileError(SandroomError, OSError):
    """A file call failed. It is also the matching built-in, such as FileNotFoundError."""

    code = "file_error"
    default_hint = "Check the path. In a room, a relative one starts at /workspace."


class MissingFileError(FileError, FileNotFoundError):
    code, status = "file_not_found", 404


class FilePermissionError(FileError, PermissionError):
    code, status = "permission_denied", 403
    default_hint = "A room's user can write to /workspace, /tmp, its home and writable mounts."


class ExistingFileError(FileError, FileExistsError):
    code, status = "file_exists", 409


class IsAFolderError(FileError, IsADirectoryError):
    code = "is_a_directory"


class NotAFolderError(FileError, NotADirectoryError):
    code = "not_a_directory"


class DiskFullError(FileError):
    code = "disk_full"
    default_hint = "Remove some files, or raise limits.disk."


class SandroomWarning(UserWarning):
    """A default protection does not hold on this machine, or a transfer has left something out."""


_FILE_ERRORS: dict[int, type[FileError]] = {
    errno.ENOENT: MissingFileError,
    errno.EACCES: FilePermissionError,
    errno.EPERM: FilePermissionError,
    errno.EROFS: FilePermissionError,
    errno.EEXIST: ExistingFileError,
    errno.EISDIR: IsAFolderError,
    errno.ENOTDIR: NotAFolderError,
    errno.ENOSPC: DiskFullError,
}


def file_error(number: int | None, path: object, cause: str = "", hint: str = "") -> FileError:
    number = number or errno.EIO
    cause = cause or ("Not a regular file" if number == errno.ENXIO else os.strerror(number))
    error = _FILE_ERRORS.get(number, FileError)(f"{cause}: {str(path)!r}", hint)
    error.errno, error.strerror, error.filename = number, cause, str(path)
    return error


def host_file_error(error: OSError) -> FileError:
    if isinstance(error, FileError):
        return error
    return file_error(error.errno, error.filename, hint="This is a path on the host.")


def invalid(error: Exception) -> SandroomError:
    """Turns one of msgspec's validation errors into Sandroom's."""
    if isinstance(error.__cause__, SandroomError):
        return error.__cause__
    return InvalidRequestError(re.sub(r" - at `\$\.(spec\.)?", " for `", f"{error}."[:1000]))


@contextmanager
def naming(subject: str) -> Iterator[None]:
    """Puts the subject before the message of any error of Sandroom's that the block raises."""
    try:
        yield
    except SandroomError as error:
        error.message = f"{subject}: {error.message}"
        error.args = (error.message,)
        raise


def suggestion(word: str, choices: Iterable[str]) -> str:
    import difflib

    known = sorted(choices)
    close = difflib.get_close_matches(word.lower(), known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(known)}."

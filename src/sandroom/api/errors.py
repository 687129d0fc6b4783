"""What Sandroom could not do. What the code in a room did is a result, never one of these."""

import errno
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import ClassVar, Literal


class SandroomError(Exception):
    """The base of every error: Sandroom could not do what you asked.

    Code that fails in a room is not an error. It gives a `Result` that says what happened.

    Attributes:
        code: A short name for the kind of error, which stays the same between versions.
        message: What went wrong.
        hint: What to change.
    """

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
    """An argument or option is wrong."""

    code, status = "invalid_request", 400
    default_hint = "Correct the value and try again."


class UnsupportedError(SandroomError):
    """This wall, engine or system does not have the feature."""

    code = "unsupported"


class WallUnavailableError(SandroomError):
    """This machine cannot run the wall. `sandroom doctor` says what is missing."""

    code, status = "wall_unavailable", 409


class LimitUnenforceableError(SandroomError):
    """A limit that you stated cannot be enforced on this machine or wall."""

    code, status = "limit_unenforceable", 409


class BusyError(SandroomError):
    """Nothing was done, and the same call may work later.

    Attributes:
        retry_after: The seconds to wait before trying again.
    """

    code, status = "busy", 429
    default_hint = "Try again shortly."
    retry_after = 1


class TooManyRoomsError(BusyError):
    """There is no place for another room, under a cap on rooms or in the host's memory."""

    code = "too_many_rooms"
    default_hint = "Close a room, or raise SANDROOM_MAX_ROOMS."


class RateLimitedError(BusyError):
    """The tenant is calling the server faster than its rate allows."""

    code = "rate_limited"
    default_hint = "Slow down, or ask the operator for a higher rate."


class UnavailableError(BusyError):
    """The server, or the node that holds the room, cannot take the call now.

    Attributes:
        reason: `"restarting"` or `"moved"` if it is safe to wait and send the call again, or else
            `None`.
    """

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
    """A request or a value is larger than Sandroom accepts."""

    code, status = "too_large", 413
    default_hint = "Send it as a file."


class WrongMethodError(InvalidRequestError):
    code, status = "method_not_allowed", 405


class UnauthorizedError(SandroomError):
    """The token for the server is missing, wrong, expired or revoked."""

    code, status = "unauthorized", 401
    default_hint = "Send `Authorization: Bearer TOKEN`, with a token from `sandroom token create`."


class ForbiddenError(SandroomError):
    """The token lacks a scope that the call needs, or the tenant may not do this."""

    code, status = "forbidden", 403
    default_hint = "Ask the operator for that scope."


class NotFoundError(SandroomError, LookupError):
    """There is no room, snapshot, image or other thing with that id or name."""

    code, status = "not_found", 404
    default_hint = "Check the id."


class RoomClosedError(SandroomError):
    """The room has been closed, or has reached the end of its lifetime."""

    code, status = "room_closed", 410
    default_hint = "Create a new room."


class RoomLostError(RoomClosedError):
    """The room died unexpectedly, or was destroyed because it sent Sandroom malformed data."""

    code = "room_lost"


class SpawnError(SandroomError):
    """A process could not be started in the room, usually because it is at a limit."""

    code, status = "spawn_failed", 409
    default_hint = "End some of the room's processes, or raise limits.processes or limits.memory."


class WaitTimeoutError(SandroomError, TimeoutError):
    """A process did not end in the time that you waited. It is still running."""

    code, status = "wait_timeout", 408
    default_hint = "The process is still running: wait again, or kill it."


class PackageError(SandroomError):
    """A package could not be installed, or a module could not be preloaded."""

    code = "package_failed"
    default_hint = "Check the names in packages= and preload=."


class ConflictError(SandroomError):
    """The call does not fit the current state, as when another process holds the room."""

    code, status = "conflict", 409


class FunctionError(SandroomError):
    """Raise this in a host function to show its message to the code in the room.

    Of any other exception, the code sees only the type.
    """

    code = "function_failed"
    default_hint = "A host function raised this."


class ImageError(SandroomError, ValueError):
    """An image cannot be built or fetched, or it is damaged or too large."""

    code = "image_unusable"
    default_hint = "Get a good copy of it."


class SnapshotError(SandroomError, ValueError):
    """A snapshot is damaged, is from another build, or is too large for the limits."""

    code = "snapshot_unusable"
    default_hint = "Get a good copy of it."


class StoreError(SandroomError):
    """Sandroom cannot read or write its own records, such as the audit log."""

    code, status = "store_failed", 503
    default_hint = "Check that SANDROOM_HOME is writable and that its disk has space."


class FileError(SandroomError, OSError):
    """A file operation failed.

    Where a built-in error fits, such as `FileNotFoundError` or `PermissionError`, the error is an
    instance of that too. Its `code` is then `file_not_found`, `permission_denied`, `file_exists`,
    `is_a_directory` or `not_a_directory`.
    """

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
    """The room has reached `limits.disk`, or the host's disk is full."""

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

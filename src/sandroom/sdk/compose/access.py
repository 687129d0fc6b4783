"""Decides which of the caller's files a compose file may use."""

import os
import stat
from collections.abc import Iterable
from pathlib import Path

from sandroom.api.errors import SandroomError
from sandroom.api.toml_files import read_text
from sandroom.sdk.compose.problems import BadValue, Refused

_HOW_TO_ALLOW = (
    "To allow it, name it in allow_paths=, --allow-path or SANDROOM_COMPOSE_ALLOW_PATHS."
)


def join(folder: str, path: str) -> str:
    """Makes a path absolute as Compose does: ~ is the home, and .. takes a name off the text."""
    if path == "~" or path.startswith("~/"):
        path = os.path.expanduser(path)
    return os.path.normpath(os.path.join(folder, path))


def _exists(path: str) -> bool:
    """Unlike lexists, it does not take a path that cannot be looked at for a missing one."""
    try:
        os.lstat(path)
    except FileNotFoundError:
        return False
    return True


def real_path(path: str) -> Path:
    """Resolves every symlink in an absolute, normalised path, whose last names need not exist.

    Unless it is strict, realpath gives up at a loop or a long name, and returns a path that still
    has symlinks in it.
    """
    existing, *rest = Path(path).parts
    try:
        while rest and _exists(os.path.join(existing, rest[0])):
            existing = os.path.join(existing, rest.pop(0))
        return Path(os.path.realpath(existing, strict=True), *rest)
    except OSError as error:
        raise BadValue(f"{path} cannot be followed: {error.strerror}.") from None
    except RecursionError:
        raise BadValue(f"{path} leads through too many symlinks.") from None


class Access:
    def __init__(self, allowed: Iterable[str]) -> None:
        self._allowed = [Path(os.path.realpath(path)) for path in allowed]

    def check(self, path: str) -> str:
        """Returns where the path really leads, if the compose file may use that."""
        real = real_path(path)
        if not any(real.is_relative_to(allowed) for allowed in self._allowed):
            subject = path if str(real) == path else f"{path} leads to {real}, which"
            raise Refused(f"{subject} is outside the project's folder. {_HOW_TO_ALLOW}")
        if os.path.exists(real):
            mode = real.stat().st_mode
            if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
                raise Refused(f"{path} is a socket, a device or a pipe, which no room can have.")
        return str(real)

    def read(self, path: str) -> str:
        real = self.check(path)
        if not os.path.isfile(real):
            raise BadValue(f"There is no file {path}.")
        try:
            return read_text(Path(real))
        except SandroomError as error:
            raise BadValue(error.message) from None

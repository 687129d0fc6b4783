"""How a guard names paths and flags to the user."""

import shlex
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from sandroom.api.settings import printable

Tell = Callable[[str], object]


def to_stderr(message: str) -> None:
    with suppress(OSError):
        print(f"sandroom: {printable(message)}", file=sys.stderr, flush=True)


def shown_path(path: Path) -> str:
    """The path for a message: relative, if it is in the current folder."""
    try:
        here = Path.cwd()
    except OSError:  # the command removed it
        return str(path)
    is_near = path.is_relative_to(here) and here != here.parent  # a background process is in /
    return str(path.relative_to(here) if is_near else path)


def flag_for(flag: str, path: Path) -> str:
    return f"{flag} {shlex.quote(shown_path(path))}"

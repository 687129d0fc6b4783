"""Paths on the caller's own machine, and the errors that using them can raise."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sandroom.api.errors import host_file_error
from sandroom.api.specs import check_text, checked, path_text

StrPath = str | os.PathLike[str]


def host_path(path: StrPath) -> Path:
    """Validates a path that the caller passed."""
    text = checked("host path", path_text(path), str)
    check_text("The host path", text)
    return Path(text)


@contextmanager
def host_errors() -> Iterator[None]:
    """Turns an OSError into a FileError that says that the path is the host's."""
    try:
        yield
    except OSError as error:
        raise host_file_error(error) from None

"""Reads a seed file as text, in the encoding that the caller stated."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from _sandroom.database.session import Failure

BAD_ENCODING = "22021"
ENCODING_HINT = (
    "Pass the file's encoding, such as encoding=\"cp1252\" for Excel's CSV on Western Windows or "
    'encoding="utf-16" for UTF-16. Or save the file as UTF-8.'
)


def read_lines(path: str, encoding: str | None) -> Iterator[str]:
    """Yields the lines with their ends, and without a byte order mark."""
    name = encoding or "UTF-8"
    try:
        with open(path, encoding=name, newline="") as file:
            for number, line in enumerate(file, 1):
                if "\0" in line:
                    message = "The file has a NUL character, so it is UTF-16, or not text."
                    raise Failure(BAD_ENCODING, message, ENCODING_HINT).at_line(number)
                yield line.removeprefix("\ufeff") if number == 1 else line
    except LookupError:
        raise Failure("22023", f"There is no text encoding {name!r}.", ENCODING_HINT) from None
    except UnicodeError as error:
        message = f"The file is not {name}: {_describe(error)}."
        raise Failure(BAD_ENCODING, message, ENCODING_HINT) from None


def _describe(error: UnicodeError) -> str:
    if not isinstance(error, UnicodeDecodeError):
        return str(error)
    nearby = error.object[max(error.start - 20, 0) : error.end + 20]
    return f"it has the byte {error.object[error.start]:#04x}, in {repr(nearby)[1:]}"


@contextmanager
def rewriting(path: str) -> Iterator[TextIO]:
    """Yields a new UTF-8 file, which replaces the one at `path` if the block succeeds."""
    draft = f"{path}.new"
    try:
        with open(draft, "w", encoding="utf-8", newline="") as file:
            yield file
        os.replace(draft, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)


def read_script(path: str, encoding: str | None) -> str:
    text = "".join(read_lines(path, encoding))
    # With only CR between its lines, a script's first comment would hide all that follows.
    return text if "\n" in text else text.replace("\r", "\n")

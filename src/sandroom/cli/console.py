"""Sandroom's own messages and exit codes. Messages go to stderr, since stdout is the room's."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress

import click

from sandroom.api.settings import printable

TIMED_OUT = 124
FAILED = 125
MAX_NAMED = 12  # names in one message


def tell(message: object) -> None:
    """Prints a message with its terminal controls escaped. A closed stderr is no error."""
    with suppress(OSError):
        click.echo(f"sandroom: {printable(str(message))}", err=True)


class _LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # A message may quote a room. Later lines are indented, so that none can pass for a record.
        text = printable(self.format(record)).replace("\n", "\n    ") + "\n"
        if os.isatty(2):  # which is in raw mode while a command has it
            text = text.replace("\n", "\r\n")
        with suppress(OSError):
            click.echo(text, err=True, nl=False)


def start_logging(*, verbose: bool) -> None:
    """Sends warnings to stderr and, if `verbose`, all that the `sandroom` logger says.

    Other libraries stay at WARNING, since their debug lines show headers and tokens. The handler is
    the root logger's, so a server replaces it with its JSON log. A forked keeper inherits it.
    """
    prefix = "sandroom: %(asctime)s.%(msecs)03d " if verbose else "sandroom: "
    logging.basicConfig(handlers=[_LogHandler()], format=f"{prefix}%(message)s", datefmt="%T")
    if verbose:
        logging.getLogger("sandroom").setLevel(logging.DEBUG)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def some_of(names: Sequence[str]) -> str:
    """Lists the first few names, and counts the rest."""
    rest = len(names) - MAX_NAMED
    return ", ".join(names[:MAX_NAMED]) + (f" and {rest} more" if rest > 0 else "")

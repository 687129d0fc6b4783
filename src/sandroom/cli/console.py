"""Sandroom's own messages and exit codes. Messages go to stderr, since stdout is the room's."""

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


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def some_of(names: Sequence[str]) -> str:
    """Lists the first few names, and counts the rest."""
    rest = len(names) - MAX_NAMED
    return ", ".join(names[:MAX_NAMED]) + (f" and {rest} more" if rest > 0 else "")
